"""Writing a model's files once, whichever ranks call."""

import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from shardkeep._core.handle import Callers, Core, StrPath
from shardkeep._core.uploads import local_folder
from shardkeep._ffi.calls import summarize
from shardkeep._gate import groups
from shardkeep._tracked.base import Tracked
from shardkeep._tracked.export.layout import KEY
from shardkeep._unwrap.model import WholeModel
from shardkeep.errors import Error, RefusedError


def run_on_lowest(callers: Callers, action: Callable[[], None]) -> None:
    """Does something once, whichever ranks call. If all do, they all wait for it.

    Args:
        callers: Of this call.
        action: What the lowest of them does.

    Raises:
        Error: On the other ranks, if all have called and `action` has raised.

    Example:
        run_on_lowest(integration.callers("write()"), lambda: path.write_text(report))
    """
    failure: list[tuple[type[Error], str] | None] = [None]
    try:
        if callers.is_lowest:
            action()
    except Exception as exception:
        kind = type(exception) if isinstance(exception, Error) else Error
        failure = [(kind, summarize(exception).decode())]
        raise
    finally:
        if callers.are_all and dist.is_initialized():
            groups.wait_for_all_ranks("the end of rank 0's writing")
            dist.broadcast_object_list(failure, src=0)
    if failure[0] is not None:
        kind, text = failure[0]
        raise kind(f"on rank 0: {text}")


def export(
    core: Core,
    name: str,
    tracked: Tracked | None,
    whole: WholeModel | None,
    directory: StrPath,
    submodule: str | None,
) -> None:
    """In the layout of the object's own saving code."""
    structure = whole and whole.tracked.look()
    is_known = structure and (structure.is_split or f"{submodule}." in structure.by_prefix)
    if submodule is not None and not is_known:
        raise RefusedError(
            f"'{name}' has no submodule '{submodule}'; give a name from its named_modules()"
        )
    if whole:
        whole.tracked.exported_submodule = submodule
    try:
        layout = tracked.export_layout() if tracked else None
        if whole and layout and layout.needs_whole_weights:
            path = os.path.expanduser(directory)
            run_on_lowest(
                whole.find_callers("export()"), lambda: _save_copy(whole, submodule, path)
            )
        else:
            core.export(name, [KEY, *(layout.needed_keys() if layout else ())], directory)
    finally:
        if whole:
            whole.tracked.exported_submodule = None


def _save_copy(whole: WholeModel, submodule: str | None, directory: str) -> None:
    module = whole.tracked.structure.by_prefix[f"{submodule}." if submodule else ""]
    with local_folder(directory) as folder:
        _save(whole.for_saving(module), folder)


def _save(model: Any, directory: str) -> None:
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(directory)
        return
    import safetensors.torch

    os.makedirs(directory, exist_ok=True)
    state = {key: one.contiguous().clone() for key, one in model.state_dict().items()}
    safetensors.torch.save_file(
        state, os.path.join(directory, "model.safetensors"), {"format": "pt"}
    )
