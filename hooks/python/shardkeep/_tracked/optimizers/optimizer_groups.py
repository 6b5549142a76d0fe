"""Parameter groups that the saving job added while it trained, as when it unfreezes layers."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from shardkeep._compat import process_group
from shardkeep._engines import ddp
from shardkeep._tracked.optimizers.optimizer_layout import Layout

Group = dict[str, torch.Tensor]  # by key


def find_added(stored: list[dict[str, Any]], layout: Layout) -> list[Group]:
    """The stored groups after the optimizer's own. None unless all can be trained here."""
    here = layout.group_keys
    if any(model.structure.hides_weights for model in layout.models):
        return []
    if [group["params"] for group in stored[: len(here)]] != here:
        return []
    # DDP would never average the gradients of a weight that was frozen when it was wrapped.
    is_alone = process_group.rank_and_ranks()[1] == 1
    wrappers = (one for model in layout.models for one in model.ddp_wrappers.values())
    averaged = {id(weight) for wrapper in wrappers for weight in ddp.averaged_by(wrapper)}
    known = {
        layout.key_in(model, key): weight.tensor()
        for model in layout.models
        for key, weight in model.structure.weights.items()
        if is_alone
        or weight.is_sharded()
        or weight.tensor().requires_grad
        or id(weight.tensor()) in averaged
    }
    later = [group["params"] for group in stored[len(here) :]]
    if not all(key in known for keys in later for key in keys):
        return []
    return [{key: known[key] for key in keys} for keys in later]


def add(optimizer: torch.optim.Optimizer, added: list[Group]) -> None:
    has_names = "param_names" in optimizer.param_groups[0] if added else False
    for group in added:
        for parameter in group.values():
            parameter.requires_grad_()
        optimizer.add_param_group({"params": list(group.items() if has_names else group.values())})


@contextlib.contextmanager
def trying(optimizer: torch.optim.Optimizer, added: list[Group]) -> Iterator[None]:
    """Nothing may change before a checkpoint has been verified."""
    count = len(optimizer.param_groups)
    optimizer.param_groups.extend({"params": list(group.values())} for group in added)
    try:
        yield
    finally:
        del optimizer.param_groups[count:]
