"""DeepSpeed's engine, and the weights that ZeRO stage 3 has sharded."""

import functools
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardkeep._compat.internals import find_instance, known_internals, require
from shardkeep._compat.patching import patch
from shardkeep._engines import deepspeed_optimizers
from shardkeep._engines.deepspeed_optimizers import zero3_slot
from shardkeep._engines.engine import Engine
from shardkeep._engines.pieces import Piece, Stepped
from shardkeep._engines.weights import Getter, Weight
from shardkeep.errors import RefusedError

COUNTERS = ("global_steps", "global_samples", "skipped_steps")
SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")

_steppers: weakref.WeakKeyDictionary[nn.Module, "Stepper"] = weakref.WeakKeyDictionary()


def engine_class() -> Any:
    """None unless the script has imported DeepSpeed, which is slow."""
    return getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", None)


class DeepSpeed(Engine):
    mark = "ds_id"
    packages = ("deepspeed",)
    attributes = ("_original_parameters", "ds_")
    packs_weights = True

    def __init__(self, name: str, modules: list[nn.Module]) -> None:
        require("DeepSpeed")
        self._steppers = [Stepper.of(engine) for engine in _engines_among(modules)]
        parameters = (one for module in modules for one in list(module._parameters.values()))
        self._weights = {id(one): Zero3Weight(one) for one in parameters if self.holds(one)}
        self.hides_weights = self.runs_in_modules = bool(self._weights)
        self.distributed_type = (
            "deepspeed_zero3" if self._weights else self._steppers[0].distributed_type
        )
        self.is_sharded = self.distributed_type != "deepspeed_zero0"

    @classmethod
    def find(cls, name: str, modules: list[nn.Module]) -> "DeepSpeed | None":
        if engine_class() is None:
            return None
        return cls(name, modules) if _engines_among(modules) else super().find(name, modules)

    @classmethod
    def find_around(cls, name: str, module: nn.Module) -> list[nn.Module]:
        """For a script that hands over `engine.module`, or a part of it."""
        marked = (cls.holds(p) or hasattr(p, "_hp_mapping") for p in module.parameters())
        if engine_class() is None or _engines_among(module.modules()) or not any(marked):
            return []
        found = find_instance(
            engine_class(), lambda one: "module" in one._modules and module in one.modules()
        )
        return [] if found is None else [found]

    def weight(self, module: nn.Module, name: str, parameter: torch.Tensor | None) -> Weight | None:
        return self._weights.get(id(parameter))

    def is_accumulating(self) -> bool:
        return any(stepper.is_accumulating for stepper in self._steppers)

    def adapt_copy(self, module: Any) -> None:
        # transformers would wait for the other ranks at each token.
        if self._weights and "generation_config" in vars(module) and hasattr(module, "generate"):
            vars(module)["generate"] = functools.partial(module.generate, synced_gpus=False)

    def masters(self) -> dict[Hashable, Piece]:
        stepped = (one for one in self._stepped() if one.is_master)
        return {weight: piece for one in stepped for weight, piece in one.pieces().items()}

    def follow(self, weights: dict[Hashable, Piece]) -> None:
        for stepped in self._stepped():
            for identity, copy in stepped.pieces().items():
                if (weight := weights.get(identity)) is not None:
                    copy.local.copy_(copy.share_of(weight))

    def after_load(self, is_stale: bool) -> None:
        if not is_stale:
            return
        for stepper in self._steppers:
            stepper.release_gathered()
        for weight in self._weights.values():
            weight.release_gathered()

    def _stepped(self) -> list[Stepped]:
        return [one for stepper in self._steppers for g in stepper.groups or () for one in g]


class Stepper:
    """One for each DeepSpeedEngine, which makes its optimizer's steps itself."""

    def __init__(self, engine: Any) -> None:
        self._engine = weakref.proxy(engine)
        self.is_accumulating = False
        # Each takes a function that makes the step.
        self.around_step: list[Callable[[Callable[[], Any]], Any]] = []
        with known_internals("DeepSpeed"):
            _install_patches()
            _refuse_unsupported(engine)
            # An older DeepSpeed uses that one at stage 0 too, and it shards as stage 1 does.
            least = type(engine.optimizer).__name__ == "BF16_Optimizer"
            stage = max(engine.zero_optimization_stage(), least)
            self.distributed_type = f"deepspeed_zero{int(stage)}"
            self.groups = deepspeed_optimizers.stepped_by(engine.optimizer)

    @classmethod
    def of(cls, engine: nn.Module) -> "Stepper":
        if engine not in _steppers:
            _steppers[engine] = cls(engine)
        return _steppers[engine]

    @property
    def optimizer(self) -> Any:
        """The innermost."""
        outer = self._engine.optimizer
        return getattr(outer, "optimizer", outer)

    @property
    def scheduler(self) -> Any:
        return self._parts().get("scheduler")

    def owns(self, optimizer: object) -> bool:
        return _owns(optimizer, self._engine)

    def make_step(self, step: Callable[[], Any]) -> Any:
        self.is_accumulating = False
        for around in self.around_step:
            step = functools.partial(around, step)
        return step()

    def release_gathered(self) -> None:
        outer = self._engine.optimizer
        offload = getattr(outer, "parameter_offload", outer)
        if hasattr(offload, "partition_all_parameters"):
            offload.partition_all_parameters()

    def state_dict(self) -> dict[str, Any]:
        engine, scaler = self._engine, self._scaler()
        state = {name: getattr(engine, name) for name in COUNTERS}
        state["scaler"] = {k: getattr(scaler, k) for k in SCALER_STATE if hasattr(scaler, k)}
        for name, part in self._parts().items():
            state[name] = {"class": type(part).__name__, "state": part.state_dict()}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in state.keys() & COUNTERS:
            setattr(self._engine, name, state[name])
        scaler = self._scaler()
        # A scale that is fixed comes from the configuration.
        is_dynamic = getattr(scaler, "dynamic", getattr(scaler, "dynamic_loss_scale", False))
        if is_dynamic and state.get("scaler", {}).get("last_overflow_iter") is not None:
            for name, value in state["scaler"].items():
                setattr(scaler, name, value)
        for name, part in self._parts().items():
            if state.get(name, {}).get("class") == type(part).__name__:
                part.load_state_dict(state[name]["state"])

    def _scaler(self) -> Any:
        outer = self._engine.optimizer
        return getattr(outer, "loss_scaler", None) or getattr(outer, "loss_scale_config", None)

    def _parts(self) -> dict[str, Any]:
        engine = self._engine
        parts = {
            "scheduler": engine.lr_scheduler,
            "autocast_scaler": getattr(engine.optimizer, "torch_autocast_gradscaler", None)
            or getattr(engine, "torch_autocast_z0_gradscaler", None),
        }
        return {name: part for name, part in parts.items() if hasattr(part, "state_dict")}


class Zero3Weight(Weight):
    def __init__(self, parameter: Any) -> None:
        super().__init__(lambda: parameter)
        self._parameter = parameter

    def is_sharded(self) -> bool:
        return True

    def piece(self, name: str) -> Piece:
        parameter = self._parameter
        stored = parameter.ds_tensor
        is_quantized = parameter.is_floating_point() and not stored.is_floating_point()
        if stored.final_location == "nvme" or is_quantized:
            raise RefusedError(
                f"DeepSpeed keeps {name} on NVMe or quantized, which is not supported; turn that "
                "off in DeepSpeed's config"
            )
        ranks = parameter.ds_process_group.size()
        if dist.is_initialized() and ranks != dist.get_world_size():
            raise RefusedError(
                f"{name} is sharded over only some ranks, which is not supported; shard it over "
                "the whole world size"
            )
        return zero3_slot(parameter, 0).piece(stored)

    def watched(self) -> torch.Tensor:
        stored: torch.Tensor = self._parameter.ds_tensor
        return stored

    def holders(self) -> list[Getter]:
        return [functools.partial(getattr, self._parameter, "ds_tensor")]

    def compute_device(self) -> torch.device:
        device: torch.device = self._parameter.device  # of its placeholder, or of the whole
        return device

    def summoned(self) -> torch.Tensor | None:
        return self._parameter if self._parameter.ds_status.name == "AVAILABLE" else None

    def release_gathered(self) -> None:
        self._parameter.ds_secondary_tensor = None
        self._parameter.partition()


def find_stepper(optimizer: Any) -> Stepper | None:
    if engine_class() is None:
        return None
    # The newest first, since an engine that the script has replaced may not be collected yet.
    for stepper in reversed(list(_steppers.values())):
        if stepper.owns(optimizer):
            return stepper
    parameters = [p for group in getattr(optimizer, "param_groups", ()) for p in group["params"]]
    # DeepSpeed leaves an optimizer its own flat tensors, or nothing.
    if any(isinstance(parameter, nn.Parameter) for parameter in parameters):
        return None
    found = find_instance(engine_class(), functools.partial(_owns, optimizer))
    return None if found is None else Stepper.of(found)


def is_optimizer_wrapper(one: object) -> bool:
    return type(one).__module__.startswith("deepspeed.runtime.") and hasattr(one, "param_groups")


def _engines_among(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """A wrapper that stands for an engine has it as `engine`."""
    candidates = (one for module in modules for one in (module, vars(module).get("engine")))
    return list(dict.fromkeys(one for one in candidates if isinstance(one, engine_class())))


def _owns(optimizer: object, engine: Any) -> bool:
    outer = vars(engine).get("optimizer")
    known = (outer, getattr(outer, "optimizer", None), vars(engine).get("basic_optimizer"))
    return any(optimizer is one for one in known)


def _refuse_unsupported(engine: Any) -> None:
    outer = engine.optimizer
    features = {
        "pipeline parallelism": engine.pipeline_parallelism,
        "tensor parallelism": engine.mp_world_size > 1,
        "expert parallelism": engine.has_moe_layers,
        "ZenFlow": getattr(engine, "zenflow", False),
        "offload to NVMe": getattr(outer, "swap_optimizer", False),
        "partial optimizer offload": getattr(outer, "partial_offload", 1) != 1,
    }
    for feature, is_on in features.items():
        if is_on:
            raise RefusedError(
                f"DeepSpeed's {feature} is not supported; turn it off in DeepSpeed's config"
            )


@functools.cache
def _install_patches() -> None:
    # The inner optimizer steps once for each group, or not at all after an overflow, and the
    # weights follow only after that.
    def take_step(original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
        step = functools.partial(original, engine, *args, **kwargs)
        return stepper.make_step(step) if (stepper := _steppers.get(engine)) else step()

    def end_backward(original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
        if stepper := _steppers.get(engine):
            stepper.is_accumulating = True
        return original(engine, *args, **kwargs)

    patch("deepspeed.runtime.engine:DeepSpeedEngine._take_model_step", take_step)
    patch("deepspeed.runtime.engine:DeepSpeedEngine._backward_epilogue", end_backward)
