"""An Accelerator's own state, and what becomes of it on another number of ranks."""

import contextlib
import copy
import logging
import types
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

from accelerate.scheduler import AcceleratedScheduler
from torch.optim.lr_scheduler import LambdaLR

from shardkeep._frameworks.data.positions import Positions
from shardkeep._frameworks.data.replay import State

logger = logging.getLogger("shardkeep")

_LONGEST_RUN = 10**6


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
            changes += _describe_pace(scheduler.scheduler, saved_by, ranks)
    changes += positions.describe_changes()
    if changes:
        logger.warning(
            "the run was saved on %d ranks and loaded on %d. %s", saved_by, ranks, " ".join(changes)
        )


def _describe_pace(scheduler: Any, saved_by: int, ranks: int) -> list[str]:
    """Nothing for a learning rate that stays as it is."""
    old, new = f"{scheduler.optimizer.param_groups[0]['lr']:.6g}", _rate_after(scheduler, ranks)
    if new == old and _is_constant(scheduler):
        return []
    text = (
        f"Accelerate steps the scheduler once for each rank, so now {ranks} times for each "
        f"optimizer step, and not {saved_by}."
    )
    if new not in (None, old):
        text += f" The learning rate, which was {old}, will be {new} after the next step."
    return [f"{text} To follow the old schedule, keep the world size."]


def _rate_after(scheduler: Any, steps: int) -> str | None:
    with _trying(scheduler) as ahead:
        for _ in range(steps):
            ahead.step()
        return f"{ahead.optimizer.param_groups[0]['lr']:.6g}"
    return None


def _is_constant(scheduler: Any) -> bool:
    """From here on. It is known only of a scheduler whose rate follows from its count alone."""
    with _trying(scheduler) as ahead:
        compute = ahead.get_lr if isinstance(ahead, LambdaLR) else ahead._get_closed_form_lr
        rates = set()
        for power in range(_LONGEST_RUN.bit_length()):
            ahead.last_epoch = scheduler.last_epoch + 2**power - 1
            rates.add(tuple(map(float, compute())))
        return len(rates) == 1
    return False


@contextlib.contextmanager
def _trying(scheduler: Any) -> Iterator[Any]:
    """Gives a copy to step. That runs the script's own code, which may fail past its end."""
    groups = [
        {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}
        for group in scheduler.optimizer.param_groups
    ]
    stand_in = types.SimpleNamespace(param_groups=groups, step=None)
    ahead = None
    with contextlib.suppress(Exception):
        ahead = copy.deepcopy(scheduler, {id(scheduler.optimizer): stand_in})
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield ahead
