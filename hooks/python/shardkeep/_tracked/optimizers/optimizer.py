import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from itertools import chain, repeat
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from shardkeep._core.description import Description
from shardkeep._core.offer import Offer
from shardkeep._core.subclasses import leaves_of
from shardkeep._engines import deepspeed, dtensor, zero_redundancy
from shardkeep._engines.own import OwnWeight
from shardkeep._engines.pieces import Piece
from shardkeep._engines.weights import Weight
from shardkeep._ffi.abi import Flag, Kind, Part, Repair, Spread
from shardkeep._tracked.base import (
    Loading,
    Restoration,
    Tracked,
)
from shardkeep._tracked.changes.optimizer_watch import StateWatch
from shardkeep._tracked.changes.samples import bits_of, checksum_of
from shardkeep._tracked.memo import DescriptionMemo
from shardkeep._tracked.models.model import TrackedModel
from shardkeep._tracked.optimizers import (
    flat_state,
    masters,
    optimizer_extras,
    optimizer_groups,
    optimizer_settings,
    optimizer_state,
    owned_state,
    split_groups,
    step_counts,
)
from shardkeep._tracked.optimizers.gradients import UsedGradients
from shardkeep._tracked.optimizers.optimizer_layout import UNNAMED, Layout
from shardkeep._tracked.optimizers.optimizer_load import Names, OptimizerLoad
from shardkeep._tracked.trees import add_tree, whole_tree
from shardkeep._tree import Context
from shardkeep.errors import RefusedError

logger = logging.getLogger("shardkeep")

_NO_STATE: dict[str, Any] = {}


class TrackedOptimizer(Tracked):
    """State is keyed by parameter name."""

    def __init__(
        self,
        name: str,
        optimizer: torch.optim.Optimizer,
        engine: deepspeed.Stepper | None,
        models: Callable[[], list[TrackedModel]],
    ) -> None:
        super().__init__(name)
        self.engine = engine
        self.optimizer: torch.optim.Optimizer = engine.optimizer if engine else optimizer
        self._gradients = None if engine else UsedGradients(optimizer)
        self._models = models
        self.siblings: list[TrackedOptimizer] = []  # under the same name, itself among them
        self.has_stepped = False
        self._is_compared = False  # between ranks, for its whole weights
        self._stepped_weights, self._has_state = 0, False
        self._dtypes: object = None  # of the weights, when they last suited the state
        inner = zero_redundancy.inner_optimizer(name, optimizer)
        self.is_zero = inner is not None
        # The optimizer whose `state` is real.
        self.stateful = inner or self.optimizer
        self._watch = StateWatch(name, [], self.is_zero)  # for the layout that was found last
        self._memo = DescriptionMemo()
        self._last_layout: tuple[object, Layout] | None = None

    def parameters(self) -> list[torch.Tensor]:
        return _parameters_of(self.optimizer)

    def note_dtypes(self) -> None:
        self._dtypes = self._layout().dtypes()

    def note_gradients(self) -> None:
        if self._gradients:
            self._gradients.note(self._unseen_gradients() if self._watch.flat_shards else [])

    def has_new_state(self) -> bool:
        """Since the last call: its first, or that of more weights which ranks must have alike."""
        state = self.stateful.state
        if not self._is_compared:
            count = min(len(state), 1)
        elif len(state) == self._stepped_weights > 0 and self._has_state:
            return False
        else:
            # A script that only looks for a weight's state leaves an empty one.
            count = sum(map(bool, state.values()))
            self._has_state = count > 0
            count = count or sum(one.requires_grad for one in self.parameters())  # plain SGD
        before, self._stepped_weights = self._stepped_weights, count
        return count > before

    def is_accumulating(self) -> bool:
        if self.engine:
            return self.engine.is_accumulating
        return self._gradients is not None and self._gradients.has_unused(self._unseen_gradients())

    def send_mark(self, state: int) -> None:
        if not self._watch.marks.repeat(state, self.stateful.state):
            self._watch.send_mark(state, self.stateful.state)

    def describe_mark(self) -> Description:
        return Description(self.name, Kind.OPTIMIZER, spans=self._watch.spans(self.stateful.state))

    def describe(self, parts: Part, kept: Any) -> Description:
        if Part.STEPPED in parts:
            return self._describe_compared()
        if Part.STEADY in parts:
            layout = self._layout()
            # No caller has the other parts of a split optimizer.
            gives_all = Part.REPLICATED in parts or layout.is_split
            description = self._describe_all_state(layout, gives_all, Part.REPLICATED in parts)
            if gives_all or layout.replicas_differ:
                self._add_settings(description, layout)
            if Part.REPLICATED in parts and self.is_accumulating():
                description.flags |= Flag.ACCUMULATING
        else:
            description = Description(self.name, Kind.OPTIMIZER)
        if Part.WATCH in parts:
            find = self._watch.spans if Part.REPLICATED in parts else self._watch.walk
            description.spans = find(self.stateful.state)
        return description

    def prepare_load(self, offer: Offer, loading: Loading) -> Restoration:
        if self.engine and self.engine.is_accumulating:
            raise RefusedError(
                f"'{self.name}' is in the middle of gradient accumulation, and DeepSpeed cannot "
                "drop those gradients; load after its step"
            )
        numbers = None
        if split_groups.is_divided_otherwise(offer, self._layout(), self.optimizer.param_groups):
            others = (one._layout() for one in self.siblings if one is not self)
            taken = {key for layout in others for key in layout.keys.values()}
            offer, numbers = split_groups.fitted(offer, self._layout(), taken)
        added = self._find_added_groups(offer)
        with optimizer_groups.trying(self.optimizer, added):
            layout = self._layout()
            names, destination = self._start(layout)
            load = OptimizerLoad(
                self.optimizer, self.stateful, self.engine, layout, offer, destination
            )
            restoration = load.prepare(names, self._settings(layout), loading)
        if numbers is not None:
            loading.group_homes[id(self.optimizer.param_groups)] = numbers

        def finish(repairs: Repair) -> None:
            optimizer_groups.add(self.optimizer, added)
            restoration.finish(repairs)

        return Restoration(restoration.destination, finish)

    def assemble(self, offer: Offer, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
        def whole(node: Any) -> Any:
            return whole_tree(node, tensors, Context(self.optimizer))

        is_split = self.name not in offer.values
        groups = whole(
            split_groups.joined(offer) if is_split else offer.value(self.name)["param_groups"]
        )
        keys = (key for group in groups for key in group["params"])
        states = {key: whole(offer.value(f"{self.name}/{key}")) for key in keys}
        return {"state": {key: s for key, s in states.items() if s}, "param_groups": groups}

    def part(self) -> str | None:
        """What follows its name in that of its settings, if it is one of several."""
        layout = self._layout()
        return split_groups.name_of_part("", layout) if layout.is_split else None

    def warn_if_it_trains_nothing(self) -> None:
        """After a step. An engine may have replaced the parameters that it was made with."""
        if self.engine or _has_gradients(self.parameters()) or self._layout().models:
            return
        if trained := [one for one in self._models() if _has_gradients(one.module.parameters())]:
            logger.warning(
                "'%s' holds none of the weights of '%s', so its step has trained nothing. Make "
                "the optimizer after the model is wrapped or prepared",
                *(self.name, trained[0].name),
            )

    def _add_settings(self, description: Description, layout: Layout) -> None:
        name = split_groups.name_of_part(self.name, layout) if layout.is_split else self.name
        if layout.replicas_differ:
            owned_state.describe_settings(description, name, self._settings(layout), layout.context)
        else:
            add_tree(description, name, self._settings(layout), Spread.REPLICATED, layout.context)
        scalars = split_groups.scalars_of(self.optimizer.param_groups) if layout.is_split else []
        if any(scalars):
            description.add_value(f"{name}/{split_groups.SCALARS}", scalars, Spread.SHARDED)
        # A script may cast its model for a save. The lowest caller's value counts.
        dtypes = self._dtypes if self._dtypes == layout.dtypes() else None
        description.add_value(f"{name}/{optimizer_settings.DTYPES}", dtypes, Spread.SHARDED)

    def _describe_compared(self) -> Description:
        """The weights that other ranks may have too."""
        layout, description = self._layout(), Description(self.name, Kind.OPTIMIZER)
        for model in layout.models:
            for key in model.structure.first_keys.values():
                weight = model.structure.weights[key]
                tensor = weight.tensor()
                is_repeated = isinstance(weight, OwnWeight) and weight.has_equal_replicas
                is_held = layout.is_split or is_repeated or dtensor.is_on_submesh(tensor)
                is_due = tensor.requires_grad or not self.has_stepped
                if (
                    is_held
                    and is_due
                    and not is_lazy(tensor)
                    and (layout.is_split or weight.is_sharded())
                ):
                    name = f"{self.name}/{layout.key_in(model, key)}"
                    description.add_piece(name, weight.piece(key))
        if layout.is_split:
            description.flags |= Flag.SPLIT
        else:
            self._add_whole_weights(description, layout)
        return description

    def _add_whole_weights(self, description: Description, layout: Layout) -> None:
        before = len(description.tensors)
        unnamed: dict[Hashable, Weight] = {
            id(one): Weight(repeat(one).__next__) for one in layout.whole_tensors()
        }
        for identity, key in layout.keys.items():
            weight = layout.weights.get(identity) or unnamed.get(identity)
            is_whole = weight and not (weight.is_sharded() or is_lazy(weight.tensor()))
            if weight and is_whole and weight.tensor().requires_grad:
                _add_with_checksum(description, f"{self.name}/{key}", weight.piece(key))
                self._describe_whole_state(description, key, weight)
        # Later, one rank may be keeping an average in some of them.
        for model in () if self.has_stepped else layout.models:
            for key in model.structure.first_keys.values():
                weight = model.structure.weights[key]
                tensor = weight.tensor()
                if not (tensor.requires_grad or weight.is_sharded() or is_lazy(tensor)):
                    name = f"{self.name}/{layout.key_in(model, key)} (frozen)"
                    _add_with_checksum(description, name, weight.piece(key))
        has_any = len(description.tensors) > before
        self._is_compared |= has_any and not (self.engine or self.is_zero)

    def _describe_whole_state(self, description: Description, key: str, weight: Weight) -> None:
        """It is saved once too, though it may differ where the weights do not."""
        is_whole = not (self.engine or self.is_zero)
        state = self.optimizer.state.get(weight.tensor()) if is_whole else None
        for entry, value in state.items() if isinstance(state, dict) else ():
            if type(value) is torch.Tensor and value.layout == torch.strided:
                description.add_tensor(f"{self.name}/{key}/{entry}", value)

    def _find_added_groups(self, offer: Offer) -> list[optimizer_groups.Group]:
        stored = optimizer_settings.outline(offer)["param_groups"]
        if self.engine or self.is_zero or len(stored) <= len(self.optimizer.param_groups):
            return []
        return optimizer_groups.find_added(stored, self._layout())

    def _unseen_gradients(self) -> list[torch.Tensor]:
        """FSDP1's, on a rank whose shards are all of frozen weights."""
        if not self._watch.has_only_frozen_shards():
            return []
        engines = (engine for model in self._models() for engine in model.structure.engines)
        return [grad for engine in engines for grad in engine.gradients()]

    def _new_layout(self) -> Layout:
        is_part = bool(self.siblings) or (
            self.is_zero and zero_redundancy.is_on_subgroup(self.optimizer)
        )
        layout = Layout(self.name, self.optimizer, self.engine, self._models(), is_part)
        has_only_its_own = self.is_zero or layout.is_split or bool(layout.owned)
        self._watch = StateWatch(self.name, layout.flat_shards, has_only_its_own)
        if self.is_zero and layout.flat_shards:
            raise RefusedError(
                f"'{self.name}' shards what FSDP1 has sharded, which is not supported; use a "
                "plain optimizer"
            )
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

    def _describe_all_state(self, layout: Layout, as_caller: bool, is_at_rest: bool) -> Description:
        is_cut = self.is_zero or bool(layout.flat_shards or layout.owned) or layout.is_split
        is_sharded = is_cut or layout.has_sharded_dtensors
        extras = optimizer_extras.read(self.stateful) if as_caller or is_sharded else {}
        if not extras:
            return self._recall_state(layout, as_caller, False, is_at_rest)
        is_bound = (
            optimizer_extras.has_hidden_state(extras)
            if is_cut
            else optimizer_extras.depends_on_shards(extras, layout)
        )
        description = self._recall_state(layout, as_caller, is_bound, is_at_rest)
        optimizer_extras.describe(description, extras, layout, is_sharded)
        return description

    def _recall_state(
        self, layout: Layout, as_caller: bool, is_bound: bool, is_at_rest: bool
    ) -> Description:
        live = dict(self.stateful.state)
        by_identity = dict(zip(map(id, live), live.values(), strict=True))
        states = list(map(by_identity.get, layout.identities, repeat(_NO_STATE)))
        if set(map(type, states)) - {dict}:
            return self._describe_state(layout, states, as_caller, is_bound)
        values = list(chain.from_iterable(map(dict.values, states)))
        kinds = list(map(type, values))
        keys = list(chain.from_iterable(states))
        has_counts = int in kinds
        if has_counts or type(None) in kinds:
            pairs = zip(keys, values, strict=True)
            values = [v for k, v in pairs if v is not None and (k, type(v)) != ("step", int)]

        def describe() -> Description:
            return self._describe_state(
                layout, step_counts.with_blanks(states), as_caller, is_bound
            )

        basis = layout, is_bound, list(map(len, states)), keys, kinds
        tensors = (*layout.described, *values)
        description = self._memo.describe(
            as_caller, basis, tensors, describe, is_at_rest=is_at_rest
        )
        if has_counts:
            step_counts.fill_blanks(description, states)
        return description

    def _start(self, layout: Layout) -> tuple[Names, Description]:
        """The description has all but the entries."""
        description = Description(self.name, Kind.OPTIMIZER, layout=layout.shards())
        is_sharded = (
            layout.flat_shards or layout.owned or layout.has_sharded_dtensors or layout.is_split
        )
        types = [model.distributed_type for model in layout.models if model.structure.sharded]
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
        description.flags |= Flag.SPLIT if layout.is_split else 0
        names = {identity: f"{self.name}/{key}" for identity, key in layout.keys.items()}
        return names, description

    def _describe_state(
        self, layout: Layout, states: list[Any], as_caller: bool, is_bound: bool
    ) -> Description:
        names, description = self._start(layout)
        owned = {id(parameter) for parameter in _parameters_of(self.stateful)}
        is_bound = is_bound or not optimizer_state.can_be_cut(self.stateful, layout.stepped, states)
        description.flags |= Flag.BOUND_TO_LAYOUT if is_bound else 0
        context = layout.state_context
        times: Counter[str] = Counter()  # several parameters may be boxes of one weight
        for index, (one, state) in enumerate(zip(layout.stepped, states, strict=True)):
            masters.describe(description, names, one)
            if one.slots and is_bound:
                add_tree(
                    description,
                    flat_state.bound_name(self.name, index),
                    state,
                    Spread.PRIVATE,
                    context,
                )
                continue
            if one.slots:
                flat_state.describe(description, names, one, state)
                continue
            name, like = names[one.weight], one.tensor if state else None
            if layout.keys[one.weight].startswith(UNNAMED):
                description.add_tensor(name, one.tensor)
            if self.is_zero and id(one.tensor) not in owned:
                continue
            if weight := layout.owned.get(id(one.tensor)):
                owned_state.describe(description, name, weight, state, context)
            elif self.is_zero and not layout.is_split:
                add_tree(description, name, state, Spread.SHARDED, context, like)
            elif dtensor.is_cut(one.tensor):
                suffix = optimizer_state.suffix_of(times, name)
                optimizer_state.add_beside_shard(
                    description, name, one.tensor, state, context, suffix
                )
            elif as_caller:
                add_tree(description, name, state, Spread.REPLICATED, context, like)
        if not as_caller:
            description.keep_only((Spread.SHARDED, Spread.LOCAL, Spread.PRIVATE))
        return description

    def _settings(self, layout: Layout) -> optimizer_settings.Settings:
        settings = optimizer_settings.read(self.optimizer, self.stateful, layout)
        return settings | ({"deepspeed": self.engine.state_dict()} if self.engine else {})


def _add_with_checksum(description: Description, name: str, piece: Piece) -> None:
    """Core only samples, and ranks may differ in a few rows, as of an embedding."""
    description.add_piece(name, piece)
    for path, leaf in leaves_of(piece.local).items():
        description.add_tensor(f"{name}{path} (as a whole)", checksum_of(bits_of(leaf)))


def _has_gradients(parameters: Iterable[torch.Tensor]) -> bool:
    return any(one.grad is not None for one in parameters)


def _parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    groups = optimizer.param_groups
    return list(dict.fromkeys(parameter for group in groups for parameter in group["params"]))
