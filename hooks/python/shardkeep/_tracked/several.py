"""A list of a rank's stages, or of their optimizers, as one tracked object."""

import copy
from collections.abc import Sequence
from typing import Any

import torch

from shardkeep._core.description import Description
from shardkeep._core.offer import Offer
from shardkeep._ffi.abi import Part, Repair
from shardkeep._tracked.base import Loading, Restoration, Tracked
from shardkeep._tracked.export.layout import Layout


class Several(Tracked):
    """Each member is a part of a split object."""

    def __init__(self, name: str, members: Sequence[Tracked]) -> None:
        super().__init__(name)
        self._members = members

    @property
    def members(self) -> Sequence[Tracked]:
        return self._members

    def keep(self) -> Any:
        return [one.keep() for one in self._members]

    def describe(self, parts: Part, kept: Any) -> Description:
        pairs = zip(self._members, kept or [None] * len(self._members), strict=True)
        return _joined([one.describe(parts, own) for one, own in pairs])

    def describe_mark(self) -> Description:
        return _joined([one.describe_mark() for one in self._members])

    def prepare_load(self, offer: Offer, loading: Loading) -> Restoration:
        # A member may replace what the offer holds.
        parts = [one.prepare_load(copy.copy(offer), loading) for one in self._members]

        def finish(repairs: Repair) -> None:
            for one in parts:
                one.finish(repairs)

        return Restoration(_joined([one.destination for one in parts]), finish)

    def assemble(self, offer: Offer, tensors: dict[str, torch.Tensor]) -> Any:
        return self._members[0].assemble(offer, tensors)

    def export_layout(self) -> Layout | None:
        return self._members[0].export_layout()


def _joined(descriptions: list[Description]) -> Description:
    first, *others = descriptions
    for other in others:
        first.absorb(other)
    return first
