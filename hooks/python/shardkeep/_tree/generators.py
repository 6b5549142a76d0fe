"""The random number generators of Python, NumPy and torch."""

import random
from typing import Any

import numpy as np
import torch

KINDS: dict[str, type] = {
    "torch": torch.Generator,
    "numpy": np.random.Generator,
    "numpy_legacy": np.random.RandomState,
    "python": random.Random,
}
_BIT_GENERATORS = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}


def get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)


def make(kind: str, state: Any, device: str | None) -> Any:
    if kind.startswith("numpy"):
        generator = KINDS[kind](_BIT_GENERATORS[state["bit_generator"]]())
    else:
        generator = KINDS[kind](device)
    set_state(generator, state)
    return generator
