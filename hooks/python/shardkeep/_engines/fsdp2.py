"""FSDP2's shards. A module's own parameters are gathered copies during a forward; these are not."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from shardkeep._error import Error
from shardkeep._patching import patch

Getter = Callable[[], torch.Tensor]

_reading = threading.local()


class Units:
    """The FSDP2 units among some modules."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._units = [module for module in modules if isinstance(module, FSDPModule)]
        self._managed: dict[tuple[int, str], Any] = {}
        self.reshards_after_forward = False
        try:
            for unit in self._units:
                self._add(unit._get_fsdp_state())
        except AttributeError as error:
            raise Error(
                f"FSDP2's internals in torch {torch.__version__} are not known to this Shardkeep "
                f"({error})"
            ) from error

    def _add(self, state: Any) -> None:
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
            # By default the outermost unit stops resharding at its first forward.
            self.reshards_after_forward |= bool(
                state._auto_reshard_after_forward or group.post_forward_mesh_info is not None
            )
            for managed in group.fsdp_params:
                info = managed._module_info
                self._managed[id(info.module), info.param_name] = managed
                for module, name in zip(info.shared_modules, info.shared_param_names, strict=True):
                    self._managed[id(module), name] = managed

    def __bool__(self) -> bool:
        return bool(self._managed)

    def getter(self, module: nn.Module, name: str) -> Getter | None:
        """A function that gives a parameter's shard at any time, if FSDP2 manages it."""
        managed = self._managed.get((id(module), name))
        return managed and functools.partial(getattr, managed, "sharded_param")

    def has_unreduced_gradients(self) -> bool:
        return any(
            managed.unsharded_accumulated_grad is not None
            or getattr(getattr(managed, "_unsharded_param", None), "grad", None) is not None
            for managed in self._managed.values()
        )

    def reshard(self) -> None:
        for unit in self._units:
            unit.reshard()


@contextlib.contextmanager
def reading_shards(weights_of: Callable[[nn.Module], Mapping[str, Getter]]) -> Iterator[None]:
    """On this thread, has an FSDP2 module's state_dict() give its shards without resharding.

    On one rank alone resharding unpairs the next all-gather, and beside a forward it frees weights
    that are in use.
    """
    _install_patches()
    _reading.weights_of = weights_of
    try:
        yield
    finally:
        del _reading.weights_of


@functools.cache
def _install_patches() -> None:
    def to_sharded(original: Any, group: Any) -> None:
        if not hasattr(_reading, "weights_of"):
            original(group)

    def state_dict(unit: Any, *args: Any, **kwargs: Any) -> Any:
        state = super(FSDPModule, unit).state_dict(*args, **kwargs)
        if hasattr(_reading, "weights_of"):
            prefix = kwargs.get("prefix", "")
            for key, get in _reading.weights_of(unit).items():
                if prefix + key in state:
                    state[prefix + key] = get().detach()
        return state

    patch(FSDPParamGroup, "_to_sharded", to_sharded)
    FSDPModule.state_dict = state_dict  # type: ignore[attr-defined]
