"""What identifies the frozen weights that a checkpoint leaves out.

Samples at fixed places can be compared in any precision. In the same one, a checksum also shows
that a single element has changed or moved. It is a sum over the elements, so on any layout.
"""

import math
import weakref
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from shardkeep._core import subclasses
from shardkeep._core.description import Description
from shardkeep._core.names import list_some, shown
from shardkeep._core.offer import Offer
from shardkeep._engines.pieces import Piece
from shardkeep._engines.weights import Weight
from shardkeep._ffi.abi import Flag, Spread
from shardkeep._tracked.changes.samples import bits_of, checksum_of, sample_places, weighted_sum
from shardkeep._tracked.models.structure import ModelStructure
from shardkeep._tree.leaves import name_in_torch
from shardkeep.errors import MismatchError

_SAMPLES_KEY = "@samples"
SUMS = "@sums"
_SAMPLES = 8
_MODULUS = 2**64


class _Fingerprint(NamedTuple):
    """Of one rank's piece."""

    dtype: str
    shape: list[int]
    samples: dict[str, float | None]  # by the element's number in the whole tensor
    place: str
    total: int  # a quick checksum of this piece's elements


# A script may train a model in several stages, each with a keeper of its own.
_first_prints: weakref.WeakKeyDictionary[nn.Module, dict[str, tuple[_Fingerprint, int]]] = (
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
            _first_prints[root] = {
                key: (_print_of(piece), _term_of(piece))
                for key, piece in self._pieces(structure).items()
            }
        self._first = _first_prints[root]

    def add_to(self, description: Description, structure: ModelStructure) -> None:
        whole: list[Any] = []
        own: list[Any] = []
        for key, piece in self._pieces(structure).items():
            first, term = self._first.get(key, (None, 0))
            if first != (one := _print_of(piece)):
                description.flags |= Flag.FROZEN_CHANGED
                return
            entry = [structure.stored_name(key), one.dtype, one.shape, one.samples, one.place, term]
            (own if one.place or structure.is_split else whole).append(entry)
        if whole or own:
            # Of the ranks that give a sharded value under one name, the lowest counts.
            name = f"{self._name}/{_SAMPLES_KEY}"
            description.add_value(name, whole, Spread.SHARDED)
            description.add_value(f"{name}/{self._rank}", own, Spread.SHARDED)

    def _pieces(self, structure: ModelStructure) -> dict[str, Piece]:
        weights = {key: structure.weights[key] for key in structure.stored_keys()}
        return {
            key: weight.piece(key)
            for key, weight in weights.items()
            if self._is_frozen(weight) and not (is_lazy(weight.tensor()) or weight.tensor().is_meta)
        }


def refuse_other_values(offer: Offer, pieces: list[tuple[str, Piece]]) -> list[Any]:
    """`pieces` are the live ones of the weights that the checkpoint lacks.

    Returns a destination's value SUMS, for core to add up those of the shards.
    """
    stored: dict[str, list[Any]] = {}
    terms: dict[str, dict[str, int]] = {}
    for entries in offer.values_under(f"{offer.name}/{_SAMPLES_KEY}"):
        for key, dtype, shape, samples, place, term in entries:
            stored.setdefault(key, [dtype, shape, {}])[2].update(samples)
            terms.setdefault(key, {})[place] = term
    different, sums = [], []
    for key, piece in (one for one in pieces if one[0] in stored):
        live, saved = _print_of(piece), sum(terms[key].values()) % _MODULUS
        term = _term_of(piece) if live.dtype == stored[key][0] else None
        if _differs(live, stored[key]) or (not live.place and term not in (None, saved)):
            different.append(key)
        elif live.place and term is not None:
            sums.append([f"{offer.name}/{key}", [live.place, term, saved]])
    if different:
        raise MismatchError(
            f"the checkpoint leaves out the frozen weights of '{shown(offer.name)}', and here they "
            f"have other values than in the job that saved it: {list_some(different)}. Load the "
            "same base model, and if some of its weights are random, use the same seed"
        )
    return sums


def _differs(live: _Fingerprint, sampled: list[Any]) -> bool:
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


def _plain_parts(piece: Piece) -> list[Piece]:
    """A quantized weight is known by its largest leaf."""
    if not subclasses.is_subclass(piece.local):
        return piece.parts()
    leaves = subclasses.take_apart("a frozen weight", piece)[1].values()
    return [max(leaves, key=lambda one: math.prod(one.shape))]


def _print_of(piece: Piece) -> _Fingerprint:
    parts = _plain_parts(piece)
    shape, dtype = parts[0].shape, parts[0].local.dtype
    samples: dict[str, float | None] = {}
    places, totals = [], []
    for part in parts:
        local, shard = part
        bits, wanted = bits_of(local), sample_places(math.prod(shape), _SAMPLES)
        held = {at: own for at in wanted if (own := _index_in(part, at)) is not None}
        numbers = bits.view(dtype) if _is_numeric(dtype) and len(bits) else bits
        chosen = zip(held, numbers[list(held.values())].double().tolist(), strict=True)
        samples |= {str(at): n if math.isfinite(n) else None for at, n in chosen}
        places.append(f"{shard.offsets or shard.flat_begin}{list(local.shape)}" if shard else "")
        totals.append(checksum_of(bits).item())
    total = zlib.crc32(f"{totals} {samples} {shape}".encode())
    return _Fingerprint(name_in_torch(dtype), list(shape), samples, "".join(places), total)


def _term_of(piece: Piece) -> int:
    """Its share of the whole weight's checksum."""
    total = 0
    for local, shard in _plain_parts(piece):
        bits = bits_of(local)
        if shard is None or shard.offsets is None or not len(bits):
            total += weighted_sum(bits, shard.flat_begin if shard else 0)
            continue
        strides = torch.empty(shard.shape, device="meta").stride()
        begin = sum(at * step for at, step in zip(shard.offsets, strides, strict=True))
        total += weighted_sum(bits.view(local.shape), begin, strides)
    return total % _MODULUS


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
