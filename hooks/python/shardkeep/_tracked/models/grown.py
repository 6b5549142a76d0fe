"""Stored entries that a model lacks or has in another shape, until its own loading code runs."""

import functools
import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from shardkeep._core.description import Description
from shardkeep._core.offer import Offer
from shardkeep._tracked.models.skeleton import Skeleton, placeholder
from shardkeep._tracked.models.structure import ModelStructure
from shardkeep._tracked.models.write_back import writing_back
from shardkeep._tracked.trees import Reader
from shardkeep._tree import Context, decode


class Grown:
    """Making one adds them to `destination` if that code takes them, and changes nothing.

    `extras` are the keys that the model's state_dict() has now, besides its tensors.
    """

    def __init__(
        self,
        structure: ModelStructure,
        offer: Offer,
        destination: Description,
        reader: Reader,
        extras: Collection[str],
    ) -> None:
        self._structure = structure
        self.entries: dict[str, Callable[[], Any]] = {}  # which give them after the read
        if structure.is_split or offer.is_pretrained:
            return
        nodes = _find_unmatched(structure, offer, extras)
        context = Context(structure.modules[0])
        if not (nodes and _has_loading_code(structure.modules) and self._takes(offer, nodes)):
            return
        beside = next(iter(structure.tensors()), None)
        for key, node in nodes.items():
            self.entries[key] = reader.prepare_node(node, beside, context)
            if f"{offer.name}/{key}" in offer.values:
                destination.add_value(f"{offer.name}/{key}", None)

    def finish(self) -> None:
        if self.entries:
            copy = self._copy(stands_in=True)
            with writing_back(copy):
                _load(copy.root, {key: value() for key, value in self.entries.items()})

    def _takes(self, offer: Offer, nodes: dict[str, Any]) -> bool:
        """With stand-ins for their values, on a copy. It may not add a weight."""

        def stand_in(node: dict[str, Any], _: object) -> torch.Tensor:
            return offer.tensor(node["$tensor"]).allocate()

        copy, context = self._copy().root, Context(self._structure.modules[0])
        weights = list(map(id, copy.parameters()))
        try:
            _load(copy, {key: decode(node, stand_in, None, context) for key, node in nodes.items()})
        except Exception:  # then core names the keys
            return False
        return list(map(id, copy.parameters())) == weights

    def _copy(self, *, stands_in: bool = False) -> Skeleton:
        structure = self._structure
        weight = functools.partial(placeholder, structure)
        return Skeleton(structure, structure.modules[0], weight, stands_in=stands_in)


def _find_unmatched(
    structure: ModelStructure, offer: Offer, extras: Collection[str]
) -> dict[str, Any]:
    """Their nodes, by key."""
    start, within = len(offer.name) + 1, tuple(f"{name}/" for name in offer.values)
    known = {*structure.keys, *extras}
    tensors = (name for name in (*offer.tensors, *offer.aliases) if name[start:] not in known)
    nodes = {name: {"$tensor": name} for name in tensors if not name.startswith(within)}
    nodes |= {name: node for name, node in offer.values.items() if name[start:] not in known}
    for key, get in structure.buffers.items():
        stored = offer.find(name := f"{offer.name}/{key}")
        is_sized = not (nn.parameter.is_lazy(get()) or structure.is_placeholder(key))
        if stored and is_sized and stored.shape != get().shape:
            nodes[name] = {"$tensor": name}
    return {name[start:]: node for name, node in nodes.items() if "/@" not in name}


def _has_loading_code(modules: list[nn.Module]) -> bool:
    return any(
        module._load_state_dict_pre_hooks
        or type(module).load_state_dict is not nn.Module.load_state_dict
        or type(module)._load_from_state_dict is not nn.Module._load_from_state_dict
        for module in modules
    )


def _load(copy: nn.Module, entries: dict[str, Any]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of its weights, which have no memory
        (state := copy.state_dict()).update(entries)
        copy.load_state_dict(state)
