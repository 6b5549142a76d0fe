"""From a value to its node, and back."""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from shardkeep._tree import arrays, functions, generators, instances, leaves
from shardkeep.errors import MismatchError, RefusedError

# Takes a tensor and its name. Returns what else the tensor's node should note.
TensorSink = Callable[[str, torch.Tensor], Mapping[str, Any] | None]
# Takes a tensor's node and what the live object has in that place, if anything.
TensorSource = Callable[[dict[str, Any], Any], Any]
# By identity, the objects that have been met, each with its first name.
Seen = dict[int, tuple[object, str]]

_MAX_DEPTH = 50
# Core finds a key in a JSON object by a linear search.
_MAX_OBJECT_KEYS = 64
_INT64_LIMIT = 2**63
_MOST_SPARE_BYTES = 64 * 1024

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
    "$user_dict": collections.UserDict,
}
_RESULTS = {kind.__name__: kind for kind in torch.return_types.all_return_types}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_GENERATORS = {kind: name for name, kind in generators.KINDS.items()}
_FACTORIES = {
    kind.__name__: kind
    for kind in (
        list,
        dict,
        set,
        tuple,
        bool,
        int,
        float,
        str,
        collections.deque,
        *_MAPPINGS.values(),
    )
}


@dataclass(frozen=True)
class Context:
    """Of a tree."""

    owner: object = None  # whose state it is
    # An optimizer makes its state in its first step, so a load finds no objects there to load into.
    is_there_before_load: bool = True
    # An optimizer's, which are stored with their model: the keys by identity, and the reverse.
    parameter_keys: Mapping[Any, str] = field(default_factory=dict)
    parameters: Mapping[str, torch.Tensor] | None = None  # if None, a key stands for itself
    # For a tree with no live counterpart, which may hold any class or function that has a name:
    # whether the user trusts that one.
    trusts: Callable[[str], bool] | None = None


_NO_CONTEXT = Context()


def encode(
    value: Any,
    name: str,
    sink: TensorSink,
    context: Context = _NO_CONTEXT,
    seen: Seen | None = None,
) -> Any:
    """Trees that may share objects are given the same `seen`."""
    return _Encoder(sink, context, {} if seen is None else seen).encode(value, name, 0)


def decode(
    node: Any,
    source: TensorSource,
    live: Any = None,
    context: Context = _NO_CONTEXT,
    *,
    is_final: bool = True,
    loads: bool = False,
    made: dict[str, Any] | None = None,
) -> Any:
    """`live` is the object's state as it is now. Most functions are taken from it.

    Unless it `is_final`, the tensors have no values yet, so no object is made. Only if it `loads`
    are the objects within `live` changed, and otherwise their states stand for them. Trees that may
    share objects are given the same `made`.
    """
    return _Decoder(source, context, is_final, loads, {} if made is None else made).decode(
        node, live
    )


def member(node: dict[str, Any], key: str) -> Any:
    """The node under a string key, in the node of any dict."""
    return next(item for name, item in node.get("$dict", node.items()) if name == key)


def pairs_in(node: Any) -> list[tuple[Any, Any]] | None:
    """The keys of any mapping or stateful object, each with its item's node. Otherwise None."""
    if not isinstance(node, dict):
        return None
    tag = next((key for key in node if key.startswith("$")), None)
    if tag == "$stateful":
        return pairs_in(node[tag])
    if tag in (*_MAPPINGS, "$defaultdict"):
        return [(decode(key, lambda one, _: one["$tensor"]), item) for key, item in node[tag]]
    return None if tag else list(node.items())


class _Encoder:
    def __init__(self, sink: TensorSink, context: Context, seen: Seen) -> None:
        self._sink = sink
        self._seen = seen
        self._context = context
        self._names: set[str] = set()
        self._instances: list[int] = []  # that it is within

    def encode(self, value: Any, name: str, depth: int) -> Any:
        kind = type(value)
        if (
            value is None
            or kind is bool
            or (kind is str and leaves.is_unicode(value))
            or (kind is int and -_INT64_LIMIT <= value < _INT64_LIMIT)
            or (kind is float and math.isfinite(value))
        ):
            return value
        if kind in leaves.WRITERS:
            tag, write = leaves.WRITERS[kind]
            return {tag: self.encode(write(value), name, depth)}
        if isinstance(value, torch.Tensor):
            return self._encode_any_tensor(value, name, depth)
        if isinstance(value, np.ndarray) and (parts := arrays.subclass_parts(value)):
            return {"$array_subclass": self.encode(parts, name, depth)}
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return self._encode_numpy(value, name)
        if isinstance(value, np.dtype) and not value.hasobject:
            return {"$numpy_dtype": arrays.to_npy(np.empty(0, value))}
        if depth >= _MAX_DEPTH:
            raise RefusedError(
                f"{name} is nested more than {_MAX_DEPTH} deep, or contains itself; "
                "have state_dict() give a flatter form"
            )
        return self._encode_container(value, name, depth + 1)

    def _encode_container(self, value: Any, name: str, depth: int) -> Any:
        def items(sequence: Any) -> list[Any]:
            if _are_plain(sequence):
                return list(sequence)
            return [self.encode(item, f"{name}/{i}", depth) for i, item in enumerate(sequence)]

        def pairs() -> list[list[Any]]:
            return [
                [self.encode(key, name, depth), self.encode(item, self._below(name, key), depth)]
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
        if kind is collections.OrderedDict and vars(value):  # as a module's state_dict() has
            attributes = self.encode(vars(value), f"{name}/@attributes", depth)
            return {_TAGS[kind]: pairs(), "attributes": attributes}
        if kind in _TAGS:
            return {_TAGS[kind]: pairs() if isinstance(value, Mapping) else items(value)}
        if kind is np.ndarray and value.dtype == object:
            return {"$objects": items(list(value.flat)), "shape": list(value.shape)}
        if _RESULTS.get(kind.__name__) is kind:
            return {"$result": items(value), "of": kind.__name__}
        if settings := functions.settings_of(value, any_arguments=bool(self._context.trusts)):
            return {"$partial": items(settings)}
        if kind is collections.deque:
            return {"$deque": items(value), "maxlen": value.maxlen}
        if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
            return {"$defaultdict": pairs(), "factory": value.default_factory.__name__}
        if kind is collections.defaultdict and self._context.is_there_before_load:
            return {"$defaultdict": pairs(), "code": functions.name_of(value.default_factory)}
        return self._encode_instance(value, name, depth)

    def _encode_instance(self, value: Any, name: str, depth: int) -> Any:
        kind, context = type(value), self._context
        if kind in _GENERATORS:
            state = self.encode(generators.get_state(value), name, depth)
            device = {"device": str(value.device)} if kind is torch.Generator else {}
            return {
                "$generator": state,
                "kind": _GENERATORS[kind],
                **device,
                **self._identify(value, name),
            }
        if context.trusts:
            if callable(value) and (code := functions.name_of(value)):
                return {"$code": code}
            if node := self._encode_parts(value, name, depth):
                return node
        elif functions.is_code(value):
            if context.is_there_before_load or not self._instances:
                return {"$code": functions.name_of(value)}
        elif (
            instances.is_stateful(value)
            and context.owner is not None
            and context.is_there_before_load
        ):
            node = {"$stateful": self.encode(value.state_dict(), name, depth)}
            return node | self._encode_spare(value, f"{name}/@spare", depth)
        elif node := self._encode_parts(value, name, depth):
            return node
        raise RefusedError(
            f"{name} is a {kind.__qualname__}, which cannot be saved without pickle; have "
            "state_dict() give tensors, numbers, strings, and lists or dicts of them"
        )

    def _encode_parts(self, value: Any, name: str, depth: int) -> dict[str, Any]:
        """Empty if a load could not make it."""
        if id(value) in self._instances:  # as with a link to a parent
            return {"$outer": self._identify(value, name)["id"]}
        kind = type(value)
        is_named = self._context.trusts and instances.look_up(instances.name_of(kind)) is kind
        can_be_made = is_named or instances.can_be_made(kind, self._context.owner)
        parts = can_be_made and instances.take_apart(value)
        if not parts:
            return {}
        self._instances.append(id(value))
        node = {key: self.encode(part, name, depth) for key, part in parts.items()}
        self._instances.pop()
        return {"$object": node, "class": instances.name_of(kind), **self._identify(value, name)}

    def _encode_spare(self, value: Any, name: str, depth: int) -> dict[str, Any]:
        """A small stateful object as a whole, for a job that has yet to make it, as a meter."""
        owner = self._context.owner
        if isinstance(owner, torch.nn.Module) or not instances.can_be_made(type(value), owner):
            return {}
        sizes = (getattr(one, "nbytes", 8) for one in instances.leaves_in(vars(value)))
        if any(total > _MOST_SPARE_BYTES for total in itertools.accumulate(sizes)):
            return {}
        with contextlib.suppress(RefusedError):
            if _Encoder(lambda *_: None, self._context, {})._encode_parts(value, name, depth):
                return {"spare": self._encode_parts(value, name, depth)}
        return {}

    def _identify(self, value: object, name: str) -> dict[str, str]:
        """Each place has all of a shared object, since a rank may load only some of them."""
        return {"id": self._seen.setdefault(id(value), (value, f"{name}#{len(self._seen)}"))[1]}

    def _encode_numpy(self, value: Any, name: str) -> Any:
        if value.dtype.kind == "U":
            return {"$strings": self.encode(value.tolist(), name, 0), "shape": list(value.shape)}
        if value.dtype.kind not in "biufc":
            return {"$npy": arrays.to_npy(value), "scalar": isinstance(value, np.generic)}
        if isinstance(value, np.generic):
            return {"$numpy": self.encode(value.item(), name, 0), "dtype": value.dtype.name}
        copy = torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="K"))
        return {"$array": self._encode_tensor(copy, name)}

    def _encode_any_tensor(self, tensor: torch.Tensor, name: str, depth: int) -> Any:
        if tensor.is_quantized and tensor.dtype in (torch.qint8, torch.quint8, torch.qint32):
            return {"$quantized": self.encode(arrays.quantized_parts(tensor), name, depth)}
        node, kind = self._encode_tensor(tensor, name), type(tensor)
        is_thin = (
            kind is not torch.Tensor and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        )
        if not is_thin or "$tensor" not in node or not instances.can_be_made(kind, kind):
            return node
        attributes = self.encode(vars(tensor), f"{name}/@attributes", depth + 1)
        return {"$subclass": node, "class": instances.name_of(kind), "attributes": attributes}

    def _encode_tensor(self, tensor: torch.Tensor, name: str) -> Any:
        if id(tensor) in self._context.parameter_keys:
            return {"$parameter": self._context.parameter_keys[id(tensor)]}
        if tensor.layout != torch.strided and (parts := arrays.sparse_parts(tensor.detach())):
            nodes = [self._encode_tensor(part, f"{name}/{key}") for key, part in parts.items()]
            node = {"$sparse": nodes, "shape": list(tensor.shape)}
            if tensor.is_sparse:
                return node | {"coalesced": tensor.is_coalesced()}
            return node | {"layout": leaves.name_in_torch(tensor.layout)}
        while name in self._names:  # as with the keys 1 and "1"
            name += "~"
        self._names.add(name)
        return {"$tensor": name, **(self._sink(name, tensor) or {})}

    def _below(self, name: str, key: object) -> str:
        if isinstance(key, torch.Tensor):
            key = self._context.parameter_keys.get(id(key), "tensor")
        return f"{name}/{key}".encode(errors="backslashreplace").decode()


@dataclass
class _Decoder:
    source: TensorSource
    context: Context
    is_final: bool
    loads: bool
    made: dict[str, Any]

    def decode(self, node: Any, live: Any = None) -> Any:
        if isinstance(node, list):
            return self._items(node, live)
        if not isinstance(node, dict):
            return node
        if "$tensor" in node:
            return self.source(node, live)
        tag = next((key for key in node if key.startswith("$")), None)
        if tag is None:
            return self._mapping(node.items(), live)
        content = node[tag]
        match tag:
            case "$array":
                return self.source(content, None).numpy()
            case "$array_subclass":
                return arrays.subclass_of(*self.decode(content))
            case "$sparse":
                parts = [self.source(part, None) for part in content]
                return arrays.sparse_of(parts, node, self.is_final)
            case "$quantized":
                parts = self.decode(content)
                return arrays.quantized_of(parts) if self.is_final else None
            case "$subclass":
                return self._subclass(node, live)
            case "$npy":
                return arrays.from_npy(content)[() if node["scalar"] else ...]
            case "$numpy_dtype":
                return arrays.from_npy(content).dtype
            case "$objects":
                return arrays.of_objects(self.decode(content), node["shape"])
            case "$result":
                return _RESULTS[node["of"]](self._items(content, live))
            case "$partial":
                return self._partial(content, live)
            case "$parameter":
                return self._parameter(content)
            case "$numpy":
                return np.dtype(node["dtype"]).type(self.decode(content))
            case "$strings":
                return np.array(self.decode(content), str).reshape(node["shape"])[()]
            case "$deque":
                return collections.deque(self._items(content, live), node["maxlen"])
            case "$defaultdict":
                own = getattr(live, "default_factory", None)
                factory = _FACTORIES.get(node.get("factory", "")) or functions.choose(
                    node["code"], own, self.loads
                )
                return collections.defaultdict(factory, self._mapping(content, live))
            case "$outer":
                return self.made.get(content)
            case "$generator" | "$object":
                return self._instance(node, live)
            case "$stateful" if "spare" in node and self._is_missed(live):
                return self.decode(node["spare"])
            case "$stateful":
                return self._stateful(content, live)
            case "$code" if self.context.trusts:
                return functions.find_named(content, self.context.trusts(content))
            case "$code":
                return functions.choose(content, live, self.loads)
            case _ if tag in leaves.READERS:
                return leaves.READERS[tag](self.decode(content))
            case _ if tag in _SEQUENCES:
                return _SEQUENCES[tag](self._items(content, live))
            case _ if tag in _MAPPINGS:
                mapping = _MAPPINGS[tag](self._mapping(content, live))
                if "attributes" in node:
                    vars(mapping).update(self.decode(node["attributes"]))
                return mapping
        raise MismatchError(
            f"the checkpoint has a value tagged {tag}, which this Shardkeep does not know; "
            "upgrade Shardkeep"
        )

    def _items(self, nodes: list[Any], live: Any) -> list[Any]:
        if _are_plain(nodes):
            return list(nodes)
        return [self.decode(item, _live_child(live, i)) for i, item in enumerate(nodes)]

    def _mapping(self, pairs: Any, live: Any) -> dict[Any, Any]:
        # A key must be whole even in a first pass.
        whole = _Decoder(self.source, self.context, True, False, self.made)
        keyed = ((whole.decode(key), item) for key, item in pairs)
        return {key: self.decode(item, _live_child(live, key)) for key, item in keyed}

    def _subclass(self, node: dict[str, Any], live: Any) -> torch.Tensor:
        kind = instances.find_tensor_class(node["class"])
        tensor: torch.Tensor = self.source(node["$subclass"], live).as_subclass(kind)
        vars(tensor).update(self.decode(node["attributes"], getattr(live, "__dict__", None)))
        return tensor

    def _partial(self, content: Any, live: Any) -> Any:
        function, arguments, keywords = self.decode(content, functions.settings_of(live))
        return functools.partial(function, *arguments, **keywords) if function else live

    def _parameter(self, key: str) -> Any:
        parameters = self.context.parameters
        if parameters is not None and key not in parameters:
            raise MismatchError(
                f"the stored state refers to {key}, which the optimizer does not step; give it "
                "the weights that the saving job's optimizer had"
            )
        return key if parameters is None else parameters[key]

    def _is_missed(self, live: Any) -> bool:
        """Whether a load finds no stateful object there."""
        return (self.loads or not self.is_final) and not instances.is_stateful(live)

    def _stateful(self, content: Any, live: Any) -> Any:
        if self._is_missed(live):
            raise MismatchError(
                f"the stored state of a {type(self.context.owner).__name__} has an object with "
                f"a state_dict() where it now has {live!r}; make that object before the load"
            )
        if not instances.is_stateful(live):
            return self.decode(content)
        state = self.decode(content, live.state_dict())
        if not self.loads:
            return state
        live.load_state_dict(state)
        return live

    def _instance(self, node: dict[str, Any], live: Any) -> Any:
        is_new = self.is_final and node["id"] not in self.made
        if "$generator" in node:
            state = self.decode(node["$generator"])
            if is_new:
                self.made[node["id"]] = generators.make(node["kind"], state, node.get("device"))
            return self.made.get(node["id"])
        name, trusts = node["class"], self.context.trusts
        if trusts:
            kind = functions.find_named(name, trusts(name))
        else:
            kind = instances.find_class(name, self.context.owner)
        now = instances.take_apart(live) if type(live) is kind else None
        nodes = dict(node["$object"])
        arguments = self.decode(nodes.pop("arguments", []), _live_child(now, "arguments"))
        if is_new:  # before its parts, which may lead back to it
            self.made[node["id"]] = instances.begin(kind, arguments)
        parts = self._mapping(nodes.items(), now)
        if is_new:
            instances.complete(self.made[node["id"]], parts)
        return self.made.get(node["id"])


def _are_plain(items: Any) -> bool:
    """A short cut for long lists: of parameters' names, and of a random stream's words."""
    kinds = set(map(type, items))
    if kinds == {str}:
        return leaves.is_unicode("".join(items))
    return kinds == {int} and max(map(abs, items)) < _INT64_LIMIT


def _is_plain_key(key: object) -> bool:
    return type(key) is str and not key.startswith("$") and leaves.is_unicode(key)


def _live_child(live: Any, key: Any) -> Any:
    if isinstance(live, (dict, Mapping)):
        return live.get(key)
    if isinstance(live, list | tuple | collections.deque) and key in range(len(live)):
        return live[key]
    return None
