"""One keeper's gates, and the wait at those of all keepers."""

import logging
import math
from collections.abc import Callable, Sequence
from ctypes import c_uint32, c_void_p

import torch.distributed as dist

from shardkeep._compat import c10d
from shardkeep._core.handle import Core
from shardkeep._ffi.abi import lib
from shardkeep._ffi.calls import check
from shardkeep._gate.calls import Call
from shardkeep.errors import Error

logger = logging.getLogger("shardkeep")

# For how long a collective is held that the script leaves running. To let it through is harmless on
# the CPU. On a GPU a lone save may then fail, so only a likely deadlock is worth it.
_PATIENCE_SECONDS = 10.0
_PATIENCE_ON_GPU_SECONDS = 120.0
# Most waits are over by then, and the group's timeout is slow to look up.
_SHORT_SECONDS = 0.1


class GateTimeoutError(Error, dist.DistBackendError):
    """Scripts catch the second, or RuntimeError, which the collective would have raised."""


class Gates:
    def __init__(self, core: Core, before_pass: Callable[[], None]) -> None:
        self.core = core
        self.before_pass = before_pass
        self.module_ids: frozenset[int] = frozenset()  # of the tracked models
        self.has_warned = False


# With its keeper's, without which it would not last.
Gate = tuple[Gates, c_void_p]


def reach(gates: Sequence[Gate], name: str) -> list[Gate]:
    """Returns those that are shut."""
    shut = []
    is_open = c_uint32()
    for gate in gates:
        check(lib.sk_gate_reach(gate[1], name.encode(), is_open))
        if not is_open:
            shut.append(gate)
    return shut


def pass_all(stops: Sequence[tuple[Sequence[Gate], dist.ProcessGroup | None]], call: Call) -> None:
    """Reaches all before it waits at any, since the rank that saves may be behind any."""
    shut = [reach(gates, call.name) for gates, _ in stops]
    try:
        for gates, (_, group) in zip(shut, stops, strict=True):
            if gates:
                wait(gates, call, group)
    except BaseException:
        for reached, _ in stops:
            withdraw(reached)
        raise


def withdraw(gates: Sequence[Gate]) -> None:
    for _, handle in gates:
        lib.sk_gate_withdraw(handle)


def wait(shut: Sequence[Gate], call: Call, group: dist.ProcessGroup | None) -> None:
    is_open = c_uint32()
    for owner, handle in shut:
        check(lib.sk_gate_wait(handle, _SHORT_SECONDS, is_open))
        if is_open:
            continue
        timeout = call.timeout or c10d.timeout_of(group) or math.inf
        patience = _patience_of(owner)
        if not call.is_left_running or timeout <= patience:
            _wait_or_fail(handle, timeout)
            continue
        check(lib.sk_gate_wait(handle, patience, is_open))
        if not is_open:
            return _warn_of_release(owner, call, patience)
    return None


def open_soon(shut: Sequence[Gate]) -> bool:
    """Waits as for a collective that is left running, and says nothing if that is in vain."""
    is_open = c_uint32(True)
    for owner, handle in shut:
        if is_open:
            check(lib.sk_gate_wait(handle, _patience_of(owner), is_open))
    return bool(is_open)


def _patience_of(owner: Gates) -> float:
    return _PATIENCE_ON_GPU_SECONDS if owner.core.uses_gpu() else _PATIENCE_SECONDS


def _wait_or_fail(handle: c_void_p, timeout: float) -> None:
    try:
        check(lib.sk_gate_wait(handle, timeout, None))
    except Error as error:
        raise GateTimeoutError(str(error)) from None


def _warn_of_release(owner: Gates, call: Call, patience: float) -> None:
    if not owner.has_warned:
        owner.has_warned = True
        logger.warning(
            "an asynchronous %s has waited %.0f s for the other ranks, and now starts without "
            "them, in case they wait for this rank in some other way. If they do so in every "
            "step, set control.gate = false",
            *(call.name, patience),
        )
