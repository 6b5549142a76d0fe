"""The models that a Trainer holds and does not train, such as a reference or a teacher."""

import logging
from collections.abc import Iterator
from typing import Any

from torch import nn

from shardkeep.errors import Error, RefusedError
from shardkeep.extend import Integration, Untrained, bare_module

logger = logging.getLogger("shardkeep")


def track_companions(integration: Integration, trainer: Any) -> None:
    """Once its model and optimizer are tracked."""
    known = set(map(id, integration.parameters()))
    trained = {bare_module(trainer.model)}
    for name, module in _modules_of(trainer):
        own = set(map(id, module.parameters()))
        if own <= known or not trained.isdisjoint(module.modules()):
            continue
        known |= own
        try:
            if any(one.is_meta for one in module.parameters()):
                raise RefusedError("some of its weights are offloaded")
            integration.track({f"@{name}": Untrained(module)})
        except Error as error:
            logger.warning(
                "checkpoints will not notice a change of the Trainer's %s: %s. Make sure "
                "yourself that a resumed job loads the same one",
                name,
                str(error).replace(f"@{name}", name),
            )


def _modules_of(trainer: Any) -> Iterator[tuple[str, nn.Module]]:
    for name, value in list(vars(trainer).items()):
        if isinstance(value, nn.Module):
            yield name, value
        elif isinstance(value, list | tuple | dict) and not name.endswith("dataset"):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            found = (one for one in items if isinstance(one[1], nn.Module))
            yield from ((f"{name}_{key}".replace("/", "_"), module) for key, module in found)
