"""A folder of DeepSpeed's save_checkpoint.

Its own zero_to_fp32 unpickles without restriction and drops the moments, so this reads the files
with torch.load and follows the same layout.
"""

from pathlib import Path
from typing import Any

from shardkeep._engines.deepspeed import COUNTERS, SCALER_STATE
from shardkeep._importers.contents import Contents, Model, Optimizer, Other
from shardkeep._importers.reading import Reading, member_of
from shardkeep._importers.zero import Partitions, join_frozen
from shardkeep._tracked.import_notes import UNKNOWN_SCHEDULER, Notes
from shardkeep.errors import Error

_MODEL_FILE = "mp_rank_00_model_states.pt"
_UNSUPPORTED = {
    "tensor or pipeline parallelism": "*mp_rank_01_*",
    "pipeline parallelism": "layer_*-model_*",
    "expert parallelism": "*expert_*",
    "offload to NVMe": "offloaded_tensors",
}
# Whatever else is in a model's file is the script's client_state.
_ENGINE_KEYS = {
    *COUNTERS,
    *("module", "buffer_names", "param_shapes", "shared_params", "optimizer", "lr_scheduler"),
    *("frozen_param_shapes", "frozen_param_fragments", "sparse_tensor_module_names"),
    *("dp_world_size", "mp_world_size", "ds_config", "ds_version", "data_sampler", "random_ltd"),
    *("checkpoint_parallel_dimensions", "universal_checkpoint_info"),
}


def find_tag(folder: Path) -> Path:
    if not (folder / "latest").is_file() or any(folder.glob("*_states.pt")):
        return folder
    return member_of(folder, (folder / "latest").read_text().strip(), "latest")


def read(folder: Path, reading: Reading) -> Contents:
    tag = find_tag(folder)
    for feature, pattern in _UNSUPPORTED.items():
        if any(tag.glob(pattern)):
            raise Error(f"{tag} was saved with DeepSpeed's {feature}, which is not supported")
    is_stage3 = any(tag.glob(f"zero_pp_rank_*_{_MODEL_FILE}"))
    engine = reading.load(tag / (f"zero_pp_rank_0_{_MODEL_FILE}" if is_stage3 else _MODEL_FILE))
    state = dict(engine["module"])
    optimizer, outer = None, engine.get("optimizer")
    if engine.get("param_shapes") and (is_stage3 or any(tag.glob("*_optim_states.pt"))):
        partitions = Partitions(tag, engine, is_stage3, reading)
        optimizer, outer = partitions.join(state), partitions.outer
    elif engine.get("param_shapes"):
        reading.warn(
            f"{tag} has no *_optim_states.pt, so no optimizer state and no fp32 masters. "
            "Copy those files too, or load the result with only=['model']"
        )
    elif outer and not is_stage3:
        optimizer = _without_zero(outer, Model.of(state), reading)
    if is_stage3:
        _complete_stage3(tag, engine, state, reading)

    # From stage 2 on, the frozen weights are listed unless the script has left them out.
    lists_frozen = is_stage3 or (outer or {}).get("zero_stage") == 2
    without_frozen = lists_frozen and engine.get("frozen_param_shapes", {}) is None
    contents = Contents({"model": Model.of(state, without_frozen)}, int(engine["global_steps"]))
    if optimizer:
        optimizer.settings["deepspeed"] = _engine_state(engine, outer)
        contents.objects["optimizer"] = optimizer
    if engine.get("lr_scheduler"):
        contents.objects["scheduler"] = Other(engine["lr_scheduler"], Notes(of_engine=True))
    if client := {key: value for key, value in engine.items() if key not in _ENGINE_KEYS}:
        contents.objects["client_state"] = Other(client)
    for key in ("data_sampler", "random_ltd"):
        if engine.get(key):
            reading.warn(
                f"the state of DeepSpeed's {key} is left out, so it starts afresh. "
                "If that matters, resume with DeepSpeed itself"
            )
    return contents


def _without_zero(outer: dict[str, Any], model: Model, reading: Reading) -> Optimizer | None:
    if "param_groups" in outer:
        return Optimizer.of(outer, [model])
    if "fp32_groups" not in outer:
        reading.warn(
            "the optimizer is left out: in 16 bits without ZeRO, DeepSpeed packs its state without "
            "saying of which weights. Load the result with only=['model']"
        )
        return None
    optimizer = Optimizer.of(outer["optimizer_state_dict"], [model])
    masters = (master for group in outer["fp32_groups"] for master in group)
    optimizer.masters = dict(zip(optimizer.states, masters, strict=True))
    return optimizer


def _complete_stage3(
    tag: Path, engine: dict[str, Any], state: dict[str, Any], reading: Reading
) -> None:
    """Its state dict has an empty tensor in each weight's place."""
    if frozen := engine.get("frozen_param_shapes"):
        names = (f"zero_pp_rank_{rank}_{_MODEL_FILE}" for rank in range(engine["dp_world_size"]))
        ranks = [reading.load(tag / name)["frozen_param_fragments"] for name in names]
        state.update(
            {key: join_frozen(key, shape, ranks, reading) for key, shape in frozen.items()}
        )
    known = {*engine["buffer_names"], *(frozen or ())}
    known.update(key for shapes in engine.get("param_shapes") or () for key in shapes)
    for alias, target in (engine.get("shared_params") or {}).items():
        if target in known:
            state[alias] = state[target]
        else:
            state.pop(alias, None)
        known.add(alias)
    absent = [k for k, v in state.items() if k not in known and getattr(v, "shape", 0) == (0,)]
    for key in absent:
        del state[key]
    if absent:
        reading.warn(
            f"DeepSpeed did not save {len(absent)} weights that were in no optimizer, such as "
            f"{absent[0]}. Have the script load those from the base model"
        )


def _engine_state(engine: dict[str, Any], outer: Any) -> dict[str, Any]:
    state = {name: engine[name] for name in COUNTERS if name in engine}
    scaler = vars(outer["loss_scaler"]) if "loss_scaler" in outer else outer
    state["scaler"] = {name: scaler[name] for name in SCALER_STATE if name in scaler}
    if engine.get("lr_scheduler"):
        state["scheduler"] = {"class": UNKNOWN_SCHEDULER, "state": engine["lr_scheduler"]}
    return state
