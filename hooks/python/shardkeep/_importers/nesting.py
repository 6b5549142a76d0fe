"""Finds the objects in a dict that a script has put together, as for dcp.save or torch.save."""

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from shardkeep._core.names import numbered
from shardkeep._importers.contents import Contents, Model, Optimizer, Other, bare_keys, is_weight
from shardkeep._tracked.import_notes import Notes

KeyPath = tuple[str, ...]

_MODEL_KEYS = ("model", "module", "state_dict", "model_state_dict")
_STEP_KEYS = ("global_step", "step", "steps", "iteration")
_GROUPS = "param_groups."
_STATE = "state."


def find_objects(tree: Mapping[Any, Any], is_flattened: bool) -> Contents:
    parts = dict(_split(tree, ()))
    names = _name(parts)
    contents = Contents(step=_find_step(parts))
    for path in sorted(parts, key=lambda path: not _is_model(parts[path])):
        part, name = parts[path], names[path]
        if _is_optimizer(part):
            contents.objects[name] = read_optimizer(part, contents.models())
        elif _is_model(part):
            contents.objects[name] = Model.of(part)
        else:
            contents.objects[name] = Other(part, Notes(flattened=is_flattened))
    return contents


def read_optimizer(state: Mapping[str, Any], models: list[Model]) -> Optimizer:
    if "param_groups" in state:
        return Optimizer.of(state, models)
    # As flatten_optimizer_state_dict gives it: "state.<weight>.<key>", and likewise its settings.
    states, settings = _by_weight(state, _STATE), _by_weight(state, _GROUPS)
    groups: dict[str, dict[str, Any]] = {}
    for weight, own in settings.items():
        groups.setdefault(repr(sorted(own.items())), own | {"params": []})["params"].append(weight)
    optimizer = Optimizer.of({"state": states, "param_groups": list(groups.values())}, models)
    optimizer.notes.ungrouped = True
    return optimizer


def _by_weight(state: Mapping[str, Any], prefix: str) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for name, value in state.items():
        if name.startswith(prefix):
            weight, _, key = name.removeprefix(prefix).rpartition(".")
            found[weight][key] = value
    return found


def _split(node: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    if _is_optimizer(node) or _is_model(node) or (path and not _holds_objects(node)):
        yield path, node
    elif isinstance(node, list):
        for index, child in enumerate(node):
            yield from _split(child, (*path[:-1], numbered(path[-1], index)))
    else:
        # Some scripts put the model's own keys beside the other objects.
        loose = {k: v for k, v in node.items() if "." in str(k) and isinstance(v, torch.Tensor)}
        if loose:
            loose = {k: v for k, v in node.items() if _is_model({k: v}) and k not in _STEP_KEYS}
            yield path, loose
        for key, child in node.items():
            if key not in loose:
                yield from _split(child, (*path, str(key)))


def _holds_objects(node: Any) -> bool:
    if isinstance(node, list):
        return bool(node) and all(_is_optimizer(one) or _is_model(one) for one in node)
    return isinstance(node, Mapping) and any(
        _is_optimizer(child) or _holds_objects(child) or (key in _MODEL_KEYS and _is_model(child))
        for key, child in node.items()
    )


def _is_optimizer(node: Any) -> bool:
    return isinstance(node, Mapping) and (
        isinstance(node.get("param_groups"), list) or any(str(k).startswith(_GROUPS) for k in node)
    )


def _is_model(node: Any) -> bool:
    return (
        isinstance(node, Mapping)
        and len(node) > 0
        and all(
            isinstance(key, str) and (is_weight(key, value) or key.endswith("_extra_state"))
            for key, value in node.items()
        )
    )


def _is_scheduler(node: Any) -> bool:
    return isinstance(node, Mapping) and "last_epoch" in node


def _name(parts: dict[KeyPath, Any]) -> dict[KeyPath, str]:
    """The only one of a kind takes the adapters' name for it. The others keep their keys."""
    last_keys = collections.Counter(path[-1] for path in parts if path)
    names = {
        path: (path[-1] if last_keys[path[-1]] == 1 else ".".join(path)) if path else ""
        for path in parts
    }
    trained = {
        key
        for one in filter(_is_optimizer, parts.values())
        for key in read_optimizer(one, []).states
    }
    kinds: list[tuple[str, Callable[[KeyPath], bool]]] = [
        ("optimizer", lambda path: _is_optimizer(parts[path])),
        ("scheduler", lambda path: _is_scheduler(parts[path])),
        ("model", lambda path: _is_model(parts[path]) and names[path] in ("", *_MODEL_KEYS)),
        ("model", lambda path: _is_model(parts[path]) and _has_all(parts[path], trained)),
    ]
    for name, is_one in kinds:
        found = list(filter(is_one, parts))
        if len(found) == 1 and name not in names.values():
            names[found[0]] = name
    taken: set[str] = set()
    for path, name in names.items():
        name = name.replace("/", ".").lstrip("@") or "model"
        while name in taken:
            name += "_"
        taken.add(name)
        names[path] = name
    return names


def _has_all(model: Mapping[str, Any], keys: set[str]) -> bool:
    return {key for key in keys if not key.isdecimal()}.issubset(bare_keys(model))


def _find_step(parts: dict[KeyPath, Any]) -> int | None:
    values = {path[-1]: part for path, part in parts.items() if path}
    for key in _STEP_KEYS:
        value = values.get(key)
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            value = value.item()
        if type(value) is int and value >= 0:
            return value
    return None
