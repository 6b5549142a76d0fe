"""What Shardkeep raises. Each of these is also an attribute of `shardkeep`.

Example:
    try:
        keeper.load("checkpoints/best")
    except shardkeep.NoCheckpointError:
        print("starting afresh")
    except shardkeep.MismatchError:
        keeper.load("checkpoints/best", only=["model"])
"""

__all__ = [
    "ConfigError",
    "DamagedError",
    "Error",
    "MismatchError",
    "NoCheckpointError",
    "PluginError",
    "Preempted",
    "RankError",
    "RefusedError",
    "StorageError",
]


class Error(Exception):
    """The base of every error that Shardkeep raises.

    One of just this class reports an exception in your own code, or a fault in Shardkeep.
    """

    __module__ = "shardkeep"


class RefusedError(Error):
    """An argument or the time of the call is wrong, or the state cannot be saved exactly.

    Change the script as the message says.
    """


class ConfigError(Error):
    """The configuration has a mistake, or contradicts the engine."""


class PluginError(Error):
    """A strategy plugin is missing or broken."""


class NoCheckpointError(Error, FileNotFoundError, ValueError):
    """There is no checkpoint at the path.

    It is also a FileNotFoundError and a ValueError, which is what Accelerate and Trainer raise.
    """


class DamagedError(Error):
    """A file of the checkpoint is missing, cut short or altered. Load an older one."""


class MismatchError(Error):
    """The checkpoint is whole, but does not fit the tracked objects or this version.

    You can load a part of it, with `only`.
    """


class RankError(Error):
    """Another rank is lost or late, or the ranks disagree. Exit, and restart the job."""


class StorageError(Error):
    """The storage has refused, as when the disk is full. Make room, and save again."""


class Preempted(SystemExit):
    """A signal has come, and the job is saved. Unless it is caught, the process exits with 75."""

    __module__ = "shardkeep"

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.code = 75
