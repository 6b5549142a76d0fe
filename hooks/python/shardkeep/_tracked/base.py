from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from shardkeep._core.description import Description
from shardkeep._core.offer import Offer
from shardkeep._ffi.abi import Part, Repair
from shardkeep._tracked.export.layout import Layout

# Where a parameter group was saved: the part of its optimizer, or "", and its number there.
Home = tuple[str, int]


@dataclass
class Restoration:
    """Where a load puts an object's tensors, and what completes it once they are there."""

    destination: Description
    finish: Callable[[Repair], None]


@dataclass
class Loading:
    """What the objects of one load share. All are prepared before any finishes."""

    only: list[str] | None
    # The weights whose masters, and those that themselves, are read from stored masters.
    from_masters: set[Hashable] = field(default_factory=set)
    widened: set[Hashable] = field(default_factory=set)
    # By the identity of an optimizer's param_groups: the stored group of each.
    group_pairs: dict[int, dict[int, int]] = field(default_factory=dict)
    # Likewise, if the layout divides the groups otherwise than the saved one did.
    group_homes: dict[int, dict[int, Home]] = field(default_factory=dict)
    schedulers: set[str] = field(default_factory=set)  # the classes of those that are tracked
    afterwards: list[Callable[[], None]] = field(default_factory=list)  # once all have finished
    undo: list[Callable[[], None]] = field(default_factory=list)  # if the load fails

    def includes(self, name: str) -> bool:
        return self.only is None or name in self.only


class Tracked(ABC):
    def __init__(self, name: str) -> None:
        self.name = name
        self.omission: int = 0  # the flags for what a save leaves out of it

    def keep(self) -> Any:
        """A copy of what moves on between steps. Runs at every mark."""
        return None

    def send_mark(self, state: int) -> Description | None:
        """Gives core the Part.WATCH, at every mark. The result must live until core has read it."""
        description = self.describe_mark()
        description.send(state)
        return description

    def describe_mark(self) -> Description:
        return self.describe(Part.WATCH, None)

    @property
    def members(self) -> Sequence["Tracked"]:
        """Several, if a list was tracked."""
        return [self]

    @abstractmethod
    def describe(self, parts: Part, kept: Any) -> Description:
        """Without Part.REPLICATED, this may run beside the trainer's forward or backward."""

    @abstractmethod
    def prepare_load(self, offer: Offer, loading: Loading) -> Restoration:
        """Changes nothing."""

    @abstractmethod
    def assemble(self, offer: Offer, tensors: dict[str, torch.Tensor]) -> Any:
        """What `Keeper.state_dict` returns."""

    def note_sharded(self) -> None:  # noqa: B027
        """Another rank has found sharded tensors in this object."""

    def add_fingerprints(self, description: Description) -> None:  # noqa: B027
        """Of what a save may leave out. As `describe`, it may run beside the trainer."""

    def export_layout(self) -> Layout | None:
        """None if it is exported as it is stored."""
        return None


class SelfTracking(ABC):
    """One of the adapter's own objects, which knows how it is to be tracked."""

    @abstractmethod
    def _tracked_as(self, name: str) -> Tracked: ...
