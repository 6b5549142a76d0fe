"""What DCP's arguments mean here, and which of them are refused."""

import importlib
import os
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter, staging

from shardkeep._compat.internals import known_internals
from shardkeep._ffi.urls import is_url
from shardkeep.errors import RefusedError

StrPath = str | os.PathLike[str]

_DEFAULT_STAGER: Any = (staging.DefaultStager,) if hasattr(staging, "DefaultStager") else ()


def path_of(checkpoint_id: StrPath | None, storage: Any) -> str:
    if not (checkpoint_id or storage):
        raise RefusedError("there is no checkpoint_id; give a folder or a URL")
    return os.fspath(checkpoint_id or storage.path)


def check_for_a_save(writer: Any, planner: Any, stager: Any = None) -> None:
    """The other options of torch's own classes only tune how DCP works."""
    stagers = staging.BlockingAsyncStager, *_DEFAULT_STAGER
    for name, given, kinds in (
        ("storage_writer", writer, (FileSystemWriter,)),
        ("planner", planner, (DefaultSavePlanner,)),
        ("async_stager", stager, stagers),
    ):
        if given is not None and type(given) not in kinds:
            _refuse(f"{name}={type(given).__name__}(...)")
    if writer and not writer.overwrite:
        _refuse("storage_writer's overwrite=False")
    if hasattr(writer, "transforms") and writer.transforms.extensions:
        _refuse("storage_writer's _extensions")


def stages_in_background(stager: Any) -> bool:
    with known_internals("DCP's stagers"):
        return isinstance(stager, _DEFAULT_STAGER) and stager._config.use_async_staging


def is_torchs(path: str) -> bool:
    """Whether DCP was the last to save in that folder."""
    if is_url(path):
        return False
    files = [*Path(path).glob("*.metadata"), *Path(path).glob("shardkeep.json")]
    return bool(files) and max(files, key=os.path.getmtime).name.endswith(".metadata")


def is_torchs_url(path: str) -> bool:
    """Whether DCP can find a checkpoint of its own there, which it does through fsspec."""
    if not is_url(path):
        return False
    try:
        files, place = importlib.import_module("fsspec.core").url_to_fs(path)
        return any(files.exists(f"{place}/{name}.metadata") for name in ("", "__0"))
    except Exception:  # each driver has errors of its own, and it may not be installed
        return False


def _refuse(argument: str) -> None:
    raise RefusedError(
        f"shardkeep.dcp cannot honour {argument}; leave it out, or make this call with "
        "torch.distributed.checkpoint"
    )
