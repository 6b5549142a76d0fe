"""Telling a save between steps from one in mid-accumulation."""

import weakref
from collections.abc import Iterator

import torch

from shardkeep._engines.dtensor import local_of
from shardkeep._engines.fsdp1 import is_flattened


class UsedGradients:
    """The gradients as a step left them. Many loops clear theirs only before the next backward."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self.note([])

    def note(self, others: list[torch.Tensor]) -> None:
        """`others` show that there was a backward, whatever their values."""
        gradients = (*self._gradients(), *others)
        self._used = {id(grad): (weakref.ref(grad), grad._version) for grad in gradients}

    def has_unused(self, others: list[torch.Tensor]) -> bool:
        return not all(map(self._is_used, others)) or any(
            not self._is_used(grad) and (grad._values() if grad.is_sparse else grad).any()
            for grad in self._gradients()
        )

    def _is_used(self, grad: torch.Tensor) -> bool:
        reference, version = self._used.get(id(grad), (None, None))
        return reference is not None and reference() is grad and version == grad._version

    def _gradients(self) -> Iterator[torch.Tensor]:
        for group in self._optimizer.param_groups:
            for parameter in group["params"]:
                grad = parameter.grad
                if grad is not None:
                    # FSDP1 makes new views of its flat gradient in every forward.
                    is_view = is_flattened(parameter) and grad._base is not None
                    yield grad._base if is_view else local_of(grad)
