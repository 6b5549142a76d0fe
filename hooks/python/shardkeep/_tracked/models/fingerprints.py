"""What identifies the frozen weights that a checkpoint leaves out.

Samples at fixed places can be compared on any layout and in any precision. A checksum of each
piece also shows that a single element has changed or moved, where the piece is the same.
"""

import math
import weakref
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from shardkeep._core.description import Description
from shardkeep._core.names import list_some, shown
from shardkeep._engines.pieces import Piece
from shardkeep._engines.weights import Weight
from shardkeep._ffi.abi import Flag, Spread
from shardkeep._tracked.changes.samples import bits_of, checksum_of, sample_places
from shardkeep._tracked.models.structure import ModelStructure
from shardkeep._tree.leaves import name_in_torch
from shardkeep.errors import MismatchError

_SAMPLES_KEY = "@samples"
_SUMS_KEY = "@sums"
_SAMPLES = 8


class _Fingerprint(NamedTuple):
    """Of one rank's piece."""

    dtype: str
    shape: list[int]
    samples: dict[str, float | None]  # by the element's number in the whole tensor
    place: str
    total: int  # a checksum of all elements


# A script may train a model in several stages, each with a keeper of its own.
_first_prints: weakref.WeakKeyDictionary[nn.Module, dict[str, _Fingerprint]] = (
    weakref.WeakKeyDictionary()
)


class Fingerprints:
    """Make it while the weights are as the script would make them again."""

    def __init__(
        self, name: str, rank: int, structure: ModelStructure, is_frozen: Callable[[Weight], bool]
    ) -> None:
        self._name = name
        self._rank = rank
        self._is_frozen = is_frozen
        root = structure.modules[0]
        if root not in _first_prints:
            _first_prints[root] = self._take(structure)
        self._first = _first_prints[root]

    def add_to(self, description: Description, structure: ModelStructure) -> None:
        prints = self._take(structure)
        if any(self._first.get(key) != one for key, one in prints.items()):
            description.flags |= Flag.FROZEN_CHANGED
        elif prints:
            whole: dict[str, Any] = {}
            cut: dict[str, Any] = {}
            for key, one in prints.items():
                if one.samples:
                    (cut if one.place else whole)[key] = [one.dtype, one.shape, one.samples]
            # Of the ranks that give a sharded value under one name, the lowest counts.
            name = f"{self._name}/{_SAMPLES_KEY}"
            description.add_value(name, whole, Spread.SHARDED)
            description.add_value(f"{name}/{self._rank}", cut, Spread.SHARDED)
            sums = {key: [one.dtype, one.place, one.total] for key, one in prints.items()}
            description.add_value(f"{self._name}/{_SUMS_KEY}", sums, Spread.PRIVATE)

    def _take(self, structure: ModelStructure) -> dict[str, _Fingerprint]:
        weights = {key: structure.weights[key] for key in structure.stored_keys()}
        return {
            key: _print_of(weight.piece(key))
            for key, weight in weights.items()
            if self._is_frozen(weight) and not is_lazy(weight.tensor())
        }


def refuse_other_values(name: str, values: Mapping[str, Any], pieces: dict[str, Piece]) -> None:
    """`values` are the checkpoint's, and `pieces` the live ones of the weights that it lacks."""
    samples: dict[str, list[Any]] = {}
    for value_name, value in values.items():
        if value_name.startswith(f"{name}/{_SAMPLES_KEY}"):
            for key, (dtype, shape, some) in value.items():
                samples.setdefault(key, [dtype, shape, {}])[2].update(some)
    sums = values.get(f"{name}/{_SUMS_KEY}", {})
    different = [
        key
        for key, piece in pieces.items()
        if key in samples and _differs(_print_of(piece), samples[key], sums.get(key))
    ]
    if different:
        raise MismatchError(
            f"the checkpoint leaves out the frozen weights of '{shown(name)}', and here they have "
            f"other values than in the job that saved it: {list_some(different)}. Load the same "
            "base model, and if some of its weights are random, use the same seed"
        )


def _differs(live: _Fingerprint, sampled: list[Any], summed: list[Any] | None) -> bool:
    if summed and summed[:2] == [live.dtype, live.place]:
        return bool(summed[2] != live.total)
    dtype, shape, samples = sampled
    pairs: list[Any] = [
        (samples[at], live.samples[at]) for at in samples.keys() & live.samples.keys()
    ]
    if dtype == live.dtype:
        return shape != live.shape or any(old != new for old, new in pairs)
    dtypes = [getattr(torch, one) for one in (dtype, live.dtype)]
    if not all(map(_is_numeric, dtypes)):
        return False  # quantized on one side only, so they cannot be compared
    limits = list(map(torch.finfo, dtypes))
    relative, least = max(one.eps for one in limits), max(one.tiny for one in limits)
    return shape != live.shape or any(
        None not in pair and not math.isclose(*pair, rel_tol=relative, abs_tol=least)
        for pair in pairs
    )


def _is_numeric(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize >= 2


def _print_of(piece: Piece) -> _Fingerprint:
    local, shard = piece.local.detach(), piece.shard
    bits = bits_of(local)
    wanted = sample_places(math.prod(piece.shape), _SAMPLES)
    held = {at: own for at in wanted if (own := _index_in(piece, at)) is not None}
    numbers = bits.view(local.dtype) if _is_numeric(local.dtype) and len(bits) else bits
    chosen = numbers[list(held.values())].double().tolist()
    return _Fingerprint(
        name_in_torch(local.dtype),
        list(piece.shape),
        {str(at): n if math.isfinite(n) else None for at, n in zip(held, chosen, strict=True)},
        f"{shard.offsets or shard.flat_begin}{list(local.shape)}" if shard else "",
        zlib.crc32(f"{checksum_of(bits).item()} {chosen} {piece.shape}".encode()),
    )


def _index_in(piece: Piece, element: int) -> int | None:
    """Both count in row-major order."""
    local, shard = piece
    if shard is None or shard.offsets is None:
        index = element - (shard.flat_begin if shard else 0)
        return index if 0 <= index < local.numel() else None
    if local.numel() == 0:
        return None
    index, stride = 0, 1
    for whole, offset, size in reversed(
        list(zip(shard.shape, shard.offsets, local.shape, strict=True))
    ):
        element, position = divmod(element, whole)
        if not offset <= position < offset + size:
            return None
        index, stride = index + (position - offset) * stride, stride * size
    return index
