"""What a script's own sampler carries from one epoch to the next, such as a count or an order."""

import json
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils import data

from shardkeep._frameworks.data import loaders
from shardkeep._frameworks.data.attributes import Codec, UnknownValueError
from shardkeep.extend import RandomStates

logger = logging.getLogger("shardkeep")

# Theirs go by a seed, a generator or set_epoch(), which are restored in other ways.
_LIBRARIES = ("torch.", "torchdata.", "accelerate.", "transformers.")
_LOST = b"null"
_MOST_INNER = 64  # in one list or dict. A longer one is of samples.

State = dict[str, torch.Tensor]


class SamplerState:
    """Its attributes that have changed since this was made, as JSON in tensors.

    The others are settings, in which a resumed job may differ.
    """

    def __init__(self, loader: Any) -> None:
        self._dataset = loader.dataset
        self._holders: dict[str, Any] = {}
        outer = {"sampler": loaders.sampler_of(loader), "batcher": loaders.batcher_of(loader)}
        self._not_inner = {id(one) for one in (*outer.values(), self._dataset)}
        for name, one in outer.items():
            if hasattr(one, "__dict__") and not type(one).__module__.startswith(_LIBRARIES):
                self._add(name, one)
        self._codec = Codec(value for _, value in self._attributes())
        self._first = self._read()
        self._has_warned = False

    def state_dict(self) -> State:
        return {
            key: torch.frombuffer(bytearray(text), dtype=torch.uint8)
            for key, text in self._read().items()
            if text == _LOST or text != self._first.get(key)
        }

    def load_state_dict(self, state: State | None) -> None:
        """None is of a checkpoint that does not tell."""
        if state is None:
            return
        now, lost = self._read(), []
        stored = {key: text.numpy().tobytes() for key, text in state.items()}
        for key, text in (self._first | stored).items():
            name, _, attribute = key.rpartition(".")
            if name not in self._holders:
                continue
            attributes = vars(self._holders[name])
            try:
                if text == _LOST or text != now.get(key):
                    attributes[attribute] = self._decode(text, attributes.get(attribute))
            except UnknownValueError:
                lost.append(key)
        if lost and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "the dataloader's %s cannot be stored, so its order may not go on as it would "
                "have. Keep a sampler's place in numbers, lists and random generators",
                ", ".join(lost),
            )

    def _add(self, name: str, holder: Any) -> None:
        """With the samplers that it wraps."""
        self._not_inner.add(id(holder))
        self._holders[name] = holder
        for key, value in vars(holder).items():
            is_few = isinstance(value, list | tuple | dict) and len(value) <= _MOST_INNER
            items = value.values() if isinstance(value, dict) else value
            for place, one in enumerate(items if is_few else [value]):
                if _is_sampler(one) and id(one) not in self._not_inner:
                    self._add(f"{name}.{key}[{place}]" if is_few else f"{name}.{key}", one)

    def _attributes(self) -> Iterator[tuple[str, Any]]:
        for name, holder in self._holders.items():
            for key, value in vars(holder).items():
                # The loader's generators, which are restored apart, have these.
                is_apart = "." not in name and isinstance(value, RandomStates.TYPES)
                if value is not self._dataset and not is_apart:
                    yield f"{name}.{key}", value

    def _read(self) -> dict[str, bytes]:
        return {key: self._encode(value) for key, value in self._attributes()}

    def _encode(self, value: Any) -> bytes:
        try:
            return json.dumps([self._codec.encode(value)]).encode()
        except (UnknownValueError, RecursionError):
            return _LOST

    def _decode(self, text: bytes, live: Any) -> Any:
        if text == _LOST:
            raise UnknownValueError
        return self._codec.decode(json.loads(text)[0], live)


def _is_sampler(one: object) -> bool:
    """A loader takes any iterable for one."""
    is_data = hasattr(one, "__getitem__") or isinstance(one, data.DataLoader)
    return isinstance(one, Iterable) and hasattr(one, "__dict__") and not is_data
