"""prepare() with several models under DeepSpeed or FSDP2, for which Accelerate takes only one."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from shardkeep._compat import older_names
from shardkeep._frameworks.joined import Joined, Member
from shardkeep._frameworks.replaced import bare_parameters

Prepare = Callable[..., Any]


def is_needed(accelerator: Any, objects: tuple[Any, ...]) -> bool:
    takes_one = accelerator.is_fsdp2 or accelerator.distributed_type == "DEEPSPEED"
    return takes_one and sum(isinstance(one, nn.Module) for one in objects) > 1


def prepare(accelerator: Any, stock: Prepare, objects: tuple[Any, ...]) -> tuple[Any, ...]:
    # A loss function has nothing to shard.
    is_model = [
        isinstance(one, nn.Module) and any(True for _ in one.parameters()) for one in objects
    ]
    models = list(itertools.compress(objects, is_model))
    others = [one for one in objects if not isinstance(one, nn.Module)]
    known = len(accelerator._models)
    together = _under_fsdp2 if accelerator.is_fsdp2 else _under_deepspeed
    new_models, new_others = map(iter, together(accelerator, stock, models, others))

    def prepared(one: Any, has_weights: bool) -> Any:
        if has_weights:
            return next(new_models)
        return one.to(accelerator.device) if isinstance(one, nn.Module) else next(new_others)

    result = tuple(map(prepared, objects, is_model))
    # As on any other engine, so that each has the same name in a checkpoint.
    accelerator._models[known:] = [one for one in result if isinstance(one, nn.Module)]
    return result


def _under_deepspeed(
    accelerator: Any, stock: Prepare, models: list[nn.Module], others: list[Any]
) -> tuple[list[Any], list[Any]]:
    prepared = stock(Joined(models), *others)
    engine, *others = prepared if others else [prepared]
    return [Member(engine, index) for index in range(len(models))], others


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
        keys = {id(one): key for key, one in bare_parameters(model).items()}
        places = [
            (group["params"], index, keys[id(one)])
            for group in groups
            for index, one in enumerate(group["params"])
            if id(one) in keys
        ]
        _join_embeddings(model)
        with _wrapping_policy_for(accelerator.state.fsdp_plugin, model):
            prepared.append(_prepare_alone(accelerator, stock, model))
        _keep_recording_outputs(model)
        sharded = bare_parameters(prepared[-1])
        for parameters, index, key in places:
            parameters[index] = sharded[key]
    # Loaders and optimizers go before schedulers, as in Accelerate's own two passes.
    others = [accelerator._prepare_one(one, first_pass=True) for one in others]
    return prepared, [accelerator._prepare_one(one) for one in others]


def _prepare_alone(accelerator: Any, stock: Prepare, model: nn.Module) -> Any:
    if older_names.has("FSDP2 without an optimizer"):
        return stock(model)
    prepared, spare = stock(model, torch.optim.SGD([{"params": []}]))
    accelerator._optimizers.remove(spare)
    return prepared


def _join_embeddings(model: nn.Module) -> None:
    """T5 has two modules with one weight, and Accelerate would put them in different units."""
    first: Any = getattr(model, "get_input_embeddings", lambda: None)()
    for parent in list(model.modules()) if type(first) is nn.Embedding else ():
        for key, child in parent._modules.items():
            if type(child) is nn.Embedding and child.weight is first.weight:
                parent._modules[key] = first


@contextlib.contextmanager
def _wrapping_policy_for(plugin: Any, model: nn.Module) -> Iterator[None]:
    """The plugin would keep the first model's layer classes, and demand them of the others."""
    policy, names = plugin.auto_wrap_policy, plugin.transformer_cls_names_to_wrap
    # Accelerate shards the input embedding last, and fails if a unit has it already.
    embedding = getattr(model, "get_input_embeddings", lambda: None)()
    classes = {type(one).__name__ for one in model.modules() if embedding not in {*one.modules()}}
    own = getattr(model, "_no_split_modules", None) or ()
    plugin.transformer_cls_names_to_wrap = sorted(classes & {*(names or ())} or classes & {*own})
    try:
        yield
    finally:
        plugin.auto_wrap_policy, plugin.transformer_cls_names_to_wrap = policy, names


def _keep_recording_outputs(model: nn.Module) -> None:
    """transformers finds by the class which hidden states to return, and FSDP2 has changed that."""
    capturing = sys.modules.get("transformers.utils.output_capturing")
    for module in model.modules() if capturing else ():
        if isinstance(module, FSDPModule) and hasattr(module, "_can_record_outputs"):
            capturing._CAN_RECORD_REGISTRY[module] = module._can_record_outputs  # type: ignore[union-attr]
