"""The buffers that a strategy allocates, frees and takes up again."""

import contextlib
import mmap
from abc import ABC, abstractmethod

import torch

from shardkeep._compat import heap
from shardkeep._compat.older_torch import set_version_counters

_HUGE_PAGE = 2 << 20


class Buffer(ABC):
    tensor: torch.Tensor

    def __init__(self) -> None:
        self.is_freed = False
        self._guarded: list[torch.Tensor] = []

    def set_freed(self, is_freed: bool) -> None:
        if is_freed != self.is_freed:
            self._set_resident(not is_freed)
            _shift_versions(self._guarded, 1 if is_freed else -1)
        self.is_freed = is_freed

    def guard(self, weights: list[torch.Tensor]) -> None:
        """Has autograd refuse them while this is freed, as if they had been changed."""
        self._guarded += weights
        _shift_versions(weights, int(self.is_freed))

    @abstractmethod
    def _set_resident(self, is_resident: bool) -> None: ...


class MappedBuffer(Buffer):
    """Mapped for good, so that a stale view of a freed one reads zeros and cannot segfault."""

    def __init__(self, dtype: torch.dtype, count: int) -> None:
        super().__init__()
        size = max(count, 1) * dtype.itemsize
        self._memory = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE)
        start = -torch.frombuffer(self._memory, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
        # Faulting freed memory in again is much of a gather's time. Only whole huge pages are asked
        # for, since a part of one would cost all of it. A kernel may have none.
        with contextlib.suppress(OSError):
            self._memory.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
        self.tensor = torch.frombuffer(self._memory, dtype=dtype, offset=start)[:count]

    def _set_resident(self, is_resident: bool) -> None:
        if not is_resident:
            self._memory.madvise(mmap.MADV_DONTNEED)


class ResizedBuffer(Buffer):
    """Goes back to torch's allocator, which on a GPU lends it to the next unit with no wait."""

    def __init__(self, dtype: torch.dtype, count: int, device: torch.device) -> None:
        super().__init__()
        self.tensor = torch.zeros(count, dtype=dtype, device=device)

    def _set_resident(self, is_resident: bool) -> None:
        self.tensor.untyped_storage().resize_(self.tensor.nbytes if is_resident else 0)


class HandedBuffer(Buffer):
    """One whose views the script gets as gradients. Freeing it leaves its memory to those, until
    zero_grad() drops them, and it then takes up new memory."""

    def __init__(self, first: Buffer) -> None:
        super().__init__()
        self.tensor, self.is_freed = first.tensor, first.is_freed
        self._count = len(first.tensor)

    def _set_resident(self, is_resident: bool) -> None:
        dtype, device = self.tensor.dtype, self.tensor.device
        size = self._count * dtype.itemsize
        if not is_resident:
            self.tensor = torch.empty(0, dtype=dtype, device=device)
        elif device.type == "cpu" and (size < _HUGE_PAGE or heap.has_room_for(size)):
            # A long forward leaves holes in the heap, which cost no page faults.
            self.tensor = ResizedBuffer(dtype, self._count, device).tensor
        else:
            self.tensor = allocate(dtype, self._count, device).tensor


def allocate(dtype: torch.dtype, count: int, device: torch.device) -> Buffer:
    with torch.inference_mode(False):
        if device.type == "cpu":
            return MappedBuffer(dtype, count)
        return ResizedBuffer(dtype, count, device)


def _shift_versions(tensors: list[torch.Tensor], by: int) -> None:
    set_version_counters(tensors, [tensor._version + by for tensor in tensors])
