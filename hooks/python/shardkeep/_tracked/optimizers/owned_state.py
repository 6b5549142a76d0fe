"""State that the owners of a weight hold whole, and other ranks not at all."""

from typing import Any

import torch

from shardkeep._compat import process_group
from shardkeep._core.description import Description, place_among_replicas
from shardkeep._engines.own import OwnWeight
from shardkeep._engines.pieces import Shard
from shardkeep._ffi.abi import Spread
from shardkeep._tracked.trees import add_tree
from shardkeep._tree import Context


def describe(
    description: Description, name: str, weight: OwnWeight, state: Any, context: Context
) -> None:
    if weight.slot.count and weight.slot.shard:
        _add(description, name, state, weight.slot.shard, context, weight.tensor())
    elif 0 in weight.slot.shape:  # which has no owner
        description.add_value(name, {}, Spread.SHARDED)


def describe_settings(description: Description, name: str, settings: Any, context: Context) -> None:
    """For replicas that train apart, since an optimizer may keep its estimates in its groups."""
    rank, ranks = process_group.rank_and_ranks()
    shard = Shard((), replica=rank, replicas=ranks, replicas_differ=True)
    _add(description, name, settings, shard, context, None)


def _add(
    description: Description,
    name: str,
    value: Any,
    shard: Shard,
    context: Context,
    like: torch.Tensor | None,
) -> None:
    first = len(description.tensors)
    add_tree(description, name, value, Spread.SHARDED, context, like)
    for place in range(first, len(description.tensors)):
        place_among_replicas(description.tensors.at(place), shard)
