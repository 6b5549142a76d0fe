"""A sampler's attributes as JSON."""

import base64
import io
import itertools
import random
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from shardkeep.extend import RandomStates

_PLAIN = {type(None), bool, int, float, str}
_ITERATORS = {type(iter([0])), type(iter((0,))), type(iter(range(0)))}
_TENSORS = torch.Tensor, torch.nn.Parameter
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}


class UnknownValueError(Exception):
    """It is not one that a new process could have again."""


class Codec:
    """Any other object, such as a sample, is known by its place among the first values."""

    def __init__(self) -> None:
        self._objects: list[Any] = []
        self._numbers: dict[int, int] = {}  # by identity
        self.takes_first_values = True

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if isinstance(value, list):
            return value if set(map(type, value)) <= _PLAIN else list(map(self.encode, value))
        if kind in _SEQUENCES.values():
            return {kind.__name__: self.encode(list(value))}
        if isinstance(value, dict):
            return {"keys": self.encode(list(value)), "values": self.encode([*value.values()])}
        if kind is range:
            return {"range": [value.start, value.stop, value.step]}
        if kind is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, np.ndarray) and value.dtype.hasobject:
            return {"objects": self.encode(list(value.flat)), "shape": value.shape}
        if isinstance(value, np.ndarray | np.generic):
            np.save(file := io.BytesIO(), value, allow_pickle=False)
            return {"npy": self.encode(file.getvalue())}
        if kind in _TENSORS and value.layout == torch.strided and not value.is_meta:
            own = value.detach().cpu().resolve_conj().contiguous().view(-1)
            bits = own.view(torch.uint8).numpy().tobytes() if len(own) else b""
            return {"torch": self.encode(bits), "dtype": str(value.dtype), "shape": value.shape}
        if isinstance(value, RandomStates.TYPES) and kind is not random.SystemRandom:
            return {"generator": self.encode(RandomStates({"own": value}).state_dict())}
        if kind in _ITERATORS:
            _, (items,), *place = value.__reduce__()
            return {"iterator": self.encode(items), "place": place[0] if place else 0}
        if isinstance(value, Iterator):
            raise UnknownValueError
        # A script may make an inner sampler anew for each epoch.
        if is_sampler(value) and not (self.takes_first_values or id(value) in self._numbers):
            return {"sampler": None}
        return {"object": self._number_of(value)}

    def decode(self, node: Any, live: Any = None) -> Any:
        """`live` stands in its place now, and is changed if no new one can be made."""
        if isinstance(node, list):
            return self._items(node, live)
        if not isinstance(node, dict):
            return node
        tag, content = next(iter(node.items()))
        match tag:
            case "keys":
                return self._mapping(self.decode(content), node["values"], live)
            case "range":
                return range(*content)
            case "iterator":
                return _iterator_at(self.decode(content), node["place"] or 0)
            case "bytes":
                return base64.b64decode(content)
            case "objects":
                return np.fromiter(self.decode(content), object).reshape(node["shape"])
            case "npy":
                return np.load(io.BytesIO(self.decode(content)), allow_pickle=False)[()]
            case "torch":
                dtype = getattr(torch, node["dtype"].removeprefix("torch."))
                device = live.device if isinstance(live, torch.Tensor) else "cpu"
                bits = torch.from_numpy(np.frombuffer(self.decode(content), np.uint8).copy())
                tensor = bits.view(dtype) if len(bits) else bits.to(dtype)
                return tensor.view(node["shape"]).to(device)
            case "generator" if isinstance(live, RandomStates.TYPES):
                RandomStates({"own": live}).load_state_dict(self.decode(content))
                return live
            case "sampler" if is_sampler(live):
                return live
            case "object" if content < len(self._objects):
                return self._objects[content]
            case "deque":
                return deque(self._items(content, live), getattr(live, "maxlen", None))
            case _ if tag in _SEQUENCES:
                return _SEQUENCES[tag](self._items(content, live))
        raise UnknownValueError

    def _items(self, nodes: list[Any], live: Any) -> list[Any]:
        if set(map(type, nodes)) <= _PLAIN:
            return nodes
        there = live if isinstance(live, list | tuple | deque) else ()
        return list(map(self.decode, nodes, itertools.chain(there, itertools.repeat(None))))

    def _mapping(self, keys: list[Any], nodes: list[Any], live: Any) -> dict[Any, Any]:
        there = live if isinstance(live, dict) else {}
        items = {k: self.decode(node, there.get(k)) for k, node in zip(keys, nodes, strict=True)}
        return items if type(there) is dict else refill(there, items)  # such as a defaultdict

    def _number_of(self, value: Any) -> int:
        if id(value) not in self._numbers:
            if not self.takes_first_values:
                raise UnknownValueError
            self._numbers[id(value)] = len(self._objects)
            self._objects.append(value)
        return self._numbers[id(value)]


def _iterator_at(items: Any, place: int) -> Any:
    iterator = iter(items)
    iterator.__setstate__(place)
    return iterator


def is_sampler(one: object) -> bool:
    """A loader takes any iterable for one."""
    is_data = hasattr(one, "__getitem__") or isinstance(one, data.DataLoader)
    return isinstance(one, Iterable) and hasattr(one, "__dict__") and not is_data


def refill(target: Any, value: Any) -> Any:
    """The target with that value, for whoever else holds it. The value, if that cannot be."""
    if target is value:
        return value
    if isinstance(target, dict | set):
        target.clear()
        target.update(value)
    elif isinstance(target, list | deque):
        target.clear()
        target.extend(value)
    elif isinstance(target, np.ndarray) and target.shape == value.shape and target.flags.writeable:
        target[...] = value
    elif isinstance(target, torch.Tensor) and target.shape == value.shape:
        target.detach().copy_(value)
    elif isinstance(target, torch.Tensor):
        target.data = value
    else:
        return value
    return target
