"""Instances of classes, taken apart as the copy module does.

A checkpoint must not be able to run code of its choice. So a load imports nothing, calls no
function that a checkpoint names, and makes instances only of classes that hold data, of the
script's own, and of those from the package of the object that is being loaded.
"""

import argparse
import collections
import copyreg
import dataclasses
import enum
import logging
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from shardkeep.errors import MismatchError

_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_OF_TORCH = torch.Tensor, torch.nn.Module, torch.optim.Optimizer
_WHOLE = *_OF_TORCH, enum.Enum, type, types.ModuleType, logging.Logger
_ACTIONS = {"__call__", "__del__", "__setstate__"}
_NEW = vars(copyreg)["__newobj__"]
_LIBRARY_FOLDERS = ("/site-packages/", "/dist-packages/")


def is_stateful(value: object) -> bool:
    """A model's or an optimizer's state_dict() may issue collectives, so they must be tracked."""
    is_model = isinstance(value, torch.nn.Module) and next(value.parameters(), None) is not None
    is_tracked = is_model or isinstance(value, torch.optim.Optimizer)
    return not is_tracked and hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def can_be_made(kind: type, owner: object) -> bool:
    return look_up(name_of(kind)) is kind and (_holds_data(kind) or _is_trusted(kind, owner))


def find_class(name: str, owner: object) -> Any:
    kind = look_up(name)
    if not isinstance(kind, type):
        raise MismatchError(f"the checkpoint has a {name}; import that class before the load")
    if not can_be_made(kind, owner):
        raise MismatchError(
            f"the checkpoint has a {name}, which only a pickle could make; leave that object out "
            "with load(only=[...])"
        )
    return kind


def is_imported(name: str) -> bool:
    return look_up(name) is not None


def find_tensor_class(name: str) -> Any:
    """A subclass from any package but torch itself."""
    kind = look_up(name)
    is_tensor = isinstance(kind, type) and issubclass(kind, torch.Tensor)
    return find_class(name, kind if is_tensor else None)


def take_apart(value: Any) -> dict[str, Any] | None:
    """None if more than its class's __new__ would have to be called."""
    if isinstance(value, enum.Enum):
        return {"arguments": [value.value]}
    if type(value) in _NAMESPACES:
        return {"state": vars(value)}
    try:
        reduced = list(value.__reduce_ex__(2))
    except TypeError:
        return None
    make, arguments, state, items, pairs, *_ = reduced + [None] * 4
    if make is not _NEW or arguments[0] is not type(value):
        return None
    if (items and not isinstance(value, list)) or (pairs and not isinstance(value, dict)):
        return None
    parts = {
        "arguments": list(arguments[1:]),
        "items": list(items or ()),
        "pairs": dict(pairs or ()),
    }
    return {key: part for key, part in parts.items() if part} | {"state": state}


def begin(kind: Any, arguments: list[Any]) -> Any:
    if issubclass(kind, enum.Enum):
        return kind(arguments[0])  # with more, it would make a class
    return kind.__new__(kind, *arguments)


def complete(value: Any, parts: dict[str, Any]) -> None:
    kind, state = type(value), parts.get("state")
    if state is not None and hasattr(kind, "__setstate__"):
        kind.__setstate__(value, state)
    elif state is not None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        if attributes:
            vars(value).update(attributes)
        for name, attribute in slots.items():
            types.MemberDescriptorType.__set__(getattr(kind, name), value, attribute)
    if "items" in parts:
        list.extend(value, parts["items"])
    if "pairs" in parts:
        dict.update(value, parts["pairs"])


def leaves_in(value: Any, depth: int = 50, met: dict[int, Any] | None = None) -> Iterator[Any]:
    """Whatever is at the ends of its containers and attributes. It enters each of those once."""
    is_container = isinstance(value, dict | list | tuple | collections.deque)
    if not is_container and (isinstance(value, _WHOLE) or not hasattr(value, "__dict__")):
        yield value
        return
    met = {} if met is None else met
    if id(value) in met or not depth:
        return
    met[id(value)] = value
    if is_container:
        children = list(value.values() if isinstance(value, dict) else value)
    else:
        children = [value.state_dict() if is_stateful(value) else vars(value)]
    for child in children:
        yield from leaves_in(child, depth - 1, met)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    return (leaf for leaf in leaves_in(value) if isinstance(leaf, torch.Tensor))


def look_up(name: str) -> Any:
    """Without getattr, which may import."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found.__func__ if isinstance(found, staticmethod) else found


def _holds_data(kind: type) -> bool:
    is_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    acts = any(vars(base).keys() & _ACTIONS for base in kind.__mro__)
    is_record = (is_tuple or dataclasses.is_dataclass(kind)) and not acts
    is_distribution = kind.__module__.startswith("torch.distributions.") and not acts
    return is_record or is_distribution or issubclass(kind, enum.Enum) or kind in _NAMESPACES


def is_scripts_own(module: str) -> bool:
    if module.partition(".")[0] in (*sys.stdlib_module_names, "torch", "numpy"):
        return False
    file = getattr(sys.modules[module], "__file__", None) or ""
    is_installed = not file or any(folder in file for folder in _LIBRARY_FOLDERS)
    return module == "__main__" or not is_installed


def _is_trusted(kind: type, owner: object) -> bool:
    package = kind.__module__.partition(".")[0]
    if owner is None or package in sys.stdlib_module_names or package in ("torch", "numpy"):
        return False
    is_own = is_scripts_own(kind.__module__)
    bases = (owner if isinstance(owner, type) else type(owner)).mro()
    return is_own or any(base.__module__.partition(".")[0] == package for base in bases)
