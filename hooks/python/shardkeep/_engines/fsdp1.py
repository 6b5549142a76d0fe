"""FSDP1's shards. Each unit lays its parameters end to end, and a rank keeps one run of that."""

import functools
from collections.abc import Hashable
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FlatParameter, FullyShardedDataParallel

from shardkeep._compat.internals import known_internals
from shardkeep._engines.engine import Engine
from shardkeep._engines.pieces import Piece, Shard, Slot, Stepped
from shardkeep._engines.weights import Getter, Weight
from shardkeep.errors import RefusedError

_GATHERED = ("_full_param_padded", "_full_prec_full_param_padded", "_mp_shard")
_RESHARDING = ("FULL_SHARD", "HYBRID_SHARD")


class Fsdp1(Engine):
    packages = ("torch.distributed",)
    attributes = ("_fsdp_", "_is_fsdp_")

    def __init__(self, name: str, modules: list[nn.Module]) -> None:
        self._name = name
        self._wrappers: list[Any] = [m for m in modules if isinstance(m, FullyShardedDataParallel)]
        self._weights: dict[int, dict[str, Weight]] = {}  # by module
        self._originals: dict[int, Weight] = {}  # by parameter, with use_orig_params
        self._stepped: dict[int, Stepped] = {}  # by tensor
        with known_internals("FSDP1"):
            self._handles = [unit._handle for unit in self._wrappers if unit._handle]
            for unit in self._wrappers:
                if unit._handle:
                    self._add(unit)
            self._identities = self._find_identities()
            sharded = [handle for handle in self._handles if handle.uses_sharded_strategy]
            reshards = any(handle._sharding_strategy.name in _RESHARDING for handle in sharded)
        self.is_sharded = bool(sharded)
        kind = "full_shard" if reshards else "shard_grad_op" if sharded else "no_shard"
        self.distributed_type = f"fsdp1_{kind}"

    @classmethod
    def find(cls, name: str, modules: list[nn.Module]) -> "Fsdp1 | None":
        is_there = any(isinstance(module, FullyShardedDataParallel) for module in modules)
        return cls(name, modules) if is_there else None

    @classmethod
    def find_around(cls, name: str, module: nn.Module) -> list[nn.Module]:
        """Refuses a part of a unit."""
        modules = list(module.modules())
        units = cls.find(name, modules)
        for one in modules:
            managed = units._weights.get(id(one), {}) if units else {}
            for key, value in chain(vars(one).items(), one._parameters.items()):
                is_known = key in managed or (units and id(value) in units._stepped)
                if not is_known and is_flattened(value):
                    raise RefusedError(
                        f"'{name}' is inside an FSDP1 unit, which holds its weights; track the "
                        "FullyShardedDataParallel wrapper itself"
                    )
        return []

    @classmethod
    def holds(cls, parameter: object) -> bool:
        return is_flattened(parameter)

    def is_current(self) -> bool:
        """A unit takes over a parameter that a script has put in the place of one of its own."""
        return self._find_identities() == self._identities

    def weight_names(self, module: nn.Module, names: list[str]) -> list[str]:
        own = self._weights.get(id(module), {})
        parameters = dict(module._parameters.items())
        others = (name for name in names if not self._is_flat(parameters.get(name)))
        return list(dict.fromkeys(chain(own, others)))

    def weight(self, module: nn.Module, name: str, parameter: torch.Tensor | None) -> Weight | None:
        # The second is for one that is tied to a parameter in another unit.
        return self._weights.get(id(module), {}).get(name) or self._originals.get(id(parameter))

    def flat_tensors(self) -> list[Stepped]:
        return list(self._stepped.values())

    def gradients(self) -> list[torch.Tensor]:
        return [h.flat_param.grad for h in self._handles if h.flat_param.grad is not None]

    def compute_dtype(self) -> torch.dtype | None:
        dtype: torch.dtype | None = self._wrappers[0].mixed_precision.param_dtype
        return dtype

    def buffer_dtypes(self) -> dict[str, torch.dtype]:
        return getattr(self._wrappers[0], "_buffer_name_to_orig_dtype", {})

    def after_load(self, is_stale: bool) -> None:
        for handle in self._handles if is_stale else ():
            if hasattr(handle.flat_param, "_full_param_padded") and not handle.needs_unshard():
                handle.reshard(True)
                handle._prefetched = False

    def after_read(self) -> None:
        """Accelerate casts a flat parameter and not its parts, which a forward would copy back."""
        for handle in self._handles:
            flat = handle.flat_param
            is_cast = any(one.dtype != flat.dtype for one in flat._params or ())
            if is_cast and not hasattr(flat, "_local_shard"):
                handle._use_sharded_views()

    def _is_flat(self, tensor: object) -> bool:
        return isinstance(tensor, FlatParameter) and id(tensor) in self._stepped

    def _find_identities(self) -> list[int]:
        flats = [unit._handle.flat_param for unit in self._wrappers if unit._handle]
        return list(map(id, chain(flats, *(flat._params or () for flat in flats))))

    def _add(self, unit: Any) -> None:
        flat = unit._handle.flat_param
        # Until the first forward, the flat parameter itself is the shard.
        shard = functools.partial(getattr, flat, "_local_shard", flat)
        slots = self._slots(unit)
        by_place = {}
        for index, (slot, info) in enumerate(zip(slots, flat._param_infos, strict=True)):
            own = flat._params[index] if flat._params else flat
            weight = _FlatWeight(unit, shard, own, slot, info)
            by_place[id(info.module), info.param_name] = weight
            self._weights.setdefault(id(info.module), {})[info.param_name] = weight
            if flat._params:
                self._originals[id(own)] = weight
            if flat._params and slot.shard:
                alone = Slot(slot.weight, slot.shape, 0, slot.count, slot.shard)
                self._stepped[id(own)] = Stepped(own, slots=(alone,), size=slot.count, source=shard)
            elif flat._params:
                self._stepped[id(own)] = Stepped(own, slot.weight, source=shard)
        for tied in flat._shared_param_infos:
            weight = by_place[id(tied.prim_module), tied.prim_param_name]
            self._weights.setdefault(id(tied.module), {})[tied.param_name] = weight
        self._stepped[id(flat)] = Stepped(flat, slots=slots, size=flat._sharded_size.numel())

    def _slots(self, unit: Any) -> tuple[Slot, ...]:
        flat = unit._handle.flat_param
        replica, replicas = self._replica(unit)
        slots = []
        for index, (shape, place) in enumerate(
            zip(map(tuple, flat._shapes), flat._shard_param_infos, strict=True)
        ):
            if flat._param_extensions[index] is not None or not _is_row_major(flat, index):
                raise RefusedError(
                    f"FSDP1 keeps {flat._fqns[index]} of '{self._name}' in a layout that is not "
                    "supported (channels-last, or tensor-parallel); use FSDP2"
                )
            shard = Shard(shape, None, place.intra_param_start_idx or 0, replica, replicas)
            slots.append(
                Slot(
                    (id(flat), index),
                    shape,
                    place.offset_in_shard or 0,
                    place.numel_in_shard or 0,
                    shard if unit._handle.uses_sharded_strategy else None,
                )
            )
        return tuple(slots)

    def _replica(self, unit: Any) -> tuple[int, int]:
        across = getattr(unit, "_inter_node_pg", None)
        replica, replicas = (0, 1) if across is None else (across.rank(), across.size())
        # A rank serves the others after its process group is destroyed, too.
        if dist.is_initialized() and unit._handle.world_size * replicas != dist.get_world_size():
            raise RefusedError(
                f"'{self._name}' is sharded over only some ranks, which is not supported; shard "
                "it over the whole world size"
            )
        return replica, replicas


class _FlatWeight(Weight):
    def __init__(
        self, unit: Any, shard: Getter, parameter: torch.Tensor, slot: Slot, info: Any
    ) -> None:
        super().__init__(lambda: parameter)
        self._unit = unit
        self._shard = shard
        self._slot = slot
        self._info = info

    def identity(self) -> Hashable:
        return self._slot.weight

    def is_sharded(self) -> bool:
        return self._slot.shard is not None

    def piece(self, name: str) -> Piece:
        flat = self._unit._handle.flat_param
        # In this order: the first forward sets _local_shard, and only then gathers into the data.
        data = flat.data
        piece = self._slot.piece(getattr(flat, "_local_shard", data))
        if flat._params is None or (own := self.tensor().data).data_ptr() == piece.local.data_ptr():
            return piece
        # After `p.data = ...`, FSDP1 copies the new values into the shard in its next forward.
        buffers = (data, flat.data, *(getattr(flat, name, data) for name in _GATHERED))
        is_assigned = all(own.untyped_storage() is not one.untyped_storage() for one in buffers)
        fits = (own.shape, own.dtype) == (piece.local.shape, piece.local.dtype)
        return Piece(own, piece.shard) if is_assigned and fits else piece

    def watched(self) -> torch.Tensor:
        return self.piece("").local

    def holders(self) -> list[Getter]:
        return [self._shard]

    def steady_holders(self) -> list[Getter]:
        # One that has no part in this rank's shard gets a new empty tensor after each pass.
        return [self.tensor] if self._unit._handle.flat_param._params and self._slot.count else []

    def compute_device(self) -> torch.device:
        device: torch.device = self._unit.compute_device
        return device

    def summoned(self) -> torch.Tensor | None:
        if self._unit.training_state.name != "SUMMON_FULL_PARAMS":
            return None
        whole = getattr(self._info.module, self._info.param_name, None)
        return whole if whole is not None and whole.shape == self._slot.shape else None


def _is_row_major(flat: Any, index: int) -> bool:
    layout = torch.empty_strided(flat._shapes[index], flat._strides[index], device="meta")
    return layout.is_contiguous()


def is_flattened(tensor: object) -> bool:
    """Whether it is a part of some unit's flat parameter."""
    return isinstance(tensor, torch.Tensor) and (
        getattr(tensor, "_fsdp_flattened", False) or isinstance(tensor._base, FlatParameter)
    )


def is_idle(module: nn.Module) -> bool:
    """Whether it is an FSDP1 wrapper that is in no forward."""
    wrapper: Any = module
    return isinstance(module, FullyShardedDataParallel) and wrapper.training_state.name == "IDLE"
