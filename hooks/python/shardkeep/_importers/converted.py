"""Models that transformers stores under other keys than they have live, or with tensors split."""

import collections
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shardkeep._importers.reading import Reading, read_json
from shardkeep._tracked.export.tracing import Source
from shardkeep._tracked.pretrained import conversions


@dataclass
class Conversion:
    model_class: Any
    sources: dict[str, Source] | None  # None if some values are computed, and not only rearranged
    warnings: list[str]


def find_for_safetensors(folder: Path) -> Conversion | None:
    try:
        import safetensors

        shapes: dict[str, list[int]] = {}
        for path in folder.glob("model*.safetensors"):
            with safetensors.safe_open(path, "pt") as file:
                shapes |= {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    except Exception:
        return None  # the native program says what is wrong with it
    return _find(folder, shapes)


def as_live(folder: Path, stored: dict[str, Any], reading: Reading) -> dict[str, Any]:
    found = _find(folder, {key: one.shape for key, one in stored.items() if torch.is_tensor(one)})
    if found is None:
        return stored
    reading.warnings += found.warnings
    if found.sources is None:
        return _compute(found.model_class, folder, stored, reading)
    return {key: _make(source, stored, reading) for key, source in found.sources.items()}


def _find(folder: Path, shapes: Mapping[str, Sequence[int]]) -> Conversion | None:
    """For the class that the folder's config names, if some of these keys are not that class's."""
    try:
        import transformers

        settings = read_json(folder / "config.json")
        model_class = getattr(transformers, settings["architectures"][0])
        if settings.get("quantization_config"):
            return None
        with torch.device("meta"):
            twin = model_class(_read_config(model_class, folder))
    except Exception:
        return None  # it is no model that transformers can build here, so its keys stay
    if twin.state_dict().keys() >= shapes.keys():
        return None
    traced = conversions.trace(twin, shapes)
    warnings = [
        f"the weights have been given the keys that {model_class.__name__} has in memory. "
        "No action is needed"
    ]
    if traced.unknown:
        warnings.append(
            f"left out, as no part of that class: {', '.join(traced.unknown)}. "
            "If the model needs them, correct `architectures` in its config"
        )
    sources = {key: source for key, source in traced.sources.items() if source}
    return Conversion(model_class, sources if sources == traced.sources else None, warnings)


def _make(source: Source, stored: dict[str, Any], reading: Reading) -> torch.Tensor:
    if isinstance(source, str):
        tensor: torch.Tensor = stored[source]
        return tensor
    if "view" in source:
        base = _make(source["view"], stored, reading).contiguous()
        return base.as_strided(
            source["shape"], source["strides"], base.storage_offset() + source["offset"]
        )
    parts = [_make(part, stored, reading) for part in source["join"]]
    shape = torch.cat([part.to("meta") for part in parts], source["dim"]).shape
    return torch.cat(parts, source["dim"], out=reading.allocate(shape, parts[0].dtype))


def _compute(
    model_class: Any, folder: Path, stored: dict[str, Any], reading: Reading
) -> dict[str, Any]:
    """from_pretrained() converts one weight at a time, and each then moves to a file."""

    def move_to_file(_module: object, _name: str, weight: torch.Tensor) -> None:
        if not weight.is_meta and weight.data_ptr() not in moved:
            weight.data = reading.allocate(weight.shape, weight.dtype).copy_(weight.data)
            moved.add(weight.data_ptr())

    moved: set[int] = set()
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # or it reads all of them ahead
    elements = collections.Counter[torch.dtype]()
    for tensor in filter(torch.is_floating_point, stored.values()):
        elements[tensor.dtype] += tensor.numel()
    with torch.nn.modules.module.register_module_parameter_registration_hook(move_to_file):
        model, found = model_class.from_pretrained(
            folder,
            config=_read_config(model_class, folder),
            dtype=elements.most_common(1)[0][0],
            output_loading_info=True,
        )
    return {key: one for key, one in model.state_dict().items() if key not in found["missing_keys"]}


def _read_config(model_class: Any, folder: Path) -> Any:
    # A config may name kernels, which transformers would download and run.
    return model_class.config_class.from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager"
    )
