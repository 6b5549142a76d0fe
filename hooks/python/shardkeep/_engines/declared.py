"""Tensors that say which boxes of a global tensor they hold.

They say it in the attributes of torch's CheckpointableTensor, so DCP takes them too.
"""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from shardkeep._compat.patching import patch
from shardkeep._engines.pieces import Box, Piece, Shard
from shardkeep.errors import RefusedError

Declared = TypeVar("Declared", bound=torch.Tensor)

MARK = "global_offsets"
_ATTRIBUTES = MARK, "global_shape", "global_name", "local_sizes", "local_offsets"

# Those attributes, with the shape of the tensor that had them.
Declaration = tuple[torch.Size, dict[str, Any]]


def declare_shard(
    tensor: Declared,
    shape: Sequence[int] | None = None,
    *boxes: Sequence[int] | Box,
    name: str | None = None,
) -> Declared:
    """Says that a parameter or a buffer is a part of a global tensor. Optimizer state follows it.

    Call it once the model is on its device, and before `track`. Ranks that hold the same box are
    replicas, whose values must be equal. `fully_shard` may then cut the tensor further.

    Args:
        tensor: This rank's part. It may lack leading dimensions of the global tensor.
        shape: That of the global tensor. The default is the tensor's own.
        *boxes: The offsets at which it begins there, or a `Box` for each of several parts.
        name: The global tensor's key in the model, if that is not this tensor's own.

    Returns:
        The same tensor.

    Raises:
        RefusedError: A box lies outside either tensor, or two overlap in this one.

    Example:
        shardkeep.declare_shard(layer.weight, (4096, 1024), (1024 * tp_rank, 0))
    """
    try:
        whole = _counts(tensor.shape if shape is None else shape)
        origin, sizes = (0,) * len(whole), _with_leading_ones(tensor, whole)
        given = [
            Box(*map(_counts, one)) if isinstance(one, Box) else Box(_counts(one), sizes, origin)
            for one in boxes or [origin]
        ]
    except TypeError:
        raise RefusedError(
            f"declare_shard() takes a shape and offsets as lists of integers, not {shape!r} and "
            f"{boxes!r}"
        ) from None
    _check_boxes(name or "the tensor", tensor, whole, given)
    _install_patch()
    own: Any = tensor
    own.global_shape, own.global_name = whole, name
    own.global_offsets, own.local_sizes, own.local_offsets = zip(*given, strict=True)
    return tensor


def declaration_of(tensor: torch.Tensor) -> Declaration | None:
    if not is_declared(tensor):
        return None
    return tensor.shape, {key: getattr(tensor, key, None) for key in _ATTRIBUTES}


def pass_on(declaration: Declaration | None, heir: torch.Tensor | None) -> None:
    """To a tensor that takes the declared one's place or follows it, unless it has its own."""
    if declaration and heir is not None and heir.shape == declaration[0] and not is_declared(heir):
        vars(heir).update(declaration[1])


def is_declared(tensor: object) -> bool:
    return hasattr(tensor, MARK) and hasattr(tensor, "global_shape")


def is_whole(tensor: Any) -> bool:
    """Whether its declaration gives it no more than a name."""
    if not is_declared(tensor) or tuple(tensor.global_shape) != tensor.shape:
        return False
    return not shard_of("a tensor", tensor).boxes


def name_of(tensor: object) -> str | None:
    return getattr(tensor, "global_name", None) if is_declared(tensor) else None


def shard_of(name: str, tensor: Any, cut: Piece | None = None) -> Shard:
    """`cut` is what this rank has of a declared DTensor."""
    shape = _counts(tensor.global_shape)
    members = tensor.global_offsets, tensor.local_sizes, tensor.local_offsets
    boxes = tuple(Box(*map(_counts, one)) for one in zip(*members, strict=True))
    _check_boxes(name, tensor, shape, boxes)
    origin = (0,) * len(shape)
    boxes = (_held_in(cut, boxes, len(shape)) if cut else boxes) or (Box(origin, origin, origin),)
    is_one_box = len(boxes) == 1 and boxes[0].sizes == (cut.local if cut else tensor).shape
    return Shard(shape, boxes[0].offsets, finds_replicas=True, boxes=() if is_one_box else boxes)


def _held_in(cut: Piece, boxes: Sequence[Box], dims: int) -> tuple[Box, ...]:
    local, shard = cut
    origin = (0,) * local.dim()
    one_box = Box((shard and shard.offsets) or origin, tuple(local.shape), origin)
    held = []
    for box, own in itertools.product(boxes, (shard and shard.boxes) or [one_box]):
        starts, sizes, places = (
            np.array((lead,) * (dims - len(numbers)) + tuple(numbers), int)
            for lead, numbers in zip((0, 1, 0), own, strict=True)
        )
        first = np.maximum(starts, box.local_offsets)
        count = np.minimum(starts + sizes, np.add(box.local_offsets, box.sizes)) - first
        if (count > 0).all():
            parts = first - box.local_offsets + box.offsets, count, first - starts + places
            held.append(Box(*map(_counts, parts)))
    return tuple(held)


def _check_boxes(
    name: str, tensor: torch.Tensor, shape: tuple[int, ...], boxes: Sequence[Box]
) -> None:
    local = _with_leading_ones(tensor, shape)
    for offsets, sizes, local_offsets in boxes:
        for kind, at, room in (("global", offsets, shape), ("local", local_offsets, local)):
            fits = len(at) == len(sizes) == len(room) == len(shape) and all(
                0 <= begin <= begin + size <= most
                for begin, size, most in zip(at, sizes, room, strict=True)
            )
            if not fits:
                raise RefusedError(
                    f"{name} is declared to hold {list(sizes)} at {list(at)}, which lies outside "
                    f"its {kind} shape, {list(room)}; give a number for each global dimension"
                )
    for one, other in itertools.combinations(boxes, 2):
        if _overlap_locally(one, other):
            raise RefusedError(
                f"two boxes of {name} overlap in its own memory, at {list(one.local_offsets)} and "
                f"{list(other.local_offsets)}; check their local_offsets"
            )


def _overlap_locally(one: Box, other: Box) -> bool:
    sides = zip(one.local_offsets, one.sizes, other.local_offsets, other.sizes, strict=True)
    return all(max(a, b) < min(a + m, b + n) for a, m, b, n in sides)


def _with_leading_ones(tensor: torch.Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1,) * (len(shape) - tensor.dim()) + tuple(tensor.shape)


def _counts(numbers: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, numbers))


def _around_fsdp2s_cut(original: Any, own: Any, param: Any, *args: Any, **kwargs: Any) -> None:
    declaration = declaration_of(param)
    original(own, param, *args, **kwargs)
    pass_on(declaration, own.sharded_param)


@functools.cache
def _install_patch() -> None:
    patch(
        "torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam._init_sharded_param",
        _around_fsdp2s_cut,
    )
