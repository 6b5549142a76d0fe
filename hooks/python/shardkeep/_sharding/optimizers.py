"""Makes torch's own optimizers, gradient clipping and loss scaler right for sharded parameters."""

import functools
import math
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import optimizer as hooks

from shardkeep._engines.own import OwnWeight, own_weight
from shardkeep._patching import patch


def _weights_in(optimizer: Any) -> list[OwnWeight]:
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return list(filter(None, map(own_weight, parameters)))


def _owners(optimizer: Any) -> list[Any]:
    return list(dict.fromkeys(weight.owner for weight in _weights_in(optimizer)))


def _before_step(optimizer: Any, *_: Any) -> None:
    for owner in _owners(optimizer):
        owner.begin_step()


def _after_step(optimizer: Any, *_: Any) -> None:
    for owner in _owners(optimizer):
        owner.note_new_masters()


# By the identity of a sharded gradient: how many ranks have that same part.
_replicas_of: dict[int, int] = {}


def note_sharded_gradient(gradient: torch.Tensor, replicas: int) -> None:
    if id(gradient) not in _replicas_of:
        _replicas_of[id(gradient)] = replicas
        weakref.finalize(gradient, _replicas_of.pop, id(gradient)).atexit = False


def _total_norm(
    original: Any,
    tensors: Any,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Any:
    tensors = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
    sharded = [tensor for tensor in tensors if id(tensor) in _replicas_of]
    if not sharded:
        return original(tensors, norm_type, error_if_nonfinite, foreach)
    order = float(norm_type)
    total = torch.zeros((), dtype=torch.float64)
    for tensor in filter(torch.Tensor.numel, sharded):
        norm = torch.linalg.vector_norm(tensor, order).double()
        total = (
            total.maximum(norm)
            if math.isinf(order)
            else total + norm**order / _replicas_of[id(tensor)]
        )
    dist.all_reduce(total, dist.ReduceOp.MAX if math.isinf(order) else dist.ReduceOp.SUM)
    norm = (total if math.isinf(order) else total ** (1 / order)).to(sharded[0].dtype)
    whole = [tensor for tensor in tensors if id(tensor) not in _replicas_of]
    return original([norm.view(1), *whole], norm_type, error_if_nonfinite, foreach)


def _unscale(original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """An overflow in one rank's shard must skip the step, and lower the scale, on all."""
    found = original(scaler, optimizer, *args, **kwargs)
    if any(weight.is_sharded() for weight in _weights_in(optimizer)):
        for flag in found.values():
            dist.all_reduce(flag, dist.ReduceOp.MAX)
    return found


@functools.cache
def install_patches() -> None:
    hooks.register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))
    hooks.register_optimizer_step_post_hook(torch.compiler.disable(_after_step))
    patch(torch.nn.utils.clip_grad, "_get_total_norm", _total_norm)
    patch(torch.nn.utils, "get_total_norm", _total_norm)
    patch(torch.amp.GradScaler, "_unscale_grads_", _unscale)
