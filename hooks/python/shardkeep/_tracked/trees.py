"""Nested state on its way into a description, and out of an offer."""

from collections.abc import Callable
from typing import Any

import torch

from shardkeep import _tree
from shardkeep._core.description import Description
from shardkeep._core.offer import Offer, Stored
from shardkeep._ffi.abi import Spread
from shardkeep._tree import Context

# Takes a tensor's name, node, stored form and live counterpart, and adds it to the destination.
Place = Callable[[str, dict[str, Any], Stored, Any], torch.Tensor]


def add_tree(
    description: Description,
    name: str,
    value: Any,
    spread: Spread,
    context: Context,
    like: torch.Tensor | None = None,
) -> None:
    """`like` is the weight that it is the optimizer state of."""
    tensors: dict[str, torch.Tensor] = {}

    def sink(tensor_name: str, tensor: torch.Tensor) -> dict[str, Any]:
        description.add_once(tensor_name, tensor, spread)
        tensors[tensor_name] = tensor
        return _tree.form_of(tensor, like)

    def with_memory(tensor_name: str, tensor: torch.Tensor) -> dict[str, Any]:
        return _tree.form_of(tensor, like) | overlaps.get(tensor_name, {})

    node = _tree.encode(value, name, sink, context, description.instances)
    if overlaps := _tree.find_overlaps(tensors):
        node = _tree.encode(value, name, with_memory, context, description.instances)
    description.add_value(name, node, spread)


def whole_tree(
    node: Any, tensors: dict[str, torch.Tensor], context: Context, live: Any = None
) -> Any:
    return _tree.decode(
        node, lambda one, _: _tree.in_form(tensors[one["$tensor"]], one), live, context
    )


class Reader:
    """Of one object's stored values. A tensor that they had in several places is one again."""

    def __init__(self, offer: Offer, destination: Description) -> None:
        self._offer = offer
        self._destination = destination
        self._tensors: dict[str, torch.Tensor] = {}  # by their first names
        self._names: dict[str, str] = {}  # under which they are read
        self._formed: set[str] = set()
        self._overlaps: dict[str, dict[str, dict[str, Any]]] = {}  # nodes, by memory and name
        self._made: dict[str, Any] = {}

    def prepare(
        self, name: str, live: Any, context: Context, place: Place | None = None
    ) -> Callable[[], Any]:
        """Adds the value's tensors to the destination. The result gives it after the read."""
        return self.prepare_node(self._offer.value(name), live, context, place)

    def prepare_node(
        self, node: Any, live: Any, context: Context, place: Place | None = None
    ) -> Callable[[], Any]:
        """Likewise for a part of a value."""

        def source(tensor_node: dict[str, Any], live_tensor: Any) -> torch.Tensor:
            own = tensor_node["$tensor"]
            first = self._offer.aliases.get(own, own)
            if self._names.setdefault(first, own) != own:
                self._destination.add_alias(own, self._names[first])
            elif first not in self._tensors:
                stored = self._offer.tensor(own)
                self._tensors[first] = (place or self._allocate)(
                    own, tensor_node, stored, live_tensor
                )
                # One that this layout cuts no longer lies beside the others as it did.
                if "memory" in tensor_node and self._tensors[first].shape == stored.shape:
                    self._overlaps.setdefault(tensor_node["memory"]["of"], {})[first] = tensor_node
            return self._tensors[first]

        _tree.decode(node, source, live, context, is_final=False)
        return lambda: _tree.decode(
            node, self._finished, live, context, loads=True, made=self._made
        )

    def _allocate(self, name: str, _: object, stored: Stored, live: Any) -> torch.Tensor:
        tensor = stored.allocate(live)
        self._destination.add_tensor(name, tensor)
        return tensor

    def _finished(self, node: dict[str, Any], _: object) -> torch.Tensor:
        first = self._offer.aliases.get(node["$tensor"], node["$tensor"])
        if "memory" in node and (nodes := self._overlaps.pop(node["memory"]["of"], None)):
            group = [(self._tensors[name], one) for name, one in nodes.items()]
            self._tensors.update(zip(nodes, _tree.overlap_again(group), strict=True))
        if first not in self._formed:
            self._formed.add(first)
            self._tensors[first] = _tree.in_form(self._tensors[first], node)
        return self._tensors[first]
