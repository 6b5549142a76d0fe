"""Descriptions that are used again while their tensors stay where they are."""

import dataclasses
from collections.abc import Callable, Hashable
from itertools import repeat
from operator import attrgetter
from typing import Any

from torch import Tensor, UntypedStorage

from shardkeep._description import Description
from shardkeep._engines.dtensor import locals_of
from shardkeep._spans import Spans

_OF_SHARD = (
    attrgetter("shape", "dtype"),
    Tensor.data_ptr,
    Tensor.stride,
    Tensor.get_device,
    Tensor.is_conj,
    Tensor.is_neg,
)


class DescriptionMemo:
    """Holds no tensor but through a basis, so drop it with an outdated one. Thread-safe."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[object, Description]] = {}

    def describe(
        self, variant: Hashable, basis: object, tensors: list[Any], make: Callable[[], Description]
    ) -> Description:
        """What `make` gives. That may depend on `basis` and on how the tensors lie, and no more."""
        shards = locals_of(tensors)
        try:
            places = [list(map(read, shards)) for read in _OF_SHARD]
            storages = list(map(Tensor.untyped_storage, shards))
        except (AttributeError, TypeError, RuntimeError, ValueError):
            return make()  # not all are dense tensors
        spreads = list(map(getattr, tensors, repeat("_spec"), repeat(None)))
        signature = basis, places, spreads, list(map(type, tensors))
        known_signature, known = self._known.get(variant, (None, None))
        if known is not None and signature == known_signature:
            return _copy(known, storages)
        description = make()
        # One that has made a copy of a tensor would give that copy's values again.
        if set(map(id, description.storages)) <= set(map(id, storages)):
            self._known[variant] = signature, _copy(description, [])
        return description


def _copy(description: Description, storages: list[UntypedStorage]) -> Description:
    return dataclasses.replace(
        description,
        tensors=description.tensors.copy(),
        aliases=description.aliases.copy(),
        values=description.values.copy(),
        storages=storages,
        spans=Spans(),
    )
