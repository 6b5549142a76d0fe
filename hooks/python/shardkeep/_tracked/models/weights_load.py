"""Loads a model's parameters and buffers, in place wherever they fit what is stored."""

import logging
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from shardkeep._core import subclasses
from shardkeep._core.description import Description, check_storable
from shardkeep._core.offer import Offer
from shardkeep._engines.pieces import Piece
from shardkeep._engines.weights import Weight
from shardkeep._ffi.abi import Flag
from shardkeep._tracked.base import Loading
from shardkeep._tracked.import_notes import Notes
from shardkeep._tracked.models.fingerprints import SUMS, refuse_other_values
from shardkeep._tracked.models.structure import ModelStructure

logger = logging.getLogger("shardkeep")


class WeightsLoad:
    """Making one adds them to `destination`, and changes nothing.

    `optional` are keys, and so are those `left_to_others`.
    """

    def __init__(
        self,
        structure: ModelStructure,
        offer: Offer,
        destination: Description,
        is_frozen: Callable[[Weight], bool],
        optional: Collection[str],
        left_to_others: Collection[str],
    ) -> None:
        self._optional = optional
        self._structure = structure
        self._offer = offer
        self._is_frozen = is_frozen
        self._read: dict[Hashable, Piece] = {}
        self._casts: dict[str, tuple[Hashable, torch.Tensor]] = {}
        # Each has where to, and from where.
        self._grown: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        if Flag.WITHOUT_FROZEN in offer.flags:
            names = {key: structure.stored_name(key) for key in structure.stored_keys()}
            pieces = [
                (name, structure.weights[key].piece(key))
                for key, name in names.items()
                if not offer.find(f"{offer.name}/{name}")
            ]
            destination.add_value(f"{offer.name}/{SUMS}", refuse_other_values(offer, pieces))
        for key, name, weight in self._choose_reads(destination):
            if key not in left_to_others:
                self._add(destination, key, name, weight)

    def finish(self, loading: Loading) -> None:
        read, engines = self._read, self._structure.engines
        _fill(self._copies)
        for engine in engines:
            engine.after_read()
        masters = {w: m for engine in engines for w, m in engine.masters().items()}
        self._cast(loading, masters)
        wide = {w: masters[w] for w in loading.from_masters & masters.keys() & read.keys()}
        wide |= {w: self._live_piece(w) for w in loading.widened & read.keys()}
        _prefer_edited_weights(self._offer.name, [(piece, read[w]) for w, piece in wide.items()])
        for buffer, content in self._grown:
            buffer.data = content
        widest = {
            identity: wide.get(identity, piece)
            for identity, piece in read.items()
            if identity not in loading.from_masters
        }
        for engine in engines:
            engine.follow(widest)

    def _choose_reads(self, destination: Description) -> Iterator[tuple[str, str, Weight]]:
        """Each tensor's key and stored name, once. Adds its other names to `destination`."""
        structure, offer, notes = self._structure, self._offer, Notes.of(self._offer)
        live = structure.weights | {key: Weight(get) for key, get in structure.buffers.items()}
        names = {key: notes.stored_name(offer, structure.name_of(key)) for key in live}
        # A stage may hold only a later name of a tied weight.
        for key in structure.weights if structure.is_split else ():
            if offer.find(names[key]) is None:
                names[key] = notes.stored_name(offer, structure.stored_name(key))
        # Other tools keep only one name of a tied weight.
        found = {weight.identity() for key, weight in live.items() if offer.find(names[key])}
        first_names: dict[Hashable, str] = {}
        for key, weight in live.items():
            name, identity = names[key], weight.identity()
            if key in structure.buffers:
                is_optional = notes.is_partial
            else:
                is_left_out = self._is_frozen(weight) and Flag.WITHOUT_FROZEN in offer.flags
                is_optional = notes.by_hooks or is_left_out
            is_optional = is_optional or is_lazy(weight.tensor()) or key in self._optional
            if offer.find(name) is None and (is_optional or identity in found):
                continue
            if identity in first_names and notes.are_equal(first_names[identity], name):
                destination.add_value(name, None)
            elif destination.is_first(first_names, name, identity):
                yield key, name, weight

    def _add(self, destination: Description, key: str, name: str, weight: Weight) -> None:
        identity, stored = weight.identity(), self._offer.find(name)
        if stored and is_lazy(weight.tensor()):
            self._copies.append((weight.tensor(), stored.allocate()))
            destination.add_tensor(name, self._copies[-1][1])
            return
        local, shard = weight.piece(name)
        if subclasses.is_subclass(local):
            self._read[identity] = Piece(local, shard)
            destination.add_piece(name, self._read[identity])
            return
        check_storable(name, local)
        if self._offer.is_pretrained:
            pass  # core casts as it reads, which takes no second copy
        elif stored and self._structure.is_placeholder(key) and stored.shape != local.shape:
            local = stored.allocate(local)
            self._grown.append((weight.tensor(), local))
        elif stored and stored.dtype != local.dtype and _is_castable(stored.dtype, local.dtype):
            self._casts[key] = identity, local
            local = torch.empty_like(local, dtype=stored.dtype)
        elif local.is_conj() or local.is_neg():
            self._copies.append((local, torch.empty_like(local)))
            local = self._copies[-1][1]
        self._read[identity] = Piece(local.detach(), shard)
        destination.add_piece(name, self._read[identity])

    def _live_piece(self, identity: Hashable) -> Piece:
        key = self._structure.first_keys[identity]
        local, shard = self._structure.weights[key].piece(key)
        return Piece(local.detach(), shard)

    def _cast(self, loading: Loading, masters: dict[Hashable, Piece]) -> None:
        narrowed_buffers = self._structure.buffer_dtypes()
        inexact = []
        for key, (identity, live) in self._casts.items():
            if identity not in loading.widened:
                live.detach().copy_(self._read[identity].local)
                if identity not in masters and key not in narrowed_buffers:
                    inexact.append((key, self._read[identity].local.dtype, live.dtype))
        if inexact:
            logger.warning(
                "%d tensors of '%s' were saved in another dtype and were cast, such as %s from "
                "%s to %s. To keep their values, build the model in the saved dtype",
                *(len(inexact), self._offer.name, *inexact[0]),
            )


def _fill(copies: list[tuple[Any, torch.Tensor]]) -> None:
    """For tensors that a read cannot fill in place."""
    for tensor, content in copies:
        if is_lazy(tensor):
            tensor.materialize(content.shape)
        tensor.detach().copy_(content)


def _prefer_edited_weights(name: str, pairs: list[tuple[Piece, Piece]]) -> None:
    """Each pair is a stored master and its weight, which may have changed after the step."""
    edited = 0
    for master, weight in pairs:
        narrow = master.share_of(weight).to(master.local.device)
        limits = torch.finfo(narrow.dtype)
        differs = (master.local - narrow).abs() > limits.eps * master.local.abs() + limits.tiny
        if differs.any():
            master.local[differs] = narrow[differs].to(master.local.dtype)
            edited += 1
    if edited:
        logger.warning(
            "%d weights of '%s' were changed between the step and the save, so they are loaded "
            "in place of their fp32 masters, which lose their extra precision. If that was not "
            "meant, save before you change weights",
            *(edited, name),
        )


def _is_castable(stored: torch.dtype, live: torch.dtype) -> bool:
    # Narrower floats are of no use without their scales.
    return all(dtype.is_floating_point and dtype.itemsize >= 2 for dtype in (stored, live))
