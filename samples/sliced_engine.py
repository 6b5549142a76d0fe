"""A small training engine that Shardkeep does not know, and the one class that teaches it.

    model = sliced_engine.slice_layers(model)
    optimizer = torch.optim.AdamW(model.parameters())
    keeper.track(model=model, optimizer=optimizer)

Any rank can then save, and the checkpoint resumes on any number of ranks or another engine.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardkeep.extend import Engine, FlatWeight, Weight, register_engine


def slice_layers(model: nn.Module) -> nn.Module:
    """Leaves each rank one run of each weight of a linear layer, as ZeRO stage 3 does."""
    for layer in [module for module in model.modules() if isinstance(module, nn.Linear)]:
        for name, whole in list(layer.named_parameters()):
            runs = whole.detach().flatten().tensor_split(dist.get_world_size())
            part: Any = nn.Parameter(runs[dist.get_rank()].clone())
            part.slice_of = whole.shape, sum(map(len, runs[: dist.get_rank()]))
            setattr(layer, name, part)
        vars(layer)["forward"] = functools.partial(_forward, layer)
    return model


def _forward(layer: nn.Linear, x: torch.Tensor) -> torch.Tensor:
    gather: Any = _Gather.apply
    return nn.functional.linear(x, *(gather(one, *one.slice_of) for one in layer.parameters()))  # type: ignore[attr-defined]


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, part: torch.Tensor, shape: torch.Size, begin: int) -> torch.Tensor:
        context.run = slice(begin, begin + len(part))
        whole = part.new_zeros(shape)
        whole.view(-1)[context.run] = part
        dist.all_reduce(whole)
        return whole

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        mean = gradient.flatten() / dist.get_world_size()
        dist.all_reduce(mean)
        return mean[context.run], None, None


# All that is above knows nothing of Shardkeep.
@register_engine
class Sliced(Engine):
    mark = "slice_of"
    packages = (__name__,)  # so that a whole copy of the model gets nn.Linear's own forward

    def weight(self, module: nn.Module, name: str, parameter: Any) -> Weight | None:
        return FlatWeight(parameter, *parameter.slice_of) if self.holds(parameter) else None
