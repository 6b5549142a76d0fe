"""What a strategy keeps for a model that it shards. Core knows it, so this only passes calls on."""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from shardkeep._core.description import Description
from shardkeep._core.offer import Offer
from shardkeep._engines.own import Owner, owners_of
from shardkeep._ffi.abi import Kind, Part
from shardkeep._tracked.base import Loading, Restoration, Tracked
from shardkeep._tracked.models.model import TrackedModel
from shardkeep.errors import Error


@dataclass(slots=True)
class _ByCore(Description):
    add_to: Callable[[int], None] = lambda state: None

    def send(self, state: int) -> None:
        self.add_to(state)


class TrackedStrategy(Tracked):
    """It is empty once its model has become part of a larger sharded one."""

    def __init__(self, name: str, owner: Owner) -> None:
        super().__init__(name)
        self._owner = owner

    def describe(self, parts: Part, kept: Any) -> Description:
        return self._through(functools.partial(self._owner.describe_state, self.name, parts))

    def prepare_load(self, offer: Offer, loading: Loading) -> Restoration:
        destination = self._through(functools.partial(self._owner.prepare_state, offer.source))
        return Restoration(destination, lambda _: self._owner.restore_state())

    def assemble(self, offer: Offer, tensors: dict[str, torch.Tensor]) -> Any:
        raise Error(f"'{self.name}' has no live object, so it cannot be gathered")

    def _through(self, add_to: Callable[[int], None]) -> Description:
        if self._owner.has_state:
            return _ByCore(self.name, Kind.OTHER, add_to=add_to)
        return Description(self.name, Kind.OTHER)


def find_states(models: list[TrackedModel]) -> dict[str, Tracked]:
    """Each goes with the first model that has it."""
    names: dict[Owner, str] = {}
    counts: Counter[str] = Counter()
    for model in models:
        for owner in owners_of(model.structure.tensors()):
            if owner.has_state and owner not in names:
                names[owner] = f"@strategy{counts[model.name] or ''}:{model.name}"
                counts[model.name] += 1
    return {name: TrackedStrategy(name, owner) for owner, name in names.items()}
