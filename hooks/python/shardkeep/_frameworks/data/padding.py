"""A dispatcher fills up an epoch's last batch from its first, which a resume does not read."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import broadcast_object_list, recursively_apply

from shardkeep._frameworks.data import loaders

KEY = "padding"


@contextlib.contextmanager
def from_first_batch(loader: Any, start: dict[str, Any], is_replay: bool) -> Iterator[None]:
    """Around a pass's first fetch, on all ranks. Rank 0 keeps those samples in `start`."""
    if not loaders.dispatches(loader) or loader.state.num_processes == 1 or loader._drop_last:
        yield
        return
    (saved,) = broadcast_object_list([start.get(KEY)]) if is_replay else [None]
    slice_fn, is_first = loader.slice_fn, True

    def cut(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_first
        samples, was_first, is_first = slice_fn(*args, **kwargs), is_first, False
        if not was_first:
            return samples
        tensors: list[torch.Tensor] = []
        recursively_apply(tensors.append, samples)
        if saved and len(saved) == len(tensors):
            stored = iter(saved)
            return recursively_apply(lambda one: next(stored).to(one.device), samples)
        if loader.state.process_index == 0:
            start[KEY] = [one.to("cpu", copy=True) for one in tensors]
        return samples

    with loaders.swapped(loader, slice_fn=cut):
        yield
