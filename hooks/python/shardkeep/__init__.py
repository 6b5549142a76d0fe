"""Checkpoints that any rank can save and any layout can resume."""

import importlib
from typing import TYPE_CHECKING, Any

from shardkeep._error import Error, Preempted
from shardkeep._frameworks.adoption import patch

if TYPE_CHECKING:
    from shardkeep._keeper import Keeper
    from shardkeep._read import read
    from shardkeep._saving import Saving
    from shardkeep._tracked.stateful import per_rank

__all__ = ["Error", "Keeper", "Preempted", "Saving", "patch", "per_rank", "read"]

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    "Keeper": "_keeper",
    "Saving": "_saving",
    "per_rank": "_tracked.stateful",
    "read": "_read",
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardkeep' has no attribute {name!r}")
    return getattr(importlib.import_module(f"shardkeep.{_HOMES[name]}"), name)
