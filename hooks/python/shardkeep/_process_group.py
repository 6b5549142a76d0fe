"""The trainer's c10d groups: their counts of collectives, and their end."""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from shardkeep._error import Error
from shardkeep._patching import patch

# Called before the default group is destroyed.
on_destroy: list[Callable[[], None]] = []


@dataclass
class _Ledger:
    """Gloo counts sends and receives as collectives, but ranks make unequal numbers of them."""

    excess: int = 0
    calls_under_way: int = 0
    count_meanwhile: int = 0


_ledgers: weakref.WeakKeyDictionary[dist.ProcessGroup, _Ledger] = weakref.WeakKeyDictionary()
_lock = threading.RLock()


def rank_and_ranks() -> tuple[int, int]:
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    launched = os.environ.get("WORLD_SIZE", "1")
    if launched not in ("", "1"):
        raise Error(
            f"WORLD_SIZE is {launched} but there is no process group, so each process would save "
            "on its own; call init_process_group() before making the Keeper"
        )
    return 0, 1


def all_gather(mine: bytes) -> bytes:
    everyone = [b""] * dist.get_world_size()
    dist.all_gather_object(everyone, mine)
    return b"".join(everyone)


def collective_timeout() -> float:
    """The shortest of the default group's backends, in seconds. 0 if it is not known."""
    group: Any = dist.group.WORLD
    backends = map(group._get_backend, group._device_types) if group else ()
    timeouts = (getattr(getattr(one, "options", None), "_timeout", None) for one in backends)
    return min((timeout.total_seconds() for timeout in timeouts if timeout), default=0)


def count_collectives() -> dict[str, int]:
    """By group. Any thread may call this, also while the trainer is in a collective."""
    counts = {}
    for group, name in list(dist.distributed_c10d._world.pg_names.items()):
        try:
            counts[str(name)] = _count(group)
        except RuntimeError:
            continue  # its backend keeps no count
    return counts


def _count(group: Any) -> int:
    with _lock:
        ledger = _ledgers.get(group, _Ledger())
        if ledger.calls_under_way:
            return ledger.count_meanwhile
        return _operations(group) - ledger.excess


def _operations(group: Any) -> int:
    """With NCCL for the GPU and Gloo for the CPU, the group's own count is of only one."""
    backends = set(map(group._get_backend, group._device_types))
    counters = backends if len(backends) > 1 else [group]
    return sum(counter._get_sequence_number_for_group() for counter in counters)


def _count_as(collectives: int, original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        with _lock:
            count = _count(group) + collectives
            ledger = _ledgers.setdefault(group, _Ledger())
            ledger.count_meanwhile = count
            ledger.calls_under_way += 1
    except RuntimeError:
        return original(group, *args, **kwargs)
    try:
        return original(group, *args, **kwargs)
    finally:
        with _lock:
            ledger.calls_under_way -= 1
            ledger.excess = _operations(group) - ledger.count_meanwhile


def _before_destroy(original: Any, *args: Any, **kwargs: Any) -> Any:
    group = args[0] if args else kwargs.get("group")
    if group is None or group is dist.group.WORLD:
        for listener in list(on_destroy):
            listener()
    return original(*args, **kwargs)


@functools.cache
def install_patches() -> None:
    for method in ("send", "recv", "recv_anysource"):
        patch(dist.ProcessGroup, method, functools.partial(_count_as, 0))
    # One barrier, made of more sends and receives on rank 0 than elsewhere.
    patch(dist.ProcessGroup, "monitored_barrier", functools.partial(_count_as, 1))
    patch(dist, "destroy_process_group", _before_destroy)
    # For scripts that imported that function by name before the patch.
    patch(dist.ProcessGroup, "shutdown", _before_destroy)
