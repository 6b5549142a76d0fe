"""An optimizer's fp32 copies of 16-bit weights, which must follow a load of the weights alone.

DeepSpeed's are known by name, and stored beside their weights' state.
"""

import logging
from collections.abc import Hashable, Mapping

import torch

from shardkeep._core.description import Description
from shardkeep._core.offer import Offer
from shardkeep._engines.dtensor import local_of
from shardkeep._engines.pieces import Stepped
from shardkeep._tracked.base import Loading
from shardkeep._tracked.models.model import TrackedModel
from shardkeep._tracked.optimizers.optimizer_layout import Layout

logger = logging.getLogger("shardkeep")

Pair = tuple[torch.Tensor, torch.Tensor]  # a master and its weight


def describe(description: Description, names: Mapping[Hashable, str], stepped: Stepped) -> None:
    for weight, piece in stepped.pieces().items() if stepped.is_master else ():
        description.add_piece(f"{names[weight]}/@master", piece)


def prepare_stored(
    offer: Offer,
    destination: Description,
    layout: Layout,
    names: Mapping[Hashable, str],
    loading: Loading,
) -> None:
    """Stored masters go to the masters here, or else to weights that are as wide as they are."""
    own = {w: piece for s in layout.stepped if s.is_master for w, piece in s.pieces().items()}
    has_models = all(loading.includes(model.name) for model in layout.models)
    dropped = 0
    for identity, name in names.items():
        stored, weight = offer.find(f"{name}/@master"), layout.weights.get(identity)
        if stored is None or weight is None or not (identity in own or has_models):
            continue
        piece = own.get(identity) or weight.piece(name)
        if piece.local.dtype == stored.dtype:
            destination.add_piece(f"{name}/@master", piece)
            (loading.from_masters if identity in own else loading.widened).add(identity)
        else:
            dropped += 1
    if dropped:
        logger.warning(
            "'%s' was saved with fp32 masters of %d weights, but this job keeps none, so the "
            "weights lose that precision. To keep it, train with fp32 weights",
            *(offer.name, dropped),
        )


def find_masters(
    model: TrackedModel, optimizer: torch.optim.Optimizer, parameters: list[torch.Tensor]
) -> list[Pair]:
    """Other optimizers have no common name for them, so they are known by rounding to weights."""
    weights = list(dict.fromkeys(weight.tensor() for weight in model.structure.weights.values()))
    narrow = [weight for weight in weights if weight.dtype in (torch.float16, torch.bfloat16)]

    # In the optimizer's state, under one key for all parameters.
    by_key: dict[object, list[Pair]] = {}
    for weight in narrow:
        for key, value in optimizer.state.get(weight, {}).items():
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
    for parameter in parameters:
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
    return wide.shape == narrow.shape and torch.equal(wide.to(narrow), narrow)
