"""What the stack says of a collective: who makes it, and in which forward.

Hooks on the model could tell the forward too, but they would be pickled, exported and compiled with
it.
"""

import os
import sys
from collections.abc import Container
from datetime import timedelta
from types import FrameType
from typing import NamedTuple

import torch
from torch import nn
from torch.distributed import c10d_logger, distributed_c10d

_MODULE_CALL = nn.Module.__call__.__code__
_FORWARD = "_shardkeep_forward"
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INTERCEPTION = (_OURS + "_gate", _OURS + "_compat", _OURS + "_patching")
_TORCH = os.path.dirname(torch.__file__) + os.sep
_C10D = (distributed_c10d.__file__, c10d_logger.__file__)


class Forward:
    """Lives among the locals of a module's call, and so ends with it."""

    __slots__ = ("__weakref__",)


def current_forward(module_ids: Container[int]) -> Forward | None:
    """The outermost call of one of these modules. Any other may hold a whole training loop."""
    calls = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is _MODULE_CALL:
            calls.append(frame)
        frame = frame.f_back
    for call in reversed(calls):
        variables = call.f_locals
        if id(variables["self"]) in module_ids:
            if _FORWARD not in variables:
                variables[_FORWARD] = Forward()
            forward: Forward = variables[_FORWARD]
            return forward
    return None


class Call(NamedTuple):
    name: str
    # The script may go on to something that other ranks need before they come to the collective.
    is_left_running: bool = False
    timeout: float | None = None  # if it has its own


def current_call(name: str) -> Call:
    """`name` is the operation's own."""
    frame = skip_interception(sys._getframe())
    if frame.f_code.co_filename not in _C10D:
        return Call(name, _is_of_script(frame))
    variables = frame.f_locals
    own = getattr(variables.get("opts"), "timeout", None)
    # The outermost is the one that the script knows, such as all_gather_object.
    outer: FrameType | None = frame
    while outer is not None and outer.f_code.co_filename in _C10D:
        name = outer.f_code.co_name if outer.f_code.co_filename == _C10D[0] else name
        outer = outer.f_back
    has_timeout = isinstance(own, timedelta) and own > timedelta(0)
    timeout = own.total_seconds() if own and has_timeout else None
    return Call(name, bool(variables.get("async_op")) and _is_of_script(outer), timeout)


def _is_of_script(frame: FrameType | None) -> bool:
    """torch and Shardkeep do nothing unseen before they wait for their own collectives."""
    return frame is not None and not frame.f_code.co_filename.startswith((_TORCH, _OURS))


def skip_interception(frame: FrameType) -> FrameType:
    """The innermost frame that would be there without the gate."""
    found, outer = frame, frame.f_back
    while outer is not None and found.f_code.co_filename.startswith(_INTERCEPTION):
        found, outer = outer, outer.f_back
    return found
