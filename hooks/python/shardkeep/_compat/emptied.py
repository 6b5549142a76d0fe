"""Which buffers to_empty() has made, and nothing has written to since."""

import functools
import weakref
from typing import Any

from shardkeep._compat.patching import patch

_versions: dict[int, int] = {}  # by the identity of a live buffer


def is_emptied(buffer: Any) -> bool:
    """A write through `.data` does not show."""
    return id(buffer) in _versions and _versions[id(buffer)] == buffer._version


@functools.cache
def install_patches() -> None:
    patch("torch.nn:Module.to_empty", _around_to_empty)


def _around_to_empty(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(module, *args, **kwargs)
    for buffer in module.buffers(kwargs.get("recurse", True)):
        if not buffer.is_inference():
            _versions[id(buffer)] = buffer._version
            weakref.finalize(buffer, _versions.pop, id(buffer), None)
    return result
