"""Checkpoints that any rank can save and any layout can resume."""

import importlib
from typing import TYPE_CHECKING, Any

from shardkeep._compat import emptied, imports, versions
from shardkeep._frameworks.adoption import patch
from shardkeep.errors import (
    ConfigError,
    DamagedError,
    Error,
    MismatchError,
    NoCheckpointError,
    PluginError,
    Preempted,
    RankError,
    RefusedError,
    StorageError,
)

if TYPE_CHECKING:
    from shardkeep._core.read import read
    from shardkeep._core.saving import Saving
    from shardkeep._engines.declared import declare_shard
    from shardkeep._engines.pieces import Box
    from shardkeep._tracked.models.naming import stage
    from shardkeep._tracked.stateful import per_rank
    from shardkeep.keeper import Keeper

__all__ = [
    "Box",
    "ConfigError",
    "DamagedError",
    "Error",
    "Keeper",
    "MismatchError",
    "NoCheckpointError",
    "PluginError",
    "Preempted",
    "RankError",
    "RefusedError",
    "Saving",
    "StorageError",
    "declare_shard",
    "patch",
    "per_rank",
    "read",
    "stage",
]

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    "Box": "_engines.pieces",
    "declare_shard": "_engines.declared",
    "stage": "_tracked.models.naming",
    "Keeper": "keeper",
    "Saving": "_core.saving",
    "per_rank": "_tracked.stateful",
    "read": "_core.read",
}

# A script calls to_empty() before it makes its keeper.
imports.when_imported("torch.nn.modules.module", emptied.watch)


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("shardkeep")
    if name not in _HOMES:
        raise AttributeError(f"module 'shardkeep' has no attribute {name!r}")
    versions.check("torch")  # an older one would fail somewhere in the imports
    return getattr(importlib.import_module(f"shardkeep.{_HOMES[name]}"), name)
