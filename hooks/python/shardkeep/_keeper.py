import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, SupportsFloat, TypeVar

import torch
from torch import nn

from shardkeep import _dtypes
from shardkeep._abi import Repair
from shardkeep._core import StrPath
from shardkeep._description import Description
from shardkeep._error import Error
from shardkeep._gate import groups
from shardkeep._names import check_object_name
from shardkeep._offer import Offer, make_receiver
from shardkeep._saving import Saving
from shardkeep._sharding.groups import Groups
from shardkeep._sharding.model import ShardedModel
from shardkeep._tracked.base import Loading, Restoration
from shardkeep._tracking import Tracking
from shardkeep._whole import writing
from shardkeep._whole.model import WholeModel

Model = TypeVar("Model", bound=nn.Module)


class Keeper:
    """One rank's handle on Shardkeep. Make it on all ranks, after the process group.

    `config` is a TOML file or a dict of the same shape. Without one it is $SHARDKEEP_CONFIG, else
    ./shardkeep.toml, else the defaults.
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
        self._tracking.track(objects)

    @property
    def step(self) -> int:
        """The steps that the first optimizer has attempted, those before a load included."""
        return self._core.step()

    def mark(self) -> None:
        """Says, on all ranks, that the loop body is over and this rank's state is in place.

        Optional. Call it if per-rank state or random streams move on after the optimizer's step.
        A save that the configuration asks for is made here, or else as the next step begins.
        """
        self._tracking.end_unknown_graphs()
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
        self._tracking.end_unknown_graphs()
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

        def begin_again() -> None:
            nonlocal loading
            loading = Loading(loading.only)
            restorations.clear()

        def finish(name: str, repairs: Repair) -> None:
            restorations[name].finish(repairs)

        receiver = make_receiver(prepare, finish, begin_again)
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
        self._tracking.end_unknown_graphs()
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
        self._tracking.end_unknown_graphs()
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
        self._tracking.close(None)

    @property
    def _wholes(self) -> dict[str, WholeModel]:
        return self._tracking.wholes

    def _refuse_private_edits(self, name: str | None = None) -> None:
        for model, whole in self._wholes.items():
            if name in (None, model):
                whole.refuse_edits()


def _as_list(names: Iterable[str] | None) -> list[str] | None:
    if names is None:
        return None
    return [names] if isinstance(names, str) else list(names)
