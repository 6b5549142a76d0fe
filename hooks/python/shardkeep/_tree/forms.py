"""What a tensor has besides its values, which is all that a file holds.

The strides matter since a product with a matrix in column-major order rounds differently.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardkeep._engines.dtensor import around


def form_of(tensor: Tensor, like: Tensor | None = None) -> dict[str, Any]:
    """Optimizer state that is laid out `like` its weight follows that, also on a resume."""
    strides = {} if has_usual_strides(tensor, like) else {"strides": list(tensor.stride())}
    if isinstance(tensor, DTensor):
        return strides
    flags = {
        "conj": tensor.is_conj(),
        "neg": tensor.is_neg(),
        "requires_grad": tensor.requires_grad,
        "parameter": isinstance(tensor, nn.Parameter),
    }
    form: dict[str, Any] = {flag: True for flag, is_set in flags.items() if is_set}
    return form | strides


def has_usual_strides(tensor: Tensor, like: Tensor | None) -> bool:
    if like is None or like.shape != tensor.shape or like.is_contiguous():
        return tensor.is_contiguous()
    return tensor.stride() == like.stride()


def in_form(tensor: Tensor, node: dict[str, Any]) -> Tensor:
    """The same tensor, if it has that form already."""
    if len(node) == 1:
        return tensor
    strides = tuple(node.get("strides", tensor.stride()))
    if isinstance(tensor, DTensor):
        return tensor if tensor.stride() == strides else _with_order(tensor, strides)
    if node.get("conj"):
        tensor = tensor.conj_physical()
    if node.get("neg"):
        tensor = tensor.neg()
    if tensor.stride() != strides:
        tensor = fill(tensor.new_empty_strided(tensor.shape, strides), tensor)
    if node.get("conj"):
        tensor = tensor.conj()
    if node.get("neg"):
        tensor = torch._neg_view(tensor)
    if node.get("parameter"):
        return nn.Parameter(tensor, bool(node.get("requires_grad")))
    return tensor.requires_grad_() if node.get("requires_grad") else tensor


def fill(target: Tensor, values: Tensor) -> Tensor:
    # An expanded dimension has one element in memory.
    distinct = tuple(slice(None if stride else 1) for stride in target.stride())
    target[distinct] = values.detach()[distinct]
    return target


def _with_order(tensor: DTensor, strides: tuple[int, ...]) -> DTensor:
    """The strides are those of the whole, so its shard takes only their order."""
    shard = tensor._local_tensor
    order = sorted(range(shard.dim()), key=lambda dim: -strides[dim])
    ordered = torch.empty_permuted(shard.shape, order, dtype=shard.dtype, device=shard.device)
    whole = torch.empty_strided(tensor.shape, strides, device="meta")
    return around(ordered.copy_(shard), tensor.device_mesh, tensor.placements, whole)
