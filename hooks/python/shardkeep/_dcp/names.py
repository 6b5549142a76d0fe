"""An entry's path in a state dict, as a name in a checkpoint. See docs/reference/format.md."""

import re
from urllib.parse import unquote

# A dict's keys as strings, and a list's as numbers.
Path = tuple[str | int, ...]

OBJECT = "state"
_SPECIAL = re.compile("[%/#@\0]")


def name_of(path: Path) -> str:
    return "/".join([OBJECT, *map(_escape, path)])


def path_of(name: str) -> Path:
    return tuple(int(one[1:]) if one[:1] == "#" else unquote(one) for one in name.split("/")[1:])


def key_of(path: Path) -> str:
    """By which DCP matches entries."""
    return ".".join(map(str, path))


def _escape(part: str | int) -> str:
    if isinstance(part, int):
        return f"#{part}"
    return _SPECIAL.sub(lambda found: f"%{ord(found[0]):02X}", part)
