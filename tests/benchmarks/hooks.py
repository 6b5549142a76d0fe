"""The processor time that a keeper adds to a training step, with the caches as that leaves them.

The clock is the thread's, so a wait for another rank does not count.
"""

import functools
import time
from collections import Counter

from shardkeep._compat import c10d
from shardkeep._compat.patching import wrap
from shardkeep._engines import deepspeed
from shardkeep._gate import gate, groups

PARTS = ("gate", "before the step", "after the step")
# glibc sorts what the optimizer has freed at the next large allocation, whoever makes that.
DEFERRED = "left over by the allocator"
# The rank would have spent it in the collective, since another has not come yet.
WAITING = "while it waits at a gate"


class HookClock:
    """Make it before the first keeper, and call `close_around` once that tracks the optimizer."""

    def __init__(self, optimizer, engine=None):
        self._optimizer = optimizer
        self._arounds = engine and deepspeed.Stepper.of(engine).around_step
        self._seconds = Counter()
        self._began = 0
        if engine:
            self._arounds.append(self._inside)
        else:
            optimizer.register_step_pre_hook(self._start)
            optimizer.register_step_post_hook(self._start_after_step)
        wrap(gate, "wait", self._around_wait)
        if not c10d.HAS_HOOKS:
            wrap(groups.Group, "before_collective", self._around_gate)

    def close_around(self):
        # Engines have groups of their own. A group's hooks run in the order of their numbers.
        for group in list(c10d.watchers) if c10d.HAS_HOOKS else ():
            # The clock warms itself up. Its own cost is that of an empty stretch after the gate's,
            # since an earlier one would be colder, and take too much away.
            parts = {0: "training", 1: "training", 2: "training", 1 << 21: "gate"}
            for number, part in (parts | {1 << 22: "own"}).items():
                group.register_pre_hook(number - (1 << 20), functools.partial(self._stop, part))
        if self._arounds:
            self._arounds.append(self._outside)
        else:
            self._optimizer.register_step_pre_hook(functools.partial(self._stop, PARTS[1]))
            self._optimizer.register_step_post_hook(functools.partial(self._stop, PARTS[2]))

    def measure(self, train):
        """The seconds of each part of one step, and of all."""
        self._seconds.clear()
        train()
        self._seconds["gate"] -= self._seconds["own"]
        seconds = {part: self._seconds[part] for part in (*PARTS, WAITING, DEFERRED)}
        return seconds | {"all": sum(seconds[part] for part in PARTS)}

    def _start(self, *_):
        self._began = time.thread_time()

    def _stop(self, part, *_):
        now = time.thread_time()
        self._seconds[part] += now - self._began
        self._began = now

    def _start_after_step(self, *_):
        self._start()
        bytearray(4096)
        self._stop(DEFERRED)
        self._start()

    def _inside(self, step):
        self._stop(PARTS[1])
        result = step()
        self._start_after_step()
        return result

    def _outside(self, step):
        self._start()
        result = step()
        self._stop(PARTS[2])
        return result

    def _around_wait(self, original, *args):
        self._stop("gate")
        original(*args)
        self._stop(WAITING)

    def _around_gate(self, original, *args):
        """This leaves out the kernel that calls it."""
        self._start()
        original(*args)
        self._stop("gate")
