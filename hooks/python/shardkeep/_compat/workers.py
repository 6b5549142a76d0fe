"""Keeps a DataLoader's workers alive through a signal on which the job saves.

torchrun and Slurm signal the workers too, and the death of one raises an error in its rank.
"""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from torch.utils.data._utils import signal_handling

from shardkeep._compat.internals import require
from shardkeep._ffi.abi import lib

_MODULES = ("torch.utils.data._utils.worker", "torchdata.stateful_dataloader.stateful_dataloader")

_set_torchs_handlers = signal_handling._set_worker_signal_handlers
_loops: dict[str, Callable[..., None]] = {}


def shelter_workers(signals: int) -> None:
    """For workers that start from now on."""
    require("DataLoader")
    _follow_torchs_handlers(signals, os.getpid())
    # A worker that is not forked has none of this process's patches, only its loop.
    for name in sys.modules.keys() & _MODULES:
        module: Any = sys.modules[name]
        _loops.setdefault(name, module._worker_loop)
        module._worker_loop = functools.partial(_sheltered_loop, name, signals, os.getpid())


def _follow_torchs_handlers(signals: int, rank_process: int) -> None:
    def set_handlers(*args: Any) -> None:
        _set_torchs_handlers(*args)
        lib.sk_shelter_process(signals, rank_process)

    signal_handling._set_worker_signal_handlers = set_handlers


def _sheltered_loop(module: str, signals: int, rank_process: int, *args: Any) -> None:
    _follow_torchs_handlers(signals, rank_process)
    (_loops.get(module) or importlib.import_module(module)._worker_loop)(*args)
