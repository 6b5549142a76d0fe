"""The models that a Trainer holds and does not train, such as a reference or a teacher."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from shardkeep._abi import Flag
from shardkeep._error import Error
from shardkeep._keeper import Keeper
from shardkeep._tracked.base import SelfTracking, Tracked
from shardkeep._tracked.models.model import TrackedModel

logger = logging.getLogger("shardkeep")


@dataclass
class _Companion(SelfTracking):
    """The script makes it again, so it is stored only once it has changed."""

    module: nn.Module

    def _tracked_as(self, name: str) -> Tracked:
        tracked = TrackedModel(name, self.module, is_fixed=True)
        tracked.omission = Flag.WITHOUT_FROZEN
        tracked.note_frozen_weights()
        return tracked


def track_companions(keeper: Keeper, trainer: Any) -> None:
    """Once its model and optimizer are tracked."""
    registry = keeper._registry
    known = {id(one) for model in registry.models() for one in model.module.parameters()}
    known |= {id(one) for optimizer in registry.optimizers() for one in optimizer.parameters()}
    for name, module in _modules_of(trainer):
        own = set(map(id, module.parameters()))
        if not own or own & known:
            continue
        known |= own
        try:
            if any(one.is_meta for one in module.parameters()):
                raise Error("some of its weights are offloaded")
            keeper._tracking.track({f"@{name}": _Companion(module)})
        except Error as error:
            logger.warning(
                "checkpoints will not notice a change of the Trainer's %s: %s", name, error
            )


def _modules_of(trainer: Any) -> Iterator[tuple[str, nn.Module]]:
    for name, value in list(vars(trainer).items()):
        if isinstance(value, nn.Module):
            yield name, value
        elif isinstance(value, list | tuple) and not name.endswith("dataset"):
            found = (one for one in enumerate(value) if isinstance(one[1], nn.Module))
            yield from ((f"{name}_{index}", module) for index, module in found)
