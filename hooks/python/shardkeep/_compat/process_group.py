"""The trainer's default group: its ranks, and its end."""

import functools
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from shardkeep._compat import c10d
from shardkeep._compat.patching import patch
from shardkeep.errors import RefusedError

# Called before the default group is destroyed.
on_destroy: list[Callable[[], None]] = []


def rank_and_ranks() -> tuple[int, int]:
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    launched = os.environ.get("WORLD_SIZE", "1")
    if launched not in ("", "1"):
        raise RefusedError(
            f"WORLD_SIZE is {launched} but there is no process group, so each process would save "
            "on its own; call init_process_group() before making the Keeper"
        )
    return 0, 1


@dataclass(frozen=True)
class Members:
    """The ranks of one keeper. It does not keep their group alive."""

    rank: int = 0
    ranks: int = 1
    _group: Callable[[], dist.ProcessGroup | None] = lambda: None

    @classmethod
    def of_job(cls) -> "Members":
        return cls(*rank_and_ranks())

    @classmethod
    def of(cls, group: dist.ProcessGroup) -> "Members":
        return cls(group.rank(), group.size(), weakref.ref(group))

    def all_gather(self, mine: Any) -> list[Any]:
        everyone = [mine] * self.ranks
        if self.ranks > 1:
            dist.all_gather_object(everyone, mine, self._group())
        return everyone


def count_collectives() -> int:
    """Of all groups, since the first keeper was made."""
    return sum(one.collectives + one.filter.counted for one in list(c10d.watchers.values()))


def _before_destroy(original: Any, *args: Any, **kwargs: Any) -> Any:
    group = args[0] if args else kwargs.get("group")
    if group is None or group is dist.group.WORLD:
        for listener in list(on_destroy):
            listener()
    return original(*args, **kwargs)


@functools.cache
def install_patches() -> None:
    patch("torch.distributed:destroy_process_group", _before_destroy)
    # For scripts that imported that function by name before the patch.
    patch("torch.distributed:ProcessGroup.shutdown", _before_destroy)
