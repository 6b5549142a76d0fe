"""Reads this process's memory by address. The caller must know that it is there."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_int, c_size_t, c_ssize_t, c_uint64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkeep._ffi.native import helpers

Addresses = NDArray[np.int64]
WORD = 8

# These keep Python's lock, so that no other thread frees what they read.
_are_unchanged = ctypes.PYFUNCTYPE(c_int, c_void_p, c_size_t, c_ssize_t)(
    ("shardkeep_are_unchanged", helpers)
)
_sum = ctypes.PYFUNCTYPE(c_uint64, c_void_p, c_size_t)(("shardkeep_sum", helpers))

# Kept out of reach, since printing it would crash. NumPy takes no null pointer.
_everything: Any = (ctypes.c_char * (1 << 60)).from_address(WORD)
_take = np.frombuffer(_everything, np.int64).take


def read(addresses: Any) -> Addresses:
    words: Addresses = _take(addresses // WORD - 1)
    return words


def remember(addresses: Addresses) -> Callable[[int], int]:
    """A function that tells whether the words, or those some bytes further on, are as these now.

    It reads them in order and stops at the first that is not. So a pointer may come before words
    of what it points to.
    """
    table = np.stack([addresses, read(addresses)], axis=1)
    return functools.partial(_are_unchanged, table.ctypes.data_as(c_void_p), len(table))


def adder(addresses: Addresses) -> Callable[[], int]:
    """A function that gives the sum of the 32-bit numbers that are there."""
    table = np.sort(addresses)  # neighbours share a page
    return (
        functools.partial(_sum, table.ctypes.data_as(c_void_p), len(table)) if len(table) else int
    )
