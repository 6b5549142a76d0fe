"""Builds the adapted model from a checkpoint, merges it, and exports the result."""

import json
import os
import shutil
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import peft
import torch
from accelerate.utils import convert_file_size_to_int
from torch import nn

from shardkeep._core.names import list_some
from shardkeep._core.offer import Offer
from shardkeep._core.read import read_object
from shardkeep._core.uploads import local_folder
from shardkeep._engines.pieces import Piece
from shardkeep._ffi.abi import Flag
from shardkeep._ffi.urls import is_url
from shardkeep._merging import base_model
from shardkeep._tracked.export.adapters import PEFT_PREFIX
from shardkeep._tracked.export.layout import KEY
from shardkeep._tracked.models.fingerprints import refuse_other_values
from shardkeep.errors import Error
from shardkeep.keeper import Keeper

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def merge(exported: dict[str, Any], options: Namespace, scratch: Path) -> dict[str, Any]:
    """`exported` is the native program's report of the adapter, which it has put in `scratch`."""
    offer, tensors = read_object(exported["source"], exported["object"])
    adapted = _find_adapted(offer, options.submodule)
    model = _build(offer, tensors, adapted, options.base, scratch)
    # The script may have merged some itself before it saved.
    names = [name for name in adapted["active"] if name not in adapted.get("merged", ())]
    merged = model.merge_and_unload(adapter_names=names) if names else model.unload()
    dtype = options.dtype and _DTYPES.get(options.dtype.lower(), options.dtype.lower())
    if dtype:
        nn.Module.to(merged, getattr(torch, dtype))
    vars(merged).pop("peft_config", None)

    with local_folder(os.path.expanduser(options.out)) as folder:
        out = Path(folder).absolute()
        report = _write(merged, dtype, adapted, exported, options, scratch, out)
    return report | ({"path": options.out} if is_url(options.out) else {})


def _write(
    merged: Any,
    dtype: str | None,
    adapted: dict[str, Any],
    exported: dict[str, Any],
    options: Any,
    scratch: Path,
    out: Path,
) -> dict[str, Any]:
    earlier = set(out.glob("*"))
    with Keeper({}) as keeper:
        keeper.track(model=merged)
        keeper._core.export("model", [KEY], out, convert_file_size_to_int(options.max_file_size))
    stem = "diffusion_pytorch_model" if adapted.get("library") == "diffusers" else "model"
    files = {
        path.name for path in out.glob("*") if path not in earlier or path.name.startswith(stem)
    }
    # The script's own configs, and not those of the model as it was built here.
    for name, text in adapted.get("configs", {}).items():
        if name in ("config.json", "generation_config.json"):
            members = json.loads(text)
            members |= {"dtype": dtype} if dtype and "dtype" in members else {}
            (out / name).write_text(json.dumps(members, indent=2, sort_keys=True) + "\n")
            files.add(name)
    for name in exported["files"]:
        if not Path(name).name.startswith(("adapter_", "pytorch_lora_")):
            (out / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(scratch / name, out / name)
            files.add(name)
    state = merged.state_dict()
    sizes = {"tensors": len(state), "bytes": sum(one.nbytes for one in state.values())}
    return exported | sizes | {"path": str(out), "files": sorted(files)}


def _find_adapted(offer: Offer, submodule: str | None) -> dict[str, Any]:
    layout = offer.values.get(f"{offer.name}/{KEY}", {})
    layout = layout.get("submodules", {}).get(submodule, {}) if submodule else layout
    if "adapted" in layout:
        adapted: dict[str, Any] = layout["adapted"]
        return adapted
    # Format 1 has only the adapter's own config.
    config = layout.get("folders", [{}])[0].get("configs", {}).get("adapter_config.json")
    if config is None:
        raise Error(
            f"'{submodule or offer.name}' has no adapter to merge; export it without "
            "--merge-adapter"
        )
    is_wrapped = any(name.startswith(f"{offer.name}/{PEFT_PREFIX}") for name in offer.tensors)
    return {
        "prefix": "",
        "wrapped": is_wrapped,
        "adapters": {"default": config},
        "active": ["default"],
    }


def _build(
    offer: Offer,
    tensors: dict[str, torch.Tensor],
    adapted: dict[str, Any],
    source: str | None,
    scratch: Path,
) -> Any:
    configs = {
        name: peft.PeftConfig.from_peft_type(**json.loads(text) | {"task_type": None})
        for name, text in adapted["adapters"].items()
    }
    first = next(iter(configs.values()))
    if first.is_prompt_learning:
        raise Error(
            f"{first.peft_type.value} adds to the input, so it has nothing to merge; export it "
            "without --merge-adapter"
        )
    # From a key in the checkpoint's model to that in the one that is built here.
    prefix, start = adapted["prefix"], "" if adapted["wrapped"] else PEFT_PREFIX
    keys = {name: name.partition("/")[2] for name in tensors}
    state = {
        start + key.removeprefix(prefix): tensors[name]
        for name, key in keys.items()
        if key.startswith(prefix) and not key.startswith(KEY)
    }
    if Flag.WITHOUT_FROZEN in offer.flags:
        base = base_model.load_pretrained(adapted, source or first.base_model_name_or_path)
    else:
        inner = {
            k.removeprefix(PEFT_PREFIX): t for k, t in state.items() if k.startswith(PEFT_PREFIX)
        }
        is_known = base_model.find_class(adapted)
        base = (
            base_model.build_empty(adapted, scratch)
            if is_known
            else base_model.build_stand_in(inner, configs)
        )
        # Some initialisations change the base, which the checkpoint has as they left it.
        configs = {
            name: replace(one, init_lora_weights=True) if one.peft_type == "LORA" else one
            for name, one in configs.items()
        }
    (name, config), *others = configs.items()
    model = peft.get_peft_model(base, config, name)
    for name, config in others:
        model.add_adapter(name, config)
    model.base_model.set_adapter(adapted["active"])

    live = model.state_dict(keep_vars=True)
    absent = {key: one for key, one in live.items() if key not in state}
    if empty := [key for key, one in absent.items() if one.is_meta]:
        raise Error(f"the checkpoint lacks weights of the model: {list_some(empty)}")
    # Those that were trained in 4 bits have their scales there, and cannot be compared.
    compared = ((key, one) for key, one in absent.items() if f"{key}.absmax" not in state)
    pieces = [(prefix + key.removeprefix(start), Piece(one)) for key, one in compared]
    refuse_other_values(offer, pieces)
    # Tied names have one tensor, and so must get one parameter.
    parameters = {id(one): nn.Parameter(one, requires_grad=False) for one in state.values()}
    given = {
        key: parameters[id(one)] if isinstance(live[key], nn.Parameter) else one
        for key, one in state.items()
        if key in live
    }
    model.load_state_dict(given, strict=False, assign=True)
    return model
