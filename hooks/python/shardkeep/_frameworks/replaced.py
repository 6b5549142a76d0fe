"""FSDP2 gives a model new parameters, and a script may still have a list of the old ones."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from shardkeep.extend import layers


class Replaced:
    def __init__(self) -> None:
        self._successors: Any = WeakTensorKeyDictionary()

    @contextlib.contextmanager
    def watching(self, objects: Iterable[Any]) -> Iterator[None]:
        """Around what replaces the parameters of the models among these."""
        models = [one for one in objects if isinstance(one, nn.Module)]
        # Weakly, so that the whole weights are freed as they are sharded.
        before = [
            WeakTensorKeyDictionary({one: key for key, one in bare_parameters(model).items()})
            for model in models
        ]
        yield
        for model, keys in zip(models, before, strict=True):
            now = bare_parameters(model)
            for old, key in keys.items():
                if now.get(key, old) is not old:
                    self._successors[old] = now[key]

    def current(self, parameters: Any) -> Any:
        if isinstance(parameters, torch.Tensor):
            return parameters
        return [self._successors.get(one, one) for one in parameters]


def bare_parameters(module: nn.Module, prefix: str = "") -> dict[str, nn.Parameter]:
    bare = layers(module)[-1]
    found = dict(bare.named_parameters(prefix, recurse=False))
    for key, child in bare.named_children():
        found |= bare_parameters(child, f"{prefix}.{key}")
    return found
