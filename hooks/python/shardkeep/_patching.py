"""For the few events in torch that have no hook. Each patch is made once and stays."""

import functools
from collections.abc import Callable
from typing import Any


def patch(owner: object, name: str, around: Callable[..., Any]) -> None:
    """Has `owner.name(...)` call `around(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, patched)
