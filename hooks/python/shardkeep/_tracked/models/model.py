import contextlib
import functools
import logging
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from shardkeep._compat import process_group
from shardkeep._core.description import Description
from shardkeep._core.names import list_some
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
from shardkeep._tracked.models import meta, naming, outlines, traced_stages
from shardkeep._tracked.models.buffers import BufferCopies, KeptBuffers
from shardkeep._tracked.models.extras import EXTRA_STATE, Extras
from shardkeep._tracked.models.fingerprints import Fingerprints
from shardkeep._tracked.models.grown import Grown
from shardkeep._tracked.models.moving_extras import MovingExtras
from shardkeep._tracked.models.naming import Stage
from shardkeep._tracked.models.structure import ModelStructure
from shardkeep._tracked.models.weight_notes import WeightNotes
from shardkeep._tracked.models.weights_load import WeightsLoad
from shardkeep._tracked.pretrained import loading as pretrained
from shardkeep._tracked.trees import Reader, add_tree, whole_tree
from shardkeep._tree import Context
from shardkeep.errors import RefusedError

logger = logging.getLogger("shardkeep")

_NO_BUFFERS = KeptBuffers({})
_looked_at: ContextVar[set["TrackedModel"] | None] = ContextVar("looked_at", default=None)


@contextlib.contextmanager
def looking_once() -> Iterator[None]:
    """In it, an optimizer is described by the structure that was just found for its model."""
    token = _looked_at.set(set())
    try:
        yield
    finally:
        _looked_at.reset(token)


class TrackedModel(Tracked):
    """All weights of one that `is_fixed` count as frozen, whether or not they require gradients."""

    def __init__(
        self, name: str, module: nn.Module, *, is_fixed: bool = False, stage: Stage | None = None
    ) -> None:
        super().__init__(name)
        self._stage = stage
        self._is_placed = stage is not None  # its names in the whole are known
        self.is_found_split: Callable[[str], bool] = lambda name: False  # by core
        self.may_be_on_meta = False  # until a load
        self._is_fixed = is_fixed
        self.module = module
        self._around = [one for kind in ENGINES for one in kind.find_around(name, module)]
        # Marks use the last one that was found; all else looks again.
        self.structure = ModelStructure(name, module, self._around, stage)
        if stage:
            _refuse_unknown_paths(name, stage, self.structure)
        if traced_stages.is_traced(module) and (stage or module in naming.in_pipelines):
            traced_stages.refuse_unused_weights(name, module)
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
        self._edits: torch.Tensor | None = None  # how many `write` has made, once it has made one
        self._whole: tuple[ModelStructure, ModelStructure | None] | None = None

    def look(self) -> ModelStructure:
        if (looked_at := _looked_at.get()) is not None:
            if self in looked_at:
                return self.structure
            looked_at.add(self)
        is_now_split = not (self._stage or self.structure.is_split) and (
            self.module in naming.in_pipelines or self.is_found_split(self.name)
        )
        if is_now_split:
            self._stage = Stage(self.module)
        if is_now_split or not self.structure.is_current():
            self.structure.declare_again()
            self._look_anew()
        return self.structure

    def _look_anew(self) -> None:
        self.structure = ModelStructure(self.name, self.module, self._around, self._stage)
        self._memo = DescriptionMemo()
        self.layouts, self._moving_extras = LayoutFinder(self.name), None

    def follow(self, original: "TrackedModel") -> None:
        """If it has a copy of that split model, as an EMA has, it is split in the same way."""
        if self._is_placed or not (theirs := original.look()).is_split:
            return
        own = self.look()
        if own.declarations or (prefix := theirs.find_copy_in(own)) is None:
            return
        self._is_placed = True
        theirs.declare_in(own, prefix)
        self._stage = theirs.stage._moved(self.module, prefix)
        self._look_anew()

    def keep(self) -> tuple[KeptBuffers, dict[str, Any]]:
        structure, buffers = self.structure, _NO_BUFFERS
        if structure.buffers:
            buffers = self.buffer_copies.take(structure.buffers, structure.buffer_dtypes())
        extras = self._moving_extras = self._moving_extras or MovingExtras(self.name, structure)
        return buffers, extras.take(structure)

    def note_frozen_weights(self) -> None:
        """From now on a save leaves them out, if asked to, only while they are as they are now."""
        rank = process_group.rank_and_ranks()[0]
        self._fingerprints = Fingerprints(self.name, rank, self.structure, self._may_be_left_out)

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
        if structure.watch.is_steady and is_one_tuple and self._edits is None:
            marks.expect_same(holders, words_of_tuple(holders), structure.watch)

    def describe_mark(self) -> Description:
        return Description(self.name, Kind.MODEL, spans=self._spans(self.structure, True))

    def describe(self, parts: Part, kept: Any) -> Description:
        structure = self.look() if Part.STEADY in parts else self.structure
        is_caller = Part.REPLICATED in parts
        # No caller has the other parts of a split model.
        gives_all = is_caller or (structure.is_split and Part.STEADY in parts)
        # First, since it may bring the weights into the form in which they are saved.
        custom = Extras(self.name, structure).read() if gives_all else {}
        if Part.STEADY in parts:
            description = self._recall_weights(structure, parts)
            description.names_hash = structure.names_hash
            if structure.is_traced:
                description.add_value(f"{self.name}/{traced_stages.NOTE}", True)
        else:
            description = self._start(structure)
        if Part.WATCH in parts:
            description.spans = self._spans(structure, is_caller)
        if Part.OUTLINE in parts:
            outlines.add_to(description, structure)
        buffers, extras = kept
        self._add_buffers(description, structure, buffers, parts, gives_all)
        for key, value in extras.items() if Part.MOVING in parts else ():
            is_removed = (
                key.endswith(EXTRA_STATE)
                and key.removesuffix(EXTRA_STATE) not in structure.by_prefix
            )
            if not is_removed:
                add_tree(description, self._name_of(key), value, Spread.LOCAL, self._context)
        for key, value in custom.items():
            if key not in extras:
                add_tree(description, self._name_of(key), value, Spread.REPLICATED, self._context)
        if is_caller:
            if layout := self._find_layout(structure):
                layout.add_to(description)
            if self.is_accumulating():
                description.flags |= Flag.ACCUMULATING
        return description

    def _add_buffers(
        self,
        description: Description,
        structure: ModelStructure,
        kept: KeptBuffers,
        parts: Part,
        gives_all: bool,
    ) -> None:
        first_names: dict[Hashable, str] = {}
        dtypes = structure.buffer_dtypes()
        copies = kept.unpack(self.name, is_saved=Part.STEADY in parts)
        if kept.in_place and Part.STEADY in parts:
            if Part.REPLICATED in parts:
                kept.look_again()
            description.checks.append(functools.partial(kept.refuse_moves, self.name))
        for key, get in structure.buffers.items():
            # One that is newer than the mark is only known to a caller.
            name, buffer = self._name_of(key), copies.get(key, get())
            wanted = Part.MOVING in parts if key in copies else gives_all
            if (
                wanted
                and self._has_values(buffer)
                and description.is_first(first_names, name, id(buffer))
            ):
                buffer = buffer.to(dtypes[key]) if key in dtypes else buffer
                description.add_tensor(name, buffer, Spread.LOCAL)

    def _name_of(self, key: str) -> str:
        return f"{self.name}/{self.structure.name_of(key)}"

    def _has_values(self, tensor: torch.Tensor) -> bool:
        return not (is_lazy(tensor) or (self.may_be_on_meta and tensor.is_meta))

    def is_accumulating(self) -> bool:
        return any(engine.is_accumulating() for engine in self.structure.engines)

    def prepare_load(self, offer: Offer, loading: Loading) -> Restoration:
        loading.undo.append(meta.give_memory(self.look()))
        structure, notes = self.look(), Notes.of(offer)
        destination = self._start(structure)
        optional = pretrained.convert(offer, destination, structure) if offer.is_pretrained else ()
        was_traced = f"{self.name}/{traced_stages.NOTE}" in offer.values
        if structure.is_traced and not was_traced:
            optional = {*optional, *structure.buffers}
        if was_traced and not structure.is_traced:
            own = set(map(self._name_of, traced_stages.constants_of(structure.by_prefix)))
            for name in (
                one for one in offer.tensors if one in own or traced_stages.is_literal(one)
            ):
                destination.add_value(name, None)
        constants = pretrained.find_constants(structure, offer.is_pretrained)
        self.notes.refuse_lost_buffers(offer, structure, constants)
        custom, reader = Extras(self.name, structure), Reader(offer, destination)
        live_extras = custom.read()
        grown = Grown(structure, offer, destination, reader, live_extras)
        weights = WeightsLoad(
            structure, offer, destination, self._is_frozen, optional, grown.entries
        )
        extras: dict[str, Callable[[], Any]] = {}
        for key, live in live_extras.items():
            name = self._name_of(key)
            is_optional = notes.is_partial or offer.is_pretrained or custom.scales.has(key)
            if name in offer.values or not is_optional:
                destination.add_value(name, None)
            if name in offer.values:
                extras[key] = reader.prepare(name, live, self._context)

        def finish(repairs: Repair) -> None:
            weights.finish(loading)
            pretrained.set_constants(structure, constants)
            for engine in structure.engines:
                engine.after_load(Repair.DROP_GATHERED in repairs)
            grown.finish()
            after = Extras(self.name, self.look()) if grown.entries else custom
            after.load({key: value() for key, value in extras.items()})
            self.buffer_copies.forget()
            self.notes.restore_buffers(offer, structure)
            loading.afterwards.append(
                lambda: self.notes.warn_of_differences(offer, structure, loading)
            )
            if notes.by_hooks:
                logger.warning(
                    "'%s' was imported without weights. Unless a load hook has done so, load them "
                    "from the imported folder's other files, as the script that saved it did",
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
        if self._edits is None:
            self._edits = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._edits.numpy()[0] += 1  # also where the tensor was made in inference mode
        self._marks.expect_change()

    def assemble(self, offer: Offer, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
        structure = self.structure
        getters = {key: one.tensor for key, one in structure.weights.items()} | structure.buffers
        shaped = (key for key in structure.keys if not is_lazy(getters[key]()))
        if structure.is_split:
            shaped = (name.partition("/")[2] for name in _outside_values(offer, tensors))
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

    def _may_be_left_out(self, weight: Weight) -> bool:
        is_replaced = weight.identity() in self.structure.replaced_by_adapters
        return self._is_frozen(weight) and not is_replaced

    def _find_layout(self, structure: ModelStructure) -> Layout | None:
        whole = self._whole_of(structure) if structure.is_split else structure
        layout = None if self._is_fixed or whole is None else self.layouts.find(whole)
        if self.exported_submodule is None:
            return layout
        return (layout or Layout(self.name)).of_submodule(self.exported_submodule)

    def _whole_of(self, structure: ModelStructure) -> ModelStructure | None:
        if self._whole is None or self._whole[0] is not structure:
            twin = pretrained.whole_twin(structure)
            self._whole = structure, None if twin is None else ModelStructure(self.name, twin)
        return self._whole[1]

    def _spans(self, structure: ModelStructure, is_at_rest: bool) -> Spans | None:
        if not structure.sharded:
            return None
        if is_at_rest:
            spans = structure.watch.spans(structure.sharded_holders.recent(), structure.watched)
        else:
            spans = Spans.of(structure.watched())
        if self._edits is None:
            return spans
        # Core samples the count too, so a rank that holds none of what was written has changed.
        return spans.then(Spans.of([self._edits])._replace(writes=int(self._edits)))

    def _recall_weights(self, structure: ModelStructure, parts: Part) -> Description:
        with torch._C.DisableTorchFunction():  # whose check takes longer than the reads
            trained = [tensor.requires_grad for tensor in structure.tensors()]
        is_caller = Part.REPLICATED in parts
        description = self._memo.describe(
            parts,
            (structure, self.distributed_type, trained, self.may_be_on_meta),
            structure.holders.recent() if is_caller else structure.sharded_holders.read(),
            functools.partial(self._describe_weights, structure, parts),
            is_at_rest=is_caller,
        )
        if is_caller or structure.is_split:
            self.notes.add_to(description, structure, trained)
        return description

    def _describe_weights(self, structure: ModelStructure, parts: Part) -> Description:
        description = self._start(structure)
        for key, weight in structure.weights.items():
            is_held = structure.is_split or weight.is_sharded()
            if (Part.STEADY if is_held else Part.REPLICATED) not in parts:
                continue
            if not self._has_values(weight.tensor()):
                continue
            name, stored = (
                f"{self.name}/{one}" for one in (structure.name_of(key), structure.stored_name(key))
            )
            if structure.first_keys[weight.identity()] == key:
                description.add_piece(
                    stored, weight.piece(name), frozen=self._may_be_left_out(weight)
                )
            if name != stored:
                description.add_alias(name, stored)
        return description

    def _start(self, structure: ModelStructure) -> Description:
        # The first engine that shards, or else the first.
        engine = max(structure.engines, key=attrgetter("is_sharded"), default=None)
        distributed_type = engine.distributed_type if engine else "local"
        if engine and engine.is_sharded:
            flags = Flag.SHARDED
        elif structure.sharded or structure.is_split:
            distributed_type, flags = "dtensor", Flag.SHARDED
        elif self.has_zero_optimizer and distributed_type in ("ddp", "local"):
            distributed_type, flags = "zero_redundancy", Flag.SHARDED
        else:
            flags = Flag(0) if engine else Flag.UNWRAPPED
        flags |= Flag.SPLIT if structure.is_split else 0
        return Description(self.name, Kind.MODEL, distributed_type, flags)


def _outside_values(offer: Offer, tensors: dict[str, torch.Tensor]) -> list[str]:
    """The names of the weights and buffers, among those of extra state too."""
    within = tuple(f"{name}/" for name in offer.values)
    return [name for name in tensors if not (name.startswith(within) or "/@" in name)]


def _refuse_unknown_paths(name: str, stage: Stage, structure: ModelStructure) -> None:
    known = {*structure.keys, *(prefix[:-1] for prefix in structure.by_prefix)}
    if unknown := stage._names.keys() - known:
        raise RefusedError(
            f"stage() has names for {list_some(unknown)}, which this stage of '{name}' lacks; give "
            "paths from its named_modules()"
        )
