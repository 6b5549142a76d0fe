"""Models that a script makes again by itself, such as a reference or a teacher."""

from dataclasses import dataclass

from torch import nn

from shardkeep._ffi.abi import Flag
from shardkeep._tracked.base import SelfTracking, Tracked
from shardkeep._tracked.models.model import TrackedModel


@dataclass
class Untrained(SelfTracking):
    """Declares a model that is stored only once it has changed. Until then a fingerprint is.

    Args:
        module: The model. A load fails if it has other weights than it had at the save.
        has_changed: Whether it is already another than the script would make again.

    Example:
        keeper.track(reference=Untrained(reference))
    """

    module: nn.Module
    has_changed: bool = False

    def _tracked_as(self, name: str) -> Tracked:
        tracked = TrackedModel(name, self.module, is_fixed=True)
        if not self.has_changed:
            tracked.omission = Flag.WITHOUT_FROZEN
            tracked.note_frozen_weights()
        return tracked
