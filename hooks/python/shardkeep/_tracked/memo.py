"""Descriptions that are used again while their tensors stay where they are."""

from array import array
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import repeat
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from shardkeep._core.description import Description
from shardkeep._engines.dtensor import locals_of
from shardkeep._tracked.changes.imprint import Imprint

_FORM = (
    attrgetter("shape"),
    attrgetter("dtype"),
    Tensor.stride,
    Tensor.get_device,
    Tensor.is_conj,
    Tensor.is_neg,
)


@dataclass
class _Known:
    basis: object
    places: object
    description: Description
    imprint: Imprint | None = None  # a quicker way to see that the places are the same


class DescriptionMemo:
    """Holds no tensor but through a basis, so drop it with an outdated one. Thread-safe."""

    def __init__(self) -> None:
        self._known: dict[Hashable, _Known] = {}

    def describe(
        self,
        variant: Hashable,
        basis: object,
        tensors: tuple[Any, ...],
        make: Callable[[], Description],
        *,
        is_at_rest: bool,
    ) -> Description:
        """What `make` gives. That may depend on `basis` and on how the tensors lie, and no more.

        `is_at_rest` says that no other thread is using the tensors.
        """
        known = self._known.get(variant)
        known = known if known and known.basis == basis else None
        # First, since its loop brings the tensors into the cache many at a time.
        fits = known and known.imprint and is_at_rest and known.imprint.fits(tensors)
        shards = locals_of(tensors)
        try:
            with torch._C.DisableTorchFunction():  # whose check takes longer than the read
                storages = list(map(Tensor.untyped_storage, shards))
            if known and fits:
                return known.description.copy(storages)
            places = (
                _forms_of(shards),
                array("Q", map(Tensor.data_ptr, shards)),
                list(map(getattr, tensors, repeat("_spec"), repeat(None))),
                list(map(type, tensors)),
            )
        except (AttributeError, TypeError, RuntimeError, ValueError):
            return make()  # not all are dense tensors
        description = known.description if known and known.places == places else make()
        # One that has made a copy of a tensor would give that copy's values again.
        if not set(map(id, description.storages)) <= set(map(id, storages)):
            return description
        imprint = Imprint.of(tensors, exact=True) if is_at_rest else None
        self._known[variant] = _Known(basis, places, description.copy([]), imprint)
        return description.copy(storages)


def _forms_of(shards: Sequence[Tensor]) -> list[Hashable]:
    """Equal ones are one object, since most tensors are like many others."""
    first: dict[Hashable, Hashable] = {}
    forms = zip(*(map(read, shards) for read in _FORM), strict=True)
    return [first.setdefault(form, form) for form in forms]
