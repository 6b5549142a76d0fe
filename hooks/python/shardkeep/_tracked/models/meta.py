"""Memory for a model that was built on the meta device."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from shardkeep._engines import declared
from shardkeep._engines.fsdp2 import Fsdp2
from shardkeep._tracked.models.structure import ModelStructure


def give_memory(structure: ModelStructure) -> Callable[[], None]:
    """To its weights and persistent buffers. The result takes that back.

    Unlike to_empty(), it keeps each tensor's identity, and so its ties and its optimizer.
    """
    tensors = [*structure.tensors(), *(get() for get in structure.buffers.values())]
    on_meta = list({id(one): one for one in tensors if one is not None and one.is_meta}.values())
    if on_meta:
        _move(structure, on_meta, device_for(structure))
    return lambda: _move(structure, on_meta, torch.device("meta")) if on_meta else None


def device_for(structure: ModelStructure) -> torch.device:
    """Where its other weights are, or else its mesh, or else the job's collectives."""
    tensors = structure.tensors()
    if placed := [one.device for one in tensors if not one.is_meta]:
        return placed[0]
    kinds = [one.device_mesh.device_type for one in tensors if isinstance(one, DTensor)]
    has_nccl = dist.is_initialized() and "nccl" in dist.get_backend()
    if kinds[0] == "cuda" if kinds else has_nccl:
        return torch.device("cuda", torch.cuda.current_device())
    default = torch.get_default_device()
    return default if default.type == "cuda" else torch.device("cpu")


def _move(structure: ModelStructure, tensors: list[torch.Tensor], device: torch.device) -> None:
    for tensor in tensors:
        # No load fills the padding between declared boxes.
        make = torch.zeros_like if declared.is_declared(tensor) else torch.empty_like
        moved = make(tensor, device=device)
        if isinstance(tensor, nn.Parameter):
            moved = nn.Parameter(moved, tensor.requires_grad)
        vars(moved).update(vars(tensor))
        torch.utils.swap_tensors(tensor, moved)
    for engine in structure.engines:
        if isinstance(engine, Fsdp2):
            engine.take_over_shards()
