"""A framework's own dict of state, which no live object stands behind."""

from dataclasses import replace
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardkeep import _tree
from shardkeep._core.description import Description, check_storable
from shardkeep._ffi.abi import Kind, Part, Spread
from shardkeep._tracked.base import SelfTracking, Tracked
from shardkeep._tracked.described import Described
from shardkeep._unwrap.deferred import Deferred
from shardkeep.errors import RefusedError

_NAMING_ANYTHING = _tree.Context(trusts=lambda name: True)


class Document(SelfTracking):
    """State that an adapter hands over for one save, and gets back through `Checkpoint.read`.

    Beyond ordinary state it may hold any function, class or plain instance that can be imported.
    Those are stored by name and by their attributes. `Keeper.load` must leave it out, with `only`.

    Args:
        name: That which it is tracked under.

    Example:
        document = Document("@notes")
        integration.track({"@notes": document})
    """

    def __init__(self, name: str) -> None:
        self._tracked = _TrackedDocument(Description(name, Kind.OTHER))

    def set(self, content: Any) -> None:
        """Gives it what the next saves store, until `clear`. One calling rank is enough.

        Args:
            content: Its tensors are not copied until the save.

        Raises:
            RefusedError: Something in it cannot be stored.

        Example:
            document.set({"epoch": 3, "activation": torch.nn.ReLU})
        """
        self._tracked.description = describe(self._tracked.name, content)

    def clear(self) -> None:
        """Lets go of the content.

        Example:
            document.clear()
        """
        self._tracked.description = Description(self._tracked.name, Kind.OTHER)

    @staticmethod
    def can_hold(value: Any) -> bool:
        """Whether `set` would take it.

        Args:
            value: Anything.

        Example:
            settings = {key: one for key, one in settings.items() if Document.can_hold(one)}
        """
        try:
            _tree.encode(value, "it", _check, _NAMING_ANYTHING)
        except RefusedError:
            return False
        return True

    def _tracked_as(self, name: str) -> Tracked:
        return self._tracked


class _TrackedDocument(Described):
    def describe(self, parts: Part, kept: Any) -> Description:
        if Part.REPLICATED in parts and Part.STEADY in parts:
            return replace(self.description)
        return Description(self.name, Kind.OTHER)


def describe(name: str, content: Any) -> Description:
    description = Description(name, Kind.OTHER)

    def add(key: str, tensor: torch.Tensor) -> dict[str, Any]:
        whole = tensor.clone() if isinstance(tensor, Deferred) else tensor
        _check(key, whole)
        description.add_once(key, whole, Spread.REPLICATED)
        return _tree.form_of(whole)

    description.add_value(name, _tree.encode(content, name, add, _NAMING_ANYTHING))
    return description


def _check(name: str, tensor: torch.Tensor) -> None:
    if isinstance(tensor, DTensor):
        raise RefusedError(
            f"{name} is a DTensor outside the model and the optimizer; store its full_tensor()"
        )
    check_storable(name, tensor)
