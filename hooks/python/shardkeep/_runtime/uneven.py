"""Under DDP's join() ranks make unequal numbers of steps. At its end all take the highest."""

import functools
from typing import Any

import torch.distributed as dist

from shardkeep._compat.patching import patch
from shardkeep._runtime import lifetime


def _around_exit(original: Any, join: Any, kind: type | None, *details: Any) -> Any:
    result = original(join, kind, *details)
    is_of_all = join._enable and dist.get_world_size(join._process_group) == dist.get_world_size()
    if kind is None and is_of_all:
        _agree_on_steps([keeper._tracking for keeper in lifetime.open_keepers()])
    return result


def _agree_on_steps(trackings: list[Any]) -> None:
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, [one.core.step() for one in trackings])
    for tracking, steps in zip(trackings, zip(*everyone, strict=False), strict=False):
        optimizers = tracking.registry.optimizers()
        # That also has core compare the optimizer's state again, which join() lets differ.
        if optimizers and min(steps) < max(steps):
            tracking.core.set_steps(optimizers[0].name, max(steps))


@functools.cache
def install_patches() -> None:
    patch("torch.distributed.algorithms.join:Join.__exit__", _around_exit)
