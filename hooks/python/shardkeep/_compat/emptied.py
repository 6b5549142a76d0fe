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
    first, place = _first_values.get(module, {}).get(key, (None, None))
    if first is None or not _is_plain(buffer := module._buffers.get(key)):
        return False
    # New memory often has zeros, which the script may since have put there on purpose.
    is_unmoved = (buffer.dtype, buffer.device) == place[:2]
    if is_unmoved and _place_of(buffer) != place and not first.any():
        return False
    now = _sample(buffer)
    first = first.to(now.dtype)
    return first.shape == now.shape and bool(((first == now) | first.isnan() & now.isnan()).all())


def watch(modules: ModuleType) -> None:
    """For torch.nn.modules.module."""
    wrap(modules.Module, "to_empty", _around_to_empty)


def _around_to_empty(original: Any, root: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(root, *args, **kwargs)
    for module in root.modules() if kwargs.get("recurse", True) else [root]:
        buffers = ((key, module._buffers.get(key)) for key in module._non_persistent_buffers_set)
        if found := {key: (_sample(one), _place_of(one)) for key, one in buffers if _is_plain(one)}:
            _first_values[module] = found
    return result


def _is_plain(buffer: Any) -> bool:
    is_tensor = type(buffer).__name__ == "Tensor" and str(buffer.layout) == "torch.strided"
    return is_tensor and not (buffer.is_meta or buffer.is_quantized) and buffer.numel() > 0


def _place_of(buffer: Any) -> tuple[Any, ...]:
    version = 0 if buffer.is_inference() else buffer._version
    return buffer.dtype, buffer.device, buffer.data_ptr(), version


def _sample(buffer: Any) -> Any:
    return buffer.detach().flatten()[:: buffer.numel() // _SAMPLES + 1].to("cpu", copy=True)
