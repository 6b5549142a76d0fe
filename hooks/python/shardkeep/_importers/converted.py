"""Models that transformers stores under other keys than they have live, or with tensors split."""

import collections
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from shardkeep._importers.reading import Reading, read_json


def is_needed(folder: Path) -> bool:
    """For a folder of safetensors."""
    try:
        import safetensors

        keys: list[str] = []
        for path in folder.glob("model*.safetensors"):
            with safetensors.safe_open(path, "pt") as file:
                keys += file.keys()
    except Exception:
        return False  # the native program says what is wrong with it
    return _find_class(folder, keys) is not None


def as_live(folder: Path, stored: dict[str, Any], reading: Reading) -> dict[str, Any]:
    """Only from_pretrained() knows every conversion."""
    model_class = _find_class(folder, stored)
    if model_class is None:
        return stored
    elements = collections.Counter[torch.dtype]()
    for tensor in filter(torch.is_floating_point, stored.values()):
        elements[tensor.dtype] += tensor.numel()
    model, found = model_class.from_pretrained(
        folder,
        config=_read_config(model_class, folder),
        dtype=elements.most_common(1)[0][0],
        output_loading_info=True,
    )
    reading.warn(
        f"the weights have been given the keys that {model_class.__name__} has in memory. "
        "No action is needed"
    )
    if unknown := sorted(found["unexpected_keys"]):
        reading.warn(
            f"left out, as no part of that class: {', '.join(unknown)}. "
            "If the model needs them, correct `architectures` in its config"
        )
    return {key: one for key, one in model.state_dict().items() if key not in found["missing_keys"]}


def _find_class(folder: Path, keys: Iterable[str]) -> Any:
    """The class that the folder's config names, if some of these keys are not that class's."""
    try:
        import transformers

        settings = read_json(folder / "config.json")
        model_class = getattr(transformers, settings["architectures"][0])
        if settings.get("quantization_config"):
            return None
        with torch.device("meta"):
            live = model_class(_read_config(model_class, folder)).state_dict()
    except Exception:
        return None  # it is no model that transformers can build here, so its keys stay
    return None if live.keys() >= set(keys) else model_class


def _read_config(model_class: Any, folder: Path) -> Any:
    # A config may name kernels, which transformers would download and run.
    return model_class.config_class.from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager"
    )
