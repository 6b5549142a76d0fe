"""What a script's own sampler carries from one epoch to the next, such as a count or an order."""

import json
from typing import Any

import numpy as np
import torch

from shardkeep._frameworks.data import loaders

# Theirs go by a seed, a generator or set_epoch(), which are restored in other ways.
_LIBRARIES = ("torch.", "torchdata.", "accelerate.", "transformers.")

State = dict[str, torch.Tensor]


class SamplerState:
    """Its attributes that hold numbers and have changed since this was made, as JSON in tensors.

    The others are settings, in which a resumed job may differ.
    """

    def __init__(self, loader: Any) -> None:
        holders = {"batcher": loaders.batcher_of(loader), "sampler": loaders.sampler_of(loader)}
        self._holders = {
            name: one
            for name, one in holders.items()
            if hasattr(one, "__dict__") and not type(one).__module__.startswith(_LIBRARIES)
        }
        self._dataset = loader.dataset
        self._first = self._read()

    def state_dict(self) -> State:
        return {
            key: torch.frombuffer(bytearray(text), dtype=torch.uint8)
            for key, text in self._read().items()
            if text != self._first.get(key)
        }

    def load_state_dict(self, state: State | None) -> None:
        """None is of a checkpoint that does not tell."""
        if state is None:
            return
        now = self._read()
        stored = {key: text.numpy().tobytes() for key, text in state.items()}
        for key, text in (self._first | stored).items():
            name, _, attribute = key.partition(".")
            if name in self._holders and text != now.get(key):
                attributes = vars(self._holders[name])
                attributes[attribute] = _decode(json.loads(text), attributes.get(attribute))

    def _read(self) -> dict[str, bytes]:
        return {
            f"{name}.{key}": text
            for name, holder in self._holders.items()
            for key, value in vars(holder).items()
            if value is not self._dataset and (text := _encode(value))
        }


def _encode(value: Any) -> bytes | None:
    """None unless it is a number, or a list, array or dict of numbers or of lists of them."""
    if isinstance(value, np.ndarray | torch.Tensor):
        value = value.tolist()
    first = next(iter(value.values()), 0) if isinstance(value, dict) else value
    for _ in range(2):
        first = first[0] if isinstance(first, list) and first else first
    if not (isinstance(first, int | float) or (isinstance(first, list) and not first)):
        return None
    try:
        return json.dumps(
            {"pairs": [*value.items()]} if isinstance(value, dict) else value
        ).encode()
    except TypeError:
        return None


def _decode(stored: Any, live: Any) -> Any:
    if isinstance(live, torch.Tensor):
        return live.new_tensor(stored)
    if isinstance(live, np.ndarray):
        return np.array(stored, live.dtype)
    if not isinstance(stored, dict):
        return stored
    pairs = live if isinstance(live, dict) else {}
    pairs.clear()
    pairs.update(
        (tuple(key) if isinstance(key, list) else key, one) for key, one in stored["pairs"]
    )
    return pairs
