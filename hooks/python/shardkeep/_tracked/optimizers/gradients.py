"""Telling a save between steps from one in mid-accumulation."""

import weakref
from collections.abc import Callable
from itertools import chain
from operator import attrgetter, itemgetter

import torch

from shardkeep._engines.dtensor import locals_of
from shardkeep._engines.fsdp1 import is_flattened

_GRADIENT, _VERSION, _PARAMETERS = attrgetter("grad"), attrgetter("_version"), itemgetter("params")
_FEW_PARAMETERS = 16  # of which all gradients are noted
_SENTINELS = 8
_count_autograd_nodes = torch._C._autograd._get_sequence_nr


class UsedGradients:
    """The gradients as a step left them. Many loops clear theirs only before the next backward.

    Noting all at every step would cost too much, so a few evenly spread ones speak for the rest.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._group_sizes: list[int] = []
        self._gradient_of: Callable[[torch.Tensor], torch.Tensor | None] = _GRADIENT
        self._sentinels: list[tuple[int, int]] = []  # each with its group, and its place there
        self.note([])

    def note(self, others: list[torch.Tensor]) -> None:
        """`others` show that there was a backward, whatever their values."""
        with torch._C.DisableTorchFunction():  # whose check takes longer than the reads
            gradients = self._of_sentinels()
            self._has_all = not gradients
            if self._has_all:
                gradients = self._choose_sentinels()
            gradients += others
            self._used = list(map(weakref.ref, gradients)), list(map(_VERSION, gradients))
        self._nodes = _count_autograd_nodes()

    def has_unused(self, others: list[torch.Tensor]) -> bool:
        versions = {id(used()): version for used, version in zip(*self._used, strict=True)}

        def is_used(grad: torch.Tensor) -> bool:
            return versions.get(id(grad)) == grad._version

        def is_new(grad: torch.Tensor) -> bool:
            return not is_used(grad) and bool((grad._values() if grad.is_sparse else grad).any())

        with torch._C.DisableTorchFunction():
            sentinels = self._of_sentinels()
            if not all(map(is_used, others)) or any(map(is_new, sentinels)):
                return True
            # The rest are the step's too, unless the script has cleared them and run a forward.
            is_untouched = any(map(is_used, sentinels)) or _count_autograd_nodes() == self._nodes
            if is_untouched and not self._has_all:
                return False
            return any(map(is_new, self._of(self._parameters())))

    def _groups(self) -> list[list[torch.Tensor]]:
        return list(map(_PARAMETERS, self._optimizer.param_groups))

    def _parameters(self) -> list[torch.Tensor]:
        return list(chain.from_iterable(self._groups()))

    def _of(self, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
        return locals_of([grad for grad in map(self._gradient_of, parameters) if grad is not None])

    def _of_sentinels(self) -> list[torch.Tensor]:
        """One loop, since it runs at every step."""
        groups = list(map(_PARAMETERS, self._optimizer.param_groups))
        gradients = []
        for group, place in self._sentinels if list(map(len, groups)) == self._group_sizes else ():
            if (grad := self._gradient_of(groups[group][place])) is not None:
                gradients.append(getattr(grad, "_local_tensor", grad))
        return gradients

    def _choose_sentinels(self) -> list[torch.Tensor]:
        """Among the parameters that have gradients, all of which it returns."""
        if (sizes := list(map(len, self._groups()))) != self._group_sizes:
            has_flattened = any(map(is_flattened, self._parameters()))
            self._group_sizes = sizes
            self._gradient_of = _flat_gradient if has_flattened else _GRADIENT
        gradients = self._of(self._parameters())
        has_many = sum(sizes) > _FEW_PARAMETERS and gradients
        places = [
            (group, place)
            for group, parameters in enumerate(self._groups() if has_many else ())
            for place, parameter in enumerate(parameters)
            if parameter.grad is not None
        ]
        spread = {index * (len(places) - 1) // (_SENTINELS - 1) for index in range(_SENTINELS)}
        self._sentinels = [places[index] for index in spread] if places else []
        return gradients


def _flat_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    """FSDP1 makes new views of its flat gradient in every forward."""
    grad = parameter.grad
    is_view = grad is not None and grad._base is not None and is_flattened(parameter)
    return grad._base if is_view else grad  # type: ignore[union-attr]
