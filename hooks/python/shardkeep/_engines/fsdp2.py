"""FSDP2's shards. A module's own parameters are gathered copies during a forward; these are not."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from shardkeep._engines.internals import known_internals
from shardkeep._engines.weights import Getter, Holders, Weight
from shardkeep._patching import patch

_reading = threading.local()


class Units:
    """The FSDP2 units among some modules."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._units = [module for module in modules if isinstance(module, FSDPModule)]
        self._managed: dict[tuple[int, str], Any] = {}
        self._groups: list[tuple[Any, Any]] = []  # each with its unit's state
        with known_internals("FSDP2", "torch"):
            for unit in self._units:
                _watch_replacements()
                self._add(unit._get_fsdp_state())

    def _add(self, state: Any) -> None:
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
            self._groups.append((state, group))
            for managed in group.fsdp_params:
                info = managed._module_info
                self._managed[id(info.module), info.param_name] = managed
                for module, name in zip(info.shared_modules, info.shared_param_names, strict=True):
                    self._managed[id(module), name] = managed

    def __bool__(self) -> bool:
        return bool(self._managed)

    @property
    def reshards_after_forward(self) -> bool:
        with known_internals("FSDP2", "torch"):
            # By default the outermost unit stops resharding at its first forward.
            return any(
                state._auto_reshard_after_forward or group.post_forward_mesh_info is not None
                for state, group in self._groups
            )

    def weight(self, module: nn.Module, name: str) -> Weight | None:
        managed = self._managed.get((id(module), name))
        return managed and _ManagedWeight(managed)

    def compute_dtype(self) -> torch.dtype | None:
        return next((one.mp_policy.param_dtype for one in self._managed.values()), None)

    def has_unreduced_gradients(self) -> bool:
        # On newer torch the first is a property that only repeats the second.
        return any(
            fields.get("unsharded_accumulated_grad") is not None
            or getattr(fields.get("_unsharded_param"), "grad", None) is not None
            for fields in map(vars, self._managed.values())
        )

    def reshard(self) -> None:
        for unit in self._units:
            unit.reshard()


class _ManagedWeight(Weight):
    def __init__(self, managed: Any) -> None:
        super().__init__(functools.partial(getattr, managed, "sharded_param"))
        self._managed = managed

    def holders(self) -> list[Getter]:
        return []

    def steady_holders(self) -> list[Getter]:
        return [self.tensor]

    def compute_device(self) -> torch.device:
        device: torch.device = self._managed.device
        return device

    def faces(self) -> list[torch.Tensor]:
        return [self.tensor(), getattr(self._managed, "_unsharded_param", self.tensor())]


@contextlib.contextmanager
def reading_shards(weights_of: Callable[[nn.Module], Mapping[str, Weight]]) -> Iterator[None]:
    """On this thread, has an FSDP2 module's state_dict() give its shards without resharding.

    On one rank alone resharding unpairs the next all-gather, and beside a forward it frees weights
    that are in use.
    """
    _install_patches()
    outer, _reading.weights_of = dict(vars(_reading)), weights_of
    try:
        yield
    finally:
        del _reading.weights_of
        vars(_reading).update(outer)


@functools.cache
def _watch_replacements() -> None:
    """This is where FSDP2 takes over the new parameters that a cast or a load has made."""

    def reset(original: Any, managed: Any) -> None:
        before = managed.sharded_param
        try:
            original(managed)
        finally:
            if managed.sharded_param is not before:
                Holders.forget_all()

    patch(FSDPParam, "reset_sharded_param", reset)


@functools.cache
def _install_patches() -> None:
    def to_sharded(original: Any, group: Any) -> None:
        if not hasattr(_reading, "weights_of"):
            original(group)

    def state_dict(unit: Any, *args: Any, **kwargs: Any) -> Any:
        state = super(FSDPModule, unit).state_dict(*args, **kwargs)
        if hasattr(_reading, "weights_of"):
            prefix = kwargs.get("prefix", "")
            for key, weight in _reading.weights_of(unit).items():
                if prefix + key in state:
                    state[prefix + key] = weight.tensor().detach()
        return state

    patch(FSDPParamGroup, "_to_sharded", to_sharded)
    FSDPModule.state_dict = state_dict  # type: ignore[attr-defined]
