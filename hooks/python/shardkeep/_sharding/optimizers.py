"""Makes torch's own functions on parameters and their gradients right for sharded ones."""

import functools
import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import optimizer as hooks

from shardkeep._compat.patching import patch
from shardkeep._engines.own import OwnWeight, own_weight, owners_of
from shardkeep._sharding.trial import refuse_unless_it_can_step
from shardkeep.errors import RefusedError

models: weakref.WeakSet[Any] = weakref.WeakSet()
_tried: weakref.WeakSet[Any] = weakref.WeakSet()  # optimizers
# By optimizer, during its step: other ranks' weights, each with its empty gradient.
_hidden: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
_HOOK = "shardkeep"


def _parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _has_shards(optimizer: Any) -> bool:
    return any(w.is_sharded() for one in _parameters_of(optimizer) if (w := own_weight(one)))


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
    weights = list(filter(None, map(own_weight, _parameters_of(optimizer))))
    if not weights:
        return None
    is_lbfgs = isinstance(optimizer, torch.optim.LBFGS)
    if is_lbfgs and any(weight.replicas_differ for weight in weights):
        raise RefusedError(
            "LBFGS runs its closure more often in some replicas than in others, which must meet in "
            "each backward; use another optimizer, or a strategy that keeps its replicas equal"
        )
    if optimizer not in _tried:
        _try(optimizer, weights)
    _hook_end_of_step(optimizer)
    for owner in dict.fromkeys(weight.owner for weight in weights):
        owner.begin_step()
    if is_lbfgs and dist.is_initialized():
        return args[:1], {"closure": functools.partial(_mean_loss, *args[1:], **kwargs)}
    if absent := [weight.tensor() for weight in weights if weight.is_elsewhere]:
        return _hiding(functools.partial(_hide_gradients, optimizer, absent), args, kwargs)
    return None


def _try(optimizer: Any, weights: list[OwnWeight]) -> None:
    if cut := [one for one in weights if one.is_sharded() and not one.owner.is_whole]:
        refuse_unless_it_can_step(optimizer, by_owners=all(one.has_owners for one in cut))
        _tried.add(optimizer)


def _hook_end_of_step(optimizer: Any) -> None:
    """Before a keeper's own hook, since the strategy may still change what that one takes."""
    own = optimizer._optimizer_step_post_hooks
    if _HOOK not in own:
        others = dict(own)
        own.clear()
        own.update({_HOOK: torch.compiler.disable(_after_step)} | others)


def _hiding(hide: Callable[[], None], args: Any, kwargs: Any) -> Any:
    """Calls `hide` now, and again once the step's closure has made new gradients."""
    hide()
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        return None

    def hiding_closure() -> Any:
        loss = closure()
        hide()
        return loss

    if len(args) > 1:
        return (args[0], hiding_closure, *args[2:]), kwargs
    return args, kwargs | {"closure": hiding_closure}


def _hide_gradients(optimizer: Any, absent: list[torch.Tensor]) -> None:
    """So that it passes over them. Outside a step all ranks have gradients for the same weights."""
    for one in (one for one in absent if one.grad is not None):
        _hidden.setdefault(optimizer, []).append((one, one.grad))
        one.grad = None


def _mean_loss(closure: Any) -> torch.Tensor:
    """Or each rank's line search would go its own way."""
    loss = torch.as_tensor(closure()).detach() / dist.get_world_size()
    dist.all_reduce(loss)
    return loss


def _after_step(optimizer: Any, *_: Any) -> None:
    for parameter, gradient in _hidden.pop(optimizer, ()):
        parameter.grad = gradient
    for owner, indices in owners_of(_parameters_of(optimizer)).items():
        owner.finish_step(indices)


def _zero_grad(parameters_of: Any, original: Any, holder: Any, *args: Any, **kwargs: Any) -> Any:
    """What no_sync() has added up is in no `grad`."""
    if any(model.is_accumulating() for model in models):
        for owner, indices in owners_of(parameters_of(holder)).items():
            owner.discard_gradients(indices)
    return original(holder, *args, **kwargs)


def _backward(original: Any, *args: Any, **kwargs: Any) -> Any:
    """The graph has the whole weights in place of the script's parameters."""
    if (inputs := kwargs.get("inputs")) is not None:
        given = inputs.values() if isinstance(inputs, Mapping) else inputs
        inputs = list(given) if _is_collection(given) else [given]
        owners = owners_of(inputs).items()
        wholes = [whole for owner, indices in owners for whole in owner.wholes_of(indices)]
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
    shards = {key: shard for model in models for key, shard in model.gradient_slices().items()}
    sharded = [tensor for tensor in tensors if id(tensor) in shards]
    if not sharded:
        return original(tensors, norm_type, error_if_nonfinite, foreach)
    order = float(norm_type)
    # Replicas that train apart each have a norm of their own.
    apart = next((shards[id(one)] for one in sharded if shards[id(one)].replicas_differ), None)
    totals = sharded[0].new_zeros(apart.replicas if apart else 1, dtype=torch.float64)
    total = totals[apart.replica if apart else 0]
    for tensor in filter(torch.Tensor.numel, sharded):
        norm, shard = torch.linalg.vector_norm(tensor, order).double(), shards[id(tensor)]
        if math.isinf(order):
            total.copy_(total.maximum(norm))
        else:
            total += norm**order / (1 if shard.replicas_differ else shard.replicas)
    dist.all_reduce(totals, dist.ReduceOp.MAX if math.isinf(order) else dist.ReduceOp.SUM)
    norm = (total if math.isinf(order) else total ** (1 / order)).to(sharded[0].dtype)
    whole = [tensor for tensor in tensors if id(tensor) not in shards]
    return original([norm.view(1), *whole], norm_type, error_if_nonfinite, foreach)


def _unscale(original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """An overflow in one rank's shard must skip the step, and lower the scale, on all."""
    found = original(scaler, optimizer, *args, **kwargs)
    if _has_shards(optimizer):
        for flag in found.values():
            dist.all_reduce(flag, dist.ReduceOp.MAX)
    return found


@functools.cache
def install_patches() -> None:
    hooks.register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))
    patch("torch.nn.utils.clip_grad:_get_total_norm", _total_norm)
    patch("torch.nn.utils:get_total_norm", _total_norm)
    patch("torch.amp:GradScaler._unscale_grads_", _unscale)
    patch("torch.optim:Optimizer.zero_grad", functools.partial(_zero_grad, _parameters_of))
    patch("torch.nn:Module.zero_grad", functools.partial(_zero_grad, torch.nn.Module.parameters))
    patch("torch.autograd:backward", _backward)
