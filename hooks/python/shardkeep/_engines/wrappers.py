"""Seeing through the modules that only wrap another, and refusing those that cannot be read."""

import torch
from torch import nn
from torch._dynamo.eval_frame import OptimizedModule
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper
from torch.distributed.fsdp import FullyShardedDataParallel

from shardkeep._error import Error

_WRAPPED_AS = (
    (nn.parallel.DistributedDataParallel, "module"),
    (nn.DataParallel, "module"),
    (OptimizedModule, "_orig_mod"),
    (ActivationWrapper, "_checkpoint_wrapped_module"),
)


def layers(module: nn.Module) -> list[nn.Module]:
    """The module, then what it wraps, down to the bare one."""
    for wrapper, attribute in _WRAPPED_AS:
        if isinstance(module, wrapper):
            return [module, *layers(getattr(module, attribute))]
    return [module]


def refuse_unsupported(name: str, module: nn.Module, weights: list[torch.Tensor]) -> None:
    """These engines' parameters look like plain ones, but are shards or stale copies."""
    if isinstance(module, FullyShardedDataParallel) or any(
        getattr(weight, "_fsdp_flattened", False) for weight in weights
    ):
        raise Error(f"'{name}' is sharded by FSDP1, which is not supported; use fully_shard")
    if any(hasattr(weight, "ds_id") or hasattr(weight, "_hp_mapping") for weight in weights):
        raise Error(f"'{name}' is sharded by DeepSpeed, which is not supported")
