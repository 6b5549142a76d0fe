"""The functions of Lightning's through which a Trainer of ours is followed."""

import functools
from collections.abc import Callable
from typing import Any

from shardkeep._compat.internals import require
from shardkeep._compat.patching import patch
from shardkeep._frameworks.data.loaders import swapped
from shardkeep._frameworks.lightning import fsdp_root
from shardkeep._frameworks.lightning.loop_events import BOOKMARKS, LoopEvents, Original
from shardkeep._frameworks.lightning.trainer import KEY, Checkpoints

_CONNECTOR = "trainer.connectors.checkpoint_connector:_CheckpointConnector"
_FIT, _EPOCH = "loops.fit_loop:_FitLoop", "loops.training_epoch_loop:_TrainingEpochLoop"
_PATCHES: dict[str, Callable[..., Any]] = {
    f"{_CONNECTOR}.resume_start": Checkpoints.resume_start,
    f"{_CONNECTOR}.restore_model": Checkpoints.restore_model,
    f"{_CONNECTOR}.restore_training_state": Checkpoints.restore_training_state,
    f"{_CONNECTOR}.restore_optimizers": Checkpoints.restore_optimizers,
    "trainer.call:_call_callback_hooks": Checkpoints.call_callbacks,
    "trainer.call:_call_lightning_module_hook": LoopEvents.call_module,
    f"{_FIT}.run": LoopEvents.run,
    f"{_FIT}.on_run_start": LoopEvents.on_run_start,
    f"{_FIT}.on_advance_end": LoopEvents.end_epoch,
    f"{_FIT}._load_combined_loader_states": LoopEvents.load_data_states,
    f"{_EPOCH}.reset": LoopEvents.begin_epoch,
    f"{_EPOCH}.on_run_start": LoopEvents.begin_data,
    f"{_EPOCH}.advance": LoopEvents.begin_fetch,
    f"{_EPOCH}.on_advance_end": LoopEvents.end_batch,
}


@functools.cache
def install(package: str) -> None:
    """A stock Trainer beside ours is left as it is."""

    def dispatch(
        method: Original, is_event: bool, original: Original, owner: Any, *args: Any, **kwargs: Any
    ) -> Any:
        checkpoints = vars(getattr(owner, "trainer", owner)).get(KEY)
        if checkpoints is None:
            return original(owner, *args, **kwargs)
        own = checkpoints.events if is_event else checkpoints
        return method(own, functools.partial(original, owner), *args, **kwargs)

    def iterate(original: Original, combined: Any) -> Any:
        if (bookmarks := vars(combined).get(BOOKMARKS)) is None:
            return original(combined)
        with swapped(combined, _flattened=bookmarks):
            return original(combined)

    def wrap(original: Original, strategy: Any, module: Any) -> Any:
        stock = functools.partial(original, strategy)
        return fsdp_root.wrap_once(stock, module) if KEY in vars(module.trainer) else stock(module)

    require(package)
    patch(f"{package}.strategies.fsdp:FSDPStrategy._setup_model", wrap)
    for target, method in _PATCHES.items():
        is_event = method in vars(LoopEvents).values()
        patch(f"{package}.{target}", functools.partial(dispatch, method, is_event))
    patch(f"{package}.utilities.combined_loader:CombinedLoader.__iter__", iterate)
