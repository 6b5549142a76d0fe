"""What a model's own state_dict() has besides parameters and buffers."""

import contextlib
import functools
import inspect
from itertools import chain, repeat
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from shardkeep._engines import fsdp2, wrappers
from shardkeep._engines.dtensor import local_of
from shardkeep._tracked.models.scales import Scales
from shardkeep._tracked.models.skeleton import Skeleton, placeholder
from shardkeep._tracked.models.structure import ModelStructure
from shardkeep.errors import RefusedError

EXTRA_STATE = "_extra_state"
_METHODS = attrgetter("state_dict", "load_state_dict", "_save_to_state_dict", "get_extra_state")
_HOOKS = attrgetter(
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


def reading_safely(name: str) -> contextlib.AbstractContextManager[None]:
    """In it, a state_dict() is safe on one rank and beside a forward."""
    return fsdp2.reading_shards(lambda unit: ModelStructure(name, unit).weights)


def read_state_dict(name: str, stateful: Any) -> Any:
    with reading_safely(name):
        return stateful.state_dict()


class Extras:
    """Empty, and free, for a model that leaves its state_dict to torch."""

    def __init__(self, name: str, structure: ModelStructure) -> None:
        self._name = name
        self._structure = structure
        self._is_custom = is_any_custom(structure.modules)
        self.scales = Scales(structure.by_prefix if self._is_custom else {})

    def read(self) -> dict[str, Any]:
        sparse = {
            key: one._buffers[name] for key, (one, name) in self._structure.sparse_buffers.items()
        }
        return self._read_custom() | self.scales.read() | sparse if self._is_custom else sparse

    def _read_custom(self) -> dict[str, Any]:
        if self._structure.hides_weights:
            return self._read_without_weights()
        state, known = self._state_dict(), set(self._structure.keys)
        keys = {key: wrappers.bare_key(key) for key in self._others(state)}
        return {bare: state[key] for key, bare in keys.items() if bare not in known}

    def load(self, extras: dict[str, Any]) -> None:
        """Runs the model's own loading code, on the weights that are in place already."""
        for key, (module, name) in self._structure.sparse_buffers.items():
            if key in extras:
                module._buffers[name] = extras.pop(key).to(module.get_buffer(name).device)
        self.scales.load(extras)
        extras = {key: value for key, value in extras.items() if not self.scales.has(key)}
        if self._structure.hides_weights:
            for key, value in extras.items():
                self._structure.by_prefix[key.removesuffix(EXTRA_STATE)].set_extra_state(value)
        if not self._is_custom or self._structure.hides_weights:
            return
        state = self._state_dict()
        others = self._others(state)
        # A tensor that is not the model's own may be a weight that it narrows when it saves, and
        # loading that would lose bits.
        converts = any(isinstance(state[key], torch.Tensor) for key in others)
        weights = [
            local_of(w.tensor()).detach() for w in self._structure.weights.values() if converts
        ]
        exact = [weight.clone() for weight in weights]

        state.update({key: extras.get(wrappers.bare_key(key), state[key]) for key in others})
        load = self._structure.modules[0].load_state_dict
        # The keys are matched already, and a model may leave some out, as adapters do.
        takes_strict = {"strict", "kwargs"} & inspect.signature(load).parameters.keys()
        load(state, **({"strict": False} if takes_strict else {}))
        for weight, bits in zip(weights, exact, strict=True):
            weight.copy_(bits)

    def _read_without_weights(self) -> dict[str, Any]:
        """The engine's own state_dict() would gather, so the model's code runs on a skeleton."""
        structure = self._structure
        copy = Skeleton(
            structure, structure.modules[0], functools.partial(placeholder, structure)
        ).root
        extras = {
            key: value
            for key, value in copy.state_dict().items()
            if key not in structure.weights
            and key not in structure.buffers
            and key not in structure.sparse_buffers
            and not getattr(value, "is_meta", False)
        }
        for key in extras:
            if (
                not key.endswith(EXTRA_STATE)
                or key.removesuffix(EXTRA_STATE) not in structure.by_prefix
            ):
                raise RefusedError(
                    f"state_dict() of '{self._name}' adds {key}, which cannot be loaded back under "
                    "FSDP1, ZeRO stage 3 or keeper.shard; use a buffer, or get_extra_state()"
                )
        return extras

    def _state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = read_state_dict(self._name, self._structure.modules[0])
        return state

    def _others(self, state: dict[str, Any]) -> list[str]:
        """The keys whose values are not the model's own tensors, under whatever name."""
        getters = {
            key: w.tensor for key, w in self._structure.weights.items()
        } | self._structure.buffers
        own = {local_of(get()).data_ptr() for get in getters.values() if not is_lazy(get())}
        return [
            key
            for key, value in state.items()
            if not is_lazy(value)
            if not isinstance(value, torch.Tensor)
            or value.layout != torch.strided
            or local_of(value).data_ptr() not in own
            or (value.numel() == 0 and wrappers.bare_key(key) not in getters)
        ]


def is_any_custom(modules: list[nn.Module]) -> bool:
    if set(map(_METHODS, set(map(type, modules)))) - {_METHODS(nn.Module)}:
        return True
    registries = filter(None, chain.from_iterable(map(_HOOKS, modules)))
    hooks = list(chain.from_iterable(map(dict.values, registries)))
    functions = map(getattr, hooks, repeat("hook"), hooks)
    homes = set(map(getattr, functions, repeat("__module__"), repeat("")))
    # torch's own hooks are for its wrappers, and for files of older versions.
    return not all(str(home).startswith(("torch.", "shardkeep.")) for home in homes)
