"""Reads this process's memory by address. The caller must know that it is there."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkeep._ffi import abi
from shardkeep._ffi.crossings import direct
from shardkeep._ffi.native import helpers

Addresses = NDArray[np.int64]
WORD = 8

# These keep Python's lock, so that no other thread frees what they read.
_are_unchanged = direct(helpers.shardkeep_are_unchanged, keeps_lock=True)
_sum = direct(helpers.shardkeep_sum, keeps_lock=True)
_recount = direct(helpers.shardkeep_recount, keeps_lock=True)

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
        self.are_unchanged = _bind(_are_unchanged, [self.rows])


class Counters:
    """Of 32 bits each."""

    def __init__(self, addresses: Addresses) -> None:
        self.rows = np.sort(addresses)  # neighbours share a page
        self.sum = _bind(_sum, [self.rows])


def recounter(
    words: Sequence[Remembered], shards: Counters, wrappers: Counters, result: abi.Object
) -> Callable[[], int]:
    """A function that tells whether the words are unchanged, and if so sets `result`'s versions."""
    tables = [np.concatenate([some.rows for some in words]), shards.rows, wrappers.rows]
    return _bind(_recount, tables, result)


def _bind(
    function: Callable[..., int], tables: Sequence[Addresses], *structs: ctypes.Structure
) -> Callable[..., int]:
    """To each table's address and length, and each struct's address. It keeps them alive."""
    numbers = [number for table in tables for number in (table.ctypes.data, len(table))]
    packed = np.array([*numbers, *map(ctypes.addressof, structs)], np.int64)
    bound = functools.partial(function, packed.ctypes.data)
    vars(bound)["held"] = packed, tables, structs
    return bound
