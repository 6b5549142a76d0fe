"""Notices state whose copy at each mark slows training."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

logger = logging.getLogger("shardkeep")

Copy = TypeVar("Copy")

# A copy is slow if it takes this long and this share of the step, this many times in a row.
_SECONDS = 0.005
_SHARE = 0.02
_TIMES = 3


class CopyTimer:
    """Warns once. `what` names the state, and says why it is copied."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._slow_copies = 0
        self._copied_at = 0.0

    def run(self, take: Callable[[], Copy]) -> Copy:
        began = time.perf_counter()
        copy = take()
        before, self._copied_at = self._copied_at or began, time.perf_counter()
        if self._slow_copies < _TIMES:
            seconds = self._copied_at - began
            is_slow = seconds > max(_SECONDS, _SHARE * (self._copied_at - before))
            self._slow_copies = self._slow_copies + 1 if is_slow else 0
            if self._slow_copies == _TIMES:
                logger.warning(
                    "%s is copied after every step, and that takes %.0f ms. Have it return less, "
                    "such as a seed and a position in place of a list of samples. State that is "
                    "the same on all ranks can be tracked as a plain object, which only saves read",
                    *(self._what, 1000 * seconds),
                )
        return copy
