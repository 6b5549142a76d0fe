"""The weights that one of our own strategies shards."""

from itertools import repeat
from typing import Protocol

import torch

from shardkeep._engines.pieces import Piece, Slot, Stepped
from shardkeep._engines.weights import Getter, Weight


class Owner(Protocol):
    distributed_type: str
    compute_dtype: torch.dtype | None  # if it is a narrow one

    def is_accumulating(self) -> bool: ...

    def note_new_masters(self) -> None: ...


class OwnWeight(Weight):
    """`master` is the module's parameter, except while the whole weight stands in for it."""

    def __init__(self, owner: Owner, master: torch.Tensor, slot: Slot) -> None:
        super().__init__(lambda: master)
        self.owner = owner
        self.slot = slot

    def is_sharded(self) -> bool:
        return self.slot.shard is not None

    def piece(self, name: str) -> Piece:
        return Piece(self.tensor(), self.slot.shard)

    def holders(self) -> list[Getter]:
        return []

    def steady_holders(self) -> list[Getter]:
        return [self.tensor]

    def stepped(self) -> Stepped:
        if self.slot.shard is None:
            return Stepped(self.tensor(), self.slot.weight)
        return Stepped(self.tensor(), slots=(self.slot,), size=self.slot.count)


def own_weight(parameter: object) -> OwnWeight | None:
    return getattr(parameter, "_shardkeep_weight", None)


def own_weights(parameters: list[object]) -> list[OwnWeight | None]:
    return list(map(getattr, parameters, repeat("_shardkeep_weight"), repeat(None)))
