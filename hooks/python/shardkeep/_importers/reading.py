"""What the readers of one import share."""

import json
import math
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from shardkeep._ffi.urls import is_url
from shardkeep._importers import unpickling
from shardkeep.errors import Error

_BLOCK_BYTES = 64 << 20
_LEAST_MAPPED_BYTES = 16 << 10
_ALIGNMENT = 64


class Reading:
    def __init__(self, out: Path, allow_pickle: bool) -> None:
        self.allow_pickle = allow_pickle
        self.warnings: list[str] = []
        # Not the system's temporary folder, which may be small or be memory.
        nearest = (folder for folder in (out, *out.parents) if folder.is_dir())
        self._scratch_folder = Path() if is_url(out) else next(nearest)
        self._free = torch.empty(0, dtype=torch.uint8)

    def warn(self, message: str) -> None:
        self.warnings.append(message)

    def load(self, path: Path) -> Any:
        """What torch.save wrote, with its tensors mapped."""
        if not path.is_file():
            raise Error(f"{path} is missing")
        return unpickling.load(path, str(path), self.allow_pickle)

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """A tensor to assemble from shards. It lies in a nameless file, so it can be paged out."""
        size = math.prod(shape) * dtype.itemsize
        if size < _LEAST_MAPPED_BYTES:
            return torch.empty(shape, dtype=dtype)
        if size > len(self._free):
            self._free = self._map_block(max(size, _BLOCK_BYTES))
        taken, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        return taken.view(dtype).view(shape)

    def _map_block(self, size: int) -> torch.Tensor:
        try:
            with tempfile.NamedTemporaryFile(dir=self._scratch_folder, prefix="_shardkeep") as file:
                # Or a full disk would be a SIGBUS.
                os.posix_fallocate(file.fileno(), 0, size)
                return torch.from_file(file.name, shared=True, size=size, dtype=torch.uint8)
        except (OSError, RuntimeError) as error:
            raise Error(f"cannot join the shards in {self._scratch_folder}: {error}") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise Error(f"{path} is damaged: {error}") from error


def member_of(folder: Path, name: str, named_by: str) -> Path:
    """For a name that comes from one of the source's own files."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise Error(f"{folder / named_by} names {name!r}, which is outside its folder")
    if not (folder / name).exists():
        raise Error(
            f"{folder / name} is missing, though {named_by} names it; copy the folder again, whole"
        )
    return folder / name
