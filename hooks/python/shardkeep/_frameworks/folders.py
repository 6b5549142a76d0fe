"""Checkpoint folders as the frameworks see them: which are stock ones, and what servers need."""

import contextlib
import json
import os
import re
import shlex
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors

from shardkeep.errors import MismatchError

StrPath = str | os.PathLike[str]

_MANIFEST = "shardkeep.json"
_STOCK_FILES = (
    "model*.safetensors",
    "optimizer*",
    "pytorch_model*",
    "random_states_*",
    "trainer_state.json",
)
_PLAIN = "DDP or one process"
# The first that matches counts.
_ENGINE_SIGNS = {
    "DeepSpeed": ("*/*_model_states.pt",),
    "FSDP": ("pytorch_model_fsdp*",),
    _PLAIN: ("optimizer.bin", "optimizer.pt"),
}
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
    return _has_any(folder, _STOCK_FILES)


def number_of(folder: Path) -> int | None:
    match = _NUMBERED.fullmatch(folder.name)
    return int(match[1]) if match else None


def highest(run: StrPath) -> Path | None:
    """The folder that the stock classes would resume from, if any save got far in it."""
    numbered = (one for one in Path(run).glob("checkpoint*") if number_of(one) is not None)
    ordered = sorted(numbered, key=lambda one: number_of(one) or 0, reverse=True)
    return next((one for one in ordered if is_ours(one) or is_stock(one)), None)


@contextlib.contextmanager
def taking_urls_for_folders() -> Iterator[None]:
    is_folder = os.path.isdir
    os.path.isdir = lambda s: "://" in str(s) or is_folder(s)
    try:
        yield
    finally:
        os.path.isdir = is_folder


def find_import(folder: Path, accelerator: Any) -> Path | None:
    """That of another engine's stock folder. diffusers' scripts can name no other folder."""
    manifest = _place_for_import(folder) / _MANIFEST
    if not manifest.exists() or not is_stock(folder):
        return None
    is_current = all(one.stat().st_mtime <= manifest.stat().st_mtime for one in folder.iterdir())
    saved, here = _engines_of(folder, accelerator)
    return manifest.parent if is_current and saved != here else None


def _place_for_import(folder: Path) -> Path:
    return folder.parent / "imported" / folder.name


def _engines_of(folder: StrPath, accelerator: Any) -> tuple[str, str]:
    """That which saved it, and this job's."""
    here = {"DEEPSPEED": "DeepSpeed", "FSDP": "FSDP"}.get(accelerator.distributed_type, _PLAIN)
    found = (name for name, signs in _ENGINE_SIGNS.items() if _has_any(folder, signs))
    return next(found, here), here


@contextlib.contextmanager
def loading_stock(folder: StrPath, accelerator: Any) -> Iterator[None]:
    """Around stock code, which on another engine fails obscurely, or drops the optimizer."""
    source = Path(folder)
    target = _place_for_import(source)
    command = shlex.join(["shardkeep", "import", str(source), str(target)])
    advice = f"Convert it, and resume from {target}: {command}"
    saved, here = _engines_of(folder, accelerator)
    if saved != here:
        raise MismatchError(
            f"{source} was saved without Shardkeep under {saved}, and this job runs {here}. "
            + advice
        )
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        if not any(frame.name == "load_checkpoint" for frame in frames):  # DeepSpeed's own
            raise
        raise MismatchError(
            f"DeepSpeed cannot load {source} ({error}). It needs the stage and the number of ranks "
            f"that saved it. {advice}"
        ) from error


@contextlib.contextmanager
def unless_taken_away(checkpoint: Path) -> Iterator[None]:
    """Drops the error of a hook from under which a live job has taken the checkpoint.

    The load that follows then fails on all ranks alike.
    """

    def first_line() -> bytes | None:
        with contextlib.suppress(FileNotFoundError), Path(checkpoint, _MANIFEST).open("rb") as file:
            return file.readline()
        return None

    before = first_line()
    try:
        yield
    except Exception:
        if before is not None and first_line() == before:
            raise


def _has_any(folder: StrPath, patterns: tuple[str, ...]) -> bool:
    return any(any(Path(folder).glob(pattern)) for pattern in patterns)


def index_single_file(weights: Path) -> None:
    """Without an index, a server would load every safetensors file there, ours included."""
    if not weights.exists():
        return
    with safetensors.safe_open(weights, "pt") as file:
        keys = file.keys()
    with weights.open("rb") as file:
        size = weights.stat().st_size - 8 - int.from_bytes(file.read(8), "little")
    index = {"metadata": {"total_size": size}, "weight_map": dict.fromkeys(keys, weights.name)}
    Path(f"{weights}.index.json").write_text(json.dumps(index, indent=2) + "\n")
