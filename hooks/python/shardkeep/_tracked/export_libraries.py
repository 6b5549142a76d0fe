"""Finds the layout in which transformers, diffusers or PEFT would save a model."""

import contextlib
import copy
import json
from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim.swa_utils import AveragedModel

from shardkeep._engines import wrappers
from shardkeep._tracked import export_adapters
from shardkeep._tracked.anatomy import Anatomy
from shardkeep._tracked.export_layout import Folder, Layout

_AVERAGED_PREFIX = "module."


class LayoutFinder:
    """Writing a config takes milliseconds, so it is done again only after a change."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._known: tuple[object, Layout] | None = None

    def find(self, anatomy: Anatomy) -> Layout | None:
        """None for a model that is exported as it is stored."""
        prefix = _AVERAGED_PREFIX if isinstance(anatomy.modules[0], AveragedModel) else ""
        model = anatomy.by_prefix[prefix]
        if not (prefix or _config_writer(model) or export_adapters.configs_of(model)):
            return None
        structure = anatomy.keys, len(anatomy.first_keys), _dtype_of(anatomy)
        # A config may hold what cannot be copied, or an array, which cannot be compared.
        with contextlib.suppress(RuntimeError, ValueError):
            if self._known and self._known[0] == (structure, _settings_of(model)):
                return self._known[1]
        try:
            layout = Layout(self._name, self._find_folders(anatomy, prefix))
        except Exception as error:  # the libraries' own code, which must not fail a save
            layout = Layout(self._name, refusal=str(error) or repr(error))
        self._known = None
        with contextlib.suppress(RuntimeError, TypeError):
            self._known = (structure, copy.deepcopy(_settings_of(model))), layout
        return layout

    def _find_folders(self, anatomy: Anatomy, prefix: str) -> list[Folder]:
        if adapters := export_adapters.find_folders(self._name, anatomy, prefix):
            return adapters
        folder = _find_folder(anatomy, prefix)
        if not prefix:
            return [replace(folder, count=len(anatomy.keys))]
        keys = [key for key in anatomy.keys if key.startswith(prefix)]
        tensors = [(key.removeprefix(prefix), f"{self._name}/{key}") for key in keys]
        return [replace(folder, tensors=tensors)]


def tied_keys(anatomy: Anatomy, prefix: str = "") -> list[str]:
    """All but the first of each weight's keys."""
    weights = anatomy.weights.items()
    return [k.removeprefix(prefix) for k, w in weights if anatomy.first_keys[w.identity()] != k]


def _find_folder(anatomy: Anatomy, prefix: str) -> Folder:
    model: Any = anatomy.by_prefix[prefix]
    writer = _config_writer(model)
    if writer is None:
        return Folder(tied=tied_keys(anatomy, prefix))
    text, class_name = str(writer.to_json_string()), wrappers.bare_class(model).__name__
    if _is_of(model, "diffusers", "ModelMixin"):
        # It ties nothing when it loads, so each key gets a copy.
        config = _amended(text, _class_name=class_name)
        return Folder("diffusion_pytorch_model", {"config.json": config})
    if not _is_of(model, "transformers", "PreTrainedModel"):
        return Folder(configs={"config.json": text}, tied=tied_keys(anatomy, prefix))
    configs = {"config.json": _amended(text, architectures=[class_name], dtype=_dtype_of(anatomy))}
    if model.can_generate() and model.generation_config is not None:
        generation = model.generation_config.to_json_string(keys_to_pop=["compile_config"])
        configs["generation_config.json"] = generation
    return Folder(configs=configs, tied=list(getattr(model, "all_tied_weights_keys", ())))


def _config_writer(model: nn.Module) -> Any:
    # diffusers' models write their own; transformers' leave it to their config.
    holders = model, getattr(model, "config", None)
    return next((one for one in holders if hasattr(type(one), "to_json_string")), None)


def _settings_of(model: nn.Module) -> list[dict[str, Any]]:
    """The live members of its configs."""
    configs = [getattr(model, name, None) for name in ("config", "generation_config")]
    return [
        dict(one) if isinstance(one, dict) else getattr(one, "__dict__", {})
        for one in (*configs, *export_adapters.configs_of(model).values())
    ]


def _dtype_of(anatomy: Anatomy) -> str | None:
    dtypes = (weight.piece(key).local.dtype for key, weight in anatomy.weights.items())
    return next((str(one).removeprefix("torch.") for one in dtypes if one.is_floating_point), None)


def _is_of(model: nn.Module, package: str, base: str) -> bool:
    return any(
        (kind.__module__.partition(".")[0], kind.__name__) == (package, base)
        for kind in type(model).__mro__
    )


def _amended(config: str, **members: Any) -> str:
    return json.dumps(json.loads(config) | members, indent=2, sort_keys=True) + "\n"
