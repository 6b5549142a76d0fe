"""ZeroRedundancyOptimizer, in which each parameter's state is whole on one rank."""

import sys
from typing import Any

import torch
import torch.distributed as dist

from shardkeep._compat.internals import require
from shardkeep.errors import RefusedError


def inner_optimizer(name: str, optimizer: Any) -> torch.optim.Optimizer | None:
    """The optimizer of the parameters that this rank owns. None for any other engine."""
    # Importing that module is slow and warns, and a script that uses it has done so.
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    if module is None or not isinstance(optimizer, module.ZeroRedundancyOptimizer):
        return None
    require("ZeroRedundancyOptimizer")
    if optimizer._overlap_with_ddp:
        raise RefusedError(
            f"'{name}' steps inside backward (overlap_with_ddp), which is not supported; set that "
            "to False"
        )
    inner: torch.optim.Optimizer = optimizer.optim
    return inner


def is_on_subgroup(optimizer: Any) -> bool:
    """Whether ranks of other groups may own the same weights, or other parts of the model."""
    return bool(optimizer.world_size != dist.get_world_size())


def pass_on_settings(optimizer: Any) -> None:
    optimizer._sync_param_groups(optimizer.param_groups, optimizer.optim.param_groups)
