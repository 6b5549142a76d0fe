"""The memory that core samples at each mark, to tell whether it changes before a save.

This runs at every step, so its loops over the tensors are those of `map`.
"""

from array import array
from itertools import compress, filterfalse
from operator import attrgetter, is_not

import torch
from torch import Tensor

from shardkeep import _abi, _devices
from shardkeep._engines.dtensor import locals_of

_BYTES, _IS_META, _VERSION = map(attrgetter, ("nbytes", "is_meta", "_version"))


class Spans:
    def __init__(self) -> None:
        self._held: list[Tensor] = []
        self._version = 0
        self.writes = 0

    def add(self, tensors: list[Tensor]) -> None:
        """They must be dense."""
        shards = locals_of(tensors)
        self._held += filterfalse(_IS_META, shards)
        # A write through a DTensor moves its own version and not its shard's.
        writes = _sum_of_versions(list(compress(tensors, map(is_not, tensors, shards))))
        self._version += writes + _sum_of_versions(shards)
        self.writes += writes

    def fill(self, result: _abi.Object) -> None:
        result.version, result.writes = self._version, self.writes
        held = self._held
        if not held:
            return
        is_packed = all(map(Tensor.is_contiguous, held))
        self._sizes = array("Q", list(map(_BYTES if is_packed else _own_bytes, held)))
        self._addresses = array("Q", list(map(Tensor.data_ptr, held)))
        result.span_bytes = self._sizes.buffer_info()[0]
        result.span_addresses, result.span_count = self._addresses.buffer_info()
        self._devices = array("I", list(map(_devices.number_of, held)))
        result.span_devices = self._devices.buffer_info()[0]


def _sum_of_versions(tensors: list[Tensor]) -> int:
    try:
        with torch._C.DisableTorchFunction():  # whose check takes longer than the read
            return sum(map(_VERSION, tensors))
    except RuntimeError:
        return sum(tensor._version for tensor in tensors if not tensor.is_inference())


def _own_bytes(tensor: Tensor) -> int:
    # What lies between the elements of a strided tensor may belong to another.
    return tensor.nbytes if tensor.is_contiguous() else min(tensor.nbytes, tensor.element_size())
