"""A keeper's tracked objects, and what concerns several of them."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils import data

from shardkeep._compat import step_hooks
from shardkeep._core.offer import Offer
from shardkeep._engines import deepspeed, wrappers
from shardkeep._engines.own import owners_of
from shardkeep._ffi.abi import Repair
from shardkeep._tracked import random_streams, strategy_state
from shardkeep._tracked.base import Loading, Restoration, SelfTracking, Tracked
from shardkeep._tracked.changes.unseen import Untrained
from shardkeep._tracked.models import adalora, naming
from shardkeep._tracked.models.buckets import BucketOrders
from shardkeep._tracked.models.buffers import CopyPolicy
from shardkeep._tracked.models.model import TrackedModel
from shardkeep._tracked.models.naming import Stage
from shardkeep._tracked.models.ties import Ties
from shardkeep._tracked.optimizers import masters
from shardkeep._tracked.optimizers.optimizer import TrackedOptimizer
from shardkeep._tracked.random_streams import TrackedStreams
from shardkeep._tracked.schedules import Schedulers
from shardkeep._tracked.several import Several
from shardkeep._tracked.stateful import (
    PerRank,
    TrackedByStage,
    TrackedPerRank,
    TrackedScheduler,
    TrackedStateful,
)
from shardkeep.errors import RefusedError

# These have a position in the data, which moves on as soon as a peer fetches its next batch.
_DATA_SOURCES = (data.DataLoader, data.Sampler, data.Dataset)


class Registry:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        # Replaced, never changed, since other threads read it.
        self.objects: dict[str, Tracked] = {}
        self._models: list[TrackedModel] = []
        self._optimizers: list[TrackedOptimizer] = []
        self.buckets = BucketOrders()
        self.copy_policy = CopyPolicy()
        self.is_found_split: Callable[[str], bool] = lambda name: False  # by core
        self.allows_gradients = False  # in the save under way
        self.steps_seen = 0  # of all optimizers, by this process
        self._untrained: list[Untrained] = []  # until the next step

    @contextlib.contextmanager
    def adding(self, objects: dict[str, Any]) -> Iterator[list[str]]:
        """Gives the new names, and takes the objects back if the block raises."""
        # Models go first, since an optimizer's engine is found through them.
        added: dict[str, Tracked] = dict.fromkeys(objects)  # type: ignore[assignment]
        for name in sorted(objects, key=lambda name: not _is_model(objects[name])):
            added[name] = self._wrap(name, objects[name])
        before = self.objects
        streams = TrackedStreams.process_wide(self._rank, _first_gpu(before | added))
        added[streams.name] = streams
        try:
            self._set(before | added)
            if self.buckets:
                added[BucketOrders.NAME] = TrackedByStage(
                    BucketOrders.NAME, self.buckets, self._has_stages
                )
            modules = {model.name: model.structure.modules for model in self.models()}
            if allocators := adalora.RankAllocators(modules):
                added[adalora.NAME] = TrackedStateful(adalora.NAME, allocators)
            added |= strategy_state.find_states(self.models())
            self.objects = before | added
            with self.allowing_meta():
                yield list(added)
        except BaseException:
            self._set(before)
            raise

    @contextlib.contextmanager
    def allowing_meta(self) -> Iterator[None]:
        """A model may be tracked before a load has given it memory, but not saved."""
        models = self.models()
        for model in models:
            model.may_be_on_meta = True
        try:
            yield
        finally:
            for model in models:
                model.may_be_on_meta = False

    def refresh(self) -> None:
        self._set(self.objects)

    def clear(self) -> None:
        self.is_found_split = lambda name: False
        self._set({})

    def note_weights(self) -> None:
        """After they have been tracked or loaded."""
        self._note_ties()
        for optimizer in self.optimizers():
            optimizer.note_dtypes()
            for owner, indices in owners_of(optimizer.parameters()).items():
                owner.expect_steps(indices)
        plain = [one for one in self.optimizers() if not (one.engine or one.has_stepped)]
        self._untrained = [Untrained(one.name, one.parameters()) for one in plain]

    def warn_of_unseen_training(self) -> None:
        for weights in self._untrained:
            weights.warn_if_trained()

    def after_step(self, stepped: TrackedOptimizer) -> None:
        self.steps_seen += 1
        self._untrained = []
        if not stepped.has_stepped:
            stepped.has_stepped = True
            self._note_ties()  # a script may tie weights after it has prepared the model
            for model in self._models if self.steps_seen == 1 else ():
                model.notes.note_late_constants(model.structure)
            stepped.note_dtypes()
            stepped.warn_if_it_trains_nothing()
        self.buckets.after_step()
        # For all optimizers: a GAN's generator step leaves gradients in the discriminator.
        for optimizer in self._optimizers:
            optimizer.note_gradients()

    def is_accumulating(self) -> bool:
        return any(one.is_accumulating() for one in self.optimizers()) or any(
            model.is_accumulating() for model in self.models()
        )

    def prepare_load(self, offer: Offer, loading: Loading) -> Restoration:
        tracked = self.objects[offer.name]
        restoration = tracked.prepare_load(offer, loading)
        models = [one for one in tracked.members if isinstance(one, TrackedModel)]
        if not models:
            return restoration
        left_out = [
            one for one in self.optimizers() if not (loading.includes(one.name) or one.engine)
        ]
        pairs = [
            pair
            for model in models
            for one in left_out
            for pair in masters.find_masters(model, one.stateful, one.parameters())
        ]
        return _with_masters(restoration, pairs)

    def models(self) -> list[TrackedModel]:
        return self._models

    def optimizers(self) -> list[TrackedOptimizer]:
        return self._optimizers

    def _has_stages(self) -> bool:
        return any(model.structure.is_split for model in self._models)

    def _part_of(self, optimizer: Any) -> str | None:
        return next((one.part() for one in self._optimizers if one.optimizer is optimizer), None)

    def _note_ties(self) -> None:
        ties = Ties({one.name: one.structure for one in self.models() if not one.look().is_split})
        for model in self.models():
            model.notes.ties = ties

    def _set(self, objects: dict[str, Tracked]) -> None:
        self.objects = objects
        members = [member for one in objects.values() for member in one.members]
        self._models = [one for one in members if isinstance(one, TrackedModel)]
        self._optimizers = [one for one in members if isinstance(one, TrackedOptimizer)]
        under_zero = {p for one in self.optimizers() if one.is_zero for p in one.parameters()}
        for model in self.models():
            model.is_found_split = self.is_found_split
        for copy, original in itertools.permutations(self.models(), 2):
            copy.follow(original)
        for model in self.models():
            model.buffer_copies.policy = self.copy_policy
            weights = model.look().weights.values()
            model.has_zero_optimizer = any(weight.tensor() in under_zero for weight in weights)
        self.buckets.watch(
            {
                f"{model.name}/{prefix}{_part_of(model)}": wrapper
                for model in self.models()
                for prefix, wrapper in model.ddp_wrappers.items()
            }
        )

    def _wrap(self, name: str, given: Any) -> Tracked:
        if hasattr(type(given), "__shardkeep__"):
            given = given.__shardkeep__()
        if isinstance(given, SelfTracking):
            return given._tracked_as(name)
        if isinstance(given, list | tuple) and given:
            return self._wrap_several(name, given)
        if isinstance(given, Stage) or naming.is_pipeline_stage(given):
            stage = given if isinstance(given, Stage) else naming.stage(given)
            return TrackedModel(name, stage._module, stage=stage)
        declared = isinstance(given, PerRank)
        one = wrappers.bare_optimizer(given._wrapped if declared else given)
        is_optimizer = isinstance(one, torch.optim.Optimizer) or deepspeed.is_optimizer_wrapper(one)
        if any(old.name == name for old in self._optimizers) and not is_optimizer:
            raise RefusedError(
                f"'{name}' is tracked as an optimizer, so only another can replace it; "
                "give this object another name"
            )
        if is_optimizer:
            if declared:
                raise RefusedError(
                    f"'{name}' is an optimizer, which cannot be per-rank; track it as it is"
                )
            engine = deepspeed.find_stepper(one)
            if not (engine or step_hooks.ensure(one)):
                raise RefusedError(f"'{name}' wraps another optimizer; track the one that it wraps")
            return TrackedOptimizer(name, one, engine, self.models)
        if isinstance(one, random_streams.RandomStates.TYPES):
            return TrackedStreams(name, random_streams.RandomStates({"generator": one}), self._rank)
        if not (hasattr(one, "state_dict") and hasattr(one, "load_state_dict")):
            hint = (
                "use torchdata's StatefulDataLoader"
                if isinstance(one, data.DataLoader)
                else "give it both"
            )
            raise RefusedError(
                f"'{name}' is a {type(one).__qualname__}, which lacks state_dict() or "
                f"load_state_dict(); {hint}"
            )
        if declared or isinstance(one, _DATA_SOURCES):
            return TrackedPerRank(name, one, not declared or given._needs_copy)
        if isinstance(one, torch.nn.Module):
            return TrackedModel(name, one)
        if isinstance(one, torch.optim.lr_scheduler.LRScheduler | Schedulers):
            return TrackedScheduler(name, one, self._has_stages, self._part_of)
        return TrackedStateful(name, one)

    def _wrap_several(self, name: str, given: Sequence[Any]) -> Tracked:
        if all(isinstance(one, torch.optim.lr_scheduler.LRScheduler) for one in given):
            return self._wrap(name, Schedulers(given, lambda one: bool(self._part_of(one))))
        if all(map(_is_model, given)):
            stages = (one if isinstance(one, Stage) else naming.stage(one) for one in given)
            return Several(name, [self._wrap(name, one) for one in stages])
        members = [self._wrap(name, one) for one in given if isinstance(one, torch.optim.Optimizer)]
        optimizers = [
            one for one in members if isinstance(one, TrackedOptimizer) and not one.engine
        ]
        if len(optimizers) < len(given):
            raise RefusedError(
                f"'{name}' is a list, which may have only stages, only torch's optimizers or only "
                "schedulers; track anything else under a name of its own"
            )
        for one in optimizers:
            one.siblings = optimizers
        return Several(name, optimizers)


def _is_model(given: Any) -> bool:
    if isinstance(given, list | tuple):
        return bool(given) and _is_model(given[0])
    return isinstance(given, torch.nn.Module | Stage) or naming.is_pipeline_stage(given)


def _part_of(model: TrackedModel) -> str:
    return f"@{model.structure.names_hash:x}" if model.structure.is_split else ""


def _first_gpu(objects: dict[str, Tracked]) -> torch.device | None:
    members = (member for one in objects.values() for member in one.members)
    models = [one.module for one in members if isinstance(one, TrackedModel)]
    return next((p.device for model in models for p in model.parameters() if p.is_cuda), None)


def _with_masters(restoration: Restoration, pairs: list[masters.Pair]) -> Restoration:
    def finish(repairs: Repair) -> None:
        restoration.finish(repairs)
        if Repair.COPY_TO_MASTERS in repairs:
            masters.copy_to_masters(pairs)

    return Restoration(restoration.destination, finish)
