import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import ClassVar

import torch

from shardkeep._engines import dtensor
from shardkeep._engines.pieces import Piece, Shard, Slot, Stepped

Getter = Callable[[], torch.Tensor]


class Weight:
    """A parameter that is a plain tensor or a DTensor. Engines that hide theirs subclass this.

    No method issues a collective, and all are safe beside a forward or a backward.

    Args:
        get: Gives the parameter. Scripts and engines put new ones in old places.

    Example:
        class Wrapped(Weight):
            def piece(self, name):
                return Piece(self.tensor().inner)
    """

    def __init__(self, get: Getter) -> None:
        self.tensor = get

    def identity(self) -> Hashable:
        """The same under every name of a tied weight.

        Example:
            def identity(self):
                return self.tensor().weight_id
        """
        return id(self.tensor())

    def is_sharded(self) -> bool:
        """Whether other ranks have other parts of it.

        Example:
            def is_sharded(self):
                return True
        """
        return dtensor.is_sharded(self.tensor())

    def piece(self, name: str) -> Piece:
        """This rank's part, which a save reads and a load fills in place.

        Args:
            name: The weight's name, for errors.

        Example:
            def piece(self, name):
                tensor = self.tensor()
                return Piece(tensor.part, Shard(tensor.whole_shape, flat_begin=tensor.begin))
        """
        return dtensor.piece_of(name, self.tensor())

    def watched(self) -> torch.Tensor:
        """A tensor that shows whether the piece has changed.

        Example:
            def watched(self):
                return self.tensor().part
        """
        return self.tensor()

    def holders(self) -> list[Getter]:
        """Of the tensors that the piece is found from. While these stay in place, so does it.

        Example:
            def holders(self):
                return [lambda: self.tensor().part]
        """
        return [self.tensor]

    def steady_holders(self) -> list[Getter]:
        """More of them, which always give the same tensors, and so are not asked at each step.

        Example:
            def steady_holders(self):
                return [lambda: self.unit.flat]
        """
        return []

    def compute_device(self) -> torch.device:
        """Where a forward uses it, which under offload is not where it is kept.

        Example:
            def compute_device(self):
                return torch.device("cuda")
        """
        return self.piece("").local.device

    def faces(self) -> list[torch.Tensor]:
        """What `parameters()` may give for it.

        Example:
            def faces(self):
                return [self.sharded, self.gathered]
        """
        return [self.tensor()]

    def summoned(self) -> torch.Tensor | None:
        """The whole of a sharded weight, while the engine lends it to the script.

        Example:
            def summoned(self):
                return self.gathered if self.unit.is_gathered else None
        """
        return None

    def stepped(self) -> Stepped | None:
        """How its optimizer's state is cut, unless the parameter is whole or a DTensor.

        Example:
            def stepped(self):
                part, shard = self.piece("")
                slot = Slot(self.identity(), shard.shape, 0, len(part), shard)
                return Stepped(self.tensor(), slots=(slot,), size=len(part))
        """
        return None


class FlatWeight(Weight):
    """A weight of which the parameter is a run of elements, in row-major order.

    Args:
        parameter: This rank's run, with one dimension and no padding.
        shape: That of the whole weight.
        begin: The index of the run's first element.

    Example:
        FlatWeight(module.weight, (768, 768), begin=rank * module.weight.numel())
    """

    def __init__(self, parameter: torch.Tensor, shape: Sequence[int], begin: int) -> None:
        super().__init__(lambda: parameter)
        self._shard = Shard(tuple(shape), flat_begin=begin)

    def is_sharded(self) -> bool:
        return True

    def piece(self, name: str) -> Piece:
        return Piece(self.tensor(), self._shard)

    def stepped(self) -> Stepped:
        count = self.tensor().numel()
        slot = Slot(self.identity(), self._shard.shape, 0, count, self._shard)
        return Stepped(self.tensor(), slots=(slot,), size=count)


class Holders:
    """Those of some weights."""

    _all: ClassVar[weakref.WeakSet["Holders"]] = weakref.WeakSet()

    def __init__(self, weights: Collection[Weight]) -> None:
        self._steady = list(dict.fromkeys(get for one in weights for get in one.steady_holders()))
        self._others = list(dict.fromkeys(get for one in weights for get in one.holders()))
        self._known: tuple[torch.Tensor, ...] | None = None
        self._all.add(self)

    @classmethod
    def forget_all(cls) -> None:
        """For an engine that has replaced its steady holders after all."""
        for one in list(cls._all):
            one._known = None

    def read(self) -> tuple[torch.Tensor, ...]:
        return tuple([get() for get in self._steady + self._others])

    def recent(self) -> tuple[torch.Tensor, ...]:
        """The same, for the trainer's thread. At every step, it has no time to ask each weight."""
        if self._known is None:
            self._known = tuple([get() for get in self._steady])
        if not self._others:
            return self._known
        return (*self._known, *[get() for get in self._others])
