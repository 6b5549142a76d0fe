"""Gives a model what its own code has set on a copy that stood in for it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from shardkeep._tracked.models.skeleton import CONTAINERS, Skeleton
from shardkeep._tree import leaves_in

_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"_buffers", "_non_persistent_buffers_set"}
_ABSENT = object()


@contextlib.contextmanager
def writing_back(copy: Skeleton) -> Iterator[None]:
    """Buffers, attributes and the items of containers, unless they lead to the copy itself."""
    before = {id(twin): _attributes_of(twin) for twin in copy.copies.values()}
    yield
    for live, twin in copy.copies.items():
        for name, value in vars(twin).items():
            old, items = before[id(twin)].get(name, (_ABSENT, None))
            if name in _OF_EVERY_MODULE:
                continue
            if value is not old and _is_data(value):
                vars(live)[name] = value
            elif value is old and items is not None and name in vars(live):
                _follow(vars(live)[name], items, value)


def _attributes_of(twin: nn.Module) -> dict[str, tuple[Any, Any]]:
    """Each with its items as they are now, if it is a container that the copy has its own of."""
    return {
        name: (value, value.copy() if type(value) in CONTAINERS else None)
        for name, value in vars(twin).items()
        if name not in _OF_EVERY_MODULE
    }


def _follow(live: Any, old: Any, new: Any) -> None:
    if isinstance(new, dict):
        changed = {key: one for key, one in new.items() if old.get(key, _ABSENT) is not one}
        live.update({key: one for key, one in changed.items() if _is_data(one)})
        for key in old.keys() - new.keys():
            live.pop(key, None)
    elif isinstance(new, set):
        live -= old - new
        live |= new - old
    elif list(map(id, old)) != list(map(id, new)) and _is_data(new):
        live[:] = new


def _is_data(value: Any) -> bool:
    return not any(
        callable(leaf) or isinstance(leaf, nn.Parameter) or _is_of_a_weight(leaf)
        for leaf in leaves_in(value)
    )


def _is_of_a_weight(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and (leaf.is_meta or isinstance(leaf._base, nn.Parameter))
