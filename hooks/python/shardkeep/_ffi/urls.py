"""Paths that may name a place in a bucket."""

import os
import re
from pathlib import Path, PosixPath

_SCHEME = re.compile(r"[A-Za-z0-9+-]{2,}:/")


class Url(PosixPath):
    """Keeps the two slashes after its scheme, so that other tools take its text."""

    def __str__(self) -> str:
        return super().__str__().replace(":/", "://", 1)


def is_url(path: str | os.PathLike[str]) -> bool:
    return bool(_SCHEME.match(os.fspath(path)))


def to_path(path: str | os.PathLike[str]) -> Path:
    return Url(path) if is_url(path) else Path(path)
