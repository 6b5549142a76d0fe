"""Where a Trainer's fit loop stands, and how a resume goes on from exactly there.

Lightning's own restart begins the data again, and passes over what was still to come after the
save: a validation, the end of the epoch, or the step of a scheduler that goes by a metric.
"""

import contextlib
import enum
import logging
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardkeep._frameworks.data.bookmark import Bookmark
from shardkeep._frameworks.lightning import gradients, logged
from shardkeep._frameworks.lightning.session import count_replicas
from shardkeep.extend import RandomStates

logger = logging.getLogger("shardkeep")

State = dict[str, Any]


class Stage(enum.IntEnum):
    """What the loop has done last. Checkpoints hold the numbers."""

    FETCHED = 1
    TRAINED = 2
    VALIDATED = 3
    BATCH_DONE = 4
    EPOCH_ENDING = 5  # in its hooks, before those of EarlyStopping and ModelCheckpoint
    MONITORED = 6
    EPOCH_DONE = 7


class Loop:
    """As a tracked object it has what each rank needs for itself.

    When one rank saves, the others have gone on to their next collective. So each keeps a snapshot
    of every stage since the last batch began, in one list that the keeper holds too.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.stage: Stage | None = None
        self._step = 0  # as the batch began
        self._snapshots: list[State] = []
        self._loaded: list[State] = []
        self._bookmarks: list[Bookmark] = []
        self.resuming: State | None = None  # the note of the checkpoint, until the loop goes on
        self.skips_monitors = self.skips_hooks = False

    def state_dict(self) -> list[State]:
        return self._snapshots

    def load_state_dict(self, snapshots: list[State]) -> None:
        self._loaded = snapshots

    def reach(self, stage: Stage) -> None:
        self.stage = stage
        if stage == Stage.FETCHED:
            self._step = self._trainer.global_step
            self._snapshots.clear()
        if stage != Stage.BATCH_DONE:  # nothing is drawn just before that
            self._snapshots.append(self._snapshot(stage))

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        snapshots = list(self._snapshots)
        try:
            yield
        finally:
            self._snapshots[:] = snapshots

    def describe(self, unused_gradients: gradients.State | None) -> State | None:
        """The note for a resume, or None if training has not begun. Call it within `saving`."""
        trainer, fit, stage = self._trainer, self._trainer.fit_loop, self.stage
        if stage is None:
            return None
        progress = self._epoch_loop.batch_progress.current
        is_in_batch = stage == Stage.FETCHED and progress.started > progress.completed
        if is_in_batch and trainer.global_step > self._step:
            stage, is_in_batch = Stage.TRAINED, False
        # What is broken off is done again from its start. And training has drawn nothing since.
        is_earlier = is_in_batch or trainer.state.fn != "fit" or not trainer.training
        is_earlier &= stage != Stage.VALIDATED
        own = self._snapshots[-1] if is_earlier and self._snapshots else self._snapshot(stage)
        is_first = progress.completed % trainer.accumulate_grad_batches == 0
        has_gradients = not is_first if is_in_batch else unused_gradients is not None
        self._snapshots[:] = [own | {"gradients": [] if is_in_batch else unused_gradients or []}]
        weights = trainer.lightning_module.named_parameters()
        loaders, is_last = self._validation_loaders(), self._epoch_loop._num_ready_batches_reached()
        return {
            "stage": int(stage),
            "counts": self._counts(),
            "is_epoch_over": is_last and stage > Stage.FETCHED,
            "has_gradients": has_gradients,
            "is_in_batch": is_in_batch,
            "ranks": trainer.world_size,
            "batch_size": self._batch_size(),
            "trained": {key for key, one in weights if one.requires_grad},
            "accumulation": trainer.accumulate_grad_batches,
            "metrics": dict(trainer._logger_connector._callback_metrics),
            "reloads": [fit._last_train_dl_reload_epoch, self._val_loop._last_val_dl_reload_epoch],
            "has_workers": [getattr(one, "_iterator", None) is not None for one in loaders],
        }

    def plan_resume(self, note: State | None) -> None:
        """Once Lightning has loaded its counters, which a hook may have changed."""
        self.resuming = note if note and note["counts"] == self._counts() else None
        if self.resuming:
            self._val_loop._restarting = True  # which leaves out the sanity check

    def follow(self, combined: Any) -> list[Bookmark]:
        """What stands in for the loaders that are trained on."""
        known = {id(one.loader): one for one in self._bookmarks}
        loaders = combined.flattened
        self._bookmarks = [known[id(one)] if id(one) in known else Bookmark(one) for one in loaders]
        for bookmark in self._bookmarks:
            bookmark.is_held = self.resuming is not None
        return self._bookmarks

    def before_run(self) -> None:
        """Sets the counters as in a run that was never interrupted."""
        fit, note = self._trainer.fit_loop, self.resuming
        if note is None:
            return
        for loop in (fit, self._epoch_loop, self._val_loop):
            loop.on_iteration_done()  # so none of them is restarting
        is_between = _is_between_epochs(note)
        for epochs in (fit.epoch_progress.total, fit.epoch_progress.current):
            epochs.ready = epochs.started
            epochs.processed = epochs.completed = epochs.started - (not is_between)
        progress = self._epoch_loop.batch_progress
        for batches in (progress.total, progress.current):
            count = batches.ready - (note["stage"] == Stage.FETCHED)
            batches.ready = batches.started = batches.processed = batches.completed = count
        progress.is_last_batch = note["is_epoch_over"]

    def after_run_start(self) -> None:
        """That is after on_train_start, where a script may seed or draw."""
        trainer, fit, note = self._trainer, self._trainer.fit_loop, self.resuming
        if note is None:
            return
        snapshot, is_exact = self._choose_snapshot(note)
        fit._last_train_dl_reload_epoch, self._val_loop._last_val_dl_reload_epoch = note["reloads"]
        metrics = {
            key: one.to(trainer.strategy.root_device) for key, one in note["metrics"].items()
        }
        trainer._logger_connector._callback_metrics.update(metrics)
        logged.restore(trainer, snapshot["logged"])
        if note["is_in_batch"] and next(trainer.lightning_module.buffers(), None) is not None:
            logger.warning(
                "the checkpoint was saved within a batch, which is trained on again, so buffers "
                "such as those of BatchNorm may see it twice. For an exact resume, save between "
                "batches"
            )
        self._repeat_callbacks(note)
        self._restore_data(note, snapshot, is_exact)
        if note["has_gradients"]:
            is_alike = note["ranks"] == trainer.world_size
            saved = snapshot.get("gradients", []) if is_alike else []
            gradients.restore(trainer.optimizers, saved)
        if snapshot["rank"] == trainer.global_rank:  # a new rank keeps its own seed
            self._streams().load_state_dict(snapshot["random"])
        self.stage, self._snapshots[:] = Stage(note["stage"]), [snapshot]
        if _is_between_epochs(note):
            self.resuming = None
            self._end_epoch(self.stage)
        else:
            # Lightning then leaves out on_train_epoch_start, and makes no new iterator.
            fit._restart_stage = sys.modules[type(fit).__module__].RestartStage.RESTARTED_MID_EPOCH
            fit._resuming_from_checkpoint = True

    def begin_epoch(self, reset: Callable[[], None]) -> None:
        """`reset` sets the counters back for a new one."""
        note, self.resuming, epoch_loop = self.resuming, None, self._epoch_loop
        if note is None:
            return reset()
        if note["stage"] in (Stage.TRAINED, Stage.VALIDATED):
            epoch_loop._skip_next_val = note["stage"] == Stage.VALIDATED
            epoch_loop.on_advance_end(self._trainer.fit_loop._data_fetcher)
        return None

    def _end_epoch(self, stage: Stage) -> None:
        """What was left of the last one, without the hooks that had run."""
        if stage == Stage.EPOCH_DONE:
            return
        fit = self._trainer.fit_loop
        for epochs in (fit.epoch_progress.total, fit.epoch_progress.current):
            epochs.processed = epochs.completed = epochs.started - 1
        self.skips_hooks, self.skips_monitors = True, stage == Stage.MONITORED
        try:
            fit.on_advance_end()
        finally:
            self.skips_hooks = self.skips_monitors = False

    def _choose_snapshot(self, note: State) -> tuple[State, bool]:
        """And whether it is from the place of the save."""
        loaded, self._loaded = self._loaded or [self._snapshot(Stage.FETCHED)], []
        own = [one for one in loaded if one["batch"] == note["counts"][1]]
        passed = [one for one in own if one["stage"] <= note["stage"]]
        is_exact = bool(passed) and passed[-1]["stage"] >= min(note["stage"], Stage.TRAINED)
        if not is_exact:
            logger.warning(
                "one rank saved this checkpoint within a step, so the others' RNG state is not "
                "from there, and the resume is not exact. Save between steps, or on all ranks"
            )
        return (passed or loaded)[-1], is_exact

    def _restore_data(self, note: State, snapshot: State, is_exact: bool) -> None:
        trainer, fit = self._trainer, self._trainer.fit_loop
        is_alike = (note["ranks"], note["batch_size"]) == (trainer.world_size, self._batch_size())
        batches = self._fit_batches(note, is_alike)
        places = snapshot["places"] + [None] * len(self._bookmarks)
        for bookmark, place in zip(self._bookmarks, places, strict=False):
            bookmark.is_held = False
            set_epoch = sys.modules[type(fit).__module__]._set_sampler_epoch
            set_epoch(bookmark.loader, fit.epoch_progress.current.started - 1)
            if place and bookmark.accepts(place):
                bookmark.resume(place, None if is_alike and is_exact else batches)
            if _is_between_epochs(note):
                bookmark.leave()
        if not _is_between_epochs(note):
            iter(fit._data_fetcher)
            cycle = fit._combined_loader._iterator
            if len(snapshot["ended"]) == len(getattr(cycle, "_consumed", ())) > 0:
                cycle._consumed = list(map(max, cycle._consumed, snapshot["ended"]))
        # Persistent workers draw their seed only once, and had done so.
        if any(note["has_workers"]):
            trainer.validating = True
            self._val_loop.setup_data()
            trainer.training = True
            for loader, has_workers in zip(
                self._validation_loaders(), note["has_workers"], strict=False
            ):
                if has_workers:
                    iter(loader)

    def _fit_batches(self, note: State, is_alike: bool) -> int:
        """Sets and returns how many of this job's batches make up the part that was trained on."""
        trainer, progress = self._trainer, self._epoch_loop.batch_progress
        count, length = progress.current.ready, trainer.num_training_batches
        if note["is_epoch_over"] and not is_alike and length != math.inf:
            count = length
        elif not is_alike:
            count = count * note["batch_size"] // self._batch_size()
            count -= count % trainer.accumulate_grad_batches
        count = min(count, length)
        current = progress.current
        current.ready = current.started = current.processed = current.completed = count
        return int(count)

    def _batch_size(self) -> int:
        own = max((one.batch_size for one in self._bookmarks), default=1)
        return own * count_replicas(self._trainer.strategy)

    def _repeat_callbacks(self, note: State) -> None:
        """What three of Lightning's own have done as an epoch began, and do not keep."""
        trainer = self._trainer
        kinds = {kind.__name__ for one in trainer.callbacks for kind in type(one).__mro__}
        if "GradientAccumulationScheduler" in kinds:
            trainer.accumulate_grad_batches = note["accumulation"]
        if "BaseFinetuning" in kinds:
            for key, weight in trainer.lightning_module.named_parameters():
                weight.requires_grad |= key in note["trained"]
        for callback in trainer.callbacks:
            is_swa = any(k.__name__ == "StochasticWeightAveraging" for k in type(callback).__mro__)
            if is_swa and not _is_between_epochs(note):
                _begin_epoch_again(callback, trainer)

    def _snapshot(self, stage: Stage) -> State:
        fit = self._trainer.fit_loop
        ahead = len(getattr(fit._data_fetcher, "batches", ())) + (stage == Stage.FETCHED)
        iterator = getattr(fit._combined_loader, "_iterator", None)
        return {
            "stage": int(stage),
            "batch": self._counts()[1],
            "rank": self._trainer.global_rank,
            "random": self._streams().state_dict(),
            "places": [one.state(ahead) for one in self._bookmarks],
            "ended": list(getattr(iterator, "_consumed", ())),
            "logged": logged.read(self._epoch_loop._results),
        }

    def _streams(self) -> RandomStates:
        device = self._trainer.strategy.root_device
        gpu = {"cuda": torch.cuda.default_generators[device.index]} if device.type == "cuda" else {}
        return RandomStates(RandomStates.GLOBAL | gpu)

    def _counts(self) -> list[int]:
        epochs, batches = self._trainer.fit_loop.epoch_progress, self._epoch_loop.batch_progress
        return [epochs.current.processed, batches.total.ready, batches.current.ready]

    def _validation_loaders(self) -> list[Any]:
        return list(getattr(self._val_loop._combined_loader, "flattened", ()))

    @property
    def _epoch_loop(self) -> Any:
        return self._trainer.fit_loop.epoch_loop

    @property
    def _val_loop(self) -> Any:
        return self._epoch_loop.val_loop


def _begin_epoch_again(swa: Any, trainer: Any) -> None:
    """It puts its scheduler in place, and knows that it has this epoch's weights already.

    In its last epoch it also clears BatchNorm's statistics, which by now are that epoch's own.
    """
    module = trainer.lightning_module
    kept = {key: one.clone() for key, one in module.named_buffers()}
    swa.on_train_epoch_start(trainer, module)
    for key, one in module.named_buffers():
        one.copy_(kept[key])


def _is_between_epochs(note: State) -> bool:
    """max_steps ends an epoch early, and a longer run then goes on with that one."""
    return bool(note["is_epoch_over"] and note["stage"] >= Stage.EPOCH_ENDING)
