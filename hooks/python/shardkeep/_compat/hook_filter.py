"""Lets hooks/python/native take a pass's collectives through the gate, with little or no Python.

That takes the place of a group's hooks in its memory, which is found by trial on a spare group. If
this torch keeps them in any other way, there is no filter, and Python sees every collective.
"""

import ctypes
import functools
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_int64, c_uint64, c_void_p, py_object
from typing import Any

import torch
import torch.distributed as dist

from shardkeep._compat.compiling import never_compiled
from shardkeep._compat.heap import size_of
from shardkeep._ffi.abi import lib
from shardkeep._ffi.calls import check, in_any_case
from shardkeep._ffi.native import helpers

_NO_PASS = -2
_NAMES = 64
_WORD = ctypes.sizeof(c_void_p)
# pybind11 gives an object's address only to code that has the same standard library.
_CPP_ABI = b"system_libstdcpp_gxx_abi_1xxx_use_cxx11_abi_1"
_TYPE_INFO = b"St9type_info"
_GROUP_TYPE = "_ZTIN4c10d12ProcessGroupE"
_CURRENT_BACKWARD = "_ZN5torch8autograd25get_current_graph_task_idEv"


class HookFilter(ctypes.Structure):
    _error: int | None
    _fields_ = (
        ("_current_backward", c_void_p),
        ("_counts", c_void_p),
        ("_collectives", c_uint64),
        ("_pass", c_int64),
        ("_thread", c_uint64),
        ("counted", c_uint64),
        ("_last_name", c_uint64),
        ("may_stop", c_uint64),
        ("_python", c_void_p),
        ("_gate", c_void_p),
        ("_reach", c_void_p),
        ("_withdraw", c_void_p),
        ("_error", c_void_p),
        ("_enter_forward", py_object),
        ("_wait", py_object),
        ("_names", c_char_p * _NAMES),
    )

    def __init__(self, enter_forward: Callable[[], bool], wait: Callable[[], None]) -> None:
        """While `may_stop` is set, these two are all that it needs to begin a pass."""
        super().__init__(_pass=_NO_PASS)
        self._failures: dict[int, BaseException] = {}  # by thread

        @never_compiled
        def try_to_wait() -> bool:
            try:
                error, self._error = self._error, None
                check(error)
                wait()
            except BaseException as exception:
                self._failures[threading.get_ident()] = exception
                return False
            return True

        self._enter_forward, self._wait = in_any_case(enter_forward), in_any_case(try_to_wait)

    def install(self, group: dist.ProcessGroup, hook_id: int) -> None:
        """Before the hook with that id, which must keep this filter alive."""
        if (offset := _find_hooks()) is not None:
            self._reach = ctypes.cast(lib.sk_gate_reach, c_void_p)
            self._withdraw = ctypes.cast(lib.sk_gate_withdraw, c_void_p)
            self._current_backward = _address_in_torch(_CURRENT_BACKWARD)
            filter_hook = helpers.shardkeep_filter_hook
            filter_hook(c_void_p(_address_of(group) + offset), c_int64(hook_id), ctypes.byref(self))

    def note_collective(self, number: int, name: str) -> None:
        """From the hook. Others like it may be filtered, if the filter read its number rightly."""
        if number == self._last_name and number < _NAMES and not self._collectives >> number & 1:
            self._names[number] = name.encode()
            self._collectives |= 1 << number

    def raise_failure(self) -> None:
        """From the hook, since only that can carry an exception through torch."""
        if self._failures and (failure := self._failures.pop(threading.get_ident(), None)):
            raise failure

    def set_gates(self, gates: Sequence[c_void_p]) -> None:
        """Those of several keepers are left to Python."""
        self.end_pass()
        self._counts, self.may_stop = None, False
        if len(gates) == 1:
            self._gate, self._counts = gates[0], lib.sk_gate_own_counts(gates[0])

    def begin_pass(self, backward: int) -> None:
        """-1 stands for a forward."""
        self._thread, self._pass = threading.get_ident(), backward

    def is_in_pass(self, backward: int) -> bool:
        return self._pass == backward and (backward >= 0 or self._thread == threading.get_ident())

    def end_pass(self) -> None:
        self._pass = _NO_PASS

    def ending_callback(self) -> Callable[[object], object]:
        """`end_pass` for a weak reference, with no Python code, in which a Ctrl-C would be lost."""
        ends = itertools.starmap(setattr, itertools.repeat((self, "_pass", _NO_PASS)))
        return functools.partial(next, ends)


@functools.cache
def _address_in_torch(symbol: str) -> int | None:
    library = ctypes.CDLL(os.path.join(os.path.dirname(torch.__file__), "lib/libtorch_cpu.so"))
    return ctypes.cast(getattr(library, symbol), c_void_p).value


def _address_of(group: Any) -> int:
    api, capsule = ctypes.pythonapi, ctypes.py_object
    wrap = ctypes.PYFUNCTYPE(capsule, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", api))
    unwrap = ctypes.PYFUNCTYPE(c_void_p, capsule, c_char_p)(("PyCapsule_GetPointer", api))
    kind = wrap(_address_in_torch(_GROUP_TYPE), _TYPE_INFO, None)
    found = group._pybind11_conduit_v1_(_CPP_ABI, kind, b"raw_pointer_ephemeral")
    return int(unwrap(found, _GROUP_TYPE.removeprefix("_ZTI").encode()))


@functools.cache
def _find_hooks() -> int | None:
    """The offset in a group of the number of its hooks."""
    spare = dist.ProcessGroup(dist.HashStore(), 0, 1)
    try:
        _address_in_torch(_CURRENT_BACKWARD)
        address = _address_of(spare)
    except (AttributeError, OSError, ValueError):
        return None
    words = (c_uint64 * (size_of(address) // _WORD)).from_address(address)
    before, hook_id = list(words), 0x5EED
    spare.register_pre_hook(hook_id, lambda _: None)
    changed = [place for place, word in enumerate(words) if word != before[place]]
    # A map ends with its root, its first and last nodes, and its size. A node has a colour, its
    # parent, two children, the key, and then the function's two words of data and two of code.
    if len(changed) != 4 or changed[3] - changed[0] != 3:
        return None
    root, first, last, size = words[changed[0] : changed[3] + 1]
    if not (root == first == last and size == 1 and size_of(root) >= 9 * _WORD):
        return None
    _, parent, left, right, key, _, _, manager, invoker = (c_uint64 * 9).from_address(root)
    is_node = (parent, left, right, key) == (address + (changed[0] - 1) * _WORD, 0, 0, hook_id)
    return changed[3] * _WORD if is_node and manager and invoker else None
