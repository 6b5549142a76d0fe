"""Any object with state_dict() and load_state_dict()."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from shardkeep._compat import process_group
from shardkeep._core.description import Description
from shardkeep._core.offer import Offer, Stored
from shardkeep._engines import declared
from shardkeep._engines.dtensor import DTensor, cut_like, is_sharded
from shardkeep._engines.wrappers import optimizers_within
from shardkeep._ffi.abi import Flag, Kind, Part, Repair, Spread
from shardkeep._tracked import schedules
from shardkeep._tracked.base import (
    Loading,
    Restoration,
    Tracked,
)
from shardkeep._tracked.changes.marks import Marks
from shardkeep._tracked.import_notes import UNKNOWN_SCHEDULER, Notes, unflatten
from shardkeep._tracked.models.extras import read_state_dict, reading_safely
from shardkeep._tracked.slow_copies import CopyTimer
from shardkeep._tracked.trees import Reader, add_tree, whole_tree
from shardkeep._tree import Context, tensors_in
from shardkeep.errors import RefusedError


@dataclass(frozen=True)
class PerRank:
    _wrapped: Any
    _needs_copy: bool = True

    # For Accelerate, which registers only what has these.
    def state_dict(self) -> Any:
        return self._wrapped.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._wrapped.load_state_dict(state)


def per_rank(stateful: Any, *, copy: bool = True) -> PerRank:
    """Declares an object of which each rank has its own.

    Its state is read at every step, so that it can be saved when another rank calls.

    Args:
        stateful: Anything with `state_dict()` and `load_state_dict()`.
        copy: False if its `state_dict()` shares nothing with it, and so needs no deep copy.

    Returns:
        What to give `Keeper.track` in its place.

    Example:
        keeper.track(replay_buffer=shardkeep.per_rank(buffer))
    """
    return PerRank(stateful, copy)


class TrackedStateful(Tracked):
    """Taken from the caller, apart from any DTensors in it."""

    def __init__(self, name: str, stateful: Any) -> None:
        super().__init__(name)
        self._stateful = stateful
        self._context = Context(getattr(stateful, "scheduler", stateful))  # inside Accelerate's
        self._sharded = False
        self._without_spans = Marks(name, Kind.OTHER)
        before = process_group.count_collectives()
        with reading_safely(name):
            list(tensors_in(self._read()))  # which reads the objects within, too
        if process_group.count_collectives() != before:
            raise RefusedError(
                f"state_dict() of '{name}' issues a collective, which would hang when one rank "
                "saves; have it return its DTensors as they are"
            )

    def note_sharded(self) -> None:
        self._sharded = True

    def send_mark(self, state: int) -> Description | None:
        if self._sharded:
            return super().send_mark(state)
        self._without_spans.send(state)
        return None

    def describe(self, parts: Part, kept: Any) -> Description:
        description = Description(self.name, Kind.OTHER)
        if Part.REPLICATED in parts or (self._sharded and parts & (Part.WATCH | Part.STEADY)):
            state = self._read()
            if Part.STEADY in parts:
                with reading_safely(self.name):
                    add_tree(description, self.name, state, Spread.REPLICATED, self._context)
                self._sharded |= bool(description.flags & Flag.SHARDED)
            if Part.REPLICATED not in parts:
                description.keep_only((Spread.SHARDED,))
            with reading_safely(self.name):
                description.watch(filter(is_sharded, tensors_in(state)))
        if self._sharded:
            description.distributed_type = "dtensor"
        return description

    def prepare_load(self, offer: Offer, loading: Loading) -> Restoration:
        destination = Description(self.name, Kind.OTHER)

        def place(name: str, _: object, stored: Stored, live: Any) -> torch.Tensor:
            tensor: torch.Tensor
            if declared.is_declared(live):
                tensor, destination.distributed_type = live, "dtensor"
            elif not isinstance(live, DTensor):
                tensor = stored.allocate(live)
            else:
                tensor = live if stored.fits(live) else torch.empty_like(live, dtype=stored.dtype)
                destination.distributed_type = "dtensor"
            destination.add_tensor(name, tensor)
            return tensor

        loading.schedulers.add(type(getattr(self._stateful, "scheduler", self._stateful)).__name__)
        notes = Notes.of(offer)
        if notes.of_engine:
            loading.schedulers.add(UNKNOWN_SCHEDULER)
        schedules.check_count(offer, self._stateful)
        now = self._read()
        state = Reader(offer, destination).prepare(self.name, now, self._context, place)

        def finish(_: Repair) -> None:
            stored = unflatten(state(), now) if notes.flattened else state()
            stored = schedules.regroup(self._stateful, stored, now, offer, loading)
            with _sharding_new_state(self._stateful):
                self._stateful.load_state_dict(stored)

        return Restoration(destination, finish)

    def assemble(self, offer: Offer, tensors: dict[str, torch.Tensor]) -> Any:
        with reading_safely(self.name):
            return whole_tree(offer.value(self.name), tensors, self._context, self._read())

    def _read(self) -> Any:
        return read_state_dict(self.name, self._stateful)


class TrackedByStage(TrackedStateful):
    """One that goes with a model or an optimizer, so that each stage of a pipeline has its own.

    It changes only in the course of a step, so a peer's is read as it is.
    """

    def __init__(self, name: str, stateful: Any, has_stages: Callable[[], bool]) -> None:
        super().__init__(name, stateful)
        self._has_stages = has_stages

    def describe(self, parts: Part, kept: Any) -> Description:
        if Part.STEADY not in parts or not self._has_stages():
            return super().describe(parts, kept)
        description = Description(self.name, Kind.OTHER)
        add_tree(description, self.name, self._read(), Spread.LOCAL, self._context)
        return description


class TrackedScheduler(TrackedByStage):
    """`part_of` gives the part that an optimizer is, if it is one."""

    def __init__(
        self,
        name: str,
        stateful: Any,
        has_stages: Callable[[], bool],
        part_of: Callable[[Any], str | None],
    ) -> None:
        super().__init__(name, stateful, has_stages)
        self._part_of = part_of

    def describe(self, parts: Part, kept: Any) -> Description:
        description = super().describe(parts, kept)
        for one in schedules.members_of(self._stateful) if Part.STEADY in parts else ():
            if part := self._part_of(getattr(one, "optimizer", None)):
                description.add_value(self.name + part, schedules.encode_lists(one), Spread.SHARDED)
        return description


@contextlib.contextmanager
def _sharding_new_state(stateful: object) -> Iterator[None]:
    """An optimizer within it that has yet to step has no DTensors to load into, so it gets whole
    tensors. This cuts them as their weights are."""
    inner = optimizers_within(stateful) if hasattr(stateful, "__dict__") else []
    before = [optimizer.state for optimizer in inner]
    yield
    for optimizer, old in zip(inner, before, strict=True):
        for weight, state in optimizer.state.items():
            if optimizer.state is old or not isinstance(weight, DTensor):
                continue
            for key, value in state.items():
                if type(value) is torch.Tensor and value.dim() and value.shape == weight.shape:
                    state[key] = cut_like(weight, key, value)


class TrackedPerRank(TrackedStateful):
    def __init__(self, name: str, stateful: Any, needs_copy: bool = True) -> None:
        super().__init__(name, stateful)
        self._needs_copy = needs_copy
        self._timer = CopyTimer(f"'{name}' is per-rank, so its state_dict()")

    def keep(self) -> Any:
        if not self._needs_copy:
            return self._stateful.state_dict()
        return self._timer.run(lambda: copy.deepcopy(self._read()))

    def describe(self, parts: Part, kept: Any) -> Description:
        description = Description(self.name, Kind.OTHER, flags=Flag.PER_RANK)
        if Part.MOVING in parts:
            add_tree(description, self.name, kept, Spread.PRIVATE, self._context)
            if description.flags & Flag.SHARDED:
                raise RefusedError(
                    f"'{self.name}' has DTensors, so it is not per-rank; track it as it is"
                )
        return description
