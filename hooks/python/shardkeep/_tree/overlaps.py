"""Tensors of one state that are views of the same memory, so that a write to one shows in another.

Each is stored whole. Its node's "memory" says where it lay, and a load puts it there again.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from shardkeep._tree.forms import fill

Node = dict[str, Any]


def find_overlaps(tensors: dict[str, Tensor]) -> dict[str, Node]:
    """By name, the further members for the nodes of those that overlap."""
    by_storage: dict[object, dict[int, tuple[str, Tensor]]] = {}
    for name, one in tensors.items():
        if _is_plain(one):
            key = one.untyped_storage().data_ptr(), one.device, one.dtype
            by_storage.setdefault(key, {}).setdefault(id(one), (name, one))
    members = {}
    for sharers in (list(found.values()) for found in by_storage.values() if len(found) > 1):
        for group, begin, end in _overlapping(sharers):
            for name, one in group:
                place = {"of": group[0][0], "size": end - begin, "at": one.storage_offset() - begin}
                members[name] = {"memory": place, "strides": list(one.stride())}
    return members


def overlap_again(group: list[tuple[Tensor, Node]]) -> list[Tensor]:
    """For the tensors of one memory. Those that a load has filled in place may be so already."""
    tensors = [one for one, _ in group]
    if not all(map(_is_plain, tensors)):
        return tensors
    starts = {one.data_ptr() - node["memory"]["at"] * one.element_size() for one, node in group}
    if len(starts) == 1 and all(list(one.stride()) == node["strides"] for one, node in group):
        return tensors
    placed = next((one for one in tensors if one.is_cuda), tensors[0])
    memory = placed.new_zeros(group[0][1]["memory"]["size"])
    return [
        fill(memory.as_strided(one.shape, node["strides"], node["memory"]["at"]), one)
        for one, node in group
    ]


def _is_plain(tensor: Tensor) -> bool:
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return type(tensor) in (Tensor, nn.Parameter) and tensor.numel() > 0 and not is_lazy


def _overlapping(
    sharers: list[tuple[str, Tensor]],
) -> Iterator[tuple[list[tuple[str, Tensor]], int, int]]:
    """Each group of several, with the elements that it spans."""
    group: list[tuple[str, Tensor]] = []
    begin = end = 0
    for name, one in sorted(sharers, key=lambda pair: pair[1].storage_offset()):
        first = int(one.storage_offset())
        if first >= end:
            if len(group) > 1:
                yield group, begin, end
            group, begin = [], first
        group.append((name, one))
        last = sum((size - 1) * step for size, step in zip(one.shape, one.stride(), strict=True))
        end = max(end, first + last + 1)
    if len(group) > 1:
        yield group, begin, end
