"""The terms in which every engine says what a rank holds."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch


@dataclass(frozen=True, slots=True)
class Shard:
    """A box at `offsets`, or else a run of elements in row-major order from `flat_begin`."""

    shape: tuple[int, ...]  # of the global tensor
    offsets: tuple[int, ...] | None = None
    flat_begin: int = 0
    replica: int = 0
    replicas: int = 1


class Piece(NamedTuple):
    local: torch.Tensor
    shard: Shard | None = None  # None if `local` is the whole tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shard.shape if self.shard else tuple(self.local.shape)

    def share_of(self, other: "Piece") -> torch.Tensor:
        """This part of a piece that is whole, or else is this same part."""
        return other.local if other.shard else self.cut(other.local)

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        """The same part of another tensor of that shape."""
        if self.shard is None:
            return whole
        if self.shard.offsets is None:
            return whole.reshape(-1).narrow(0, self.shard.flat_begin, self.local.numel())
        if self.local.numel() == 0:
            return whole.new_empty(self.local.shape)
        spans = zip(self.shard.offsets, self.local.shape, strict=True)
        return whole[tuple(slice(begin, begin + size) for begin, size in spans)]


@dataclass(frozen=True, slots=True)
class Slot:
    """One weight's place in a flat tensor that packs several. This rank may have none of it."""

    weight: Hashable  # its identity
    shape: tuple[int, ...]
    offset: int
    count: int
    shard: Shard | None

    @property
    def leads(self) -> bool:
        """Whether this rank speaks for the weight, in what is not cut into elements."""
        is_empty = 0 in self.shape
        return self.shard is None or is_empty or (self.count > 0 and self.shard.flat_begin == 0)

    def piece(self, flat: torch.Tensor) -> Piece:
        run = flat.detach().narrow(0, self.offset, self.count)
        return Piece(run if self.shard else run.view(self.shape), self.shard)


@dataclass(frozen=True, slots=True)
class Stepped:
    """A tensor that an optimizer steps: one weight in its own shape, or flat with `slots`."""

    tensor: torch.Tensor
    weight: Hashable = None
    slots: tuple[Slot, ...] = ()
    size: int = 0  # if flat. The tensor itself may be gathered just now.
    is_master: bool = False  # a copy of its weights that is wider than they are
    # What it is a view of. A cast of that shows in it only after the next forward.
    source: Callable[[], torch.Tensor] | None = None

    @property
    def dtype(self) -> torch.dtype:
        return (self.source() if self.source else self.tensor).dtype

    @property
    def weights(self) -> list[Hashable]:
        return [slot.weight for slot in self.slots] or [self.weight]

    @property
    def is_sharded(self) -> bool:
        return any(slot.shard for slot in self.slots)

    def pieces(self) -> dict[Hashable, Piece]:
        pieces = {slot.weight: slot.piece(self.tensor) for slot in self.slots}
        return pieces or {self.weight: Piece(self.tensor.detach())}
