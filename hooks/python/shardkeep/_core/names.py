"""The names of objects and tensors."""

from collections.abc import Iterable

from shardkeep.errors import Error, RefusedError


def numbered(name: str, index: int) -> str:
    return f"{name}_{index}" if index else name


def check_object_name(name: str, kind: type[Error] = RefusedError) -> None:
    if not name or "/" in name or name.startswith("@"):
        raise kind(f"{name!r} cannot name an object: use no '/' and no leading '@'")


def list_some(names: Iterable[str]) -> str:
    """For a message."""
    most, ordered = 8, sorted(names)
    more = f" and {len(ordered) - most} more" if len(ordered) > most else ""
    return (", ".join(ordered[:most]) or "none") + more


def shown(name: str) -> str:
    """For a message. To its user, what an adapter tracks as "@ref_model" is just "ref_model"."""
    return name.removeprefix("@")
