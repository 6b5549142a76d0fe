"""An older skip_first_batches() makes a loader that is at epoch 0, whatever its source is at."""

import inspect
from collections.abc import Callable
from typing import Any

from accelerate import data_loader

from shardkeep._compat.patching import patch
from shardkeep._frameworks.data import loaders


def hand_on_epochs(find_position: Callable[[Any], Any]) -> None:
    """In the constructors, since scripts import that function by name."""

    def make(original: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        samplers = kwargs.get("sampler"), kwargs.get("batch_sampler")
        skips = any(isinstance(one, data_loader.SkipBatchSampler) for one in samplers)
        if (skips or "skip_batches" in kwargs) and (position := find_position(loader)):
            loader.iteration = position.loader.iteration

    for name in loaders.PREPARED:
        if "iteration" not in inspect.signature(getattr(data_loader, name).__init__).parameters:
            patch(f"accelerate.data_loader:{name}.__init__", make)
