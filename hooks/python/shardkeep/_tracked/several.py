"""A list of a rank's stages, or of their optimizers or schedulers, as one tracked object."""

import copy
from collections.abc import Sequence
from typing import Any

import torch

from shardkeep._core.description import Description
from shardkeep._core.offer import Offer
from shardkeep._ffi.abi import Part, Repair
from shardkeep._tracked.base import Loading, Restoration, Tracked
from shardkeep._tracked.export.layout import Layout
from shardkeep.errors import MismatchError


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


class Schedulers:
    """Those of several optimizers. Equal states are stored once, so any number can load them."""

    def __init__(self, schedulers: Sequence[Any]) -> None:
        self._schedulers = schedulers
        self.optimizer = schedulers[0].optimizer

    def state_dict(self) -> Any:
        first, *others = states = [one.state_dict() for one in self._schedulers]
        return first if all(repr(one) == repr(first) for one in others) else states

    def load_state_dict(self, state: Any) -> None:
        states = state if isinstance(state, list) else [state] * len(self._schedulers)
        if len(states) != len(self._schedulers):
            raise MismatchError(
                f"the checkpoint has {len(states)} different schedulers for a rank that now has "
                f"{len(self._schedulers)}; resume on the same stages, or leave them out with "
                "load(only=[...])"
            )
        for scheduler, own in zip(self._schedulers, states, strict=True):
            scheduler.load_state_dict(copy.deepcopy(own))
