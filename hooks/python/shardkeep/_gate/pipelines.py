"""A gate before each step of a schedule of torch.distributed.pipelining.

A send or a receive cannot be held without stalling the pipeline. So no rank queues any before all
have begun the step, after which no save point lies.
"""

import functools
import gc
import sys
from typing import Any

import torch.distributed as dist

from shardkeep._compat import c10d
from shardkeep._compat.internals import known_internals
from shardkeep._compat.patching import patch
from shardkeep._gate import calls, gate, groups
from shardkeep._tracked.models import naming

_SCHEDULES = "torch.distributed.pipelining.schedules"
_CALL = calls.Call("a pipeline's step")


class _AllRanks:
    """Data parallelism ties the pipelines of a job together, but a job may have ranks in none."""

    def __init__(self) -> None:
        self._have_come: bool | None = None  # if it has waited for them

    def wait(self) -> None:
        stops = groups.gates_of("all pipelines", list(range(dist.get_world_size())))
        if self._have_come:
            return gate.pass_all([(stops, dist.group.WORLD)], _CALL)
        shut = gate.reach(stops, _CALL.name)
        self._have_come = not shut or (self._have_come is None and gate.open_soon(shut))
        return None


_all_ranks = _AllRanks()


def install_patches() -> None:
    """Only for a script that uses the package, which is slow to import."""
    if _SCHEDULES in sys.modules:
        _patch_schedules()


@functools.cache
def _patch_schedules() -> None:
    for kind in ("PipelineScheduleSingle", "PipelineScheduleMulti"):
        patch(f"{_SCHEDULES}:{kind}.step", _around_step)
    for kind in ("_PipelineStageBase", "_PipelineStage"):  # the second is of a trace
        patch(f"torch.distributed.pipelining.stage:{kind}.__init__", _around_new_stage)
    for one in filter(naming.is_pipeline_stage, gc.get_objects()):
        naming.note_pipeline_stage(one)


def _around_new_stage(original: Any, stage: Any, *args: Any, **kwargs: Any) -> None:
    original(stage, *args, **kwargs)
    naming.note_pipeline_stage(stage)


def _around_step(original: Any, schedule: Any, *args: Any, **kwargs: Any) -> Any:
    with known_internals("pipelines"):
        stage = schedule._stages[0] if hasattr(schedule, "_stages") else schedule._stage
        trains = schedule._has_backward
    group: Any = stage.group or dist.group.WORLD
    groups.connect_new_groups()
    members = c10d.members_of(group) or []
    gate.pass_all([(groups.gates_of(f"pipeline {c10d.name_of(group)}", members), group)], _CALL)
    if trains and len(members) < dist.get_world_size():
        _all_ranks.wait()
    return original(schedule, *args, **kwargs)
