"""Tells whether thousands of tensors are still where they were, from torch's own memory.

Asking a tensor through Python takes several misses of the cache, one after another, and a step
leaves every cache cold. A loop over a table of addresses overlaps those of all tensors.

No offset is assumed: a probe finds each by how known tensors differ. If it fails there are no
imprints, and the callers ask each tensor. Nothing is written, and no freed memory is read: a check
starts from objects that the caller holds, and follows a pointer only once it has been found
unchanged. So an imprint itself holds nothing, but no other thread may be changing the tensors.
"""

import contextlib
import ctypes
import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardkeep._compat import words
from shardkeep._compat.words import WORD, Addresses, read

_INLINE_DIMENSIONS = 5  # the sizes of more lie outside the TensorImpl
_MOST_WORDS = 40  # of any struct here
_FIRST_ITEM = tuple.__basicsize__
_TYPE = object.__basicsize__ - WORD
_LENGTH = object.__basicsize__  # of a tuple


@dataclass(frozen=True)
class _Offsets:
    """In bytes, from the start of each struct."""

    impl: int  # in the Python object, as are the next two
    local: int
    spec: int
    storage: int  # in the TensorImpl, as are the next three
    counter: int
    extent: Addresses  # what decides the bytes that it covers
    layout: Addresses  # and what decides the elements in them
    memory: Addresses  # in the StorageImpl
    version: int  # in the counter


class Imprint:
    """Of a tuple of objects: which they are, and where the tensors among them lie."""

    def __init__(
        self, offsets: _Offsets, objects: tuple[Any, ...], chosen: Sequence[int], is_exact: bool
    ) -> None:
        self._offsets = offsets
        self._count, self._address = len(objects), id(objects)
        items = id(objects) + _FIRST_ITEM + WORD * np.array(chosen, np.int64)
        self._items = words.Remembered(items)
        members = [objects[index] for index in chosen]
        # Another object may get the address of one that is gone, but no class that of one of these.
        self._classes = set(map(type, members))
        wrappers = _addresses([one for one in members if isinstance(one, DTensor)])
        plain = _addresses([one for one in members if _is_plain(one)])
        others = _addresses([one for one in members if not isinstance(one, Tensor)])

        def down_from(tensors: Addresses) -> list[Addresses]:
            impls = read(tensors + offsets.impl)
            return [
                _fields(tensors, [offsets.impl]),
                _fields(impls, offsets.layout if is_exact else offsets.extent),
                _fields(read(impls + offsets.storage), offsets.memory),
            ]

        outer, shards = read(wrappers + offsets.impl), read(wrappers + offsets.local)
        slots = [_TYPE, offsets.impl, offsets.local, *[offsets.spec] * is_exact]
        # A row for each object, in which each pointer comes before the words that it leads to.
        tables = (
            [_fields(wrappers, slots), _fields(outer, [offsets.counter]), *down_from(shards)],
            [_fields(plain, [_TYPE]), *down_from(plain)],
            [_fields(others, [_TYPE])],
        )
        self.words = words.Remembered(np.concatenate([np.hstack(t).ravel() for t in tables]))
        impls = read(np.concatenate([shards, plain]) + offsets.impl)
        self._storages = read(impls + offsets.storage)
        self._counters = read(np.concatenate([outer, impls]) + offsets.counter)

    @classmethod
    def of(
        cls, objects: tuple[Any, ...], chosen: Sequence[int] | None = None, *, exact: bool = False
    ) -> "Imprint | None":
        """Of all, or of those at `chosen`. None unless their tensors are dense, or such DTensors.

        An exact one also covers each size and stride, and the identity of a DTensor's spec.
        """
        offsets = _probe()
        chosen = range(len(objects)) if chosen is None else chosen
        tensors = [one for index in chosen if isinstance(one := objects[index], Tensor)]
        shards = [one._local_tensor if isinstance(one, DTensor) else one for one in tensors]
        if offsets is None or not all(_is_plain(one) and _is_dense(one, exact) for one in shards):
            return None
        return cls(offsets, objects, chosen, exact)

    def fits(self, objects: tuple[Any, ...]) -> bool:
        return bool(
            len(objects) == self._count
            and self._items.are_unchanged(id(objects) - self._address)
            and self.words.are_unchanged(0)
        )

    def covers(self, shards: list[Tensor]) -> bool:
        """Whether their memory is that of the objects, and so is valid while those fit."""
        storages = read(read(_addresses(shards) + self._offsets.impl) + self._offsets.storage)
        return bool(np.isin(storages, self._storages).all())

    def versions(self, tensors: list[Tensor]) -> words.Counters:
        """They may be read while the objects are held, and have been found to fit.

        It has those of `tensors` that share a counter with one of the objects or its shard.
        """
        offsets = self._offsets
        counters = read(read(_addresses(tensors) + offsets.impl) + offsets.counter)
        # A tensor of inference mode has none.
        known = counters[np.isin(counters, self._counters) & (counters != 0)]
        return words.Counters(known + offsets.version)


def words_of_tuple(objects: tuple[Any, ...]) -> words.Remembered:
    """While they are unchanged, the object at that address is a tuple of the very same objects."""
    head = np.array([_TYPE, _LENGTH])
    return words.Remembered(
        id(objects) + np.append(head, _FIRST_ITEM + WORD * np.arange(len(objects)))
    )


def words_of_dicts(outer: Any) -> words.Remembered | None:
    """The same for a dict of dicts and their values. None if that cannot be told.

    Up to 3.13, CPython gives a dict a tag that no other has had, and a new one at each change.
    """
    tag = _find_dict_tag() if _probe() else None
    is_plain = type(outer) in (dict, defaultdict) and set(map(type, outer.values())) <= {dict}
    if tag is None or not is_plain:
        return None
    tags = _addresses([outer, *outer.values()]) + tag
    return words.Remembered(np.append(id(outer) + _TYPE, tags))


def _is_plain(one: object) -> bool:
    return isinstance(one, Tensor) and type(one).__torch_dispatch__ is Tensor.__torch_dispatch__


def _is_dense(tensor: Tensor, is_exact: bool) -> bool:
    return (
        tensor.layout == torch.strided
        and not tensor.is_nested
        and torch._C._has_storage(tensor)
        and not (is_exact and tensor.dim() > _INLINE_DIMENSIONS)
    )


def _addresses(objects: Sequence[object]) -> Addresses:
    return np.fromiter(map(id, objects), np.int64, len(objects))


def _fields(structs: Addresses, offsets: Sequence[int] | Addresses) -> Addresses:
    return np.add.outer(structs, offsets)


@functools.cache
def _probe() -> _Offsets | None:
    # Whatever the script has switched on, these must be ordinary tensors.
    with (
        contextlib.suppress(ArithmeticError, AttributeError, LookupError, TypeError, ValueError),
        torch.inference_mode(False),
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
    ):
        return _find_offsets()
    return None


def _find_offsets() -> _Offsets:
    base = torch.zeros(2, 3, 4, 5, 6, dtype=torch.complex64, device="cpu")
    held = (base,)
    if _find(id(base), id(Tensor)) != _TYPE or _find(id(held), id(base)) != _FIRST_ITEM:
        raise LookupError("these are not CPython's objects")
    storage = base.untyped_storage()
    # The dispatch keys are the last member.
    size = _find(base._cdata, torch._C._dispatch_keys(base).raw_repr()) + WORD

    def words_of(tensor: Tensor) -> Any:
        return read(tensor._cdata + np.arange(0, size, WORD))

    def moved_by(views: list[Tensor]) -> Addresses:
        moved = []
        for view in views:
            tensor = base.data
            before = words_of(tensor)
            tensor.data = view
            moved.append(np.flatnonzero(before != words_of(tensor)))
            if not len(moved[-1]):
                raise LookupError("a change does not show")
        return np.unique(np.concatenate(moved))

    # Padding holds whatever was there before, so one tensor of each kind could mislead.
    sharing, others = (
        [make(base) for _ in range(16)] for make in (Tensor.detach, attrgetter("data"))
    )
    own = words_of(base)
    is_shared = (np.stack(list(map(words_of, sharing))) == own).all(0)
    is_counter = is_shared & np.diff(np.sort([own, *map(words_of, others)], 0), axis=0).all(0)
    (counter,) = np.flatnonzero(is_counter)
    for _ in range(37):
        base.zero_()

    extents = [base.clone(), base[1:], base.view(torch.int64), base.transpose(0, 1)]
    layouts = [base[..., :1, :], base.permute(1, 2, 3, 4, 0), base[0], base.conj()]
    layouts += [torch._neg_view(base), base.as_strided((1,) * 5, (7,) * 5)]
    # Their product and a flag say enough about the extent, and each word costs time at each step.
    sizes_and_strides = np.flatnonzero(np.isin(own, [*base.shape, *base.stride()]))
    local, spec = object(), object()
    wrapper = Tensor._make_wrapper_subclass(DTensor, (), device=base.device)
    wrapper._local_tensor, wrapper._spec = local, spec  # type: ignore[assignment]
    return _Offsets(
        impl=_find(id(base), base._cdata),
        local=_find(id(wrapper), id(local)),
        spec=_find(id(wrapper), id(spec)),
        storage=_find(base._cdata, storage._cdata),
        counter=WORD * int(counter),
        extent=WORD * np.union1d(np.setdiff1d(moved_by(extents), sizes_and_strides), [counter]),
        layout=WORD * np.union1d(moved_by(extents + layouts), [counter]),
        memory=np.array([_find(storage._cdata, n) for n in (storage.data_ptr(), storage.nbytes())]),
        version=_find(int(own[counter]), base._version, ctypes.c_uint32),
    )


@functools.cache
def _find_dict_tag() -> int | None:
    def words_of(one: dict[str, object]) -> Any:
        return read(id(one) + np.arange(0, dict.__basicsize__, WORD))

    first, second = {"key": object()}, {"key": object()}
    before = words_of(first)
    first["key"] = object()
    second["key"] = object()
    moved = np.flatnonzero(before != words_of(first))
    if len(moved) != 1:
        return None
    # Two dicts with one history must differ in it, or a new one could pass for an old.
    (tag,) = moved
    return WORD * int(tag) if words_of(first)[tag] != words_of(second)[tag] else None


def _find(struct: int, value: int, kind: Any = ctypes.c_uint64) -> int:
    """The first place where the struct has that value. Nothing after it is read."""
    size = ctypes.sizeof(kind)
    for offset in range(0, _MOST_WORDS * size, size):
        if kind.from_address(struct + offset).value == value:
            return offset
    raise LookupError("no such member")
