"""Tells whether a loader is the one whose position was saved."""

import itertools
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils import data

from shardkeep._frameworks.data import loaders

_MOST_LEAVES = 4096
MOST_DIGESTED = 4096  # elements of each tensor, of a batch that is looked at in every step


def identify(loader: Any) -> dict[str, Any]:
    """What is the same for it on any number of ranks. It runs none of the script's code."""
    sampler = None if loaders.is_stream(loader) else loaders.sampler_of(loader)
    dataset = loaders.dataset_of(loader)
    return {
        "dataset": type(dataset).__name__,
        "is_in_order": sampler is None or isinstance(sampler, data.SequentialSampler),
        "ends": [digests_of(_plain_item(dataset, at)) for at in (0, -1)],
        "tables": _digests_of_tables(dataset, loaders.length_of(loader)),
        "indices": _outline(sampler.indices)
        if isinstance(sampler, data.SubsetRandomSampler)
        else [],
    }


def is_same(stored: dict[str, Any], live: dict[str, Any], saved_by: int) -> bool:
    """All ranks. Format 1 has only the length.

    A script may give each rank other samples, so ranks that the saving job lacked have no say.
    """
    keys = "dataset", "is_in_order", "ends", "indices"
    # One of them will do, since another may be a cache.
    tables = [set(one.get("tables", ())) for one in (stored, live)]
    has_other_tables = all(tables) and not tables[0] & tables[1]
    own = not has_other_tables and all(stored.get(key, live[key]) == live[key] for key in keys)
    has_new_ranks = stored and dist.is_initialized() and dist.get_world_size() > saved_by
    return all(_of_all_ranks(own)[:saved_by]) if has_new_ranks else own


def digests_of(value: Any, most_elements: int | None = None) -> list[int]:
    """Of each tensor or array in it whose elements are not all equal, and of all else together."""
    digests, rest = [], []
    for leaf in itertools.islice(_leaves_in(value), _MOST_LEAVES):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
            leaf = torch.tensor(np.frombuffer(leaf.flat[:most_elements].tobytes(), np.uint8))
        if type(leaf) is torch.Tensor and leaf.layout == torch.strided and not leaf.is_nested:
            flat = leaf.detach().reshape(-1)[:most_elements].cpu()
            flat = flat.clone(memory_format=torch.contiguous_format)
            if len(flat) == 1 or not (flat == flat[:1]).all():
                digests.append(zlib.crc32(flat.view(torch.uint8).numpy().data))
        elif isinstance(leaf, str | bytes | int | float):
            rest.append(leaf)
    return digests + [zlib.crc32(ascii(rest).encode())] * bool(rest)


def begins_alike(stored: list[int] | None, live: list[int]) -> bool:
    """All ranks. A part of the first batch will do, since the rest may be random."""
    return any(_of_all_ranks(not stored or bool(set(stored) & set(live))))


def holds_on_all_ranks(own: bool) -> bool:
    return all(_of_all_ranks(own))


def _of_all_ranks(own: bool) -> list[bool]:
    verdicts = [own]
    if dist.is_initialized():
        verdicts *= dist.get_world_size()
        dist.all_gather_object(verdicts, own)
    return verdicts


def _outline(indices: Any) -> list[int]:
    return [len(indices), int(indices[0]), int(indices[-1])] if len(indices) else []


def _leaves_in(value: Any, depth: int = 4) -> Iterator[Any]:
    """It enters no object, which may lead to the whole dataset."""
    if not isinstance(value, Mapping | list | tuple):
        yield value
    elif depth:
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves_in(item, depth - 1)


def _digests_of_tables(dataset: Any, samples: int | None) -> list[int]:
    """Of the ends of each tensor, array, frame or list of samples in a dataset of the script's."""
    ends = []
    for held in getattr(dataset, "__dict__", {}).values():
        if type(held) in (torch.Tensor, np.ndarray) and held.ndim:
            ends.append([_plain_item(held, at) for at in (0, -1)])
        elif type(held) in (list, tuple) and len(held) == samples and samples:
            ends.append([_portable(held[at]) for at in (0, -1)])
        elif type(held).__name__ == "DataFrame" and hasattr(held, "iloc") and len(held):
            ends.append([_portable(held.iloc[at].tolist()) for at in (0, -1)])
    return [zlib.crc32(repr(digests).encode()) for digests in map(digests_of, ends) if digests]


def _portable(sample: Any) -> list[Any]:
    """Its files may be in another folder on the next machine."""
    leaves = _leaves_in(sample)
    return [os.path.basename(one) if isinstance(one, str | PurePath) else one for one in leaves]


def _plain_item(dataset: Any, at: int) -> Any:
    """None unless it is in memory as it is."""
    kind = type(dataset)
    if kind in (list, tuple, range, torch.Tensor, np.ndarray, data.TensorDataset):
        return dataset[at] if len(dataset) else None
    if kind is data.Subset and len(dataset):
        return _plain_item(dataset.dataset, dataset.indices[at])
    if kind.__module__ == "datasets.arrow_dataset" and len(dataset):
        row = int(dataset._indices.column(0)[at].as_py()) if dataset._indices else at % len(dataset)
        return dataset.data.slice(row, 1).to_pylist()
    return None
