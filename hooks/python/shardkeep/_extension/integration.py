"""A framework's hold on a keeper."""

import contextlib
import copy
import enum
import functools
import os
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardkeep._core.handle import Callers, StrPath
from shardkeep._core.saving import Saving
from shardkeep._engines.own import own_weight
from shardkeep._extension.casts import route_casts
from shardkeep._extension.hook_logs import name_the_checkpoint_in, naming_the_checkpoint
from shardkeep._extension.model import Model, is_plain
from shardkeep._ffi.abi import Flag, Moment
from shardkeep._runtime.tracking import Tracking
from shardkeep._unwrap.model import WholeModel
from shardkeep._unwrap.orders import Orders
from shardkeep._unwrap.view import Views, bare_module, without_autocast
from shardkeep.errors import RefusedError
from shardkeep.keeper import Keeper


class Omit(enum.Enum):
    """What a save leaves out of an object, since a hook has dealt with it.

    Example:
        integration.save(lambda folder, callers: {"model": Omit.FROZEN_WEIGHTS})
    """

    EVERYTHING = Flag.LEFT_OUT
    """The whole object."""
    FROZEN_WEIGHTS = Flag.WITHOUT_FROZEN
    """A model's frozen weights, of which the checkpoint keeps a fingerprint."""


class Progress:
    """How far training is. A tracked object may hold this, since it does not keep a keeper open.

    Example:
        position.progress = integration.progress
    """

    def __init__(self, tracking: Tracking) -> None:
        self._tracking = tracking

    @property
    def step(self) -> int:
        """As `Keeper.step`."""
        return self._tracking.core.step()

    @property
    def steps_seen(self) -> int:
        """Those of all optimizers in this process, whatever it has loaded."""
        return self._tracking.registry.steps_seen

    @property
    def has_optimizer(self) -> bool:
        """False in a job that only evaluates."""
        return bool(self._tracking.registry.optimizers())

    @property
    def is_accumulating(self) -> bool:
        """Whether this rank has gradients that no step has used yet."""
        return self._tracking.registry.is_accumulating()

    @property
    def rereads_streams(self) -> bool:
        """The value of `checkpoint.reread_streams`, for what restores a position in the data."""
        return self._tracking.core.rereads_streams

    def end_step(self) -> None:
        """Makes a save that is due. It does nothing on a thread that does not train.

        Example:
            for batch in batches:
                yield batch
                progress.end_step()
        """
        if self._tracking.core.is_on_trainers_thread():
            self._tracking.save_if_due()


class Integration:
    """A keeper, with what the adapter of a framework needs beyond a script. Make it on all ranks.

    Args:
        save: Makes the saves that the configuration asks for, by calling `Integration.save` on
            all ranks. Its argument is True for a trial, which is not committed.
        config: As for `Keeper`.

    Example:
        integration = Integration(lambda is_trial: integration.save(write_own_files))
        integration.track({"model": model, "optimizer": optimizer})
    """

    keeper: Keeper
    """For all that a script can do too."""
    progress: Progress
    """How far training is."""

    def __init__(
        self, save: Callable[[bool], object], config: StrPath | Mapping[str, Any] | None = None
    ) -> None:
        self.keeper = Keeper(config)
        self._tracking = tracking = self.keeper._tracking
        self.progress = Progress(tracking)
        self._save = save
        self._orders = Orders()
        self._views: dict[tuple[WholeModel, bool], Views] = {}
        tracking.saver = weakref.WeakMethod(self._save_unasked)
        # A step that is due keeps this alive until it is saved, but another rank may not have one.
        tracking.lifetime.serves_steps &= tracking.core.ranks > 1

    @property
    def names(self) -> list[str]:
        """Of the tracked objects."""
        return list(self._tracking.registry.objects)

    @property
    def names_a_strategy(self) -> bool:
        """Whether the configuration does, and so wants `shard` in place of DDP."""
        return self._tracking.core.names_a_strategy()

    @property
    def signals(self) -> set[int]:
        """Those of `checkpoint.save_on_signal`, whose handlers a framework must leave in place."""
        mask = self._tracking.core.signals()
        return {number for number in range(mask.bit_length()) if mask >> number & 1}

    def shard(self, module: nn.Module) -> None:
        """As `Keeper.shard`, unless that has been done. On all ranks.

        Args:
            module: The model, with or without wrappers.

        Example:
            if integration.names_a_strategy:
                integration.shard(model)
        """
        if not all(map(own_weight, module.parameters())):
            self.keeper.shard(bare_module(module))

    def track(self, objects: Mapping[str, Any]) -> None:
        """As `Keeper.track`. Names that start with "@" are the adapter's own, and hidden.

        A cast of one of these models then works as on what `unwrap` gives.

        Args:
            objects: By name, all that `Keeper.track` takes.

        Example:
            integration.track({"model": model, "@loop": counters})
        """
        tracking = self._tracking
        tracking.track(dict(objects))
        for whole in (whole for name, whole in tracking.wholes.items() if name in objects):
            whole.tracked.note_frozen_weights()
            if not is_plain(whole):
                route_casts(whole)
        self._views = {k: v for k, v in self._views.items() if k[0] in tracking.wholes.values()}

    def parameters(self) -> list[torch.Tensor]:
        """Those of the tracked models and optimizers.

        Example:
            is_tracked = any(weight is one for one in integration.parameters())
        """
        registry = self._tracking.registry
        holders = (*(model.module for model in registry.models()), *registry.optimizers())
        return [one for holder in holders for one in holder.parameters()]  # type: ignore[attr-defined]

    def model(self, module: nn.Module) -> Model | None:
        """The tracked model that a module is, or is in, with or without wrappers.

        Args:
            module: Any module.

        Returns:
            None if it is in no tracked model.

        Example:
            weights = integration.model(wrapped).state_dict()
        """
        whole = self._whole_of(module)
        return Model(self._tracking.core, whole, module) if whole else None

    def unwrap(self, module: nn.Module, *, keep_autocast: bool = True) -> nn.Module:
        """The bare module, or a view of a sharded one on which one rank can run and save it.

        Args:
            module: A model or a module in one, with or without wrappers.
            keep_autocast: Whether its forward stays within Accelerate's mixed-precision wrapper.

        Example:
            integration.unwrap(wrapped).save_pretrained("final")
        """
        whole, bare = self._whole_of(module), bare_module(module)
        if whole is None or is_plain(whole):
            return bare if keep_autocast else copy_without_autocast(bare)
        if (whole, keep_autocast) not in self._views:
            views = self._views[whole, keep_autocast] = Views(whole, keep_autocast, self)
            views.of(whole.tracked.module)
        view: nn.Module = self._views[whole, keep_autocast].of(bare)
        return view

    def callers(self, call: str) -> Callers:
        """Finds out which ranks make a call, which any or all may.

        Args:
            call: The name of the call, which tells it from others and appears in errors.

        Example:
            if integration.callers("log()").is_lowest:
                print(loss)
        """
        return self._tracking.core.find_callers(call)

    def claim(self, directory: StrPath | None) -> None:
        """Raises now, and not at the first save, if another live job saves there. On all ranks.

        Args:
            directory: A run's directory, or None for `checkpoint.dir`.

        Raises:
            RefusedError: Another live job has it.

        Example:
            integration.claim(arguments.output_dir)
        """
        self._tracking.core.claim(directory)

    def remove(self, checkpoint: StrPath) -> None:
        """Removes a checkpoint with all that is in its folder. On one rank, once saves are over.

        Args:
            checkpoint: Its path or URL. Nothing happens if there is none.

        Raises:
            StorageError: Its files cannot be removed.

        Example:
            integration.remove(saving.wait())
        """
        self._tracking.core.remove(checkpoint)

    def takes_one_file(self, path: StrPath) -> bool:
        """Whether `save` can make one file there. On a mounted bucket with no rename it cannot.

        Args:
            path: That of the checkpoint.

        Example:
            integration.save(hook, path, one_file=integration.takes_one_file(path))
        """
        return self._tracking.core.takes_one_file(path)

    def find(self, path: StrPath | None, needed: str | None = None) -> Path:
        """Verifies the checkpoint that `Keeper.load` would take. On all ranks.

        Args:
            path: As for `Keeper.load`.
            needed: A file of its hooks that every rank must be able to read, or "*" for all.

        Returns:
            The folder to read those from, and to pass to `Keeper.load`.

        Raises:
            NoCheckpointError: There is none.
            DamagedError: No checkpoint there is whole.

        Example:
            folder = integration.find(None, "loop.json")
            loop = json.loads((folder / "loop.json").read_text())
            integration.keeper.load(folder)
        """
        return self._tracking.core.find(path, needed)

    def save(
        self,
        hook: Callable[[str, Callers], Mapping[str, Omit] | None],
        path: StrPath | None = None,
        *,
        least_number: int | None = None,
        keep: int | None = None,
        spared: StrPath | None = None,
        writes_jointly: bool = False,
        allow_gradients: bool = False,
        one_file: bool = False,
    ) -> Saving:
        """Saves with files of the framework's own, from any rank or all.

        It returns once they are committed, or with `checkpoint.asynchronous` once all is copied.

        Args:
            hook: Runs on each calling rank, and writes in the folder that it is given. It may
                return what to leave out, by the objects' names.
            path: As for `Keeper.save`.
            least_number: Makes `path` a run's directory, and the checkpoint `checkpoint_N` in it,
                with N at least this and above any that is there.
            keep: How many checkpoints to keep, in place of `checkpoint.keep`.
            spared: One more to keep.
            writes_jointly: Makes the weights of a `save_pretrained` in the hook a
                [joint file](saving.md#joint-files), unless `checkpoint.joint_files` is `false`.
            allow_gradients: Saves during gradient accumulation too. The adapter must then store
                the gradients itself, or warn at the resume.
            one_file: Makes the checkpoint [one file](format.md#a-checkpoint-in-one-file), which is
                never pruned. `hook` may then write no files.

        Returns:
            The save, with its path.

        Raises:
            Error: `hook` has raised on some rank, or the save has failed as `Saving.wait` tells.

        Example:
            integration.save(lambda folder, callers: Path(folder, "done").touch())
        """
        tracking = self._tracking
        tracking.registry.warn_of_unseen_training()
        objects = tracking.registry.objects
        before = {name: one.omission for name, one in objects.items()}
        staged: list[str] = []

        def attach(directory: str, callers: Callers, may_order: bool) -> None:
            staged.append(directory)
            run = functools.partial(hook, directory, callers)
            if may_order and (writes_jointly or tracking.core.wants_joint_files):
                run = functools.partial(self._orders.run, run, tracking.wholes.values(), directory)
            with naming_the_checkpoint(directory):
                omissions = run() or {}
            for name, omitted in omissions.items():
                if name not in objects:
                    raise RefusedError(
                        f"the hook leaves out '{name}', which is not tracked; return only tracked "
                        "names from it"
                    )
                objects[name].omission |= omitted.value
            tracking.refuse_private_edits()

        tracking.registry.allows_gradients = allow_gradients
        try:
            return tracking.core.save_with(
                attach, path, least_number=least_number, keep=keep, spared=spared, one_file=one_file
            )
        except Exception as error:
            for directory in staged:
                name_the_checkpoint_in(error, directory)
            raise
        finally:
            tracking.registry.allows_gradients = False
            for name, omission in before.items():
                objects[name].omission = omission

    def is_joint(self, path: StrPath) -> bool:
        """Whether all ranks will write that file after the save hook that is running.

        Args:
            path: A file in the hook's folder.

        Example:
            if not integration.is_joint(file):
                print(os.path.getsize(file))
        """
        return Path(os.path.abspath(path)) in self._orders.paths

    def save_if_due(self, moment: Moment = Moment.BETWEEN_STEPS) -> None:
        """Makes the save that the configuration or a signal asks for here, if any. On all ranks.

        Args:
            moment: Where the loop stands.

        Example:
            scheduler.step()
            integration.save_if_due()
        """
        self._tracking.core.save_if_due(moment)

    def make_step(self, optimizer: object, step: Callable[[], Any]) -> Any:
        """Runs a step of DeepSpeed's optimizer that goes past its engine, and would not be seen.

        Args:
            optimizer: The one that steps. For any other, this only calls `step`.
            step: Makes the step.

        Returns:
            What `step` returns.

        Example:
            integration.make_step(engine.optimizer, engine.optimizer.step)
        """
        engines = (one.engine for one in self._tracking.registry.optimizers() if one.engine)
        engine = next((one for one in engines if one.owns(optimizer)), None)
        return engine.make_step(step) if engine else step()

    def note_load(self, steps: int = 0) -> None:
        """Says that other code has loaded the tracked objects. On all ranks.

        Args:
            steps: If not 0, how many each optimizer had made. `Keeper.step` counts on from that.

        Example:
            load_old_checkpoint(model, optimizer)
            integration.note_load()
        """
        self._tracking.track({})
        for whole in self._tracking.wholes.values():
            whole.forget()
        for one in self._tracking.registry.optimizers() if steps else ():
            self._tracking.core.set_steps(one.name, steps)

    def _whole_of(self, module: nn.Module) -> WholeModel | None:
        wholes, bare = list(self._tracking.wholes.values()), bare_module(module)
        roots = (whole for whole in wholes if whole.tracked.structure.modules[0] is bare)
        holders = (whole for whole in wholes if bare in whole.tracked.structure.own_weights)
        return next(roots, None) or next(holders, None)

    def _save_unasked(self, is_trial: bool) -> None:
        with contextlib.ExitStack() as stack:
            for whole in self._tracking.wholes.values():
                stack.enter_context(whole.as_trained())
            self._save(is_trial)


def copy_without_autocast(bare: nn.Module) -> nn.Module:
    """Returns the module, or a shallow copy of it without Accelerate's mixed-precision wrapper.

    Args:
        bare: A module with no wrappers around it.

    Example:
        logits = copy_without_autocast(bare_module(model))(batch)
    """
    return without_autocast(copy.copy(bare)) if "_original_forward" in vars(bare) else bare
