"""The folders that PEFT would save of a model, found by running its code on an empty copy."""

import copy
import functools
import json
import os
import warnings
from typing import Any

import torch
from torch import nn

from shardkeep._engines import wrappers
from shardkeep._error import Error
from shardkeep._tracked.anatomy import Anatomy
from shardkeep._tracked.export_layout import Folder
from shardkeep._tracked.skeleton import Skeleton, placeholder

_PEFT_PREFIX = "base_model.model."


def configs_of(model: nn.Module) -> dict[str, Any]:
    """By adapter. A model into which adapters were injected has them too."""
    configs = getattr(model, "peft_config", None)
    return configs if isinstance(configs, dict) else {}


def find_folders(name: str, anatomy: Anatomy, prefix: str) -> list[Folder]:
    """The default adapter's, or else the first one's, and in that a folder for each other."""
    live = anatomy.by_prefix[prefix]
    if not configs_of(live):
        return []
    model = _hollow_copy(anatomy, live)
    keys = [key.removeprefix(prefix) for key in anatomy.keys if key.startswith(prefix)]
    folders: list[Folder] = []
    for adapter in sorted(configs_of(live), key=lambda one: one != "default"):
        tensors = [(key, f"{name}/{prefix}{own}") for key, own in _saved_keys(model, keys, adapter)]
        configs = {"adapter_config.json": _config_text(live, adapter)}
        if tensors:
            folders.append(Folder("adapter_model", configs, adapter if folders else "", tensors))
    return folders


def _hollow_copy(anatomy: Anatomy, live: nn.Module) -> nn.Module:
    """PEFT calls state_dict() on some modules, which under an engine would be a collective."""
    skeleton = Skeleton(anatomy, live, functools.partial(placeholder, anatomy))
    copies: dict[int, Any] = {}
    for module in skeleton.copies.values():
        for name in vars(module).keys() & {"peft_config", "_peft_config"}:
            vars(module)[name] = copy.deepcopy(vars(module)[name], copies)
    return skeleton.root


def _saved_keys(model: Any, keys: list[str], adapter: str) -> list[tuple[str, str]]:
    """Each key in the adapter's file, with the model's own for that tensor."""
    import peft

    config = model.peft_config[adapter]
    config.base_model_name_or_path = _local_folder(config.base_model_name_or_path)
    computed = Error(f"PEFT computes what it saves of the adapter '{adapter}', which takes torch")
    if config.is_prompt_learning:
        if list(model.prompt_encoder[adapter]._modules) != ["embedding"]:
            raise computed
        config.inference_mode = True  # then it saves the embedding itself, and not its output
    state = {key: torch.empty(0, device="meta") for key in keys}
    own_keys = {id(tensor): key for key, tensor in (*model.named_parameters(), *state.items())}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            saved = peft.get_peft_model_state_dict(model, state, adapter)
        except (IndexError, RuntimeError) as error:
            raise computed from error
    if any(id(tensor) not in own_keys for tensor in saved.values()):
        raise computed
    start = "" if isinstance(model, peft.PeftModel) else _PEFT_PREFIX
    return [(start + key, own_keys[id(tensor)]) for key, tensor in saved.items()]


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
    config = model.peft_config[adapter]
    members = config.to_dict() | {"inference_mode": True}
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    members["base_model_name_or_path"] = (
        members["base_model_name_or_path"] or vars(base).get("name_or_path") or None
    )
    if config.task_type is None:
        kind = wrappers.bare_class(wrappers.layers(base)[-1])
        members["auto_mapping"] = {
            "base_model_class": kind.__name__,
            "parent_library": kind.__module__,
        }
    return json.dumps(members, indent=2, sort_keys=True, default=sorted) + "\n"
