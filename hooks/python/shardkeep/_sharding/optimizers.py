"""Makes torch's own functions on parameters and their gradients right for sharded ones."""

import functools
import math
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import optimizer as hooks

from shardkeep._compat.patching import patch
from shardkeep._engines.own import own_weight
from shardkeep._sharding.elementwise import refuse_unless_elementwise

models: weakref.WeakSet[Any] = weakref.WeakSet()
_elementwise: weakref.WeakSet[Any] = weakref.WeakSet()  # optimizers that have been tried


def _parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _owners(parameters: Iterable[torch.Tensor]) -> list[Any]:
    return list(dict.fromkeys(w.owner for one in parameters if (w := own_weight(one))))


def _has_slices(optimizer: Any) -> bool:
    return any(w.is_sharded() for one in _parameters_of(optimizer) if (w := own_weight(one)))


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
    if optimizer not in _elementwise and _has_slices(optimizer):
        refuse_unless_elementwise(optimizer)
        _elementwise.add(optimizer)
    owners = _owners(_parameters_of(optimizer))
    for owner in owners:
        owner.begin_step()
    if owners and isinstance(optimizer, torch.optim.LBFGS) and dist.is_initialized():
        return args[:1], {"closure": functools.partial(_mean_loss, *args[1:], **kwargs)}
    return None


def _mean_loss(closure: Any) -> torch.Tensor:
    """Or each rank's line search would go its own way."""
    loss = torch.as_tensor(closure()).detach() / dist.get_world_size()
    dist.all_reduce(loss)
    return loss


def _after_step(optimizer: Any, *_: Any) -> None:
    for owner in _owners(_parameters_of(optimizer)):
        owner.note_new_masters()


def _zero_grad(parameters_of: Any, original: Any, holder: Any, *args: Any, **kwargs: Any) -> Any:
    """What no_sync() has added up is in no `grad`."""
    if any(model.is_accumulating() for model in models):
        parameters = list(parameters_of(holder))
        for owner in _owners(parameters):
            owner.discard_gradients(parameters)
    return original(holder, *args, **kwargs)


def _backward(original: Any, *args: Any, **kwargs: Any) -> Any:
    """The graph has the whole weights in place of the script's parameters."""
    if (inputs := kwargs.get("inputs")) is not None:
        given = inputs.values() if isinstance(inputs, Mapping) else inputs
        inputs = list(given) if _is_collection(given) else [given]
        wholes = [whole for owner in _owners(inputs) for whole in owner.wholes_of(inputs)]
        kwargs["inputs"] = inputs + wholes
    return original(*args, **kwargs)


def _is_collection(inputs: Any) -> bool:
    return not isinstance(inputs, torch.Tensor | torch.autograd.graph.GradientEdge)


def _total_norm(
    original: Any,
    tensors: Any,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Any:
    tensors = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
    replicas_of = {key: count for model in models for key, count in model.gradient_slices().items()}
    sharded = [tensor for tensor in tensors if id(tensor) in replicas_of]
    if not sharded:
        return original(tensors, norm_type, error_if_nonfinite, foreach)
    order = float(norm_type)
    total = sharded[0].new_zeros((), dtype=torch.float64)
    for tensor in filter(torch.Tensor.numel, sharded):
        norm = torch.linalg.vector_norm(tensor, order).double()
        total = (
            total.maximum(norm)
            if math.isinf(order)
            else total + norm**order / replicas_of[id(tensor)]
        )
    dist.all_reduce(total, dist.ReduceOp.MAX if math.isinf(order) else dist.ReduceOp.SUM)
    norm = (total if math.isinf(order) else total ** (1 / order)).to(sharded[0].dtype)
    whole = [tensor for tensor in tensors if id(tensor) not in replicas_of]
    return original([norm.view(1), *whole], norm_type, error_if_nonfinite, foreach)


def _unscale(original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """An overflow in one rank's shard must skip the step, and lower the scale, on all."""
    found = original(scaler, optimizer, *args, **kwargs)
    if _has_slices(optimizer):
        for flag in found.values():
            dist.all_reduce(flag, dist.ReduceOp.MAX)
    return found


@functools.cache
def install_patches() -> None:
    hooks.register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))
    hooks.register_optimizer_step_post_hook(torch.compiler.disable(_after_step))
    patch("torch.nn.utils.clip_grad:_get_total_norm", _total_norm)
    patch("torch.nn.utils:get_total_norm", _total_norm)
    patch("torch.amp:GradScaler._unscale_grads_", _unscale)
    patch("torch.optim:Optimizer.zero_grad", functools.partial(_zero_grad, _parameters_of))
    patch("torch.nn:Module.zero_grad", functools.partial(_zero_grad, torch.nn.Module.parameters))
    patch("torch.autograd:backward", _backward)
