"""The models that a Trainer holds and does not train, such as a reference or a teacher."""

import logging
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils.modeling import get_state_dict_offloaded_model
from torch import nn

from shardkeep.errors import Error, MismatchError
from shardkeep.extend import Integration, Untrained, bare_module

logger = logging.getLogger("shardkeep")

_SAMPLED_WEIGHTS = 16
# A longer container holds samples or logs, and would be gone through at every step.
_MOST_ITEMS = 1024


class Companions:
    """Its own state tells of those that the Trainer has made only during training.

    A copy of the trained model is stored, and a load makes it again. The script makes any other.
    """

    def __init__(self, integration: Integration, trainer: Any) -> None:
        """Once the Trainer's model and optimizer are tracked."""
        self._integration, self._trainer = weakref.proxy(integration), weakref.proxy(trainer)
        self._known = set(map(id, integration.parameters()))
        self._held = dict(_modules_of(trainer))
        self._first = self._find()
        self._current = dict(self._first)
        self._stored: dict[str, Any] = {}
        for name, module in self._first.items():
            self._track(name, module, has_changed=False)

    def follow(self) -> None:
        """After each step, since a Trainer may put a new model in the place of one."""
        held = dict(_modules_of(self._trainer))
        if held == self._held:
            return
        self._held = held
        before, self._current = self._current, self._find()
        for name, module in self._current.items():
            if before.get(name) is module:
                continue
            if name in self._first or self._is_a_copy(name, module):
                self._track(name, module, has_changed=True)
            elif (saved := self._stored.pop(name, {}).get("samples")) and not torch.allclose(
                torch.tensor(saved), torch.tensor(_sample(module)), rtol=0.01, equal_nan=True
            ):
                raise MismatchError(
                    f"the Trainer has made its {name} during training, with other weights than the "
                    "saving job's had. Seed it, or if it may differ, make it before train()"
                )

    def state_dict(self) -> dict[str, Any]:
        late = {name: one for name, one in self._current.items() if name not in self._first}
        return self._stored | {name: self._describe(name, one) for name, one in late.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stored = {name: one for name, one in state.items() if name not in self._first}

    def restore_copies(self, checkpoint: str) -> None:
        """After the load. On all ranks."""
        names = [name for name, one in self._stored.items() if "training" in one]
        for name in names:
            flags = self._stored.pop(name)
            copy = self._integration.keeper.gather("model").train(flags["training"])
            setattr(self._trainer, name, copy.requires_grad_(flags["requires_grad"]))
        self.follow()
        if names:
            self._integration.keeper.load(checkpoint, only=[f"@{name}" for name in names])

    def _describe(self, name: str, module: nn.Module) -> dict[str, Any]:
        if not self._is_a_copy(name, module):
            return {"samples": _sample(module)}
        requires_grad = any(one.requires_grad for one in module.parameters())
        return {"training": module.training, "requires_grad": requires_grad}

    def _is_a_copy(self, name: str, module: nn.Module) -> bool:
        trained = bare_module(self._trainer.model)
        is_attribute = vars(self._trainer).get(name) is module
        return (
            is_attribute and isinstance(trained, type(module)) and _sizes(module) == _sizes(trained)
        )

    def _find(self) -> dict[str, nn.Module]:
        trained, known = bare_module(self._trainer.model), set(self._known)
        found, pending = {}, list(self._held.items())
        for name, module in pending:
            own = set(map(id, module.parameters()))
            if own <= known or module is trained:
                continue
            if any(one is trained for one in module.modules()):  # as a loss may hold it
                pending += ((f"{name}_{key}", one) for key, one in module.named_children())
                continue
            known |= own
            found[name] = module
        return found

    def _track(self, name: str, module: nn.Module, *, has_changed: bool) -> None:
        try:
            is_offloaded = any(one.is_meta for one in module.parameters())
            held = _with_offloaded_weights(module) if is_offloaded else module
            self._integration.track({f"@{name}": Untrained(held, has_changed)})
        except (Error, ValueError) as error:
            logger.warning(
                "checkpoints will not notice a change of the Trainer's %s: %s. Make sure "
                "yourself that a resumed job loads the same one",
                name,
                str(error).replace(f"@{name}", name),
            )


def _sizes(module: nn.Module) -> list[int]:
    """DeepSpeed leaves a weight's size beside it."""
    return [getattr(one, "ds_numel", one.numel()) for one in module.parameters()]


def _sample(module: nn.Module) -> list[float]:
    """The first element of some weights that are whole, and then zeros."""
    whole = [one for one in module.parameters() if type(one) is nn.Parameter and one.numel()]
    chosen = whole[:: len(whole) // _SAMPLED_WEIGHTS + 1]
    firsts = [float(one.detach().flatten()[0].real) for one in chosen if not one.is_meta]
    return firsts + [0.0] * (_SAMPLED_WEIGHTS - len(firsts))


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
        elif isinstance(value, list | tuple | dict) and len(value) <= _MOST_ITEMS:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            found = (one for one in items if isinstance(one[1], nn.Module))
            yield from ((f"{name}_{key}".replace("/", "_"), module) for key, module in found)
