"""Two things that make diffusers' scripts fail under DeepSpeed, with stock Accelerate too."""

import functools
import os
import sys
from pathlib import Path
from typing import Any

from accelerate.state import AcceleratorState

from shardkeep._compat.patching import patch
from shardkeep._frameworks import folders

_runs: set[Path] = set()


def honour_zero3_init_flag() -> None:
    """With it off, transformers would still partition each model that it loads.

    One that is never prepared, such as a frozen text encoder, then has no weights to run with.
    """
    if "transformers" in sys.modules:
        _patch_transformers()


@functools.cache
def _patch_transformers() -> None:
    # An Accelerate that lacks it must get as far as the check of its version.
    from accelerate.utils.deepspeed import get_active_deepspeed_plugin
    from transformers import PreTrainedModel
    from transformers.integrations import deepspeed

    def load(original: Any, *args: Any, **kwargs: Any) -> Any:
        is_on = AcceleratorState._shared_state.get("distributed_type") == "DEEPSPEED"
        config = deepspeed._hf_deepspeed_config_weak_ref
        if not is_on or get_active_deepspeed_plugin(AcceleratorState()).zero3_init_flag:
            return original(*args, **kwargs)
        deepspeed.unset_hf_deepspeed_config()
        try:
            return original(*args, **kwargs)
        finally:
            deepspeed._hf_deepspeed_config_weak_ref = config

    for name in ("from_pretrained", "_from_config"):
        original = vars(PreTrainedModel)[name].__func__
        wrapper = functools.wraps(original)(functools.partial(load, original))
        setattr(PreTrainedModel, name, classmethod(wrapper))


def let_all_ranks_remove_in(run: Path) -> None:
    """From now on shutil.rmtree() of a checkpoint there ignores files that are gone.

    Those scripts remove the oldest on every rank. Ranks that meet in it fail on each other's work.
    """
    _runs.add(run.resolve())
    _patch_rmtree()


@functools.cache
def _patch_rmtree() -> None:
    def unless_gone(_function: object, _path: object, error: Any) -> None:
        cause = error[1] if isinstance(error, tuple) else error
        if not isinstance(cause, FileNotFoundError):
            raise cause

    def remove(original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        folder = Path(os.fsdecode(path))
        is_checkpoint = folders.number_of(folder) is not None and folder.parent.resolve() in _runs
        if args or kwargs or not is_checkpoint:
            return original(path, *args, **kwargs)
        return original(
            path, **{"onexc" if sys.version_info >= (3, 12) else "onerror": unless_gone}
        )

    patch("shutil:rmtree", remove)
