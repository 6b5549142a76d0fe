"""Telling the folders that stock Accelerate and Trainer wrote from ours."""

import json
import re
from pathlib import Path

from shardkeep._core import StrPath

_MANIFEST = "shardkeep.json"
_STOCK_FILES = (
    "model*.safetensors",
    "optimizer*",
    "pytorch_model*",
    "random_states_*",
    "trainer_state.json",
)
_NUMBERED = re.compile(r"checkpoint[-_](\d+)")


def is_ours(folder: StrPath | None) -> bool:
    """Also if it has lost its manifest."""
    if folder is None:
        return False
    return Path(folder, _MANIFEST).exists() or any(Path(folder).glob("shardkeep-*.safetensors"))


def objects_in(checkpoint: StrPath) -> list[str]:
    return [one["name"] for one in json.loads(Path(checkpoint, _MANIFEST).read_bytes())["objects"]]


def is_stock(folder: StrPath | None) -> bool:
    if folder is None or is_ours(folder):
        return False
    return any(any(Path(folder).glob(pattern)) for pattern in _STOCK_FILES)


def number_of(folder: Path) -> int | None:
    match = _NUMBERED.fullmatch(folder.name)
    return int(match[1]) if match else None


def highest(run: StrPath) -> Path | None:
    """The folder that the stock classes would resume from, if any save got far in it."""
    numbered = (one for one in Path(run).glob("checkpoint*") if number_of(one) is not None)
    written = (one for one in numbered if is_ours(one) or is_stock(one))
    return max(written, key=lambda one: number_of(one) or 0, default=None)
