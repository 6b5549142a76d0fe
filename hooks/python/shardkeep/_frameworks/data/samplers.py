"""What a script's own sampler carries from one epoch to the next, such as a count or an order."""

import json
import logging
import marshal
from collections import deque
from collections.abc import Container
from typing import Any

import numpy as np
import torch

from shardkeep._frameworks.data.attributes import Codec, UnknownValueError, refill
from shardkeep._frameworks.data.holders import Holders

logger = logging.getLogger("shardkeep")

_LOST = b"null"
_REFILLED = (list, dict, set, deque, np.ndarray, torch.Tensor)

State = dict[str, torch.Tensor]


class SamplerState:
    """Its attributes that have changed since this was made, as JSON in tensors.

    The others are settings, in which a resumed job may differ.
    """

    def __init__(self, loader: Any) -> None:
        self._holders = Holders(loader)
        self._codec = Codec()
        self._known: dict[str, tuple[int, bytes]] = {}  # the last texts, by a hash of their values
        holders = self._holders.find().items()
        self._first_values = {f"{n}.{k}": v for n, one in holders for k, v in vars(one).items()}
        self._first = self.read()
        self._codec.takes_first_values = False
        self._has_warned = False

    def __bool__(self) -> bool:
        return bool(self._holders)

    def state_dict(self) -> State:
        texts = self.read().items()
        return as_state({k: t for k, t in texts if t == _LOST or t != self._first.get(k)})

    def load_state_dict(self, state: State | None, *, resets_others: bool = True) -> None:
        """None is of a checkpoint that does not tell."""
        if state is None:
            return
        now, holders, lost = self.read(), self._holders.find(), []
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

    def read(self, keys: Container[str] | None = None) -> dict[str, bytes]:
        """The text of each attribute, or of those."""
        texts = {}
        for name, holder in self._holders.find().items():
            for attribute, value in vars(holder).items():
                key = f"{name}.{attribute}"
                if keys is not None and key not in keys:
                    continue
                is_first = value is self._first_values.get(key)
                if not self._holders.is_state(name, value, is_first):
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


def as_state(texts: dict[str, bytes]) -> State:
    return {
        key: torch.frombuffer(bytearray(text), dtype=torch.uint8) for key, text in texts.items()
    }
