"""How long a keeper stays open: until it is closed, no rank can need it, or the process ends."""

import gc
import logging
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from shardkeep._compat import process_group
from shardkeep._core.handle import Core
from shardkeep._ffi.abi import Moment
from shardkeep.errors import Error

logger = logging.getLogger("shardkeep")

# Another rank may not have dropped its keeper, and a pending save may need what this thread holds.
_RELEASE_SECONDS = 2

_open: list["Lifetime"] = []


class Lifetime:
    """Keeps what `let_go` is bound to alive, to serve the other ranks, and calls it at the end."""

    def __init__(
        self, keeper: object, core: Core, let_go: Callable[[], None], *, tracks: bool = True
    ) -> None:
        self.keeper: weakref.ref[Any] = weakref.ref(keeper)
        self.tracks = tracks  # the script's objects, as a Keeper does
        # Once it has been dropped, an optimizer's steps may still be all that a script needs of it.
        self.serves_steps = tracks and core.saves_unasked
        self.has_stepped = False
        # For calls of core that the script makes without the keeper, beside a closing thread.
        self.lock = threading.RLock()
        self.is_closed = False
        self.was_dropped = False  # and closed for that
        self._core = core
        self._let_go: Callable[[], None] | None = let_go
        self._process = os.getpid()
        self._closer: threading.Thread | None = None
        # Unlike atexit, this also runs in a rank that multiprocessing forked, and not in the
        # rank's own children.
        self._at_exit = multiprocessing.util.Finalize(
            None, self._close_at_exit, (_uncaught_exception(),), exitpriority=100
        )
        self._on_drop = weakref.finalize(keeper, self._note_drop)
        self._on_drop.atexit = False
        _open.append(self)
        process_group.on_destroy.append(core.begin_close)

    def close(self, exception: BaseException | None) -> None:
        """One that is interrupted is made again at exit."""
        if isinstance(exception, SystemExit) and not exception.code:
            exception = None
        with self.lock:
            try:
                if exception is None:
                    self._core.save_if_due(Moment.AT_END)
            finally:
                try:
                    self._core.close(exception)
                finally:
                    self._end()

    def _end(self) -> None:
        self.is_closed = True
        if self._let_go:
            self._let_go()
            self._let_go = None
        if self._core.begin_close in process_group.on_destroy:
            process_group.on_destroy.remove(self._core.begin_close)
        if self in _open:
            _open.remove(self)
        self._on_drop.detach()
        # Only now is it certain that no thread of core's calls into an interpreter that has ended.
        self._core.close(None)
        self._at_exit.cancel()

    def _note_drop(self) -> None:
        if not self.serves_steps:
            self._release()

    def _release(self) -> None:
        """The collector may run this on any thread, and within any call."""
        if self._closer or self._process != os.getpid() or not threading.main_thread().is_alive():
            return
        self._closer = threading.Thread(target=self._close_if_unneeded, daemon=True)
        self._closer.start()
        is_free = threading.current_thread() is threading.main_thread()
        if self._core.ranks == 1 and is_free and not self.lock._is_owned():  # type: ignore[attr-defined]
            self._closer.join(_RELEASE_SECONDS)

    def _close_if_unneeded(self) -> None:
        try:
            self._core.wait_until_unneeded()
            with self.lock:
                if not self.is_closed:
                    self.was_dropped = True
                    self.close(None)
        except Error as error:
            logger.error(
                "a Keeper that the script no longer holds has closed with an error: %s", error
            )

    def _close_at_exit(self, earlier: BaseException | None) -> None:
        # While this one closes, a rank that works on may be calling another.
        for lifetime in list(_open):
            lifetime._core.begin_close()
        uncaught = _uncaught_exception()
        try:
            self.close(sys.exc_info()[1] or (None if uncaught is earlier else uncaught))
        finally:
            if self._closer:
                self._closer.join()


def open_keepers() -> list[Any]:
    """Those that the script still has."""
    return [keeper for one in list(_open) if one.tracks and (keeper := one.keeper())]


def find_dropped() -> None:
    """Before a new keeper is made. One in a reference cycle would wait for the collector."""
    if _open:
        gc.collect()


def release_finished() -> None:
    """When an optimizer is tracked: a dropped keeper that has had steps was an earlier trial's."""
    for lifetime in list(_open):
        if lifetime.keeper() is None and lifetime.has_stepped:
            lifetime._release()


def await_releases() -> None:
    """After it is made, and so all ranks have released theirs. It will need their memory."""
    for lifetime in list(_open):
        if lifetime._closer:
            lifetime._closer.join(_RELEASE_SECONDS)


def _uncaught_exception() -> BaseException | None:
    # At a prompt, the last exception is not the reason why the process ends.
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
