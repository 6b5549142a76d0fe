"""Nested Python state as JSON, with its tensors set aside. docs/format.md lists the tags."""

import base64
import collections
import math
import pathlib
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from shardkeep._error import Error

# Takes a tensor and its name. Returns what else the tensor's node should note.
TensorSink = Callable[[str, torch.Tensor], Mapping[str, Any] | None]
# Takes a tensor's node and what the live object has in that place, if anything.
TensorSource = Callable[[dict[str, Any], Any], Any]

_MAX_DEPTH = 50
# Core finds a key in a JSON object by a linear search.
_MAX_OBJECT_KEYS = 64
_INT64_LIMIT = 2**63

_SEQUENCES: dict[str, type] = {
    "$tuple": tuple,
    "$size": torch.Size,
    "$set": set,
    "$frozenset": frozenset,
}
_MAPPINGS: dict[str, type] = {
    "$dict": dict,
    "$ordered_dict": collections.OrderedDict,
    "$counter": collections.Counter,
}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_CODE = (types.FunctionType, types.MethodType, types.BuiltinFunctionType, staticmethod, type)
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str)}

# Values that one text or one short list stands for: tag, type, there and back.
_LEAVES: list[tuple[str, type, Callable[[Any], Any], Callable[[Any], Any]]] = [
    ("$int", int, hex, lambda text: int(text, 16)),
    ("$float", float, repr, float),
    ("$complex", complex, repr, complex),
    ("$bytes", bytes, lambda data: base64.b64encode(data).decode(), base64.b64decode),
    ("$path", pathlib.PosixPath, str, pathlib.Path),
    ("$dtype", torch.dtype, lambda dtype: str(dtype).split(".")[1], lambda name: _dtype(name)),
    ("$device", torch.device, str, torch.device),
]
_LEAF_WRITERS = {kind: (tag, write) for tag, kind, write, _ in _LEAVES}
_LEAF_READERS = {tag: back for tag, _, _, back in _LEAVES}


def encode(value: Any, name: str, sink: TensorSink) -> Any:
    return _Encoder(sink).encode(value, name, 0)


class _Encoder:
    def __init__(self, sink: TensorSink) -> None:
        self._sink = sink
        self._names: set[str] = set()

    def encode(self, value: Any, name: str, depth: int) -> Any:
        kind = type(value)
        if (
            value is None
            or kind in (str, bool)
            or (kind is int and -_INT64_LIMIT <= value < _INT64_LIMIT)
            or (kind is float and math.isfinite(value))
        ):
            return value
        if kind in _LEAF_WRITERS:
            tag, write = _LEAF_WRITERS[kind]
            return {tag: write(value)}
        if isinstance(value, torch.Tensor):
            return self._encode_tensor(value, name)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            if isinstance(value, np.generic):
                return {"$numpy": self.encode(value.item(), name, depth), "dtype": value.dtype.name}
            copy = torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
            return {"$array": self._encode_tensor(copy, name)}
        if depth >= _MAX_DEPTH:
            raise Error(f"{name} is nested more than {_MAX_DEPTH} deep, or contains itself")
        return self._encode_container(value, name, depth + 1)

    def _encode_container(self, value: Any, name: str, depth: int) -> Any:
        def items(sequence: Any) -> list[Any]:
            if _are_plain(sequence):
                return list(sequence)
            return [self.encode(item, f"{name}/{i}", depth) for i, item in enumerate(sequence)]

        def pairs() -> list[list[Any]]:
            return [
                [self.encode(key, name, depth), self.encode(item, f"{name}/{key}", depth)]
                for key, item in value.items()
            ]

        kind = type(value)
        if kind is list:
            return items(value)
        if kind is dict and len(value) <= _MAX_OBJECT_KEYS and all(map(_is_plain_key, value)):
            return dict(pairs())
        if kind in (set, frozenset):
            # Sorted, since each process has an order of its own for a set of strings.
            return {_TAGS[kind]: items(sorted(value, key=repr))}
        if kind in _TAGS:
            return {_TAGS[kind]: pairs() if isinstance(value, dict) else items(value)}
        if kind is collections.deque:
            return {"$deque": items(value), "maxlen": value.maxlen}
        if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
            return {"$defaultdict": pairs(), "factory": value.default_factory.__name__}
        if isinstance(value, _CODE) or (callable(value) and getattr(value, "__dict__", 0) == {}):
            return {"$code": None}
        raise Error(
            f"{name} is a {kind.__qualname__}, which cannot be saved without pickle; have "
            "state_dict() give tensors, numbers, strings, and lists or dicts of them"
        )

    def _encode_tensor(self, tensor: torch.Tensor, name: str) -> Any:
        if tensor.is_sparse:
            return {
                "$sparse": [
                    self._encode_tensor(tensor._indices(), f"{name}/indices"),
                    self._encode_tensor(tensor._values(), f"{name}/values"),
                ],
                "shape": list(tensor.shape),
                "coalesced": tensor.is_coalesced(),
            }
        while name in self._names:  # as with the keys 1 and "1"
            name += "~"
        self._names.add(name)
        return {"$tensor": name, **(self._sink(name, tensor) or {})}


def _are_plain(items: Any) -> bool:
    """A short cut for long lists: of parameters' names, and of a random stream's words."""
    kinds = set(map(type, items))
    return kinds == {str} or (kinds == {int} and max(map(abs, items)) < _INT64_LIMIT)


def _is_plain_key(key: object) -> bool:
    return type(key) is str and not key.startswith("$")


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise Error(f"the checkpoint names the dtype {name!r}, which this torch does not have")
    return dtype


def _live_child(live: Any, key: Any) -> Any:
    if isinstance(live, (dict, Mapping)):
        return live.get(key)
    if isinstance(live, list | tuple | collections.deque) and key in range(len(live)):
        return live[key]
    return None


def decode(node: Any, source: TensorSource, live: Any = None) -> Any:
    """`live` is the object's state as it is now. Functions are not stored, but taken from it."""
    if not isinstance(node, (dict, list)):
        return node
    if isinstance(node, dict) and "$tensor" in node:
        return source(node, live)

    def items(nodes: list[Any]) -> list[Any]:
        if _are_plain(nodes):
            return list(nodes)
        return [decode(item, source, _live_child(live, i)) for i, item in enumerate(nodes)]

    def mapping(pairs: Any) -> dict[Any, Any]:
        keyed = ((decode(key, source), item) for key, item in pairs)
        return {key: decode(item, source, _live_child(live, key)) for key, item in keyed}

    if isinstance(node, list):
        return items(node)
    tag = next((key for key in node if key.startswith("$")), None)
    if tag is None:
        return mapping(node.items())
    content = node[tag]
    match tag:
        case "$array":
            return source(content, None).numpy()
        case "$sparse":
            return torch.sparse_coo_tensor(
                source(content[0], None),
                source(content[1], None),
                node["shape"],
                is_coalesced=node["coalesced"],
                check_invariants=False,
            )
        case "$numpy":
            return np.dtype(node["dtype"]).type(decode(content, source))
        case "$deque":
            return collections.deque(items(content), node["maxlen"])
        case "$defaultdict":
            return collections.defaultdict(_FACTORIES[node["factory"]], mapping(content))
        case "$code":
            return live
        case _ if tag in _LEAF_READERS:
            return _LEAF_READERS[tag](content)
        case _ if tag in _SEQUENCES:
            return _SEQUENCES[tag](items(content))
        case _ if tag in _MAPPINGS:
            return _MAPPINGS[tag](mapping(content))
    raise Error(f"the checkpoint has a value tagged {tag}, which this Shardkeep does not know")
