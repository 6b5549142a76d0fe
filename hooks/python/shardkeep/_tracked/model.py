import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardkeep._abi import Flag, Kind, Part, Repair, Spread
from shardkeep._description import Description
from shardkeep._engines import ddp, wrappers
from shardkeep._engines.dtensor import is_sharded, local_of, shard_of
from shardkeep._offer import Offer
from shardkeep._tracked.anatomy import Anatomy
from shardkeep._tracked.base import Restoration, Tracked, add_tree, prepare_tree, whole_tree
from shardkeep._tracked.buffers import BufferCopies
from shardkeep._tracked.extras import Extras

logger = logging.getLogger("shardkeep")


class TrackedModel(Tracked):
    def __init__(self, name: str, module: nn.Module) -> None:
        super().__init__(name)
        self.module = module
        # Marks use the last one that was found; all else looks afresh.
        self.anatomy = Anatomy(name, module)
        self.has_zero_optimizer = False
        self.ddp_wrappers = dict(self.anatomy.ddp_wrappers)  # by prefix
        trains = any(weight.requires_grad for weight in module.parameters())
        if trains and self.distributed_type == "local" and ddp.rounding_depends_on_buckets():
            around = wrappers.find_ddp_around(module)
            self.ddp_wrappers = {} if around is None else {"": around}
        self._buffer_copies = BufferCopies()

    def look(self) -> Anatomy:
        self.anatomy = Anatomy(self.name, self.module)
        return self.anatomy

    def keep(self) -> dict[str, torch.Tensor]:
        return self._buffer_copies.take(self.anatomy.buffers)

    def describe(self, parts: Part, kept: Any) -> Description:
        anatomy = self.look() if Part.STEADY in parts else self.anatomy
        description = self._start(anatomy)
        if Part.WATCH in parts:
            description.watch(get() for get in anatomy.sharded)
        if parts == Part.WATCH:
            return description

        first_names: dict[int, str] = {}
        for key in anatomy.keys:
            if key in anatomy.weights:
                tensor, spread = anatomy.weights[key](), Spread.REPLICATED
                wanted = (Part.STEADY if is_sharded(tensor) else Part.REPLICATED) in parts
            else:
                # One that is newer than the mark is only known to a caller.
                tensor, spread = kept.get(key, anatomy.buffers[key]()), Spread.LOCAL
                wanted = (Part.MOVING if key in kept else Part.REPLICATED) in parts
            if wanted and self._is_first(description, first_names, key, tensor):
                frozen = key in anatomy.weights and not tensor.requires_grad
                description.add_tensor(f"{self.name}/{key}", tensor, spread, frozen=frozen)
        if Part.REPLICATED in parts:
            for key, value in Extras(self.name, anatomy).read().items():
                add_tree(description, f"{self.name}/{key}", value, Spread.REPLICATED)
            if anatomy.units.has_unreduced_gradients():
                description.flags |= Flag.ACCUMULATING
        return description

    def prepare_load(self, offer: Offer) -> Restoration:
        anatomy = self.look()
        destination = self._start(anatomy)
        casts: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        grown: list[tuple[torch.Tensor, torch.Tensor]] = []
        first_names: dict[int, str] = {}
        for key, get in (anatomy.weights | anatomy.buffers).items():
            name, tensor = f"{self.name}/{key}", get()
            if not self._is_first(destination, first_names, key, tensor):
                continue
            local, stored = local_of(tensor), offer.find(name)
            if stored and key in anatomy.placeholders and stored.shape != local.shape:
                local = stored.allocate()
                grown.append((tensor, local))
            elif stored and stored.dtype != local.dtype and _is_castable(stored.dtype, local.dtype):
                casts[key] = local, torch.empty_like(local, dtype=stored.dtype)
                local = casts[key][1]
            destination.add_tensor(name, local, shard=shard_of(name, tensor))

        custom = Extras(self.name, anatomy)
        extras: dict[str, Callable[[], Any]] = {}
        for key, live in custom.read().items():
            name = f"{self.name}/{key}"
            destination.add_value(name, None)
            if name in offer.values:
                extras[key] = prepare_tree(offer, destination, name, live)

        def finish(repairs: Repair) -> None:
            self._cast(casts)
            for buffer, content in grown:
                buffer.data = content
            if Repair.DROP_GATHERED in repairs:
                anatomy.units.reshard()
            custom.load({key: value() for key, value in extras.items()})
            self._buffer_copies.forget()

        return Restoration(destination, finish)

    def assemble(self, offer: Offer, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
        state: dict[str, Any] = {key: tensors[f"{self.name}/{key}"] for key in self.anatomy.keys}
        for name, node in offer.values.items():
            state[name.partition("/")[2]] = whole_tree(node, tensors)
        return state

    def config_json(self) -> str | None:
        bare = wrappers.layers(self.module)[-1]
        # diffusers' models write their own; transformers' leave it to their config.
        for holder in (bare, getattr(bare, "config", None)):
            to_json = getattr(holder, "to_json_string", None)
            if callable(to_json):
                return str(to_json())
        return None

    def _start(self, anatomy: Anatomy) -> Description:
        if anatomy.sharded and not anatomy.units:
            distributed_type = "dtensor"
        elif anatomy.sharded:
            resharding = anatomy.units.reshards_after_forward
            distributed_type = "fsdp2_full_shard" if resharding else "fsdp2_shard_grad_op"
        elif self.has_zero_optimizer:
            distributed_type = "zero_redundancy"
        elif anatomy.ddp_wrappers or anatomy.units:
            distributed_type = "ddp"
        else:
            return Description(self.name, Kind.MODEL, "local", Flag.UNWRAPPED)
        sharded = anatomy.sharded or self.has_zero_optimizer
        return Description(self.name, Kind.MODEL, distributed_type, Flag.SHARDED if sharded else 0)

    @property
    def distributed_type(self) -> str:
        return self._start(self.anatomy).distributed_type

    def _is_first(
        self, description: Description, first_names: dict[int, str], key: str, tensor: torch.Tensor
    ) -> bool:
        """If the tensor was met under another name, adds this one as an alias."""
        name = f"{self.name}/{key}"
        first = first_names.setdefault(id(tensor), name)
        if first != name:
            description.aliases.append((name, first))
        return first == name

    def _cast(self, casts: dict[str, tuple[torch.Tensor, torch.Tensor]]) -> None:
        for live, stored in casts.values():
            live.detach().copy_(stored)
        if casts:
            key, (live, stored) = next(iter(casts.items()))
            logger.warning(
                "%d tensors of '%s' were saved in another dtype and were cast, such as %s from "
                "%s to %s",
                *(len(casts), self.name, key, stored.dtype, live.dtype),
            )


def _is_castable(stored: torch.dtype, live: torch.dtype) -> bool:
    # Narrower floats are of no use without their scales.
    return all(dtype.is_floating_point and dtype.itemsize >= 2 for dtype in (stored, live))
