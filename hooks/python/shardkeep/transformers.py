"""transformers' Trainer, with checkpoints that are whole or absent."""

import contextlib
import copy
import functools
import math
import numbers
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import transformers
from accelerate import skip_first_batches
from torch import nn
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import has_length

from shardkeep import Keeper, Saving
from shardkeep._compat.internals import require
from shardkeep._frameworks import folder_readers, folders, older_trainer
from shardkeep._frameworks.adoption import adopted
from shardkeep._frameworks.companions import Companions
from shardkeep._frameworks.data import loaders, ulysses
from shardkeep._frameworks.data.evaluation import StartedLoaders
from shardkeep._frameworks.prepared import Prepared
from shardkeep.accelerate import Accelerator
from shardkeep.errors import DamagedError, Error, NoCheckpointError
from shardkeep.extend import (
    Callers,
    Model,
    Moment,
    Omit,
    RandomStates,
    bare_module,
    local_folder,
    run_on_lowest,
)

__all__ = ["Trainer"]

# A subclass's version of one may read the weights back.
_WRITE_IN_A_CHECKPOINT = (
    "save_model",
    "_save",
    "_save_optimizer_and_scheduler",
    "_save_scaler",
    "_save_rng_state",
)


class Trainer(transformers.Trainer):
    """transformers' Trainer, with the same arguments, whose checkpoints resume on any layout.

    It takes its configuration from $SHARDKEEP_CONFIG or ./shardkeep.toml, if there is one.

    Example:
        Trainer(model, arguments, train_dataset=data).train(resume_from_checkpoint=True)
    """

    model: Any
    args: Any
    control: Any
    _loaded_streams: dict[str, Any] | None = None
    _companions: Companions | None = None
    _started_loaders: StartedLoaders | None = None
    _loads_later = False
    _next_epoch: int | None = None  # of the data, after a resume that has restored its position
    _trial: Any = None  # upstream's, in a hyperparameter search
    _saved: frozenset[str] = frozenset()  # folders, which another host may have
    _saving: Saving | None = None  # the last
    _is_writer: bool | None = None  # in a save hook: whether this rank writes the files
    _is_made = False
    _saves_only_model: bool | None = None  # the argument, while upstream is told otherwise

    @functools.wraps(transformers.Trainer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require("Trainer")
        require("Accelerator")
        try:
            super().__init__(*args, **kwargs)
        finally:
            if self._saves_only_model is not None:
                self.args.save_only_model = self._saves_only_model
            self._saves_only_model, self._is_made = None, True

    @property
    def _prepared(self) -> Prepared:
        prepared: Prepared = self.accelerator._prepared
        return prepared

    @property
    def _keeper(self) -> Keeper:
        return self._prepared.integration.keeper

    def create_accelerator_and_postprocess(self) -> None:
        require("Trainer's epochs")
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = adopted(self.accelerator.__class__, Accelerator)
        self._prepared.loaders = []  # it prepares another for each evaluation
        self._prepared.saver = weakref.WeakMethod(self._save_unasked)
        # Upstream goes on to refuse to save the optimizer of a model that was sharded as it loaded.
        model = getattr(self, "model", None)  # an older one has none yet
        is_sharded = getattr(model, "is_distributed_loading_by_transformers", False)
        if is_sharded and not self._is_made:
            self._saves_only_model, self.args.save_only_model = self.args.save_only_model, True

    @functools.wraps(transformers.Trainer.train)
    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As in transformers. On all ranks.

        Args:
            resume_from_checkpoint: A checkpoint of any layout, or True for the newest whole one.
            *args: As in transformers.
            **kwargs: As in transformers.

        Returns:
            The `TrainOutput`.

        Raises:
            RefusedError: Another live job saves in `output_dir`.
            DamagedError: No checkpoint there is whole.
            MismatchError: The checkpoint does not fit the model or the optimizer.

        Example:
            trainer.train(resume_from_checkpoint=True)
        """
        while True:
            # Upstream would do so next, and the old keeper would take with it what it had found.
            if resume_from_checkpoint:
                self._prepared.release()
            if self.args.save_strategy != "no":
                self._prepared.integration.claim(self.args.output_dir)
            found = self._find_checkpoint(resume_from_checkpoint)
            try:
                return self._train_from(found, resume_from_checkpoint, *args, **kwargs)
            except DamagedError:
                # In a bucket damage shows only now. The next search passes over it, or raises.
                again = self._loads_later and self._find_checkpoint(resume_from_checkpoint)
                if not (found and again) or again.name == found.name:
                    raise
            finally:
                self._loads_later = False

    def _find_checkpoint(self, asked: Any) -> Path | None:
        """Before upstream reads its state from there. A damaged newest one is passed over."""
        # A rank that sees no folder may be on another host than the checkpoint.
        if not asked or folders.is_stock(self._folder_to_resume(asked)):
            return None
        source = self.args.output_dir if asked is True else asked
        try:
            return self._prepared.integration.find(source, TRAINER_STATE_NAME)
        except NoCheckpointError:
            return None

    def _folder_to_resume(self, asked: Any) -> Any:
        return folders.highest(self.args.output_dir) if asked is True else asked

    def _train_from(self, found: Path | None, asked: Any, *args: Any, **kwargs: Any) -> Any:
        self._saved, self._saving, self._loads_later = frozenset(), None, found is not None
        folder = self._folder_to_resume(asked)
        with contextlib.ExitStack() as stack:
            if folder and folders.is_stock(folder):
                stack.enter_context(folders.loading_stock(folder, self.accelerator))
            older_trainer.adapt(self, stack)
            try:
                result = super().train(os.fspath(found) if found else asked, *args, **kwargs)
            except BaseException:
                with contextlib.suppress(Error):  # the script's own failure says more
                    self._await_save()
                raise
        if self._saving:
            self._remove_unless_best(self._saving.wait())
        return result

    def _remove_unless_best(self, last: Path) -> None:
        """As upstream has done by now, unless it is in a bucket or was still on its way."""
        best = self.state.best_model_checkpoint
        is_surplus = self.args.save_total_limit == 1 and best and Path(best).name != last.name
        if is_surplus and self.is_world_process_zero():
            self._prepared.integration.remove(last)

    def _await_save(self) -> None:
        """A drain from `checkpoint.local_dir` goes on meanwhile."""
        if self._saving:
            self._saving.wait(local=True)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._await_save()
        return super()._finalize_training(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Writes the model for `from_pretrained`, from any rank or all, under any engine.

        Args:
            output_dir: The folder. The default is that of the training arguments.

        Raises:
            RankError: Another rank is lost or late.

        Example:
            trainer.save_model("final")
        """
        tracked = self._prepared.model(self.model)
        directory = self.args.output_dir if output_dir is None else output_dir
        if tracked is None:
            with local_folder(directory) as folder:
                super().save_model(folder, _internal_call)
            return
        if self._is_writer is not None:
            callers = Callers(are_all=False, is_lowest=self._is_writer)
        else:
            callers = tracked.callers("save_model()")
        run_on_lowest(callers, lambda: self._write_model(tracked, directory))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        """Upstream would drop a best checkpoint that is in a bucket, which is no directory."""
        with folders.taking_urls_for_folders():
            return super()._init_training_state(*args, **kwargs)

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None
    ) -> Any:
        ours = resume_from_checkpoint if folders.is_ours(resume_from_checkpoint) else None
        with self._tracking(train_dataloader, ours):
            result = super()._prepare_for_training(
                max_steps, train_dataloader, None if ours else resume_from_checkpoint
            )
            self._prepared.positions.note_results(result)
        return result

    @contextlib.contextmanager
    def _tracking(self, train_dataloader: Any, ours: str | None) -> Iterator[None]:
        """Around upstream's preparations. It then loads that checkpoint, if one is given."""
        prepared, accelerator = self._prepared, self.accelerator
        prepared.loaders = [train_dataloader]
        prepared.positions.trainers_accumulation = self.args.gradient_accumulation_steps
        with prepared.preparing():
            yield
            # It prepares no scheduler, and no model that an earlier call has wrapped.
            bare = bare_module(self.model_wrapped)
            others = [model for model in accelerator._models if bare_module(model) is not bare]
            accelerator._models = [self.model_wrapped, *others]
            accelerator._schedulers = [self.lr_scheduler]
        self._companions = Companions(prepared.integration, self)
        self._started_loaders = StartedLoaders(self)
        prepared.integration.track(
            {"@late_models": self._companions, "@evaluation": self._started_loaders}
        )
        self._loaded_streams, self._next_epoch = None, None
        if ours and "optimizer" in folders.objects_in(ours):
            self._keeper.load(ours)
            self._loaded_streams = RandomStates(RandomStates.GLOBAL).state_dict()
            self._companions.restore_copies(ours)
        elif ours:
            self._keeper.load(ours, only=["model"])
        self._loads_later = False

    def _resume_position(self, train_dataloader: Any) -> int:
        """As an epoch begins. After a load, sets `_next_epoch` and gives the batches to skip."""
        position, skipped = self._prepared.positions.of(train_dataloader), 0
        if self._loaded_streams is not None and position and position.resume_point():
            if self.args.ignore_data_skip:
                position.forget()
            else:
                self._next_epoch, skipped = position.resume_point() or (0, 0)
                RandomStates(RandomStates.GLOBAL).load_state_dict(self._loaded_streams)
        return skipped

    def _run_epoch(self, **loop: Any) -> None:
        """Upstream takes the place in the data from the step.

        That is wrong at another batch size, and in a stream's second pass.
        """
        position = self._prepared.positions.of(loop["train_dataloader"])
        is_last = loop["epoch"] + 1 >= self.state.num_train_epochs
        if position and has_length(position.loader):
            position.epoch_length = loop["steps_in_epoch"]  # even if its sampler has grown since
        skipped = self._resume_position(loop["train_dataloader"])
        if self._next_epoch is None:
            super()._run_epoch(**loop)
            return
        if position and loaders.is_stream(position.loader) and not has_length(position.loader):
            loop["num_update_steps_per_epoch"] += skipped  # which stands for "enough"
        while True:
            epoch, self._next_epoch = self._next_epoch, self._next_epoch + 1
            place = {"epochs_trained": epoch, "steps_trained_in_current_epoch": skipped}
            super()._run_epoch(**loop | place | {"epoch": epoch})
            # The data may be further on than the step, and then takes more epochs to the last one.
            is_over = self.control.should_training_stop or self.control.should_epoch_stop
            if not is_last or is_over or self.state.global_step >= self.state.max_steps:
                return
            skipped = 0
            self.control = self.callback_handler.on_epoch_begin(self.args, self.state, self.control)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """As in transformers, but it also works under sequence parallelism.

        Args:
            dataloader: That of the training.
            num_batches: How many of its epoch have been trained on.

        Example:
            rest = trainer.get_resumed_dataloader(trainer.get_train_dataloader(), 100)
        """
        if ulysses.is_adapter(dataloader) and self._next_epoch is not None:
            return dataloader  # the load has put it there
        stock = getattr(super(), "get_resumed_dataloader", skip_first_batches)
        return stock(dataloader, num_batches)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        is_ours = folders.is_ours(resume_from_checkpoint)
        if is_ours and self._loads_later:
            return  # it is loaded with the rest, once it is prepared
        if is_ours and self._prepared.model(self.model):
            self._keeper.load(resume_from_checkpoint, only=["model"])
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Upstream chooses the moment: after its data loader has drawn what it draws again."""
        if self._loaded_streams is None:
            super()._load_rng_state(checkpoint)
        elif self._next_epoch is None:
            RandomStates(RandomStates.GLOBAL).load_state_dict(self._loaded_streams)

    def _load_best_model(self) -> None:
        if folders.is_stock(self.state.best_model_checkpoint):
            super()._load_best_model()
            self._prepared.note_stock_load()
        else:
            self._keeper.load(self.state.best_model_checkpoint, only=["model"])

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        loader = super()._get_dataloader(*args, **kwargs)
        if self._started_loaders:
            self._started_loaders.note_new()
        return loader

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if self._companions:
            self._companions.follow()
        super()._maybe_log_save_evaluate(*args, **kwargs)
        is_last = self.control.should_training_stop
        self._prepared.end_step(Moment.AFTER_LAST_STEP if is_last else Moment.BETWEEN_STEPS)

    def _determine_best_metric(self, metrics: dict[str, Any], trial: Any) -> Any:
        scalars = {name: one for name, one in metrics.items() if isinstance(one, numbers.Real)}
        self._keeper.set_metrics(**scalars)
        return super()._determine_best_metric(metrics, trial)

    def _save_unasked(self, is_trial: bool) -> None:
        if is_trial:
            self._commit(self._trial)
        elif (
            self.args.save_only_model
            or self._folder_of(self.state.global_step, self._trial) not in self._saved
        ):
            # It is there to be resumed from.
            only_model, self.args.save_only_model = self.args.save_only_model, False
            try:
                self._save_checkpoint(self.model_wrapped, self._trial)
            finally:
                self.args.save_only_model = only_model
            self.control = self.callback_handler.on_save(self.args, self.state, self.control)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        state = self.state
        folder = self._folder_of(state.global_step, trial)
        best = self._folder_of(state.best_global_step, trial)
        if state.best_global_step and (best in {folder, *self._saved} or os.path.exists(best)):
            state.best_model_checkpoint = best
        self._commit(trial)
        self._saved |= {folder}
        if self.args.push_to_hub:
            self._push_from_checkpoint(folder)

    def _folder_of(self, step: int | None, trial: Any) -> str:
        return os.path.join(self._get_output_dir(trial=trial), f"checkpoint-{step}")

    def _commit(self, trial: Any) -> None:
        def attach(directory: str, callers: Callers) -> dict[str, Omit]:
            # It sums over the ranks.
            if callers.are_all and self.hp_search_backend is None and trial is None:
                self.store_flos()
            return self._write_own_files(directory, callers.is_lowest)

        folder = self._folder_of(self.state.global_step, trial)
        keep, spared = self.args.save_total_limit, self.state.best_model_checkpoint
        is_read = folder_readers.may_follow_a_save(self)
        # Callbacks often save an adapter again, which must then not be its only copy.
        is_joint = not (
            folder_readers.extends(self, *_WRITE_IN_A_CHECKPOINT)
            or (is_read and hasattr(bare_module(self.model), "peft_config"))
        )
        self._saving = self._prepared.save(
            attach, folder, keep=keep, spared=spared, writes_jointly=is_joint
        )
        if self.args.push_to_hub or is_read:
            self._saving.wait(local=not self.args.push_to_hub)

    # The checkpoint has these. A subclass that extends one still gets to add its files.
    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        pass

    def _save_scaler(self, output_dir: str) -> None:
        pass

    def _save_rng_state(self, output_dir: str) -> None:
        pass

    def _write_own_files(self, directory: str, is_writer: bool) -> dict[str, Omit]:
        self._is_writer = is_writer
        try:
            self.save_model(directory, _internal_call=True)
        finally:
            self._is_writer = None
        omissions = {}
        if self.args.save_only_model:
            names = self._prepared.integration.names
            omissions = {name: Omit.EVERYTHING for name in names if name != "model"}
        else:
            self._save_optimizer_and_scheduler(directory)
            self._save_scaler(directory)
            self._save_rng_state(directory)
        if is_writer:
            self._write_state(directory)
            weights = Path(directory, "model.safetensors")
            if not self._prepared.integration.is_joint(weights):
                folders.index_single_file(weights)
        # As upstream does, on the understanding that the script loads the same base again.
        if is_writer and self._saved_only_trainable_adapters(directory):
            omissions["model"] = Omit.FROZEN_WEIGHTS
        return omissions

    def _saved_only_trainable_adapters(self, directory: str) -> bool:
        """PEFT also saves some frozen weights, such as a second adapter or grown embeddings."""
        tracked, saved = self._prepared.model(self.model), 0
        for path in Path(directory).rglob("adapter_model.safetensors"):
            if self._prepared.integration.is_joint(path):
                return True  # core keeps the frozen weights if that file is to have any
            with safetensors.safe_open(path, "pt") as file:
                saved += sum(math.prod(file.get_slice(key).get_shape()) for key in file.keys())  # noqa: SIM118
        return tracked is not None and 0 < saved <= tracked.count_trainable()

    def _write_state(self, directory: str) -> None:
        saved = self.state.stateful_callbacks
        for callback in (*self.callback_handler.callbacks, self.control):
            if isinstance(callback, transformers.trainer_callback.ExportableState):
                name = type(callback).__name__
                is_one_of_several = isinstance(saved.get(name), list)
                saved[name] = (
                    [*saved[name], callback.state()] if is_one_of_several else callback.state()
                )
        self.state.save_to_json(os.path.join(directory, TRAINER_STATE_NAME))

    def _write_model(self, tracked: Model, directory: str) -> None:
        """Through upstream's `_save`, which subclasses extend."""
        model, args = self.model, self.args
        # Upstream's own calls only save_pretrained, which may then be left to all ranks.
        is_live = self._is_writer and args.should_save and not folder_readers.extends(self, "_save")
        self.model = self._prepared.unwrap(model) if is_live else tracked.lazy_copy()
        try:
            # Upstream writes on rank 0 only, and that has not called.
            if not args.should_save:
                self.args = copy.copy(args)
                self.args.distributed_state = None
                for module in self.model.modules():
                    module.should_save_on_this_rank = bool
            with local_folder(directory) as folder:
                self._save(folder)
        finally:
            self.model, self.args = model, args
