"""Lightning saves whenever a validation or a clock says so, which may be between two steps."""

import logging
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from shardkeep._frameworks.data.identity import holds_on_all_ranks

logger = logging.getLogger("shardkeep")

State = list[torch.Tensor | None]


def read(objects: Collection[Any]) -> State:
    """This rank's own, of these models and optimizers. Empty if an engine keeps them elsewhere."""
    gradients = [one.grad if one.grad is None else _local(one.grad) for one, _ in _weights(objects)]
    return gradients if any(one is not None for one in gradients) else []


def restore(objects: Collection[Any], saved: State) -> bool:
    """All ranks. False unless each has its own."""
    weights = _weights(objects)
    fits = len(saved) == len(weights) > 0 and all(
        gradient is None or gradient.shape in _shapes_of(*weight)
        for weight, gradient in zip(weights, saved, strict=True)
    )
    if not holds_on_all_ranks(fits):
        return False
    for (weight, handle), gradient in zip(weights, saved, strict=True):
        if gradient is None:
            continue
        weight.grad = torch.zeros_like(weight)
        if handle is None:
            _local(weight.grad).copy_(gradient)
            continue
        weight.grad.data = gradient.to(weight.device)  # which takes any size
        if handle._use_orig_params and gradient.shape == weight.shape:
            handle._use_sharded_grad_views()
        elif handle._use_orig_params:
            handle._use_unsharded_grad_views()
    return True


def warn_of_loss() -> None:
    logger.warning(
        "the checkpoint was saved during gradient accumulation, and the next step will lack "
        "those gradients. For an exact resume, save just after an optimizer step"
    )


def _weights(objects: Collection[Any]) -> list[tuple[Any, Any]]:
    """Each with FSDP1's handle, if it is a flat one, which has the gradients of those within it."""
    models = [one for one in objects if isinstance(one, nn.Module)]
    optimizers = [one for one in objects if not isinstance(one, nn.Module)]
    units = (unit for one in models for unit in FullyShardedDataParallel.fsdp_modules(one))
    handles = [unit._handle for unit in units if unit._handle is not None]
    is_deepspeeds = any(type(one).__module__.startswith("deepspeed.runtime") for one in optimizers)
    if is_deepspeeds or any(one._offload_params for one in handles):
        return []
    weights = (
        weight for one in optimizers for group in one.param_groups for weight in group["params"]
    )
    others = [(one, None) for one in weights if not getattr(one, "_fsdp_flattened", False)]
    return others + [(one.flat_param, one) for one in handles]


def _shapes_of(weight: Any, handle: Any) -> list[torch.Size]:
    """Within no_sync, FSDP1's is of the whole weight."""
    return (
        [weight.shape, torch.Size([weight.numel() * handle.world_size])]
        if handle
        else [_local(weight).shape]
    )


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor
