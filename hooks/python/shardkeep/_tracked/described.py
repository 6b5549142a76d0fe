"""State that is given as a description, and has no live object."""

from dataclasses import replace
from typing import Any

from shardkeep._core.description import Description
from shardkeep._core.offer import Offer
from shardkeep._ffi.abi import Part
from shardkeep._tracked.base import Loading, Restoration, Tracked
from shardkeep.errors import Error


class Described(Tracked):
    def __init__(self, description: Description) -> None:
        super().__init__(description.name)
        self.description = description

    def describe(self, parts: Part, kept: Any) -> Description:
        if Part.STEADY in parts:
            return replace(self.description)
        return Description(self.name, self.description.kind)

    def prepare_load(self, offer: Offer, loading: Loading) -> Restoration:
        raise Error(f"'{self.name}' has no live object, so it cannot be loaded")

    def assemble(self, offer: Offer, tensors: dict[str, Any]) -> Any:
        raise Error(f"'{self.name}' has no live object, so it cannot be gathered")
