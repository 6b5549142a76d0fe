import functools
import logging
from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from shardkeep._compat import process_group
from shardkeep._core.description import Description
from shardkeep._core.offer import Offer
from shardkeep._core.spans import Spans
from shardkeep._engines import ddp, wrappers
from shardkeep._engines.pieces import Piece
from shardkeep._engines.registry import ENGINES
from shardkeep._engines.weights import Weight
from shardkeep._ffi.abi import Flag, Kind, Part, Repair, Spread
from shardkeep._tracked.base import (
    Loading,
    Restoration,
    Tracked,
)
from shardkeep._tracked.changes.imprint import words_of_tuple
from shardkeep._tracked.changes.marks import Marks
from shardkeep._tracked.export.layout import Layout
from shardkeep._tracked.export.libraries import LayoutFinder
from shardkeep._tracked.import_notes import Notes
from shardkeep._tracked.memo import DescriptionMemo
from shardkeep._tracked.models.buffers import BufferCopies, KeptBuffers
from shardkeep._tracked.models.extras import EXTRA_STATE, Extras
from shardkeep._tracked.models.fingerprints import Fingerprints
from shardkeep._tracked.models.moving_extras import MovingExtras
from shardkeep._tracked.models.structure import ModelStructure
from shardkeep._tracked.models.weight_notes import WeightNotes
from shardkeep._tracked.models.weights_load import WeightsLoad
from shardkeep._tracked.trees import Reader, add_tree, whole_tree
from shardkeep._tree import Context

logger = logging.getLogger("shardkeep")

_NO_BUFFERS = KeptBuffers({})


class TrackedModel(Tracked):
    """All weights of one that `is_fixed` count as frozen, whether or not they require gradients."""

    def __init__(self, name: str, module: nn.Module, *, is_fixed: bool = False) -> None:
        super().__init__(name)
        self._is_fixed = is_fixed
        self.module = module
        self._around = [one for kind in ENGINES for one in kind.find_around(name, module)]
        # Marks use the last one that was found; all else looks again.
        self.structure = ModelStructure(name, module, self._around)
        self.has_zero_optimizer = False
        self.ddp_wrappers = dict(self.structure.ddp_wrappers)  # by prefix
        trains = any(weight.requires_grad for weight in module.parameters())
        if trains and self.distributed_type == "local" and ddp.rounding_depends_on_buckets():
            around = wrappers.find_ddp_around(module)
            self.ddp_wrappers = {} if around is None else {"": around}
        self.layouts = LayoutFinder(name)
        self._context = Context(self.structure.modules[0])
        self.notes = WeightNotes(name, self.structure)
        self.buffer_copies = BufferCopies()
        self._moving_extras: MovingExtras | None = None
        self._fingerprints: Fingerprints | None = None
        self.exported_submodule: str | None = None  # during an export
        self._memo = DescriptionMemo()
        self._marks = Marks(name, Kind.MODEL)
        self._edits = 0

    def look(self) -> ModelStructure:
        if not self.structure.is_current():
            self.structure = ModelStructure(self.name, self.module, self._around)
            self._memo = DescriptionMemo()
            self.layouts, self._moving_extras = LayoutFinder(self.name), None
        return self.structure

    def keep(self) -> tuple[KeptBuffers, dict[str, Any]]:
        structure, buffers = self.structure, _NO_BUFFERS
        if structure.buffers:
            buffers = self.buffer_copies.take(structure.buffers, structure.buffer_dtypes())
        extras = self._moving_extras = self._moving_extras or MovingExtras(self.name, structure)
        return buffers, extras.take(structure)

    def note_frozen_weights(self) -> None:
        """From now on a save leaves them out, if asked to, only while they are as they are now."""
        rank = process_group.rank_and_ranks()[0]
        self._fingerprints = Fingerprints(self.name, rank, self.structure, self._is_frozen)

    def add_fingerprints(self, description: Description) -> None:
        if self._fingerprints:
            self._fingerprints.add_to(description, self.structure)

    def send_mark(self, state: int) -> None:
        structure, marks = self.structure, self._marks
        marks.result.kept_bytes = self.buffer_copies.bytes_on_host
        holders = structure.sharded_holders.recent()
        if marks.repeat(state, holders):
            return
        marks.send(state, self._spans(structure, True))
        is_one_tuple = holders is structure.sharded_holders.recent()
        if structure.watch.is_steady and is_one_tuple and not self._edits:
            marks.expect_same(holders, words_of_tuple(holders), structure.watch)

    def describe(self, parts: Part, kept: Any) -> Description:
        if Part.STEADY in parts:
            structure = self.look()
            description = self._recall_weights(structure, parts)
        else:
            structure = self.structure
            description = self._start(structure)
        if Part.WATCH in parts:
            description.spans = self._spans(structure, Part.REPLICATED in parts)

        first_names: dict[Hashable, str] = {}
        dtypes = structure.buffer_dtypes()
        buffers, extras = kept
        copies = buffers.unpack(self.name, is_saved=Part.STEADY in parts)
        if buffers.in_place and Part.STEADY in parts:
            description.on_release = functools.partial(buffers.warn_of_moves, self.name)
        for key, get in structure.buffers.items():
            # One that is newer than the mark is only known to a caller.
            name, buffer = f"{self.name}/{key}", copies.get(key, get())
            wanted = (Part.MOVING if key in copies else Part.REPLICATED) in parts
            if (
                wanted
                and not is_lazy(buffer)
                and description.is_first(first_names, name, id(buffer))
            ):
                buffer = buffer.to(dtypes[key]) if key in dtypes else buffer
                description.add_tensor(name, buffer, Spread.LOCAL)
        for key, value in extras.items() if Part.MOVING in parts else ():
            is_removed = (
                key.endswith(EXTRA_STATE)
                and key.removesuffix(EXTRA_STATE) not in structure.by_prefix
            )
            if not is_removed:
                add_tree(description, f"{self.name}/{key}", value, Spread.LOCAL, self._context)
        if Part.REPLICATED in parts:
            for key, value in Extras(self.name, structure).read().items():
                if key not in extras:
                    name = f"{self.name}/{key}"
                    add_tree(description, name, value, Spread.REPLICATED, self._context)
            if layout := self._find_layout(structure):
                layout.add_to(description)
            if self.is_accumulating():
                description.flags |= Flag.ACCUMULATING
        return description

    def is_accumulating(self) -> bool:
        return any(engine.is_accumulating() for engine in self.structure.engines)

    def prepare_load(self, offer: Offer, loading: Loading) -> Restoration:
        structure, notes = self.look(), Notes.of(offer)
        destination = self._start(structure)
        self.notes.refuse_lost_buffers(offer, structure)
        weights = WeightsLoad(structure, offer, destination, self._is_frozen)
        custom, reader = Extras(self.name, structure), Reader(offer, destination)
        extras: dict[str, Callable[[], Any]] = {}
        for key, live in custom.read().items():
            name = f"{self.name}/{key}"
            if name in offer.values or not notes.is_partial:
                destination.add_value(name, None)
            if name in offer.values:
                extras[key] = reader.prepare(name, live, self._context)

        def finish(repairs: Repair) -> None:
            weights.finish(loading)
            for engine in structure.engines:
                engine.after_load(Repair.DROP_GATHERED in repairs)
            custom.load({key: value() for key, value in extras.items()})
            self.buffer_copies.forget()
            self.notes.restore_buffers(offer, structure)
            loading.afterwards.append(
                lambda: self.notes.warn_of_differences(offer, structure, loading)
            )
            if notes.by_hooks:
                logger.warning(
                    "'%s' was imported without weights, so they are not loaded. Load them from "
                    "the imported folder's other files, as the script that saved it did",
                    self.name,
                )

        return Restoration(destination, finish)

    def write(self, pieces: dict[str, torch.Tensor]) -> None:
        """Gives this rank's pieces of some weights new values. For all ranks alike."""
        written = {}
        for key, value in pieces.items():
            weight = self.structure.weights[key]
            local, shard = weight.piece(key)
            local.detach().copy_(value)
            written[weight.identity()] = Piece(value, shard)
        for engine in self.structure.engines:
            engine.follow(written)
            engine.after_load(is_stale=True)
        self._edits += 1
        self._marks.expect_change()

    def assemble(self, offer: Offer, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
        structure = self.structure
        getters = {key: one.tensor for key, one in structure.weights.items()} | structure.buffers
        shaped = (key for key in structure.keys if not is_lazy(getters[key]()))
        state: dict[str, Any] = {key: tensors[f"{self.name}/{key}"] for key in shaped}
        for name, node in offer.values.items():
            if not (key := name.partition("/")[2]).startswith("@"):
                state[key] = whole_tree(node, tensors, self._context)
        return state

    def export_layout(self) -> Layout | None:
        return self._find_layout(self.look())

    @property
    def distributed_type(self) -> str:
        return self._start(self.structure).distributed_type

    def _is_frozen(self, weight: Weight) -> bool:
        return self._is_fixed or not weight.tensor().requires_grad

    def _find_layout(self, structure: ModelStructure) -> Layout | None:
        layout = None if self._is_fixed else self.layouts.find(structure)
        if self.exported_submodule is None:
            return layout
        return (layout or Layout(self.name)).of_submodule(self.exported_submodule)

    def _spans(self, structure: ModelStructure, is_at_rest: bool) -> Spans | None:
        if not structure.sharded:
            return None
        if is_at_rest:
            spans = structure.watch.spans(structure.sharded_holders.recent(), structure.watched)
        else:
            spans = Spans.of(structure.watched())
        if not self._edits:
            return spans
        return spans._replace(writes=spans.writes + self._edits)

    def _recall_weights(self, structure: ModelStructure, parts: Part) -> Description:
        with torch._C.DisableTorchFunction():  # whose check takes longer than the reads
            trained = [tensor.requires_grad for tensor in structure.tensors()]
        is_caller = Part.REPLICATED in parts
        description = self._memo.describe(
            parts,
            (structure, self.distributed_type, trained),
            structure.holders.recent() if is_caller else structure.sharded_holders.read(),
            functools.partial(self._describe_weights, structure, parts),
            is_at_rest=is_caller,
        )
        if is_caller:
            self.notes.add_to(description, structure, trained)
        return description

    def _describe_weights(self, structure: ModelStructure, parts: Part) -> Description:
        description = self._start(structure)
        first_names: dict[Hashable, str] = {}
        for key, weight in structure.weights.items():
            name = f"{self.name}/{key}"
            wanted = (Part.STEADY if weight.is_sharded() else Part.REPLICATED) in parts
            wanted = wanted and not is_lazy(weight.tensor())
            if wanted and description.is_first(first_names, name, weight.identity()):
                description.add_piece(name, weight.piece(name), frozen=self._is_frozen(weight))
        return description

    def _start(self, structure: ModelStructure) -> Description:
        # The first engine that shards, or else the first.
        engine = max(structure.engines, key=attrgetter("is_sharded"), default=None)
        distributed_type = engine.distributed_type if engine else "local"
        if engine and engine.is_sharded:
            flags = Flag.SHARDED
        elif structure.sharded:
            distributed_type, flags = "dtensor", Flag.SHARDED
        elif self.has_zero_optimizer and distributed_type in ("ddp", "local"):
            distributed_type, flags = "zero_redundancy", Flag.SHARDED
        else:
            flags = Flag(0) if engine else Flag.UNWRAPPED
        return Description(self.name, Kind.MODEL, distributed_type, flags)
