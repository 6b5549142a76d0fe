"""Checks that another library still has the private names that Shardkeep counts on."""

import contextlib
import functools
import gc
import importlib
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterator
from typing import Any

from shardkeep._compat import older_names, versions
from shardkeep._compat.private_names import PRIVATE_NAMES
from shardkeep.errors import RefusedError


@functools.cache
def require(feature: str) -> None:
    """Before its first use. Many a missing name would otherwise go unnoticed, as in an override."""
    for module, names in PRIVATE_NAMES[feature].items():
        versions.check(module.partition(".")[0])
        for name in names.split() if older_names.has(feature) else ():
            if not _has(module, name):
                raise unknown_version(feature, module, f"{module} has no {name.lstrip('.')}")


@contextlib.contextmanager
def known_internals(feature: str) -> Iterator[None]:
    """For code that reads a feature's objects, whose names may be there but have moved."""
    require(feature)
    try:
        yield
    except AttributeError as error:
        raise unknown_version(feature, next(iter(PRIVATE_NAMES[feature])), str(error)) from error


def unknown_version(feature: str, module: str, cause: str) -> RefusedError:
    package = module.partition(".")[0]
    version = versions.of(package)
    return RefusedError(
        f"the internals of {feature} in {package} {version} are not known to this Shardkeep "
        f"({cause}). Upgrade Shardkeep, or install a version that its docs/reference/support.md "
        "lists"
    )


def _has(module: str, name: str) -> bool:
    try:
        if name.startswith("."):
            return re.search(rf"\b{name[1:]}\b", _source_of(module)) is not None
        pkgutil.resolve_name(older_names.here(f"{module}:{name}"))
    except (AttributeError, ImportError):
        return False
    except OSError:
        return True  # it is installed without its source
    return True


def _source_of(module: str) -> str:
    return inspect.getsource(importlib.import_module(module))


def find_instance(kind: type, fits: Callable[[Any], bool]) -> Any:
    """The only live one, or None. Scripts hand over what has no way back to its wrapper."""

    def search() -> list[Any]:
        return [one for one in gc.get_objects() if issubclass(type(one), kind) and fits(one)]

    if not search():
        return None
    gc.collect()  # a dead wrapper may linger on some ranks and not on others
    found = search()
    return found[0] if len(found) == 1 else None
