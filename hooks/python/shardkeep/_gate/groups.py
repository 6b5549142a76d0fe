"""Decides which of a process group's collectives stop at the gate.

No rank saves within a pass: a forward, a backward or an optimizer's step. So there only a group's
first collective stops, and the host still runs ahead of its GPU.
"""

import ctypes
import functools
import os
import sys
import threading
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import torch
import torch.distributed as dist

from shardkeep._compat import c10d
from shardkeep._compat.compiling import never_compiled
from shardkeep._compat.hook_filter import HookFilter
from shardkeep._ffi import abi, devices
from shardkeep._gate import calls, gate
from shardkeep._gate.gate import Gate, Gates

# Keeps Python's lock, which would take longer to give up and take again than the call does.
_bypass = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint32)(("sk_gate_bypass", abi.lib))
_current_backward = torch._C._current_graph_task_id  # -1 outside any
_OF_A_PASS = calls.Call("collective")  # whose name core knows already

_keepers: list[Gates] = []
_closed: list[Gates] = []  # on another thread, and still among those
_forwards = calls.ForwardFinder()  # of all modules in their models
_unconnected: set["Group"] = set()
_in_a_pass: set["Group"] = set()
_steps: dict[int, calls.Forward] = {}  # by thread; to a gate, a step is like a forward
# While a CUDA graph is captured: its collectives, which run only when it is replayed.
captured: list["Group"] | None = None


class Group:
    def __init__(self, group: dist.ProcessGroup) -> None:
        # Its hook keeps this one for ever, which must then not keep a keeper.
        self._group = weakref.ref(group)
        # Unlike a weak reference's callback, this is not called while Python clears its modules.
        weakref.finalize(group, self.connect).atexit = False
        self._members: list[int] = []
        self._gates: Sequence[Gate] = ()
        self.collectives = 0
        self._last_stop = 0, 0  # the collectives that had been seen, and those queued before it
        self.filter = HookFilter(self._enter_forward, self._wait)
        self._end_forward = self.filter.ending_callback()
        # A weak reference, whose callback ends the pass.
        self.forward: Callable[[], calls.Forward | None] = lambda: None
        _unconnected.add(self)
        attend_next_pass()

    def before_collective(self, operation: str) -> None:
        self.collectives += 1
        backward = _current_backward()
        if self.filter.is_in_pass(backward) and (backward >= 0 or not _is_doubtful(operation)):
            for _, handle in self._gates:
                _bypass(handle, abi.BYPASS_WITHIN_PASS)
        elif _keepers:
            self._stop(operation, backward)

    def before_transfer(self, peer: int, is_send: bool) -> None:
        connect_new_groups()
        for owner, _ in () if devices.is_capturing() else self._gates:
            own, other = owner.core.rank, self._members[peer] if peer >= 0 else -1
            ends = (own, other) if is_send else (other, own)
            owner.core.note_transfer(*ends, _current_backward() < 0 and not self._is_trainer())

    def before_monitored_barrier(self) -> None:
        """It waits on the host already, with a timeout and an error of its own."""
        self.collectives += 1
        connect_new_groups()
        gate.reach(self._gates, "monitored_barrier")

    def end_pass(self) -> None:
        self.filter.end_pass()
        _in_a_pass.discard(self)

    def connect(self) -> None:
        """To the gates of the keepers that are open now."""
        group = self._group()
        members = None if group is None else c10d.members_of(group)
        self.end_pass()
        self._members = members or []
        self._gates = gates_of(c10d.name_of(group), members) if group and members else ()
        self.filter.set_gates([handle for _, handle in self._gates])
        if members or group is None:
            _unconnected.discard(self)

    def _stop(self, operation: str, backward: int) -> None:
        connect_new_groups()
        gates = self._gates
        if not gates:
            return
        if captured is not None and devices.is_capturing():
            captured.append(self)
            return
        if backward >= 0 or self._enter_forward():
            for owner, _ in gates:
                owner.before_pass()
            self._forget_failed_stop()
            gate.pass_all([(gates, self._group())], calls.Call(operation))
            self.filter.begin_pass(backward)
            self.filter.may_stop = True  # first, since another thread may be closing a keeper
            if _unconnected or _closed or captured is not None:
                self.filter.may_stop = False
        elif self._is_trainer():
            self.end_pass()
            self.filter.may_stop = False
            self._forget_failed_stop()
            gate.pass_all([(gates, self._group())], calls.current_call(operation))
            self._last_stop = self._seen(), c10d.count_queued(self._group())
        elif not self._has_spare_backend():
            for _, handle in gates:
                _bypass(handle, abi.BYPASS_BACKGROUND)

    @never_compiled
    def _enter_forward(self) -> bool:
        """No later backward has the same number, so only a forward's end needs noting."""
        forward = _steps.get(threading.get_ident()) or _forwards.current()
        if forward:
            self.forward = weakref.ref(forward, self._end_forward)
            _in_a_pass.add(self)
        return forward is not None

    def _wait(self) -> None:
        gate.wait(self._gates, _OF_A_PASS, self._group())

    def _is_trainer(self) -> bool:
        return any(owner.core.is_on_trainers_thread() for owner, _ in self._gates)

    def _has_spare_backend(self) -> bool:
        """Beside training on NCCL another thread may use Gloo, in an order of its own."""
        uses_gpu = any(owner.core.uses_gpu() for owner, _ in self._gates)
        return uses_gpu and len(c10d.backends_of(self._group())) > 1

    def _seen(self) -> int:
        return int(self.collectives + self.filter.counted)

    def _forget_failed_stop(self) -> None:
        """A backend may refuse a collective's arguments on one rank, whose script then retries."""
        (seen, queued), self._last_stop = self._last_stop, (0, 0)
        if queued and seen == self._seen() - 1 and queued == c10d.count_queued(self._group()):
            gate.withdraw(self._gates)


def _is_doubtful(operation: str) -> bool:
    """A traceback keeps a forward that has raised, so those of an except block look again."""
    return operation == "barrier" or sys.exc_info()[1] is not None


def attend_next_pass() -> None:
    """After a change that `Group._stop` must see, though the filter could do without it."""
    for group in list(c10d.watchers.values()):
        group.filter.may_stop = False


def before_replay(collectives: list[Group]) -> None:
    """Counts them as a rank does that runs them with no graph."""
    counts = Counter(collectives)
    stops = [(group._gates, group._group()) for group in counts]
    gate.pass_all(stops, calls.Call("a CUDA graph's collectives"))
    for group, count in counts.items():
        for _, handle in list(group._gates) * (count - 1):
            _bypass(handle, abi.BYPASS_WITHIN_PASS)


def wait_for_all_ranks(name: str) -> None:
    """A barrier on the host, in which this rank can be read even if control.gate is off."""
    gates = gates_of("@adapter", list(range(dist.get_world_size())))
    gate.pass_all([(gates, dist.group.WORLD)], calls.Call(name))


def gates_of(name: str, members: list[int]) -> list[Gate]:
    # A script may make its default group anew, of other processes.
    world = dist.get_rank(), dist.get_world_size()
    return [
        (keeper, keeper.core.gate(name, members))
        for keeper in _keepers
        if (keeper.core.rank, keeper.core.ranks) == world and len(members) > 1
    ]


def _before_new_group(members: list[int]) -> None:
    """Its members may wait for each other as they connect."""
    if members and _keepers and dist.get_rank() in members:
        name = f"new_group {zlib.crc32(repr(sorted(members)).encode()):08x}"
        gate.reach(gates_of(name, members), "new_group")


def connect_new_groups() -> None:
    while _closed:
        remove_keeper(_closed.pop())
    for group in list(_unconnected) if _unconnected else ():
        group.connect()


def begin_step() -> None:
    """It lasts until `end_passes`. ZeRO makes a collective in it for each weight."""
    _steps[threading.get_ident()] = calls.Forward()


def end_passes() -> None:
    _steps.clear()
    while _in_a_pass:
        if (group := _in_a_pass.pop()).forward():  # or else its end has ended the pass
            group.filter.end_pass()


def note_tracked(gates: Gates, module_ids: Iterable[int]) -> None:
    gates.module_ids = frozenset(module_ids)
    _forwards.track(one for keeper in _keepers for one in keeper.module_ids)


def add_keeper(gates: Gates) -> None:
    _install()
    connect_new_groups()
    if gates.core.ranks > 1:
        _keepers.append(gates)
        _reconnect()


def remove_keeper(gates: Gates, *, later: bool = False) -> None:
    """`later` leaves it to the trainer's thread, which may be at one of them now."""
    if gates in _keepers and later:
        gates.before_pass = lambda: None
        _closed.append(gates)
        attend_next_pass()
    elif gates in _keepers:
        _keepers.remove(gates)
        note_tracked(gates, ())
        _reconnect()


def _reconnect() -> None:
    for group in list(c10d.watchers.values()):
        group.connect()


@functools.cache
def _install() -> None:
    c10d.install(Group, _before_new_group)
    os.register_at_fork(after_in_child=_forget_keepers)


def _forget_keepers() -> None:
    """Their counts are in memory that a child shares with its parent."""
    _keepers.clear()
    for group in list(c10d.watchers.values()):
        group.filter.set_gates(())
