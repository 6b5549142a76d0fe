"""Tells whether anything has opened a file, through inotify."""

import contextlib
import ctypes
import functools
import os

_IN_OPEN = 0x20
_libc = ctypes.CDLL(None)


@functools.cache
def _queue() -> int:
    """One for the process, since closing it would take some milliseconds."""
    return int(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))


def watch(path: str) -> bool:
    """Under whatever name, until it is removed. False if the system has no room for that."""
    return bool(_libc.inotify_add_watch(_queue(), os.fsencode(path), _IN_OPEN) >= 0)


def has_any_come() -> bool:
    """Since the last call. The removal of a file counts too."""
    has_come = False
    with contextlib.suppress(OSError):
        while os.read(_queue(), 4096):
            has_come = True
    return has_come
