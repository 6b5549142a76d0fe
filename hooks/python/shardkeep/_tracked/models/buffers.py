"""Copies of a model's buffers for its marks, since a peer's next forward moves them.

Small ones are packed, in one operation for each dtype and device. Large ones, such as attention
masks, are copied again only when they have changed. A change through `.data` moves no version, and
a step has no time to compare every byte, or to wait for a GPU. So a mark only queues samples, and a
save and ever rarer marks compare all. A buffer that they catch is from then on always copied.

Where there is no room for a copy, a large buffer is read in place like a weight, until it is seen
to change. Its copies then go to a temporary file if the pool cannot hold them.
"""

import logging
import math
import tempfile
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shardkeep._core.names import shown
from shardkeep._engines.dtensor import local_of
from shardkeep._engines.weights import Getter
from shardkeep._ffi import devices
from shardkeep._tracked.changes.samples import (
    SAMPLE_BYTES,
    bits_of,
    queue_samples,
    samples_of,
    signature_of,
    to_bytes,
)
from shardkeep.errors import RefusedError

# Below this, a copy costs less than finding out whether one is needed.
_ALWAYS_COPIED_BYTES = 64 * 1024
# But however many there are, only those up to the first size or within the second are all copied.
_TINY_BYTES = 1024
_LEAST_PACKED_BYTES = 2 << 20
# These marks compare whole buffers, and after them each whose number is a power of two.
_FIRST_MARKS = 16
# For each model's copies of large buffers that have never changed.
_MOST_SPARE_BYTES = 64 << 20
_SHARE_OF_POOL = 1 / 8
_flatten = torch._C._nn.flatten_dense_tensors

logger = logging.getLogger("shardkeep")


@dataclass(frozen=True)
class CopyPolicy:
    spare_bytes: float = math.inf
    reads_marks: bool = True  # otherwise every save is over before the buffers can move
    pool_bytes: int | None = None  # against which the copies count

    @classmethod
    def of(cls, pool_bytes: int | None, reads_marks: bool) -> "CopyPolicy":
        spare = min(_MOST_SPARE_BYTES, (pool_bytes or math.inf) * _SHARE_OF_POOL)
        return cls(spare if reads_marks else 0, reads_marks, pool_bytes)


@dataclass
class _Large:
    """What is known of a large buffer."""

    has_room: bool
    signature: object = None
    copy: Tensor | None = None
    cast: tuple[Tensor, Tensor] | None = None  # a copy, and the same in the dtype that is saved
    is_restless: bool = False  # it has changed with the same signature
    # Of one without room: how it looked at the last mark, and until which it is copied after all.
    seen: object = None
    copied_until: float = 0

    def in_dtype(self, copy: Tensor, dtype: torch.dtype) -> Tensor:
        if self.cast is None or self.cast[0] is not copy or self.cast[1].dtype != dtype:
            self.cast = copy, copy.to(dtype)
        return self.cast[1]


@dataclass
class _Reused:
    """A buffer whose copy is from an earlier mark."""

    key: str
    get: Getter
    copy: Tensor
    signature: object
    large: _Large


@dataclass
class KeptBuffers:
    """One mark's copies, each under its buffer's first key."""

    dtypes: dict[str, torch.dtype]
    first_keys: dict[str, str] = field(default_factory=dict)
    alone: dict[str, Tensor] = field(default_factory=dict)
    packs: list[tuple[Tensor, dict[str, torch.Size]]] = field(default_factory=list)
    unconfirmed: list[tuple[Tensor, list[_Reused]]] = field(default_factory=list)  # with samples
    in_place: dict[str, _Large] = field(default_factory=dict)  # those of `alone` that are no copies
    looks: dict[str, object] = field(default_factory=dict)  # as they had them

    def copies_on_host(self) -> list[Tensor]:
        copies = [one for key, one in self.alone.items() if key not in self.in_place]
        copies += [flat for flat, _ in self.packs]
        on_host = (one for one in copies if _is_dense(one) and not devices.number_of(one))
        return [one for one in on_host if one.untyped_storage().filename is None]

    def look_again(self) -> None:
        """For a rank that calls, whose buffers are saved as they are now."""
        self.looks = {key: _look_at(self.alone[key]) for key in self.in_place}

    def refuse_moves(self, name: str) -> None:
        """Once those that are read in place have been."""
        moved = [key for key in self.in_place if _look_at(self.alone[key]) != self.looks[key]]
        for key in moved:
            self.in_place[key].copied_until = math.inf
        if moved:
            raise RefusedError(
                f"the buffer {shown(name)}/{moved[0]} changed for the first time before Shardkeep "
                "had read it. From now on it is copied at each step, so save again after the next"
            )

    def unpack(self, name: str, *, is_saved: bool) -> dict[str, Tensor]:
        """A buffer under two keys gives one copy. One that is only to be compared may be stale."""
        copies = dict(self.alone)
        for flat, shapes in self.packs:
            runs = flat.split([shape.numel() for shape in shapes.values()])
            copies.update(zip(shapes, map(Tensor.view, runs, shapes.values()), strict=True))
        for samples, some in self.unconfirmed:
            at_mark = _split(samples)
            copied = _split(queue_samples([one.copy for one in some]))
            for one, sample, of_copy in zip(some, at_mark, copied, strict=True):
                if sample != of_copy or _is_edited_unseen(one):
                    copies[one.key] = self._recover(
                        name, one, sample, is_saved and sample != of_copy
                    )
        return {key: copies[first] for key, first in self.first_keys.items()}

    def _recover(self, name: str, one: _Reused, sample: bytes, is_stale: bool) -> Tensor:
        """One that was rewritten after the mark has only its copy, which must not be stale."""
        one.large.is_restless = True
        now = local_of(one.get()).detach().clone()
        if samples_of([now]) == [sample]:
            return now.to(self.dtypes.get(one.key, now.dtype))
        if not is_stale:
            return self.alone[one.key]
        raise RefusedError(
            f"{shown(name)}/{one.key} was changed through .data both before and after the last "
            "step, so its value at that step is lost. Save again after the next step; from now "
            "on it is copied at each"
        )


class BufferCopies:
    def __init__(self) -> None:
        self._large: dict[str, _Large] = {}
        self._marks = 0
        self.policy = CopyPolicy()
        self._spent_bytes = 0
        self._has_files = True  # until one cannot be written
        self._on_host: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.bytes_on_host = 0  # in the copies that the last mark and earlier ones still hold

    def take(self, buffers: dict[str, Getter], dtypes: dict[str, torch.dtype]) -> KeptBuffers:
        """Casts them here, so that a save need queue nothing on the trainer's GPU."""
        kept = KeptBuffers(dtypes)
        self._marks += 1
        first_keys: dict[int, str] = {}
        room = max(_LEAST_PACKED_BYTES, self.policy.spare_bytes - self._spent_bytes)
        small: dict[Any, dict[str, Tensor]] = defaultdict(dict)
        reused: dict[torch.device, list[_Reused]] = defaultdict(list)
        with torch.no_grad(), torch._C._DisableAutocast():
            for key, get in buffers.items():
                if (buffer := get()) is None or torch.nn.parameter.is_lazy(buffer):
                    continue
                kept.first_keys[key] = first = first_keys.setdefault(id(buffer), key)
                if first is not key:
                    continue
                if type(buffer) is not Tensor:
                    buffer = local_of(buffer).detach()
                dtype = dtypes.get(key, buffer.dtype)
                if not _is_dense(buffer):
                    kept.alone[key] = buffer  # refused when it is described
                elif type(buffer) is not Tensor:
                    kept.alone[key] = buffer.clone().to(dtype)
                elif (size := buffer.nbytes) <= _ALWAYS_COPIED_BYTES and (
                    size <= room or size <= _TINY_BYTES
                ):
                    room -= size
                    small[buffer.device, buffer.dtype, dtype][key] = buffer
                elif self._is_read_in_place(key, buffer) and dtype == buffer.dtype:
                    kept.alone[key], kept.in_place[key] = buffer.detach(), self._large[key]
                    kept.looks[key] = self._large[key].seen
                else:
                    copy, unconfirmed = self._copy_large(key, buffer)
                    kept.alone[key] = self._large[key].in_dtype(copy, dtype)
                    if unconfirmed:
                        reused[buffer.device].append(
                            _Reused(key, get, copy, signature_of(buffer), unconfirmed)
                        )
            for (_, _, dtype), some in small.items():
                # A lone tensor is flattened into a view of itself.
                flat = _flatten(list(some.values())).to(dtype, copy=len(some) == 1)
                kept.packs.append((flat, {key: buffer.shape for key, buffer in some.items()}))
            for others in reused.values():
                samples = queue_samples([local_of(one.get()) for one in others])
                kept.unconfirmed.append((samples, others))
        if self.policy.pool_bytes:
            self._on_host.update((id(one), one) for one in kept.copies_on_host())
            self.bytes_on_host = sum(one.nbytes for one in self._on_host.values())
        return kept

    def forget(self) -> None:
        for large in self._large.values():
            large.signature = large.copy = large.cast = large.seen = None

    def _is_read_in_place(self, key: str, buffer: Tensor) -> bool:
        if key not in self._large:
            has_room = (
                _ALWAYS_COPIED_BYTES < buffer.nbytes <= self.policy.spare_bytes - self._spent_bytes
            )
            self._spent_bytes += buffer.nbytes * has_room
            self._large[key] = _Large(has_room)
        large = self._large[key]
        if large.has_room:
            return False
        before, large.seen = large.seen, _look_at(buffer)
        if self.policy.reads_marks and before not in (None, large.seen):
            # A single change may be a move to another device.
            large.copied_until = math.inf if large.copied_until else self._marks + _FIRST_MARKS
        if self._marks == large.copied_until:
            large.signature = large.copy = None
        return self._marks >= large.copied_until

    def _copy_large(self, key: str, buffer: Tensor) -> tuple[Tensor, _Large | None]:
        """The second is set if only samples can tell whether the copy is still right."""
        large = self._large[key]
        is_hard_to_sample = not buffer.is_contiguous() or buffer.is_conj() or buffer.is_neg()
        if large.is_restless or buffer.is_inference() or is_hard_to_sample:
            large.signature = large.copy = None
            return self._clone(buffer), None
        signature = _look_at(buffer)
        if large.copy is None or large.signature != signature:
            large.signature, large.copy = signature, self._clone(buffer)
            return large.copy, None
        if self._marks > _FIRST_MARKS and self._marks.bit_count() > 1:
            return large.copy, large
        large.is_restless = not _have_same_bytes(buffer, large.copy)
        return self._clone(buffer) if large.is_restless else large.copy, None

    def _clone(self, buffer: Tensor) -> Tensor:
        """Half of the pool stays for saves."""
        if not self.policy.pool_bytes or devices.number_of(buffer):
            return buffer.clone()
        self.bytes_on_host = sum(one.nbytes for one in self._on_host.values())
        if self._has_files and self.bytes_on_host + buffer.nbytes > self.policy.pool_bytes / 2:
            try:
                return _copy_to_file(buffer)
            except (OSError, RuntimeError) as error:  # a full disk must not end the training
                self._has_files = False
                logger.warning(
                    "copies of buffers will exceed checkpoint.pool_mib, since they cannot go to "
                    "temporary files (%s). Set TMPDIR to a disk with room",
                    error,
                )
        copy = buffer.clone()
        self._on_host[id(copy)] = copy
        return copy


def _copy_to_file(buffer: Tensor) -> Tensor:
    """It takes no memory of this process until it is read."""
    with tempfile.NamedTemporaryFile(prefix="shardkeep-") as file:
        file.write(bits_of(buffer).numpy().data)
        file.flush()
        flat = torch.from_file(file.name, shared=True, size=buffer.numel(), dtype=buffer.dtype)
    return flat.view(buffer.shape)


def _look_at(buffer: Tensor) -> object:
    """All that can be known of it without a wait for a GPU."""
    return signature_of(buffer), devices.number_of(buffer) > 0 or samples_of([buffer])


def _have_same_bytes(one: Tensor, other: Tensor) -> bool:
    """Waits for their device."""
    return torch.equal(*(t.detach().reshape(-1).view(torch.uint8) for t in (one, other)))


def _is_edited_unseen(one: _Reused) -> bool:
    now = local_of(one.get())
    return signature_of(now) == one.signature and not _have_same_bytes(now, one.copy)


def _is_dense(tensor: Tensor) -> bool:
    is_odd = tensor.is_meta or tensor.is_quantized or tensor.is_nested
    return tensor.layout == torch.strided and not is_odd


def _split(samples: Tensor) -> list[bytes]:
    """Waits for their device."""
    joined = to_bytes(samples)
    return [joined[at : at + SAMPLE_BYTES] for at in range(0, len(joined), SAMPLE_BYTES)]
