"""Lends a strategy memory, and c10d's collectives."""

import contextlib
import ctypes
import itertools
import mmap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from shardkeep import _dtypes, _process_group
from shardkeep._calls import callback
from shardkeep._error import Error
from shardkeep._sharding import abi
from shardkeep._sharding.groups import Groups

_HUGE_PAGE = 2 << 20


class _Buffer:
    """Mapped for good, so that a stale view of a freed one reads zeros and cannot segfault."""

    def __init__(self, dtype: torch.dtype, count: int) -> None:
        size = max(count, 1) * dtype.itemsize
        self._memory = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE)
        start = -torch.frombuffer(self._memory, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
        # Faulting freed memory in again is much of a gather's time. Only whole huge pages are asked
        # for, since a part of one would cost all of it. A kernel may have none.
        with contextlib.suppress(OSError):
            self._memory.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
        self.tensor = torch.frombuffer(self._memory, dtype=dtype, offset=start)[:count]
        self.is_freed = False
        self.guarded: list[torch.Tensor] = []

    def set_freed(self, is_freed: bool) -> None:
        if is_freed:
            self._memory.madvise(mmap.MADV_DONTNEED)
        if is_freed != self.is_freed:
            _shift_versions(self.guarded, 1 if is_freed else -1)
        self.is_freed = is_freed


def _shift_versions(tensors: list[torch.Tensor], by: int) -> None:
    versions = tuple(tensor._version + by for tensor in tensors)
    torch._C._autograd._unsafe_set_version_counter(tuple(tensors), versions)


@dataclass
class _Work:
    parts: list[Any]
    then: Callable[[], object] = lambda: None


class Lender:
    def __init__(self, groups: Groups) -> None:
        self.rank, self.ranks = _process_group.rank_and_ranks()
        self.frees_weights = False
        self._source = groups
        self._buffers: list[_Buffer] = []
        self._shapes: list[tuple[int, int]] = []
        self._groups: list[Any] = []
        self._works: dict[int, _Work] = {}
        self._numbers = itertools.count(1)
        self.table = abi.Lender(
            **{
                name: kind(callback(getattr(self, f"_{name}")))
                for name, kind in abi.LENDER_CALLBACKS.items()
            }
        )

    def view(self, span: abi.Span) -> torch.Tensor:
        """With a version counter of its own, so that a gather is no change to autograd."""
        view: torch.Tensor = self._buffers[span.buffer - 1].tensor.narrow(
            0, span.offset, span.count
        )
        return view.data

    def guard(self, span: abi.Span, weights: list[torch.Tensor]) -> None:
        """Has autograd refuse them while their buffer is freed, as if they had been changed."""
        buffer = self._buffers[span.buffer - 1]
        buffer.guarded += weights
        _shift_versions(weights, int(buffer.is_freed))
        self.frees_weights = self.frees_weights or buffer.is_freed

    def connect(self) -> None:
        """On all ranks. Not at once, since a model that is built unit by unit would make hundreds
        of groups that it never uses."""
        if len(self._groups) < len(self._shapes):
            self._groups = self._source.claim(self, self._shapes)

    def let_go(self) -> None:
        """Each buffer then lasts only as long as its views."""
        self._buffers.clear()

    def _allocate(self, dtype: bytes, count: int, buffer: Any) -> None:
        with torch.inference_mode(False):
            self._buffers.append(_Buffer(_dtypes.DTYPES[dtype], count))
        buffer[0] = len(self._buffers)

    def _set_resident(self, buffer: int, resident: int) -> None:
        self._buffers[buffer - 1].set_freed(not resident)

    def _copy(self, to: Any, source: Any) -> None:
        self.view(to[0]).copy_(self.view(source[0])) if source else self.view(to[0]).zero_()

    def _split(self, size: int, stride: int, group: Any) -> None:
        if size < 1 or stride < 1 or self.ranks % (size * stride):
            raise Error(f"{self.ranks} ranks do not divide into groups of {size}, {stride} apart")
        self._shapes.append((size, stride))
        group[0] = len(self._shapes)

    def _group(self, number: int) -> Any:
        self.connect()
        return self._groups[number - 1]

    def _all_reduce(self, group: int, summed: Any, work: Any) -> None:
        self._start(work, _Work([self._group(group).allreduce(self.view(summed[0]))]))

    def _all_gather(self, group: int, whole: Any, work: Any) -> None:
        # Gloo's own all-gather goes through a temporary of the whole size.
        ranks = self._group(group)
        parts = self.view(whole[0]).view(torch.uint8).view(ranks.size(), -1)
        self._start(work, _Work([ranks.broadcast(part, place) for place, part in enumerate(parts)]))

    def _reduce_scatter(self, group: int, part: Any, whole: Any, work: Any) -> None:
        # Gloo's own is an all-reduce, with twice the traffic. A rank's own part needs no sending.
        ranks, result = self._group(group), self.view(part[0])
        size, place, count = ranks.size(), ranks.rank(), result.numel()
        given = self.view(whole[0]).view(size, count)
        received = _Buffer(result.dtype, (size - 1) * count).tensor.view(size - 1, count)
        works = []
        for shift in range(1, size):
            sent, wanted = [0] * size, [0] * size
            sent[(place + shift) % size] = wanted[(place - shift) % size] = count
            outgoing = given[(place + shift) % size]
            works.append(
                dist.all_to_all_single(received[shift - 1], outgoing, wanted, sent, ranks, True)
            )

        def add() -> None:
            torch.add(given[place], received[0], out=result)
            for other in received[1:]:
                result.add_(other)

        self._start(work, _Work(works, add if works else lambda: result.copy_(given[0])))

    def _is_done(self, work: int, done: Any) -> None:
        done[0] = all(part.is_completed() for part in self._works[work].parts)

    def _wait(self, number: int) -> None:
        work = self._works.pop(number)
        for part in work.parts:
            part.wait()
        work.then()

    def _any(self, flags: int, count: int) -> None:
        if self.ranks > 1:
            memory = (ctypes.c_uint8 * count).from_address(flags)
            dist.all_reduce(torch.frombuffer(memory, dtype=torch.uint8), dist.ReduceOp.MAX)

    def _start(self, number: Any, work: _Work) -> None:
        number[0] = next(self._numbers)
        self._works[number[0]] = work
