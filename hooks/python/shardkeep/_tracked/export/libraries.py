"""Finds the layout in which transformers, diffusers, PEFT or a model's own code would save it."""

import contextlib
import copy
import inspect
import logging
import sys
from dataclasses import replace
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim.swa_utils import AveragedModel

from shardkeep._compat import versions
from shardkeep._core.subclasses import is_subclass, unwrapped
from shardkeep._engines import wrappers
from shardkeep._tracked.export import adapters, configs, misfits
from shardkeep._tracked.export.layout import Folder, Layout
from shardkeep._tracked.export.saving_code import NeedsWholeWeightsError, SavingCode
from shardkeep._tracked.export.tracing import Source
from shardkeep._tracked.models.extras import is_any_custom
from shardkeep._tracked.models.structure import ModelStructure
from shardkeep._tracked.pretrained import older_transformers

logger = logging.getLogger("shardkeep")

_AVERAGED_PREFIX = "module."
_LIBRARIES = "transformers", "diffusers", "peft", "huggingface_hub"


class LayoutFinder:
    """That takes milliseconds or more, so it is done again only after a change."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._parts: tuple[ModelStructure, list[str], bool] | None = None
        self._known: tuple[object, Layout] | None = None
        self.libraries: set[str] = set()  # whose models it has found in this one

    def find(self, structure: ModelStructure) -> Layout | None:
        """None for a model that is exported as it is stored, and whose modules are too."""
        if self._parts is None or self._parts[0] is not structure:
            self._parts = structure, _find_parts(structure), is_any_custom(structure.modules)
            models = [structure.by_prefix[one] for one in self._parts[1]]
            self.libraries = set(filter(None, map(configs.library_of, models)))
            if "peft" in sys.modules and any(map(adapters.configs_of, models)):
                self.libraries.add("peft")
        _, parts, is_custom = self._parts
        root = _AVERAGED_PREFIX if isinstance(structure.modules[0], AveragedModel) else ""
        if not (root or parts or is_custom):
            return None
        ties = [_declared_ties(structure, prefix) for prefix in parts]
        outline = structure, _dtype_of(structure, ""), ties
        settings = [_settings_of(structure.by_prefix[prefix]) for prefix in parts]
        # A config may hold what cannot be copied, or an array, which cannot be compared.
        with contextlib.suppress(RuntimeError, ValueError):
            if self._known and self._known[0] == (outline, settings):
                return self._known[1]
        code = SavingCode(self._name, structure)
        layout = self._lay_out(structure, root, code, is_custom)
        layout.submodules = {
            prefix[:-1]: self._lay_out(structure, prefix, code, is_custom)
            for prefix in parts
            if prefix != root
        }
        layout.computations = code.computations
        self._known = None
        with contextlib.suppress(RuntimeError, TypeError):
            self._known = (outline, copy.deepcopy(settings)), layout
        return layout

    def _lay_out(
        self, structure: ModelStructure, prefix: str, code: SavingCode, is_custom: bool
    ) -> Layout:
        model, layout = structure.by_prefix[prefix], Layout(self._name)
        for package in (outside := misfits.find_packages(model)):
            versions.warn_of_misfit(package)
        try:
            if adapters.configs_of(model):
                layout.adapted = adapters.describe_base(model, prefix, _dtype_of(structure, prefix))
                layout.folders = adapters.find_folders(model, prefix, code)
            if base := adapters.find_unknown_base(model):
                layout.needs_whole_weights = not structure.is_split
                layout.caveat = (
                    f"the job's default cache had no config of {base}, so these files lack "
                    "the embeddings if the job had resized them. To be sure, call keeper.export()"
                )
            if not layout.folders:
                folder = self._find_folder(structure, prefix, code, is_custom)
                layout.folders = [folder] if folder.configs or folder.tensors or prefix else []
        except NeedsWholeWeightsError as error:
            layout.refusal, layout.needs_whole_weights = str(error), True
        except Exception as error:  # the libraries' own code, which must not fail a save
            if outside or misfits.is_our_wrong_call(error):
                return self._as_stored(structure, prefix, error)
            layout.refusal = str(error) or repr(error)
        if _has_own_saving(model) and not structure.is_split:
            layout.needs_whole_weights = True
            layout.caveat = (
                f"{wrappers.bare_class(model).__name__} has a save_pretrained() of its own, whose "
                "files may differ from these. keeper.export() in the job runs that code"
            )
        return layout

    def _as_stored(self, structure: ModelStructure, prefix: str, error: Exception) -> Layout:
        """A checkpoint outlives the versions that saved it, so it holds no refusal of theirs."""
        caveat = (
            f"the job's packages were of versions with which Shardkeep could not tell how a "
            f"{wrappers.bare_class(structure.by_prefix[prefix]).__name__} is saved ({error!r}). "
            "The command exports it with the keys that it has in memory, and with no config"
        )
        logger.warning("%s", caveat)
        folders = [Folder(tied=tied_keys(structure, prefix), prefix=prefix)]
        return Layout(
            self._name, folders, needs_whole_weights=not structure.is_split, caveat=caveat
        )

    def _find_folder(
        self, structure: ModelStructure, prefix: str, code: SavingCode, is_custom: bool
    ) -> Folder:
        model: Any = structure.by_prefix[prefix]
        library = configs.library_of(model)
        weights = (one for key, one in structure.weights.items() if key.startswith(prefix))
        if library and any(is_subclass(unwrapped(one.piece("").local)) for one in weights):
            raise NeedsWholeWeightsError
        names: dict[str, Source] = {
            key.removeprefix(prefix): f"{self._name}/{_first_key(structure, key)}"
            for key in structure.keys
            if key.startswith(prefix)
        }
        folder = Folder(
            "diffusion_pytorch_model" if library == "diffusers" else "model",
            configs.texts_of(model, _dtype_of(structure, prefix)),
            count=len(names),
            prefix=prefix,
            # diffusers ties nothing when it loads, so each key gets a copy.
            tied=[] if library else tied_keys(structure, prefix),
        )
        if library == "transformers":
            folder = replace(folder, tied=_declared_ties(structure, prefix))
            names = {key: name for key, name in names.items() if key not in folder.tied}
            sources = code.sources(prefix, lambda twin: _as_transformers_saves(twin, folder.tied))
        else:
            sources = code.sources(prefix, lambda twin: twin.state_dict()) if is_custom else names
        # Core leaves out only the keys that are aliases.
        tied = {f"{self._name}/{_first_key(structure, prefix + key)}" for key in folder.tied}
        if sources == names and tied.issubset(names.values()):
            return folder
        return replace(folder, tensors=list(sources.items()), count=0, prefix="")


def saves_as_stored(name: str, structure: ModelStructure) -> bool:
    """Whether its state_dict() has just its parameters and buffers, under their own keys."""
    if not is_any_custom(structure.modules):
        return True
    try:
        sources = SavingCode(name, structure).sources("", lambda twin: twin.state_dict())
    except NeedsWholeWeightsError:
        return False
    return sources == {key: f"{name}/{_first_key(structure, key)}" for key in structure.keys}


def tied_keys(structure: ModelStructure, prefix: str = "") -> list[str]:
    """All but the first of each weight's keys."""
    keys = (key for key in structure.weights if key.startswith(prefix))
    return [key.removeprefix(prefix) for key in keys if _first_key(structure, key) != key]


def _first_key(structure: ModelStructure, key: str) -> str:
    weight = structure.weights.get(key)
    return structure.first_keys[weight.identity()] if weight else key


def _declared_ties(structure: ModelStructure, prefix: str) -> list[str]:
    """The keys that transformers leaves out, since another has their tensor or its memory."""

    def place(key: str) -> object:
        weight = structure.weights.get(key)
        local = None if weight is None or id(weight) in sharded else weight.tensor()
        if local is None or is_lazy(local) or not local.data_ptr():
            return _first_key(structure, key)
        return local.device, local.data_ptr(), local.shape

    model, sharded = structure.by_prefix[prefix], set(map(id, structure.sharded))
    own = (key.removeprefix(prefix) for key in structure.keys if key.startswith(prefix))
    if older_transformers.made(model):
        return older_transformers.left_out(model, own, lambda key: place(prefix + key))
    declared = getattr(model, "all_tied_weights_keys", None) or {}
    if not declared:
        return []
    kept = {place(prefix + key) for key in own if key not in declared}
    return [key for key in declared if place(prefix + key) in kept]


def _as_transformers_saves(model: Any, tied: list[str]) -> dict[str, Any]:
    left_out = {*tied, *(model._keys_to_ignore_on_save or ())}
    state = {key: one for key, one in model.state_dict().items() if key not in left_out}
    if older_transformers.made(model):
        return older_transformers.as_saved(model, state)
    loading = sys.modules["transformers.core_model_loading"]
    return dict(loading.revert_weight_conversion(model, state))


def _has_own_saving(model: nn.Module) -> bool:
    home = next((kind for kind in type(model).__mro__ if "save_pretrained" in vars(kind)), None)
    if home is None or home.__module__.partition(".")[0] in _LIBRARIES:
        return False
    parameters = [*inspect.signature(vars(home)["save_pretrained"]).parameters.values()]
    further = (
        one for one in parameters[2:] if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    )
    return len(parameters) > 1 and all(one.default is not one.empty for one in further)


def _find_parts(structure: ModelStructure) -> list[str]:
    """The prefixes of the modules that a library could save by themselves."""
    parts: list[str] = []
    adapted: tuple[str, ...] = ()
    for prefix, module in structure.by_prefix.items():
        if prefix.startswith(adapted):
            continue
        if adapters.configs_of(module):
            adapted += (prefix,)
        if (
            prefix in adapted
            or configs.library_of(module)
            or configs.has_hub_mixin(module)
            or (prefix in ("", _AVERAGED_PREFIX) and configs.writer_of(module))
            or (not prefix and _has_own_saving(module))
        ):
            parts.append(prefix)
    return parts


def _settings_of(model: nn.Module) -> list[dict[str, Any]]:
    """The live members of its configs."""
    own = [getattr(model, name, None) for name in ("config", "generation_config")]
    return [
        dict(one) if isinstance(one, dict) else getattr(one, "__dict__", {})
        for one in (*own, *adapters.configs_of(model).values())
    ] + [adapters.switches_of(model)]


def _dtype_of(structure: ModelStructure, prefix: str) -> str | None:
    weights = ((key, one) for key, one in structure.weights.items() if key.startswith(prefix))
    dtypes = (weight.piece(key).local.dtype for key, weight in weights)
    return next((str(one).removeprefix("torch.") for one in dtypes if one.is_floating_point), None)
