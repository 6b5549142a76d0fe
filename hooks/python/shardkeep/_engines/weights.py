from collections.abc import Callable, Hashable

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

    def faces(self) -> list[torch.Tensor]:
        """What `parameters()` may give for it."""
        return [self.tensor()]

    def summoned(self) -> torch.Tensor | None:
        """The whole of a sharded weight, while the engine lends it to the script."""
        return None
