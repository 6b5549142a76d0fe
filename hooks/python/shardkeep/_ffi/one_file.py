"""Telling a checkpoint that is one file from any other file, with no word from core."""

import contextlib
import os
from typing import BinaryIO

_LENGTH_BYTES = 8
_SIGN = b'{"__metadata__":{"format":"pt","shardkeep.bundle":'


def is_one_file(source: str | os.PathLike[str] | BinaryIO) -> bool:
    """Whether it begins as [a checkpoint in one file](format.md#a-checkpoint-in-one-file) does.

    Args:
        source: A local path, or an open file, whose position stays as it is.

    Example:
        checkpoint = Checkpoint(path) if is_one_file(path) else None
    """
    with contextlib.suppress(OSError, ValueError):
        if not isinstance(source, str | os.PathLike):
            position = source.tell()
            start = source.read(_LENGTH_BYTES + len(_SIGN))
            source.seek(position)
            return start[_LENGTH_BYTES:] == _SIGN
        if os.path.isfile(source):  # a pipe would be waited for
            with open(source, "rb") as stream:
                return is_one_file(stream)
    return False
