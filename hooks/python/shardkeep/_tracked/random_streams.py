"""Random number generators, which each rank has for itself."""

import random
from typing import Any

import numpy as np
import torch

from shardkeep._abi import Kind
from shardkeep._description import Description
from shardkeep._offer import Offer
from shardkeep._tracked.base import Loading, Restoration
from shardkeep._tracked.stateful import TrackedPerRank

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
PROCESS_WIDE = {"python": random, "numpy": np.random, "torch": torch.default_generator}


class Streams:
    """Gives generators the state_dict() protocol."""

    def __init__(self, generators: dict[str, Any]) -> None:
        self._generators = generators

    def state_dict(self) -> dict[str, Any]:
        return {key: _get_state(generator) for key, generator in self._generators.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # A C++ trainer has only torch's.
        for key in self._generators.keys() & state.keys():
            _set_state(self._generators[key], state[key])


class ProcessStreams(Streams):
    """With that of this rank's GPU, once the script has begun to use one."""

    def __init__(self, gpu: torch.device | None) -> None:
        super().__init__(PROCESS_WIDE)
        self._gpu = gpu or "cuda"  # not every script makes its model's GPU the current one

    def state_dict(self) -> dict[str, Any]:
        gpu = {"cuda": torch.cuda.get_rng_state(self._gpu)} if torch.cuda.is_initialized() else {}
        return super().state_dict() | gpu

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if "cuda" in state and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(state["cuda"], self._gpu)


class TrackedStreams(TrackedPerRank):
    def __init__(self, name: str, streams: Streams, rank: int) -> None:
        super().__init__(name, streams)
        self._rank = rank

    @classmethod
    def process_wide(cls, rank: int, gpu: torch.device | None) -> "TrackedStreams":
        return cls("@random", ProcessStreams(gpu), rank)

    def keep(self) -> Any:
        return self._stateful.state_dict()  # copies already

    def prepare_load(self, offer: Offer, loading: Loading) -> Restoration:
        # A rank that the saving job did not have keeps its own seed, not another's draws.
        if offer.source_rank != self._rank:
            return Restoration(Description(self.name, Kind.OTHER), lambda _: None)
        return super().prepare_load(offer, loading)


def _get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return generator.get_state(legacy=False)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)
