"""DeepSpeed's sequence parallelism, whose adapter makes several batches of each of a loader's."""

import sys
from collections import deque
from typing import Any

from shardkeep._frameworks.data.replay import State

_MODULE = "deepspeed.runtime.sequence_parallel.ulysses_sp"


def is_adapter(one: object) -> bool:
    return isinstance(one, getattr(sys.modules.get(_MODULE), "UlyssesSPDataLoaderAdapter", ()))


def unused_of(adapter: Any) -> State:
    """For a position, which counts a batch as soon as its first part has been trained on."""
    return {"unused": list(map(dict, adapter.micro_batches)), "parts": adapter.sp_world_size}


def restore(adapter: Any, state: State, has_same_ranks: bool) -> None:
    """The parts are cut for one layout, so on another the rest of that batch is passed over."""
    is_usable = has_same_ranks and state.get("parts") == adapter.sp_world_size
    adapter.micro_batches = deque(map(dict, state["unused"] if is_usable else ()))
    is_at_the_end = adapter.micro_batches and not state["batches"]
    adapter.iter = iter(() if is_at_the_end else adapter.dl)


def in_parts(adapter: Any, epoch: int, batches: int) -> tuple[int, int]:
    """That place of the loader as the training loop counts it."""
    parts = batches * adapter.sp_world_size - len(adapter.micro_batches)
    return (epoch, parts) if parts >= 0 else (epoch - 1, parts + len(adapter))
