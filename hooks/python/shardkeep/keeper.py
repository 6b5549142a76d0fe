"""The Keeper, which is also an attribute of `shardkeep`."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, SupportsFloat, TypeVar

import torch
from torch import nn

from shardkeep._core.description import Description
from shardkeep._core.handle import StrPath
from shardkeep._core.names import check_object_name
from shardkeep._core.offer import Offer, make_receiver
from shardkeep._core.saving import Saving
from shardkeep._ffi import dtypes
from shardkeep._ffi.abi import Repair
from shardkeep._ffi.urls import Url, is_url
from shardkeep._gate import groups
from shardkeep._runtime.garbage import without_collections
from shardkeep._runtime.tracking import Tracking
from shardkeep._sharding.groups import Groups
from shardkeep._sharding.model import ShardedModel
from shardkeep._tracked.base import Loading, Restoration
from shardkeep._unwrap import writing
from shardkeep._unwrap.model import WholeModel
from shardkeep.errors import RefusedError

__all__ = ["Keeper"]

Model = TypeVar("Model", bound=nn.Module)


class Keeper:
    """One rank's handle on Shardkeep. Make it on all ranks, after the process group.

    Args:
        config: A TOML file, or a dict of the same shape. The default is $SHARDKEEP_CONFIG, or else
            ./shardkeep.toml if there is one.

    Raises:
        ConfigError: The configuration has a mistake.
        PluginError: The strategy that it names is broken.

    Example:
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model, optimizer=optimizer)
            for step in range(keeper.load(), 1000):
                train_one_step(step)
                if rank == 0 and keeper.step % 100 == 0:
                    keeper.save()
    """

    def __init__(self, config: StrPath | Mapping[str, Any] | None = None) -> None:
        self._tracking = Tracking(self, config)
        self._core, self._registry = self._tracking.core, self._tracking.registry
        self._groups = Groups()

    def __enter__(self) -> "Keeper":
        return self

    def __exit__(
        self, kind: type | None, exception: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._tracking.close(exception)

    def track(self, /, **objects: Any) -> None:
        """Adds objects to what is saved and loaded. On all ranks.

        Args:
            **objects: Models, optimizers, generators, and anything with `state_dict()` and
                `load_state_dict()`. A pipeline's stage is a model, and a rank that has several
                gives lists of them, of their optimizers and of their schedulers.
                A name that is tracked already now stands for the new object.

        Raises:
            RefusedError: An object could not be resumed exactly. Nothing is added.

        Example:
            keeper.track(model=model, optimizer=optimizer, scheduler=scheduler)
        """
        if not objects:
            raise RefusedError("track() needs objects by name, as in track(model=model)")
        for name in objects:
            check_object_name(name)
        with without_collections():
            self._tracking.track(objects)

    @property
    def step(self) -> int:
        """The steps that the first optimizer has attempted, those before a load included."""
        return self._core.step()

    def save(self, path: StrPath | None = None) -> Saving:
        """Starts a checkpoint, from any rank or all. The writing goes on in the background.

        Args:
            path: Its folder. The default is `<checkpoint.dir>/checkpoint-<step>`.

        Returns:
            A `Saving`, once the state is copied.

        Raises:
            RefusedError: The state cannot be saved just now, as during gradient accumulation.
            RankError: Another rank is lost, or did not come within `control.timeout`.
            StorageError: The folder cannot be written, or an earlier save has failed unnoticed.

        Example:
            if rank == 0:
                keeper.save("checkpoints/best").wait()
        """
        self._tracking.end_unknown_graphs()
        self._tracking.refuse_private_edits()
        self._registry.warn_of_unseen_training()
        return self._core.save(path)

    def load(self, path: StrPath | None = None, *, only: Iterable[str] | None = None) -> int:
        """Restores the tracked objects. On all ranks.

        Args:
            path: A checkpoint, or a run's directory. Without one it takes the newest whole
                checkpoint in `checkpoint.dir`, or nothing if there is none at all. For one model
                alone it may be a Hugging Face folder.
            only: The names of the objects to restore.

        Returns:
            The step, which is 0 for a new job.

        Raises:
            NoCheckpointError: There is none at `path`.
            DamagedError: No checkpoint there is whole.
            MismatchError: It does not fit the tracked objects. Nothing is overwritten.

        Example:
            first_step = keeper.load()
        """
        groups.end_passes()  # of a step that has raised
        loading = Loading(_as_list(only))
        restorations: dict[str, Restoration] = {}

        def prepare(offer: Offer) -> Description:
            restorations[offer.name] = self._registry.prepare_load(offer, loading)
            return restorations[offer.name].destination

        def begin_again() -> None:
            nonlocal loading
            loading = Loading(loading.only, undo=loading.undo)
            restorations.clear()

        def finish(name: str, repairs: Repair) -> None:
            restorations[name].finish(repairs)

        receiver = make_receiver(prepare, finish, begin_again)
        try:
            with without_collections():
                self._core.load(path, loading.only, receiver)
        except BaseException:
            restorations.clear()
            for undo in loading.undo:
                undo()
            raise
        restorations.clear()
        with without_collections():
            self._registry.note_weights()
        for action in loading.afterwards:
            action()
        for name, whole in self._wholes.items():
            if loading.includes(name):
                whole.forget()
        self._registry.buckets.restore()
        return self.step

    def state_dict(self, name: str, *, keys: Iterable[str] | None = None) -> Any:
        """Gathers one object's state, from any rank or all.

        Args:
            name: The name that it is tracked under.
            keys: Shell patterns, such as `"*lora*"`. Only the tensors that match are gathered,
                into a flat dict.

        Returns:
            Its state, with whole tensors on the CPU. An optimizer's is keyed by parameter name.

        Raises:
            RefusedError: No such object is tracked, or a pattern matches nothing.
            RankError: Another rank is lost or late.

        Example:
            adapter = keeper.state_dict("model", keys="*lora*")
        """
        self._tracking.end_unknown_graphs()
        self._tracking.refuse_private_edits(name)
        offer, tensors = self._core.gather(name, _as_list(keys))
        if keys is not None:
            return {key.partition("/")[2]: tensor for key, tensor in tensors.items()}
        return self._registry.objects[name].assemble(offer, tensors)

    def gather(self, name: str) -> nn.Module:
        """Makes a private whole copy of a model, from any rank or all.

        Args:
            name: The name that it is tracked under.

        Returns:
            A model of its own class. Running it issues no collective, and changing it leaves
            training alone.

        Raises:
            RefusedError: No such model is tracked.
            RankError: Another rank is lost or late.

        Example:
            if rank == 0:
                print(keeper.gather("model").generate(prompt))
        """
        if name not in self._wholes:
            raise RefusedError(
                f"'{name}' is not a tracked model (those are: {', '.join(self._wholes)})"
            )
        return self._wholes[name].private_copy()

    def export(
        self,
        name: str,
        directory: StrPath,
        *,
        keys: Iterable[str] | None = None,
        submodule: str | None = None,
    ) -> Path:
        """Writes one model as `shardkeep export` would, from any rank or all.

        Args:
            name: The name that it is tracked under.
            directory: Gets safetensors files in Hugging Face's layout.
            keys: Shell patterns, of which a tensor must match one.
            submodule: Or else, the path of a part of the model, such as "text_encoder".

        Returns:
            The directory, once the files are on disk.

        Raises:
            RefusedError: There is no such model, key or submodule.
            StorageError: The directory cannot be written.

        Example:
            keeper.export("model", "final")
        """
        self._tracking.end_unknown_graphs()
        self._tracking.refuse_private_edits(name)
        if keys is None:
            objects = self._registry.objects.get(name), self._wholes.get(name)
            writing.export(self._core, name, *objects, directory, submodule)
        elif submodule is None:
            self._core.export(name, _as_list(keys), directory)
        else:
            raise RefusedError("export() takes keys or a submodule, but not both")
        return (
            Url(directory) if is_url(directory) else Path(os.path.expanduser(directory)).resolve()
        )

    def mark(self) -> None:
        """Says, on all ranks, that the loop body is over and this rank's state is in place.

        It is optional. Call it if per-rank state or the RNG state changes after the optimizer's
        step. A save that the configuration asks for is made here, or else as the next step begins.

        Raises:
            Preempted: A signal has come, and the job is saved.

        Example:
            optimizer.step()
            evaluate_with_dropout(model)
            keeper.mark()
        """
        self._tracking.end_unknown_graphs()
        if not self._registry.is_accumulating():
            self._core.mark()

    def set_metrics(self, /, **metrics: SupportsFloat) -> None:
        """Gives numbers to the saves of this step, from any rank, for `checkpoint.keep_best`.

        Args:
            **metrics: Numbers, or tensors of one element. One that is not finite is left out. If
                several ranks give one, the lowest rank's counts.

        Raises:
            RefusedError: One is not a number.

        Example:
            keeper.set_metrics(eval_loss=loss)
        """
        for name, value in metrics.items():
            try:
                number = float(value)
            except (TypeError, ValueError, RuntimeError):
                raise RefusedError(
                    f"the metric '{name}' is {value!r}, which is not a number; pass a float"
                ) from None
            self._core.set_metric(name, number)

    def shard(
        self,
        model: Model,
        units: Iterable[type[nn.Module] | nn.Module] = (),
        *,
        unit_size: int | None = None,
        compute: torch.dtype | None = None,
    ) -> Model:
        """Has the configured strategy shard the model's training, in place. On all ranks.

        Args:
            model: A model that no other engine has wrapped.
            units: Modules, or their classes. Each is gathered and reduced as one.
            unit_size: A module with this many elements of its own is a unit too.
            compute: The dtype of the forward and the backward. The defaults of these three are
                the configuration's.

        Returns:
            The same model. Make the optimizer afterwards.

        Raises:
            RefusedError: An argument is wrong, or another engine has the model.

        Example:
            model = keeper.shard(model, [Block], compute=torch.bfloat16)
        """
        are_several = isinstance(units, Iterable) and not isinstance(units, str)
        given: list[Any] = list(units) if are_several else [units]
        classes = tuple(one for one in given if isinstance(one, type))
        modules = {one for one in given if isinstance(one, nn.Module)}
        present = {one for module in model.modules() for one in (module, *type(module).__mro__)}
        for one in given:
            if one not in present:
                raise RefusedError(
                    f"units has {one!r}, which is neither a module of the model nor the class of "
                    "one; pass classes such as that of its blocks"
                )
        if unit_size is not None and unit_size < 1:
            raise RefusedError(f"unit_size is {unit_size}, but it counts elements, from 1")
        if compute is not None and compute not in dtypes.NAMES:
            raise RefusedError(f"compute is {compute!r}, and not a dtype such as torch.bfloat16")

        def is_chosen(module: nn.Module) -> bool:
            return isinstance(module, classes) or module in modules

        sharded = ShardedModel(self._core, self._groups, model, is_chosen, unit_size or 0, compute)
        if sharded.has_state and self._registry.models():
            self._tracking.track({})  # in case this one is among them
        return model

    def close(self) -> None:
        """Finishes pending saves, and serves the other ranks until they close too. On all ranks.

        Leaving a `with` block or the process does the same.

        Raises:
            Error: A save has failed, and nobody has waited for it.

        Example:
            keeper.close()
        """
        self._tracking.close(None)

    @property
    def _wholes(self) -> dict[str, WholeModel]:
        return self._tracking.wholes


def _as_list(names: Iterable[str] | None) -> list[str] | None:
    if names is None:
        return None
    return [names] if isinstance(names, str) else list(names)
