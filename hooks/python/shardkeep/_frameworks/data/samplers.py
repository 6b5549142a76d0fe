"""What a script's own sampler carries from one epoch to the next, such as a count or an order."""

import json
import logging
import marshal
import sys
from collections import deque
from collections.abc import Container, Iterable
from typing import Any

import numpy as np
import torch
from torch.utils import data

from shardkeep._frameworks.data import loaders
from shardkeep._frameworks.data.attributes import Codec, UnknownValueError, is_sampler, refill
from shardkeep.extend import RandomStates

logger = logging.getLogger("shardkeep")

# Theirs go by a seed, a generator or set_epoch(), which are restored in other ways.
_LIBRARIES = ("torch.", "torchdata.", "accelerate.", "transformers.")
_LOST = b"null"
_REFILLED = (list, dict, set, deque, np.ndarray, torch.Tensor)
_MOST_INNER = 4096  # in one list or dict. A longer one is of samples.
_MOST_SETTINGS = 256

State = dict[str, torch.Tensor]


class SamplerState:
    """Its attributes that have changed since this was made, as JSON in tensors.

    The others are settings, in which a resumed job may differ.
    """

    def __init__(self, loader: Any) -> None:
        self._dataset = loader.dataset
        self._outer = {"sampler": loaders.sampler_of(loader), "batcher": loaders.batcher_of(loader)}
        self._codec = Codec()
        self._known: dict[str, tuple[int, bytes]] = {}  # the last texts, by a hash of their values
        # What others hold too, such as a trainer or its arguments, is not the sampler's to restore.
        self._own: set[int] = set()
        # A holder keeps its first name, wherever it moves in its list.
        self._first_holders: dict[int, tuple[str, Any]] = {}
        holders = self._holders(is_first=True).items()
        self._first_holders = {id(one): (name, one) for name, one in holders}
        self._first_values = {f"{n}.{k}": v for n, one in holders for k, v in vars(one).items()}
        self._first = self.read()
        self._codec.takes_first_values = False
        self._has_warned = False

    def __bool__(self) -> bool:
        return bool(self._first_holders)

    def state_dict(self) -> State:
        texts = self.read().items()
        return as_state({k: t for k, t in texts if t == _LOST or t != self._first.get(k)})

    def load_state_dict(self, state: State | None, *, resets_others: bool = True) -> None:
        """None is of a checkpoint that does not tell."""
        if state is None:
            return
        now, holders, lost = self.read(), self._holders(), []
        first = {key: text for key, text in self._first.items() if key in now and resets_others}
        stored = {key: text.numpy().tobytes() for key, text in state.items()}
        for key, text in (first | stored).items():
            name, _, attribute = key.rpartition(".")
            if name not in holders or (text != _LOST and text == now.get(key)):
                continue
            attributes = vars(holders[name])
            try:
                attributes[attribute] = self._decode(key, text, attributes.get(attribute))
            except UnknownValueError:
                lost.append(key)
        if lost and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "the dataloader's %s cannot be stored, so its order may not go on as it would "
                "have. Keep a sampler's place in numbers, lists and random generators",
                ", ".join(lost),
            )

    def _holders(self, *, is_first: bool = False) -> dict[str, Any]:
        """The script's samplers, those within them, and the helpers that are theirs alone."""
        seen = set(map(id, (*self._outer.values(), self._dataset)))
        pending = [
            (name, one)
            for name, one in self._outer.items()
            if hasattr(one, "__dict__") and not type(one).__module__.startswith(_LIBRARIES)
        ]
        for name, holder in pending:
            for key in vars(holder):
                if is_first:
                    self._own |= _own_among(vars(holder), key)
                for place, one in self._inner_holders(vars(holder)[key]):
                    if id(one) not in seen:
                        seen.add(id(one))
                        pending.append(
                            self._first_holders.get(id(one), (f"{name}.{key}{place}", one))
                        )
        return dict(pending)

    def _inner_holders(self, value: Any) -> list[tuple[str, Any]]:
        """Each with its place in the value."""
        if not isinstance(value, list | tuple | dict):
            return [("", value)] if self._is_holder(value) else []
        items = _few_objects_in(value)
        return [(f"[{place}]", one) for place, one in enumerate(items) if self._is_holder(one)]

    def _is_holder(self, value: Any) -> bool:
        is_helper = id(value) in self._own and hasattr(value, "__dict__") and not callable(value)
        is_other = isinstance(value, (Iterable, data.Dataset, *RandomStates.TYPES))
        return is_sampler(value) or (is_helper and not is_other)

    def read(self, keys: Container[str] | None = None) -> dict[str, bytes]:
        """The text of each attribute, or of those."""
        texts = {}
        for name, holder in self._holders().items():
            for attribute, value in vars(holder).items():
                key = f"{name}.{attribute}"
                if keys is not None and key not in keys:
                    continue
                is_first = value is self._first_values.get(key)
                # The loader's generators, which are restored apart, have these.
                is_apart = name in self._outer and isinstance(value, RandomStates.TYPES)
                is_shared = is_first and id(value) not in self._own
                if is_apart or value is self._dataset or (is_shared and _is_settings(value)):
                    continue
                text = self._recall(key, value)
                is_refilled = is_first and isinstance(value, _REFILLED)
                texts[key] = b"[%d,%s]" % (is_refilled, text) if text else _LOST
        return texts

    def _recall(self, key: str, value: Any) -> bytes:
        """A table of all samples is slow to encode, and mostly stays as it is."""
        try:
            glance = hash(marshal.dumps(value, 2)) if type(value) in (list, dict) else None
        except ValueError:  # it has objects
            glance = None
        if glance is None:
            return self._encode(value)
        if key not in self._known or self._known[key][0] != glance:
            self._known[key] = glance, self._encode(value)
        return self._known[key][1]

    def _encode(self, value: Any) -> bytes:
        """Empty if it cannot be stored."""
        try:
            return json.dumps(self._codec.encode(value)).encode()
        except (UnknownValueError, RecursionError):
            return b""

    def _decode(self, key: str, text: bytes, live: Any) -> Any:
        """One that was changed in place is restored so, since the script may hold it too."""
        if text == _LOST:
            raise UnknownValueError
        is_refilled, node = json.loads(text)
        value = self._codec.decode(node, live)
        return refill(self._first_values.get(key), value) if is_refilled else value


def _few_objects_in(container: list[Any] | tuple[Any, ...] | dict[Any, Any]) -> list[Any]:
    items = container.values() if isinstance(container, dict) else container
    has_objects = len(items) <= _MOST_INNER and hasattr(next(iter(items), None), "__dict__")
    return list(items) if has_objects else []


def _own_among(attributes: dict[str, Any], key: str) -> set[int]:
    """The identities of that value and of its items, as far as nothing else holds them."""
    if sys.getrefcount(attributes[key]) > 2:
        return set()
    value = attributes[key]
    items = _few_objects_in(value) if isinstance(value, list | tuple | dict) else []
    return {
        id(value),
        *(id(items[at]) for at in range(len(items)) if sys.getrefcount(items[at]) <= 3),
    }


def as_state(texts: dict[str, bytes]) -> State:
    return {
        key: torch.frombuffer(bytearray(text), dtype=torch.uint8) for key, text in texts.items()
    }


def _is_settings(value: Any) -> bool:
    """A script may fill its table of them in late, and change it for a resume."""
    is_table = isinstance(value, dict) and len(value) <= _MOST_SETTINGS
    return is_table and any(isinstance(one, str) for one in value.values())
