"""What lies within a data loader, which may be one of Accelerate's."""

import contextlib
import sys
from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch.utils import data

from shardkeep._compat import older_names
from shardkeep._frameworks.data import generators
from shardkeep.extend import RandomStates

PREPARED = "DataLoaderShard", "DataLoaderDispatcher"


def _accelerates(name: str) -> Any:
    """That class, or none if the script does not use Accelerate."""
    return getattr(sys.modules.get("accelerate.data_loader"), name, ())


def is_prepared(loader: Any) -> bool:
    return type(loader) in map(_accelerates, PREPARED)


def is_stream(loader: Any) -> bool:
    return isinstance(loader.dataset, data.IterableDataset)


def length_of(loader: Any) -> int | None:
    """In samples."""
    is_sized = isinstance(loader.dataset, Sized) and not is_stream(loader)
    return len(loader.dataset) if is_sized else None


def dispatches(loader: Any) -> bool:
    return type(loader) is _accelerates("DataLoaderDispatcher")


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
    return within_shard(loader.dataset)


def within_shard(dataset: Any) -> Any:
    return dataset.dataset if isinstance(dataset, _accelerates("IterableDatasetShard")) else dataset


def origin_of(loader: Any) -> tuple[object, int]:
    """What skip_first_batches hands on to the loader that it makes, and how many that skips."""
    origin, skipped = batch_sampler_of(loader), loader.skip_batches
    while isinstance(origin, _accelerates("SkipBatchSampler")):
        origin, skipped = origin.batch_sampler, skipped + origin.skip_batches
    return loader.dataset if is_stream(loader) else origin, skipped


def keeps_own_place(loader: Any) -> bool:
    """Whether torchdata's state has more than a count of batches."""
    is_torchdatas = type(batch_sampler_of(loader)).__module__.startswith("torchdata.")
    is_of_datasets = hasattr(dataset_of(loader), "_ex_iterable")
    if is_of_datasets and not older_names.has("exact state of a stream"):
        return False  # it would pass over the rest of a shard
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
    return RandomStates(found | generators.find_within(parts_of(loader)))


def parts_of(loader: Any) -> dict[str, Any]:
    """Those that may have generators of the script's own."""
    own = {"sampler": sampler_of(loader), "batcher": batcher_of(loader)}
    return own | {"dataset": loader.dataset, "collator": loader.collate_fn}


@contextlib.contextmanager
def swapped(owner: object, **attributes: Any) -> Iterator[None]:
    """A DataLoader refuses some assignments once it is made."""
    before = {key: vars(owner)[key] for key in attributes.keys() & vars(owner).keys()}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for key in attributes.keys() - before.keys():
            del vars(owner)[key]
        vars(owner).update(before)
