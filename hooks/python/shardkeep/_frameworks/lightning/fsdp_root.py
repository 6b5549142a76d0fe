"""Lightning drops FSDP1's outermost wrapper after a run, though its weights stay cut and flat.

A later run with that module then fails, so it gets the same wrapper again.
"""

from collections.abc import Callable
from typing import Any

_KEY = "_shardkeep_root"


class _Root:
    def __init__(self, wrapper: Any) -> None:
        self.wrapper = wrapper

    def __reduce__(self) -> Any:
        """A copy of the module has other weights."""
        return type(None), ()


def wrap_once(wrap: Callable[[Any], Any], module: Any) -> Any:
    if root := vars(module).get(_KEY):
        return root.wrapper
    wrapper = wrap(module)
    if wrapper is not module:
        vars(module)[_KEY] = _Root(wrapper)
    return wrapper
