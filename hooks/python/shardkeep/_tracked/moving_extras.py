"""Copies of a model's extra state for its marks, since each rank may have its own."""

import copy
import json
from typing import Any

from torch import Tensor

from shardkeep import _tree
from shardkeep._engines.dtensor import DTensor
from shardkeep._tracked.anatomy import Anatomy
from shardkeep._tracked.changes.samples import samples_of
from shardkeep._tracked.extras import EXTRA_STATE, Extras

_WATCHED_MARKS = 4
_MOST_BYTES = 64 * 1024  # more is a converted weight, and not a rank's own


class MovingExtras:
    """All that get_extra_state() gives, and other entries of a state_dict() that are seen to move.

    Those take the whole state_dict() at every mark. The rest of them comes from a caller.
    """

    def __init__(self, name: str, anatomy: Anatomy) -> None:
        self._name = name
        self._context = _tree.Context(anatomy.modules[0])
        self._marks = 0
        state = Extras(name, anatomy).read()
        self._modules = {
            key: module
            for key in state
            if key.endswith(EXTRA_STATE)
            and (module := anatomy.by_prefix.get(key.removesuffix(EXTRA_STATE))) is not None
        }
        self._others = {
            key: self._glance(value)
            for key, value in state.items()
            if key not in self._modules and key not in anatomy.sparse_buffers and _is_small(value)
        }
        self._moving: set[str] = set()

    def take(self, anatomy: Anatomy) -> dict[str, Any]:
        if not (self._modules or self._others):
            return {}
        taken = {key: module.get_extra_state() for key, module in self._modules.items()}
        self._marks += 1
        if self._moving or (self._others and self._marks <= _WATCHED_MARKS):
            state = Extras(self._name, anatomy).read()
            for key in state.keys() & self._others.keys() - self._moving:
                if self._glance(state[key]) != self._others[key]:
                    self._moving.add(key)
            taken |= {key: value for key, value in state.items() if key in self._moving}
        # A tensor with a history refuses a deep copy.
        tensors = (one for one in _tree.tensors_in(taken) if not one.is_leaf)
        return copy.deepcopy(taken, {id(one): one.detach().clone() for one in tensors})

    def _glance(self, value: Any) -> str:
        def sample(_: str, tensor: Tensor) -> dict[str, Any]:
            return {"sample": samples_of([tensor])[0].hex() if tensor.numel() else ""}

        return json.dumps(_tree.encode(value, self._name, sample, self._context))


def _is_small(value: Any) -> bool:
    tensors = list(_tree.tensors_in(value))
    is_plain = not any(isinstance(one, DTensor) or one.is_sparse for one in tensors)
    return is_plain and sum(one.numel() * one.element_size() for one in tensors) <= _MOST_BYTES
