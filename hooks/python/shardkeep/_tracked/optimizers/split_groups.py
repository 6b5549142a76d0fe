"""Groups that a layout divides: among the stages of a pipeline, or by the mesh of their weights.

Each stage's optimizer stores its groups as a part. A load finds a group's options by its weights.
"""

import copy
import json
import zlib
from collections.abc import Collection, Iterable
from typing import Any

import torch

from shardkeep import _tree
from shardkeep._core.names import list_some
from shardkeep._core.offer import Offer
from shardkeep._tracked.base import Home
from shardkeep._tracked.optimizers.optimizer_layout import Layout
from shardkeep._tracked.optimizers.optimizer_settings import DTYPES
from shardkeep.errors import MismatchError

KEY = "@groups"
SCALARS = "@scalars"

Node = dict[str, Any]


def name_of_part(name: str, layout: Layout) -> str:
    """The same on the ranks that step the same weights."""
    text = json.dumps(layout.group_keys).encode()
    return f"{name}/{KEY}/{zlib.crc32(text):08x}{zlib.adler32(text):08x}"


def scalars_of(groups: list[Node]) -> list[dict[str, float]]:
    """The options that are tensors, which a load must compare before it has read any."""
    return [
        {
            key: one.item()
            for key, one in group.items()
            if isinstance(one, torch.Tensor) and one.is_cpu and one.numel() == 1
        }
        for group in groups
    ]


def parts_of(offer: Offer) -> dict[str, Node]:
    start = f"{offer.name}/{KEY}/"
    names = [n for n in offer.values if n.startswith(start) and "/" not in n.removeprefix(start)]
    parts = {name: copy.deepcopy(offer.values[name]) for name in names}
    for name, part in parts.items():
        scalars = offer.values.get(f"{name}/{SCALARS}", ())
        for group, numbers in zip(part["param_groups"], scalars, strict=False):
            for key, number in numbers.items():
                group[key]["value"] = number
    return parts or {offer.name: offer.value(offer.name)}


def joined(offer: Offer) -> list[Node]:
    """As one optimizer would have them: groups in the same place with the same options are one."""
    groups: dict[tuple[int, str], Node] = {}
    for part in parts_of(offer).values():
        for number, group in enumerate(part["param_groups"]):
            own = groups.setdefault((number, _options_of(group)), group | {"params": []})
            own["params"] = list(dict.fromkeys(own["params"] + group["params"]))
    return [group for _, group in sorted(groups.items(), key=lambda item: item[0][0])]


def is_divided_otherwise(offer: Offer, layout: Layout, live: list[dict[str, Any]]) -> bool:
    """Than when it was saved. Other groups than those of the same options are the script's own."""
    if layout.is_split or offer.name not in offer.values:
        return True
    stored = offer.values[offer.name]["param_groups"]
    if len(stored) == len(live) or not all("params" in group for group in stored):
        return False
    there = _by_options((_options_of(group), group["params"]) for group in stored)
    options = (repr(group | {"params": None, "param_names": None}) for group in live)
    return there == _by_options(zip(options, layout.group_keys, strict=False))


def _by_options(groups: Iterable[tuple[str, list[str]]]) -> set[frozenset[str]]:
    keys: dict[str, list[str]] = {}
    for options, own in groups:
        keys.setdefault(options, []).extend(own)
    return set(map(frozenset, filter(None, keys.values())))


def fitted(
    offer: Offer, layout: Layout, stepped_by_others: Collection[str]
) -> tuple[Offer, dict[int, Home]]:
    """The same, as if this very optimizer had saved it, and where each group was."""
    parts = parts_of(offer)
    homes = {
        key: (name, group, number)
        for name, part in parts.items()
        for number, group in enumerate(part["param_groups"])
        for key in _tree.member(group, "params")
    }
    live = {key for keys in layout.group_keys for key in keys}
    held = {layout.key_in(one, key) for one in layout.models for key in one.structure.weights}
    # The check of the groups then names these.
    unstepped = (key for key in homes if key not in live and key not in stepped_by_others)
    others = [key for key in unstepped if key in held or not layout.is_split]
    nearest = next((homes[key][0] for key in sorted(live) if key in homes), next(iter(parts)))
    groups, numbers = [], {}
    for number, keys in enumerate(layout.group_keys):
        found = [homes[key][1] for key in keys if key in homes]
        if len({_options_of(one) for one in {id(one): one for one in found}.values()}) > 1:
            raise MismatchError(
                f"group {number} of '{offer.name}' has weights that were saved with different "
                f"options, such as the learning rate: {list_some(keys)}. Group the weights as the "
                "saving job did"
            )
        if keys and keys[0] in homes:
            part, _, place = homes[keys[0]]
            numbers[number] = part.removeprefix(offer.name), place
        spare = parts[nearest]["param_groups"]
        source = found[0] if found else spare[min(number, len(spare) - 1)]
        added = others if number == 0 else []
        groups.append(source | {"params": [key for key in keys if key in homes] + added})
    fit = copy.copy(offer)
    dtypes: dict[str | None, list[str]] = {}
    for key, (name, _, _) in homes.items():
        own = offer.values.get(f"{name}/{DTYPES}")
        kinds = [k for k, keys in own.items() if key in keys] if isinstance(own, dict) else [own]
        dtypes.setdefault(next(iter(kinds), None), []).append(key)
    fit.values = offer.values | {
        offer.name: parts[nearest] | {"param_groups": groups},
        f"{offer.name}/{DTYPES}": dtypes,
    }
    return fit, numbers


def _options_of(group: Node) -> str:
    """A learning rate may be a tensor, which has another name in each part."""
    options = {
        key: one.get("value") if isinstance(one, dict) and "$tensor" in one else one
        for key, one in group.items()
    }
    return json.dumps(options | {"params": None}, sort_keys=True)
