"""Carries errors across the C ABI, in both directions, and loses no Ctrl-C on the way."""

import copyreg
import functools
import sys
import threading
from collections.abc import Callable
from ctypes import py_object
from typing import Any

from shardkeep import _abi
from shardkeep._abi import lib
from shardkeep._error import Error, NoCheckpointError, Preempted
from shardkeep._native import helpers
from shardkeep._patching import patch

_IMMUTABLE_TYPE = 1 << 8
_GUARDS = ("shardkeep_fallible", "shardkeep_infallible", "shardkeep_unraisablehook")
_abi.declare(helpers, dict.fromkeys(_GUARDS, (py_object, py_object)))


class _Raised(threading.local):
    """What callbacks raised on this thread, until the call that they ran under reports it."""

    cause: Exception | None = None
    # Such as KeyboardInterrupt, which ends the call even if core has got over the failure.
    stop: BaseException | None = None


_raised = _Raised()


def check(error: int | None) -> None:
    """Raises what a C function returned, if anything."""
    if error is None and _raised.stop is None:
        return
    stop, cause, _raised.stop, _raised.cause = _raised.stop, _raised.cause, None, None
    if stop is not None:
        lib.sk_error_destroy(error)
        raise stop
    code = lib.sk_error_code(error)
    message = lib.sk_error_message(error).decode(errors="backslashreplace")
    lib.sk_error_destroy(error)
    if cause is not None and code == _abi.ERROR_INTERRUPTED:
        raise cause
    kinds = {_abi.ERROR_PREEMPTED: Preempted, _abi.ERROR_ABSENT: NoCheckpointError}
    raise kinds.get(code, Error)(message) from (None if isinstance(cause, Error) else cause)


def callback(function: Callable[..., None]) -> Any:
    """Makes a function fit for C: it gets no context argument, and may raise."""

    def fail(exception: BaseException) -> Any:
        _note(exception)
        return lib.sk_error_create(_abi.ERROR_TRAINER, summarize(exception))

    fail_anyhow = functools.partial(lib.sk_error_create, _abi.ERROR_TRAINER, b"a callback raised")
    return helpers.shardkeep_fallible((_without_context(function), fail, fail_anyhow))


def infallible(function: Callable[..., None]) -> Any:
    """Likewise for one that returns nothing. An interrupt in it is raised again afterwards."""
    return helpers.shardkeep_infallible(_without_context(function))


def interrupt_poll() -> Any:
    """A callback that lets signal handlers run, and returns 1 if one raised."""

    def answer(exception: BaseException) -> int:
        _note(exception)
        return 1

    return helpers.shardkeep_fallible((lambda _: int(_raised.stop is not None), answer, int))


def keep_interrupts() -> None:
    """Python drops a KeyboardInterrupt that falls in a finalizer. This has it raised again."""
    if getattr(sys.unraisablehook, "__name__", "") != "shardkeep_unraisablehook":
        sys.unraisablehook = helpers.shardkeep_unraisablehook(sys.unraisablehook)
    _spare_copyreg()


@functools.cache
def _spare_copyreg() -> None:
    """It swallows one too, in a bare `except` that each copy of an OrderedDict or a set runs."""

    def slot_names(original: Any, kind: type) -> Any:
        has_none = kind.__flags__ & _IMMUTABLE_TYPE and not hasattr(kind, "__slots__")
        return [] if has_none else original(kind)

    patch(copyreg, "_slotnames", slot_names)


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
