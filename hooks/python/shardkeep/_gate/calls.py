"""What the stack says of a collective: who makes it, and in which forward.

Hooks on the model could tell the forward too, but they would be pickled, exported and compiled with
it.
"""

import os
import sys
from collections.abc import Iterable
from datetime import timedelta
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed import _functional_collectives, c10d_logger, distributed_c10d

_MODULE_CALL = nn.Module.__call__.__code__
_FORWARD = "_shardkeep_forward"
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INTERCEPTION = (_OURS + "_gate", _OURS + "_compat")
_TORCH = os.path.dirname(torch.__file__) + os.sep
_C10D = (distributed_c10d.__file__, c10d_logger.__file__)


class Forward:
    """Lives among the locals of a module's call, and so ends with it."""

    __slots__ = ("__weakref__",)


class ForwardFinder:
    """Finds the outermost call of a tracked module. Any other may hold a whole training loop."""

    def __init__(self) -> None:
        self._module_ids: set[int] = set()
        self._last = 0, 0  # the depth and the module that were found, as at most steps

    def track(self, module_ids: Iterable[int]) -> None:
        self._module_ids, self._last = set(module_ids), (0, 0)

    def current(self) -> Forward | None:
        depth, module_id = self._last
        try:
            # Never this frame, which would then keep itself and the forward alive.
            call = sys._getframe(depth or 1)
            variables = call.f_locals if call.f_code is _MODULE_CALL else None
        except ValueError:
            variables = None
        if variables is None or id(variables["self"]) != module_id:
            variables = self._search(sys._getframe())
        return None if variables is None else variables.setdefault(_FORWARD, Forward())

    def _search(self, frame: FrameType | None) -> dict[str, Any] | None:
        calls, depth = [], 0
        while frame is not None:
            if frame.f_code is _MODULE_CALL:
                calls.append((depth, frame))
            frame, depth = frame.f_back, depth + 1
        for depth, call in reversed(calls):
            variables = call.f_locals
            if id(variables["self"]) in self._module_ids:
                self._last = depth, id(variables["self"])
                return variables
        return None


class Call(NamedTuple):
    name: str
    # The script may go on to something that other ranks need before they come to the collective.
    is_left_running: bool = False
    timeout: float | None = None  # if it has its own


def current_call(name: str) -> Call:
    """`name` is the operation's own."""
    frame = skip_interception(sys._getframe())
    variables = frame.f_locals if frame.f_code.co_filename in _C10D else {}
    # What the script itself has called, such as all_gather_object. Nothing, if a group's method.
    entry, outer = None, frame
    while outer.f_code.co_filename.startswith((_TORCH, _OURS)) and outer.f_back is not None:
        if outer.f_code.co_filename == distributed_c10d.__file__:
            name = outer.f_code.co_name
        entry, outer = outer.f_code.co_filename, outer.f_back
    # The rest of torch, and Shardkeep, do nothing unseen before they wait for their collectives.
    is_asynchronous = bool(variables.get("async_op") or variables.get("async_ops"))
    is_left_running = (
        is_asynchronous if entry in _C10D else entry in (None, _functional_collectives.__file__)
    )
    own = getattr(variables.get("opts"), "timeout", None)
    has_timeout = isinstance(own, timedelta) and own > timedelta(0)
    return Call(name, is_left_running, own.total_seconds() if own and has_timeout else None)


def skip_interception(frame: FrameType) -> FrameType:
    """The innermost frame that would be there without the gate."""
    found, outer = frame, frame.f_back
    while outer is not None and found.f_code.co_filename.startswith(_INTERCEPTION):
        found, outer = outer, outer.f_back
    return found
