"""Accelerate's Accelerator, with checkpoints that any rank can save."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import accelerate
import huggingface_hub
import torch
from accelerate.utils import convert_file_size_to_int
from torch import nn
from torch._dynamo.eval_frame import OptimizedModule

from shardkeep import Keeper, Saving
from shardkeep._compat.internals import require
from shardkeep._frameworks import folders, script_repairs, several_models
from shardkeep._frameworks.counters import warn_of_other_ranks
from shardkeep._frameworks.folders import StrPath
from shardkeep._frameworks.prepared import Prepared
from shardkeep.errors import DamagedError, RefusedError, StorageError
from shardkeep.extend import Callers, Moment, Omit, bare_module, layers, local_folder, run_on_lowest

__all__ = ["Accelerator"]


def _tracking(name: str) -> Callable[..., Any]:
    """Upstream's method, after which what it has prepared is tracked."""

    @functools.wraps(getattr(accelerate.Accelerator, name))
    def method(self: "Accelerator", *args: Any, **kwargs: Any) -> Any:
        with self._prepared.preparing():
            return getattr(super(Accelerator, self), name)(*args, **kwargs)

    return method


class Accelerator(accelerate.Accelerator):
    """Accelerate's Accelerator, with the same arguments, on which any rank can save.

    It takes its configuration from $SHARDKEEP_CONFIG or ./shardkeep.toml, if there is one.

    Example:
        accelerator = Accelerator()
        model, optimizer = accelerator.prepare(model, optimizer)
        if accelerator.is_main_process:
            accelerator.save_state("checkpoint")
    """

    _saving: Saving | None = None

    prepare_optimizer = _tracking("prepare_optimizer")
    prepare_scheduler = _tracking("prepare_scheduler")
    prepare_data_loader = _tracking("prepare_data_loader")
    register_for_checkpointing = _tracking("register_for_checkpointing")

    @functools.wraps(accelerate.Accelerator.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require("Accelerator")
        super().__init__(*args, **kwargs)
        if self.distributed_type == "DEEPSPEED":
            script_repairs.honour_zero3_init_flag()
        if self.num_processes > 1 and self.project_dir:
            script_repairs.let_all_ranks_remove_in(Path(self.project_dir))

    @functools.cached_property
    def _prepared(self) -> Prepared:
        return Prepared(self)

    @property
    def keeper(self) -> Keeper:
        """The `Keeper` that tracks what is prepared, as "model", "optimizer" and so on."""
        return self._prepared.integration.keeper

    def prepare(self, *args: Any, device_placement: list[bool] | None = None) -> Any:
        """As in Accelerate, and tracks the objects for checkpoints. On all ranks.

        Args:
            *args: Models, optimizers, schedulers and dataloaders. Under DeepSpeed and FSDP2 there
                may be several models, which stock Accelerate refuses.
            device_placement: As in Accelerate.

        Returns:
            The prepared objects, in the same order.

        Raises:
            RefusedError: An object could not be resumed exactly.

        Example:
            model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        """
        sharded = args if self.is_fsdp2 else ()
        with self._prepared.preparing(), self._prepared.replaced.watching(sharded):
            if device_placement is None and several_models.is_needed(self, args):
                return several_models.prepare(self, super().prepare, args)
            result = super().prepare(*args, device_placement=device_placement)
            if isinstance(result, nn.Module):
                self._prepared.note_wrapper(result)
            self._prepared.positions.note_results(result)
            return result

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """In a plain multi-process launch, a strategy that the configuration names replaces DDP.

        Args:
            model: The model to prepare and track.
            device_placement: As in Accelerate.
            evaluation_mode: If True, the model is neither wrapped nor sharded.

        Returns:
            The model to train.

        Example:
            model = accelerator.prepare_model(model)
        """
        with self._prepared.preparing():
            shards = not evaluation_mode and self._should_shard(model)
            result: nn.Module = super().prepare_model(
                model, device_placement, evaluation_mode or shards
            )
            if shards:
                self._prepared.integration.shard(result)
            self._prepared.note_wrapper(result)
        return result

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        """As in Accelerate. The parameters may also be those from before FSDP2 replaced them.

        Args:
            parameters: Those whose gradients are clipped.
            max_norm: The largest norm that is left as it is.
            norm_type: The kind of p-norm.

        Returns:
            The norm before clipping.

        Example:
            norm = accelerator.clip_grad_norm_(model.parameters(), 1.0)
        """
        current = self._prepared.replaced.current(parameters)
        if not self.is_fsdp2:
            return super().clip_grad_norm_(current, max_norm, norm_type)
        # Stock first compares the list with each model's by ==, which fails for one as long.
        self.unscale_gradients()
        clip = getattr(self, "_clip_grad_norm_dtensor_aware", nn.utils.clip_grad_norm_)
        return clip(current, max_norm, norm_type=norm_type)

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> Any:
        """As in Accelerate. The parameters may also be those from before FSDP2 replaced them.

        Args:
            parameters: Those whose gradients are clipped.
            clip_value: The largest magnitude that is left as it is.

        Example:
            accelerator.clip_grad_value_(model.parameters(), 1.0)
        """
        return super().clip_grad_value_(self._prepared.replaced.current(parameters), clip_value)

    def save_state(
        self,
        output_dir: StrPath | None = None,
        safe_serialization: bool = True,
        **save_model_func_kwargs: Any,
    ) -> Path:
        """Runs the save hooks, and saves all that is prepared or registered. From any rank or all.

        Args:
            output_dir: The folder. The default is `<checkpoint.dir>/checkpoint-<step>`.
                With `automatic_checkpoint_naming` it is always the next `checkpoint_N`.
            safe_serialization: Has no effect, since the files are always safetensors.
            **save_model_func_kwargs: Have no effect.

        Returns:
            The folder, once it is on disk. With `checkpoint.asynchronous`, the call returns as soon
            as the state is copied. A save to a URL through `checkpoint.local_dir` returns once the
            checkpoint is in that local folder.

        Raises:
            RefusedError: The state cannot be saved just now, as during gradient accumulation.
            RankError: Another rank is lost, or did not come within `control.timeout`.
            StorageError: The folder cannot be written.

        Example:
            if accelerator.is_main_process:
                accelerator.save_state("checkpoints/best")
        """
        folder = self._save(_expanded(output_dir))
        self._note_checkpoint(folder, self.project_configuration.iteration + 1)
        return folder

    def load_state(
        self,
        input_dir: StrPath | None = None,
        load_kwargs: dict[str, Any] | None = None,
        **load_model_func_kwargs: Any,
    ) -> None:
        """Runs the load hooks, and restores all that is prepared or registered. On all ranks.

        Args:
            input_dir: A checkpoint, or a run's directory. The default is the newest whole
                checkpoint. A folder that stock Accelerate wrote is loaded by stock Accelerate.
            load_kwargs: Are used only for such a folder.
            **load_model_func_kwargs: Are used only for such a folder.

        Raises:
            NoCheckpointError: There is none. This is also a `FileNotFoundError`.
            DamagedError: No checkpoint there is whole.
            MismatchError: It does not fit the prepared objects.

        Example:
            accelerator.load_state("checkpoints/best")
        """
        prepared, source = self._prepared, _expanded(input_dir)
        prepared.track()
        folder = source
        if source is None and self.project_configuration.automatic_checkpoint_naming:
            source = self._automatic_folder()
            folder = folders.highest(source)
        if folder is not None and (imported := folders.find_import(folder, self)):
            source = folder = imported
        if folder is not None and folders.is_stock(folder):
            given = () if load_kwargs is None else (load_kwargs,)  # an older one takes none
            with folders.loading_stock(folder, self):
                super().load_state(os.fspath(folder), *given, **load_model_func_kwargs)
            prepared.note_stock_load()
        else:
            hooks = list(self._load_model_state_pre_hook.values())
            folder = self._load(hooks, source, claims=input_dir is None)
            saved_by = prepared.counters.loaded_ranks or self.num_processes
            if saved_by != self.num_processes and self.is_main_process:
                warn_of_other_ranks(self, saved_by, prepared.positions)
        self._note_checkpoint(folder, self.project_configuration.iteration)

    def unwrap_model(
        self, model: nn.Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = False
    ) -> nn.Module:
        """Gives the model under its own class and names, on any rank. The live one is left alone.

        Args:
            model: A prepared model.
            keep_fp32_wrapper: Whether its forward still runs under autocast.
            keep_torch_compile: Whether it stays within torch.compile's wrapper.

        Returns:
            The bare module. For a sharded model it is a view, on which `state_dict`,
            `save_pretrained` and `generate` work from one rank.

        Example:
            if accelerator.is_main_process:
                accelerator.unwrap_model(model).save_pretrained("final")
        """
        if not isinstance(model, nn.Module):
            return model
        bare = self._prepared.unwrap(model, keep_fp32_wrapper)
        compiled = [one for one in layers(model) if isinstance(one, OptimizedModule)]
        tracked = self._prepared.model(model)
        if not (keep_torch_compile and compiled):
            return bare
        if tracked and not tracked.is_plain:
            # A view runs on a new copy each time, which would be compiled anew.
            return OptimizedModule(bare, torch.compiler.disable())
        if compiled[0]._orig_mod is bare:
            return compiled[0]
        return OptimizedModule(bare, compiled[0].dynamo_ctx)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Gathers a model's weights, from any rank or all.

        Args:
            model: A prepared model.
            unwrap: Has no effect on a prepared model.

        Returns:
            Whole tensors under the bare model's names, on each rank that calls.

        Raises:
            RankError: Another rank is lost or late.

        Example:
            weights = accelerator.get_state_dict(model)
        """
        tracked = self._prepared.model(model)
        if tracked is None:
            state: dict[str, Any] = super().get_state_dict(model, unwrap)
            return state
        if tracked.is_plain and not tracked.is_packed:
            return bare_module(model).state_dict()
        return tracked.state_dict()

    def save_model(
        self,
        model: nn.Module,
        save_directory: StrPath,
        max_shard_size: int | str = "10GB",
        safe_serialization: bool = True,
    ) -> None:
        """Writes a model's weights, from any rank or all.

        Args:
            model: A prepared model.
            save_directory: The folder for its files.
            max_shard_size: A new file starts at this size.
            safe_serialization: Whether to write safetensors, for which no rank ever holds the
                whole model.

        Raises:
            RankError: Another rank is lost or late.
            StorageError: The folder cannot be written.

        Example:
            accelerator.save_model(model, "final")
        """
        tracked, save_directory = self._prepared.model(model), os.path.expanduser(save_directory)
        if tracked is None:
            with local_folder(save_directory) as folder:
                super().save_model(model, folder, max_shard_size, safe_serialization)
            return
        limit = convert_file_size_to_int(max_shard_size)

        def write() -> None:
            if safe_serialization and tracked.try_export(save_directory, limit):
                return
            with local_folder(save_directory) as folder:
                os.makedirs(folder, exist_ok=True)
                huggingface_hub.save_torch_state_dict(
                    _without_slices(self.get_state_dict(model)),
                    folder,
                    max_shard_size=limit,
                    safe_serialization=safe_serialization,
                )

        run_on_lowest(tracked.callers("save_model()"), write)

    def end_training(self) -> None:
        """Also waits for the last save. Any rank can still save or unwrap a model afterwards.

        Example:
            accelerator.save_state("last")
            accelerator.end_training()
        """
        self._prepared.end_step(Moment.AT_END)
        if self._saving is not None:
            self._saving.wait()
        super().end_training()

    def free_memory(self, *objects: Any) -> Any:
        """Also stops tracking, so save first. On all ranks.

        Without this call, an Accelerator that the script drops on several ranks holds its models
        until the next one prepares.

        Args:
            *objects: Those to release.

        Returns:
            A None for each.

        Example:
            model, optimizer = accelerator.free_memory(model, optimizer)
        """
        self._prepared.release()
        return super().free_memory(*objects)

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_prepared", "_saving")}

    def _should_shard(self, model: nn.Module) -> bool:
        is_plain = self.distributed_type.name.startswith("MULTI_")
        trains = any(parameter.requires_grad for parameter in model.parameters())
        return is_plain and trains and self._prepared.integration.names_a_strategy

    def _load(self, hooks: list[Any], source: Path | None, *, claims: bool) -> Path:
        may_be_taken = bool(hooks)
        while True:
            folder = self._run_load_hooks(hooks, source, claims=claims)
            claims = False
            try:
                self.keeper.load(folder)
            except DamagedError:
                # In a bucket damage shows only now. The next search passes over it, or raises.
                if self._prepared.integration.find(source, None).name == folder.name:
                    raise
            except StorageError:
                # If a live job has taken it away, the hooks now get files that it cannot reach.
                if not may_be_taken:
                    raise
                may_be_taken = False
            else:
                return folder

    def _run_load_hooks(self, hooks: list[Any], source: Path | None, *, claims: bool) -> Path:
        prepared = self._prepared
        folder = prepared.integration.find(source, "*" if hooks else None)
        if claims and self._optimizers:
            prepared.integration.claim(source)
        models = list(map(prepared.unwrap, prepared.models()))
        with folders.unless_taken_away(folder):
            for hook in hooks:
                hook(models, os.fspath(folder))
        prepared.track()
        return folder

    def _run_save_hooks(self, directory: str, _: Callers) -> dict[str, Omit]:
        hooks = list(self._save_model_state_pre_hook.values())
        entries = {
            name: (self._prepared.unwrap(model), self._lazy_weights(model))
            for name, model in (self._prepared.named_models() if hooks else {}).items()
        }
        models, weights = ([entry[place] for entry in entries.values()] for place in (0, 1))
        for hook in hooks:
            hook(models, weights, directory)
        left = {id(entry) for entry in (*models, *weights)}
        return {
            name: Omit.FROZEN_WEIGHTS
            for name, entry in entries.items()
            if not left.issuperset(map(id, entry))
        }

    def _lazy_weights(self, model: nn.Module) -> dict[str, torch.Tensor]:
        tracked = self._prepared.model(model)
        whole = tracked.lazy_copy() if tracked and not tracked.is_plain else bare_module(model)
        return whole.state_dict()

    def _save(self, folder: Path | None) -> Path:
        project = self.project_configuration
        if project.automatic_checkpoint_naming:
            self._saving = self._prepared.save(
                self._run_save_hooks,
                self._automatic_folder(),
                least_number=project.iteration,
                keep=project.total_limit,
            )
        else:
            self._saving = self._prepared.save(self._run_save_hooks, folder)
        return self._saving.path

    def _save_unasked(self, is_trial: bool) -> None:
        folder = self._save(None)
        if not is_trial:
            self._note_checkpoint(folder, self.project_configuration.iteration)

    def _automatic_folder(self) -> Path:
        if self.project_dir is None:
            raise RefusedError(
                "automatic_checkpoint_naming needs a project_dir in ProjectConfiguration"
            )
        return Path(self.project_dir, "checkpoints").expanduser()

    def _note_checkpoint(self, folder: Path, least: int) -> None:
        """After a save or a load. `least` is for the next automatic number."""
        if self.num_processes > 1:
            script_repairs.let_all_ranks_remove_in(folder.parent)
        project = self.project_configuration
        number = folders.number_of(folder) if project.automatic_checkpoint_naming else None
        project.iteration = least if number is None else max(least, number + 1)


def _without_slices(state: dict[str, Any]) -> dict[str, Any]:
    """safetensors takes tensors that are tied, but none that is a part of another."""

    def is_slice(one: Any) -> bool:
        return isinstance(one, torch.Tensor) and one.nbytes != one.untyped_storage().nbytes()

    return {key: one.clone() if is_slice(one) else one for key, one in state.items()}


def _expanded(path: StrPath | None) -> Path | None:
    return None if path is None else Path(os.path.expanduser(path))
