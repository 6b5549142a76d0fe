"""A scheduler's lists have an entry for each parameter group, and layouts differ in those.

Beside each part of a split optimizer, its scheduler stores those lists under the part's name.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from shardkeep import _tree
from shardkeep._core.offer import Offer
from shardkeep._tracked.base import Home, Loading
from shardkeep.errors import MismatchError

_BY_GROUP = (
    "base_lrs",
    "_last_lr",
    "lr_lambdas",
    "min_lrs",
    "max_lrs",
    "base_momentums",
    "max_momentums",
)


class Schedulers:
    """Those of several optimizers. States that differ only by group are stored once."""

    def __init__(self, schedulers: Sequence[Any], is_split: Callable[[Any], bool]) -> None:
        self.members = schedulers
        self.optimizer = schedulers[0].optimizer
        self._is_split = is_split

    def state_dict(self) -> Any:
        states = [one.state_dict() for one in self.members]
        has_parts = all(self._is_split(one.optimizer) for one in self.members)
        shown = {repr(_select(one, False) if has_parts else one) for one in states}
        return states[0] if len(shown) == 1 else states

    def load_state_dict(self, states: list[Any]) -> None:
        for scheduler, own in zip(self.members, states, strict=True):
            scheduler.load_state_dict(copy.deepcopy(own))


def members_of(stateful: Any) -> Sequence[Any]:
    return stateful.members if isinstance(stateful, Schedulers) else [stateful]


def encode_lists(scheduler: Any) -> Any:
    """As a value with no tensors, which any rank can read."""
    lists = tree_map_only(torch.Tensor, torch.Tensor.tolist, _select(scheduler.state_dict(), True))
    return _tree.encode(lists, "a scheduler", lambda *_: None)


def check_count(offer: Offer, stateful: Any) -> None:
    stored, count = offer.value(offer.name), len(members_of(stateful))
    is_scheduler = isinstance(stateful, Schedulers | torch.optim.lr_scheduler.LRScheduler)
    if is_scheduler and isinstance(stored, list) and len(stored) != count:
        raise MismatchError(
            f"the checkpoint has {len(stored)} different schedulers for a rank that now has "
            f"{count}; resume on the same stages, or leave them out with load(only=[...])"
        )


def regroup(stateful: Any, stored: Any, live: Any, offer: Offer, loading: Loading) -> Any:
    """The stored state, for the groups that the optimizer has here."""
    if isinstance(stateful, Schedulers):
        states = stored if isinstance(stored, list) else [stored] * len(stateful.members)
        pairs = zip(stateful.members, states, strict=True)
        return [regroup(one, own, one.state_dict(), offer, loading) for one, own in pairs]
    scheduler = getattr(stateful, "scheduler", stateful)  # inside Accelerate's wrapper
    groups = id(getattr(getattr(scheduler, "optimizer", None), "param_groups", None))
    homes = loading.group_homes.get(groups)
    is_divided = homes is not None
    if homes is None:
        homes = {mine: ("", there) for mine, there in loading.group_pairs.get(groups, {}).items()}
    parts = {
        part: _tree.decode(offer.values[offer.name + part], lambda *_: torch.empty(()))
        for part, _ in homes.values()
        if part and offer.name + part in offer.values
    }
    return _regroup(stored, live, homes, parts | {"": stored}, is_divided) if homes else stored


def _regroup(
    stored: Any, live: Any, homes: dict[int, Home], parts: dict[str, Any], is_divided: bool
) -> Any:
    if not isinstance(stored, dict) or not isinstance(live, dict):
        return stored
    state = dict(stored)
    for key in stored.keys() & live.keys():
        there, here = stored[key], live[key]
        if key == "_schedulers" and len(there) == len(here):
            inner = [{name: one[key][i] for name, one in parts.items()} for i in range(len(here))]
            triples = zip(there, here, inner, strict=True)
            state[key] = [_regroup(one, own, homes, of, is_divided) for one, own, of in triples]
        elif key in _BY_GROUP and (is_divided or len(there) != len(here)):
            state[key] = list(here)
            for mine, (part, number) in homes.items():
                entries = parts.get(part, stored).get(key, ())
                if mine < len(here) and number < len(entries):
                    state[key][mine] = _like(here[mine], entries[number])
    return state


def _like(live: Any, entry: Any) -> Any:
    is_number = isinstance(entry, float | int)
    return live.new_tensor(entry) if is_number and isinstance(live, torch.Tensor) else entry


def _select(state: dict[str, Any], by_group: bool) -> dict[str, Any]:
    """The entries that are lists by group, or the others."""
    inner = [_select(one, by_group) for one in state.get("_schedulers", ())]
    chosen = {key: one for key, one in state.items() if (key in _BY_GROUP) == by_group}
    return chosen | ({"_schedulers": inner} if inner else {})
