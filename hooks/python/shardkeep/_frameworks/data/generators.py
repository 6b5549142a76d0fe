"""Finds the random generators within a dataset, its transforms, a sampler or a collator."""

import functools
import inspect
import random
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from shardkeep.extend import RandomStates

_WRAPPED_AS = {"dataset", "data_collator", "collator", "transform", "__self__", "func"}
_MOST_DEPTH = 8
# A longer list is looked into only if its first item has a generator.
_FEW = 64
_PLAIN = {type(None), bool, int, float, str}
_CODE = type, types.ModuleType, types.BuiltinFunctionType


def find_within(roots: dict[str, Any]) -> dict[str, Any]:
    """By their paths."""
    return {
        f"{path}.{key}": one
        for path, _, attributes in _walk(roots)
        for key, one in attributes.items()
        if isinstance(one, RandomStates.TYPES) and not isinstance(one, random.SystemRandom)
    }


def make_missing(roots: dict[str, Any], states: dict[str, Any]) -> None:
    """Those that are made at their first use, as in a worker or by transformers' collators."""
    holders = {path: holder for path, holder, _ in _walk(roots)}
    for name, state in states.items():
        path, _, key = name.rpartition(".")
        holder: Any = holders.get(path)
        if key == "generator" and hasattr(holder, "create_rng") and torch.is_tensor(state):
            # That also notes the process that it is for. An older one takes no argument.
            holder.create_rng(*["pt"] * bool(inspect.signature(holder.create_rng).parameters))
        elif hasattr(holder, "__dict__") and getattr(holder, key, None) is None:
            setattr(holder, key, _new_for(state))


def _new_for(state: Any) -> Any:
    if isinstance(state, torch.Tensor):
        return torch.Generator()
    if not isinstance(state, dict):
        return random.Random()
    kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
    bits = kinds[state["bit_generator"]]()
    return np.random.RandomState(bits) if "has_gauss" in state else np.random.Generator(bits)


def _walk(roots: dict[str, Any]) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Each holder with its path and its attributes."""
    pending = [(path, holder, 0) for path, holder in roots.items()]
    met = set(map(id, roots.values()))
    for path, holder, depth in pending:
        attributes = _attributes_of(holder)
        yield path, holder, attributes
        for key in attributes if depth < _MOST_DEPTH else ():
            if type(attributes[key]) in _PLAIN:
                continue
            for place, inner in _parts_under(holder, attributes, key).items():
                if id(inner) not in met:
                    met.add(id(inner))
                    pending.append((f"{path}.{key}{place}", inner, depth + 1))


def _parts_under(holder: Any, attributes: dict[str, Any], key: str) -> dict[str, Any]:
    """What makes samples. A trainer that others hold too has generators that are not the data's."""
    is_unshared = sys.getrefcount(attributes[key]) <= 2  # the attribute, and the argument
    value = attributes[key]
    if key in _WRAPPED_AS or _makes_samples(value):
        return {"": value}
    if not isinstance(value, list | tuple | dict):
        is_helper = is_unshared and hasattr(value, "__dict__") and isinstance(holder, data.Dataset)
        return {"": value} if is_helper and not callable(value) else {}
    items = value.values() if isinstance(value, dict) else value
    if len(items) > _FEW:
        # They may be millions, and are taken to be alike.
        first = next(iter(items))
        if not (_makes_samples(first) and find_within({"": first})):
            return {}
    return {f"[{place}]": one for place, one in enumerate(items) if _makes_samples(one)}


def _makes_samples(value: Any) -> bool:
    if isinstance(value, torch.nn.Module):
        return next(value.parameters(), None) is None
    return isinstance(value, data.Dataset) or (callable(value) and not isinstance(value, _CODE))


def _attributes_of(holder: Any) -> dict[str, Any]:
    """For a function, what it was bound to."""
    if isinstance(holder, types.MethodType):
        return {"__self__": holder.__self__}
    if isinstance(holder, functools.partial):
        given = {str(place): one for place, one in enumerate(holder.args)}
        return given | holder.keywords | {"func": holder.func}
    if isinstance(holder, types.FunctionType):
        cells = zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True)
        found = {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
        shared = holder.__globals__
        named = {name: shared[name] for name in holder.__code__.co_names if name in shared}
        # The functions that it calls would lead through whole libraries.
        return found | {k: one for k, one in named.items() if type(one) is not types.FunctionType}
    return getattr(holder, "__dict__", {})
