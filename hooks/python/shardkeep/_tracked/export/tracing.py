"""Tensors with no memory that record how saving code rearranges them.

From these records, core makes the same tensors without torch. See docs/reference/format.md.
"""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
_Tensor: Any = torch.Tensor
_COPIES = (aten.alias, aten.clone, aten.detach, aten._to_copy)

# The name of a stored tensor, or a view or a join of others.
Source = str | dict[str, Any]


class Traced(torch.Tensor):
    """Passes for a contiguous tensor, and has the elements of `_base_source` in `_window`."""

    _base_source: Source | None  # None once a value has been computed
    _base_shape: torch.Size
    _window: torch.Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, source: Source | None, shape: torch.Size, window: torch.Tensor) -> "Traced":
        traced: Traced = _Tensor._make_wrapper_subclass(
            cls, window.shape, dtype=window.dtype, device="meta"
        )
        traced._base_source, traced._base_shape, traced._window = source, shape, window
        return traced

    def __init__(self, *_: object) -> None:
        super().__init__()

    @classmethod
    def of(cls, source: Source | None, shape: Any, dtype: torch.dtype) -> "Traced":
        window = torch.empty(shape, dtype=dtype, device="meta")
        return cls(source, window.shape, window)

    @property
    def source(self) -> Source | None:
        """None unless it is a mere rearrangement."""
        base, window = self._base_source, self._window
        if base is None or window.numel() > self._base_shape.numel():
            return None
        if window.shape == self._base_shape and window.is_contiguous():
            return base
        extents = {"shape": list(window.shape), "strides": list(window.stride())}
        return {"view": base, **extents, "offset": window.storage_offset()}

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first, kind = kwargs or {}, args[0], func.overloadpacket
        if func._schema.is_mutable:
            raise NotImplementedError(f"{func} changes a tensor in place")
        if kind in _COPIES and kwargs.get("dtype") in (None, first.dtype):
            return cls(first._base_source, first._base_shape, first._window)
        if func.is_view or kind is aten._unsafe_view:
            return first._view(func, args[1:], kwargs)
        on_meta = tree_map_only(torch.Tensor, _on_meta, (args, kwargs))
        result = func(*on_meta[0], **on_meta[1])
        source = None
        if kind in (aten.cat, aten.stack):
            source = _join(first, (args[1] if args[1:] else 0) % result.dim(), kind is aten.stack)
        return tree_map_only(torch.Tensor, lambda t: cls.of(source, t.shape, t.dtype), result)

    def _view(self, func: Any, args: Any, kwargs: Any) -> Any:
        depends_on_strides = func.overloadpacket in (aten.view, aten._unsafe_view, aten.as_strided)
        base = self
        if depends_on_strides and (
            self._window.storage_offset() or not self._window.is_contiguous()
        ):
            base = Traced.of(self.source, self.shape, self.dtype)

        def wrap(window: torch.Tensor) -> Traced:
            is_same = window.dtype == self.dtype and not (window.is_conj() or window.is_neg())
            return Traced(base._base_source if is_same else None, base._base_shape, window)

        return tree_map_only(torch.Tensor, wrap, func(base._window, *args, **kwargs))


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _join(tensors: list[Any], dim: int, adds_dimension: bool) -> Source | None:
    parts = [one.unsqueeze(dim) if adds_dimension else one for one in tensors]
    sources = [getattr(one, "source", None) for one in parts]
    is_plain = None not in sources and len({(one.dtype, one.dim()) for one in parts}) == 1
    return {"join": sources, "dim": dim} if is_plain else None


def names_in(source: Source) -> list[str]:
    if isinstance(source, str):
        return [source]
    return [name for part in source.get("join") or [source["view"]] for name in names_in(part)]


def keeps_order(source: Source) -> bool:
    """Whether it is one run of a stored tensor's elements."""
    if isinstance(source, str):
        return True
    if "join" in source:
        return False
    window = torch.empty_strided(source["shape"], source["strides"], device="meta")
    return window.is_contiguous() and keeps_order(source["view"])


def renamed(source: Source, names: dict[str, str]) -> Source:
    if isinstance(source, str):
        return names.get(source, source)
    if "join" in source:
        return source | {"join": [renamed(part, names) for part in source["join"]]}
    return source | {"view": renamed(source["view"], names)}
