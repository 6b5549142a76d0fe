"""What this rank holds of one tracked object, on its way to core."""

import itertools
import json
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from shardkeep._core import subclasses
from shardkeep._core.spans import Spans
from shardkeep._engines.dtensor import piece_of
from shardkeep._engines.pieces import Piece, Shard
from shardkeep._ffi import abi, devices, dtypes
from shardkeep._ffi.abi import Flag, Kind, Spread, lib, to_c
from shardkeep._ffi.calls import check
from shardkeep._ffi.tables import Tensors, Value, array_of_values
from shardkeep.errors import RefusedError


@dataclass(slots=True)
class Description:
    name: str
    kind: Kind
    distributed_type: str = "local"
    flags: int = 0
    layout: str = ""
    tensors: Tensors = field(default_factory=Tensors)
    aliases: list[tuple[bytes, bytes]] = field(default_factory=list)  # with their targets
    values: list[Value] = field(default_factory=list)
    # Keeps the tensors' memory valid, even if the script gives them new data.
    storages: list[torch.UntypedStorage] = field(default_factory=list)
    spans: Spans | None = None
    names_hash: int = 0
    # Once a save has copied the tensors, each may refuse what it has read.
    checks: list[Callable[[], None]] = field(default_factory=list)
    _inner_names: dict[str, list[str]] = field(default_factory=dict)  # of each subclass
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
        if subclasses.is_subclass(local):
            return self._add_subclass(name, piece, spread, frozen)
        check_storable(name, local)
        if shard:
            spread = Spread.SHARDED
            self.flags |= Flag.SHARDED.value
            if not (shard.shape or local.numel()):
                return None  # a scalar on a mesh of other ranks
        local = local.detach()  # which an engine's forward cannot give other memory meanwhile
        if local.is_conj() or local.is_neg():
            local = local.resolve_conj().resolve_neg()
        if not shard:
            return self.add_plain(name, local, spread, frozen)
        self.storages.append(local.untyped_storage())
        for part in Piece(local, shard).parts():
            _add_shard(self.tensors, name, part.local, part.shard or shard, frozen)
        return None

    def add_plain(
        self,
        name: str,
        tensor: torch.Tensor,
        spread: Spread = Spread.REPLICATED,
        frozen: bool = False,
    ) -> None:
        """For a whole tensor that is known to be dense, and to hold its values as they are."""
        self.storages.append(tensor.untyped_storage())
        self.tensors.add(
            to_c(name),
            dtypes.NAMES[tensor.dtype],
            tensor.shape,
            tensor.stride(),
            tensor.data_ptr(),
            devices.number_of(tensor),
            spread,
            abi.TENSOR_FROZEN if frozen else 0,
        )

    def _add_subclass(self, name: str, piece: Piece, spread: Spread, frozen: bool) -> None:
        if (within := subclasses.unwrapped(piece.local)) is not piece.local:
            return self.add_piece(name, Piece(within, piece.shard), spread, frozen=frozen)
        outline, leaves = subclasses.take_apart(name, piece)
        self._inner_names[name] = [subclasses.MARK + path for path in leaves]
        for path, leaf in leaves.items():
            self.add_piece(name + subclasses.MARK + path, leaf, spread, frozen=frozen)
        # An outline may name its rank's device, so the lowest rank's counts.
        is_shared = piece.shard or spread == Spread.REPLICATED
        return self.add_value(
            name + subclasses.MARK, outline, Spread.SHARDED if is_shared else spread
        )

    def add_alias(self, name: str, target: str) -> None:
        for inner in self._inner_names.get(target, [""]):
            self.aliases.append((to_c(name + inner), to_c(target + inner)))

    def is_first(self, first_names: dict[Hashable, str], name: str, identity: Hashable) -> bool:
        """If the tensor was met under another name, adds this one as an alias."""
        first = first_names.setdefault(identity, name)
        if first != name:
            self.add_alias(name, first)
        return first == name

    def add_value(self, name: str, encoded: Any, spread: Spread = Spread.REPLICATED) -> None:
        self.values.append(Value(spread, to_c(name), _json(encoded).encode()))

    def watch(self, tensors: Iterable[torch.Tensor]) -> None:
        self.spans = Spans.of(list(tensors))

    def keep_only(self, spreads: Collection[Spread]) -> None:
        self.tensors.keep([spread in spreads for spread in self.tensors.spreads()])
        self.values = [value for value in self.values if value.spread in spreads]
        names = set(self.tensors.names)
        self.aliases = [(name, target) for name, target in self.aliases if target in names]

    def copy(self, storages: list[torch.UntypedStorage]) -> "Description":
        """One to add to, with no spans."""
        head = self.name, self.kind, self.distributed_type, self.flags, self.layout
        entries = self.tensors.copy(), self.aliases.copy(), self.values.copy()
        return Description(*head, *entries, storages)

    def absorb(self, other: "Description") -> None:
        """Takes on another part of the same object."""
        if other.flags & Flag.SHARDED and self.distributed_type in ("local", "dtensor"):
            self.distributed_type = other.distributed_type
        self.flags |= other.flags
        self.layout += other.layout
        self.tensors.extend(other.tensors)
        self.aliases += other.aliases
        self.values += other.values
        self.storages += other.storages
        self.checks += other.checks
        self.spans = self.spans.then(other.spans) if self.spans else other.spans

    def drop_repeats(self) -> None:
        """For a save: of a rank's entries under one name, all but shards count only once."""
        self.tensors.keep(_are_firsts(self.tensors.spreads(), self.tensors.names))
        are_kept = _are_firsts(
            [one.spread for one in self.values], [one.name for one in self.values]
        )
        self.values = list(itertools.compress(self.values, are_kept))

    def send(self, state: int) -> None:
        result = head_to_c(self.name, self.kind, self.distributed_type, self.layout, self.flags)
        result.names_hash = self.names_hash
        if self.spans:
            self.spans.fill(result)
        tensors = self.tensors.copy() if self.aliases else self.tensors
        for name, target in self.aliases:
            tensors.add_alias(name, target)
        if tensors:
            result.tensors, result.tensor_count = tensors.as_array(), len(tensors)
        if self.values:
            result.values, result.value_count = array_of_values(self.values), len(self.values)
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


def _are_firsts(spreads: list[int], names: list[bytes]) -> list[bool]:
    firsts: dict[bytes, int] = {}
    return [
        spread < Spread.LOCAL or firsts.setdefault(name, place) == place
        for place, (spread, name) in enumerate(zip(spreads, names, strict=True))
    ]


_json = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def _add_shard(
    tensors: Tensors, name: str, local: torch.Tensor, shard: Shard, frozen: bool
) -> None:
    flags = (abi.TENSOR_FROZEN if frozen else 0) | _replica_flags(shard)
    is_flat = shard.offsets is None
    # An empty shard may have any number of dimensions.
    sizes = local.shape if local.numel() else (0,) * len(shard.shape)
    tensors.add(
        to_c(name),
        dtypes.NAMES[local.dtype],
        shard.shape,
        local.stride(),
        local.data_ptr(),
        devices.number_of(local),
        Spread.SHARDED,
        flags | (abi.TENSOR_FLAT if is_flat else 0),
        (shard.offsets, None if is_flat else sizes),
        (shard.flat_begin, local.numel()) if is_flat else (0, 0),
        (shard.replica, shard.replicas),
    )


def place_among_replicas(tensor: abi.Tensor, shard: Shard) -> None:
    tensor.replica, tensor.replicas = shard.replica, shard.replicas
    tensor.flags |= _replica_flags(shard)


def _replica_flags(shard: Shard) -> int:
    finds = abi.TENSOR_FIND_REPLICAS if shard.finds_replicas else 0
    return finds | (abi.TENSOR_REPLICAS_DIFFER if shard.replicas_differ else 0)


def check_storable(name: str, tensor: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise RefusedError(f"{name} has no shape yet; run one forward before tracking its module")
    if tensor.is_meta:
        raise RefusedError(
            f"{name} is on the meta device; load it first, or give it memory with to_empty(). "
            "After that, tie its tied weights again, and compute its non-persistent buffers"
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
