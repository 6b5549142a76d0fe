"""A scheduler's lists have an entry for each parameter group, and layouts differ in those."""

from typing import Any

from shardkeep._tracked.base import Loading

_BY_GROUP = (
    "base_lrs",
    "_last_lr",
    "lr_lambdas",
    "min_lrs",
    "max_lrs",
    "base_momentums",
    "max_momentums",
)


def regroup(stateful: Any, stored: Any, live: Any, loading: Loading) -> Any:
    """The stored state, for the groups that the optimizer has here."""
    scheduler = getattr(stateful, "scheduler", stateful)  # inside Accelerate's wrapper
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
    pairs = loading.group_pairs.get(id(groups))
    return stored if pairs is None else _regroup(stored, live, pairs)


def _regroup(stored: Any, live: Any, pairs: dict[int, int]) -> Any:
    if not isinstance(stored, dict) or not isinstance(live, dict):
        return stored
    state = dict(stored)
    for key in stored.keys() & live.keys():
        there, here = stored[key], live[key]
        if key == "_schedulers" and len(there) == len(here):
            state[key] = [_regroup(*pair, pairs) for pair in zip(there, here, strict=True)]
        elif key in _BY_GROUP and len(there) != len(here):
            state[key] = [
                there[pairs[i]] if pairs.get(i, len(there)) < len(there) else own
                for i, own in enumerate(here)
            ]
    return state
