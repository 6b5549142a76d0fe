"""An optimizer's fp32 copies of 16-bit weights, which must follow a load of the weights alone."""

import torch

from shardkeep._engines.dtensor import local_of
from shardkeep._tracked.model import TrackedModel
from shardkeep._tracked.optimizer import TrackedOptimizer

Pair = tuple[torch.Tensor, torch.Tensor]  # a master and its weight


def find_masters(model: TrackedModel, optimizer: TrackedOptimizer) -> list[Pair]:
    """Optimizers have no common name for them, so they are known by rounding to the weights."""
    weights = list(dict.fromkeys(get() for get in model.anatomy.weights.values()))
    narrow = [weight for weight in weights if weight.dtype in (torch.float16, torch.bfloat16)]

    # In the optimizer's state, under one key for all parameters.
    by_key: dict[object, list[Pair]] = {}
    for weight in narrow:
        for key, value in optimizer.stateful.state.get(weight, {}).items():
            by_key.setdefault(key, []).append((value, weight))
    pairs = [
        pair
        for candidates in by_key.values()
        if all(_rounds_to(*pair) for pair in candidates)
        and any(local_of(weight).any() for _, weight in candidates)
        for pair in candidates
    ]

    # Or as the optimizer's own parameters. Equal weights pair up in order.
    in_model = set(weights)
    unpaired = [weight for weight in narrow if weight.requires_grad]
    for parameter in optimizer.parameters():
        if parameter not in in_model:
            for index, weight in enumerate(unpaired):
                if _rounds_to(parameter, weight):
                    pairs.append((parameter, unpaired.pop(index)))
                    break
    return pairs


def copy_to_masters(pairs: list[Pair]) -> None:
    for master, weight in pairs:
        local_of(master).detach().copy_(local_of(weight).detach())


def _rounds_to(master: object, weight: torch.Tensor) -> bool:
    if not isinstance(master, torch.Tensor) or master.dtype != torch.float32:
        return False
    wide, narrow = local_of(master).detach(), local_of(weight).detach()
    return wide.shape == narrow.shape and torch.equal(wide.to(narrow.dtype), narrow)
