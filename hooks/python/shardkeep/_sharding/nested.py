"""The tensors in a forward's arguments and results."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree


def tensors_in(value: Any) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(note, value)
    return tensors


def needing_gradients(value: Any) -> list[torch.Tensor]:
    return list({id(one): one for one in tensors_in(value) if one.requires_grad}.values())


def with_own_views(
    args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device
) -> tuple[Any, Any, list[Any]]:
    """Also returns the views, whose gradients are those of this call alone. A mutable container
    stays the caller's, since a forward may fill it."""
    views: dict[int, torch.Tensor] = {}
    args, kwargs = _viewed(args, views), {k: _viewed(one, views) for k, one in kwargs.items()}
    # Autograd keeps to an order only within each device.
    return args, kwargs, [view for view in views.values() if view.device == device]


def _viewed(value: Any, views: dict[int, torch.Tensor]) -> Any:
    if type(value) is tuple:
        return tuple(_viewed(item, views) for item in value)
    if not isinstance(value, torch.Tensor) or not value.requires_grad or value.is_sparse:
        return value
    return views.setdefault(id(value), value.view_as(value))


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """A container in which nothing changes stays the same object, since a forward may fill it."""
    if isinstance(value, torch.Tensor):
        return function(value)
    # torch leaves `is_leaf` in a reference cycle, so that must not hold the tensors.
    identity = id(value)
    children, shape = pytree.tree_flatten(value, is_leaf=lambda one: id(one) != identity)
    fields = []
    if shape.is_leaf():
        is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
        fields = [one.name for one in dataclasses.fields(value)] if is_record else []
        children = [getattr(value, name, None) for name in fields]
    mapped = [map_tensors(function, child) for child in children]
    if all(new is old for new, old in zip(mapped, children, strict=True)):
        return value
    if not fields:
        return pytree.tree_unflatten(mapped, shape)
    record = copy.copy(value)
    for name, child in zip(fields, mapped, strict=True):
        object.__setattr__(record, name, child)
    return record
