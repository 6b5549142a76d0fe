"""Values that one text or one short list stands for."""

import array
import base64
import datetime
import decimal
import fractions
import functools
import io
import pathlib
import re
import uuid
from collections.abc import Callable
from typing import Any

import torch
from torch.torch_version import TorchVersion

from shardkeep.errors import MismatchError

_SURROGATE = re.compile("[\ud800-\udfff]")


def _base64(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def is_unicode(text: str) -> bool:
    """A file's name that is not UTF-8 has lone surrogates in Python, which JSON cannot hold."""
    return text.isascii() or _SURROGATE.search(text) is None


def name_in_torch(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def find_in_torch(kind: type, name: str) -> Any:
    constant = vars(torch).get(name)
    if not isinstance(constant, kind):
        raise MismatchError(
            f"the checkpoint names the {kind.__name__} {name!r}, which this torch does not have; "
            "upgrade torch"
        )
    return constant


# The tag, the type, and the ways there and back.
_LEAVES: list[tuple[str, type, Callable[[Any], Any], Callable[[Any], Any]]] = [
    ("$text", str, lambda text: list(map(ord, text)), lambda codes: "".join(map(chr, codes))),
    ("$int", int, hex, lambda text: int(text, 16)),
    ("$float", float, repr, float),
    ("$complex", complex, repr, complex),
    ("$decimal", decimal.Decimal, str, decimal.Decimal),
    ("$fraction", fractions.Fraction, str, fractions.Fraction),
    ("$range", range, lambda one: [one.start, one.stop, one.step], lambda ends: range(*ends)),
    ("$bytes", bytes, _base64, base64.b64decode),
    ("$bytearray", bytearray, _base64, lambda text: bytearray(base64.b64decode(text))),
    (
        "$bytes_io",
        io.BytesIO,
        lambda stream: _base64(stream.getvalue()),
        lambda text: io.BytesIO(base64.b64decode(text)),
    ),
    ("$path", pathlib.PosixPath, str, pathlib.Path),
    ("$uuid", uuid.UUID, str, uuid.UUID),
    ("$torch_version", TorchVersion, str, TorchVersion),
    ("$date", datetime.date, str, datetime.date.fromisoformat),
    ("$datetime", datetime.datetime, str, datetime.datetime.fromisoformat),
    (
        "$timedelta",
        datetime.timedelta,
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    ("$dtype", torch.dtype, name_in_torch, lambda name: find_in_torch(torch.dtype, name)),
    ("$device", torch.device, str, torch.device),
    *(
        (f"${kind.__name__}", kind, name_in_torch, functools.partial(find_in_torch, kind))
        for kind in (torch.layout, torch.memory_format, torch.qscheme)
    ),
    ("$time", datetime.time, str, datetime.time.fromisoformat),
    ("$slice", slice, lambda one: [one.start, one.stop, one.step], lambda ends: slice(*ends)),
    (
        "$pattern",
        re.Pattern,
        lambda one: [one.pattern, one.flags],
        lambda given: re.compile(*given),
    ),
    (
        "$typed_array",
        array.array,
        lambda one: [one.typecode, one.tobytes()],
        lambda given: array.array(*given),
    ),
]
WRITERS = {kind: (tag, write) for tag, kind, write, _ in _LEAVES}
READERS = {tag: back for tag, _, _, back in _LEAVES}
