from collections.abc import Iterable


class Error(Exception):
    """The base of every error that Shardkeep raises."""

    __module__ = "shardkeep"


class NoCheckpointError(Error, FileNotFoundError, ValueError):
    """Scripts start afresh on the last two, which are what the stock classes raise."""


class Preempted(SystemExit):
    """A signal has come, and the job is saved. Unless it is caught, the process exits with 75."""

    __module__ = "shardkeep"

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.code = 75


def list_some(names: Iterable[str]) -> str:
    """For a message."""
    most, ordered = 8, sorted(names)
    more = f" and {len(ordered) - most} more" if len(ordered) > most else ""
    return (", ".join(ordered[:most]) or "none") + more
