import logging
from collections.abc import Callable
from typing import Any

import torch

from shardkeep._abi import Flag, Kind, Part, Repair, Spread
from shardkeep._description import Description
from shardkeep._engines import dtensor, zero_redundancy
from shardkeep._error import Error
from shardkeep._offer import Offer
from shardkeep._tracked import optimizer_state
from shardkeep._tracked.base import Restoration, Tracked, add_tree, prepare_tree, whole_tree
from shardkeep._tracked.gradients import UsedGradients
from shardkeep._tracked.model import TrackedModel

logger = logging.getLogger("shardkeep")

# Starts the key of a parameter that is in no tracked model, and so is saved with its optimizer.
_UNNAMED = "#"


class TrackedOptimizer(Tracked):
    """State is keyed by parameter name, and set directly: load_state_dict() would cast it."""

    def __init__(
        self, name: str, optimizer: torch.optim.Optimizer, models: Callable[[], list[TrackedModel]]
    ) -> None:
        super().__init__(name)
        self.optimizer = optimizer
        self.gradients = UsedGradients(optimizer)
        self._models = models
        inner = zero_redundancy.inner_optimizer(name, optimizer)
        self.is_zero = inner is not None
        # The optimizer whose `state` is real.
        self.stateful = inner or optimizer

    def parameters(self) -> list[torch.Tensor]:
        return _parameters_of(self.optimizer)

    def describe(self, parts: Part, kept: Any) -> Description:
        description = Description(self.name, Kind.OPTIMIZER)
        if Part.STEADY in parts:
            keys, description = self._start()
            self._describe_state(description, keys, Part.REPLICATED in parts)
            if Part.REPLICATED in parts:
                add_tree(description, self.name, self._settings(keys), Spread.REPLICATED)
                description.flags |= Flag.ACCUMULATING if self.gradients.has_unused() else 0
            else:
                description.keep_only((Spread.SHARDED, Spread.LOCAL, Spread.PRIVATE))
        if Part.WATCH in parts:
            description.watch(
                value
                for parameter, state in list(self.stateful.state.items())
                if isinstance(parameter, dtensor.DTensor) or (self.is_zero and type(state) is dict)
                for value in state.values()
                if isinstance(value, torch.Tensor) and value.dim() > 0
            )
        return description

    def prepare_load(self, offer: Offer) -> Restoration:
        keys, destination = self._start()
        live = self._settings(keys)
        settings = prepare_tree(offer, destination, self.name, live)
        self._check_groups(settings()["param_groups"], live["param_groups"])
        states = {}
        for parameter in self.parameters():
            if keys[parameter].startswith(_UNNAMED):
                destination.add_tensor(f"{self.name}/{keys[parameter]}", parameter)
        for parameter in _parameters_of(self.stateful):
            states[parameter] = prepare_tree(
                offer,
                destination,
                f"{self.name}/{keys[parameter]}",
                self.stateful.state.get(parameter),
                optimizer_state.Placer(offer, destination, parameter),
            )

        def finish(_: Repair) -> None:
            self._apply_settings(settings())
            for parameter, stored in states.items():
                self.stateful.state.pop(parameter, None)
                if state := stored():
                    self.stateful.state[parameter] = state

        return Restoration(destination, finish)

    def assemble(self, offer: Offer, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
        groups = whole_tree(offer.value(self.name), tensors)["param_groups"]
        keys = [key for group in groups for key in group["params"]]
        states = {key: whole_tree(offer.value(f"{self.name}/{key}"), tensors) for key in keys}
        return {"state": {key: s for key, s in states.items() if s}, "param_groups": groups}

    def _start(self) -> tuple[dict[torch.Tensor, str], Description]:
        """Each parameter's key, and a description with all but the entries."""
        parameters = self.parameters()
        keys, models = self._name_parameters(parameters)
        shards = {keys[p]: dtensor.shard_of(keys[p], p) for p in parameters}
        types = [model.distributed_type for model in models if model.anatomy.sharded]
        description = Description(self.name, Kind.OPTIMIZER)
        if self.is_zero:
            description.distributed_type = "zero_redundancy"
        elif any(shards.values()):
            description.distributed_type = types[0] if types else "dtensor"
        elif models:
            description.distributed_type = models[0].distributed_type
        if self.is_zero or any(shards.values()):
            description.flags |= Flag.SHARDED
            description.layout = " ".join(
                f"{list(shard.offsets)}{list(dtensor.local_of(parameter).shape)}"
                for parameter, shard in zip(parameters, shards.values(), strict=False)
                if shard
            )
        return keys, description

    def _name_parameters(
        self, parameters: list[torch.Tensor]
    ) -> tuple[dict[torch.Tensor, str], list[TrackedModel]]:
        """Also gives the models that have them. Keys start with a model's name if several do."""
        found: dict[TrackedModel, dict[torch.Tensor, str]] = {}
        named: set[torch.Tensor] = set()
        for model in self._models():
            weights = {get(): key for key, get in reversed(model.look().weights.items())}
            mine = {p: weights[p] for p in parameters if p in weights}
            if mine.keys() - named:
                # A model that has all that earlier ones have, such as their parent, replaces them.
                found = {model: mine} if mine.keys() >= named else found | {model: mine}
                named |= mine.keys()
        keys = {
            parameter: f"{_UNNAMED}{g}.{i}"
            for g, group in enumerate(self.optimizer.param_groups)
            for i, parameter in enumerate(group["params"])
        }
        for model, mine in reversed(found.items()):
            prefix = f"{model.name}/" if len(found) > 1 else ""
            keys.update({parameter: prefix + key for parameter, key in mine.items()})
        return keys, list(found)

    def _describe_state(
        self, description: Description, keys: dict[torch.Tensor, str], as_caller: bool
    ) -> None:
        states = {p: self.stateful.state.get(p, {}) for p in _parameters_of(self.stateful)}
        if not optimizer_state.is_elementwise(states.items()):
            description.flags |= Flag.BOUND_TO_LAYOUT
        for parameter, key in keys.items():
            name = f"{self.name}/{key}"
            if key.startswith(_UNNAMED):
                description.add_tensor(name, parameter)
            if parameter not in states:
                continue
            if self.is_zero:
                add_tree(description, name, states[parameter], Spread.SHARDED)
            elif dtensor.is_sharded(parameter):
                optimizer_state.add_beside_shard(description, name, parameter, states[parameter])
            elif as_caller:
                add_tree(description, name, states[parameter], Spread.REPLICATED)

    def _settings(self, keys: dict[torch.Tensor, str]) -> dict[str, Any]:
        """All that belongs to no one parameter."""
        settings: dict[str, Any] = {
            "class": type(self.stateful).__name__,
            "param_groups": [
                {key: value for key, value in group.items() if key != "param_names"}
                | {"params": [keys[parameter] for parameter in group["params"]]}
                for group in self.optimizer.param_groups
            ],
        }
        state = self.stateful.state
        if other := {key: state[key] for key in state if not isinstance(key, torch.Tensor)}:
            settings["state"] = other
        overrides = type(self.stateful).state_dict is not torch.optim.Optimizer.state_dict
        if overrides or self.stateful._optimizer_state_dict_post_hooks:
            own = self.stateful.state_dict()
            settings["extra"] = {k: own[k] for k in own if k not in ("state", "param_groups")}
        return settings

    def _apply_settings(self, settings: dict[str, Any]) -> None:
        if settings["class"] != type(self.stateful).__name__:
            logger.warning(
                "'%s' was saved as %s and is loaded into %s",
                *(self.name, settings["class"], type(self.stateful).__name__),
            )
        if settings.get("extra"):
            self.stateful.load_state_dict(self.stateful.state_dict() | settings["extra"])
        for group, stored in zip(
            self.optimizer.param_groups, settings["param_groups"], strict=True
        ):
            group.update({key: value for key, value in stored.items() if key != "params"})
        if self.is_zero:
            zero_redundancy.pass_on_settings(self.optimizer)
        self.stateful.state.update(settings.get("state", {}))

    def _check_groups(self, stored: list[Any], live: list[Any]) -> None:
        if len(stored) != len(live):
            raise Error(
                f"'{self.name}' has {len(live)} parameter groups and the checkpoint {len(stored)}; "
                "before the load, add the groups that the saving job had added"
            )
        for number, (there, here) in enumerate(zip(stored, live, strict=True)):
            missing = sorted(set(here["params"]) - set(there["params"]))
            unexpected = sorted(set(there["params"]) - set(here["params"]))
            if missing or unexpected:
                raise Error(
                    f"group {number} of '{self.name}' does not match the checkpoint. Missing from "
                    f"the checkpoint: {_some(missing)}. Only in the checkpoint: {_some(unexpected)}"
                )


def _parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    groups = optimizer.param_groups
    return list(dict.fromkeys(parameter for group in groups for parameter in group["params"]))


def _some(keys: list[str], most: int = 8) -> str:
    more = f" and {len(keys) - most} more" if len(keys) > most else ""
    return (", ".join(keys[:most]) or "none") + more
