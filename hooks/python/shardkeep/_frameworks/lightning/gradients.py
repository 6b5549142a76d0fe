"""Lightning saves whenever a validation or a clock says so, which may be between two steps."""

import logging
from collections.abc import Iterable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardkeep._frameworks.data.identity import holds_on_all_ranks

logger = logging.getLogger("shardkeep")

State = list[torch.Tensor | None]


def read(optimizers: Iterable[Any]) -> State:
    """This rank's own. Empty if an engine keeps them where they cannot be put back."""
    gradients = [one.grad if one.grad is None else _local(one.grad) for one in _weights(optimizers)]
    return gradients if any(one is not None for one in gradients) else []


def restore(optimizers: Iterable[Any], saved: State) -> None:
    """All ranks."""
    weights = _weights(optimizers)
    fits = len(saved) == len(weights) > 0 and all(
        gradient is None or gradient.shape == _local(weight).shape
        for weight, gradient in zip(weights, saved, strict=True)
    )
    if not holds_on_all_ranks(fits):
        logger.warning(
            "the checkpoint was saved during gradient accumulation, and the next step will lack "
            "those gradients. For an exact resume, save just after an optimizer step"
        )
        return
    for weight, gradient in zip(weights, saved, strict=True):
        if gradient is not None and isinstance(weight, DTensor):
            weight.grad = torch.zeros_like(weight)
            _local(weight.grad).copy_(gradient)
        elif gradient is not None:
            weight.grad = gradient.to(weight.device, weight.dtype)


def _weights(optimizers: Iterable[Any]) -> list[torch.Tensor]:
    optimizers = list(optimizers)
    if any(type(one).__module__.startswith("deepspeed.runtime") for one in optimizers):
        return []
    groups = (group for one in optimizers for group in one.param_groups)
    weights = [weight for group in groups for weight in group["params"]]
    return [] if any(getattr(one, "_fsdp_flattened", False) for one in weights) else weights


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor
