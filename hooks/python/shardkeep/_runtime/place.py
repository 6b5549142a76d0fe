"""The line of the script that a thread is on."""

import os
import site
import sys
import sysconfig
import traceback
from types import FrameType

from shardkeep._gate.calls import skip_interception
from shardkeep._runtime.garbage import without_collections

_LIBRARIES = (
    sysconfig.get_path("stdlib") + os.sep,
    *site.getsitepackages(),
    site.getusersitepackages(),
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    "<",
)


def place_of(thread: int) -> str:
    """As "train.py:40 in main, within barrier"; the last is the innermost call of a library."""
    innermost = _frame_of(thread)
    if innermost is None:
        return ""
    innermost = skip_interception(innermost)
    stack = traceback.walk_stack(innermost)
    own = (one for one in stack if not one[0].f_code.co_filename.startswith(_LIBRARIES))
    frame, line = next(own, (innermost, innermost.f_lineno))
    place = f"{os.path.basename(frame.f_code.co_filename)}:{line} in {frame.f_code.co_name}"
    return place if frame is innermost else f"{place}, within {innermost.f_code.co_name}"


def _frame_of(thread: int) -> FrameType | None:
    # Before Python 3.11.9, a collection in this call can deadlock the interpreter.
    with without_collections():
        return sys._current_frames().get(thread)
