"""The config files that transformers and diffusers write beside a model's weights."""

import dataclasses
import inspect
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from torch import nn

from shardkeep._engines import wrappers
from shardkeep._tracked.pretrained import older_transformers


def library_of(model: nn.Module) -> str | None:
    bases = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(model).__mro__}
    known = bases & {("transformers", "PreTrainedModel"), ("diffusers", "ModelMixin")}
    return known.pop()[0] if known else None


def writer_of(model: nn.Module) -> Any:
    # diffusers' models write their own; transformers' leave it to their config.
    holders = model, getattr(model, "config", None)
    return next((one for one in holders if hasattr(type(one), "to_json_string")), None)


def has_hub_mixin(model: nn.Module) -> bool:
    mixins = sys.modules.get("huggingface_hub.hub_mixin")
    return isinstance(model, getattr(mixins, "PyTorchModelHubMixin", ()))


def texts_of(model: Any, dtype: str | None) -> dict[str, str]:
    """By file name."""
    writer, library = writer_of(model), library_of(model)
    if library is None and has_hub_mixin(model):
        return _texts_of_mixin(model)
    if writer is None:
        return {}
    text, class_name = str(writer.to_json_string()), wrappers.bare_class(model).__name__
    if library == "diffusers":
        return {"config.json": _to_text(json.loads(text) | {"_class_name": class_name})}
    if library is None:
        return {"config.json": text}
    code, members = _own_code_of(model)
    config = json.loads(text) | {"architectures": [class_name], "dtype": dtype} | members
    if older_transformers.made(model):
        older_transformers.amend_config(config)
    return {"config.json": _to_text(config)} | generation_texts_of(model) | code


def _texts_of_mixin(model: Any) -> dict[str, str]:
    if (config := model._hub_mixin_config) is None:
        return {}
    members = dataclasses.asdict(config) if dataclasses.is_dataclass(config) else config  # type: ignore[arg-type]
    return {"config.json": json.dumps(members, indent=2, sort_keys=True)}


def _own_code_of(model: Any) -> tuple[dict[str, str], dict[str, Any]]:
    """For trust_remote_code: the files with its classes, and what its config says of them."""
    bare: object = object.__new__(wrappers.bare_class(model))
    registered = [one for one in (bare, model.config) if getattr(one, "_auto_class", None)]
    if not registered:
        return {}, {}
    save_code = sys.modules["transformers.dynamic_module_utils"].custom_object_save
    members = {"auto_map": dict(getattr(model.config, "auto_map", None) or {})}
    with tempfile.TemporaryDirectory() as folder:
        for one in registered:
            save_code(one, folder, config=members)
        return {file.name: file.read_text("utf-8") for file in Path(folder).glob("*.py")}, members


def generation_texts_of(model: Any) -> dict[str, str]:
    if not model.can_generate() or model.generation_config is None:
        return {}
    write = model.generation_config.to_json_string
    # An older version leaves that out by itself.
    can_pop = "keys_to_pop" in inspect.signature(write).parameters
    text = write(keys_to_pop=["compile_config"]) if can_pop else write()
    return {"generation_config.json": text}


def _to_text(config: dict[str, Any]) -> str:
    return json.dumps(config, indent=2, sort_keys=True) + "\n"
