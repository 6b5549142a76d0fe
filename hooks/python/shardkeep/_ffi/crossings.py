"""The calls to and from core that every step makes, for which ctypes is too slow."""

import ctypes
from collections.abc import Callable
from ctypes import c_int, c_uint64, c_void_p, py_object
from typing import Any

from shardkeep._ffi import abi
from shardkeep._ffi.calls import fallible, in_any_case
from shardkeep._ffi.native import helpers

abi.declare(helpers, {"shardkeep_direct": (py_object, py_object, c_int)})


def direct(function: Any, *, keeps_lock: bool) -> Callable[..., int]:
    """For a C function of one or two words. Its arguments and its result are plain numbers."""
    address = ctypes.cast(function, c_void_p).value
    return helpers.shardkeep_direct(address, keeps_lock)  # type: ignore[no-any-return]


class MarkCallbacks(ctypes.Structure):
    """Each gets a token first. `keep` and `describe` return whether they hold anything under it."""

    _fields_ = (
        ("_keep", py_object),
        ("_describe", py_object),
        ("_release", py_object),
        ("_last_token", c_uint64),
    )

    def __init__(
        self,
        keep: Callable[[int], bool],
        describe: Callable[[int, int, int, int], bool],
        release: Callable[[int], None],
    ) -> None:
        """`describe` also gets the parts, and the addresses of the query and the state."""
        super().__init__(fallible(keep), fallible(describe), in_any_case(release))

    def install(self, table: abi.Trainer) -> None:
        """The caller keeps this alive with the table."""
        table.context = ctypes.addressof(self)
        table.keep = abi.Keep(("shardkeep_keep", helpers))
        table.describe = abi.Describe(("shardkeep_describe", helpers))
        table.release = abi.Release(("shardkeep_release", helpers))
