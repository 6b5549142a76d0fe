"""Parameter groups that the saving job added while it trained, as when it unfreezes layers."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from shardkeep._tracked.optimizer_layout import Layout


def find_added(stored: list[dict[str, Any]], layout: Layout) -> list[list[torch.Tensor]]:
    """The parameters of the stored groups after the optimizer's own. None if any is not at hand."""
    here = layout.group_keys
    if any(model.anatomy.hides_weights for model in layout.models):
        return []
    if [group["params"] for group in stored[: len(here)]] != here:
        return []
    known = {
        layout.key_in(model, key): model.anatomy.weights[key].tensor()
        for model in layout.models
        for key in model.anatomy.first_keys.values()
    }
    later = [group["params"] for group in stored[len(here) :]]
    if not all(key in known for keys in later for key in keys):
        return []
    return [[known[key] for key in keys] for keys in later]


@contextlib.contextmanager
def trying(optimizer: torch.optim.Optimizer, added: list[list[torch.Tensor]]) -> Iterator[None]:
    """Nothing may change before a checkpoint has been verified."""
    count = len(optimizer.param_groups)
    optimizer.param_groups.extend({"params": parameters} for parameters in added)
    try:
        yield
    finally:
        del optimizer.param_groups[count:]
