"""An optimizer's class and the options of its groups."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from shardkeep import _tree
from shardkeep._core.names import list_some
from shardkeep._core.offer import Offer
from shardkeep._tracked.optimizers.optimizer_layout import Layout
from shardkeep.errors import MismatchError

logger = logging.getLogger("shardkeep")

Settings = dict[str, Any]
DTYPES = "@dtypes"


def read(outer: torch.optim.Optimizer, inner: torch.optim.Optimizer, layout: Layout) -> Settings:
    return {
        "class": type(inner).__name__,
        "param_groups": [
            {key: value for key, value in group.items() if key != "param_names"} | {"params": keys}
            for group, keys in zip(outer.param_groups, layout.group_keys, strict=True)
        ],
    }


def outline(offer: Offer) -> Settings:
    """The keys in each stored group, which can be had before any tensor is read."""
    groups = offer.value(offer.name)["param_groups"]
    return {"param_groups": [{"params": _tree.member(group, "params")} for group in groups]}


def pair_groups(name: str, stored: Settings, live: Settings, ignored: set[str]) -> dict[int, int]:
    """Each live group's stored one. DeepSpeed drops empty groups."""

    def trainable(settings: Settings) -> dict[int, set[str]]:
        groups = (set(group["params"]) - ignored for group in settings["param_groups"])
        return dict(enumerate(groups))

    there, here = trainable(stored), trainable(live)
    if len(there) != len(here):
        there, here = ({n: keys for n, keys in side.items() if keys} for side in (there, here))
    if len(there) != len(here):
        raise MismatchError(
            f"'{name}' has {len(here)} parameter groups and the checkpoint {len(there)}; "
            "before the load, add the groups that the saving job had added"
        )
    pairs = dict(zip(here, there, strict=True))
    for mine, theirs in pairs.items():
        if here[mine] != there[theirs]:
            raise MismatchError(
                f"group {mine} of '{name}' does not match the checkpoint. Missing from the "
                f"checkpoint: {list_some(here[mine] - there[theirs])}. Only in the checkpoint: "
                f"{list_some(there[theirs] - here[mine])}. Group the weights as the saving job did"
            )
    return pairs


def warn_of_other_class(name: str, optimizer: torch.optim.Optimizer, settings: Settings) -> None:
    if settings["class"] not in (None, type(optimizer).__name__):
        logger.warning(
            "'%s' was saved as %s and is loaded into %s, which may read that state in another "
            "way. To start it afresh, load with only=[...]",
            *(name, settings["class"], type(optimizer).__name__),
        )


def merge(
    groups: list[dict[str, Any]], settings: Settings, pairs: dict[int, int]
) -> dict[int, Settings]:
    """Each group's new options. A tensor is filled in place, since a CUDA graph may read it."""
    uses = Counter(id(value) for group in groups for value in group.values())
    merged = {}
    for mine, theirs in pairs.items():
        options = merged[mine] = dict(settings["param_groups"][theirs])
        del options["params"]
        for key, value in options.items():
            live: Any = groups[mine].get(key)
            is_own_tensor = type(value) is type(live) is torch.Tensor and uses[id(live)] == 1
            if is_own_tensor and (live.dtype, live.shape) == (value.dtype, value.shape):
                options[key] = live
                live.detach().copy_(value.detach())
    return merged


def saved_dtype(offer: Offer) -> Callable[[str], str | None]:
    """Of the weight with that key, as it was stepped, if the checkpoint tells."""
    stored = offer.values.get(f"{offer.name}/{DTYPES}")
    if not isinstance(stored, dict):
        return lambda _: stored
    return {key: dtype for dtype, keys in stored.items() for key in keys}.get
