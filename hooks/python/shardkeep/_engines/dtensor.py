"""Where the shard of a DTensor, or of a declared tensor, lies. It takes no collective."""

import functools
import math
import weakref
from collections.abc import Sequence
from itertools import accumulate, product, repeat
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import tensor as dt
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._ops import _math_ops

from shardkeep._compat.internals import require
from shardkeep._compat.older_torch import root_of
from shardkeep._engines import declared
from shardkeep._engines.pieces import Box, Piece, Shard
from shardkeep.errors import Error, RefusedError

# The indices along one dimension that a rank holds, in their local order.
Runs = list[range]

_shapes: weakref.WeakKeyDictionary[DeviceMesh, tuple[int, ...]] = weakref.WeakKeyDictionary()
_world_size = 0  # a rank serves the others after its process group is destroyed, too


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def locals_of(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return list(map(getattr, tensors, repeat("_local_tensor"), tensors))


def is_sharded(tensor: torch.Tensor) -> bool:
    if (is_declared := declared.is_declared(tensor)) or not isinstance(tensor, DTensor):
        return is_declared
    is_replicated = set(map(type, tensor.placements)) <= {dt.Replicate}
    return not (is_replicated and _has_all_ranks(root_of(tensor.device_mesh)))


def is_cut(tensor: torch.Tensor) -> bool:
    """Whether it is sharded, and not just held whole by only some ranks."""
    return is_sharded(tensor) and (isinstance(tensor, DTensor) or not declared.is_whole(tensor))


def is_on_submesh(tensor: torch.Tensor) -> bool:
    """Whether ranks outside its mesh may have a tensor of the same name."""
    return isinstance(tensor, DTensor) and not _has_all_ranks(tensor.device_mesh)


def shard_of(name: str, tensor: torch.Tensor) -> Shard | None:
    """None for a tensor that is whole on this rank."""
    if not is_sharded(tensor):
        return None
    if not isinstance(tensor, DTensor):
        return declared.shard_of(name, tensor)
    shard = _placed_shard(name, tensor)
    if declared.is_declared(tensor):
        return declared.shard_of(name, tensor, Piece(tensor._local_tensor, shard))
    return shard


def _placed_shard(name: str, tensor: DTensor) -> Shard:
    mesh, local = tensor.device_mesh, tensor._local_tensor
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return Shard(tuple(tensor.shape), (0,) * tensor.dim())
    cuts = tuple(zip(tensor.placements, coordinate, _shape_of(mesh), strict=True))
    try:
        shard, sizes = _cut(cuts, tensor.shape, is_on_submesh(tensor))
    except Error as error:
        raise RefusedError(f"{name} {error}") from None
    if list(local.shape) != sizes and (local.numel() > 0 or 0 not in sizes):
        raise RefusedError(
            f"{name} has a shard of {list(local.shape)}, where its placements give {sizes}; build "
            "the DTensor with distribute_tensor(), or with its right shape"
        )
    return shard


def are_cut_alike(one: Any, other: DTensor) -> bool:
    """For DTensors of one shape. It is quicker than finding the shard again."""
    is_placed_alike = one.device_mesh is other.device_mesh and one.placements == other.placements
    return bool(is_placed_alike and one._local_tensor.shape == other._local_tensor.shape)


def piece_of(name: str, tensor: torch.Tensor) -> Piece:
    return Piece(local_of(tensor), shard_of(name, tensor))


def sizes_of_shards(tensor: DTensor) -> set[int]:
    """How many elements those of all ranks have."""
    sizes = {tuple(tensor.shape)}
    for dim, count in zip(sharded_dims(tensor), tensor.device_mesh.shape, strict=True):
        if dim is not None:
            chunks = (
                (one, _chunk([range(one[dim])], at, count)) for one in sizes for at in range(count)
            )
            sizes = {(*one[:dim], sum(map(len, runs)), *one[dim + 1 :]) for one, runs in chunks}
    return set(map(math.prod, sizes))


def _has_all_ranks(mesh: DeviceMesh) -> bool:
    global _world_size
    if (world := dist.group.WORLD) is not None:
        _world_size = world.size()
    return math.prod(_shape_of(mesh)) >= _world_size


def _shape_of(mesh: DeviceMesh) -> tuple[int, ...]:
    """A mesh works it out anew each time, and a load asks several times for each tensor."""
    if (shape := _shapes.get(mesh)) is None:
        shape = _shapes[mesh] = tuple(mesh.shape)
    return shape


@functools.lru_cache(maxsize=256)
def _cut(
    cuts: tuple[tuple[Any, int, int], ...], shape: torch.Size, is_repeated: bool
) -> tuple[Shard, list[int]]:
    """With the shard's sizes. A cut is a placement, this rank's place along it, and its length."""
    held = [[range(size)] for size in shape]
    for placement, place, count, stride in _in_order(cuts):
        if placement.is_replicate():
            is_repeated |= count > 1
            continue
        runs = held[placement.dim]
        strips = [_chunk(runs, strip, stride) for strip in range(stride)]
        held[placement.dim] = [run for one in strips for run in _chunk(one, place, count)]
    sizes = [sum(map(len, runs)) for runs in held]
    starts = (accumulate(map(len, runs), initial=0) for runs in held)
    along = [
        [(run.start, len(run), at) for run, at in zip(runs, ats, strict=False)]
        for runs, ats in zip(held, starts, strict=True)
    ]
    boxes = tuple(Box(*zip(*box, strict=True)) for box in product(*along)) if shape else ()
    offsets = boxes[0].offsets if boxes else (0,) * len(shape)
    several = boxes if len(boxes) > 1 else ()
    return Shard(tuple(shape), offsets, finds_replicas=is_repeated, boxes=several), sizes


def _chunk(runs: Runs, place: int, count: int) -> Runs:
    """As torch.chunk cuts: equal chunks, then a short one, then empty ones."""
    size = -(-sum(map(len, runs)) // count)
    begin, chunk = size * place, []
    for run in runs:
        chunk.append(run[max(begin, 0) : max(begin + size, 0)])
        begin -= len(run)
    return list(filter(None, chunk))


def _in_order(cuts: tuple[tuple[Any, int, int], ...]) -> list[tuple[Any, int, int, int]]:
    """Each also with the number of strips, of each of which a rank gets a chunk."""
    first: list[tuple[Any, int, int, int]] = []
    last: list[tuple[Any, int, int, int]] = []
    for index, (placement, place, count) in enumerate(cuts):
        if type(placement) is dt.Shard or placement.is_replicate():
            first.append((placement, place, count, 1))
            continue
        if not hasattr(placement, "split_factor"):
            raise RefusedError(
                f"has the placement {placement!r}, which is not supported; redistribute it to "
                "Shard or Replicate"
            )
        later = (n for one, _, n in cuts[index + 1 :] if getattr(one, "dim", None) == placement.dim)
        # FSDP2 over tensor parallelism: it cuts what the later placements have left.
        if placement.split_factor == math.prod(later):
            last.insert(0, (placement, place, count, 1))
        else:
            first.append((placement, place, count, placement.split_factor))
    return first + last


def sharded_dims(tensor: DTensor) -> list[int | None]:
    """For each dimension of its mesh, the tensor's dimension that is cut along it."""
    return [getattr(placement, "dim", None) for placement in tensor.placements]


def empty_on_mesh_of(
    other: DTensor, shape: tuple[int, ...], dtype: torch.dtype, dims: list[int | None]
) -> torch.Tensor:
    placements = [dt.Replicate() if dim is None else dt.Shard(dim) for dim in dims]
    return dt.empty(shape, dtype=dtype, device_mesh=other.device_mesh, placements=placements)


def cut_like(other: DTensor, name: str, whole: torch.Tensor) -> DTensor:
    """An older torch's distribute_tensor() always takes a collective."""
    local = other._local_tensor
    part = Piece(local, _placed_shard(name, other)).cut(whole)
    own = part.to(local.device, copy=True, memory_format=torch.contiguous_format)
    return around(own, other.device_mesh, other.placements, other)


def is_partial(tensor: torch.Tensor) -> bool:
    """Whether each rank has a term of its values, as after a sum or a norm of a sharded tensor."""
    return isinstance(tensor, DTensor) and any(one.is_partial() for one in tensor.placements)


def describe_partial(tensor: DTensor) -> dict[str, Any]:
    def describe(placement: Any) -> Any:
        if not placement.is_partial():
            return getattr(placement, "dim", None)
        return (
            {"norm": placement.norm_type}
            if hasattr(placement, "norm_type")
            else placement.reduce_op
        )

    return {"placements": list(map(describe, tensor.placements)), "shape": list(tensor.shape)}


def as_partial(term: torch.Tensor, mesh: DeviceMesh, description: dict[str, Any]) -> DTensor:
    def make(one: Any) -> Any:
        if isinstance(one, dict):
            require("partial DTensors")
            return _math_ops._NormPartial(one["norm"])
        if isinstance(one, str):
            return dt.Partial(one)
        return dt.Replicate() if one is None else dt.Shard(one)

    whole = torch.empty(description["shape"], device="meta")
    return around(term, mesh, tuple(map(make, description["placements"])), whole)


def around(local: torch.Tensor, mesh: DeviceMesh, placements: Any, like: torch.Tensor) -> DTensor:
    """Of the shape and strides of `like`. from_local() would copy an offloaded shard to the GPU."""
    spec = DTensorSpec(mesh, placements, TensorMeta(like.shape, like.stride(), local.dtype))
    return DTensor(local, spec, requires_grad=False)
