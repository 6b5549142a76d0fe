"""Notices training that no tracked optimizer's step has shown."""

import logging
from collections.abc import Iterable

import torch

from shardkeep._engines.dtensor import local_of
from shardkeep._engines.fsdp1 import is_flattened
from shardkeep._tracked.changes.samples import samples_of

logger = logging.getLogger("shardkeep")

_WATCHED = 8
_count_autograd_nodes = torch._C._autograd._get_sequence_nr


class Untrained:
    """Some of an optimizer's weights as they are now, before its first step."""

    def __init__(self, name: str, parameters: Iterable[torch.Tensor]) -> None:
        self._name = name
        candidates = [one for one in parameters if one.requires_grad and _stays_in_place(one)]
        chosen = candidates[:: len(candidates) // _WATCHED + 1]
        self._parameters = chosen  # a weak reference would keep a cast from swapping a DTensor
        self._samples = samples_of([local_of(one).detach() for one in chosen])
        self._nodes = _count_autograd_nodes()

    def warn_if_trained(self) -> None:
        """Without a forward that records gradients, a change is only a new initialisation."""
        if _count_autograd_nodes() == self._nodes:
            return
        now = list(filter(_stays_in_place, self._parameters))
        if len(now) == len(self._parameters) and self._samples != samples_of(
            [local_of(one).detach() for one in now]
        ):
            logger.warning(
                "the weights of '%s' have changed although its step() has not run, so the "
                "checkpoint's step is wrong and saves on a schedule are never made. If another "
                "optimizer makes the steps, track that one too",
                self._name,
            )


def _stays_in_place(parameter: torch.Tensor) -> bool:
    if torch.nn.parameter.is_lazy(parameter) or is_flattened(parameter):
        return False
    local = local_of(parameter)
    is_plain = type(local) in (torch.Tensor, torch.nn.Parameter) and local.layout == torch.strided
    return (
        is_plain and not local.is_meta and local.numel() > 0 and local.untyped_storage().size() > 0
    )
