"""What `shardkeep import` is asked to do."""

from dataclasses import dataclass
from pathlib import Path

from shardkeep.errors import Error


class CallError(Error):
    """The command line is at fault, and not the source."""


@dataclass(frozen=True)
class Request:
    source: Path
    out: Path
    format: str
    object: str
    step: int | None
    allow_pickle: bool
    json: bool
