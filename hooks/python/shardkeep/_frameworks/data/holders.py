"""The objects whose attributes make up the state of a script's own sampler."""

import inspect
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils import data

from shardkeep._frameworks.data import loaders
from shardkeep._frameworks.data.attributes import is_sampler
from shardkeep.extend import RandomStates

# Theirs go by a seed, a generator or set_epoch(), which are restored in other ways.
_LIBRARIES = ("torch.", "torchdata.", "accelerate.", "transformers.")
_CONTAINERS = list, tuple, dict
_FEW = 4096  # objects in one list or dict, which are looked into whatever they are
_ITERATION = "__iter__", "__next__"
_MOST_SETTINGS = 256
_STREAM = "stream"


class Holders:
    """The script's samplers, those within them, and the helpers that are theirs alone.

    What others hold too, such as a trainer or its arguments, is not the sampler's to restore.
    """

    def __init__(self, loader: Any) -> None:
        self._dataset = loader.dataset
        self._outer = {"sampler": loaders.sampler_of(loader), "batcher": loaders.batcher_of(loader)}
        stream = loaders.dataset_of(loader) if loaders.is_stream(loader) else None
        is_own = hasattr(stream, "__dict__") and not hasattr(stream, "state_dict")
        self._stream = {_STREAM: stream} if is_own else {}
        self._own: set[int] = set()  # the first values that nothing else held
        # A holder keeps its first name, wherever it moves in its list.
        self._first: dict[int, tuple[str, Any]] = {}
        self._first = {id(one): (name, one) for name, one in self.find(is_first=True).items()}

    def __bool__(self) -> bool:
        return bool(self._first)

    def find(self, *, is_first: bool = False) -> dict[str, Any]:
        seen = set(map(id, (*self._outer.values(), self._dataset)))
        found = [
            (name, one)
            for name, one in self._outer.items()
            if hasattr(one, "__dict__") and not type(one).__module__.startswith(_LIBRARIES)
        ]
        for name, holder in found:
            for key in vars(holder):
                if is_first:
                    self._own |= _own_among(vars(holder), key)
                for place, one in _places_in(vars(holder)[key]).items():
                    if id(one) not in seen and self._is_holder(one):
                        seen.add(id(one))
                        found.append(self._first.get(id(one), (f"{name}.{key}{place}", one)))
        return dict(found) | self._stream

    def is_state(self, name: str, value: Any, is_first: bool) -> bool:
        """Of an attribute of that holder. `is_first` says that it is the value that it had then."""
        if name == _STREAM:  # it may count its passes, and the rest is its data
            return type(value) in (int, float)
        # Such generators are restored with the loader's.
        if value is self._dataset or (
            name in self._outer and isinstance(value, RandomStates.TYPES)
        ):
            return False
        is_shared = is_first and id(value) not in self._own
        return not (is_shared and (isinstance(value, torch.nn.Parameter) or _is_settings(value)))

    def _is_holder(self, value: Any) -> bool:
        is_helper = id(value) in self._own and hasattr(value, "__dict__") and not callable(value)
        is_other = isinstance(value, (Iterable, data.Dataset, *RandomStates.TYPES))
        return is_sampler(value) or (is_helper and not is_other)


def _places_in(value: Any) -> dict[str, Any]:
    """The value itself, or its items if they are objects that can do something, unlike samples."""
    if not isinstance(value, _CONTAINERS):
        return {"": value}
    items = value.values() if isinstance(value, dict) else value
    first = next(iter(items), None)
    has_objects = hasattr(first, "__dict__") and (len(items) <= _FEW or _has_methods(type(first)))
    return {f"[{place}]": one for place, one in enumerate(items if has_objects else ())}


def _has_methods(kind: type) -> bool:
    members = (item for base in kind.__mro__[:-1] for item in vars(base).items())
    return not kind.__module__.startswith(_LIBRARIES) and any(
        inspect.isfunction(member) and (name in _ITERATION or not name.startswith("__"))
        for name, member in members
    )


def _own_among(attributes: dict[str, Any], key: str) -> set[int]:
    """The identities of that value and of its items, as far as nothing else holds them."""
    if sys.getrefcount(attributes[key]) > 2:  # the attribute, and the argument
        return set()
    places = _places_in(attributes[key])
    items = {id(places[at]) for at in places if sys.getrefcount(places[at]) <= 3}
    return items | {id(attributes[key])}


def _is_settings(value: Any) -> bool:
    """A script may fill its table of them in late, and change it for a resume."""
    is_table = isinstance(value, dict) and len(value) <= _MOST_SETTINGS
    return is_table and any(isinstance(one, str) for one in value.values())
