"""Finds the code of a script that may read a Trainer's checkpoint as soon as it is saved."""

from typing import Any

from transformers import TrainerCallback

# The loggers that upload a checkpoint only if this attribute of theirs says so.
_UPLOAD_SWITCHES = {
    "WandbCallback": "_log_model",
    "MLflowCallback": "_log_artifacts",
    "ClearMLCallback": "_log_model",
    "DVCLiveCallback": "_log_model",
    "SwanLabCallback": "_log_model",
}


def extends(trainer: Any, *methods: str, besides: tuple[str, ...] = ()) -> bool:
    """Whether it has a version of one that is neither ours, nor upstream's, nor those packages'."""
    known = "shardkeep", "transformers", *besides
    kinds = (one for one in type(trainer).__mro__ if one.__module__.split(".")[0] not in known)
    return any(name in vars(holder) for holder in (trainer, *kinds) for name in methods)


def may_follow_a_save(trainer: Any) -> bool:
    # TRL's versions end with the call that saves.
    if extends(trainer, "_save_checkpoint", "_maybe_log_save_evaluate", besides=("trl",)):
        return True
    return any(map(_may_read, trainer.callback_handler.callbacks))


def _may_read(callback: Any) -> bool:
    hook = getattr(callback.on_save, "__func__", callback.on_save)
    if hook is TrainerCallback.on_save:
        return False
    owner, _, _ = getattr(hook, "__qualname__", "").partition(".")
    if owner in _UPLOAD_SWITCHES and hook.__module__.startswith("transformers."):
        switch = getattr(callback, _UPLOAD_SWITCHES[owner], True)
        return getattr(switch, "value", switch) not in (None, False, "false", "end")
    return True
