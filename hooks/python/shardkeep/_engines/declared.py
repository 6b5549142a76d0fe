"""Plain tensors that say which boxes of a global tensor they hold.

They say it in the attributes of torch's CheckpointableTensor, so DCP takes them too.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from shardkeep._engines.pieces import Box, Shard
from shardkeep.errors import RefusedError

Declared = TypeVar("Declared", bound=torch.Tensor)

MARK = "global_offsets"


def declare_shard(
    tensor: Declared,
    shape: Sequence[int] | None = None,
    *boxes: Sequence[int] | Box,
    name: str | None = None,
) -> Declared:
    """Says that a parameter or a buffer is a part of a global tensor. Optimizer state follows it.

    Call it once the model is on its device, and before `track`. Ranks that hold the same box are
    replicas, whose values must be equal.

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
    if hasattr(tensor, "device_mesh"):
        raise RefusedError("declare_shard() takes a plain tensor; a DTensor says where it lies")
    _check_boxes(name or "the tensor", tensor, whole, given)
    for one, other in itertools.combinations(given, 2):
        if _overlap_locally(one, other):
            raise RefusedError(
                f"two boxes of {name or 'the tensor'} overlap in its own memory, at "
                f"{list(one.local_offsets)} and {list(other.local_offsets)}; check their "
                "local_offsets"
            )
    own: Any = tensor
    own.global_shape, own.global_name = whole, name
    own.global_offsets, own.local_sizes, own.local_offsets = zip(*given, strict=True)
    return tensor


def is_declared(tensor: object) -> bool:
    return hasattr(tensor, MARK) and hasattr(tensor, "global_shape")


def is_whole(tensor: Any) -> bool:
    """Whether its declaration gives it no more than a name."""
    if not is_declared(tensor) or tuple(tensor.global_shape) != tensor.shape:
        return False
    return not shard_of("a tensor", tensor).boxes


def name_of(tensor: object) -> str | None:
    return getattr(tensor, "global_name", None) if is_declared(tensor) else None


def shard_of(name: str, tensor: Any) -> Shard:
    shape = _counts(tensor.global_shape)
    members = tensor.global_offsets, tensor.local_sizes, tensor.local_offsets
    boxes = tuple(Box(*map(_counts, one)) for one in zip(*members, strict=True))
    _check_boxes(name, tensor, shape, boxes)
    origin = (0,) * len(shape)
    boxes = boxes or (Box(origin, origin, origin),)
    is_one_box = len(boxes) == 1 and boxes[0].sizes == tensor.shape
    return Shard(shape, boxes[0].offsets, finds_replicas=True, boxes=() if is_one_box else boxes)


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


def _overlap_locally(one: Box, other: Box) -> bool:
    sides = zip(one.local_offsets, one.sizes, other.local_offsets, other.sizes, strict=True)
    return all(max(a, b) < min(a + m, b + n) for a, m, b, n in sides)


def _with_leading_ones(tensor: torch.Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1,) * (len(shape) - tensor.dim()) + tuple(tensor.shape)


def _counts(numbers: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, numbers))
