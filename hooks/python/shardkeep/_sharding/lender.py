"""Lends a strategy memory, and c10d's collectives."""

import contextlib
import ctypes
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from shardkeep._compat import process_group
from shardkeep._ffi import devices, dtypes, sharding_abi
from shardkeep._ffi.calls import callback
from shardkeep._sharding import arithmetic, memory
from shardkeep._sharding.groups import Groups
from shardkeep.errors import RefusedError


@dataclass
class _Work:
    parts: list[Any]
    then: Callable[[], object] = lambda: None


class Lender:
    def __init__(self, groups: Groups, device: torch.device) -> None:
        self.device = device
        self.rank, self.ranks = process_group.rank_and_ranks()
        self.frees_weights = False
        self._source = groups
        self._buffers: list[memory.Buffer] = []
        self._shapes: list[tuple[int, int]] = []
        self._groups: list[Any] = []
        self._works: dict[int, _Work] = {}
        self._last_reduction: Any = None
        self._last_reduced = 0  # a buffer
        self._numbers = itertools.count(1)
        self.table = sharding_abi.Lender(
            **{
                name: kind(callback(getattr(self, f"_{name}")))
                for name, kind in sharding_abi.LENDER_CALLBACKS.items()
            }
        )

    def view(self, span: sharding_abi.Span) -> torch.Tensor:
        """With a version counter of its own, so that a gather is no change to autograd."""
        view: torch.Tensor = self._buffers[span.buffer - 1].tensor.narrow(
            0, span.offset, span.count
        )
        return view.data

    def has(self, span: sharding_abi.Span, tensor: torch.Tensor) -> bool:
        """Whether the tensor lies in the span's buffer."""
        own = self._buffers[span.buffer - 1].tensor
        return bool(own.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr())

    @contextlib.contextmanager
    def placing(self, weights: sharding_abi.Span) -> Iterator[memory.Buffer]:
        """Gives their buffer. torch makes no view of memory that is not there."""
        buffer = self._buffers[weights.buffer - 1]
        was_freed = buffer.is_freed
        self.frees_weights = self.frees_weights or was_freed
        buffer.set_freed(False)
        yield buffer
        buffer.set_freed(was_freed)

    def hand_over_gradients(self, placements: list[sharding_abi.Placement]) -> None:
        """Their buffers may move from now on, unless they have weights in them too."""
        fixed = {span.buffer for one in placements for span in (one.weights, one.masters)}
        moving = {one.master_gradients.buffer for one in placements}
        if self.device.type == "cpu":  # so that a unit's whole gradients can use the heap too
            moving |= {one.gradients.buffer for one in placements}
        for number in moving - fixed - {0}:
            self._buffers[number - 1] = memory.HandedBuffer(self._buffers[number - 1])

    def connect(self) -> None:
        """On all ranks. Not at once, since a model that is built unit by unit would make hundreds
        of groups that it never uses."""
        if len(self._groups) < len(self._shapes):
            self._groups = self._source.claim(self, self._shapes, self.device)

    def let_go(self) -> None:
        """Each buffer then lasts only as long as its views."""
        self._buffers.clear()

    def _allocate(self, dtype: bytes, count: int, buffer: Any) -> None:
        self._buffers.append(memory.allocate(dtypes.DTYPES[dtype], count, self.device))
        buffer[0] = len(self._buffers)

    def _set_resident(self, buffer: int, resident: int) -> None:
        self._buffers[buffer - 1].set_freed(not resident)

    def _copy(self, to: Any, source: Any) -> None:
        self.view(to[0]).copy_(self.view(source[0])) if source else self.view(to[0]).zero_()

    def _scale(self, span: Any, factor: float) -> None:
        self.view(span[0]).mul_(factor)

    def _add(self, to: Any, source: Any, factor: float) -> None:
        arithmetic.add(self.view(to[0]), self.view(source[0]), factor)

    def _quantize(self, *spans: Any) -> None:
        arithmetic.quantize(*(self.view(span[0]) for span in spans))

    def _dequantize(self, *spans: Any) -> None:
        arithmetic.dequantize(*(self.view(span[0]) for span in spans))

    def _locate(self, span: Any, data: Any, device: Any) -> None:
        view = self.view(span[0])
        data[0], device[0] = view.data_ptr(), devices.number_of(view)

    def _split(self, size: int, stride: int, group: Any) -> None:
        if size < 1 or stride < 1 or self.ranks % (size * stride):
            raise RefusedError(
                f"{self.ranks} ranks do not divide into groups of {size}, {stride} apart; "
                "run on a multiple of that size, or choose another strategy"
            )
        self._shapes.append((size, stride))
        group[0] = len(self._shapes)

    def _group(self, number: int) -> Any:
        self.connect()
        return self._groups[number - 1]

    def _all_reduce(self, group: int, summed: Any, work: Any) -> None:
        self._start(work, _Work([self._group(group).allreduce(self.view(summed[0]))]))

    def _all_gather(self, group: int, whole: Any, work: Any) -> None:
        ranks = self._group(group)
        parts = self.view(whole[0]).view(torch.uint8).view(ranks.size(), -1)
        if _is_gloo(ranks, self.device):
            # Its own goes through a temporary of the whole size.
            works = _broadcast_each(ranks, enumerate(parts))
        else:
            works = [dist.all_gather_into_tensor(parts.view(-1), parts[ranks.rank()], ranks, True)]
        self._start(work, _Work(works))

    def _all_gather_uneven(self, group: int, whole: Any, counts: Any, work: Any) -> None:
        ranks = self._group(group)
        parts = self.view(whole[0]).split(counts[: ranks.size()])
        self._start(work, _Work(_broadcast_each(ranks, enumerate(parts))))

    def _broadcast(self, group: int, span: Any, root: int, work: Any) -> None:
        self._start(work, _Work(_broadcast_each(self._group(group), [(root, self.view(span[0]))])))

    def _reduce(self, group: int, summed: Any, root: int, work: Any) -> None:
        ranks, given = self._group(group), self.view(summed[0])
        self._keep_pace(summed[0])
        self._start(work, _Work([ranks.reduce(given, root)] if len(given) else []))

    def _all_to_all(
        self, group: int, to: Any, to_counts: Any, source: Any, source_counts: Any, work: Any
    ) -> None:
        ranks = self._group(group)
        counts: list[list[int]] = [
            one[: ranks.size()] if one else [] for one in (to_counts, source_counts)
        ]
        self._keep_pace(source[0])
        started = ranks.alltoall_base(self.view(to[0]), self.view(source[0]), *counts)
        self._start(work, _Work([started]))

    def _reduce_scatter(self, group: int, part: Any, whole: Any, work: Any) -> None:
        ranks, result, given = self._group(group), self.view(part[0]), self.view(whole[0])
        self._keep_pace(whole[0])
        if _is_gloo(ranks, self.device):
            self._start(work, self._exchange_and_add(ranks, result, given))
        else:
            started = dist.reduce_scatter_tensor(result, given, group=ranks, async_op=True)
            self._start(work, _Work([started]))

    def _keep_pace(self, reduced: sharding_abi.Span) -> None:
        """A host far ahead of its GPU would find no reduction done, and free no gradients."""
        if self.device.type == "cuda" and reduced.buffer != self._last_reduced:
            self._last_reduced = reduced.buffer
            if self._last_reduction:
                self._last_reduction.synchronize()
            self._last_reduction = torch.cuda.current_stream(self.device).record_event()

    def _exchange_and_add(self, ranks: Any, result: torch.Tensor, whole: torch.Tensor) -> _Work:
        """Gloo's own is an all-reduce, with twice the traffic. A rank's own part is not sent."""
        size, place, count = ranks.size(), ranks.rank(), result.numel()
        given = whole.view(size, count)
        room = memory.allocate(result.dtype, (size - 1) * count, self.device)
        received = room.tensor.view(size - 1, count)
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

        return _Work(works, add if works else lambda: result.copy_(given[0]))

    def _is_done(self, work: int, done: Any) -> None:
        done[0] = all(part.is_completed() for part in self._works[work].parts)

    def _wait(self, number: int) -> None:
        work = self._works.pop(number)
        for part in work.parts:
            part.wait()
        work.then()

    def _any(self, flags: int, count: int) -> None:
        if self.ranks > 1:
            given = torch.frombuffer(
                (ctypes.c_uint8 * count).from_address(flags), dtype=torch.uint8
            )
            dist.all_reduce(joined := given.to(self.device), dist.ReduceOp.MAX)
            given.copy_(joined)

    def _start(self, number: Any, work: _Work) -> None:
        number[0] = next(self._numbers)
        self._works[number[0]] = work


def _broadcast_each(group: Any, parts: Iterable[tuple[int, torch.Tensor]]) -> list[Any]:
    """Each from its place."""
    return [group.broadcast(one.view(torch.uint8), place) for place, one in parts if len(one)]


def _is_gloo(group: Any, device: torch.device) -> bool:
    backend = group._get_backend(device) if isinstance(group, dist.ProcessGroup) else group
    return isinstance(backend, dist.ProcessGroupGloo)
