"""Which non-persistent buffers still hold what to_empty() gave them."""

import weakref
from types import ModuleType
from typing import Any

from shardkeep._compat.patching import wrap

_SAMPLES = 64

# By module and key. A reference to a buffer, even a weak one, would keep torch from swapping it.
_first_values: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def is_emptied(module: Any, key: str) -> bool:
    """It may have been cast or moved since."""
    first = _first_values.get(module, {}).get(key)
    if first is None:
        return False
    now = _sample(module._buffers[key])
    first = first.to(now.dtype)
    return first.shape == now.shape and bool(((first == now) | first.isnan() & now.isnan()).all())


def watch(modules: ModuleType) -> None:
    """For torch.nn.modules.module."""
    wrap(modules.Module, "to_empty", _around_to_empty)


def _around_to_empty(original: Any, root: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(root, *args, **kwargs)
    for module in root.modules() if kwargs.get("recurse", True) else [root]:
        buffers = ((key, module._buffers.get(key)) for key in module._non_persistent_buffers_set)
        if found := {key: _sample(one) for key, one in buffers if _is_plain(one)}:
            _first_values[module] = found
    return result


def _is_plain(buffer: Any) -> bool:
    is_tensor = type(buffer).__name__ == "Tensor" and str(buffer.layout) == "torch.strided"
    return is_tensor and not (buffer.is_meta or buffer.is_quantized)


def _sample(buffer: Any) -> Any:
    return buffer.detach().flatten()[:: buffer.numel() // _SAMPLES + 1].to("cpu", copy=True)
