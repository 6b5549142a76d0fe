"""Seeing through the modules that only wrap another, and refusing those that cannot be read."""

import gc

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


def bare_key(key: str) -> str:
    """A key of a state_dict, as it is without torch.compile."""
    return key.replace("_orig_mod.", "")


def find_ddp_around(module: nn.Module) -> nn.parallel.DistributedDataParallel | None:
    """Scripts often hand over `ddp.module`, which has no way back to its wrapper."""

    def search() -> list[nn.parallel.DistributedDataParallel]:
        kind = nn.parallel.DistributedDataParallel
        wrappers = (one for one in gc.get_objects() if issubclass(type(one), kind))
        return [one for one in wrappers if "module" in one._modules and module in layers(one)]

    if not search():
        return None
    gc.collect()  # a dead wrapper may linger on some ranks and not on others
    found = search()
    return found[0] if len(found) == 1 else None


def refuse_unsupported(name: str, module: nn.Module, weights: list[torch.Tensor]) -> None:
    """These engines' parameters look like plain ones, but are shards or stale copies."""
    if isinstance(module, FullyShardedDataParallel) or any(
        getattr(weight, "_fsdp_flattened", False) for weight in weights
    ):
        raise Error(f"'{name}' is sharded by FSDP1, which is not supported; use fully_shard")
    if any(hasattr(weight, "ds_id") or hasattr(weight, "_hp_mapping") for weight in weights):
        raise Error(f"'{name}' is sharded by DeepSpeed, which is not supported")
