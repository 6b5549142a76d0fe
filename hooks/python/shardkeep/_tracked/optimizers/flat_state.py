"""The optimizer state of a flat tensor, stored as if each weight in it had its own."""

import logging
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from shardkeep import _tree
from shardkeep._core.description import Description
from shardkeep._core.offer import Offer
from shardkeep._engines.pieces import Piece, Slot, Stepped
from shardkeep._ffi.abi import Spread
from shardkeep.errors import MismatchError

logger = logging.getLogger("shardkeep")

# These depend on the number of steps alone. Any other scalar may be of one rank's elements.
_COUNTERS = ("step", "mu_product", "eta", "mu")


def bound_name(optimizer: str, index: int) -> str:
    """Of state that is not elementwise, and so is stored as each rank has it."""
    return f"{optimizer}/@flat{index}"


def is_elementwise(stepped: Stepped, state: Any) -> bool:
    return all(
        key in _COUNTERS or value is None or _has_elements(value, stepped)
        for key, value in state.items()
    )


def describe(
    description: Description, names: Mapping[Hashable, str], stepped: Stepped, state: Any
) -> None:
    for slot in stepped.slots:
        _describe_slot(description, names[slot.weight], slot, stepped, state)


def _describe_slot(
    description: Description, name: str, slot: Slot, stepped: Stepped, state: Any
) -> None:
    def sink(tensor_name: str, tensor: torch.Tensor) -> None:
        if _has_elements(tensor, stepped):
            description.add_piece(tensor_name, slot.piece(tensor))
        elif slot.leads:
            description.add_piece(tensor_name, _counter(tensor, slot))

    # Nobody holds any of an empty weight, so nobody would speak for it alone.
    node = _tree.encode({} if 0 in slot.shape else dict(state), name, sink)
    if slot.leads:
        description.add_value(name, node, Spread.SHARDED if slot.shard else Spread.REPLICATED)


def _counter(tensor: torch.Tensor, slot: Slot) -> Piece:
    if slot.shard is None:
        return Piece(tensor)
    offsets = (0,) * tensor.dim()
    return Piece(tensor, replace(slot.shard, shape=tuple(tensor.shape), offsets=offsets, boxes=()))


def _has_elements(value: object, stepped: Stepped) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.shape == (stepped.size,)
        and value.is_floating_point()
        and value.element_size() >= 2
    )


@dataclass(frozen=True)
class _Reference:
    name: str


def prepare_load(
    offer: Offer,
    destination: Description,
    names: Mapping[Hashable, str],
    stepped: Stepped,
    live: Mapping[str, Any],
) -> Callable[[], dict[str, Any]]:
    """The result gives the flat tensor's state after the read."""
    flats: dict[str, torch.Tensor] = {}
    filled: set[tuple[str, Slot]] = set()
    counters: dict[str, list[Any]] = {}
    for slot in stepped.slots if stepped.size else ():
        name = names[slot.weight]
        state = _tree.decode(
            offer.values.get(name, {}), lambda node, _: _Reference(node["$tensor"])
        )
        for key, value in state.items():
            stored = offer.tensor(value.name) if isinstance(value, _Reference) else None
            if key in _COUNTERS or value is None:
                counters.setdefault(key, []).append(stored.allocate() if stored else value)
                if stored:
                    destination.add_tensor(value.name, counters[key][-1])
                continue
            if not stored or stored.shape != slot.shape or not stored.dtype.is_floating_point:
                raise MismatchError(
                    f"{name}/{key} is not elementwise, so it cannot be cut into this layout's "
                    "shards. Resume on the layout that saved it, or leave the optimizer out with "
                    "load(only=[...])"
                )
            if key not in flats:
                fits = _has_elements(live.get(key), stepped) and live[key].dtype == stored.dtype
                flats[key] = (
                    live[key]
                    if fits
                    else torch.zeros(stepped.size, dtype=stored.dtype, device=stepped.tensor.device)
                )
            destination.add_piece(value.name, slot.piece(flats[key]))
            filled.add((key, slot))

    def finish() -> dict[str, Any]:
        # The engine steps every element, so a weight that had no state has that of zero gradients.
        for key, flat in flats.items():
            for slot in stepped.slots:
                if (key, slot) not in filled:
                    slot.piece(flat).local.zero_()
        first = names[stepped.slots[0].weight]
        return {key: _common(first, key, values) for key, values in counters.items()} | flats

    return finish


def _common(name: str, key: str, values: list[Any]) -> Any:
    if all(value == values[0] for value in values):
        return values[0]
    logger.warning(
        "%s and the weights that this engine steps with it were saved with different values of "
        "'%s', from %s to %s; all take the highest. To keep them apart, resume under DDP or FSDP2",
        *(name, key, float(min(values)), float(max(values))),
    )
    return max(values)
