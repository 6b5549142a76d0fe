"""Arrays of the ABI's structs, written and read in bulk.

A struct of ctypes takes 10 µs to fill and 600 bytes to keep, and a model may have 200,000 tensors.
"""

import ctypes
import itertools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkeep._ffi import abi
from shardkeep._ffi.abi import array_of

_TENSOR = struct.Struct("@IIPPPIIPPPPqqIIPII")
_VALUE = struct.Struct("@IIPP")
_WORD = ctypes.sizeof(ctypes.c_void_p)
# From a bytes object to its text, which ends in NUL.
_TEXT = (ctypes.cast(ctypes.c_char_p(b""), ctypes.c_void_p).value or 0) - id(b"")

Extents = tuple[int, ...]


class Value(NamedTuple):
    spread: int
    name: bytes
    json: bytes


class Tensors:
    """An array of sk_tensor, with all that it points to but the tensors' memory."""

    def __init__(self) -> None:
        self.names: list[bytes] = []
        self._records = bytearray()
        self._addresses: dict[Extents | None, int] = {None: 0}
        self._pointed_to: list[object] = []

    def __len__(self) -> int:
        return len(self.names)

    def add(
        self,
        name: bytes,
        dtype: bytes,
        shape: Extents,
        strides: Extents,
        data: int,
        device: int,
        spread: int,
        flags: int,
        box: tuple[Extents | None, Extents | None] = (None, None),
        flat_range: tuple[int, int] = (0, 0),
        replicas: tuple[int, int] = (0, 0),
    ) -> None:
        """`dtype` must outlive it. `replicas` has this rank's number and their count."""
        known = self._addresses
        try:
            extents = known[shape], known[box[0]], known[box[1]], known[strides]
        except KeyError:
            extents = tuple(map(self._address_of, (shape, *box, strides)))  # type: ignore[assignment]
        self.names.append(name)
        self._records += _TENSOR.pack(
            _TENSOR.size,
            flags,
            id(name) + _TEXT,
            id(dtype) + _TEXT,
            0,
            spread,
            len(shape),
            *extents,
            *flat_range,
            *replicas,
            data,
            device,
            0,
        )

    def add_alias(self, name: bytes, target: bytes) -> None:
        self.names.append(name)
        self._pointed_to.append(target)
        self._records += _TENSOR.pack(
            _TENSOR.size, 0, id(name) + _TEXT, 0, id(target) + _TEXT, *[0] * 13
        )

    def extend(self, other: "Tensors") -> None:
        self.names += other.names
        self._records += other._records
        self._pointed_to += other._pointed_to

    def copy(self) -> "Tensors":
        copy = Tensors()
        copy.extend(self)
        return copy

    def spreads(self) -> list[int]:
        return _column(self._records, _TENSOR.size, abi.Tensor.spread).tolist()  # type: ignore[no-any-return]

    def keep(self, are_kept: list[bool]) -> None:
        self.names = list(itertools.compress(self.names, are_kept))
        rows = np.frombuffer(self._records, f"V{_TENSOR.size}")
        self._records = bytearray(rows[np.array(are_kept, bool)].tobytes())

    def as_array(self) -> Any:
        """Nothing can be added while that lives."""
        return (abi.Tensor * len(self)).from_buffer(self._records)

    def at(self, place: int) -> abi.Tensor:
        """To change it. Nothing can be added while that lives."""
        return abi.Tensor.from_buffer(self._records, place * _TENSOR.size)

    def _address_of(self, extents: Extents | None) -> int:
        if extents not in self._addresses:
            self._pointed_to.append(array_of(ctypes.c_int64, extents or ()))
            self._addresses[extents] = ctypes.addressof(self._pointed_to[-1])  # type: ignore[arg-type]
        return self._addresses[extents]


def array_of_values(values: Sequence[Value]) -> Any:
    """What it points to lives only as long as they do."""
    size, pack = _VALUE.size, _VALUE.pack
    records = [
        pack(size, spread, id(name) + _TEXT, id(json) + _TEXT) for spread, name, json in values
    ]
    return (abi.Value * len(values)).from_buffer_copy(b"".join(records))


def read_texts(first: Any, count: int, member: Any) -> list[Any]:
    """That member of each struct that core has given: bytes, or None for a null pointer."""
    words = first[0].struct_size // _WORD if count else 1
    pointers = ctypes.cast(first, ctypes.POINTER(ctypes.c_char_p))
    return pointers[member.offset // _WORD : count * words : words] if count else []


def read_numbers(first: Any, count: int, member: Any) -> list[int]:
    """Likewise for an integer, or a pointer as an address."""
    if not count:
        return []
    records = (ctypes.c_char * (count * first[0].struct_size)).from_address(
        ctypes.addressof(first[0])
    )
    return _column(records, first[0].struct_size, member).tolist()  # type: ignore[no-any-return]


def _column(records: Any, struct_size: int, member: Any) -> NDArray[Any]:
    numbers = np.frombuffer(records, f"u{member.size}")
    return numbers[member.offset // member.size :: struct_size // member.size]
