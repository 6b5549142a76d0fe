"""Sees each operation of a process group on its calling thread, before it is queued.

Wrappers around torch.distributed's functions would miss DDP's reducer, DTensor and compiled graphs,
which reach a group from C++.
"""

import functools
import multiprocessing.util
import re
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch._C import DispatchKey, _distributed_c10d
from torch.distributed import distributed_c10d

from shardkeep._compat.compiling import never_compiled
from shardkeep._compat.hook_filter import HookFilter
from shardkeep._compat.internals import require
from shardkeep._compat.patching import patch

HAS_HOOKS = hasattr(dist.ProcessGroup, "register_pre_hook")  # which torch 2.11 lacks

_HOOK_ID = -0x5B  # hooks run in the order of their numbers
_COLLECTIVES = ("all", "_all", "barrier", "broadcast", "gather", "reduce", "_reduce", "scatter")
_NO_COLLECTIVES = ("allocate_tensor",)


class Watcher(Protocol):
    """Of one group. Peers are its own ranks."""

    filter: HookFilter  # which keeps from it the collectives that it need not see
    collectives: int  # that it has seen

    def before_collective(self, operation: str) -> None: ...

    def before_transfer(self, peer: int, is_send: bool) -> None:
        """A negative peer stands for any."""

    def before_monitored_barrier(self) -> None: ...


watchers: weakref.WeakKeyDictionary[dist.ProcessGroup, Any] = weakref.WeakKeyDictionary()
_libraries: list[torch.library.Library] = []  # whose end would undo their kernels


def members_of(group: dist.ProcessGroup) -> list[int] | None:
    """Its global ranks in its own order. None while it is being made, and once it is destroyed."""
    ranks = distributed_c10d._world.pg_group_ranks.get(group)
    return None if ranks is None else sorted(ranks, key=ranks.__getitem__)


def name_of(group: dist.ProcessGroup) -> str:
    """The same on all its members. Its own group_name is lost when it gets another backend."""
    return str(distributed_c10d._world.pg_names.get(group) or group.group_name)


def backends_of(group: Any) -> set[Any]:
    return set(map(group._get_backend, group._device_types)) if group else set()


def count_queued(group: Any) -> int:
    """A number that moves whenever an operation is queued. 0 if that cannot be told."""
    if group in distributed_c10d._world.pg_coalesce_state:
        return 0
    try:
        return sum(backend._get_sequence_number_for_group() for backend in backends_of(group))
    except RuntimeError:
        return 0


def timeout_of(group: Any) -> float:
    """The shortest of its backends', in seconds. 0 if it is not known."""
    backends = backends_of(group)
    timeouts = (getattr(getattr(one, "options", None), "_timeout", None) for one in backends)
    return min((timeout.total_seconds() for timeout in timeouts if timeout), default=0)


def install(
    make_watcher: Callable[[dist.ProcessGroup], Watcher],
    before_new_group: Callable[[list[int]], None],
) -> None:
    """Once. From then on every group has a watcher."""
    require("process groups")

    def watch(group: dist.ProcessGroup) -> None:
        if group not in watchers:
            watchers[group] = make_watcher(group)
            if HAS_HOOKS:
                group.register_pre_hook(_HOOK_ID, _hook_for(watchers[group]))
                watchers[group].filter.install(group, _HOOK_ID)

    def register(original: Any, name: str, group: dist.ProcessGroup) -> None:
        original(name, group)
        watch(group)

    def connect(original: Any, size: int, rank: int, members: Any, *args: Any, **kw: Any) -> Any:
        before_new_group(members)
        return original(size, rank, members, *args, **kw)

    patch("torch.distributed.distributed_c10d:_register_process_group", register)
    patch("torch.distributed.distributed_c10d:_new_process_group_helper", connect)
    patch("torch.distributed:ProcessGroup.monitored_barrier", _around_monitored_barrier)
    for name in dir(_distributed_c10d.Backend):
        if _is_collective(name):
            around = functools.partial(_around_backend, _plain_name(name))
            patch(f"torch._C._distributed_c10d:Backend.{name}", around)
    if HAS_HOOKS:
        # After the keepers, whose last save may still make collectives.
        multiprocessing.util.Finalize(None, _remove_hooks, exitpriority=0)
    else:
        _install_kernels()
    for group in list(distributed_c10d._world.pg_names):
        watch(group)


def _remove_hooks() -> None:
    """A group that the script has not destroyed outlives Python, and would crash freeing them."""
    for group in list(watchers):
        group.unregister_pre_hook(_HOOK_ID)


def _hook_for(watcher: Watcher) -> Callable[[Any], None]:
    names: Any = _distributed_c10d.HookOpName
    # By their numbers, which are quicker to look up. Not every member makes the others.
    others = ("SEND", "RECV", "SPLIT", "NEW_WINDOW", "RECONFIGURE")
    collectives = {
        int(one): _plain_name(name) for name, one in names.__members__.items() if name not in others
    }
    barrier = int(names.BARRIER)
    transfers = {int(names.SEND): True, int(names.RECV): False}

    @never_compiled
    def hook(args: Any) -> None:
        watcher.filter.raise_failure()
        number = int(args.name)
        if number in collectives:
            if number != barrier:
                watcher.filter.note_collective(number, collectives[number])
            watcher.before_collective(collectives[number])
        elif number in transfers:
            watcher.before_transfer(args.root, transfers[number])

    return hook


def _plain_name(operation: str) -> str:
    """As torch.distributed's functions begin: "all_gather" for _allgather_base."""
    name = operation.lower().strip("_").removesuffix("_base")
    return re.sub("^all(?!_)", "all_", name).replace("toall", "to_all")


def _is_collective(name: str) -> bool:
    return name.startswith(_COLLECTIVES) and name not in _NO_COLLECTIVES


@never_compiled
def _around_monitored_barrier(original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
    if watcher := watchers.get(group):
        watcher.before_monitored_barrier()
    return original(group, *args, **kwargs)


@never_compiled
def _around_backend(name: str, original: Any, backend: Any, *args: Any, **kwargs: Any) -> Any:
    """For a script that goes around the group."""
    for group, watcher in list(watchers.items()):
        if any(group._get_backend(device) is backend for device in group._device_types):
            watcher.before_collective(name)
    return original(backend, *args, **kwargs)


def _install_kernels() -> None:
    """Every operation of a group goes through the dispatcher, and so through its BackendSelect."""
    library = torch.library.Library("c10d", "IMPL")
    _libraries.append(library)
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace == "c10d" and (_is_collective(name) or name.startswith(("send", "recv"))):
            library.impl(name, _kernel_for(name), "BackendSelect", with_keyset=True)


def _kernel_for(name: str) -> Callable[..., Any]:
    operator = getattr(torch.ops.c10d, name).default
    place = [argument.name for argument in operator._schema.arguments].index("process_group")
    backends = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)
    is_collective, plain_name = _is_collective(name), _plain_name(name)

    @never_compiled
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        is_traced = keys.has(DispatchKey.Meta)
        watcher = None if is_traced else watchers.get(dist.ProcessGroup.unbox(args[place]))
        if watcher and is_collective:
            watcher.before_collective(plain_name)
        elif watcher:
            peer = -1 if name == "recv_any_source_" else args[place + 1]
            watcher.before_transfer(peer, name == "send")
        return operator.redispatch(keys & backends, *args, **kwargs)

    return kernel
