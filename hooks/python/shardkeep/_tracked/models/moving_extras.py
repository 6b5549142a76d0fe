"""Copies of a model's extra state for its marks, since each rank may have its own."""

import copy
import json
from typing import Any

from torch import Tensor

from shardkeep import _tree
from shardkeep._engines.dtensor import DTensor, local_of
from shardkeep._tracked.changes.samples import samples_of
from shardkeep._tracked.models.extras import EXTRA_STATE, Extras
from shardkeep._tracked.models.structure import ModelStructure
from shardkeep._tracked.slow_copies import CopyTimer

_WATCHED_MARKS = 4
_MOST_BYTES = 64 * 1024  # of a small entry. A larger one that moves may be a converted weight.
_BYTES_OF_A_LEAF = 64


class MovingExtras:
    """All that get_extra_state() gives, and other entries of a state_dict() that are seen to move.

    Those take the whole state_dict() at every mark. The rest of them comes from a caller.
    """

    def __init__(self, name: str, structure: ModelStructure) -> None:
        self._name = name
        self._context = _tree.Context(structure.modules[0])
        self._marks = 0
        self._timer = CopyTimer(f"the extra state of '{name}' may differ between ranks, so it")
        state = Extras(name, structure).read()
        self._modules = {
            key: module
            for key in state
            if key.endswith(EXTRA_STATE)
            and (module := structure.by_prefix.get(key.removesuffix(EXTRA_STATE))) is not None
        }
        self._others = {
            key: self._glance(value)
            for key, value in state.items()
            if key not in self._modules and key not in structure.sparse_buffers and _is_small(value)
        }
        self._moving: set[str] = set()
        # Too large to copy at every mark while they stay as they are.
        self._resting = {
            key: self._glance(state[key]) for key in self._modules if not _is_small(state[key])
        }

    def take(self, structure: ModelStructure) -> dict[str, Any]:
        if not (self._modules or self._others):
            return {}
        # The first marks do more, to learn what moves.
        is_settled = self._marks >= _WATCHED_MARKS
        return (
            self._timer.run(lambda: self._take(structure)) if is_settled else self._take(structure)
        )

    def _take(self, structure: ModelStructure) -> dict[str, Any]:
        taken = {key: module.get_extra_state() for key, module in self._modules.items()}
        self._marks += 1
        if self._moving or (self._others and self._marks <= _WATCHED_MARKS):
            state = Extras(self._name, structure).read()
            for key in state.keys() & self._others.keys() - self._moving:
                if self._glance(state[key]) != self._others[key]:
                    self._moving.add(key)
            taken |= {key: value for key, value in state.items() if key in self._moving}
        for key in list(self._resting) if self._marks <= _WATCHED_MARKS else ():
            if self._glance(taken[key]) != self._resting[key]:
                del self._resting[key]
        resting = {key: taken.pop(key) for key in self._resting}
        # A tensor with a history refuses a deep copy.
        tensors = (one for one in _tree.tensors_in(taken) if not one.is_leaf)
        return resting | copy.deepcopy(taken, {id(one): one.detach().clone() for one in tensors})

    def _glance(self, value: Any) -> str:
        def sample(_: str, tensor: Tensor) -> dict[str, Any]:
            local = local_of(tensor)
            return {"sample": samples_of([local])[0].hex() if local.numel() else ""}

        return json.dumps(_tree.encode(value, self._name, sample, self._context))


def _is_small(value: Any) -> bool:
    leaves = list(_tree.leaves_in(value))
    tensors = [one for one in leaves if isinstance(one, Tensor)]
    is_plain = not any(isinstance(one, DTensor) or one.is_sparse for one in tensors)
    size = _BYTES_OF_A_LEAF * len(leaves) + sum(one.numel() * one.itemsize for one in tensors)
    return is_plain and size <= _MOST_BYTES
