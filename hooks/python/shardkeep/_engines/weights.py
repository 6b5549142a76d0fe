import weakref
from collections.abc import Callable, Collection, Hashable
from typing import ClassVar

import torch

from shardkeep._engines import dtensor
from shardkeep._engines.pieces import Piece

Getter = Callable[[], torch.Tensor]


class Weight:
    """A parameter that is a plain tensor or a DTensor. Engines that hide theirs subclass this.

    The tensor is behind a function, as scripts and engines put new ones in old places. No method
    issues a collective, and all are safe beside a forward or a backward.
    """

    def __init__(self, get: Getter) -> None:
        self.tensor = get

    def identity(self) -> Hashable:
        """The same under every name of a tied weight."""
        return id(self.tensor())

    def is_sharded(self) -> bool:
        return dtensor.is_sharded(self.tensor())

    def piece(self, name: str) -> Piece:
        return dtensor.piece_of(name, self.tensor())

    def watched(self) -> torch.Tensor:
        """A tensor that shows whether the piece has changed."""
        return self.tensor()

    def holders(self) -> list[Getter]:
        """Of the tensors that the piece is found from. While these stay in place, so does it."""
        return [self.tensor]

    def steady_holders(self) -> list[Getter]:
        """More of them, which give the same tensors until `Holders.forget_all` is called."""
        return []

    def compute_device(self) -> torch.device:
        """Where a forward uses it, which under offload is not where it is kept."""
        return self.piece("").local.device

    def faces(self) -> list[torch.Tensor]:
        """What `parameters()` may give for it."""
        return [self.tensor()]

    def summoned(self) -> torch.Tensor | None:
        """The whole of a sharded weight, while the engine lends it to the script."""
        return None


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
