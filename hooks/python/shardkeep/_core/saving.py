import os
import weakref
from ctypes import c_void_p
from pathlib import Path

from shardkeep._ffi.abi import SaveReport, lib
from shardkeep._ffi.calls import check
from shardkeep._ffi.urls import to_path


class Saving:
    """A save that is under way or over. `Keeper.save` makes it.

    Example:
        saving = keeper.save()
        print(saving.wait(), saving.bytes)
    """

    path: Path
    """Where the checkpoint is, once it is committed."""

    def __init__(self, handle: c_void_p) -> None:
        self._handle = handle
        self.path = self._read_path()
        # Not at exit: a script's own exit handler may still wait for it.
        weakref.finalize(self, lib.sk_saving_destroy, handle).atexit = False

    def done(self) -> bool:
        """Whether `wait` would return, or raise, at once.

        Example:
            if saving.done():
                upload(saving.wait())
        """
        return bool(lib.sk_saving_done(self._handle))

    def wait(self, *, local: bool = False) -> Path:
        """Returns the path once the checkpoint is committed and durable.

        With `checkpoint.local_dir`, a later checkpoint may have been committed in its place, and
        `path` is then that one's.

        Args:
            local: If True, it waits only for the commit in `checkpoint.local_dir`, if there is one.

        Raises:
            StorageError: It could not be written.
            RankError: A rank was lost before it had written its part.

        Example:
            path = keeper.save().wait()
        """
        check((lib.sk_saving_wait_locally if local else lib.sk_saving_wait)(self._handle))
        self.path = self._read_path()
        return self.path

    @property
    def bytes(self) -> int | None:
        """The size of all ranks' data files. Like the times, it is None until the commit."""
        return report.bytes if (report := self._report()) else None

    @property
    def blocked_seconds(self) -> float | None:
        """How long `save`, and the next step's wait for the copy, held this rank."""
        return report.blocked_seconds if (report := self._report()) else None

    @property
    def total_seconds(self) -> float | None:
        """The time from this rank's call to the commit."""
        return report.total_seconds if (report := self._report()) else None

    def _read_path(self) -> Path:
        return to_path(os.fsdecode(lib.sk_saving_path(self._handle)))

    def _report(self) -> SaveReport | None:
        report = SaveReport()
        return report if lib.sk_saving_report(self._handle, report) else None

    def __repr__(self) -> str:
        return f"<Saving {self.path}>"
