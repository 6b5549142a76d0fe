import logging
from collections.abc import Callable, Hashable
from itertools import chain, repeat
from typing import Any

import torch

from shardkeep._abi import Flag, Kind, Part, Repair, Spread
from shardkeep._description import Description, MarkDescription
from shardkeep._engines import deepspeed, dtensor, zero_redundancy
from shardkeep._engines.pieces import Stepped
from shardkeep._error import Error
from shardkeep._importers.notes import UNKNOWN_SCHEDULER, Notes
from shardkeep._offer import Offer
from shardkeep._tracked import (
    flat_state,
    masters,
    optimizer_imported,
    optimizer_settings,
    optimizer_state,
    step_counts,
)
from shardkeep._tracked.base import (
    AT_MARK,
    Loading,
    Restoration,
    Tracked,
    add_tree,
    prepare_tree,
    whole_tree,
)
from shardkeep._tracked.changes.optimizer_watch import StateWatch
from shardkeep._tracked.gradients import UsedGradients
from shardkeep._tracked.memo import DescriptionMemo
from shardkeep._tracked.model import TrackedModel
from shardkeep._tracked.optimizer_layout import UNNAMED, Layout

logger = logging.getLogger("shardkeep")

Names = dict[Hashable, str]  # by the weight's identity
_NO_STATE: dict[str, Any] = {}


class TrackedOptimizer(Tracked):
    """State is keyed by parameter name, and set directly: load_state_dict() would cast it."""

    def __init__(
        self,
        name: str,
        optimizer: torch.optim.Optimizer,
        engine: deepspeed.Engine | None,
        models: Callable[[], list[TrackedModel]],
    ) -> None:
        super().__init__(name)
        self.engine = engine
        self.optimizer: torch.optim.Optimizer = engine.optimizer if engine else optimizer
        self._gradients = None if engine else UsedGradients(optimizer)
        self._models = models
        inner = zero_redundancy.inner_optimizer(name, optimizer)
        self.is_zero = inner is not None
        # The optimizer whose `state` is real.
        self.stateful = inner or self.optimizer
        self._watch = StateWatch([], self.is_zero)  # for the layout that was found last
        self._for_marks = MarkDescription(name, Kind.OPTIMIZER)
        self._memo = DescriptionMemo()
        self._last_layout: tuple[object, Layout] | None = None

    def parameters(self) -> list[torch.Tensor]:
        return _parameters_of(self.optimizer)

    def note_gradients(self) -> None:
        if self._gradients:
            self._gradients.note(self._unseen_gradients())

    def is_accumulating(self) -> bool:
        if self.engine:
            return self.engine.is_accumulating
        return self._gradients is not None and self._gradients.has_unused(self._unseen_gradients())

    def describe(self, parts: Part, kept: Any) -> Description:
        if parts == AT_MARK:
            return self._for_marks.of(self._watch.at_mark(self.stateful.state))
        if Part.STEADY in parts:
            layout = self._layout()
            description = self._recall_state(layout, Part.REPLICATED in parts)
            if Part.REPLICATED in parts:
                add_tree(description, self.name, self._settings(layout), Spread.REPLICATED)
                description.flags |= Flag.ACCUMULATING if self.is_accumulating() else 0
        else:
            description = Description(self.name, Kind.OPTIMIZER)
        if Part.WATCH in parts:
            find = self._watch.spans if Part.REPLICATED in parts else self._watch.walk
            description.spans = find(self.stateful.state)
        return description

    def prepare_load(self, offer: Offer, loading: Loading) -> Restoration:
        if self.engine and self.engine.is_accumulating:
            raise Error(
                f"'{self.name}' is in mid-accumulation, and DeepSpeed cannot drop the gradients "
                "that it has gathered; load after its step"
            )
        layout = self._layout()
        names, destination = self._start(layout)
        live = self._settings(layout)
        read_settings = prepare_tree(offer, destination, self.name, live)
        notes = Notes.of(offer)
        match = optimizer_imported.match(offer, notes, layout, read_settings(), names)
        names = match.names if match else names

        def settings() -> optimizer_settings.Settings:
            return match.rewrite(read_settings()) if match else read_settings()

        # Some engines drop frozen parameters, which matters only if they were trained before.
        idle = {key for key in layout.frozen_keys if not offer.values.get(f"{self.name}/{key}")}
        pairs = optimizer_settings.pair_groups(self.name, settings(), live, idle)
        loading.group_pairs[id(self.optimizer.param_groups)] = pairs
        masters.prepare_stored(offer, destination, layout, names, loading)
        owned = {id(parameter) for parameter in _parameters_of(self.stateful)}
        states = {}
        for index, one in enumerate(layout.stepped):
            is_unnamed = not one.slots and layout.keys[one.weight].startswith(UNNAMED)
            if is_unnamed and not notes.positional:
                destination.add_tensor(names[one.weight], one.tensor)
            if not self.is_zero or id(one.tensor) in owned:
                states[one.tensor] = self._prepare_state(offer, destination, names, index, one)

        def finish(_: Repair) -> None:
            stored = settings()
            optimizer_settings.apply(self.name, self.optimizer, self.stateful, stored, pairs)
            if self.is_zero:
                zero_redundancy.pass_on_settings(self.optimizer)
            self._load_engine_state(stored.get("deepspeed"), offer.step, loading)
            narrowed = False
            for tensor, read in states.items():
                self.stateful.state.pop(tensor, None)
                if state := read():
                    narrowed |= optimizer_state.adapt(self.stateful, tensor, state)
                    self.stateful.state[tensor] = state
            if narrowed:
                logger.warning("the state of '%s' was rounded to its weights' dtype", self.name)

        return Restoration(destination, finish)

    def assemble(self, offer: Offer, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
        groups = whole_tree(offer.value(self.name), tensors)["param_groups"]
        keys = [key for group in groups for key in group["params"]]
        states = {key: whole_tree(offer.value(f"{self.name}/{key}"), tensors) for key in keys}
        return {"state": {key: s for key, s in states.items() if s}, "param_groups": groups}

    def _unseen_gradients(self) -> list[torch.Tensor]:
        """FSDP1's, on a rank whose shards are all of frozen weights."""
        if not self._watch.has_only_frozen_shards():
            return []
        return [grad for model in self._models() for grad in model.anatomy.fsdp1.gradients()]

    def _new_layout(self) -> Layout:
        layout = Layout(self.name, self.optimizer, self.engine, self._models())
        self._watch = StateWatch(layout.flat_shards, self.is_zero)
        if self.is_zero and layout.flat_shards:
            raise Error(f"'{self.name}' shards what FSDP1 has sharded, which is not supported")
        return layout

    def _layout(self) -> Layout:
        """The last one, if the same parameters are in the same models."""
        # DeepSpeed's own groups never change, but it swaps others in and out of the optimizer's.
        is_fixed = self.engine and self.engine.groups
        groups = [] if is_fixed else self.optimizer.param_groups
        groups = groups + (self.stateful.param_groups if self.is_zero else [])
        basis = (
            [list(map(id, group["params"])) for group in groups],
            [(model.look(), model.distributed_type) for model in self._models()],
        )
        last = self._last_layout
        if last is None or last[0] != basis:
            last = self._last_layout = basis, self._new_layout()
            self._memo = DescriptionMemo()
        return last[1]

    def _recall_state(self, layout: Layout, as_caller: bool) -> Description:
        live = dict(self.stateful.state)
        by_identity = dict(zip(map(id, live), live.values(), strict=True))
        states = list(map(by_identity.get, layout.identities, repeat(_NO_STATE)))
        if set(map(type, states)) - {dict}:
            return self._describe_state(layout, states, as_caller)
        values = list(chain.from_iterable(map(dict.values, states)))
        kinds = list(map(type, values))
        keys = list(chain.from_iterable(states))
        has_counts = int in kinds
        if has_counts or type(None) in kinds:
            pairs = zip(keys, values, strict=True)
            values = [v for k, v in pairs if v is not None and (k, type(v)) != ("step", int)]

        def describe() -> Description:
            return self._describe_state(layout, step_counts.with_blanks(states), as_caller)

        basis = layout, list(map(len, states)), keys, kinds
        tensors = (*layout.described, *values)
        description = self._memo.describe(as_caller, basis, tensors, describe, is_at_rest=as_caller)
        if has_counts:
            step_counts.fill_blanks(description, states)
        return description

    def _start(self, layout: Layout) -> tuple[Names, Description]:
        """The description has all but the entries."""
        description = Description(self.name, Kind.OPTIMIZER, layout=layout.shards())
        is_sharded = layout.flat_shards or any(dtensor.is_sharded(s.tensor) for s in layout.stepped)
        types = [model.distributed_type for model in layout.models if model.anatomy.sharded]
        if self.is_zero:
            description.distributed_type = "zero_redundancy"
        elif self.engine:
            description.distributed_type = self.engine.distributed_type
        elif is_sharded:
            description.distributed_type = types[0] if types else "dtensor"
        elif layout.models:
            description.distributed_type = layout.models[0].distributed_type
        if self.is_zero or is_sharded:
            description.flags |= Flag.SHARDED
        names = {identity: f"{self.name}/{key}" for identity, key in layout.keys.items()}
        return names, description

    def _describe_state(self, layout: Layout, states: list[Any], as_caller: bool) -> Description:
        names, description = self._start(layout)
        owned = {id(parameter) for parameter in _parameters_of(self.stateful)}
        is_bound = not optimizer_state.can_be_cut(self.stateful, layout.stepped, states)
        description.flags |= Flag.BOUND_TO_LAYOUT if is_bound else 0
        for index, (one, state) in enumerate(zip(layout.stepped, states, strict=True)):
            masters.describe(description, names, one)
            if one.slots and is_bound:
                add_tree(description, self._flat_name(index), state, Spread.PRIVATE)
                continue
            if one.slots:
                flat_state.describe(description, names, one, state)
                continue
            name = names[one.weight]
            if layout.keys[one.weight].startswith(UNNAMED):
                description.add_tensor(name, one.tensor)
            if self.is_zero:
                if id(one.tensor) in owned:
                    add_tree(description, name, state, Spread.SHARDED)
            elif dtensor.is_sharded(one.tensor):
                optimizer_state.add_beside_shard(description, name, one.tensor, state)
            elif as_caller:
                add_tree(description, name, state, Spread.REPLICATED)
        if not as_caller:
            description.keep_only((Spread.SHARDED, Spread.LOCAL, Spread.PRIVATE))
        return description

    def _prepare_state(
        self, offer: Offer, destination: Description, names: Names, index: int, one: Stepped
    ) -> Callable[[], Any]:
        live = self.stateful.state.get(one.tensor)
        if one.slots and Flag.BOUND_TO_LAYOUT not in offer.flags:
            return flat_state.prepare_load(offer, destination, names, one, live or {})
        name = self._flat_name(index) if one.slots else names[one.weight]
        # It is frozen and the saving engine dropped it, or core is about to refuse this layout.
        if name not in offer.values:
            return dict
        place = None if one.slots else optimizer_state.Placer(offer, destination, one.tensor)
        return prepare_tree(offer, destination, name, live, place)

    def _load_engine_state(self, stored: Any, step: int, loading: Loading) -> None:
        saved = (stored or {}).get("scheduler", {}).get("class")
        scheduler = self.engine and self.engine.scheduler
        here = scheduler and type(scheduler).__name__
        if saved == UNKNOWN_SCHEDULER and scheduler:
            state = stored["scheduler"]["state"]
            if state.keys() & scheduler.state_dict().keys():
                saved, stored = here, stored | {"scheduler": {"class": here, "state": state}}
        if saved != here and not loading.schedulers & {here, saved}:
            logger.warning(
                "'%s' was saved with %s inside DeepSpeed and is loaded with %s there, so the "
                "learning rate does not go on as it would have",
                *(self.name, saved or "no scheduler", here or "none"),
            )
        if self.engine:
            self.engine.load_state_dict(stored or {"global_steps": step})

    def _flat_name(self, index: int) -> str:
        return f"{self.name}/@flat{index}"

    def _settings(self, layout: Layout) -> optimizer_settings.Settings:
        settings = optimizer_settings.read(self.optimizer, self.stateful, layout)
        return settings | ({"deepspeed": self.engine.state_dict()} if self.engine else {})


def _parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    groups = optimizer.param_groups
    return list(dict.fromkeys(parameter for group in groups for parameter in group["params"]))
