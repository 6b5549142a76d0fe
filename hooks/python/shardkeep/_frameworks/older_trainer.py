"""The Trainer of transformers before 5.3, whose whole training loop is one method.

That takes its place in the data from the step, and in some versions miscounts the batches of a
resumed epoch. So it is told of no checkpoint of ours, and its first epoch is just the rest of one.
The methods are replaced on the instance, since many a subclass has its own copy of the loop.
"""

import functools
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import transformers
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import has_length

from shardkeep._compat import older_names
from shardkeep._compat.internals import require
from shardkeep._frameworks import folders

logger = logging.getLogger("shardkeep")

_FEATURE = "Trainer's undivided loop"
_ADAPT_LOADER = "deepspeed_ulysses_dl_adapter"


def adapt(trainer: Any, stack: ExitStack) -> None:
    """Until `stack` closes, such a loop calls our Trainer's methods where a newer one would."""
    if older_names.has(_FEATURE):
        require(_FEATURE)
        _wrap(stack, trainer, "_inner_training_loop", functools.partial(_train, trainer))
        _await_last_save(trainer, stack)
    if older_names.has("Trainer's batches with no step"):
        _allow_for_batches_with_no_step(trainer, stack)


def _await_last_save(trainer: Any, stack: ExitStack) -> None:
    """After its loop it loads the best model, logs the totals, prunes, and calls on_train_end."""

    def load_best(original: Any) -> Any:
        trainer._await_save()
        return original()

    def log(original: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        if "train_loss" in logs:
            trainer._await_save()
        return original(logs, *args, **kwargs)

    _wrap(stack, trainer, "_load_best_model", load_best)
    _wrap(stack, trainer, "log", log)


def _allow_for_batches_with_no_step(trainer: Any, stack: ExitStack) -> None:
    """An epoch may end with some, whose gradients then count in the next one's first step."""

    def end_epoch(original: Any, args: Any, state: Any, control: Any) -> Any:
        if position := trainer._prepared.positions.of(trainer.callback_handler.train_dataloader):
            position.learns_cap = control.should_epoch_stop
        return original(args, state, control)

    def save(original: Any, *args: Any, **kwargs: Any) -> Any:
        if trainer.accelerator.sync_gradients:
            return original(*args, **kwargs)
        if trainer.is_world_process_zero():
            logger.warning(
                "transformers 4.51 has ended an epoch with batches that no step has used. A resume "
                "from step %d takes them again, and may not be exact. For an exact one, save by "
                "steps, or use transformers 4.52 or later",
                trainer.state.global_step,
            )
        return original(*args, **kwargs, allow_gradients=True)

    _wrap(stack, trainer.callback_handler, "on_epoch_end", end_epoch)
    _wrap(stack, trainer._prepared, "save", save)


def _train(trainer: Any, loop: Any, batch_size: int, **options: Any) -> Any:
    checkpoint, resumption = options["resume_from_checkpoint"], None
    ours = checkpoint if folders.is_ours(checkpoint) else None

    def begin_preparations(get_loader: Any) -> Any:
        nonlocal resumption
        loader = get_loader()
        preparations.enter_context(trainer._tracking(loader, ours))
        resumption = _Resumption(trainer, loader, ours, training) if ours else None
        return loader if resumption is None else resumption

    def adapt_loader(original: Any, loader: Any, model: Any) -> Any:
        adapter = original(loader if resumption is None else resumption.loader, model)
        trainer._prepared.positions.note_results(adapter)
        if resumption is None:
            return adapter
        resumption.loader = adapter
        return resumption

    def end_preparations(load_stock: Any, stock: str | None) -> None:
        # With a model that an earlier train() has wrapped, it prepares no optimizer.
        if not trainer.accelerator._optimizers:
            trainer.optimizer = trainer.accelerator.prepare_optimizer(trainer.optimizer)
        preparations.close()
        if resumption is None:
            load_stock(stock)
        else:
            resumption.load_state()

    if ours:
        options["resume_from_checkpoint"] = None
        if not trainer.args.auto_find_batch_size:
            batch_size = trainer.args.train_batch_size  # and not that of the saving job's ranks
    with ExitStack() as training, ExitStack() as preparations:
        _wrap(preparations, trainer, "get_train_dataloader", begin_preparations)
        _wrap(preparations, trainer, "_load_optimizer_and_scheduler", end_preparations)
        if hasattr(trainer.accelerator, _ADAPT_LOADER):
            _wrap(preparations, trainer.accelerator, _ADAPT_LOADER, adapt_loader)
        return loop(batch_size=batch_size, **options)


class _Resumption:
    """Stands in for the data loader, and keeps the Trainer's state at the whole run's numbers."""

    def __init__(self, trainer: Any, loader: Any, checkpoint: str, stack: ExitStack) -> None:
        self.loader, self._trainer, self._checkpoint = loader, trainer, checkpoint
        self._state = transformers.TrainerState.load_from_json(
            os.path.join(checkpoint, TRAINER_STATE_NAME)
        )
        self._saved_epoch = self._state.epoch
        self._epochs = self._epochs_left = self._epoch = 0
        self._skipped = self._taken = self._length = 0  # in batches, of this epoch
        self._owes_rng = True
        _wrap(stack, trainer, "set_initial_training_values", self._plan)
        for event, around in (
            ("on_train_begin", self._begin_training),
            ("on_epoch_begin", self._begin_epoch),
            ("on_step_begin", self._begin_step),
            ("on_step_end", self._end_step),
            ("on_epoch_end", self._end_epoch),
        ):
            _wrap(stack, trainer.callback_handler, event, around)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader) - self._skipped

    def __iter__(self) -> Iterator[Any]:
        loader = self.loader
        if self._length and self._skipped:
            loader = self._trainer.get_resumed_dataloader(loader, self._skipped)
            self._set_epoch_of(loader)
        for batch in loader:
            self._taken += 1
            yield batch

    def set_epoch(self, _counted_from_here: int) -> None:
        self._set_epoch_of(self.loader)

    def load_state(self) -> None:
        trainer = self._trainer
        trainer.state = self._state
        compare = getattr(trainer, "compare_trainer_and_checkpoint_args", None)
        (compare or transformers.trainer.compare_trainer_and_checkpoint_args)(
            trainer.args, trainer.state
        )
        trainer._load_callback_state()

    def _set_epoch_of(self, loader: Any) -> None:
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(self._epoch)

    def _plan(self, original: Any, args: Any, _stand_in: Any, *further: Any) -> tuple[Any, ...]:
        """By the step, which is all there is to go by if the data has no position."""
        self._epochs, steps_in_epoch, *others = original(args, self.loader, *further)
        self._epoch, steps = divmod(self._state.global_step, steps_in_epoch)
        self._skipped = 0 if args.ignore_data_skip else steps * args.gradient_accumulation_steps
        self._epochs_left = max(self._epochs - self._epoch, 0)
        # The data may be further on than the step, and then takes another epoch to the last one.
        return self._epochs_left and self._epochs_left + 1, steps_in_epoch, *others

    def _begin_training(self, original: Any, args: Any, state: Any, control: Any) -> Any:
        trainer = self._trainer
        state.epoch, state.num_train_epochs = self._saved_epoch, self._epochs
        trainer.callback_handler.train_dataloader = self.loader
        skipped = trainer._resume_position(self.loader)
        if trainer._next_epoch is not None:
            self._epoch, self._skipped = trainer._next_epoch, skipped
        return original(args, state, control)

    def _begin_epoch(self, original: Any, args: Any, state: Any, control: Any) -> Any:
        endless = args.max_steps * args.gradient_accumulation_steps
        self._taken, self._length = 0, len(self.loader) if has_length(self.loader) else endless
        control = original(args, state, control)
        if self._owes_rng:
            self._trainer._resume_position(self.loader)  # again, since a callback may have drawn
        elif (
            position := self._trainer._prepared.positions.of(self.loader)
        ) and position.resume_point():
            position.forget()  # the loop has left the rest of that epoch with no step
        if not self._skipped:
            self._load_rng()
        return control

    def _begin_step(self, original: Any, *args: Any) -> Any:
        self._load_rng()
        return original(*args)

    def _end_step(self, original: Any, args: Any, state: Any, control: Any) -> Any:
        state.epoch = self._epoch + (self._skipped + self._taken) / self._length
        return original(args, state, control)

    def _end_epoch(self, original: Any, *args: Any) -> Any:
        control = original(*args)
        self._epoch, self._epochs_left, self._skipped = self._epoch + 1, self._epochs_left - 1, 0
        if self._epochs_left == 0 and control.should_epoch_stop:
            control.should_training_stop = True
        return control

    def _load_rng(self) -> None:
        if self._owes_rng:
            self._owes_rng = False
            self._trainer._load_rng_state(self._checkpoint)


def _wrap(stack: ExitStack, owner: object, name: str, around: Callable[..., Any]) -> None:
    """Has `owner.name(...)` call `around(original, ...)`."""
    own = vars(owner)
    if name in own:
        stack.callback(own.__setitem__, name, own[name])
    else:
        stack.callback(own.pop, name)
    own[name] = functools.partial(around, getattr(owner, name))
