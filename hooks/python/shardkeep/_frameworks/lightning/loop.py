"""Where a Trainer's fit loop stands, and what a save must hold for a resume from exactly there."""

import contextlib
import enum
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from shardkeep._frameworks.lightning import gradients, logged
from shardkeep._frameworks.lightning.metrics import Metrics
from shardkeep._frameworks.lightning.train_data import TrainData
from shardkeep._frameworks.lightning.turns import BATCH_END, EPOCH_END, VALIDATION_END, Turns
from shardkeep._frameworks.lightning.window import Window
from shardkeep.extend import RandomStates

State = dict[str, Any]


class Stage(enum.IntEnum):
    """What the loop has done last. Checkpoints hold the numbers."""

    FETCHED = 1
    TRAINED = 2
    VALIDATED = 3
    BATCH_DONE = 4
    EPOCH_ENDING = 5  # in its hooks
    EPOCH_DONE = 6


# Each of these hooks begins a stage.
ENDINGS = {BATCH_END: Stage.TRAINED, VALIDATION_END: Stage.VALIDATED, EPOCH_END: Stage.EPOCH_ENDING}


class Loop:
    """As a tracked object it has what each rank needs for itself.

    When one rank saves, the others have gone on to their next collective. So each keeps snapshots
    of the places that it has passed since the last one, in lists that the keeper holds too.
    """

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.stage: Stage | None = None
        self.data = TrainData(trainer)
        self.metrics = Metrics()
        self.turns = Turns(trainer)
        self.window = Window(trainer, self.data)
        self.snapshots: list[State] = []
        self.loaded: State = {}  # what `state_dict` gave, until the loop goes on
        self._before_fetch: State = {}
        self._step = 0  # as the batch began

    @property
    def epoch_loop(self) -> Any:
        return self.trainer.fit_loop.epoch_loop

    def state_dict(self) -> State:
        arguments, window = self.turns.arguments, self.window.batches
        return {"snapshots": self.snapshots, "window": window, "arguments": arguments}

    def load_state_dict(self, state: State) -> None:
        self.loaded = state

    def find_metrics(self) -> None:
        module = self.trainer.lightning_module
        of_callbacks = {
            f"{callback.state_key}.{key}": one
            for callback in self.trainer.callbacks
            for key, one in vars(callback).items()
            if one is not module
        }
        self.metrics.find({"": module} | of_callbacks)

    def begin_fetch(self) -> None:
        """A batch that a save breaks off begins again here, since its transfer may draw too."""
        self._before_fetch = self._place()
        self.window.begin_batch(self._before_fetch)

    def begin_batch(self) -> None:
        self.stage, self._step = Stage.FETCHED, self.trainer.global_step
        self.turns.begin_batch()
        # An older Lightning has no collective between two batches.
        oldest = self.counts()[1] - max(len(self.window.batches), 1)
        kept = [one for one in self.snapshots if one["batch"] >= oldest]
        self.snapshots[:] = *kept, self.snapshot(Stage.FETCHED, self._before_fetch)

    def reach(self, stage: Stage) -> None:
        """Any later one."""
        self.stage = stage
        if stage != Stage.BATCH_DONE:  # nothing is drawn just before that
            self.snapshots.append(self.snapshot(stage))

    def give_hook(self, hook: str, arguments: Sequence[Any], only: list[str] | None = None) -> None:
        """One of the ENDINGS, to all or `only` to those."""
        if hook == BATCH_END and only is None:
            self.window.end_batch(arguments[0])
        self.turns.give(hook, arguments, lambda: self.reach(ENDINGS[hook]), only)

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        lists = [(one, list(one)) for one in self.state_dict().values()]
        try:
            yield
        finally:
            for live, before in lists:
                live[:] = before

    def describe(self, unused_gradients: gradients.State | None) -> State | None:
        """The note for a resume, or None if training has not begun. Call it within `saving`."""
        trainer, stage, turns = self.trainer, self.stage, self.turns
        if stage is None:
            return None
        progress, val_loop = self.epoch_loop.batch_progress.current, self.epoch_loop.val_loop
        is_in_batch = stage == Stage.FETCHED and progress.started > progress.completed
        waiting, turn = turns.waiting, turns.taken
        if has_stepped := is_in_batch and trainer.global_step > self._step:
            stage, is_in_batch = Stage.TRAINED, False
            waiting, turn = turns.takers_of(BATCH_END), 0
        # What is broken off is done again from its start. And training has drawn nothing since.
        is_earlier = stage == Stage.FETCHED or trainer.state.fn != "fit" or not trainer.training
        is_earlier &= stage != Stage.VALIDATED
        own = self.snapshots[-1] if is_earlier and self.snapshots else self.snapshot(stage)
        has_gradients = unused_gradients is not None
        if is_in_batch and turns.has_had_backward:  # whose gradients are among them
            is_manual = not trainer.lightning_module.automatic_optimization
            has_gradients, unused_gradients = is_manual or len(self.window.batches) > 1, None
        self.snapshots[:] = [own | {"gradients": unused_gradients or []}]
        turns.drop_arguments_unless_needed()
        if not has_gradients:
            self.window.batches.clear()
        weights = trainer.lightning_module.named_parameters()
        is_last = self.epoch_loop._num_ready_batches_reached()
        return {
            "stage": int(stage),
            "turn": turn,
            "waiting": waiting,
            "repeated": [] if has_stepped else turns.repeated(),
            "counts": self.counts(),
            "is_epoch_over": is_last and stage > Stage.FETCHED,
            "has_gradients": has_gradients,
            "is_in_batch": is_in_batch,
            "ranks": trainer.world_size,
            "batch_size": self.data.batch_size,
            "trained": {key for key, one in weights if one.requires_grad},
            "accumulation": trainer.accumulate_grad_batches,
            "metrics": dict(trainer._logger_connector._callback_metrics),
            "reloads": [
                trainer.fit_loop._last_train_dl_reload_epoch,
                val_loop._last_val_dl_reload_epoch,
            ],
            "has_workers": [
                getattr(one, "_iterator", None) is not None for one in self.validation_loaders()
            ],
        }

    def snapshot(self, stage: Stage, place: State | None = None) -> State:
        return (place or self._place()) | {
            "stage": int(stage),
            "turn": self.turns.taken if stage in ENDINGS.values() else 0,
            "batch": self.counts()[1],
            "rank": self.trainer.global_rank,
            "logged": logged.read(self.epoch_loop._results, self.metrics.by_name),
            "metrics": self.metrics.read(),
            "spent": self._spent_metrics() if stage == Stage.VALIDATED else [],
        }

    def streams(self) -> RandomStates:
        device = self.trainer.strategy.root_device
        gpu = {"cuda": torch.cuda.default_generators[device.index]} if device.type == "cuda" else {}
        return RandomStates(RandomStates.GLOBAL | gpu)

    def counts(self) -> list[int]:
        epochs, batches = self.trainer.fit_loop.epoch_progress, self.epoch_loop.batch_progress
        return [epochs.current.processed, batches.total.ready, batches.current.ready]

    def validation_loaders(self) -> list[Any]:
        return list(getattr(self.epoch_loop.val_loop._combined_loader, "flattened", ()))

    def _spent_metrics(self) -> list[str]:
        """Lightning resets those that a validation has logged only after its last hook."""
        values = {id(one.value) for one in self.epoch_loop.val_loop._results.values()}
        return [name for name, one in self.metrics.by_name.items() if id(one) in values]

    def _place(self) -> State:
        return {"random": self.streams().state_dict(), "data": self.data.read()}
