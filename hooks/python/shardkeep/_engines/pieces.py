"""The terms in which every engine says what a rank holds."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch


class Box(NamedTuple):
    """One of several parts of a global tensor that a local tensor holds.

    Args:
        offsets: Where it begins in the global tensor.
        sizes: Its shape.
        local_offsets: Where it begins in the local tensor.

    Example:
        Box(offsets=(64 + 32 * rank, 0), sizes=(32, 16), local_offsets=(32, 0))
    """

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    local_offsets: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Shard:
    """Where a rank's part lies in a whole tensor.

    Args:
        shape: That of the whole tensor.
        offsets: Where the part begins, if it is a box.
        flat_begin: Or else, where it begins as a run of elements in row-major order.
        replica: This rank's number among those that hold the same part.
        replicas: How many do.
        finds_replicas: In place of those two, has Shardkeep find the ranks that hold the same
            part, and compare their values.
        boxes: With `offsets`, all of its boxes, if the local tensor is not just one.
        replicas_differ: For a strategy that lets its replicas train apart, so that each is saved.

    Example:
        Shard((8, 4), offsets=(2 * rank, 0))
    """

    shape: tuple[int, ...]
    offsets: tuple[int, ...] | None = None
    flat_begin: int = 0
    replica: int = 0
    replicas: int = 1
    finds_replicas: bool = False
    boxes: tuple[Box, ...] = ()
    replicas_differ: bool = False


class Piece(NamedTuple):
    """A rank's part of a tensor.

    Args:
        local: Its memory.
        shard: Where it lies, or None if it is the whole tensor.

    Example:
        Piece(rows, Shard((8, 4), offsets=(2 * rank, 0)))
    """

    local: torch.Tensor
    shard: Shard | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the whole tensor."""
        return self.shard.shape if self.shard else tuple(self.local.shape)

    def parts(self) -> list["Piece"]:
        """The same as pieces of one box or one run each, which are views of this one.

        Example:
            for local, shard in piece.parts():
                print(shard.offsets, local.shape)
        """
        local, shard = self
        if not (shard and shard.boxes):
            return [self]
        local = local.detach()[(None,) * (len(shard.shape) - local.dim())]
        return [
            Piece(local[_slices(at, sizes)], replace(shard, offsets=offsets, boxes=()))
            for offsets, sizes, at in shard.boxes
        ]

    def share_of(self, other: "Piece") -> torch.Tensor:
        """This part of a piece that is whole, or else is this same part.

        Args:
            other: A piece of a tensor of the same shape.

        Example:
            master.local.copy_(master.share_of(weight))
        """
        return other.local if other.shard else self.cut(other.local)

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        """The same part of another tensor of that shape.

        Args:
            whole: That tensor.

        Example:
            piece.local.detach().copy_(piece.cut(pretrained))
        """
        if self.shard is None:
            return whole
        if self.shard.offsets is None:
            return whole.reshape(-1).narrow(0, self.shard.flat_begin, self.local.numel())
        if self.local.numel() == 0:
            return whole.new_empty(self.local.shape)
        if not self.shard.boxes:
            return whole[_slices(self.shard.offsets, self.local.shape)]
        joined = Piece(whole.new_zeros(self.local.shape), self.shard)
        for part in joined.parts():
            part.local.copy_(part.cut(whole))
        return joined.local


def _slices(offsets: tuple[int, ...], sizes: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))


@dataclass(frozen=True, slots=True)
class Slot:
    """One weight's place in a flat tensor that packs several. This rank may have none of it.

    Args:
        weight: Its `Weight.identity`.
        shape: Its whole shape.
        offset: Where its elements begin in the flat tensor.
        count: How many are there.
        shard: Which they are, or None if they are all.

    Example:
        Slot(id(bias), (8,), offset=32, count=4, shard=Shard((8,), flat_begin=4))
    """

    weight: Hashable
    shape: tuple[int, ...]
    offset: int
    count: int
    shard: Shard | None

    @property
    def leads(self) -> bool:
        """Whether this rank speaks for the weight, in what is not cut into elements."""
        if self.shard is None or 0 in self.shape:
            return True
        # The ranks of such a replica read only their own files.
        is_apart = self.shard.replicas_differ and self.shard.replica > 0
        return self.count > 0 and (self.shard.flat_begin == 0 or is_apart)

    def piece(self, flat: torch.Tensor) -> Piece:
        """The weight's part of a tensor that is packed in this way.

        Args:
            flat: That tensor, such as the optimizer's momentum.

        Example:
            momentum = slot.piece(optimizer.state[flat]["exp_avg"])
        """
        run = flat.detach().narrow(0, self.offset, self.count)
        return Piece(run if self.shard else run.view(self.shape), self.shard)


@dataclass(frozen=True, slots=True)
class Stepped:
    """A tensor that an optimizer steps: one weight in its own shape, or flat with `slots`.

    Args:
        tensor: What the optimizer is given.
        weight: Its `Weight.identity`, if it is one weight in its own shape.
        slots: Or else, the weights in it.
        size: If it is flat, its elements at rest. It may be gathered just now.
        is_master: Whether it is a copy of its weights that is wider than they are.
        source: Gives what it is a view of, a cast of which shows in it only after a forward.

    Example:
        Stepped(flat, slots=(weight_slot, bias_slot), size=flat.numel())
    """

    tensor: torch.Tensor
    weight: Hashable = None
    slots: tuple[Slot, ...] = ()
    size: int = 0
    is_master: bool = False
    source: Callable[[], torch.Tensor] | None = None

    @property
    def dtype(self) -> torch.dtype:
        """That which its next step will have."""
        return (self.source() if self.source else self.tensor).dtype

    @property
    def weights(self) -> list[Hashable]:
        """The identities of those in it."""
        return [slot.weight for slot in self.slots] or [self.weight]

    @property
    def is_sharded(self) -> bool:
        """Whether other ranks have other parts of any of them."""
        return any(slot.shard for slot in self.slots)

    def pieces(self) -> dict[Hashable, Piece]:
        """Its part of each, by identity.

        Example:
            piece = stepped.pieces()[weight.identity()]
        """
        pieces = {slot.weight: slot.piece(self.tensor) for slot in self.slots}
        return pieces or {self.weight: Piece(self.tensor.detach())}
