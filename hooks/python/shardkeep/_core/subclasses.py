"""Tensor subclasses that flatten to plain tensors, as quantized ones do.

One is stored as those leaves, with an outline from which it can be made again. A leaf of a shard
is a box of the whole tensor's leaf, and slicing the subclass shows along which dimension.
"""

import contextlib
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardkeep import _tree
from shardkeep._engines.pieces import Piece, Shard
from shardkeep._tree import instances
from shardkeep._tree.leaves import find_in_torch, name_in_torch
from shardkeep.errors import MismatchError, RefusedError

# After a tensor's name, this is that of its outline, and begins those of its leaves.
MARK = "/@."

Outline = dict[str, Any]
_PLAIN = (Tensor, torch.nn.Parameter)
# By class, leaves and the dimension that is cut: that of each leaf that is cut with it.
_followers: dict[object, dict[str, int]] = {}


def is_subclass(tensor: Tensor) -> bool:
    is_plain = type(tensor) in _PLAIN or isinstance(tensor, DTensor)
    return not is_plain and hasattr(tensor, "__tensor_flatten__")


def leaves_of(tensor: Any, path: str = "") -> dict[str, Tensor]:
    """By the attributes that lead to each. A plain tensor is its own leaf."""
    if not is_subclass(tensor):
        return {path: tensor}
    inner = ((f"{path}.{key}".removeprefix("."), key) for key in tensor.__tensor_flatten__()[0])
    return {k: v for at, key in inner for k, v in leaves_of(getattr(tensor, key), at).items()}


def unwrapped(tensor: Tensor) -> Tensor:
    """What is within one that only wraps a tensor, as float8 training's weights do."""
    only, *others = leaves_of(tensor).values()
    is_same = not others and (only.shape, only.dtype) == (tensor.shape, tensor.dtype)
    return only if is_same else tensor


def can_be_cut(piece: Piece) -> bool:
    local, shard = piece
    return not (shard and is_subclass(unwrapped(local))) or bool(
        _cut_leaves(local, shard, local.shape)
    )


def take_apart(name: str, piece: Piece) -> tuple[Outline, dict[str, Piece]]:
    """The outline is that of the whole tensor."""
    local, shard = piece
    leaves = leaves_of(local)
    outline = _reshaped(_outline_of(name, local), list(local.shape), list(piece.shape))
    if shard is None:
        return outline, {path: Piece(leaf) for path, leaf in leaves.items()}
    if not (cut := _cut_leaves(local, shard, local.shape)):
        raise RefusedError(
            f"{name} is a {type(local).__name__}, and the tensors in it cannot be cut as its "
            "shards are; shard it along its first dimension and between its blocks"
        )
    return outline, {path: Piece(leaves[path], own) for path, (own, _) in cut.items()}


def make(outline: Outline, leaves: dict[str, Tensor], device: torch.device | str) -> Tensor:
    """An empty one. `leaves` are on the meta device."""
    empty = {path: torch.empty_like(leaf, device=device) for path, leaf in leaves.items()}
    return _put_together(outline, empty)


def make_part(name: str, outline: Outline, leaves: dict[str, Tensor], like: Piece) -> Tensor:
    """Likewise, for the same part of it as `like` is of its own tensor."""
    local, shard = like
    cut = shard and _cut_leaves(_put_together(outline, leaves), shard, local.shape)
    if not cut:
        raise MismatchError(
            f"{name} is quantized in blocks, and this layout's shards do not lie between them. "
            "Resume on one that cuts only its first dimension, and into whole blocks, or leave "
            "the optimizer out with load(only=[...])"
        )
    parts = {path: leaves[path].new_empty(sizes) for path, (_, sizes) in cut.items()}
    return make(_reshaped(outline, list(like.shape), list(local.shape)), parts, local.device)


def _outline_of(name: str, tensor: Any) -> Outline:
    def refuse(inner: str, _: Tensor) -> None:
        raise RefusedError(
            f"{inner} is a tensor that __tensor_flatten__() leaves out; list it there"
        )

    keys, context = tensor.__tensor_flatten__()
    inner = {key: getattr(tensor, key) for key in keys}
    return {
        "class": instances.name_of(type(tensor)),
        "dtype": name_in_torch(tensor.dtype),
        "shape": {"$size": list(tensor.shape)},
        "context": _tree.encode(context, name, refuse, _tree.Context(type(tensor), False)),
        "inner": {k: _outline_of(name, t) if is_subclass(t) else None for k, t in inner.items()},
    }


def _put_together(outline: Outline, leaves: dict[str, Tensor], path: str = "") -> Tensor:
    kind = instances.find_tensor_class(outline["class"])
    inner = {
        key: _put_together(one, leaves, f"{path}{key}.") if one else leaves[path + key]
        for key, one in outline["inner"].items()
    }
    context = _tree.decode(outline["context"], lambda *_: None, None, _tree.Context(kind, False))
    like = torch.empty(shape_of(outline), device="meta")
    made: Tensor = kind.__tensor_unflatten__(inner, context, like.shape, like.stride())
    return made


def shape_of(outline: Outline) -> tuple[int, ...]:
    return tuple(outline["shape"]["$size"])


def dtype_of(outline: Outline) -> torch.dtype:
    dtype: torch.dtype = find_in_torch(torch.dtype, outline["dtype"])
    return dtype


def _reshaped(node: Any, old: list[int], new: list[int]) -> Any:
    """A subclass may keep its shape among its settings."""
    if isinstance(node, list):
        return [_reshaped(item, old, new) for item in node]
    if not isinstance(node, dict) or old == new:
        return node
    return {
        key: new if key in ("$size", "$tuple") and item == old else _reshaped(item, old, new)
        for key, item in node.items()
    }


def _cut_leaves(
    tensor: Tensor, shard: Shard, sizes: tuple[int, ...]
) -> dict[str, tuple[Shard, tuple[int, ...]]] | None:
    """Each leaf's shard and its sizes, for a shard of `sizes`. `tensor` is that, or the whole."""
    if shard.offsets is None or shard.boxes:
        return None
    leaves = leaves_of(tensor)
    # Each has the leaf's whole shape, its offsets and its sizes.
    boxes = {path: [list(t.shape), [0] * t.dim(), list(t.shape)] for path, t in leaves.items()}
    for dim, numbers in enumerate(zip(shard.shape, shard.offsets, sizes, strict=True)):
        if numbers[0] == numbers[2]:
            continue
        if not (followers := _find_followers(tensor, dim)):
            return None
        for path, along in followers.items():
            scaled = [divmod(n * leaves[path].shape[along], tensor.shape[dim]) for n in numbers]
            if any(rest for _, rest in scaled) or boxes[path][0][along] != boxes[path][2][along]:
                return None
            for member, (number, _) in zip(boxes[path], scaled, strict=True):
                member[along] = number
    # A table or a scale that all shards have is one more replica.
    return {
        path: (replace(shard, shape=tuple(whole), offsets=tuple(at), finds_replicas=True), (*own,))
        for path, (whole, at, own) in boxes.items()
    }


def _find_followers(tensor: Tensor, dim: int) -> dict[str, int]:
    """Empty if no slice can be taken. One tensor's answer serves those that are too short."""
    leaves, length = leaves_of(tensor), tensor.shape[dim]
    kind = type(tensor), tensor.dim(), dim, *((path, one.dim()) for path, one in leaves.items())
    counts = (count for count in range(2, length + 1) if length % count == 0)
    while kind not in _followers and (count := next(counts, None)):
        for cut in (_first_by_slice, _first_by_chunk):
            # The subclass's own code, which says so in any way if it cannot.
            with contextlib.suppress(Exception), torch.no_grad():
                part = leaves_of(cut(tensor, dim, count))
                shrunk = [
                    (path, along, whole == own * count)
                    for path, leaf in leaves.items()
                    for along, (whole, own) in enumerate(
                        zip(leaf.shape, part[path].shape, strict=True)
                    )
                    if whole != own
                ]
                if shrunk and all(is_in_step for _, _, is_in_step in shrunk):
                    _followers[kind] = {path: along for path, along, _ in shrunk}
                    break
    return _followers.get(kind, {})


def _first_by_slice(tensor: Tensor, dim: int, count: int) -> Tensor:
    part: Tensor = torch.ops.aten.slice.Tensor(tensor, dim, 0, tensor.shape[dim] // count)
    return part


def _first_by_chunk(tensor: Tensor, dim: int, count: int) -> Tensor:
    return tensor.chunk(count, dim)[0]
