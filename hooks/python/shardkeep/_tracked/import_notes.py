"""What a source left open, so that the load must settle it against the live object."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shardkeep._core.description import Description
from shardkeep._core.offer import Offer
from shardkeep._ffi.abi import Spread

# DeepSpeed does not record the class of its scheduler.
UNKNOWN_SCHEDULER = "an imported scheduler"

_KEY = "@imported"
# What PEFT takes out of the keys of the adapter that it saves.
_ADAPTER_PARTS = (".modules_to_save.default", ".default", ".default.weight")


@dataclass
class Notes:
    # Of a model.
    adapter: bool = False  # it has only what PEFT saves, perhaps under PEFT's keys
    by_hooks: bool = False  # it has nothing, since the script's hooks saved it
    equal: list[list[str]] = field(default_factory=list)  # keys whose tensors may have been tied
    # Of an optimizer.
    positional: bool = False  # its parameters have numbers for keys
    ungrouped: bool = False  # its groups only say which parameters have equal settings
    # Of another object.
    flattened: bool = False  # by DCP, which drops empty dicts and makes strings of all keys
    of_engine: bool = False  # it is a copy of the scheduler inside DeepSpeed

    @classmethod
    def of(cls, offer: Offer) -> "Notes":
        name = f"{offer.name}/{_KEY}"
        if name not in offer.values:
            return cls()
        known = {one.name for one in dataclasses.fields(cls)}
        return cls(**{key: value for key, value in offer.values[name].items() if key in known})

    def add_to(self, description: Description) -> None:
        if given := {key: value for key, value in vars(self).items() if value}:
            description.add_value(f"{description.name}/{_KEY}", given, Spread.REPLICATED)

    @property
    def is_partial(self) -> bool:
        return self.adapter or self.by_hooks

    def stored_name(self, offer: Offer, key: str) -> str:
        if not self.adapter:
            return f"{offer.name}/{key}"
        keys = key, *(key.replace(part, "") for part in _ADAPTER_PARTS)
        names = [f"{offer.name}/{one}" for one in keys]
        return next(filter(offer.find, names), names[0])

    def are_equal(self, first: str, second: str) -> bool:
        keys = {name.partition("/")[2] for name in (first, second)}
        return any(keys.issubset(group) for group in self.equal)


def without_adapter_name(key: str) -> str:
    """A model's key as PEFT saves it."""
    dora = key.replace(".lora_magnitude_vector.default.weight", ".lora_magnitude_vector")
    return dora.replace(".modules_to_save.default", "").replace(".default", "")


def unflatten(stored: Any, live: Any) -> Any:
    """Gives back what DCP's flattening lost, from the live state, as DCP's own load does."""
    if isinstance(live, list) and isinstance(stored, list):
        merged = [unflatten(*pair) for pair in zip(stored, live, strict=False)]
        return merged + stored[len(live) :] + list(filter(_is_hollow, live[len(stored) :]))
    if isinstance(live, dict) and isinstance(stored, dict):
        keys = {str(key): key for key in live}
        is_numbered = bool(live) and all(type(key) is int for key in live)
        state = live.copy()  # for its type
        state.clear()
        state.update({key: value for key, value in live.items() if _is_hollow(value)})
        for text, value in stored.items():
            is_number = is_numbered and str(text).removeprefix("-").isdecimal()
            key = int(text) if is_number else keys.get(text, text)
            state[key] = unflatten(value, live.get(key))
        return state
    return live if stored is None and _is_hollow(live) else stored


def _is_hollow(value: object) -> bool:
    """Whether DCP stores nothing for it."""
    if isinstance(value, Mapping):
        return all(map(_is_hollow, value.values()))
    return isinstance(value, list) and bool(value) and all(map(_is_hollow, value))
