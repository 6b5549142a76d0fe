"""A CUDA graph's replay runs no hook. So what would have run while it was captured runs then."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardkeep._compat.patching import patch
from shardkeep._gate import groups
from shardkeep._runtime import steps


@dataclass
class _Contents:
    collectives: list[groups.Group] = field(default_factory=list)
    optimizers: weakref.WeakSet[torch.optim.Optimizer] = field(default_factory=weakref.WeakSet)
    hook: Any = None


_graphs: weakref.WeakKeyDictionary[Any, _Contents] = weakref.WeakKeyDictionary()


def _begin_capture(original: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(graph, *args, **kwargs)
    contents = _graphs[graph] = _Contents()
    contents.hook = register_optimizer_step_pre_hook(lambda one, *_: contents.optimizers.add(one))
    groups.captured = contents.collectives
    groups.end_passes()
    groups.attend_next_pass()
    return result


def _end_capture(original: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
    groups.captured = None
    if graph in _graphs:
        _graphs[graph].hook.remove()
    return original(graph, *args, **kwargs)


def _replay(original: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
    replay: Callable[[], Any] = functools.partial(original, graph, *args, **kwargs)
    contents = _graphs.get(graph)
    if contents is None:
        steps.before_unknown_graph()
        return replay()
    if contents.collectives:
        groups.before_replay(contents.collectives)
    for optimizer in contents.optimizers:
        replay = steps.as_step_of(optimizer, replay)
    return replay()


@functools.cache
def install_patches() -> None:
    patch("torch.cuda:CUDAGraph.capture_begin", _begin_capture)
    patch("torch.cuda:CUDAGraph.capture_end", _end_capture)
    patch("torch.cuda:CUDAGraph.replay", _replay)
