"""A model's modules and parameters, as core wants them in order to choose the units."""

import itertools
from collections.abc import Callable
from ctypes import c_int64
from dataclasses import dataclass, field

import torch
from torch import nn

from shardkeep._core.description import check_storable
from shardkeep._engines import wrappers
from shardkeep._engines.own import own_weight
from shardkeep._engines.registry import is_held
from shardkeep._ffi import dtypes, sharding_abi
from shardkeep._ffi.abi import array_of, to_c
from shardkeep.errors import RefusedError


@dataclass
class Entry:
    name: str
    parameter: nn.Parameter
    path: list[str]  # of the innermost module that holds every place
    places: list[tuple[nn.Module, str]] = field(default_factory=list)

    @property
    def shape(self) -> tuple[int, ...]:
        """Also if an earlier call has sharded it."""
        weight = own_weight(self.parameter)
        return weight.slot.shape if weight else tuple(self.parameter.shape)

    @property
    def address(self) -> int | None:
        has_values = not self.parameter.is_meta and self.parameter.numel() > 0
        return self.parameter.data_ptr() if has_values else None


class Outline:
    def __init__(self, root: nn.Module) -> None:
        self._paths: dict[tuple[str, ...], nn.Module] = {
            tuple(filter(None, name.split("."))): module
            for name, module in root.named_modules(remove_duplicate=False)
        }
        self.modules = list(dict.fromkeys(self._paths.values()))
        entries: dict[nn.Parameter, Entry] = {}
        for path, module in self._paths.items():
            for key, parameter in module._parameters.items():
                if parameter is None:
                    continue
                entry = entries.setdefault(
                    parameter, Entry(".".join((*path, key)), parameter, [*path])
                )
                entry.path = _common_start(entry.path, path)
                entry.places.append((module, key))
        self.entries = list(entries.values())
        _refuse_unsupported(root, self.entries)

    def to_c(
        self, is_chosen: Callable[[nn.Module], bool], unit_size: int, dtype: torch.dtype | None
    ) -> sharding_abi.Model:
        numbers = {module: number for number, module in enumerate(self.modules)}
        parents = {module: self._paths[path[:-1]] for path, module in reversed(self._paths.items())}
        modules = [
            sharding_abi.Module(
                flags=(sharding_abi.MODULE_CHOSEN if is_chosen(module) else 0)
                | (0 if _is_called(module, parents[module]) else sharding_abi.MODULE_NO_FORWARD),
                class_name=to_c(type(module).__name__),
                parent=numbers[parents[module]],
            )
            for module in self.modules
        ]
        parameters = [
            sharding_abi.Parameter(
                flags=(sharding_abi.PARAMETER_TRAINABLE if entry.parameter.requires_grad else 0)
                | (
                    sharding_abi.PARAMETER_KEEPS_DTYPE if _has_statistics(entry.places[0][0]) else 0
                ),
                name=to_c(entry.name),
                dtype=dtypes.NAMES[entry.parameter.dtype],
                elements=torch.Size(entry.shape).numel(),
                module=numbers[self._paths[tuple(entry.path)]],
                data=entry.address,
                shape=array_of(c_int64, entry.shape or (0,)),  # never NULL
                ndim=len(entry.shape),
            )
            for entry in self.entries
        ]
        return sharding_abi.Model(
            flags=sharding_abi.MODEL_TRACKS_STRATEGY,
            modules=array_of(sharding_abi.Module, modules),
            module_count=len(modules),
            parameters=array_of(sharding_abi.Parameter, parameters),
            parameter_count=len(parameters),
            unit_size=unit_size,
            compute_dtype=dtype and dtypes.NAMES[dtype],
        )


def _common_start(first: list[str], second: tuple[str, ...]) -> list[str]:
    pairs = zip(first, second, strict=False)
    return [name for name, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]


def _is_called(module: nn.Module, parent: nn.Module) -> bool:
    has_forward = type(module).forward is not nn.Module.forward
    return has_forward and not isinstance(parent, nn.MultiheadAttention)


def _has_statistics(module: nn.Module) -> bool:
    """Batch norm needs its weights in the dtype of its running statistics."""
    return getattr(module, "running_mean", None) is not None


def _refuse_unsupported(root: nn.Module, entries: list[Entry]) -> None:
    engines = (nn.parallel.DistributedDataParallel, torch.distributed.fsdp.FSDPModule)
    if any(isinstance(m, engines) or wrappers.is_deepspeed_engine(m) for m in root.modules()):
        raise RefusedError("another engine has wrapped this model already; track it as it is")
    for entry in entries:
        if is_held(entry.parameter) and not own_weight(entry.parameter):
            raise RefusedError("another engine has sharded this model already; track it as it is")
        if not entry.parameter.is_meta:
            check_storable(entry.name, entry.parameter)
