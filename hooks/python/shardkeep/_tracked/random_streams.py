"""Random number generators, which each rank has for itself."""

import ctypes
import functools
import random
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch

from shardkeep._compat import heap
from shardkeep._core.description import Description
from shardkeep._core.offer import Offer
from shardkeep._ffi.abi import Kind, Part
from shardkeep._tracked.base import Loading, Restoration
from shardkeep._tracked.stateful import TrackedPerRank
from shardkeep._tree import generators


class RandomStates:
    """Gives random number generators `state_dict()` and `load_state_dict()`.

    Args:
        by_name: The generators.

    Example:
        before = RandomStates(RandomStates.GLOBAL).state_dict()
    """

    GLOBAL: ClassVar[dict[str, Any]] = {
        "python": random,
        "numpy": np.random,
        "torch": torch.default_generator,
    }
    """Those of Python, NumPy and torch's CPU."""
    TYPES: ClassVar[tuple[type, ...]] = tuple(generators.KINDS.values())
    """The classes of the others that it takes."""

    def __init__(self, by_name: dict[str, Any]) -> None:
        self._generators = by_name

    def state_dict(self) -> dict[str, Any]:
        """The state of each generator, by its name.

        Example:
            before = generators.state_dict()
        """
        return {key: generators.get_state(generator) for key, generator in self._generators.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores those that the state has. That of a C++ trainer has only torch's.

        Args:
            state: What `state_dict` gave.

        Example:
            generators.load_state_dict(before)
        """
        for key in self._generators.keys() & state.keys():
            generators.set_state(self._generators[key], state[key])


class ProcessStreams(RandomStates):
    """With that of this rank's GPU, once the script has begun to use one."""

    def __init__(self, gpu: torch.device | None) -> None:
        super().__init__(RandomStates.GLOBAL)
        self._gpu = gpu or "cuda"  # not every script makes its model's GPU the current one
        self._python = _Reread(random.getstate.__self__)  # type: ignore[attr-defined]
        self._numpy = _Reread(np.random.get_state.__self__)  # type: ignore[attr-defined]
        self._torch = _Reread(torch.default_generator)

    def state_dict(self) -> dict[str, Any]:
        state = {
            "python": self._python.state(),
            "numpy": self._numpy.state(),
            "torch": self._torch.state(),
        }
        if torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state(self._gpu)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if "cuda" in state and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(state["cuda"], self._gpu)


class TrackedStreams(TrackedPerRank):
    def __init__(self, name: str, streams: RandomStates, rank: int) -> None:
        super().__init__(name, streams, needs_copy=False)
        self._rank = rank
        self._last: tuple[dict[str, Any], Description] | None = None

    @classmethod
    def process_wide(cls, rank: int, gpu: torch.device | None) -> "TrackedStreams":
        return cls("@random", ProcessStreams(gpu), rank)

    def describe(self, parts: Part, kept: Any) -> Description:
        """A save asks for the mark's and the call's, which are mostly the same."""
        if Part.MOVING not in parts:
            return super().describe(parts, kept)
        last = self._last
        if last is None or not _are_same(last[0], kept):
            last = self._last = kept, super().describe(parts, kept)
        return last[1].copy(last[1].storages)

    def prepare_load(self, offer: Offer, loading: Loading) -> Restoration:
        # A rank that the saving job did not have keeps its own seed, not another's draws.
        if offer.source_rank != self._rank:
            return Restoration(Description(self.name, Kind.OTHER), lambda _: None)
        return super().prepare_load(offer, loading)


class _Reread:
    """The CPU's global streams seldom move in a training loop, and are slow to read."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator
        self._glance: _Glance | None = None
        self._state: Any = None

    def state(self) -> Any:
        """Shared with earlier results, so not to be changed."""
        glance = self._glance
        if glance is None or glance.seen != glance.live or glance.rest != glance.read_rest():
            kind: type = type(self._generator)
            self._glance = _glance_at(self._generator) if _shows_draws(kind) else None
            self._state = generators.get_state(self._generator)
        return self._state


class _Glance:
    """At a generator's own C structs, and at what else it has. A comparison copies nothing."""

    __slots__ = ("held", "live", "read_rest", "rest", "seen")

    def __init__(
        self, held: object, live: list[Any], read_rest: Callable[[], object] = int
    ) -> None:
        self.held, self.live, self.read_rest = held, live, read_rest
        self.seen, self.rest = list(map(bytearray, live)), read_rest()


def _glance_at(generator: Any) -> _Glance | None:
    if isinstance(generator, random.Random):
        spare = functools.partial(getattr, generator, "gauss_next")
        return _Glance(generator, [_struct_of(generator)], spare)
    if isinstance(generator, torch.Generator):
        impl = generator._cdata  # type: ignore[attr-defined]
        return _Glance(generator, [(ctypes.c_char * heap.size_of(impl)).from_address(impl)])
    bits = getattr(generator, "_bit_generator", None)
    if type(bits) is not np.random.MT19937:
        return None
    return _Glance((generator, bits), [_struct_of(generator), _struct_of(bits)])


def _struct_of(one: object) -> Any:
    """Without the count of references."""
    head = object.__basicsize__
    return (ctypes.c_char * (type(one).__basicsize__ - head)).from_address(id(one) + head)


@functools.cache
def _shows_draws(kind: type) -> bool:
    """Normal numbers come in pairs, so every other draw only takes one that was put by."""
    generator: Any = kind() if kind is torch.Generator else kind(0)
    glance = _glance_at(generator)
    if glance is None:
        return False
    if kind is torch.Generator:
        uniform, normal = (
            functools.partial(draw, 1, generator=generator, device="cpu")
            for draw in (torch.rand, torch.randn)
        )
    else:
        uniform = generator.random
        normal = functools.partial(getattr(generator, "gauss", None) or generator.normal, 0, 1)
    for step in (uniform, uniform, normal, normal):
        step()
        before, glance = glance, _glance_at(generator)
        if glance is None or (glance.seen, glance.rest) == (before.seen, before.rest):
            return False
    return True


def _are_same(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return first.keys() == second.keys() and all(
        one is second[key] or (isinstance(one, torch.Tensor) and one.equal(second[key]))
        for key, one in first.items()
    )
