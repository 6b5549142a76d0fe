"""Runs a model's own saving code on a copy, to learn where each saved tensor comes from."""

import copy
import functools
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from shardkeep._engines.dtensor import local_of
from shardkeep._tracked.export.layout import KEY, Tensors
from shardkeep._tracked.export.tracing import Source, Traced
from shardkeep._tracked.models.skeleton import Skeleton
from shardkeep._tracked.models.structure import ModelStructure
from shardkeep.errors import Error

# Gives what it would write of a model.
Saver = Callable[[Any], dict[str, Any]]


class NeedsWholeWeightsError(Error):
    def __init__(self) -> None:
        super().__init__(
            "its saving code computes values from weights that are sharded or quantized, which "
            "only a running job can do, with keeper.export() or save_pretrained()"
        )


class SavingCode:
    """For one model. What is computed, and not only rearranged, goes into the checkpoint."""

    def __init__(self, name: str, structure: ModelStructure) -> None:
        self._name = name
        self._structure = structure
        self._are_whole = not (structure.sharded or structure.hides_weights)
        self.computations: list[Callable[[], Tensors]] = []

    def sources(self, prefix: str, saver: Saver) -> dict[str, Source]:
        """By saved key, for the module at that prefix."""
        run = functools.partial(self._run, prefix, saver, self._traced)
        try:
            saved = run()
            needs_values = any(isinstance(t, Traced) and not t.source for t in saved.values())
        except (IndexError, RuntimeError):  # it looks at values
            needs_values = True
        if needs_values and not self._are_whole:
            raise NeedsWholeWeightsError
        own: dict[Hashable, str] = {}
        if needs_values:
            run = functools.partial(self._run, prefix, saver, self._live)
            saved = run()
            own = {_place(self._live(key)): key for key in reversed(self._structure.keys)}

        sources: dict[str, Source] = {}
        computed: dict[str, str] = {}
        for key, tensor in saved.items():
            if isinstance(tensor, Traced) and tensor.source:
                sources[key] = tensor.source
            elif tensor.numel() and _place(tensor) in own:
                sources[key] = f"{self._name}/{own[_place(tensor)]}"
            else:
                sources[key] = computed[key] = f"{self._name}/{KEY}/{len(self.computations)}/{key}"
        if computed:
            self.computations.append(
                lambda: {computed[key]: t for key, t in run().items() if key in computed}
            )
        return sources

    def _run(self, prefix: str, saver: Saver, tensor: Callable[[str], torch.Tensor]) -> Tensors:
        structure = self._structure
        skeleton = Skeleton(structure, structure.by_prefix[prefix], tensor)
        configs: dict[int, Any] = {}
        for path, live in structure.by_prefix.items():
            if (twin := skeleton.copies.get(live)) is None:
                continue
            twin.training = False
            for key in [key for key in twin._buffers if path + key in structure.buffers]:
                twin._buffers[key] = tensor(path + key)
            for key in vars(twin).keys() & {"peft_config", "_peft_config"}:
                vars(twin)[key] = copy.deepcopy(vars(twin)[key], configs)
        with warnings.catch_warnings(), torch.no_grad(), torch.inference_mode(False):
            warnings.simplefilter("ignore")
            saved = saver(skeleton.root)
        return {
            key: one
            for key, one in saved.items()
            if isinstance(one, torch.Tensor) and one.layout == torch.strided
        }

    def _live(self, key: str) -> torch.Tensor:
        weight = self._structure.weights.get(key)
        return weight.tensor() if weight else self._structure.buffers[key]()

    def _traced(self, key: str) -> torch.Tensor:
        name, weight = f"{self._name}/{key}", self._structure.weights.get(key)
        if weight is None:
            return Traced.of(name, self._live(key).shape, self._live(key).dtype)
        piece = weight.piece(key)
        traced = nn.Parameter(Traced.of(name, piece.shape, piece.local.dtype), requires_grad=False)
        if self._are_whole:  # a quantized weight has its scales as attributes
            vars(traced).update(vars(weight.tensor()))
        return traced


def _place(tensor: torch.Tensor) -> Hashable:
    local = local_of(tensor)
    return local.data_ptr(), local.dtype, local.shape, local.stride()
