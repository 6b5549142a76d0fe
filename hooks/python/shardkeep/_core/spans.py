"""The memory that core samples at each mark, to tell whether it changes before a save."""

from array import array
from itertools import compress
from operator import add, attrgetter, is_not
from typing import NamedTuple

import torch
from torch import Tensor

from shardkeep._core.subclasses import leaves_of
from shardkeep._engines.dtensor import locals_of
from shardkeep._ffi import abi, devices

_VERSION = attrgetter("_version")


class Spans(NamedTuple):
    columns: "tuple[array[int], ...]"  # addresses, bytes and devices
    version: int  # the sum of all counters
    # A write through a DTensor moves its own version and not its shard's, on all ranks alike.
    writes: int
    held: object  # keeps the memory valid

    @classmethod
    def of(cls, tensors: list[Tensor]) -> "Spans":
        """They must be dense."""
        with torch._C.DisableTorchFunction():  # whose check takes longer than the reads
            shards = locals_of(tensors)
            if not set(map(type, shards)) <= {Tensor, torch.nn.Parameter}:
                shards = [leaf for one in shards for leaf in leaves_of(one).values()]
            held = list(filter(_has_memory, shards))
            columns = (
                array("Q", map(Tensor.data_ptr, held)),
                array("Q", map(_own_bytes, held)),
                array("I", map(devices.number_of, held)),
            )
            writes = _sum_of_versions(wrappers_among(tensors))
            return cls(columns, _sum_of_versions(shards) + writes, writes, held)

    def then(self, other: "Spans | None") -> "Spans":
        if other is None:
            return self
        columns = tuple(map(add, self.columns, other.columns))
        versions = self.version + other.version, self.writes + other.writes
        return Spans(columns, *versions, (self.held, other.held))

    def fill(self, result: abi.Object) -> None:
        addresses, sizes, devices = self.columns
        result.version, result.writes = self.version, self.writes
        result.span_addresses, result.span_count = addresses.buffer_info()
        result.span_bytes, result.span_devices = sizes.buffer_info()[0], devices.buffer_info()[0]


def wrappers_among(tensors: list[Tensor]) -> list[Tensor]:
    return list(compress(tensors, map(is_not, tensors, locals_of(tensors))))


def _sum_of_versions(tensors: list[Tensor]) -> int:
    try:
        return sum(map(_VERSION, tensors))
    except RuntimeError:
        return sum(tensor._version for tensor in tensors if not tensor.is_inference())


def _has_memory(tensor: Tensor) -> bool:
    """Offloading may leave a tensor its shape, and free its storage."""
    return not tensor.is_meta and tensor.untyped_storage().nbytes() > 0


def _own_bytes(tensor: Tensor) -> int:
    # What lies between the elements of a strided tensor may belong to another.
    return tensor.nbytes if tensor.is_contiguous() else min(tensor.nbytes, tensor.element_size())
