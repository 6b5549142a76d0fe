"""Matches an imported optimizer whose source lacked the names or the groups of its parameters."""

import logging
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from torch.distributed.fsdp import FlatParameter

from shardkeep._core.offer import Offer
from shardkeep._tracked.import_notes import Notes
from shardkeep._tracked.optimizers.optimizer_layout import Layout
from shardkeep._tracked.optimizers.optimizer_settings import Settings
from shardkeep.errors import MismatchError

logger = logging.getLogger("shardkeep")

# State that has its parameter's shape, in torch's, DeepSpeed's and bitsandbytes' optimizers.
_ELEMENTWISE = (
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg"),
    *("grad_avg", "acc_delta", "sum", "ax", "prev", "step_size", "state1", "state2", "@master"),
)
_ADVICE = (
    "Its source has no names, so the parameters must be given to the optimizer in the same groups "
    "and order as in the run that saved it"
)


@dataclass
class Match:
    groups: list[tuple[int | None, list[str]]]  # a stored group's number, and its live keys
    names: dict[Hashable, str]  # under which each weight's state is stored

    def rewrite(self, settings: Settings) -> Settings:
        stored = settings["param_groups"]
        groups = [({} if n is None else stored[n]) | {"params": keys} for n, keys in self.groups]
        return settings | {"param_groups": groups}


def match(
    offer: Offer, notes: Notes, layout: Layout, settings: Settings, names: dict[Hashable, str]
) -> Match | None:
    """None if there is nothing to settle."""
    stored = [group["params"] for group in settings["param_groups"]]
    if notes.positional:
        return _by_position(offer, layout, stored, names)
    return Match(_regroup(offer.name, layout, stored), names) if notes.ungrouped else None


def _by_position(
    offer: Offer, layout: Layout, stored: list[list[str]], names: dict[Hashable, str]
) -> Match:
    """As load_state_dict() does, except that DeepSpeed drops frozen weights and empty groups."""

    def has_state(key: str) -> bool:
        return bool(offer.values.get(f"{offer.name}/{key}"))

    def trains(weight: Hashable) -> bool:
        return layout.keys[weight] not in layout.frozen_keys

    here, there = _in_order(offer.name, layout), dict(enumerate(stored))
    if len(here) != len(there):
        here = [weights for weights in here if any(map(trains, weights))]
        there = {n: keys for n, keys in there.items() if keys}
    if len(here) != len(there):
        there = {n: keys for n, keys in there.items() if any(map(has_state, keys))}
    if len(here) != len(there):
        raise MismatchError(
            f"'{offer.name}' has {len(layout.groups)} parameter groups and the checkpoint "
            f"{len(stored)}. {_ADVICE}"
        )
    shapes = {one.weight: tuple(one.tensor.shape) for one in layout.stepped if not one.slots}
    shapes |= {slot.weight: slot.shape for one in layout.stepped for slot in one.slots}
    result = Match([(number, []) for number in range(len(stored))], dict(names))
    for weights, (number, keys) in zip(here, there.items(), strict=True):
        result.groups[number][1].extend(layout.keys[weight] for weight in weights)
        if len(weights) != len(keys):
            counts = len(weights), len(keys)
            weights, keys = list(filter(trains, weights)), list(filter(has_state, keys))
            if keys and len(weights) != len(keys):
                raise MismatchError(
                    f"group {number} of '{offer.name}' has {counts[0]} parameters and the "
                    f"checkpoint's {counts[1]}. {_ADVICE}"
                )
        for weight, key in zip(weights, keys, strict=False):
            _check_shape(offer, key, layout.keys[weight], shapes[weight])
            result.names[weight] = f"{offer.name}/{key}"
    return result


def _in_order(name: str, layout: Layout) -> list[list[Hashable]]:
    groups = [[weight for one in group for weight in one.weights] for group in layout.groups]
    if not any(isinstance(one.tensor, FlatParameter) for one in layout.stepped):
        return groups
    logger.warning(
        "'%s' was imported without names, and FSDP1's flat parameters have an order of their own, "
        "so its state is taken to be in the order of the bare model's parameters(). If the old "
        "optimizer had another order, leave it out with only=[...]",
        name,
    )
    weights = (one for model in layout.models for one in model.structure.weights.values())
    order: dict[Any, int] = {}
    for weight in weights:
        order.setdefault(weight.identity(), len(order))
    return [sorted(group, key=order.__getitem__) for group in groups]


def _check_shape(offer: Offer, key: str, live_key: str, shape: tuple[int, ...]) -> None:
    for entry in _ELEMENTWISE:
        stored = offer.find(f"{offer.name}/{key}/{entry}")
        if stored and stored.shape != shape:
            raise MismatchError(
                f"parameter {key} of '{offer.name}' has {entry} of {list(stored.shape)} in the "
                f"checkpoint, but is {live_key} of {list(shape)} here. {_ADVICE}"
            )


def _regroup(
    name: str, layout: Layout, stored: list[list[str]]
) -> list[tuple[int | None, list[str]]]:
    numbers = {key: number for number, keys in enumerate(stored) for key in keys}
    live = {key for keys in layout.group_keys for key in keys}
    if unknown := sorted(numbers.keys() - live - layout.frozen_keys):
        raise MismatchError(
            f"the checkpoint has state of {unknown[0]}, which '{name}' does not step; give it the "
            "weights that the saving job's optimizer had"
        )
    groups = []
    for index, keys in enumerate(layout.group_keys):
        found = {numbers[key] for key in keys if key in numbers}
        if len(found) > 1:
            raise MismatchError(
                f"the weights in group {index} of '{name}' were saved with other settings; group "
                "the weights as the saving job did"
            )
        groups.append((next(iter(found), None), [key for key in keys if key in numbers]))
    return groups
