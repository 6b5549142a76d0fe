"""The functions of other libraries that Shardkeep wraps, for events that have no hook.

Each patch is made once, when its feature is first used, and stays.
"""

import fnmatch
import functools
import pkgutil
from collections.abc import Callable
from typing import Any

from shardkeep._compat import older_names
from shardkeep._compat.internals import unknown_version

_C10D = "torch.distributed.distributed_c10d"
_FSDP2 = "torch.distributed.fsdp._fully_shard"
_LIGHTNING_FABRIC = [
    "strategies.launchers.subprocess_script:_basic_subprocess_cmd",
    "strategies.launchers.subprocess_script:_hydra_subprocess_cmd",
    "wrappers:_FabricDataLoader.__iter__",
]
_LIGHTNING_TRAINER = [
    "core.saving:pl_load",
    "loops.fit_loop:_FitLoop.*",
    "loops.training_epoch_loop:_TrainingEpochLoop.*",
    "strategies.fsdp:FSDPStrategy._setup_model",
    "trainer.call:_call_callback_hooks",
    "trainer.call:_call_lightning_module_hook",
    "trainer.connectors.checkpoint_connector:_CheckpointConnector.*",
    "utilities.combined_loader:CombinedLoader.__iter__",
]

# By the feature that needs them. The modules workers, interrupts, fsdp2, adoption, emptied, folders
# and script_repairs also put functions in place that wrap none, or not in this way.
PATCHES = {
    "Ctrl-C": ["copyreg:_slotnames"],
    "process groups": [
        "torch.distributed:destroy_process_group",
        "torch.distributed:ProcessGroup.shutdown",
        "torch.distributed:ProcessGroup.monitored_barrier",
        f"{_C10D}:_register_process_group",
        f"{_C10D}:_new_process_group_helper",
        "torch._C._distributed_c10d:Backend.*",
    ],
    "CUDA graphs": [
        "torch.cuda:CUDAGraph.capture_begin",
        "torch.cuda:CUDAGraph.capture_end",
        "torch.cuda:CUDAGraph.replay",
    ],
    "pipelines": [
        "torch.distributed.pipelining.schedules:PipelineScheduleSingle.step",
        "torch.distributed.pipelining.schedules:PipelineScheduleMulti.step",
        "torch.distributed.pipelining.stage:_PipelineStageBase.__init__",
        "torch.distributed.pipelining.stage:_PipelineStage.__init__",
    ],
    "new optimizers": ["torch.optim:Optimizer.__init__"],
    "uneven inputs": ["torch.distributed.algorithms.join:Join.__exit__"],
    "skipped steps": ["torch.amp:GradScaler.step"],
    "FSDP2": [
        f"{_FSDP2}._fsdp_param:FSDPParam.reset_sharded_param",
        f"{_FSDP2}._fsdp_param_group:FSDPParamGroup._to_sharded",
    ],
    "declare_shard": [f"{_FSDP2}._fsdp_param:FSDPParam._init_sharded_param"],
    "DeepSpeed": [
        "deepspeed.runtime.engine:DeepSpeedEngine._take_model_step",
        "deepspeed.runtime.engine:DeepSpeedEngine._backward_epilogue",
    ],
    "keeper.shard": [
        "torch.nn.utils.clip_grad:_get_total_norm",
        "torch.nn.utils:get_total_norm",
        "torch.amp:GradScaler._unscale_grads_",
        "torch.optim:Optimizer.zero_grad",
        "torch.nn:Module.zero_grad",
        "torch.autograd:backward",
    ],
    "save hooks": [
        "transformers.modeling_utils:PreTrainedModel.save_pretrained",
        "diffusers.models.modeling_utils:ModelMixin.save_pretrained",
        "peft.peft_model:PeftModel.save_pretrained",
    ],
    "casts": ["torch.nn:Module._apply", "torch.distributed.fsdp:FSDPModule._apply"],
    "Accelerator": [
        "accelerate.data_loader:DataLoaderShard.__iter__",
        "accelerate.data_loader:DataLoaderDispatcher.__iter__",
        "accelerate.data_loader:DataLoaderAdapter.__init__",
        "accelerate.data_loader:DataLoaderShard.__init__",
        "accelerate.data_loader:DataLoaderDispatcher.__init__",
        "torch.utils.data:_DatasetKind.create_fetcher",
        "shutil:rmtree",
    ],
    "Lightning": [
        "torch:load",
        *(f"lightning.pytorch.{one}" for one in _LIGHTNING_TRAINER),
        *(f"pytorch_lightning.{one}" for one in _LIGHTNING_TRAINER),
        *(f"lightning.fabric.{one}" for one in _LIGHTNING_FABRIC),
        *(f"lightning_fabric.{one}" for one in _LIGHTNING_FABRIC),
    ],
}


def patch(target: str, around: Callable[..., Any]) -> None:
    """As `wrap`, for one of PATCHES."""
    (feature,) = (
        feature
        for feature, patterns in PATCHES.items()
        if any(fnmatch.fnmatchcase(target, pattern) for pattern in patterns)
    )
    module, _, path = older_names.here(target).partition(":")
    parent, _, name = path.rpartition(".")
    try:
        wrap(pkgutil.resolve_name(f"{module}:{parent}"), name, around)
    except (AttributeError, ImportError) as error:
        raise unknown_version(feature, module, f"{module} has no {path}") from error


def wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
    """Has `owner.name(...)` call `around(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, patched)
