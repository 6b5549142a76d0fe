"""An Accelerator's own state, and what becomes of it on another number of ranks."""

import contextlib
import copy
import logging
import types
import warnings
import weakref
from typing import Any

from accelerate.scheduler import AcceleratedScheduler

from shardkeep._frameworks.data.positions import Positions
from shardkeep._frameworks.data.replay import State

logger = logging.getLogger("shardkeep")


class Counters:
    def __init__(self, accelerator: Any) -> None:
        self._accelerator: Any = weakref.proxy(accelerator)
        self.loaded_ranks: int | None = None

    def state_dict(self) -> State:
        return {"step": self._accelerator.step, "ranks": self._accelerator.num_processes}

    def load_state_dict(self, state: State) -> None:
        self._accelerator.step, self.loaded_ranks = state["step"], state["ranks"]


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
    changes += positions.describe_changes()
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
