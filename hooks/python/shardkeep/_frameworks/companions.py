"""The models that a Trainer holds and does not train, such as a reference or a teacher."""

import logging
from collections.abc import Iterator
from typing import Any

from accelerate.utils.modeling import get_state_dict_offloaded_model
from torch import nn

from shardkeep.errors import Error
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
            is_offloaded = any(one.is_meta for one in module.parameters())
            held = _with_offloaded_weights(module) if is_offloaded else module
            integration.track({f"@{name}": Untrained(held)})
        except (Error, ValueError) as error:
            logger.warning(
                "checkpoints will not notice a change of the Trainer's %s: %s. Make sure "
                "yourself that a resumed job loads the same one",
                name,
                str(error).replace(f"@{name}", name),
            )


def _with_offloaded_weights(module: nn.Module) -> nn.Module:
    """Has them under the same keys. Those on a disk stay mapped."""
    root, weights = nn.Module(), dict(module.named_parameters(remove_duplicate=False))
    for key, tensor in get_state_dict_offloaded_model(module).items():
        *path, last = key.split(".")
        owner: Any = root
        for part in path:
            owner = owner._modules.setdefault(part, nn.Module())
        if key in weights:
            owner.register_parameter(last, nn.Parameter(tensor, weights[key].requires_grad))
        else:
            owner.register_buffer(last, tensor)
    return root


def _modules_of(trainer: Any) -> Iterator[tuple[str, nn.Module]]:
    for name, value in list(vars(trainer).items()):
        if isinstance(value, nn.Module):
            yield name, value
        elif isinstance(value, list | tuple | dict) and not name.endswith("dataset"):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            found = (one for one in items if isinstance(one[1], nn.Module))
            yield from ((f"{name}_{key}".replace("/", "_"), module) for key, module in found)
