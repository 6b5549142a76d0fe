"""How from_pretrained() makes a model's tensors of a folder's, learnt without reading any."""

import contextlib
import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardkeep._compat import older_names
from shardkeep._compat.internals import known_internals
from shardkeep._engines import wrappers
from shardkeep._tracked.export.tracing import Source, Traced
from shardkeep._tracked.pretrained import older_transformers


@dataclass
class Conversions:
    sources: dict[str, Source | None]  # by the model's key; None if its values are computed
    shapes: dict[str, torch.Size]
    unknown: list[str]  # stored keys that are no part of the model


def on_meta(model: Any) -> Any:
    """Another of its class and config, with all of its modules and no engine."""
    config = copy.deepcopy(model.config)
    config.distributed_config = None
    with torch.device("meta"):
        return wrappers.bare_class(model)(config)


def trace(twin: Any, stored: Mapping[str, Sequence[int]]) -> Conversions:
    """Uses up `twin`, which is on the meta device. `stored` has the shapes by key."""
    if older_transformers.made(twin):
        keys, unknown = older_transformers.match_keys(twin, stored)
        return Conversions({**keys}, {k: torch.Size(stored[s]) for k, s in keys.items()}, unknown)
    # All in one dtype, since core does the casts.
    twin._apply(lambda one: torch.empty(one.shape, device="meta", dtype=torch.float32))
    traced = {key: Traced.of(key, shape, torch.float32) for key, shape in stored.items()}
    with known_internals("from_pretrained"), _without_progress_bars():
        found = _load(twin, traced)
    loaded = {
        k: one for k, one in twin.state_dict(keep_vars=True).items() if isinstance(one, Traced)
    }
    sources = {key: one.source for key, one in loaded.items()}
    shapes = {key: one.shape for key, one in loaded.items()}
    # Core then names both shapes.
    for key, shape, _ in found.mismatched_keys:
        sources[key], shapes[key] = key if key in stored else None, shape
    sources |= dict.fromkeys(found.conversion_errors)
    return Conversions(sources, shapes, sorted(found.unexpected_keys))


def _load(twin: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    """Returns transformers' account of it."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import convert_and_load_state_dict_in_model as convert
    from transformers.modeling_utils import LoadStateDictConfig

    settings = LoadStateDictConfig(weight_mapping=get_model_conversion_mapping(twin))
    no_plan = dict.fromkeys(inspect.signature(convert).parameters.keys() & {"tp_plan"})
    found, *further = convert(twin, tensors, settings, **no_plan)
    if not older_names.has("from_pretrained's account"):
        return older_transformers.join_account(twin, found, *further)
    twin._adjust_missing_and_unexpected_keys(found)
    return found


@contextlib.contextmanager
def _without_progress_bars() -> Iterator[None]:
    from transformers.utils import logging

    were_on = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_on:
            logging.enable_progress_bar()
