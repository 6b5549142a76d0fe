"""The part of an optimizer's state that belongs to no one parameter."""

import logging
from typing import Any

import torch

from shardkeep._error import Error
from shardkeep._tracked.optimizer_layout import Layout

logger = logging.getLogger("shardkeep")

Settings = dict[str, Any]


def read(outer: torch.optim.Optimizer, inner: torch.optim.Optimizer, layout: Layout) -> Settings:
    settings: Settings = {
        "class": type(inner).__name__,
        "param_groups": [
            {key: value for key, value in group.items() if key != "param_names"} | {"params": keys}
            for group, keys in zip(outer.param_groups, layout.group_keys, strict=True)
        ],
    }
    if other := {key: inner.state[key] for key in inner.state if not isinstance(key, torch.Tensor)}:
        settings["state"] = other
    overrides = type(inner).state_dict is not torch.optim.Optimizer.state_dict
    if (overrides or inner._optimizer_state_dict_post_hooks) and _lists_its_parameters(inner):
        own = inner.state_dict()
        settings["extra"] = {k: own[k] for k in own if k not in ("state", "param_groups")}
    return settings


def pair_groups(name: str, stored: Settings, live: Settings, ignored: set[str]) -> dict[int, int]:
    """Each live group's stored one. DeepSpeed drops empty groups."""

    def trainable(settings: Settings) -> dict[int, set[str]]:
        groups = (set(group["params"]) - ignored for group in settings["param_groups"])
        return dict(enumerate(groups))

    there, here = trainable(stored), trainable(live)
    if len(there) != len(here):
        there, here = ({n: keys for n, keys in side.items() if keys} for side in (there, here))
    if len(there) != len(here):
        raise Error(
            f"'{name}' has {len(here)} parameter groups and the checkpoint {len(there)}; "
            "before the load, add the groups that the saving job had added"
        )
    pairs = dict(zip(here, there, strict=True))
    for mine, theirs in pairs.items():
        if here[mine] != there[theirs]:
            raise Error(
                f"group {mine} of '{name}' does not match the checkpoint. Missing from the "
                f"checkpoint: {_some(here[mine] - there[theirs])}. Only in the checkpoint: "
                f"{_some(there[theirs] - here[mine])}"
            )
    return pairs


def apply(
    name: str,
    outer: torch.optim.Optimizer,
    inner: torch.optim.Optimizer,
    settings: Settings,
    pairs: dict[int, int],
) -> None:
    if settings["class"] not in (None, type(inner).__name__):
        logger.warning(
            "'%s' was saved as %s and is loaded into %s",
            *(name, settings["class"], type(inner).__name__),
        )
    if settings.get("extra"):
        inner.load_state_dict(inner.state_dict() | settings["extra"])
    for mine, theirs in pairs.items():
        stored = settings["param_groups"][theirs]
        outer.param_groups[mine].update({k: v for k, v in stored.items() if k != "params"})
    inner.state.update(settings.get("state", {}))


def _lists_its_parameters(optimizer: torch.optim.Optimizer) -> bool:
    """ZeRO stage 3 empties the groups between steps, and state_dict() then fails."""
    return any(group["params"] for group in optimizer.param_groups)


def _some(keys: set[str]) -> str:
    most = 8
    more = f" and {len(keys) - most} more" if len(keys) > most else ""
    return (", ".join(sorted(keys)[:most]) or "none") + more
