"""Seeing through the modules that only wrap another."""

import sys
from typing import Any

import torch
from torch import nn
from torch._dynamo.eval_frame import OptimizedModule
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from shardkeep._compat.internals import find_instance, require
from shardkeep._engines import deepspeed

require("wrappers")

_WRAPPED_AS: list[tuple[type, str]] = [
    (nn.parallel.DistributedDataParallel, "module"),
    (nn.DataParallel, "module"),
    (OptimizedModule, "_orig_mod"),
    (ActivationWrapper, "_checkpoint_wrapped_module"),
    (FullyShardedDataParallel, "_fsdp_wrapped_module"),
]


def register_wrapper(kind: type[nn.Module], attribute: str) -> None:
    """Teaches Shardkeep a module that only wraps another, so that it adds nothing to names.

    Args:
        kind: The wrapper's class.
        attribute: Where it has the module.

    Example:
        register_wrapper(MyDataParallel, "module")
    """
    _WRAPPED_AS.append((kind, attribute))


def layers(module: nn.Module) -> list[nn.Module]:
    """Returns the module, then what it wraps, down to the bare one.

    Args:
        module: Any module.

    Example:
        ddp, compiled, bare = layers(DistributedDataParallel(torch.compile(model)))
    """
    for wrapper, attribute in _WRAPPED_AS:
        if isinstance(module, wrapper):
            return [module, *layers(getattr(module, attribute))]
    if is_deepspeed_engine(module):
        return [module, *layers(module._modules["module"])]  # type: ignore[arg-type]
    return [module]


def is_deepspeed_engine(module: object) -> bool:
    return isinstance(module, deepspeed.engine_class() or ())


def bare_class(module: nn.Module) -> type:
    """FSDP2 gives each unit a class of its own."""
    kind: type = type(module)
    while issubclass(kind, FSDPModule):
        kind = kind.__bases__[-1]
    return kind


def bare_key(key: str) -> str:
    """A key of a state_dict, as it is without torch.compile."""
    return key.replace("_orig_mod.", "")


def bare_optimizer(optimizer: Any) -> Any:
    """Without Accelerate's wrapper."""
    wrapper = getattr(sys.modules.get("accelerate.optimizer"), "AcceleratedOptimizer", ())
    return bare_optimizer(optimizer.optimizer) if isinstance(optimizer, wrapper) else optimizer


def find_ddp_around(module: nn.Module) -> nn.parallel.DistributedDataParallel | None:
    found: nn.parallel.DistributedDataParallel | None = find_instance(
        nn.parallel.DistributedDataParallel,
        lambda one: "module" in one._modules and module in layers(one),
    )
    return found


def optimizers_within(outer: object) -> list[torch.optim.Optimizer]:
    """Those among its attributes, or in a list or a dict there."""
    found: list[object] = []
    for value in vars(outer).values():
        items = value.values() if isinstance(value, dict) else value
        found += items if isinstance(value, dict | list | tuple) else [value]
    inner = (bare_optimizer(one) for one in found if isinstance(one, torch.optim.Optimizer))
    return [one for one in dict.fromkeys(inner) if one is not outer]
