"""Carries errors across the C ABI, in both directions."""

import threading
from collections.abc import Callable, Generator
from typing import Any

from shardkeep import _abi
from shardkeep._abi import lib
from shardkeep._error import Error, NoCheckpointError, Preempted

# What a callback raised on this thread, until the call that it ran under reports it.
_raised = threading.local()
# What a signal's handler raised in a callback that cannot fail, until the main thread's call ends.
_deferred: list[BaseException] = []


def check(error: int | None) -> None:
    """Raises what a C function returned, if anything."""
    if error is None:
        return _raise_deferred()
    code = lib.sk_error_code(error)
    message = lib.sk_error_message(error).decode(errors="backslashreplace")
    lib.sk_error_destroy(error)
    cause = _raised.__dict__.pop("exception", None)
    if cause is not None and (code == _abi.ERROR_INTERRUPTED or not isinstance(cause, Exception)):
        raise cause
    kinds = {_abi.ERROR_PREEMPTED: Preempted, _abi.ERROR_ABSENT: NoCheckpointError}
    raise kinds.get(code, Error)(message) from (None if isinstance(cause, Error) else cause)


def callback(function: Callable[..., None]) -> Callable[..., int | None]:
    """Makes a function fit for C: it gets no context argument, and may raise."""

    def guarded(_context: object, *arguments: Any) -> int | None:
        try:
            function(*arguments)
        except BaseException as exception:
            _raised.exception = exception
            error: int = lib.sk_error_create(_abi.ERROR_TRAINER, summarize(exception))
            return error
        return None

    return guarded


def infallible(function: Callable[..., None]) -> Callable[..., None]:
    """Likewise for one that returns nothing. ctypes would drop a KeyboardInterrupt in it."""

    def guarded(_context: object, *arguments: Any) -> None:
        try:
            function(*arguments)
        except (KeyboardInterrupt, SystemExit) as exception:
            _deferred.append(exception)

    return guarded


def _raise_deferred() -> None:
    if _deferred and threading.current_thread() is threading.main_thread():
        raise _deferred.pop()


def summarize(exception: BaseException) -> bytes:
    text = str(exception)
    if not isinstance(exception, Error):
        text = type(exception).__name__ + (f": {text}" if text else "")
    return text.encode(errors="backslashreplace")


def interrupt_poll() -> Callable[[None], int]:
    """A callback that lets signal handlers run, and returns 1 if one raised.

    A pending handler runs as soon as Python code is entered, before a function's `try` could
    begin. A generator resumes inside its `try`.
    """

    def poll() -> Generator[int, None, None]:
        answer = 0
        while True:
            try:
                yield answer
                while True:
                    _raise_deferred()
                    yield 0
            except GeneratorExit:
                raise
            except BaseException as exception:
                _raised.exception = exception
                answer = 1

    generator = poll()
    next(generator)
    return generator.send
