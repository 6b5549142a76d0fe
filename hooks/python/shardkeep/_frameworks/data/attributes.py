"""A sampler's attributes as JSON."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from shardkeep.extend import RandomStates

_PLAIN = {type(None), bool, int, float, str}
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}


class UnknownValueError(Exception):
    """It is not one that a new process could have again."""


class Codec:
    """Any other object, such as a sample, is known by its place among the first values."""

    def __init__(self, first: Iterable[Any]) -> None:
        self._objects: list[Any] = []
        self._numbers: dict[int, int] = {}  # by identity
        self._is_learning = True
        for value in first:
            try:
                self.encode(value)
            except (UnknownValueError, RecursionError):
                continue
        self._is_learning = False

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is list:
            return value if set(map(type, value)) <= _PLAIN else list(map(self.encode, value))
        if kind in _SEQUENCES.values():
            return {kind.__name__: self.encode(list(value))}
        if isinstance(value, dict):
            return {"keys": self.encode(list(value)), "values": self.encode([*value.values()])}
        if isinstance(value, np.ndarray | np.generic):
            return {"numpy": self.encode(value.tolist()), "dtype": value.dtype.str}
        if kind is torch.Tensor and value.layout == torch.strided and not value.is_meta:
            return {"torch": self.encode(value.tolist()), "dtype": str(value.dtype)}
        if isinstance(value, RandomStates.TYPES) and kind.__name__ != "SystemRandom":
            state = RandomStates({"own": value}).state_dict()
            return {"object": self._number_of(value), "state": self.encode(state)}
        if isinstance(value, Iterator):
            raise UnknownValueError
        return {"object": self._number_of(value)}

    def decode(self, node: Any, live: Any = None) -> Any:
        """`live` gives what is not stored: a dict's class, a tensor's device, a deque's limit."""
        if isinstance(node, list):
            return node if set(map(type, node)) <= _PLAIN else list(map(self.decode, node))
        if not isinstance(node, dict):
            return node
        if "keys" in node:
            target = live if isinstance(live, dict) else {}
            pairs = zip(self.decode(node["keys"]), node["values"], strict=True)
            items = {key: self.decode(value, target.get(key)) for key, value in pairs}
            target.clear()
            target.update(items)
            return target
        if "numpy" in node:
            return np.array(self.decode(node["numpy"]), node["dtype"])[()]
        if "torch" in node:
            dtype = getattr(torch, node["dtype"].removeprefix("torch."))
            device = live.device if isinstance(live, torch.Tensor) else "cpu"
            return torch.tensor(self.decode(node["torch"]), dtype=dtype, device=device)
        if "object" in node:
            return self._object_of(node)
        ((kind, items),) = node.items()
        limit = [getattr(live, "maxlen", None)] if kind == "deque" else []
        return _SEQUENCES[kind](self.decode(items), *limit)

    def _number_of(self, value: Any) -> int:
        if id(value) not in self._numbers:
            if not self._is_learning:
                raise UnknownValueError
            self._numbers[id(value)] = len(self._objects)
            self._objects.append(value)
        return self._numbers[id(value)]

    def _object_of(self, node: dict[str, Any]) -> Any:
        if node["object"] >= len(self._objects):
            raise UnknownValueError
        one = self._objects[node["object"]]
        if "state" in node:
            RandomStates({"own": one}).load_state_dict(self.decode(node["state"]))
        return one
