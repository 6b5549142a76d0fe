"""Loading a Hugging Face folder, or anything into a model of transformers that has no memory."""

import contextlib
import logging
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from shardkeep._compat import process_group
from shardkeep._core.description import Description
from shardkeep._core.names import list_some
from shardkeep._core.offer import Offer, Stored
from shardkeep._tracked.export import adapters, configs
from shardkeep._tracked.export.tracing import names_in
from shardkeep._tracked.models import meta
from shardkeep._tracked.models.structure import ModelStructure
from shardkeep._tracked.pretrained import conversions, older_transformers
from shardkeep.errors import MismatchError

logger = logging.getLogger("shardkeep")

Constants = dict[tuple[str, str], torch.Tensor]  # by their module's prefix, and their key in it


def whole_twin(structure: ModelStructure) -> Any:
    """Of a split model, on the meta device. None unless its config tells of all its parts."""
    root = structure.modules[0]
    if structure.declared_names or configs.library_of(root) != "transformers":
        return None
    twin = conversions.on_meta(root)
    dtypes = (one.dtype for one in structure.tensors() if one.is_floating_point())
    if not twin.state_dict().keys() >= {*map(structure.name_of, structure.keys)}:
        return None
    # A stage that numbers its layers from 0 may have been built from a config with only those.
    lists = {path.rpartition(".")[0] for path in structure.stage._names if path[-1:].isdigit()}
    theirs = dict(twin.named_modules())
    for path in lists:
        own = structure.by_prefix[f"{path}." if path else ""]
        if len(theirs.get(path, own)._modules) <= len(own._modules):
            return None
    return twin.to(next(dtypes, None))


def convert(offer: Offer, destination: Description, structure: ModelStructure) -> Collection[str]:
    """Has the offer show the model's own keys. Returns those that the folder need not have."""
    prefix, base = _find_base(structure)
    if base is None:
        return ()
    stored = {name.partition("/")[2]: one for name, one in offer.tensors.items()}
    found = conversions.trace(
        conversions.on_meta(base), {k: one.shape for k, one in stored.items()}
    )
    names = {
        *map(structure.name_of, structure.keys),
        *map(structure.stored_name, structure.weights),
    }
    keys = {name: name.removeprefix(prefix).replace(".base_layer.", ".") for name in sorted(names)}
    sources = {name: found.sources[key] for name, key in keys.items() if key in found.sources}
    if computed := [name for name, source in sources.items() if source is None]:
        raise MismatchError(
            f"the folder has {list_some(computed)} in another shape, or in a form that only "
            f"from_pretrained() can convert. Build '{offer.name}' from the folder's own config, "
            "or load it with from_pretrained()"
        )
    offer.aliases = {}
    offer.tensors = {
        f"{offer.name}/{name}": Stored(
            stored[names_in(source)[0]].dtype, (*found.shapes[keys[name]],)
        )
        for name, source in sources.items()
        if source
    }
    destination.add_value(f"{offer.name}/@sources", list(sources.items()))
    if found.unknown and process_group.rank_and_ranks()[0] == 0:
        logger.warning(
            "the folder's %s is no part of a %s, and is not loaded. If '%s' should have it, "
            "build it with the class that the folder's config names",
            *(list_some(found.unknown), type(base).__name__, offer.name),
        )
    added = tuple(f".{one}" for one in adapters.configs_of(structure.modules[0]))
    of_adapters = (key for key in structure.weights if any(one in key for one in added))
    return {*structure.buffers, *of_adapters}


def find_constants(structure: ModelStructure, wants_all: bool) -> Constants:
    """Non-persistent buffers as from_pretrained() computes them: all, or those with no memory."""
    prefix, base = _find_base(structure)
    wanted = [
        (path, key)
        for path, module in structure.by_prefix.items()
        for key in module._non_persistent_buffers_set
        if (buffer := module._buffers.get(key)) is not None and (wants_all or buffer.is_meta)
    ]
    if base is None or not wanted:
        return {}
    twin = conversions.on_meta(base)
    compute_constants(twin)
    known = {prefix + key: one for key, one in twin.named_buffers(remove_duplicate=False)}
    named = {place: known.get(structure.name_of("".join(place))) for place in wanted}
    return {place: one for place, one in named.items() if one is not None and not one.is_meta}


def set_constants(structure: ModelStructure, constants: Constants) -> None:
    for (prefix, key), value in constants.items():
        buffers: Any = structure.by_prefix[prefix]._buffers
        device = meta.device_for(structure) if buffers[key].is_meta else buffers[key].device
        buffers[key] = value.to(device)


def compute_constants(twin: Any) -> None:
    """Of a model on the meta device. Those that its initialisation does not set stay there."""
    if older_transformers.made(twin):
        older_transformers.compute_constants(twin)
        return
    unset = []
    for module in twin.modules():
        for key in module._non_persistent_buffers_set:
            if (old := module._buffers.get(key)) is not None:
                new = module._buffers[key] = torch.zeros_like(old, device="cpu")
                unset.append((module, key, old, new))
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        for module in twin.modules():
            vars(module).pop("_is_hf_initialized", None)
        twin.initialize_weights()
    for module, key, old, new in unset:
        if module._buffers[key] is new and new._version == 0:
            module._buffers[key] = old


def _find_base(structure: ModelStructure) -> tuple[str, nn.Module | None]:
    """The model of transformers that it is, perhaps within PEFT's, with its prefix."""
    for prefix in ("", adapters.PEFT_PREFIX):
        with contextlib.suppress(KeyError):
            if configs.library_of(structure.by_prefix[prefix]) == "transformers":
                return prefix, structure.by_prefix[prefix]
    return "", None
