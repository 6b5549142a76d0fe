"""Weights and buffers that are one tensor or overlap in memory, in one model or across several."""

import logging
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from shardkeep._core.names import list_some, shown
from shardkeep._core.subclasses import is_subclass
from shardkeep._engines.weights import Weight
from shardkeep._tracked.models.structure import ModelStructure

logger = logging.getLogger("shardkeep")


class Ties:
    """Of the tracked models, as they are now. Names begin with their model's."""

    def __init__(self, models: Mapping[str, ModelStructure]) -> None:
        tensors = {
            f"{name}/{key}": weight
            for name, structure in models.items()
            for key, weight in (structure.weights | _buffers_of(structure)).items()
        }
        self._names = set(tensors)
        # For each that is tied, the first of those that it is tied with, which may be itself.
        self._firsts = _group(tensors)
        self._frozen = {
            f"{name}/{key}"
            for name, structure in models.items()
            for key, weight in structure.weights.items()
            if not weight.tensor().requires_grad
        }

    def of(self, model: str) -> dict[str, str]:
        return {a: b for a, b in self._firsts.items() if a.startswith(f"{model}/")}

    def warn_of_lost(self, model: str, stored: Mapping[str, str]) -> None:
        firsts = self._firsts
        pairs = [(a, b) for a, b in stored.items() if firsts.get(a, a) != firsts.get(b, b)]
        if lost := self._show(model, pairs):
            logger.warning(
                "'%s' was saved with tied weights that are separate here, so training will move "
                "them apart: %s. to_empty() unties weights; tie them again after it",
                *(shown(model), lost),
            )

    def warn_of_new(
        self, model: str, stored: Mapping[str, str], is_loaded: Callable[[str], bool]
    ) -> None:
        pairs = [(a, b) for a, b in self.of(model).items() if a != b and a not in stored]
        if new := self._show(model, [(a, b) for a, b in pairs if is_loaded(b.partition("/")[0])]):
            logger.warning(
                "'%s' has weights that share their memory here and were saved apart, so one "
                "overwrites the other: %s. Give each its own, as the saving job did",
                *(shown(model), new),
            )

    def _show(self, model: str, pairs: list[tuple[str, str]]) -> str:
        """Models may or may not share a frozen base, with no effect on training."""
        texts = [
            " and ".join(shown(name.removeprefix(f"{model}/")) for name in pair)
            for pair in pairs
            if self._names.issuperset(pair) and not self._frozen.issuperset(pair)
        ]
        return list_some(texts) if texts else ""


def _buffers_of(structure: ModelStructure) -> dict[str, Weight]:
    return {key: Weight(get) for key, get in structure.buffers.items() if get() is not None}


def _group(tensors: dict[str, Weight]) -> dict[str, str]:
    by_identity: dict[Hashable, list[str]] = {}
    for name, weight in tensors.items():
        by_identity.setdefault(weight.identity(), []).append(name)
    groups: list[list[str]] = []
    placed = []
    for names in by_identity.values():
        if place := _place_of(tensors[names[0]]):
            placed.append((*place, names))
        else:
            groups.append(names)
    reached = -2, 0
    for device, begin, end, names in sorted(placed):
        if (device, begin) >= reached:
            groups.append([])
        groups[-1] += names
        reached = max(reached, (device, end))
    order = {name: number for number, name in enumerate(tensors)}
    tied = [sorted(group, key=order.__getitem__) for group in groups if len(group) > 1]
    return {name: group[0] for group in tied for name in group}


def _place_of(weight: Weight) -> tuple[int, int, int] | None:
    """Its device, and the addresses that it fills. Shards are tied only by being one weight."""
    if weight.is_sharded() or is_lazy(weight.tensor()):
        return None
    local: Any = weight.piece("").local
    if is_subclass(local) or local.layout != torch.strided or local.is_nested:
        return None
    if not (local.numel() and local.data_ptr()):
        return None
    elements = local.numel()
    if not local.is_contiguous():
        steps = zip(local.shape, local.stride(), strict=True)
        # What lies between the elements of a strided tensor may belong to another.
        elements = elements if sum((size - 1) * step for size, step in steps) + 1 == elements else 1
    return local.get_device(), local.data_ptr(), local.data_ptr() + elements * local.itemsize
