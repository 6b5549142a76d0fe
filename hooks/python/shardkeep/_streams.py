"""Shows core the places on a GPU's stream at which a peer may be read. See docs/gpu.md."""

import functools
import re
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives

from shardkeep._patching import patch

_COLLECTIVE = re.compile(r"_?(all_?(gather|reduce|to)|barrier|broadcast|gather|reduce|scatter)")
# DTensor's, which reach the group from C++.
_FUNCTIONAL = re.compile(r"all_reduce|(all_gather|reduce_scatter|all_to_all)_(single|tensor)")

_watchers: weakref.WeakSet["StreamWatcher"] = weakref.WeakSet()


class StreamWatcher:
    """Calls `note()` before each forward of the models, and each collective outside their passes.

    A save point lies in no pass, so the many collectives in there need no note.
    """

    def __init__(self, models: Iterable[nn.Module], note: Callable[[], None]) -> None:
        _install_patches()
        self._note = note
        self._depth = 0
        self._hooks = []
        enter, leave = torch.compiler.disable(self._enter), torch.compiler.disable(self._leave)
        for model in models:
            self._hooks.append(model.register_forward_pre_hook(enter, prepend=True))
            self._hooks.append(model.register_forward_hook(leave, always_call=True))
        _watchers.add(self)

    def detach(self) -> None:
        _watchers.discard(self)
        for hook in self._hooks:
            hook.remove()

    def note(self) -> None:
        if not self._depth and torch._C._current_graph_task_id() == -1:
            self._note()

    def _enter(self, *_: Any) -> None:
        self.note()
        self._depth += 1

    def _leave(self, *_: Any) -> None:
        # torch calls this also if an earlier hook has raised.
        self._depth = max(self._depth - 1, 0)


def _before_collective(original: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        for watcher in list(_watchers):
            watcher.note()
    return original(*args, **kwargs)


@functools.cache
def _install_patches() -> None:
    for name in filter(_COLLECTIVE.match, dir(dist.ProcessGroup)):
        patch(dist.ProcessGroup, name, _before_collective)
    for name in filter(_FUNCTIONAL.fullmatch, dir(_functional_collectives)):
        patch(_functional_collectives, name, _before_collective)
