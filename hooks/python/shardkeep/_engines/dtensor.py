"""Where a DTensor's shard lies, without a collective."""

import functools
import math
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import tensor as dt
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._ops import _math_ops

from shardkeep._compat.internals import require
from shardkeep._engines.pieces import Piece, Shard
from shardkeep.errors import Error, RefusedError

# Along pipeline and expert dimensions, ranks hold other tensors and not replicas.
_DIMENSIONS_OF_OTHER_WEIGHTS = {"pp", "ep"}


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def locals_of(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return list(map(getattr, tensors, repeat("_local_tensor"), tensors))


def is_sharded(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, DTensor) and not all(p.is_replicate() for p in tensor.placements)


def shard_of(name: str, tensor: torch.Tensor) -> Shard | None:
    """None for a tensor that is whole on this rank."""
    if not isinstance(tensor, DTensor) or not is_sharded(tensor):
        return None
    mesh = tensor.device_mesh
    root, coordinate = mesh._get_root_mesh(), tuple(mesh.get_coordinate() or ())
    try:
        shard, sizes = _cut(mesh, root, coordinate, tuple(tensor.placements), tensor.shape)
    except Error as error:
        raise RefusedError(f"{name} {error}") from None
    local = tensor._local_tensor
    if list(local.shape) != sizes and (local.numel() > 0 or 0 not in sizes):
        raise RefusedError(
            f"{name} has a shard of {list(local.shape)}, where its placements give {sizes}; build "
            "the DTensor with distribute_tensor(), or with its right shape"
        )
    return shard


def piece_of(name: str, tensor: torch.Tensor) -> Piece:
    return Piece(local_of(tensor), shard_of(name, tensor))


@functools.lru_cache(maxsize=256)
def _cut(
    mesh: DeviceMesh,
    root: DeviceMesh,
    coordinate: tuple[int, ...],
    placements: tuple[Any, ...],
    shape: torch.Size,
) -> tuple[Shard, list[int]]:
    """With the shard's sizes."""
    replica, replicas = _place_among_meshes(mesh, root)
    offsets, sizes = [0] * len(shape), list(shape)
    cuts = list(zip(placements, coordinate, mesh.shape, strict=True))
    for placement, place, count in _in_order(cuts):
        if not placement.is_replicate():
            # As torch.chunk cuts: equal chunks, then a short one, then empty ones.
            dim = placement.dim
            chunk = -(-sizes[dim] // count)
            begin = min(chunk * place, sizes[dim])
            offsets[dim] += begin
            sizes[dim] = min(chunk, sizes[dim] - begin)
        else:
            replica, replicas = replica * count + place, replicas * count
    return Shard(tuple(shape), tuple(offsets), 0, replica, replicas), sizes


def _in_order(cuts: list[tuple[Any, int, int]]) -> list[tuple[Any, int, int]]:
    """A cut is a placement, this rank's place along it, and the ranks along it."""
    first: list[tuple[Any, int, int]] = []
    last = first.copy()
    for index, cut in enumerate(cuts):
        placement = cut[0]
        if type(placement) is dt.Shard or placement.is_replicate():
            first.append(cut)
            continue
        # FSDP2 over tensor parallelism: it cuts what the later placements have left.
        dim = getattr(placement, "dim", None)
        later = (n for other, _, n in cuts[index + 1 :] if getattr(other, "dim", None) == dim)
        if getattr(placement, "split_factor", None) != math.prod(later):
            raise RefusedError(
                f"has the placement {placement!r}, which is not supported; redistribute it to "
                "Shard or Replicate"
            )
        last.insert(0, cut)
    return first + last


def _place_among_meshes(mesh: DeviceMesh, root: DeviceMesh) -> tuple[int, int]:
    """A slice of the job's mesh is repeated along the other dimensions: which one, of how many."""
    # A rank serves the others after its process group is destroyed, too.
    is_partial = dist.is_initialized() and root.size() != dist.get_world_size()
    if mesh.size() == root.size() and not is_partial:
        return 0, 1
    others = set(root.mesh_dim_names or ()) - set(mesh.mesh_dim_names or ())
    if is_partial or others & _DIMENSIONS_OF_OTHER_WEIGHTS:
        raise RefusedError(
            "is on a mesh of only some ranks, which is not supported; use a mesh of all ranks"
        )
    return _slice_index(mesh), root.size() // mesh.size()


def _slice_index(mesh: DeviceMesh) -> int:
    ranks = mesh._get_root_mesh().mesh.flatten().tolist()
    mine = sorted(map(ranks.index, mesh.mesh.flatten().tolist()))
    # Every slice is this one moved along, so take them in order up to it.
    taken: set[int] = set()
    for start in range(mine[0]):
        if start not in taken:
            taken.update(start + place - mine[0] for place in mine)
    return len(taken) // len(mine)


def sharded_dims(tensor: DTensor) -> list[int | None]:
    """For each dimension of its mesh, the tensor's dimension that is cut along it."""
    return [getattr(placement, "dim", None) for placement in tensor.placements]


def empty_on_mesh_of(
    other: DTensor, shape: tuple[int, ...], dtype: torch.dtype, dims: list[int | None]
) -> torch.Tensor:
    placements = [dt.Replicate() if dim is None else dt.Shard(dim) for dim in dims]
    return dt.empty(shape, dtype=dtype, device_mesh=other.device_mesh, placements=placements)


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
