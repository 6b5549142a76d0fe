"""What lies within one of Accelerate's data loaders."""

import contextlib
import functools
import random
import types
from collections.abc import Iterator, Sized
from typing import Any

import torch
from accelerate import data_loader
from torch.utils import data

from shardkeep.extend import RandomStates

PREPARED = data_loader.DataLoaderShard, data_loader.DataLoaderDispatcher
_WRAPPED_AS = "dataset", "data_collator", "collator", "transform", "__self__", "func"
_MOST_DEPTH = 6


def is_stream(loader: Any) -> bool:
    return isinstance(loader.dataset, data.IterableDataset)


def length_of(loader: Any) -> int | None:
    """In samples."""
    is_sized = isinstance(loader.dataset, Sized) and not is_stream(loader)
    return len(loader.dataset) if is_sized else None


def dispatches(loader: Any) -> bool:
    return type(loader) is data_loader.DataLoaderDispatcher


def draws_per_batch(loader: Any) -> int:
    """A dispatcher makes each batch of one from its sampler for every rank."""
    return loader.state.num_processes if dispatches(loader) and not loader.split_batches else 1


def total_batch_size(loader: Any, ranks: int) -> int | None:
    """Over all ranks. None if the loader does not say."""
    own = (
        loader.batch_size if is_stream(loader) else getattr(batcher_of(loader), "batch_size", None)
    )
    if dispatches(loader):
        return own and own * draws_per_batch(loader)
    if is_stream(loader):
        return own and own * ranks
    return own and getattr(loader, "total_batch_size", None)


def batch_sampler_of(loader: Any) -> Any:
    return loader.sampler if isinstance(loader.sampler, data.BatchSampler) else loader.batch_sampler


def batcher_of(loader: Any) -> Any:
    """The script's own batch sampler, within Accelerate's."""
    batcher = batch_sampler_of(loader)
    while hasattr(batcher, "batch_sampler"):
        batcher = batcher.batch_sampler
    return batcher


def sampler_of(loader: Any) -> Any:
    return getattr(batcher_of(loader), "sampler", loader.sampler)


def dataset_of(loader: Any) -> Any:
    """The script's own."""
    dataset = loader.dataset
    return dataset.dataset if isinstance(dataset, data_loader.IterableDatasetShard) else dataset


def origin_of(loader: Any) -> tuple[object, int]:
    """What skip_first_batches hands on to the loader that it makes, and how many that skips."""
    origin, skipped = batch_sampler_of(loader), loader.skip_batches
    while isinstance(origin, data_loader.SkipBatchSampler):
        origin, skipped = origin.batch_sampler, skipped + origin.skip_batches
    return loader.dataset if is_stream(loader) else origin, skipped


def keeps_own_place(loader: Any) -> bool:
    """Whether torchdata's state has more than a count of batches."""
    is_torchdatas = type(batch_sampler_of(loader)).__module__.startswith("torchdata.")
    has_state = hasattr(loader.dataset, "state_dict") or (is_torchdatas and _has_own_order(loader))
    return bool(loader.use_stateful_dataloader and has_state)


def has_shuffle_buffer(loader: Any) -> bool:
    """A stream of the datasets library leaves that out of its state."""
    pending = [getattr(dataset_of(loader), "_ex_iterable", None)]
    while pending:
        if type(one := pending.pop()).__name__ == "BufferShuffledExamplesIterable":
            return True
        pending += filter(
            None, [getattr(one, "ex_iterable", None), *getattr(one, "ex_iterables", ())]
        )
    return False


def _has_own_order(loader: Any) -> bool:
    return not is_stream(loader) and not type(sampler_of(loader)).__module__.startswith("torch.")


def generators_of(loader: Any) -> RandomStates:
    holders = {"loader": loader, "sampler": sampler_of(loader), "dataset": loader.dataset}
    found = {key: getattr(holder, "generator", None) for key, holder in holders.items()}
    found["shared"] = getattr(loader, "synchronized_generator", None)
    found = {key: one for key, one in found.items() if isinstance(one, torch.Generator)}
    own = {"sampler": sampler_of(loader), "batcher": batcher_of(loader)}
    own |= {"dataset": loader.dataset, "collator": loader.collate_fn}
    return RandomStates(found | generators_within(own))


def generators_within(holders: dict[str, Any]) -> dict[str, Any]:
    """Among their attributes, and those of what they wrap."""
    return {
        f"{path}.{key}": one
        for path, holder in _with_wrapped(holders)
        for key, one in _attributes_of(holder).items()
        if isinstance(one, RandomStates.TYPES) and not isinstance(one, random.SystemRandom)
    }


def make_collators_generators(collator: Any, states: dict[str, Any]) -> None:
    """transformers' collators make theirs at their first call."""
    for path, holder in _with_wrapped({"collator": collator}):
        if hasattr(holder, "create_rng") and isinstance(
            states.get(f"{path}.generator"), torch.Tensor
        ):
            holder.create_rng("pt")


def _with_wrapped(holders: dict[str, Any], depth: int = 0) -> Iterator[tuple[str, Any]]:
    for path, holder in holders.items() if depth < _MOST_DEPTH else ():
        attributes = _attributes_of(holder)
        yield path, holder
        inner = {f"{path}.{key}": attributes[key] for key in _WRAPPED_AS if key in attributes}
        yield from _with_wrapped(inner, depth + 1)


def _attributes_of(holder: Any) -> dict[str, Any]:
    """For a function, what it was bound to."""
    if isinstance(holder, types.MethodType):
        return {"__self__": holder.__self__}
    if isinstance(holder, functools.partial):
        given = {str(place): one for place, one in enumerate(holder.args)}
        return given | holder.keywords | {"func": holder.func}
    if isinstance(holder, types.FunctionType):
        cells = zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True)
        found = {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
        shared = holder.__globals__
        return found | {name: shared[name] for name in holder.__code__.co_names if name in shared}
    return getattr(holder, "__dict__", {})


@contextlib.contextmanager
def swapped(owner: object, **attributes: Any) -> Iterator[None]:
    """A DataLoader refuses some assignments once it is made."""
    before = {key: vars(owner)[key] for key in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        vars(owner).update(before)
