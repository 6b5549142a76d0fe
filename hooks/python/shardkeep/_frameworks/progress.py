"""An Accelerator's own state, and what becomes of it on another number of ranks."""

import contextlib
import copy
import logging
import types
import warnings
import weakref
from typing import Any

from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
from accelerate.scheduler import AcceleratedScheduler

from shardkeep._frameworks.position import Position, State
from shardkeep._keeper import Keeper
from shardkeep._tracked.base import SelfTracking, Tracked
from shardkeep._tracked.stateful import TrackedPerRank

logger = logging.getLogger("shardkeep")


class Counters:
    def __init__(self, accelerator: Any) -> None:
        self._accelerator: Any = weakref.proxy(accelerator)
        self.loaded_ranks: int | None = None

    def state_dict(self) -> State:
        return {"step": self._accelerator.step, "ranks": self._accelerator.num_processes}

    def load_state_dict(self, state: State) -> None:
        self._accelerator.step, self.loaded_ranks = state["step"], state["ranks"]


class Positions(SelfTracking):
    """Of the data loaders, in the order in which they were prepared."""

    def __init__(self) -> None:
        self.keeper: Keeper | None = None
        self._positions: list[Position] = []
        self.loaded: list[State] = []

    def follow(self, loaders: list[Any]) -> None:
        known = {id(position.loader): position for position in self._positions}
        ours = [one for one in loaders if type(one) in (DataLoaderShard, DataLoaderDispatcher)]
        self._positions = [
            known.get(id(one)) or Position(one, self._count_steps, self._end_step) for one in ours
        ]
        # A script may prepare its loaders after the load.
        for position, state in zip(self._positions, self.loaded, strict=False):
            if id(position.loader) not in known and state["batches"]:
                position.load_state_dict(state)

    def state_dict(self) -> list[State]:
        return [position.state_dict() for position in self._positions]

    def load_state_dict(self, states: list[State]) -> None:
        self.loaded = states
        for position, state in zip(self._positions, states, strict=False):
            position.load_state_dict(state)

    def _count_steps(self) -> int:
        return self.keeper._registry.steps_seen if self.keeper else 0

    def _end_step(self) -> None:
        # A thread that prefetches does not know where the script is.
        if self.keeper and self.keeper._core.is_on_trainers_thread():
            self.keeper._core.save_if_due()

    def _tracked_as(self, name: str) -> Tracked:
        return _TrackedPositions(name, self)


class _TrackedPositions(TrackedPerRank):
    def keep(self) -> Any:
        return self._stateful.state_dict()  # copies already


def warn_of_other_ranks(accelerator: Any, saved_by: int, positions: Positions) -> None:
    ranks = accelerator.num_processes
    changes = []
    for scheduler in accelerator._schedulers:
        is_per_rank = type(scheduler) is AcceleratedScheduler and scheduler.step_with_optimizer
        if is_per_rank and not scheduler.split_batches:
            changes.append(
                f"The scheduler steps once for each rank, so the learning rate, which was "
                f"{scheduler.optimizers[0].param_groups[0]['lr']:.6g}, will be "
                f"{_rate_after(scheduler.scheduler, ranks)} after the next step."
            )
    for old, new in zip(positions.loaded, positions.state_dict(), strict=False):
        if old["batches"]:
            changes.append(
                f"The data position was batch {old['batches']} of epoch {old['epoch']} at "
                f"{old['batch_size']} samples a batch, and is batch {new['batches']} at "
                f"{new['batch_size']}."
            )
    if changes:
        logger.warning("saved on %d ranks and loaded on %d. %s", saved_by, ranks, " ".join(changes))


def _rate_after(scheduler: Any, steps: int) -> str:
    groups = [
        {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}
        for group in scheduler.optimizer.param_groups
    ]
    stand_in = types.SimpleNamespace(param_groups=groups, step=None)
    # It may be at its end, or need a metric.
    with contextlib.suppress(ValueError, TypeError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ahead = copy.deepcopy(scheduler, {id(scheduler.optimizer): stand_in})
        for _ in range(steps):
            ahead.step()
        return f"{groups[0]['lr']:.6g}"
    return "another"
