"""The scales of bitsandbytes' 4-bit weights.

Its state_dict() loses them under FSDP, and its load_state_dict() never takes them.
"""

import sys
from collections.abc import Mapping
from typing import Any

from torch import nn


class Scales:
    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        kind = getattr(sys.modules.get("bitsandbytes.functional"), "QuantState", None)
        found = ((prefix, vars(one).get("quant_state")) for prefix, one in modules.items() if kind)
        self._states: dict[str, Any] = {
            f"{prefix}weight.": state for prefix, state in found if type(state) is kind
        }

    def has(self, key: str) -> bool:
        return f"{key.rpartition('weight.')[0]}weight." in self._states

    def read(self) -> dict[str, Any]:
        """Under the keys of its state_dict()."""
        return {
            prefix + key: value
            for prefix, state in self._states.items()
            for key, value in state.as_dict(packed=True).items()
        }

    def load(self, extras: Mapping[str, Any]) -> None:
        """In place, since a weight and its module share one."""
        stored: dict[str, dict[str, Any]] = {}
        for key in filter(self.has, extras):
            prefix, _, own = key.rpartition("weight.")
            stored.setdefault(f"{prefix}weight.", {})[own] = extras[key]
        for prefix, items in stored.items():
            state = self._states[prefix]
            vars(state).update(vars(state.from_dict(items, state.absmax.device)))
