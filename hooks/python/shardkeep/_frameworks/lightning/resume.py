"""How a Trainer goes on from the place of a save.

Lightning's own restart begins the data again, and passes over what was still to come after the
save: the turns of other callbacks, a validation, the end of the epoch, or the step of a scheduler
that goes by a metric.
"""

import logging
import math
import sys
from collections.abc import Collection
from typing import Any

from shardkeep._frameworks.data.identity import holds_on_all_ranks
from shardkeep._frameworks.lightning import gradients, logged
from shardkeep._frameworks.lightning.loop import Loop, Stage, State
from shardkeep._frameworks.lightning.turns import BATCH_END, VALIDATION_END, is_a

logger = logging.getLogger("shardkeep")


class Resume:
    """The loop calls its methods in their order. `note` is what `Loop.describe` gave."""

    def __init__(self, loop: Loop, note: State) -> None:
        self._loop, self._trainer, self._note = loop, loop.trainer, note
        self._stage = Stage(note["stage"])
        # max_steps ends an epoch early, and a longer run then goes on with that one.
        self.is_between_epochs = bool(note["is_epoch_over"] and self._stage >= Stage.EPOCH_ENDING)
        self.epoch_enders: list[str] | None = None  # who has yet to end it, within `end_epoch`
        self._arguments: list[Any] = []
        self._spent: list[str] = []
        loop.epoch_loop.val_loop._restarting = True  # which leaves out the sanity check

    def set_counters(self) -> None:
        """As in a run that was never interrupted."""
        fit, epoch_loop = self._trainer.fit_loop, self._loop.epoch_loop
        for one in (fit, epoch_loop, epoch_loop.val_loop):
            one.on_iteration_done()  # so none of them is restarting
        for epochs in (fit.epoch_progress.total, fit.epoch_progress.current):
            epochs.ready = epochs.started
            epochs.processed = epochs.completed = epochs.started - (not self.is_between_epochs)
        progress = epoch_loop.batch_progress
        for batches in (progress.total, progress.current):
            _set_count(batches, batches.ready - (self._stage == Stage.FETCHED))
        progress.is_last_batch = self._note["is_epoch_over"]

    def restore(self, tracked: Collection[Any]) -> None:
        """After on_train_start, where a script may seed or draw. All ranks."""
        loop, trainer, note, fit = self._loop, self._trainer, self._note, self._trainer.fit_loop
        loaded, loop.loaded = loop.loaded, {}
        snapshot, is_exact = self._choose_snapshot(loaded.get("snapshots"))
        self._arguments, unused = loaded.get("arguments", []), snapshot.pop("gradients", [])
        self._warn_of_repeats()
        self._repeat_callbacks()
        is_same_data = loop.data.accept(snapshot["data"])
        keeps_count = self._keeps_count()
        is_alike = keeps_count and note["ranks"] == trainer.world_size
        if note["has_gradients"] and keeps_count:
            window = loaded.get("window", []) if is_same_data else []
            self._restore_gradients(tracked, unused, window, is_alike)
        elif note["has_gradients"] and not self._can_go_back():
            gradients.warn_of_loss()
        self._restore_metrics(snapshot)
        batches = self._fit_batches(keeps_count)
        place = None if is_alike and is_exact else batches
        loop.data.go_to(snapshot["data"], place, ends_epoch=self.is_between_epochs)
        self._restore_validation()
        if snapshot["rank"] == trainer.global_rank:  # a new rank keeps its own seed
            loop.streams().load_state_dict(snapshot["random"])
        loop.stage, loop.snapshots[:] = self._stage, [snapshot]
        loop.turns.has_just_resumed = True
        if not self.is_between_epochs:
            # Lightning then leaves out on_train_epoch_start.
            fit._restart_stage = sys.modules[type(fit).__module__].RestartStage.RESTARTED_MID_EPOCH

    def end_epoch(self) -> None:
        """If it `is_between_epochs`: what was left of the last one."""
        if self._stage == Stage.EPOCH_DONE:
            return
        fit = self._trainer.fit_loop
        for epochs in (fit.epoch_progress.total, fit.epoch_progress.current):
            epochs.processed = epochs.completed = epochs.started - 1
        self.epoch_enders = self._note["waiting"]
        fit.on_advance_end()

    def end_batch(self) -> None:
        """Otherwise: what was left of the last one."""
        trainer, loop, epoch_loop = self._trainer, self._loop, self._loop.epoch_loop
        waiting = self._note["waiting"]
        if self._stage == Stage.TRAINED and holds_on_all_ranks(bool(self._arguments)):
            loop.give_hook(BATCH_END, self._arguments, waiting)
        elif self._stage == Stage.TRAINED:
            arguments = None, None, epoch_loop.batch_idx
            loop.give_hook(BATCH_END, arguments, loop.turns.without_arguments(waiting))
        elif self._stage == Stage.VALIDATED:
            trainer.validating = True
            loop.give_hook(VALIDATION_END, (), waiting)
            trainer.training = True
            loop.metrics.reset(self._spent)
            loop.reach(Stage.VALIDATED)
        else:
            return
        epoch_loop._skip_next_val = self._stage == Stage.VALIDATED
        epoch_loop.on_advance_end(trainer.fit_loop._data_fetcher)

    def _choose_snapshot(self, loaded: list[State] | None) -> tuple[State, bool]:
        """And whether it is from the place of the save."""
        loaded = loaded or [self._loop.snapshot(Stage.FETCHED)]
        place = self._stage, self._note["turn"]
        own = [one for one in loaded if one["batch"] == self._note["counts"][1]]
        # Only a rank that called has that key, in its only snapshot.
        passed = [one for one in own if "gradients" in one or (one["stage"], one["turn"]) <= place]
        is_exact = bool(passed) and passed[-1]["stage"] >= min(self._stage, Stage.TRAINED)
        if not is_exact:
            logger.warning(
                "one rank saved this checkpoint within a step, so the others' RNG state is not "
                "from there, and the resume is not exact. Save between steps, or on all ranks"
            )
        return (passed or loaded)[-1], is_exact

    def _warn_of_repeats(self) -> None:
        note, buffers = self._note, self._trainer.lightning_module.buffers()
        if note["is_in_batch"] and next(buffers, None) is not None:
            logger.warning(
                "the checkpoint was saved within a batch, which is trained on again, so buffers "
                "such as those of BatchNorm may see it twice. For an exact resume, save between "
                "batches"
            )
        if note["repeated"]:
            logger.warning(
                "the resume begins again the batch, validation or epoch in which the checkpoint "
                "was saved, so %s may count it twice. For an exact resume, save at the end of one",
                ", ".join(note["repeated"]),
            )

    def _repeat_callbacks(self) -> None:
        """What three of Lightning's own have done as an epoch began, and do not keep."""
        trainer, note = self._trainer, self._note
        for callback in trainer.callbacks:
            if is_a(callback, "GradientAccumulationScheduler"):
                trainer.accumulate_grad_batches = note["accumulation"]
            elif is_a(callback, "BaseFinetuning"):
                for key, weight in trainer.lightning_module.named_parameters():
                    weight.requires_grad |= key in note["trained"]
            elif is_a(callback, "StochasticWeightAveraging") and not self.is_between_epochs:
                _begin_epoch_again(callback, trainer)

    def _keeps_count(self) -> bool:
        """Whether its batches, and any that are accumulated, have as many samples as before."""
        note = self._note
        is_same_window = note["accumulation"] == self._trainer.accumulate_grad_batches
        return note["batch_size"] == self._loop.data.batch_size and (
            is_same_window or not note["has_gradients"]
        )

    def _can_go_back(self) -> bool:
        """To the last step, by the count of this epoch's batches."""
        trainer = self._trainer
        is_counted = (
            trainer.lightning_module.automatic_optimization
            and not trainer.strategy.handles_gradient_accumulation
        )
        return is_counted and not (self._note["is_epoch_over"] or self._loop.data.has_own_place)

    def _restore_gradients(
        self, tracked: Collection[Any], saved: gradients.State, window: list[State], is_alike: bool
    ) -> None:
        loop, last = self._loop, self._loop.counts()[1]
        if gradients.restore(tracked, saved if is_alike else []):
            loop.window.batches[:] = [one for one in window if one["batch"] <= last]
        elif not loop.window.compute_again(window, last, loop.streams() if is_alike else None):
            gradients.warn_of_loss()

    def _restore_metrics(self, snapshot: State) -> None:
        trainer, loop = self._trainer, self._loop
        is_own = snapshot["rank"] == trainer.global_rank
        device = trainer.strategy.root_device
        latest = {key: one.to(device) for key, one in self._note["metrics"].items()}
        trainer._logger_connector._callback_metrics.update(latest)
        loop.metrics.restore(snapshot["metrics"] if is_own else {})
        logged.restore(trainer, snapshot["logged"], loop.metrics.by_name, is_own)
        self._spent = snapshot["spent"]
        if self._stage != Stage.VALIDATED:
            loop.metrics.reset(self._spent)

    def _fit_batches(self, keeps_count: bool) -> int:
        """Sets and returns how many of this job's batches make up the part that was trained on."""
        trainer, note, progress = self._trainer, self._note, self._loop.epoch_loop.batch_progress
        count, length = progress.current.ready, trainer.num_training_batches
        if note["is_epoch_over"] and not keeps_count and length != math.inf:
            count = length
        elif not keeps_count:
            count -= count % note["accumulation"]  # whose gradients no step has used
            count = count * note["batch_size"] // self._loop.data.batch_size
            count -= count % trainer.accumulate_grad_batches
        _set_count(progress.current, count := min(count, length))
        return int(count)

    def _restore_validation(self) -> None:
        trainer, val_loop, note = self._trainer, self._loop.epoch_loop.val_loop, self._note
        trainer.fit_loop._last_train_dl_reload_epoch, val_loop._last_val_dl_reload_epoch = note[
            "reloads"
        ]
        # Persistent workers draw their seed only once, and had done so.
        if any(note["has_workers"]):
            trainer.validating = True
            val_loop.setup_data()
            trainer.training = True
            loaders = self._loop.validation_loaders()
            for loader, has_workers in zip(loaders, note["has_workers"], strict=False):
                if has_workers:
                    iter(loader)


def _set_count(batches: Any, count: int) -> None:
    batches.ready = batches.started = batches.processed = batches.completed = count


def _begin_epoch_again(swa: Any, trainer: Any) -> None:
    """It puts its scheduler in place, and knows that it has this epoch's weights already.

    In its last epoch it also clears BatchNorm's statistics, which by now are that epoch's own.
    """
    module = trainer.lightning_module
    kept = {key: one.clone() for key, one in module.named_buffers()}
    swa.on_train_epoch_start(trainer, module)
    for key, one in module.named_buffers():
        one.copy_(kept[key])
