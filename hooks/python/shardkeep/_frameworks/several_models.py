"""prepare() with several models under DeepSpeed or FSDP2, for which Accelerate takes only one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardkeep._engines import wrappers
from shardkeep._engines.joined import Joined, Member

Prepare = Callable[..., Any]


def is_needed(accelerator: Any, objects: tuple[Any, ...]) -> bool:
    takes_one = accelerator.is_fsdp2 or accelerator.distributed_type == "DEEPSPEED"
    return takes_one and sum(isinstance(one, nn.Module) for one in objects) > 1


def prepare(accelerator: Any, stock: Prepare, objects: tuple[Any, ...]) -> tuple[Any, ...]:
    models = [one for one in objects if isinstance(one, nn.Module)]
    others = [one for one in objects if not isinstance(one, nn.Module)]
    together = _under_fsdp2 if accelerator.is_fsdp2 else _under_deepspeed
    new_models, new_others = map(iter, together(accelerator, stock, models, others))
    return tuple(next(new_models if isinstance(one, nn.Module) else new_others) for one in objects)


def _under_deepspeed(
    accelerator: Any, stock: Prepare, models: list[nn.Module], others: list[Any]
) -> tuple[list[Any], list[Any]]:
    prepared = stock(Joined(models), *others)
    engine, *others = prepared if others else [prepared]
    members = [Member(engine, index) for index in range(len(models))]
    accelerator._models[-1:] = members
    return members, others


def _under_fsdp2(
    accelerator: Any, stock: Prepare, models: list[nn.Module], others: list[Any]
) -> tuple[list[Any], list[Any]]:
    """Each model is a root of its own, and the optimizers then get the new parameters."""
    groups = [
        group
        for one in others
        if isinstance(one, torch.optim.Optimizer)
        for group in one.param_groups
    ]
    prepared = []
    for model in models:
        keys = {id(one): key for key, one in _bare_parameters(model).items()}
        places = [
            (group["params"], index, keys[id(one)])
            for group in groups
            for index, one in enumerate(group["params"])
            if id(one) in keys
        ]
        prepared.append(stock(model))
        sharded = _bare_parameters(prepared[-1])
        for parameters, index, key in places:
            parameters[index] = sharded[key]
    # Loaders and optimizers go before schedulers, as in Accelerate's own two passes.
    others = [accelerator._prepare_one(one, first_pass=True) for one in others]
    return prepared, [accelerator._prepare_one(one) for one in others]


def _bare_parameters(module: nn.Module, prefix: str = "") -> dict[str, nn.Parameter]:
    bare = wrappers.layers(module)[-1]
    found = dict(bare.named_parameters(prefix, recurse=False))
    for key, child in bare.named_children():
        found |= _bare_parameters(child, f"{prefix}.{key}")
    return found
