"""Which paths are Shardkeep's to save and to load, and whether a save makes a file or a folder."""

import contextlib
import ctypes
import functools
import logging
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import fsspec

from shardkeep._compat.patching import patch
from shardkeep._frameworks.lightning import older_lightning
from shardkeep._frameworks.lightning.contents import Contents
from shardkeep.errors import NoCheckpointError, RefusedError
from shardkeep.extend import Checkpoint, is_one_file

logger = logging.getLogger("shardkeep")

_MANIFEST = "shardkeep.json"
_STOCK_SIGNS = "meta.pt", "latest"  # in a folder of FSDP's or of DeepSpeed's
_SAVING_CODE = "lightning.", "lightning_fabric.", "pytorch_lightning."
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def text_of(path: str | os.PathLike[str]) -> str:
    return os.path.expanduser(os.fspath(path).removeprefix("file://"))


def is_run(path: Any) -> bool:
    """A directory of checkpoints, such as automatic saves go to."""
    folder = Path(text_of(path))
    named = (one for one in folder.glob("*") if one.suffix in (".ckpt", ".pt", ".pth"))
    has_any = any(folder.glob(f"*/{_MANIFEST}")) or any(map(is_one_file, named))
    return has_any and not (folder / _MANIFEST).exists()


def open_ours(path: Any, weights_only: bool | None) -> Contents | None:
    """None for what stock code is to load."""
    if not isinstance(path, str | os.PathLike) or isinstance(os.fspath(path), bytes):
        return None
    path = text_of(path)
    if "://" in path:
        with contextlib.suppress(NoCheckpointError, RefusedError):  # the latter, with no store
            return Contents(path, Checkpoint(path), weights_only)
    # A folder that has lost its manifest is then reported as damaged.
    elif is_one_file(path) or is_run(path) or any(Path(path).glob("shardkeep[.-]*")):
        return Contents(path, Checkpoint(path), weights_only)
    return None


def warn_if_out_of_reach(path: Any) -> None:
    """Of a checkpoint that stock code is to load. It would take one of ours as a mere dict."""
    if "://" not in str(path):
        return
    with contextlib.suppress(Exception), fsspec.open(path) as stream:  # its own load says more
        if is_one_file(stream):
            logger.warning(
                "Lightning loads %s in its own way, since Shardkeep has no store for that URL. For "
                "an exact resume, download it first",
                path,
            )


def saves_one_file(strategy: Any) -> bool:
    """As stock code would."""
    return not (
        getattr(strategy, "_state_dict_type", None) == "sharded"
        or getattr(strategy, "_save_distributed_checkpoint", False)
        or hasattr(strategy, "zero_stage_3")
    )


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


def forget_listings(path: str) -> None:
    """fsspec's, by which ModelCheckpoint would take a new checkpoint for absent, and keep it."""
    if "://" in path:
        with contextlib.suppress(ImportError, ValueError):  # it has no client for that URL
            fsspec.url_to_fs(path)[0].invalidate_cache(path)


def make_way_for_folder(path: str, *, removes: bool) -> None:
    """On a mount with no rename, where stock code too would begin by emptying its old file."""
    _warn_of_folders(os.path.dirname(path))
    if removes and os.path.isfile(path):
        os.unlink(path)


@functools.cache
def _warn_of_folders(directory: str) -> None:
    logger.warning(
        "the checkpoints in %s are folders, since its mount cannot replace a file safely. Look for "
        "them with os.path.exists, not isfile, or save to the bucket's URL",
        directory,
    )


def is_in_the_way(path: str, one_file: bool) -> bool:
    """A checkpoint of another form, or a link, through which a save would replace its target."""
    place = Path(path)
    signs = (*_STOCK_SIGNS, _MANIFEST) if one_file else _STOCK_SIGNS
    is_other_form = any((place / one).exists() for one in signs) or (
        not one_file and place.is_file()
    )
    return is_other_form or place.is_symlink()


def beside(path: str) -> str:
    return f"{path}.new"


def replace(path: str) -> None:
    """With what was saved `beside` it. A plain rename puts no folder in the place of a file."""
    old = beside(path)
    names = _AT_FDCWD, os.fsencode(old), _AT_FDCWD, os.fsencode(path)
    if ctypes.CDLL(None).renameat2(*names, _RENAME_EXCHANGE) != 0:  # as on NFS
        os.rename(path, old := f"{path}.old")
        os.rename(beside(path), path)
    os.unlink(old) if os.path.islink(old) or os.path.isfile(old) else shutil.rmtree(old)


def _load(default: bool | None, original: Any, *args: Any, **kwargs: Any) -> Any:
    """`default` is that of its weights_only."""
    source: Any = args[0] if args else kwargs.get("f")
    map_location = args[1] if len(args) > 1 else kwargs.get("map_location")
    with contextlib.ExitStack() as stack:
        if hasattr(source, "seek") and is_one_file(source):
            source = _path_of_stream(source, stack)
        if contents := open_ours(source, kwargs.get("weights_only", default)):
            return contents.whole(map_location)
    return original(*args, **kwargs)


def _path_of_stream(stream: Any, stack: contextlib.ExitStack) -> str:
    """Of its own file if that still has the name, and otherwise of a copy."""
    with contextlib.suppress(AttributeError, OSError):
        if (
            isinstance(stream.name, str)
            and os.path.samefile(stream.name, stream.fileno())
            and is_one_file(stream.name)
        ):
            return stream.name
    copy = stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(stream, copy)
    copy.flush()
    return copy.name


@functools.cache
def patch_torch() -> None:
    """Scripts open their checkpoints with torch.load."""
    patch("torch:load", functools.partial(_load, None))


@functools.cache
def patch_reader(module: str) -> None:
    """That of load_from_checkpoint, which would open a folder or a URL as a file."""
    patch_torch()
    patch(f"{module}:pl_load", functools.partial(_load, older_lightning.with_default(None, module)))
