"""The folders that PEFT, or diffusers, would save of a model's adapters."""

import copy
import functools
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from torch import nn

from shardkeep._engines import wrappers
from shardkeep._tracked.export import configs
from shardkeep._tracked.export.layout import Folder
from shardkeep._tracked.export.saving_code import SavingCode

PEFT_PREFIX = "base_model.model."


def configs_of(model: nn.Module) -> dict[str, Any]:
    """By adapter. A model into which adapters were injected has them too."""
    found = getattr(model, "peft_config", None)
    return found if isinstance(found, dict) else {}


def find_folders(model: nn.Module, prefix: str, code: SavingCode) -> list[Folder]:
    """The default adapter's, or else the first one's, and in that a folder for each other."""
    folders: list[Folder] = []
    for adapter in sorted(configs_of(model), key=lambda one: one != "default"):
        sources = code.sources(prefix, functools.partial(_as_peft_saves, adapter))
        if not sources:
            continue
        name, config = adapter if folders else "", configs_of(model)[adapter]
        if configs.library_of(model) == "diffusers" and config.peft_type == "LORA":
            # As a pipeline names it, whose load_lora_weights() passes over keys without that.
            start = (
                "unet."
                if wrappers.bare_class(model).__name__.startswith("UNet")
                else "transformer."
            )
            settings = {start + key: value for key, value in config.to_dict().items()}
            metadata = {"lora_adapter_metadata": _to_json(settings)}
            tensors = [(start + key, source) for key, source in sources.items()]
            folders.append(Folder("pytorch_lora_weights", {}, name, tensors, metadata=metadata))
        else:
            start = "" if _is_wrapped(model) else PEFT_PREFIX
            tensors = [(start + key, source) for key, source in sources.items()]
            folders.append(Folder("adapter_model", _texts_of(model, adapter), name, tensors))
    return folders


def _texts_of(model: Any, adapter: str) -> dict[str, str]:
    """transformers saves an adapter that it has added in a way of its own."""
    if configs.library_of(model) == "transformers" and vars(model).get("_hf_peft_config_loaded"):
        text = _as_peft_writes(model.peft_config[adapter])
        return {"adapter_config.json": text} | configs.generation_texts_of(model)
    return {"adapter_config.json": _config_text(model, adapter)}


def describe_base(model: Any, prefix: str, dtype: str | None) -> dict[str, Any]:
    """What it takes to build the model again, and merge its adapters."""
    base = _base_of(model)
    return {
        "prefix": prefix,
        "wrapped": _is_wrapped(model),
        "library": configs.library_of(base),
        "class": wrappers.bare_class(base).__name__,
        "configs": configs.texts_of(base, dtype),
        "adapters": {adapter: _config_text(model, adapter) for adapter in configs_of(model)},
        **switches_of(model),
    }


def switches_of(model: Any) -> dict[str, list[str]]:
    """Which of its adapters are active, and which are merged into its weights."""
    if not configs_of(model):
        return {}
    # transformers' method raises for adapters that it has not added itself.
    knows = getattr(model, "_hf_peft_config_loaded", True) or _is_wrapped(model)
    active = (knows and getattr(model, "active_adapters", None)) or list(configs_of(model))
    merged = {one for module in model.modules() for one in vars(module).get("merged_adapters", ())}
    return {"active": list(active() if callable(active) else active), "merged": sorted(merged)}


def is_one_file_of_peft(model: nn.Module, folder: Folder) -> bool:
    """Whether PeftModel.save_pretrained writes just that folder's, and in no subfolder."""
    is_alone = list(configs_of(model)) == ["default"]
    return is_alone and _is_wrapped(model) and folder.weights == "adapter_model"


def _is_wrapped(model: nn.Module) -> bool:
    return isinstance(model, sys.modules["peft"].PeftModel)


def _base_of(model: Any) -> nn.Module:
    return wrappers.layers(model.get_base_model() if _is_wrapped(model) else model)[-1]


def _as_peft_saves(adapter: str, model: Any) -> dict[str, Any]:
    """`model` is a copy, with configs of its own."""
    config = model.peft_config[adapter]
    config.base_model_name_or_path = _local_folder(config.base_model_name_or_path)
    if config.peft_type == "PROMPT_TUNING" or (
        config.peft_type == "PREFIX_TUNING" and not config.prefix_projection
    ):
        config.inference_mode = True  # then it saves the embedding itself, and not its equal output
    get_state = sys.modules["peft"].get_peft_model_state_dict
    state: dict[str, Any] = get_state(model, model.state_dict(), adapter)
    return state


def find_unknown_base(model: Any) -> str | None:
    """The name of one of which only the Hub could tell whether its embeddings have grown."""
    names = (one.base_model_name_or_path for one in configs_of(model).values())
    has_vocabulary = hasattr(getattr(model, "config", None), "vocab_size")
    unknown = (one for one in names if one and not os.path.isabs(one) and not _local_folder(one))
    return next(unknown, None) if has_vocabulary else None


def _local_folder(base: str | None) -> str | None:
    """PEFT reads the base's config to see if the embeddings have grown, and would ask the Hub."""
    import huggingface_hub

    if not base or os.path.isfile(os.path.join(base, "config.json")):
        return base
    try:
        cached = huggingface_hub.try_to_load_from_cache(base, "config.json")
    except ValueError:  # it is a path, and no name on the Hub
        return None
    return os.path.dirname(cached) if isinstance(cached, str) else None


def _config_text(model: Any, adapter: str) -> str:
    config, base = copy.copy(model.peft_config[adapter]), _base_of(model)
    # An older PEFT writes "" for a base that has no name.
    unnamed = (
        "" if "" in (one.base_model_name_or_path for one in model.peft_config.values()) else None
    )
    config.inference_mode = True
    config.base_model_name_or_path = (
        config.base_model_name_or_path or vars(base).get("name_or_path") or unnamed
    )
    kind = wrappers.bare_class(base)
    mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    return _as_peft_writes(config, mapping if config.task_type is None else None)


def _as_peft_writes(config: Any, auto_mapping: dict[str, str] | None = None) -> str:
    """With its own code, since the order of some members decides which pattern applies."""
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder, auto_mapping_dict=auto_mapping)
        return Path(folder, "adapter_config.json").read_text("utf-8")


def _to_json(members: dict[str, Any]) -> str:
    return json.dumps(members, indent=2, sort_keys=True, default=sorted)
