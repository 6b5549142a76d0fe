"""The model that an adapter was trained on, before the checkpoint's tensors go into it."""

import importlib
import json
import math
from pathlib import Path
from typing import Any

import accelerate
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from shardkeep.errors import Error

_LIBRARIES = ("transformers", "diffusers")
_CONVOLUTIONS = {3: nn.Conv1d, 4: nn.Conv2d, 5: nn.Conv3d}


def find_class(adapted: dict[str, Any]) -> Any:
    """None for a script's own."""
    if adapted.get("library") not in _LIBRARIES:
        return None
    return getattr(importlib.import_module(adapted["library"]), adapted["class"], None)


def load_pretrained(adapted: dict[str, Any], source: str | None) -> nn.Module:
    kind = find_class(adapted)
    if not source:
        raise Error("the checkpoint leaves out the base model; name its folder with --base")
    if kind is None and Path(source, "config.json").exists():
        names = json.loads(Path(source, "config.json").read_text()).get("architectures") or [""]
        kind = find_class({"library": "transformers", "class": names[0]})
    if kind is None:
        raise Error(
            "the checkpoint leaves out the base model, which is of no class of transformers or "
            "diffusers; merge in your script, with keeper.gather(name).merge_and_unload()"
        )
    trained = json.loads(adapted.get("configs", {}).get("config.json", "{}"))
    precision = {"dtype": trained["dtype"]} if trained.get("dtype") else {}
    # The checkpoint has the head, which may be of another size than the base's.
    head = {"num_labels": len(trained.get("id2label", range(2))), "ignore_mismatched_sizes": True}
    is_classifier = kind.__name__.endswith("Classification")
    model: Any = kind.from_pretrained(source, **precision, **head if is_classifier else {})
    size = trained.get("vocab_size")
    if size and size != model.config.vocab_size:  # the script has added tokens
        model.resize_token_embeddings(size, mean_resizing=False)
    pretrained: nn.Module = model
    return pretrained


def build_empty(adapted: dict[str, Any], scratch: Path) -> nn.Module:
    """For one that `find_class` knows."""
    kind, folder = find_class(adapted), scratch / "_base"
    folder.mkdir()
    (folder / "config.json").write_text(adapted["configs"]["config.json"])
    with accelerate.init_empty_weights():
        if adapted["library"] == "diffusers":
            model: nn.Module = kind.from_config(kind.load_config(folder))
        else:
            # A config may name kernels, which transformers would download and run.
            eager = dict.fromkeys(("attn_implementation", "experts_implementation"), "eager")
            model = kind(kind.config_class.from_pretrained(folder, **eager))
    return model


def build_stand_in(tensors: dict[str, torch.Tensor], adapters: dict[str, Any]) -> nn.Module:
    """Has the layers that PEFT needs to see, found from their keys and shapes."""
    root = nn.Module()
    is_transposed = any(getattr(one, "fan_in_fan_out", False) for one in adapters.values())
    for key, tensor in tensors.items():
        if adapters.keys() & set(key.split(".")):
            continue
        bare = key.replace(".base_layer.", ".").replace(".original_module.", ".")
        *path, leaf = bare.split(".")
        owner, is_adapted = root, key.endswith(".base_layer.weight")
        for depth, name in enumerate(path, 1):
            if is_adapted and depth == len(path):
                start = f"{'.'.join(path)}.lora_embedding"
                is_embedding = any(one.startswith(start) for one in tensors)
                layer = _layer_for(tensor.shape, is_embedding, is_transposed)
                layer._parameters.update(getattr(owner, name, nn.Module())._parameters)
                owner.add_module(name, layer)
            elif not hasattr(owner, name):
                owner.add_module(name, nn.Module())
            owner = getattr(owner, name)
        owner._parameters[leaf] = nn.Parameter(tensor.to("meta"), requires_grad=False)
    return root


def _layer_for(shape: torch.Size, is_embedding: bool, is_transposed: bool) -> nn.Module:
    with torch.device("meta"):
        if len(shape) in _CONVOLUTIONS:
            kind: Any = _CONVOLUTIONS[len(shape)]
            layer: nn.Module = kind(shape[1], shape[0], tuple(shape[2:]), bias=False)
        elif is_embedding:
            layer = nn.Embedding(*shape)
        elif is_transposed:
            layer = Conv1D(shape[1], shape[0])
            layer._parameters["bias"] = None
        else:
            layer = nn.Linear(math.prod(shape[1:]), shape[0], bias=False)
    return layer
