import functools
import multiprocessing.util
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, SupportsFloat, TypeVar

import torch
from torch import nn

from shardkeep import _dtypes, _process_group
from shardkeep._abi import Place
from shardkeep._core import Core, StrPath
from shardkeep._description import Description
from shardkeep._error import Error
from shardkeep._gate import graphs, groups
from shardkeep._gate.gate import Gates
from shardkeep._names import check_object_name
from shardkeep._offer import Offer, make_receiver
from shardkeep._saving import Saving
from shardkeep._sharding.groups import Groups
from shardkeep._sharding.model import ShardedModel
from shardkeep._steps import EngineStepWatcher, StepWatcher
from shardkeep._tracked.base import Loading, Restoration
from shardkeep._tracked.optimizers.optimizer import TrackedOptimizer
from shardkeep._tracked.registry import Registry
from shardkeep._trainer import Trainer
from shardkeep._whole import writing
from shardkeep._whole.model import WholeModel
from shardkeep._workers import shelter_workers

Model = TypeVar("Model", bound=nn.Module)

open_keepers: list["Keeper"] = []


class Keeper:
    """One rank's handle on Shardkeep. Make it on all ranks, after the process group.

    `config` is a TOML file or a dict of the same shape. Without one it is $SHARDKEEP_CONFIG, else
    ./shardkeep.toml, else the defaults.
    """

    def __init__(self, config: StrPath | Mapping[str, Any] | None = None) -> None:
        _process_group.install_patches()
        graphs.install_patches()
        self._registry = Registry()
        # A framework's way to make the saves that the configuration asks for.
        self._saver: weakref.WeakMethod[Callable[[bool], None]] | None = None
        self._due_saver: Callable[[bool], None] | None = None  # keeps it alive for a last step
        save = functools.partial(Keeper._save_unasked, weakref.proxy(self))
        self._core = Core(config, Trainer(self._registry, save))
        if signals := self._core.signals():
            shelter_workers(signals)
        self._watchers: dict[str, StepWatcher | EngineStepWatcher] = {}
        self._unchecked: set[str] = set()  # optimizers that have had no state yet
        self._wholes: dict[str, WholeModel] = {}
        self._groups = Groups()
        self._gates = Gates(self._core, functools.partial(Keeper._before_pass, weakref.proxy(self)))
        groups.add_keeper(self._gates)
        open_keepers.append(self)
        _process_group.on_destroy.append(self._core.begin_close)
        # Unlike atexit, this also runs in a rank that multiprocessing forked, and not in the
        # rank's own children. It keeps an open keeper alive, to serve the other ranks.
        self._at_exit = multiprocessing.util.Finalize(
            None, self._close_at_exit, (_uncaught_exception(),), exitpriority=100
        )

    def __enter__(self) -> "Keeper":
        return self

    def __exit__(
        self, kind: type | None, exception: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._close(exception)

    def shard(
        self,
        model: Model,
        units: Iterable[type[nn.Module] | nn.Module] = (),
        *,
        unit_size: int | None = None,
        compute: torch.dtype | None = None,
    ) -> Model:
        """Has the configured strategy shard the model's training, in place. On all ranks.

        A unit is gathered and reduced as one: each module that is among `units` or of such a class,
        and each that has `unit_size` elements of its own. `compute` is the dtype of the forward and
        the backward. The defaults are the configuration's.
        """
        are_several = isinstance(units, Iterable) and not isinstance(units, str)
        given: list[Any] = list(units) if are_several else [units]
        classes = tuple(one for one in given if isinstance(one, type))
        modules = {one for one in given if isinstance(one, nn.Module)}
        present = {one for module in model.modules() for one in (module, *type(module).__mro__)}
        for one in given:
            if one not in present:
                raise Error(
                    f"units has {one!r}, which is no module in the model and no class of one"
                )
        if unit_size is not None and unit_size < 1:
            raise Error(f"unit_size is {unit_size}, but it counts elements, from 1")
        if compute is not None and compute not in _dtypes.NAMES:
            raise Error(f"compute is {compute!r}, and not a dtype such as torch.bfloat16")

        def is_chosen(module: nn.Module) -> bool:
            return isinstance(module, classes) or module in modules

        ShardedModel(self._core, self._groups, model, is_chosen, unit_size or 0, compute)
        return model

    def track(self, /, **objects: Any) -> None:
        """Adds models, optimizers and anything with state_dict() to what is saved and loaded.

        A name that is tracked already now stands for the new object.
        """
        if not objects:
            raise Error("track() needs objects by name, as in track(model=model)")
        for name in objects:
            check_object_name(name)
        self._track(objects)

    @property
    def step(self) -> int:
        """The steps that the first optimizer has attempted, those before a load included."""
        return self._core.step()

    def mark(self) -> None:
        """Says, on all ranks, that the loop body is over and this rank's state is in place.

        Optional. Call it if per-rank state or random streams move on after the optimizer's step.
        A save that the configuration asks for is made here, or else as the next step begins.
        """
        self._end_unknown_graphs()
        if not self._registry.is_accumulating():
            self._core.mark()

    def set_metrics(self, /, **metrics: SupportsFloat) -> None:
        """Gives numbers to the saves of this step, from any rank, for `checkpoint.keep_best`."""
        for name, value in metrics.items():
            try:
                number = float(value)
            except (TypeError, ValueError, RuntimeError):
                raise Error(f"the metric '{name}' is {value!r}, which is no number") from None
            self._core.set_metric(name, number)

    def save(self, path: StrPath | None = None) -> Saving:
        """Starts a checkpoint, from any rank or all. The writing goes on in the background."""
        self._end_unknown_graphs()
        self._refuse_private_edits()
        self._registry.warn_of_unseen_training()
        return self._core.save(path)

    def load(self, path: StrPath | None = None, *, only: Iterable[str] | None = None) -> int:
        """Restores the tracked objects, on all ranks, and returns the step.

        Without a path it takes the newest whole checkpoint, or nothing if there is none at all.
        `only` names the objects to restore.
        """
        groups.end_passes()  # of a step that has raised
        loading = Loading(_as_list(only))
        restorations: dict[str, Restoration] = {}

        def prepare(offer: Offer) -> Description:
            restorations[offer.name] = self._registry.prepare_load(offer, loading)
            return restorations[offer.name].destination

        receiver = make_receiver(prepare, lambda name, repairs: restorations[name].finish(repairs))
        try:
            self._core.load(path, loading.only, receiver)
        finally:
            restorations.clear()
        for action in loading.afterwards:
            action()
        self._registry.note_weights()
        for name, whole in self._wholes.items():
            if loading.includes(name):
                whole.forget()
        self._registry.buckets.restore()
        return self.step

    def state_dict(self, name: str, *, keys: Iterable[str] | None = None) -> Any:
        """One object's state with whole CPU tensors, from any rank or all.

        `keys` are shell patterns such as "*lora*". With them, only the tensors that match are
        gathered, and the result is a flat dict.
        """
        self._end_unknown_graphs()
        self._refuse_private_edits(name)
        offer, tensors = self._core.gather(name, _as_list(keys))
        if keys is not None:
            return {key.partition("/")[2]: tensor for key, tensor in tensors.items()}
        return self._registry.objects[name].assemble(offer, tensors)

    def gather(self, name: str) -> nn.Module:
        """A private whole copy of a model, of its own class, from any rank or all.

        Running it issues no collective, and changing it leaves training alone.
        """
        if name not in self._wholes:
            raise Error(f"'{name}' is not a tracked model (those are: {', '.join(self._wholes)})")
        return self._wholes[name].private_copy()

    def export(
        self,
        name: str,
        directory: StrPath,
        *,
        keys: Iterable[str] | None = None,
        submodule: str | None = None,
    ) -> Path:
        """Writes one model in Hugging Face's safetensors layout, from any rank or all.

        The folder is the one that `shardkeep export` would write. `keys` are as in `state_dict`,
        and `submodule` is a path such as "text_encoder". Returns the directory once the files are
        on disk.
        """
        self._end_unknown_graphs()
        self._refuse_private_edits(name)
        if keys is None:
            objects = self._registry.objects.get(name), self._wholes.get(name)
            writing.export(self._core, name, *objects, directory, submodule)
        elif submodule is None:
            self._core.export(name, _as_list(keys), directory)
        else:
            raise Error("export() takes keys or a submodule, but not both")
        return Path(os.path.expanduser(directory)).resolve()

    def close(self) -> None:
        """Finishes pending saves, and serves the other ranks until they close too."""
        self._close(None)

    def _track(self, objects: dict[str, Any]) -> None:
        """Also takes the adapter's own names."""
        with self._registry.adding(objects) as added:
            self._core.track(added)
        self._wholes = {
            model.name: WholeModel(model, self._core)
            if model.name in objects
            else self._wholes[model.name]
            for model in self._registry.models()
            if not model.name.startswith("@")
        }
        for optimizer in self._registry.optimizers():
            if optimizer.name in objects:
                self._watch(optimizer)
        modules = (one for model in self._registry.models() for one in model.module.modules())
        groups.note_tracked(self._gates, map(id, modules))
        self._registry.note_weights()

    def _watch(self, tracked: TrackedOptimizer) -> None:
        name = tracked.name
        if name in self._watchers:
            self._watchers[name].detach()
        events = functools.partial(self._fence, name), functools.partial(self._end_step, tracked)
        self._watchers[name] = (
            EngineStepWatcher(tracked.engine, *events)
            if tracked.engine
            else StepWatcher(tracked.optimizer, *events)
        )
        self._unchecked.add(name)

    def _fence(self, optimizer: str, begins_step: bool) -> None:
        groups.connect_new_groups()
        self._core.fence(optimizer if begins_step else None)
        if begins_step:
            groups.begin_step()
        for whole in self._wholes.values():
            whole.before_step()

    def _end_unknown_graphs(self) -> None:
        for watcher in self._watchers.values():
            watcher.end_unknown_graph()

    def _before_pass(self) -> None:
        for whole in self._wholes.values():
            whole.before_pass()

    def _end_step(self, optimizer: TrackedOptimizer) -> None:
        groups.end_passes()  # a module's forward may hold the whole loop
        self._registry.after_step(optimizer)
        self._core.end_step(optimizer.name)
        self._due_saver = self._saver() if self._saver and self._core.is_due() else None
        # State that cannot be saved is refused now, and not at the first save, hours later.
        if optimizer.name in self._unchecked and optimizer.stateful.state:
            self._unchecked.remove(optimizer.name)
            self._core.track([optimizer.name])

    def _save_unasked(self, is_trial: bool) -> None:
        saver, self._due_saver = self._saver and self._saver(), None
        if saver:
            saver(is_trial)
        else:
            self._core.save(None)

    def _refuse_private_edits(self, name: str | None = None) -> None:
        for model, whole in self._wholes.items():
            if name in (None, model):
                whole.refuse_edits()

    def _close_at_exit(self, earlier: BaseException | None) -> None:
        # While this one closes, a rank that works on may be calling another.
        for keeper in open_keepers:
            keeper._core.begin_close()
        uncaught = _uncaught_exception()
        self._close(sys.exc_info()[1] or (None if uncaught is earlier else uncaught))

    def _close(self, exception: BaseException | None) -> None:
        if isinstance(exception, SystemExit) and not exception.code:
            exception = None
        self._at_exit.cancel()
        groups.end_passes()
        if self in open_keepers:
            open_keepers.remove(self)
            _process_group.on_destroy.remove(self._core.begin_close)
        while self._watchers:
            self._watchers.popitem()[1].detach()
        try:
            try:
                if exception is None:
                    self._core.save_if_due(Place.AT_END)
            finally:
                self._core.close(exception)
        finally:
            groups.remove_keeper(self._gates)
            self._registry.clear()
            self._wholes, self._due_saver = {}, None


def _uncaught_exception() -> BaseException | None:
    # At a prompt, the last exception is not the reason why the process ends.
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def _as_list(names: Iterable[str] | None) -> list[str] | None:
    if names is None:
        return None
    return [names] if isinstance(names, str) else list(names)
