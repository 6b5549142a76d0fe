"""What goes before Lightning's own classes, under either of its names."""

from collections.abc import Callable, Mapping
from typing import Any

from shardkeep import Keeper
from shardkeep._frameworks.lightning import fabric, files, trainer, trainer_patches


class TrainerMixin:
    _package: str  # of the stock class
    model: Any
    strategy: Any
    profiler: Any

    @property
    def keeper(self) -> Keeper:
        """The `Keeper` that tracks "model", "optimizer" and so on. Each `fit` makes a new one."""
        return self._checkpoints.keeper

    def save_checkpoint(
        self, filepath: Any, weights_only: bool | None = None, storage_options: Any = None
    ) -> None:
        """Runs the save hooks, and returns once the checkpoint is whole. From any rank or all.

        Args:
            filepath: That of a file, or of a folder where stock Lightning writes one.
            weights_only: Leaves out the optimizers, the schedulers and the callbacks.
            storage_options: For a `CheckpointIO` of your own, which then makes the save.

        Raises:
            RefusedError: A hook or a callback gives something that cannot be stored.
            RankError: Another rank is lost, or did not come within `control.timeout`.
            StorageError: The checkpoint cannot be written.

        Example:
            if trainer.is_global_zero:
                trainer.save_checkpoint("final.ckpt")
        """
        path = files.text_of(filepath)
        is_stock = self.model is None or storage_options is not None  # either may be its error
        if is_stock or files.is_left_to_stock(self.strategy, path):
            super().save_checkpoint(filepath, weights_only, storage_options)  # type: ignore[misc]
            return
        with self.profiler.profile("save_checkpoint"):
            self._checkpoints.save(path, weights_only)

    @property
    def _checkpoints(self) -> trainer.Checkpoints:
        if vars(self).get(trainer.KEY) is None:
            trainer_patches.install(self._package)
            vars(self)[trainer.KEY] = trainer.Checkpoints(self, self._package)
        found: trainer.Checkpoints = vars(self)[trainer.KEY]
        return found

    def _run(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        self._checkpoints.begin_run(model, kwargs.get("ckpt_path"), kwargs.get("weights_only"))
        return super()._run(model, *args, **kwargs)  # type: ignore[misc]


def _if_given(weights_only: bool | None) -> dict[str, bool]:
    """An older Lightning has no such argument."""
    return {} if weights_only is None else {"weights_only": weights_only}


def _setting_up(name: str, then: Callable[[fabric.Checkpoints, Any], None]) -> Callable[..., Any]:
    def method(self: "FabricMixin", *args: Any, **kwargs: Any) -> Any:
        result = getattr(super(FabricMixin, self), name)(*args, **kwargs)
        then(self._checkpoints, result)
        return result

    method.__name__ = name
    return method


class FabricMixin:
    _package: str  # of the stock class
    strategy: Any

    setup = _setting_up("setup", fabric.Checkpoints.track)
    setup_module = _setting_up("setup_module", fabric.Checkpoints.track)
    setup_optimizers = _setting_up("setup_optimizers", fabric.Checkpoints.track)
    setup_dataloaders = _setting_up("setup_dataloaders", fabric.Checkpoints.follow)

    @property
    def keeper(self) -> Keeper:
        """The `Keeper` that tracks what is set up, as "model", "optimizer" and so on."""
        return self._checkpoints.keeper

    def save(
        self,
        path: Any,
        state: dict[str, Any],
        filter: Mapping[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        """Returns once the checkpoint is whole. From any rank or all.

        Args:
            path: That of a file, or of a folder where stock Fabric writes one.
            state: Models, optimizers, dataloaders and anything else, by key.
            filter: As in Fabric, under every strategy.

        Raises:
            RefusedError: Something in `state` cannot be stored.
            RankError: Another rank is lost, or did not come within `control.timeout`.
            StorageError: The checkpoint cannot be written.

        Example:
            if fabric.is_global_zero:
                fabric.save("last.ckpt", {"model": model, "optimizer": optimizer, "step": step})
        """
        is_valid = filter is None or (
            isinstance(filter, dict) and all(k in state and callable(f) for k, f in filter.items())
        )
        if not is_valid or files.is_left_to_stock(self.strategy, files.text_of(path)):
            super().save(path, state, filter)  # type: ignore[misc]
        else:
            self._checkpoints.save(files.text_of(path), state, filter or {})

    def load(
        self,
        path: Any,
        state: dict[str, Any] | None = None,
        strict: bool = True,
        *,
        weights_only: bool | None = None,
    ) -> dict[str, Any]:
        """Restores `state` in place. With an optimizer it restores the RNG state too. On all ranks.

        Args:
            path: A checkpoint, or a run's directory. What stock Fabric wrote is loaded by it.
            state: What to restore, by the keys of the save.
            strict: Whether every key, and every weight of a model, must be there.
            weights_only: With False, any class or function that the checkpoint names is trusted.

        Returns:
            The entries that `state` has no key for.

        Raises:
            DamagedError: The checkpoint is not whole.
            MismatchError: It does not fit the model or the optimizer.

        Example:
            step = fabric.load("last.ckpt", {"model": model, "optimizer": optimizer})["step"]
        """
        if source := self._checkpoints.open(path, weights_only):
            return self._checkpoints.load(source, state, strict)
        rest: dict[str, Any] = super().load(path, state, strict, **_if_given(weights_only))  # type: ignore[misc]
        self._checkpoints.note_stock_load()
        return rest

    def load_raw(
        self, path: Any, obj: Any, strict: bool = True, *, weights_only: bool | None = None
    ) -> None:
        if source := self._checkpoints.open(path, weights_only):
            return self._checkpoints.load_raw(source, obj, strict)
        super().load_raw(path, obj, strict, **_if_given(weights_only))  # type: ignore[misc]
        return self._checkpoints.note_stock_load()

    @property
    def _checkpoints(self) -> fabric.Checkpoints:
        if vars(self).get("_shardkeep") is None:
            files.patch_torch()
            vars(self)["_shardkeep"] = fabric.Checkpoints(self, self._package)
        found: fabric.Checkpoints = vars(self)["_shardkeep"]
        return found
