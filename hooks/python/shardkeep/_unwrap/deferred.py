from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_Tensor: Any = torch.Tensor
_METADATA = {
    *(
        getattr(_Tensor, name).__get__
        for name in (
            "device",
            "dtype",
            "is_meta",
            "is_sparse",
            "layout",
            "ndim",
            "requires_grad",
            "shape",
        )
    ),
    *(
        getattr(_Tensor, name)
        for name in ("dim", "element_size", "is_floating_point", "numel", "size")
    ),
}


class Deferred(torch.Tensor):
    """A weight that is gathered when it is first used. Its shape and dtype cost nothing.

    Filters such as PEFT's go through a whole state_dict and keep a few of its values.
    """

    _fetch: Callable[[], torch.Tensor]

    def __new__(
        cls, shape: tuple[int, ...], dtype: torch.dtype, fetch: Callable[[], torch.Tensor]
    ) -> "Deferred":
        deferred: Deferred = _Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device="cpu")
        deferred._fetch = fetch
        return deferred

    def __init__(self, *_: object) -> None:
        super().__init__()

    def detach(self) -> "Deferred":
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._fetch().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda one: one._fetch(), (args, kwargs or {}))
        return func(*args, **kwargs)
