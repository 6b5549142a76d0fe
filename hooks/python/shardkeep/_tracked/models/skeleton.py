"""A copy of a model's modules, of their own classes, with no engine in it and other weights."""

import collections
import copy
import enum
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _WrappedHook

from shardkeep._engines import wrappers
from shardkeep._engines.dtensor import local_of
from shardkeep._engines.engine import Engine
from shardkeep._engines.registry import BUILT_IN
from shardkeep._tracked.models.by_module import ByModule
from shardkeep._tracked.models.redirection import Redirection
from shardkeep._tracked.models.structure import ModelStructure

# Besides those of the engines.
_FOREIGN_ATTRIBUTES = ("_compiled_call_impl", "_is_accelerate_prepared", "_orig_mod")
# A model's code changes these in place. On some CPUs bitsandbytes repacks its scales in a forward.
_SETTINGS = ("config", "generation_config", "quant_state")
_ENTRANCES = ("forward", "_forward_hooks", "_forward_pre_hooks")
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
CONTAINERS = (list, set, dict, collections.OrderedDict)


class Skeleton:
    """Changing the copy leaves the model alone: it has its own buffers, containers and config.

    `weight` takes the key that a weight is stored under, and is asked once for each. One that
    `stands_in` for the model has the live buffers, so that what its code writes there stays.
    """

    def __init__(
        self,
        structure: ModelStructure,
        root: nn.Module,
        weight: Callable[[str], torch.Tensor],
        *,
        stands_in: bool = False,
    ) -> None:
        self._structure = structure
        self._stands_in = stands_in
        self._weight = functools.cache(weight)
        # Another's engine is trusted only with the models that it holds.
        kinds: list[type[Engine]] = [*BUILT_IN, *map(type, structure.engines)]
        packages = sum((kind.packages for kind in kinds), ())
        self._packages = tuple(f"{package}." for package in packages)
        self._attributes = sum((kind.attributes for kind in kinds), _FOREIGN_ATTRIBUTES)
        self._shared: dict[int, Any] = {}  # copies of buffers and configs
        self.copies: ByModule[nn.Module] = ByModule()
        self.root = self._allocate(root)
        # Made first and filled later, since a hook's closure may hold one too.
        self._containers = {
            id(value): type(value)()
            for live in self.copies
            for name, value in vars(live).items()
            if type(value) in CONTAINERS and name not in _OF_EVERY_MODULE
            if not name.startswith(self._attributes)
        }
        self._redirect = Redirection(self.copies, self._containers)
        for live, twin in self.copies.items():
            self._fill(live, twin)

    def _allocate(self, module: nn.Module) -> nn.Module:
        bare = wrappers.layers(module)[-1]
        if bare not in self.copies:
            twin: nn.Module = object.__new__(wrappers.bare_class(bare))
            self.copies[bare] = twin
            vars(twin)["_modules"] = {
                key: None if child is None else self._allocate(child)
                for key, child in bare._modules.items()
            }
        return self.copies[bare]

    def _fill(self, live: nn.Module, twin: Any) -> None:
        weights = {
            name: self._weight(self._structure.first_keys[weight.identity()])
            for name, weight in self._structure.own_weights[live].items()
        }
        state = vars(twin)
        state["_buffers"] = {
            name: weights.pop(name) if name in weights else self._copy_buffer(buffer)
            for name, buffer in live._buffers.items()
        }
        state["_parameters"] = weights | {k: None for k, p in live._parameters.items() if p is None}
        for name, value in vars(live).items():
            is_dropped = name in weights or name.startswith(self._attributes)
            if name not in state and not is_dropped and not _is_from(value, self._packages):
                state[name] = self._copy_attribute(name, value, twin)
        # A wrapper that is a closure cannot be turned away from the live module.
        if "_original_forward" in state and isinstance(state.get("forward"), types.FunctionType):
            state["forward"] = state.pop("_original_forward")
        for engine in self._structure.engines:
            engine.adapt_copy(twin)

    def _copy_buffer(self, buffer: torch.Tensor | None) -> torch.Tensor | None:
        if buffer is not None and id(buffer) not in self._shared:
            own = local_of(buffer).detach()
            self._shared[id(buffer)] = own if self._stands_in else own.clone()
        return self._shared.get(id(buffer))

    def _copy_attribute(self, name: str, value: Any, twin: nn.Module) -> Any:
        if name in _SETTINGS:
            if id(value) not in self._shared:
                config = self._shared[id(value)] = copy.copy(value)
                # With it, transformers' save_pretrained() ends in a barrier.
                if getattr(config, "distributed_config", None) is not None:
                    config.distributed_config = None
            return self._shared[id(value)]
        if type(value) not in CONTAINERS:
            return self._redirect.of_item(value)
        own = self._containers.get(id(value), type(value)())
        if not value or own:
            return own
        if isinstance(value, set):
            own.update(value)
        elif isinstance(value, list):
            own += map(self._redirect.of_item, value)
        else:
            own.update(
                (
                    key,
                    _WrappedHook(item.hook, twin)
                    if _takes_module(item)
                    else self._redirect.of_item(item),
                )
                for key, item in value.items()
                if not _is_from(item, self._packages)
            )
        return own

    def may_reach_live_modules(self) -> bool:
        """Through code or objects that the script has put on its modules."""
        return any(
            bool(value) if name in _ENTRANCES else name not in _SETTINGS and _is_an_object(value)
            for twin in self.copies.values()
            for name, value in vars(twin).items()
        )


def placeholder(structure: ModelStructure, key: str) -> torch.Tensor:
    """A weight of the whole shape, with no memory."""
    piece = structure.weights[key].piece(key)
    empty = torch.empty(piece.shape, dtype=piece.local.dtype, device="meta")
    return nn.Parameter(empty, requires_grad=False)


def _is_an_object(value: object) -> bool:
    is_data = isinstance(value, torch.Tensor | enum.Enum) or callable(value)
    return not is_data and bool(getattr(value, "__dict__", None))


def _takes_module(hook: object) -> bool:
    return isinstance(hook, _WrappedHook) and hook.with_module


def _is_from(value: Any, packages: tuple[str, ...]) -> bool:
    if isinstance(value, _WrappedHook):
        return _is_from(value.hook, packages)
    if isinstance(value, functools.partial):
        return _is_from(value.func, packages)
    homes = [type(value).__module__]
    if isinstance(value, types.FunctionType | types.MethodType | type):
        # functools.wraps changes the first, and a decorator the second.
        homes = [value.__module__, getattr(value, "__globals__", {}).get("__name__", "")]
    return any(f"{home}.".startswith(packages) for home in homes)
