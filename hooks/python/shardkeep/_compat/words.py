"""Reads this process's memory by address. The caller must know that it is there."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import PYFUNCTYPE, c_int, c_ssize_t, c_uint64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkeep._ffi import abi
from shardkeep._ffi.native import helpers

Addresses = NDArray[np.int64]
WORD = 8

# These keep Python's lock, so that no other thread frees what they read.
_are_unchanged = PYFUNCTYPE(c_int, c_void_p, c_ssize_t)(("shardkeep_are_unchanged", helpers))
_sum = PYFUNCTYPE(c_uint64, c_void_p)(("shardkeep_sum", helpers))
_recount = PYFUNCTYPE(c_int, c_void_p)(("shardkeep_recount", helpers))

# Kept out of reach, since printing it would crash. NumPy takes no null pointer.
_everything: Any = (ctypes.c_char * (1 << 60)).from_address(WORD)
_take = np.frombuffer(_everything, np.int64).take


def read(addresses: Any) -> Addresses:
    words: Addresses = _take(addresses // WORD - 1)
    return words


class Remembered:
    """Words as they are now.

    A check reads them in order and stops at the first that differs. So a pointer may come before
    words of what it points to.
    """

    def __init__(self, addresses: Addresses) -> None:
        self.rows = np.stack([addresses, read(addresses)], axis=1)
        # Whether they, or those some bytes further on, are still the same.
        self.are_unchanged = functools.partial(_are_unchanged, _to_c([self.rows]))


class Counters:
    """Of 32 bits each."""

    def __init__(self, addresses: Addresses) -> None:
        self.rows = np.sort(addresses)  # neighbours share a page
        self.sum = functools.partial(_sum, _to_c([self.rows]))


def recounter(
    words: Sequence[Remembered], shards: Counters, wrappers: Counters, result: abi.Object
) -> Callable[[], int]:
    """A function that tells whether the words are unchanged, and if so sets `result`'s versions."""
    tables = [np.concatenate([some.rows for some in words]), shards.rows, wrappers.rows]
    return functools.partial(_recount, _to_c(tables, result))


def _to_c(tables: Sequence[Addresses], *structs: ctypes.Structure) -> c_void_p:
    """Each table's address and length, and each struct's address. The result keeps them alive."""
    numbers = [number for table in tables for number in (table.ctypes.data, len(table))]
    packed = np.array([*numbers, *map(ctypes.addressof, structs)], np.int64)
    pointer = c_void_p(packed.ctypes.data)
    vars(pointer)["held"] = packed, tables, structs
    return pointer
