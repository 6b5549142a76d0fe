"""Two places where Python itself would drop a Ctrl-C."""

import functools
import sys
from ctypes import py_object
from typing import Any

from shardkeep._compat.patching import patch
from shardkeep._ffi import abi
from shardkeep._ffi.native import helpers

_IMMUTABLE_TYPE = 1 << 8
abi.declare(helpers, {"shardkeep_unraisablehook": (py_object, py_object)})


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

    patch("copyreg:_slotnames", slot_names)
