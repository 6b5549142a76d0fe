"""The weights that one of our own strategies shards."""

from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import nn

from shardkeep._engines.engine import Engine
from shardkeep._engines.pieces import Piece, Slot, Stepped
from shardkeep._engines.weights import Getter, Weight


class Owner(Protocol):
    distributed_type: str
    compute_dtype: torch.dtype | None  # if it is a narrow one
    is_whole: bool  # each rank has all of its replica's masters
    has_state: bool  # of the strategy's own

    def is_accumulating(self) -> bool: ...

    def begin_step(self) -> None: ...

    def note_new_masters(self) -> None: ...

    def expect_steps(self, indices: list[int]) -> None: ...

    def describe_state(self, name: str, parts: int, state: int) -> None: ...

    def prepare_state(self, offered: Any, destinations: int) -> None: ...

    def restore_state(self) -> None: ...


class OwnWeight(Weight):
    """`master` is the module's parameter, except while the whole weight stands in for it.

    One that is sharded is either in flat slices, or `has_owners`, which hold it whole and in its
    shape while other ranks have an empty tensor. Replicas that differ are owners too.
    """

    def __init__(self, owner: Owner, index: int, master: torch.Tensor, slot: Slot) -> None:
        super().__init__(lambda: master)
        self.owner = owner
        self.index = index  # among the owner's parameters
        self.slot = slot
        shard = slot.shard
        self.has_owners = shard is not None and shard.offsets is not None
        self.is_elsewhere = self.has_owners and slot.count == 0
        self.has_equal_replicas = shard is not None and shard.finds_replicas
        self.replicas_differ = shard is not None and shard.replicas_differ

    def is_sharded(self) -> bool:
        return self.slot.shard is not None

    def piece(self, name: str) -> Piece:
        return Piece(self.tensor(), self.slot.shard)

    def holders(self) -> list[Getter]:
        return []

    def steady_holders(self) -> list[Getter]:
        return [self.tensor]

    def stepped(self) -> Stepped:
        if self.slot.shard is None or self.has_owners:
            return Stepped(self.tensor(), self.slot.weight)
        return Stepped(self.tensor(), slots=(self.slot,), size=self.slot.count)


def own_weight(parameter: object) -> OwnWeight | None:
    return getattr(parameter, "_shardkeep_weight", None)


def owners_of(parameters: Iterable[object]) -> dict[Any, list[int]]:
    """Each with the indices of its own among them."""
    found: dict[Owner, list[int]] = {}
    for weight in filter(None, map(own_weight, parameters)):
        found.setdefault(weight.owner, []).append(weight.index)
    return found


class Own(Engine):
    mark = "_shardkeep_weight"
    packages = ("shardkeep._sharding",)

    def __init__(self, name: str, modules: list[nn.Module]) -> None:
        parameters = (one for module in modules for one in list(module._parameters.values()))
        weights = list(filter(None, map(own_weight, parameters)))
        self._owners = list(dict.fromkeys(weight.owner for weight in weights))
        self.distributed_type = self._owners[0].distributed_type
        self.is_sharded = any(weight.is_sharded() for weight in weights)

    def weight(self, module: nn.Module, name: str, parameter: torch.Tensor | None) -> Weight | None:
        return own_weight(parameter)

    def is_accumulating(self) -> bool:
        return any(owner.is_accumulating() for owner in self._owners)

    def compute_dtype(self) -> torch.dtype | None:
        return self._owners[0].compute_dtype

    def after_load(self, is_stale: bool) -> None:
        for owner in self._owners:
            owner.note_new_masters()
