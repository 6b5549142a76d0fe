"""Carries errors across the C ABI, in both directions, and loses no Ctrl-C on the way."""

import functools
import threading
from collections.abc import Callable
from ctypes import py_object
from typing import Any

from shardkeep import errors
from shardkeep._ffi import abi
from shardkeep._ffi.abi import lib
from shardkeep._ffi.native import helpers
from shardkeep.errors import Error

_GUARDS = ("shardkeep_fallible", "shardkeep_infallible")
abi.declare(helpers, dict.fromkeys(_GUARDS, (py_object, py_object)))

# What a callback raises keeps its kind on all ranks.
_CODES: dict[type[BaseException], int] = {
    errors.RefusedError: abi.ERROR_CALL,
    errors.ConfigError: abi.ERROR_CONFIG,
    errors.PluginError: abi.ERROR_PLUGIN,
    errors.DamagedError: abi.ERROR_DAMAGED,
    errors.MismatchError: abi.ERROR_MISMATCH,
    errors.StorageError: abi.ERROR_IO,
    errors.RankError: abi.ERROR_RANKS,
}
# Not these two, on which a script would start afresh or end as if it were saved.
_KINDS = {code: kind for kind, code in _CODES.items()} | {
    abi.ERROR_ABSENT: errors.NoCheckpointError,
    abi.ERROR_PREEMPTED: errors.Preempted,
}


class _Raised(threading.local):
    """What callbacks raised on this thread, until the call that they ran under reports it."""

    cause: Exception | None = None
    # Such as KeyboardInterrupt, which ends the call even if core has got over the failure.
    stop: BaseException | None = None


_raised = _Raised()


def check(error: int | None) -> None:
    """Raises what a C function returned, if anything."""
    if not error and _raised.stop is None:
        return
    stop, cause, _raised.stop, _raised.cause = _raised.stop, _raised.cause, None, None
    if stop is not None:
        lib.sk_error_destroy(error)
        raise stop
    code = lib.sk_error_code(error)
    message = lib.sk_error_message(error).decode(errors="backslashreplace")
    lib.sk_error_destroy(error)
    if cause is not None and code == abi.ERROR_INTERRUPTED:
        raise cause
    raise _KINDS.get(code, Error)(message) from (None if isinstance(cause, Error) else cause)


def callback(function: Callable[..., None]) -> Any:
    """Makes a function fit for C: it gets no context argument, and may raise."""
    return fallible(_without_context(function))


def fallible(function: Callable[..., Any]) -> Any:
    """Gives an error of core's if it raises."""

    def fail(exception: BaseException) -> Any:
        _note(exception)
        code = _CODES.get(type(exception), abi.ERROR_TRAINER)
        return lib.sk_error_create(code, summarize(exception))

    fail_anyhow = functools.partial(lib.sk_error_create, abi.ERROR_TRAINER, b"a callback raised")
    return helpers.shardkeep_fallible((function, fail, fail_anyhow))


def infallible(function: Callable[..., None]) -> Any:
    """Likewise for one that returns nothing."""
    return in_any_case(_without_context(function))


def in_any_case(function: Callable[..., Any]) -> Any:
    """Gives None if it raises, as a signal's handler may in it. That is raised again afterwards."""
    return helpers.shardkeep_infallible(function)


def interrupt_poll() -> Any:
    """A callback that lets signal handlers run, and returns 1 if one raised."""

    def answer(exception: BaseException) -> int:
        _note(exception)
        return 1

    return helpers.shardkeep_fallible((lambda _: int(_raised.stop is not None), answer, int))


def summarize(exception: BaseException) -> bytes:
    text = str(exception)
    if not isinstance(exception, Error):
        text = type(exception).__name__ + (f": {text}" if text else "")
    return text.encode(errors="backslashreplace")


def _without_context(function: Callable[..., None]) -> Callable[..., None]:
    def call(_context: object, *arguments: Any) -> None:
        function(*arguments)

    return call


def _note(exception: BaseException) -> None:
    if isinstance(exception, Exception):
        _raised.cause = exception
    else:
        _raised.stop = exception
