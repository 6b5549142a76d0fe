"""DDP, and its gradient buckets, on which the last bit of each gradient depends.

DDP lays its buckets out anew after its first backward, in the order in which the gradients came.
Where an element lies in a bucket decides the order in which three or more ranks' values are added.
So a resumed job's first step rounds differently from the unbroken job's, unless DDP is shown that
order beforehand.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardkeep._compat.internals import require
from shardkeep._engines.engine import Engine


class Ddp(Engine):
    distributed_type = "ddp"
    is_sharded = hides_weights = runs_in_modules = False

    @classmethod
    def find(cls, name: str, modules: list[nn.Module]) -> "Ddp | None":
        is_there = any(isinstance(module, DistributedDataParallel) for module in modules)
        return cls(name, modules) if is_there else None


def rounding_depends_on_buckets(group: dist.ProcessGroup | None = None) -> bool:
    """Two values add up to the same in either order."""
    return dist.is_initialized() and dist.get_world_size(group) > 2


def averaged_by(wrapper: DistributedDataParallel) -> list[torch.Tensor]:
    """The weights that were trainable when it was made. Finding them takes memory like theirs."""
    require("DDP")
    buckets = wrapper.reducer._get_zeros_like_grad_buckets()
    return [parameter for bucket in buckets for parameter in bucket.parameters()]


def rebuilds_buckets(wrapper: DistributedDataParallel) -> bool:
    """In a way that matters."""
    rebuilds = wrapper.static_graph or not wrapper.find_unused_parameters
    return rebuilds and rounding_depends_on_buckets(wrapper.process_group)


class GradientOrder:
    def __init__(self, wrapper: DistributedDataParallel) -> None:
        require("DDP")
        self._wrapper = wrapper
        self._parameters = [
            parameter
            for name, parameter in wrapper.module.named_parameters()
            if parameter.requires_grad and name not in wrapper.parameters_to_ignore
        ]
        self._has_sparse = any(getattr(one, "sparse", None) is True for one in wrapper.modules())
        self._seen: dict[int, None] = {}
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(functools.partial(self._note, index))
            for index, parameter in enumerate(self._parameters)
        ]

    def order(self) -> list[int] | None:
        """None before the first backward."""
        return list(self._seen) if len(self._seen) == len(self._parameters) else None

    def stop_watching(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def obstacle(self) -> str | None:
        """Why a backward of zeros would not do, or would do more than show the order."""
        wrapper: Any = self._wrapper
        ours = 1 if self._hooks else 0
        if wrapper.static_graph or wrapper._use_python_reducer or self._has_sparse:
            return "a static graph, the Python reducer or sparse gradients"
        if wrapper._comm_hooks or any(
            p._backward_hooks or len(p._post_accumulate_grad_hooks or ()) > ours
            for p in self._parameters
        ):
            return "gradient or communication hooks"
        return None

    def replay(self, order: list[int]) -> None:
        """All ranks. Runs a backward of zeros in that order, and leaves the gradients alone."""
        wrapper: Any = self._wrapper
        fits = sorted(order) == list(range(len(self._parameters)))
        is_able = fits and self.order() is None and self.obstacle() is None
        able = torch.tensor(int(is_able), device=wrapper.device)
        dist.all_reduce(able, dist.ReduceOp.MIN, wrapper.process_group)
        if not able:
            return
        gradients = [parameter.grad for parameter in self._parameters]
        wrapper.reducer.prepare_for_forward()
        wrapper.reducer.prepare_for_backward([])
        for parameter in (self._parameters[index] for index in order):
            parameter.grad = None
            parameter.backward(torch.zeros_like(parameter))
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient

    def _note(self, index: int, _parameter: torch.Tensor) -> None:
        self._seen.setdefault(index)
