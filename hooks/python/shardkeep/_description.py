"""What this rank holds of one tracked object, on its way to core."""

import json
from array import array
from collections.abc import Collection, Iterable
from ctypes import c_int64
from dataclasses import dataclass, field
from typing import Any

import torch

from shardkeep import _abi, _dtypes
from shardkeep._abi import Flag, Kind, Spread, array_of, lib, to_c
from shardkeep._calls import check
from shardkeep._engines.dtensor import local_of, piece_of
from shardkeep._engines.pieces import Piece, Shard
from shardkeep._error import Error


@dataclass(slots=True)
class Held:
    name: str
    local: torch.Tensor
    spread: Spread
    shard: Shard | None  # None if `local` is the whole tensor
    frozen: bool

    def to_c(self) -> _abi.Tensor:
        local, shard = self.local, self.shard
        shape = shard.shape if shard else local.shape
        result = _abi.Tensor(
            flags=_abi.TENSOR_FROZEN if self.frozen else 0,
            name=to_c(self.name),
            dtype=_dtypes.NAMES[local.dtype],
            spread=self.spread,
            ndim=len(shape),
            shape=array_of(c_int64, shape),
            strides=array_of(c_int64, local.stride()),
            data=local.data_ptr(),
        )
        if shard is None:
            return result
        result.replica, result.replicas = shard.replica, shard.replicas
        if shard.offsets is None:
            result.flags |= _abi.TENSOR_FLAT
            result.flat_begin, result.flat_count = shard.flat_begin, local.numel()
        else:
            result.offsets = array_of(c_int64, shard.offsets)
            result.sizes = array_of(c_int64, local.shape)
        return result


@dataclass(slots=True)
class Description:
    """Holds the tensors, and so keeps their memory valid for as long as it lives."""

    name: str
    kind: Kind
    distributed_type: str = "local"
    flags: int = 0
    layout: str = ""
    tensors: list[Held] = field(default_factory=list)
    aliases: list[tuple[str, str]] = field(default_factory=list)
    values: list[tuple[str, str, Spread]] = field(default_factory=list)
    watched: list[torch.Tensor] = field(default_factory=list)
    version: int = 0
    writes: int = 0

    def add_tensor(
        self, name: str, tensor: torch.Tensor, spread: Spread = Spread.REPLICATED
    ) -> None:
        self.add_piece(name, piece_of(name, tensor), spread)

    def add_piece(
        self, name: str, piece: Piece, spread: Spread = Spread.REPLICATED, *, frozen: bool = False
    ) -> None:
        """`spread` is for a piece that is the whole tensor."""
        local, shard = piece
        check_storable(name, local)
        if shard:
            spread = Spread.SHARDED
            self.flags |= Flag.SHARDED
        # Detached, so that the memory stays even if the script gives the tensor new data.
        local = local.detach().resolve_conj().resolve_neg()
        self.tensors.append(Held(name, local, spread, shard, frozen))

    def add_value(self, name: str, encoded: Any, spread: Spread = Spread.REPLICATED) -> None:
        self.values.append((name, json.dumps(encoded, allow_nan=False), spread))

    def watch(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            local = local_of(tensor)
            if not local.is_cpu or local.is_sparse:
                continue
            self.watched.append(local)
            # A write through a DTensor moves its own version and not its shard's.
            if not local.is_inference():
                version = tensor._version
                self.version += version + local._version
                if local is not tensor:
                    self.writes += version

    def keep_only(self, spreads: Collection[Spread]) -> None:
        self.tensors = [held for held in self.tensors if held.spread in spreads]
        self.values = [value for value in self.values if value[2] in spreads]
        names = {held.name for held in self.tensors}
        self.aliases = [alias for alias in self.aliases if alias[1] in names]

    def send(self, state: int) -> None:
        addresses = array("Q", [tensor.data_ptr() for tensor in self.watched])
        sizes = array("Q", [_span_bytes(tensor) for tensor in self.watched])
        result = _abi.Object(
            kind=self.kind,
            name=to_c(self.name),
            distributed_type=self.distributed_type.encode(),
            layout=self.layout.encode(),
            flags=self.flags,
            span_addresses=addresses.buffer_info()[0],
            span_bytes=sizes.buffer_info()[0],
            span_count=len(addresses),
            version=self.version,
            writes=self.writes,
        )
        if self.tensors or self.aliases:
            tensors = [held.to_c() for held in self.tensors]
            tensors += [_abi.Tensor(name=to_c(a), alias_of=to_c(b)) for a, b in self.aliases]
            result.tensors, result.tensor_count = array_of(_abi.Tensor, tensors), len(tensors)
        if self.values:
            values = [
                _abi.Value(spread=spread, name=to_c(name), json=text.encode())
                for name, text, spread in self.values
            ]
            result.values, result.value_count = array_of(_abi.Value, values), len(values)
        check(lib.sk_state_add(state, result))


def _span_bytes(tensor: torch.Tensor) -> int:
    # What lies between the elements of a strided tensor may belong to another.
    return tensor.nbytes if tensor.is_contiguous() else min(tensor.nbytes, tensor.element_size())


def check_storable(name: str, tensor: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise Error(f"{name} has no shape yet; run one forward before tracking its module")
    if tensor.is_meta:
        raise Error(f"{name} is on the meta device; give it memory first, with to_empty()")
    if not tensor.is_cpu:
        raise Error(f"{name} is on {tensor.device}, and only tensors on the CPU are supported")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise Error(f"{name} is not a dense tensor, so safetensors cannot hold it")
    if tensor.dtype not in _dtypes.NAMES:
        raise Error(f"{name} is {tensor.dtype}, which safetensors cannot hold")
    if hasattr(tensor, "__tensor_flatten__"):
        raise Error(f"{name} is a {type(tensor).__name__}, whose memory layout is not known")
