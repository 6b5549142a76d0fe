"""Where a DTensor's shard lies, without a collective."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed import tensor as dt
from torch.distributed.tensor import DTensor

from shardkeep._error import Error


@dataclass(frozen=True, slots=True)
class Shard:
    shape: tuple[int, ...]  # of the global tensor
    offsets: tuple[int, ...]
    replica: int = 0
    replicas: int = 1


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def is_sharded(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, DTensor) and not all(p.is_replicate() for p in tensor.placements)


def shard_of(name: str, tensor: torch.Tensor) -> Shard | None:
    """None for a tensor that is whole on this rank."""
    if not isinstance(tensor, DTensor) or not is_sharded(tensor):
        return None
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    # A rank serves the others after its process group is destroyed, too.
    if coordinate is None or (dist.is_initialized() and mesh.size() != dist.get_world_size()):
        raise Error(f"{name} is on a mesh of only some ranks, which is not supported")

    offsets, sizes = [0] * tensor.dim(), list(tensor.shape)
    replica, replicas = 0, 1
    for placement, place, count in zip(tensor.placements, coordinate, mesh.shape, strict=True):
        if type(placement) is dt.Shard:
            # As torch.chunk cuts: equal chunks, then a short one, then empty ones.
            dim = placement.dim
            chunk = -(-sizes[dim] // count)
            begin = min(chunk * place, sizes[dim])
            offsets[dim] += begin
            sizes[dim] = min(chunk, sizes[dim] - begin)
        elif placement.is_replicate():
            replica, replicas = replica * count + place, replicas * count
        else:
            raise Error(f"{name} has the placement {placement!r}, which is not supported")

    local = tensor._local_tensor
    if list(local.shape) != sizes and (local.numel() > 0 or 0 not in sizes):
        raise Error(f"{name} has a shard of {list(local.shape)}, where its placements give {sizes}")
    return Shard(tuple(tensor.shape), tuple(offsets), replica, replicas)


def sharded_dims(tensor: DTensor) -> list[int | None]:
    """For each dimension of its mesh, the tensor's dimension that is cut along it."""
    return [getattr(placement, "dim", None) for placement in tensor.placements]


def empty_on_mesh_of(
    other: DTensor, shape: tuple[int, ...], dtype: torch.dtype, dims: list[int | None]
) -> torch.Tensor:
    placements = [dt.Replicate() if dim is None else dt.Shard(dim) for dim in dims]
    return dt.empty(shape, dtype=dtype, device_mesh=other.device_mesh, placements=placements)
