"""Helpers for reaching into an engine."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any

from shardkeep._error import Error


@contextlib.contextmanager
def known_internals(engine: str, package: str) -> Iterator[None]:
    try:
        yield
    except AttributeError as error:
        raise Error(
            f"{engine}'s internals in {package} {version(package)} are not known to this Shardkeep "
            f"({error})"
        ) from error


def find_instance(kind: type, fits: Callable[[Any], bool]) -> Any:
    """The only live one, or None. Scripts hand over what has no way back to its wrapper."""

    def search() -> list[Any]:
        return [one for one in gc.get_objects() if issubclass(type(one), kind) and fits(one)]

    if not search():
        return None
    gc.collect()  # a dead wrapper may linger on some ranks and not on others
    found = search()
    return found[0] if len(found) == 1 else None
