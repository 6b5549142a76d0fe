"""Which of an optimizer's tensors are sharded, and so are sampled at each mark."""

import gc
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardkeep._core.spans import Spans
from shardkeep._engines.pieces import Stepped
from shardkeep._ffi.abi import Kind
from shardkeep._tracked.changes.imprint import words_of_dicts
from shardkeep._tracked.changes.marks import Marks
from shardkeep._tracked.changes.watch import Watch

State = Mapping[Any, Any]  # by parameter


class StateWatch:
    """For one layout. A rank `has_only_its_own` state under ZeRO, and in a pipeline."""

    def __init__(self, name: str, flat_shards: list[Stepped], has_only_its_own: bool) -> None:
        self.flat_shards = flat_shards
        self._masters = [one.tensor for one in flat_shards if one.is_master]
        self._has_only_its_own = has_only_its_own
        self._may_be_sharded = has_only_its_own or bool(flat_shards)
        self._watch = Watch()
        self.marks = Marks(name, Kind.OPTIMIZER)
        self._has_steady_dicts = False

    def has_only_frozen_shards(self) -> bool:
        shards = self.flat_shards
        return bool(shards) and not any(one.size and one.tensor.requires_grad for one in shards)

    def walk(self, state: State) -> Spans:
        """Safe on any thread."""
        return Spans.of(self._sharded(state))

    def send_mark(self, to: int, state: State) -> None:
        self.marks.send(to, self.spans(state))
        if self._watch.is_steady and self._has_steady_dicts and (dicts := words_of_dicts(state)):
            self.marks.expect_same(state, dicts, self._watch)

    def spans(self, state: State) -> Spans | None:
        """The same, on the trainer's thread."""
        if not self._may_be_sharded:
            if not any(issubclass(kind, DTensor) for kind in set(map(type, state))):
                return None
            self._may_be_sharded = True
        # The values of all those dicts, in one call.
        holders = tuple(gc.get_referents(*state.values(), self._masters))

        def choose() -> list[int]:
            """A count of steps may be a new object at every step, and is never watched."""
            states = (one for one in state.values() if isinstance(one, dict))
            counts = [one["step"] for one in states if "step" in one]
            self._has_steady_dicts = all(isinstance(count, torch.Tensor) for count in counts)
            ignored = set(map(id, counts))
            return [index for index, one in enumerate(holders) if id(one) not in ignored]

        return self._watch.spans(holders, lambda: self._sharded(state), choose)

    def _sharded(self, state: State) -> list[torch.Tensor]:
        flat = {id(one.tensor) for one in self.flat_shards}
        return self._masters + [
            value
            for parameter, own in list(state.items())
            if isinstance(parameter, DTensor)
            or id(parameter) in flat
            or (self._has_only_its_own and type(own) is dict)
            for key, value in own.items()
            if key != "step" and (type(value) is DTensor or _has_dense_elements(value))
        ]


def _has_dense_elements(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0 and not value.is_sparse
