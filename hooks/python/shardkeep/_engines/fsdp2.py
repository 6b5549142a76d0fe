"""FSDP2's shards. A module's own parameters are gathered copies during a forward; these are not."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from shardkeep._compat.internals import known_internals
from shardkeep._compat.older_torch import was_told_to_reshard, would_pad_again
from shardkeep._compat.patching import patch
from shardkeep._engines.dtensor import is_sharded
from shardkeep._engines.engine import Engine
from shardkeep._engines.weights import Getter, Holders, Weight

_reading = threading.local()


class Fsdp2(Engine):
    packages = ("torch.distributed",)
    attributes = ("__composable", "_fsdp_", "_is_fsdp_")
    hides_weights = False

    def __init__(self, name: str, modules: list[nn.Module]) -> None:
        self._units = [module for module in modules if isinstance(module, FSDPModule)]
        self._managed: dict[tuple[int, str], Any] = {}
        self._groups: list[tuple[Any, Any]] = []  # each with its unit's state
        with known_internals("FSDP2"):
            _watch_replacements()
            for unit in self._units:
                self._add(unit._get_fsdp_state())
            self.take_over_shards()
            self.is_sharded = any(is_sharded(one.sharded_param) for one in self._managed.values())

    @classmethod
    def find(cls, name: str, modules: list[nn.Module]) -> "Fsdp2 | None":
        found = cls(name, modules) if any(isinstance(one, FSDPModule) for one in modules) else None
        return found if found and found._managed else None

    def _add(self, state: Any) -> None:
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
            self._groups.append((state, group))
            for managed in group.fsdp_params:
                info = managed._module_info
                self._managed[id(info.module), info.param_name] = managed
                for module, name in zip(info.shared_modules, info.shared_param_names, strict=True):
                    self._managed[id(module), name] = managed

    def take_over_shards(self) -> None:
        """Those that were on the meta device. FSDP2 itself would do that at the first forward."""
        for managed in self._managed.values():
            info = managed._module_info
            if (
                managed._sharded_param_data.is_meta
                and not getattr(info.module, info.param_name).is_meta
            ):
                managed.reset_sharded_param()

    @property
    def distributed_type(self) -> str:  # type: ignore[override]
        if not self.is_sharded:
            return "ddp"
        reshards = any(was_told_to_reshard(state, group) for state, group in self._groups)
        return "fsdp2_full_shard" if reshards else "fsdp2_shard_grad_op"

    def weight(self, module: nn.Module, name: str, parameter: torch.Tensor | None) -> Weight | None:
        managed = self._managed.get((id(module), name))
        return managed and _ManagedWeight(managed)

    def compute_dtype(self) -> torch.dtype | None:
        return next((one.mp_policy.param_dtype for one in self._managed.values()), None)

    def is_accumulating(self) -> bool:
        # On newer torch the first is a property that only repeats the second.
        return any(
            fields.get("unsharded_accumulated_grad") is not None
            or getattr(fields.get("_unsharded_param"), "grad", None) is not None
            for fields in map(vars, self._managed.values())
        )

    def after_load(self, is_stale: bool) -> None:
        for unit in self._units if is_stale else ():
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
    outer = getattr(_reading, "weights_of", None)
    try:
        _reading.weights_of = weights_of
        yield
    finally:
        _reading.weights_of = outer  # in one step, since Ctrl-C may fall anywhere


@functools.cache
def _watch_replacements() -> None:
    """This is where FSDP2 takes over the new parameters that a cast or a load has made."""

    def reset(original: Any, managed: Any) -> None:
        if would_pad_again(managed):
            return
        before = managed.sharded_param
        try:
            original(managed)
        finally:
            if managed.sharded_param is not before:
                Holders.forget_all()

    patch("torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam.reset_sharded_param", reset)


@functools.cache
def _install_patches() -> None:
    def to_sharded(original: Any, group: Any) -> None:
        if getattr(_reading, "weights_of", None) is None:
            original(group)

    def state_dict(unit: Any, *args: Any, **kwargs: Any) -> Any:
        state = super(FSDPModule, unit).state_dict(*args, **kwargs)
        if getattr(_reading, "weights_of", None) is not None:
            prefix = kwargs.get("prefix", "")
            for key, weight in _reading.weights_of(unit).items():
                if prefix + key in state:
                    state[prefix + key] = weight.tensor().detach()
        return state

    patch(
        "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup._to_sharded",
        to_sharded,
    )
    FSDPModule.state_dict = state_dict  # type: ignore[attr-defined]
