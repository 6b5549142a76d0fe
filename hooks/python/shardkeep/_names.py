"""The names of objects, on which a job and an import must agree."""

from shardkeep._error import Error


def numbered(name: str, index: int) -> str:
    return f"{name}_{index}" if index else name


def check_object_name(name: str, kind: type[Error] = Error) -> None:
    if not name or "/" in name or name.startswith("@"):
        raise kind(f"{name!r} is no name for an object: use no '/' and no leading '@'")
