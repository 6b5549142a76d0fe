"""Where Lightning expects a file, a checkpoint is a folder of that name."""

import contextlib
import functools
import logging
import os
import shutil
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from shardkeep._compat.imports import when_imported
from shardkeep._compat.patching import patch
from shardkeep._frameworks.lightning.contents import Contents
from shardkeep.errors import NoCheckpointError, RefusedError
from shardkeep.extend import Checkpoint

logger = logging.getLogger("shardkeep")

_MANIFEST = "shardkeep.json"
_STOCK_SIGNS = "meta.pt", "latest"  # in a folder of FSDP's or of DeepSpeed's
_SAVING_CODE = "lightning.", "lightning_fabric.", "pytorch_lightning."


def text_of(path: str | os.PathLike[str]) -> str:
    return os.path.expanduser(os.fspath(path).removeprefix("file://"))


def is_run(path: Any) -> bool:
    """A directory of checkpoints, such as automatic saves go to."""
    folder = Path(text_of(path))
    return not (folder / _MANIFEST).exists() and any(folder.glob(f"*/{_MANIFEST}"))


def open_ours(path: Any, weights_only: bool | None) -> Contents | None:
    """None for what stock code is to load."""
    if not isinstance(path, str | os.PathLike) or isinstance(os.fspath(path), bytes):
        return None
    path = text_of(path)
    if "://" in path:
        with contextlib.suppress(NoCheckpointError, RefusedError):  # the latter, with no store
            return Contents(path, Checkpoint(path), weights_only)
    # One that has lost its manifest is then reported as damaged.
    elif is_run(path) or any(Path(path).glob("shardkeep[.-]*")):
        return Contents(path, Checkpoint(path), weights_only)
    return None


def is_left_to_stock(strategy: Any, path: str) -> bool:
    """Whether the script has its own way of saving, or a place that only stock code can reach."""
    plugin = strategy._checkpoint_io
    ways = strategy.save_checkpoint, getattr(plugin, "checkpoint_io", None) or plugin
    own = [one for one in ways if one is not None and not one.__module__.startswith(_SAVING_CODE)]
    if own:
        _warn_of_stock(getattr(own[0], "__qualname__", type(own[0]).__name__))
    elif "://" in path and not _has_store(path):
        _warn_of_stock(path.partition("//")[0] + "//")
    else:
        return False
    return True


def _has_store(url: str) -> bool:
    try:
        with contextlib.suppress(NoCheckpointError):
            Checkpoint(url)
    except RefusedError:
        return False
    return True


@functools.cache
def _warn_of_stock(cause: str) -> None:
    logger.warning(
        "Lightning saves this checkpoint in its own way, since the script uses %s. All ranks must "
        "make the call, and a resume may not be exact",
        cause,
    )


def check_loggers(loggers: list[Any]) -> None:
    """Lightning's own pass over a checkpoint that is not a file, and say nothing."""
    for one in loggers:
        if getattr(one, "_log_model", False):
            _warn_of_uploads(type(one).__name__)


@functools.cache
def _warn_of_uploads(name: str) -> None:
    logger.warning(
        "the log_model of %s uploads only files, and so none of these checkpoints, which are "
        "folders. Upload them yourself, or make a file with torch.save(torch.load(path), file)",
        name,
    )


def is_stock(path: str) -> bool:
    """Or a link, through which a save would replace another checkpoint."""
    place = Path(path)
    return place.is_file() or place.is_symlink() or any((place / s).exists() for s in _STOCK_SIGNS)


def beside(path: str) -> str:
    return f"{path}.new"


def replace_stock(path: str) -> None:
    """With what was saved `beside` it. No single call puts a folder in a file's place."""
    old = Path(f"{path}.old")
    os.rename(path, old)
    os.rename(beside(path), path)
    shutil.rmtree(old) if old.is_dir() and not old.is_symlink() else old.unlink()


def _load(original: Any, *args: Any, **kwargs: Any) -> Any:
    path = args[0] if args else kwargs.get("f")
    if contents := open_ours(path, kwargs.get("weights_only")):
        return contents.whole(args[1] if len(args) > 1 else kwargs.get("map_location"))
    return original(*args, **kwargs)


@functools.cache
def patch_torch() -> None:
    """Scripts open their checkpoints with torch.load."""
    patch("torch:load", _load)


@functools.cache
def patch_reader(module: str) -> None:
    """That of load_from_checkpoint, and that of LightningCLI."""
    patch_torch()
    patch(f"{module}:pl_load", _load)
    when_imported(module.replace("core.saving", "cli"), _patch_cli)


def _patch_cli(module: ModuleType) -> None:
    """It takes the hyperparameters from a `ckpt_path` that is a file, and else has the defaults."""

    def parse(original: Any, cli: Any) -> None:
        command = cli.config.get("subcommand")
        contents = (
            open_ours(cli.config[command].get("ckpt_path") or None, True) if command else None
        )
        if contents is None:
            return original(cli)  # type: ignore[no-any-return]
        entries = {"hyper_parameters": contents.hyperparameters()}
        before = {name: vars(module)[name] for name in ("Path", "torch")}
        vars(module).update(
            Path=lambda _: SimpleNamespace(is_file=lambda: True),
            torch=SimpleNamespace(load=lambda *_, **__: entries),
        )
        try:
            return original(cli)  # type: ignore[no-any-return]
        finally:
            vars(module).update(before)

    patch(f"{module.__name__}:LightningCLI._parse_ckpt_path", parse)
