"""One load into an optimizer. Its state is set directly, as torch's load_state_dict() casts it."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from shardkeep._core.description import Description
from shardkeep._core.offer import Offer
from shardkeep._engines import deepspeed, zero_redundancy
from shardkeep._engines.pieces import Stepped
from shardkeep._ffi.abi import Flag, Repair
from shardkeep._tracked.base import Loading, Restoration
from shardkeep._tracked.import_notes import UNKNOWN_SCHEDULER, Notes
from shardkeep._tracked.optimizers import (
    flat_state,
    masters,
    optimizer_extras,
    optimizer_imported,
    optimizer_settings,
    optimizer_state,
)
from shardkeep._tracked.optimizers.optimizer_layout import UNNAMED, Layout
from shardkeep._tracked.optimizers.optimizer_settings import Settings
from shardkeep._tracked.trees import Reader

logger = logging.getLogger("shardkeep")

Names = dict[Hashable, str]  # by the weight's identity


@dataclass
class OptimizerLoad:
    optimizer: torch.optim.Optimizer
    stateful: torch.optim.Optimizer  # the one whose `state` is real
    engine: deepspeed.Stepper | None
    layout: Layout
    offer: Offer
    destination: Description

    def prepare(self, names: Names, live: Settings, loading: Loading) -> Restoration:
        offer, layout, destination = self.offer, self.layout, self.destination
        reader, is_flat = Reader(offer, destination), any(one.slots for one in layout.stepped)
        # Format 1 has the extras among the settings.
        with_extras = optimizer_extras.read(self.stateful) | live
        read_settings = reader.prepare(offer.name, with_extras, layout.context)
        read_extras = optimizer_extras.prepare_load(
            offer,
            reader,
            destination,
            self.stateful,
            layout,
            is_flat or self._is_zero or layout.is_split or bool(layout.owned),
        )
        notes, outline = Notes.of(offer), optimizer_settings.outline(offer)
        match = optimizer_imported.match(offer, notes, layout, outline, names)
        names, rewrite = (match.names, match.rewrite) if match else (names, dict)

        # Some engines drop frozen parameters, which matters only if they were trained before.
        idle = {key for key in layout.frozen_keys if not offer.values.get(f"{offer.name}/{key}")}
        pairs = optimizer_settings.pair_groups(offer.name, rewrite(outline), live, idle)
        loading.group_pairs[id(self.optimizer.param_groups)] = pairs
        masters.prepare_stored(offer, destination, layout, names, loading)
        owned = {id(one) for group in self.stateful.param_groups for one in group["params"]}
        readers = []
        times: Counter[str] = Counter()
        for index, one in enumerate(layout.stepped):
            is_unnamed = not one.slots and layout.keys[one.weight].startswith(UNNAMED)
            if is_unnamed and not notes.positional:
                destination.add_tensor(names[one.weight], one.tensor)
            if id(one.tensor) in layout.elsewhere:
                continue
            if not self._is_zero or id(one.tensor) in owned:
                readers.append((one, self._prepare_state(reader, names, index, times)))

        def finish(_: Repair) -> None:
            stored = rewrite(read_settings())
            optimizer_settings.warn_of_other_class(offer.name, self.stateful, stored)
            states = self._adapted([(one, read()) for one, read in readers])
            options = optimizer_settings.merge(self.optimizer.param_groups, stored, pairs)
            extras = stored | read_extras()
            self._put(states | extras.get("state", {}), options)
            # That may copy and cast the state, so the exact one is put in place again.
            if optimizer_extras.load(self.stateful, extras, is_flat):
                self._put(states | extras.get("state", {}), options)
            self._load_engine_state(stored.get("deepspeed"), loading)

        return Restoration(destination, finish)

    @property
    def _is_zero(self) -> bool:
        return self.stateful is not self.optimizer

    def _prepare_state(
        self, reader: Reader, names: Names, index: int, times: Counter[str]
    ) -> Callable[[], Any]:
        offer, destination, one = self.offer, self.destination, self.layout.stepped[index]
        live = self.stateful.state.get(one.tensor)
        if one.slots and Flag.BOUND_TO_LAYOUT not in offer.flags:
            return flat_state.prepare_load(offer, destination, names, one, live or {})
        name = flat_state.bound_name(offer.name, index) if one.slots else names[one.weight]
        # It is frozen and the saving engine dropped it, or core is about to refuse this layout.
        if name not in offer.values:
            return dict
        suffix = optimizer_state.suffix_of(times, name)
        if not (one.slots or suffix):
            node = offer.values[name]
            if plain := optimizer_state.place_plain(offer, destination, one.tensor, node, live):
                return plain.copy
        place = (
            None if one.slots else optimizer_state.Placer(offer, destination, one.tensor, suffix)
        )
        if suffix:
            reader = Reader(offer, destination)
        return reader.prepare(name, live, self.layout.state_context, place)

    def _adapted(self, states: list[tuple[Stepped, Any]]) -> dict[Any, Any]:
        saved_dtype, keys = optimizer_settings.saved_dtype(self.offer), self.layout.keys
        narrowed = [
            optimizer_state.adapt(self.stateful, one, state, saved_dtype(keys[one.weights[0]]))
            for one, state in states
            if state
        ]
        if any(narrowed):
            logger.warning(
                "the state of '%s' was rounded to its weights' dtype. To keep its precision, "
                "build the model in the saved dtype",
                self.offer.name,
            )
        return {one.tensor: state for one, state in states}

    def _put(self, states: dict[Any, Any], options: dict[int, Settings]) -> None:
        for number, own in options.items():
            self.optimizer.param_groups[number].update(own)
        if self._is_zero:
            zero_redundancy.pass_on_settings(self.optimizer)
        for key, state in states.items():
            self.stateful.state.pop(key, None)
            if not torch.is_tensor(key) or state:
                self.stateful.state[key] = state

    def _load_engine_state(self, stored: Any, loading: Loading) -> None:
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
                "learning rate schedule is not restored. Use the same scheduler as the job that "
                "saved it",
                *(self.offer.name, saved or "no scheduler", here or "none"),
            )
        if self.engine:
            self.engine.load_state_dict(stored or {"global_steps": self.offer.step})
