"""The reader that a script names, for a folder that either DCP or Shardkeep has saved in."""

import os
from typing import Any, cast

from torch.distributed import checkpoint
from torch.distributed.checkpoint import LoadPlan, LoadPlanner, Metadata
from torch.futures import Future

from shardkeep._dcp.arguments import is_torchs
from shardkeep._dcp.reader import StorageReader


class FileSystemReader(checkpoint.FileSystemReader):
    """torch's class of this name, which here also reads Shardkeep's checkpoints.

    Example:
        metadata = dcp.FileSystemReader("checkpoints/step-100").read_metadata()
    """

    _ours: StorageReader | None = None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        self._ours = None if is_torchs(os.fspath(self.path)) else StorageReader(self.path)
        return self._ours.read_metadata() if self._ours else super().read_metadata(*args, **kwargs)

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        if not self._ours:
            super().set_up_storage_reader(*args, **kwargs)

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return self._reader.prepare_local_plan(plan)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return self._reader.prepare_global_plan(plans)

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        return self._reader.read_data(plan, planner)

    @property
    def _reader(self) -> checkpoint.StorageReader:
        return self._ours or cast(checkpoint.StorageReader, super())
