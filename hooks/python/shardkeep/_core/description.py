"""What this rank holds of one tracked object, on its way to core."""

import functools
import json
from collections.abc import Callable, Collection, Hashable, Iterable
from ctypes import c_int64
from dataclasses import dataclass, field
from typing import Any

import torch

from shardkeep._core.spans import Spans
from shardkeep._engines.dtensor import piece_of
from shardkeep._engines.pieces import Piece, Shard
from shardkeep._ffi import abi, devices, dtypes
from shardkeep._ffi.abi import Flag, Kind, Spread, array_of, lib, to_c
from shardkeep._ffi.calls import check
from shardkeep.errors import RefusedError


@dataclass(slots=True)
class Description:
    name: str
    kind: Kind
    distributed_type: str = "local"
    flags: int = 0
    layout: str = ""
    tensors: list[abi.Tensor] = field(default_factory=list)
    aliases: list[abi.Tensor] = field(default_factory=list)
    values: list[abi.Value] = field(default_factory=list)
    # Keeps the tensors' memory valid, even if the script gives them new data.
    storages: list[torch.UntypedStorage] = field(default_factory=list)
    spans: Spans | None = None
    on_release: Callable[[], None] | None = None  # once core has read the tensors
    # By identity, the tensors of `add_once`, each with its first name.
    _known: dict[tuple[int, Spread], tuple[torch.Tensor, str]] = field(default_factory=dict)
    instances: dict[int, tuple[object, str]] = field(default_factory=dict)  # likewise, in values

    def add_once(self, name: str, tensor: torch.Tensor, spread: Spread) -> None:
        """One that it has already becomes an alias, so that a load gives one tensor again."""
        _, first = self._known.setdefault((id(tensor), spread), (tensor, name))
        self.add_tensor(name, tensor, spread) if first == name else self.add_alias(name, first)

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
            self.flags |= Flag.SHARDED.value
        local = local.detach()  # which an engine's forward cannot give other memory meanwhile
        if local.is_conj() or local.is_neg():
            local = local.resolve_conj().resolve_neg()
        self.storages.append(local.untyped_storage())
        self.tensors.append(_tensor_to_c(name, local, shard, spread, frozen))

    def add_alias(self, name: str, target: str) -> None:
        self.aliases.append(abi.Tensor(name=to_c(name), alias_of=to_c(target)))

    def is_first(self, first_names: dict[Hashable, str], name: str, identity: Hashable) -> bool:
        """If the tensor was met under another name, adds this one as an alias."""
        first = first_names.setdefault(identity, name)
        if first != name:
            self.add_alias(name, first)
        return first == name

    def add_value(self, name: str, encoded: Any, spread: Spread = Spread.REPLICATED) -> None:
        self.values.append(abi.Value(spread=spread, name=to_c(name), json=_json(encoded).encode()))

    def watch(self, tensors: Iterable[torch.Tensor]) -> None:
        self.spans = Spans.of(list(tensors))

    def keep_only(self, spreads: Collection[Spread]) -> None:
        self.tensors = [tensor for tensor in self.tensors if tensor.spread in spreads]
        self.values = [value for value in self.values if value.spread in spreads]
        names = {tensor.name for tensor in self.tensors}
        self.aliases = [alias for alias in self.aliases if alias.alias_of in names]

    def copy(self, storages: list[torch.UntypedStorage]) -> "Description":
        """One to add to, with no spans."""
        head = self.name, self.kind, self.distributed_type, self.flags, self.layout
        entries = self.tensors.copy(), self.aliases.copy(), self.values.copy()
        return Description(*head, *entries, storages)

    def send(self, state: int) -> None:
        result = head_to_c(self.name, self.kind, self.distributed_type, self.layout, self.flags)
        if self.spans:
            self.spans.fill(result)
        if tensors := self.tensors + self.aliases:
            result.tensors, result.tensor_count = _packed(tensors), len(tensors)
        if self.values:
            result.values, result.value_count = _packed(self.values), len(self.values)
        check(lib.sk_state_add(state, result))


def head_to_c(
    name: str, kind: Kind, distributed_type: str = "local", layout: str = "", flags: int = 0
) -> abi.Object:
    return abi.Object(
        kind=kind,
        name=to_c(name),
        distributed_type=distributed_type.encode(),
        layout=layout.encode(),
        flags=flags,
    )


_json = json.JSONEncoder(allow_nan=False).encode


def _packed(structs: list[Any]) -> Any:
    """An array of them. What they point to lives only as long as they do."""
    return (type(structs[0]) * len(structs)).from_buffer_copy(b"".join(structs))


@functools.lru_cache(maxsize=1024)
def _extents(numbers: tuple[int, ...]) -> Any:
    return array_of(c_int64, numbers)


def _tensor_to_c(
    name: str, local: torch.Tensor, shard: Shard | None, spread: Spread, frozen: bool
) -> abi.Tensor:
    shape = shard.shape if shard else local.shape
    result = abi.Tensor(
        flags=abi.TENSOR_FROZEN if frozen else 0,
        name=to_c(name),
        dtype=dtypes.NAMES[local.dtype],
        spread=spread,
        ndim=len(shape),
        shape=_extents(shape),
        strides=_extents(local.stride()),
        data=local.data_ptr(),
        device=devices.number_of(local),
    )
    if shard is None:
        return result
    result.replica, result.replicas = shard.replica, shard.replicas
    if shard.offsets is None:
        result.flags |= abi.TENSOR_FLAT
        result.flat_begin, result.flat_count = shard.flat_begin, local.numel()
    else:
        result.offsets = _extents(shard.offsets)
        result.sizes = _extents(local.shape)
    return result


def check_storable(name: str, tensor: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise RefusedError(f"{name} has no shape yet; run one forward before tracking its module")
    if tensor.is_meta:
        raise RefusedError(
            f"{name} is on the meta device; give it memory first, with to_empty(). After that, tie "
            "its tied weights again, and compute its non-persistent buffers"
        )
    if not (tensor.is_cpu or tensor.is_cuda):
        raise RefusedError(
            f"{name} is on {tensor.device}, and only the CPU and CUDA are supported; move it to "
            "one of them"
        )
    if tensor.layout != torch.strided or tensor.is_nested:
        raise RefusedError(
            f"{name} is not a dense tensor, so safetensors cannot hold it; convert it with "
            "to_dense()"
        )
    if tensor.dtype not in dtypes.NAMES:
        raise RefusedError(
            f"{name} is {tensor.dtype}, which safetensors cannot hold; cast it to another dtype"
        )
    if hasattr(tensor, "__tensor_flatten__"):
        raise RefusedError(
            f"{name} is a {type(tensor).__name__}, whose memory layout Shardkeep does not know; "
            "use a plain tensor, or describe it with shardkeep.extend.Weight"
        )
