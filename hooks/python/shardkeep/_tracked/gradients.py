"""Telling a save between steps from one in mid-accumulation."""

import weakref
from operator import attrgetter

import torch

from shardkeep._engines.dtensor import locals_of
from shardkeep._engines.fsdp1 import is_flattened

_GRADIENT, _VERSION = map(attrgetter, ("grad", "_version"))


class UsedGradients:
    """The gradients as a step left them. Many loops clear theirs only before the next backward."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._has_flattened: dict[int, bool] = {}  # by the number of parameters
        self.note([])

    def note(self, others: list[torch.Tensor]) -> None:
        """`others` show that there was a backward, whatever their values."""
        with torch._C.DisableTorchFunction():  # whose check takes longer than the reads
            gradients = self._gradients() + others
        self._used = list(map(weakref.ref, gradients)), list(map(_VERSION, gradients))

    def has_unused(self, others: list[torch.Tensor]) -> bool:
        gradients = self._gradients()
        if not (gradients or others):
            return False
        versions = {id(used()): version for used, version in zip(*self._used, strict=True)}

        def is_used(grad: torch.Tensor) -> bool:
            return versions.get(id(grad)) == grad._version

        return not all(map(is_used, others)) or any(
            not is_used(grad) and (grad._values() if grad.is_sparse else grad).any()
            for grad in gradients
        )

    def _gradients(self) -> list[torch.Tensor]:
        parameters = [one for group in self._optimizer.param_groups for one in group["params"]]
        if len(parameters) not in self._has_flattened:
            self._has_flattened[len(parameters)] = any(map(is_flattened, parameters))
        gradients = map(
            _flat_gradient if self._has_flattened[len(parameters)] else _GRADIENT, parameters
        )
        return locals_of([grad for grad in gradients if grad is not None])


def _flat_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    """FSDP1 makes new views of its flat gradient in every forward."""
    grad = parameter.grad
    is_view = grad is not None and grad._base is not None and is_flattened(parameter)
    return grad._base if is_view else grad  # type: ignore[union-attr]
