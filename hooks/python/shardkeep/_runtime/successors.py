"""Notices an optimizer that the script makes later, as to unfreeze layers, and does not track."""

import functools
import logging
import weakref
from typing import Any

import torch

from shardkeep._compat.compiling import never_compiled
from shardkeep._compat.patching import patch
from shardkeep._engines.wrappers import optimizers_within
from shardkeep._tracked.optimizers.optimizer import TrackedOptimizer
from shardkeep._tracked.registry import Registry

logger = logging.getLogger("shardkeep")

_registries: weakref.WeakSet[Registry] = weakref.WeakSet()


def watch_for_successors(registry: Registry) -> None:
    _install_patches()
    _registries.add(registry)


def _around_init(original: Any, optimizer: torch.optim.Optimizer, *args: Any, **kw: Any) -> None:
    original(optimizer, *args, **kw)
    if _find_earlier(optimizer):
        optimizer.register_step_post_hook(_FirstStep().note)


def _find_earlier(optimizer: torch.optim.Optimizer) -> list[TrackedOptimizer]:
    """The tracked ones that have some of its weights."""
    own = {id(one) for group in optimizer.param_groups for one in group["params"]}
    tracked = (one for registry in list(_registries) for one in registry.optimizers())
    return [one for one in tracked if not own.isdisjoint(map(id, one.parameters()))]


class _FirstStep:
    """It stays among the hooks, which torch is going through when it runs."""

    def __init__(self) -> None:
        self._is_over = False

    @never_compiled
    def note(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if self._is_over:
            return
        self._is_over = True
        earlier = _find_earlier(optimizer)
        around = (one.optimizer for one in earlier)
        if earlier and not any(optimizer in (one, *optimizers_within(one)) for one in around):
            logger.warning(
                "a new %s steps the weights of '%s' but is not tracked, so checkpoints lack its "
                "state and its steps are not counted. If it replaces that one, track it under "
                "that name",
                *(type(optimizer).__name__, earlier[0].name),
            )


@functools.cache
def _install_patches() -> None:
    patch("torch.optim:Optimizer.__init__", _around_init)
