"""torch.distributed.checkpoint, with checkpoints that are whole or absent, and verified.

Any other name of that module is an attribute of this one too. Each error is also a
`CheckpointException`.
"""

import os
import threading
from concurrent.futures import Future
from typing import Any

import torch.distributed as dist
from torch.distributed import checkpoint
from torch.distributed.checkpoint import LoadPlanner, Metadata, SavePlanner, StorageWriter
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.stateful import Stateful

from shardkeep._core.description import Description
from shardkeep._core.saving import Saving
from shardkeep._dcp import arguments
from shardkeep._dcp.entries import Entries
from shardkeep._dcp.failures import also_of_dcp, raising_as_dcp
from shardkeep._dcp.folder_reader import FileSystemReader
from shardkeep._dcp.newer_types import AsyncCheckpointerType, AsyncSaveResponse
from shardkeep._dcp.reader import StorageReader
from shardkeep._dcp.saver import saver_of
from shardkeep.errors import Error, NoCheckpointError, RefusedError

__all__ = ["FileSystemReader", "StorageReader", "async_save", "load", "save"]


def save(
    state_dict: dict[str, Any],
    *,
    checkpoint_id: str | os.PathLike[str] | None = None,
    storage_writer: StorageWriter | None = None,
    planner: SavePlanner | None = None,
    process_group: dist.ProcessGroup | None = None,
    no_dist: bool = False,
    use_collectives: bool = True,
) -> Metadata:
    """Saves a state dict, and returns once the checkpoint is committed. On all ranks.

    Args:
        state_dict: Tensors, DTensors and other values in nested dicts and lists. An item at the top
            may also be a `Stateful`.
        checkpoint_id: A folder or a URL.
        storage_writer: A `FileSystemWriter`, for its path.
        planner: A `DefaultSavePlanner`, whose options change nothing.
        process_group: The ranks that call. It may have any backend.
        no_dist: If True, this process saves alone.
        use_collectives: If False, the ranks may differ in plain tensors of any size.

    Returns:
        The keys, dtypes and shapes of this rank's entries.

    Raises:
        RefusedError: An argument cannot be honoured, or a value cannot be saved without pickle.
        RankError: Another rank has failed, or the ranks differ in a large plain tensor.
        StorageError: The checkpoint cannot be written.

    Example:
        dcp.save({"model": model.state_dict()}, checkpoint_id="checkpoints/step-100")
    """
    with raising_as_dcp():
        arguments.check_for_a_save(storage_writer, planner)
        path = arguments.path_of(checkpoint_id, storage_writer)
        saving, metadata = _begin(state_dict, path, process_group, no_dist, use_collectives)
        saving.wait()
    return metadata


def async_save(
    state_dict: dict[str, Any],
    *,
    checkpoint_id: str | os.PathLike[str] | None = None,
    storage_writer: StorageWriter | None = None,
    planner: SavePlanner | None = None,
    process_group: dist.ProcessGroup | None = None,
    async_checkpointer_type: AsyncCheckpointerType = AsyncCheckpointerType.THREAD,
    async_stager: AsyncStager | None = None,
    no_dist: bool = False,
    use_collectives: bool = True,
) -> Future[Metadata] | AsyncSaveResponse:
    """Like `save`, but returns once the state is copied. The rest issues no collective.

    Args:
        state_dict: As for `save`.
        checkpoint_id: As for `save`.
        storage_writer: As for `save`.
        planner: As for `save`.
        process_group: As for `save`. It may be the one that trains.
        async_checkpointer_type: It changes nothing, since the writing runs no Python.
        async_stager: One of torch's own, which is not used.
        no_dist: As for `save`.
        use_collectives: As for `save`.

    Returns:
        A future that is done at the commit. With a stager that stages in the background, it is the
        `upload_completion` of an `AsyncSaveResponse`.

    Example:
        future = dcp.async_save({"model": model.state_dict()}, checkpoint_id="checkpoints/step-100")
        train_one_step(100)
        future.result()
    """
    with raising_as_dcp():
        arguments.check_for_a_save(storage_writer, planner, async_stager)
        path = arguments.path_of(checkpoint_id, storage_writer)
        saving, metadata = _begin(state_dict, path, process_group, no_dist, use_collectives)
    committed: Future[Any] = Future()
    committed.set_running_or_notify_cancel()

    def wait() -> None:
        try:
            saving.wait()
        except Error as error:
            return committed.set_exception(also_of_dcp(error))
        return committed.set_result(metadata)

    threading.Thread(target=wait, name="shardkeep-dcp").start()
    if arguments.stages_in_background(async_stager):
        copied: Future[None] = Future()
        copied.set_result(None)
        return AsyncSaveResponse(copied, committed)
    return committed


def load(
    state_dict: dict[str, Any],
    *,
    checkpoint_id: str | os.PathLike[str] | None = None,
    storage_reader: checkpoint.StorageReader | None = None,
    planner: LoadPlanner | None = None,
    process_group: dist.ProcessGroup | None = None,
    no_dist: bool = False,
) -> None:
    """Loads into a state dict, in place and on any layout. On all ranks.

    Args:
        state_dict: As for `save`. Only its entries are read, and tensors are cast to its dtypes.
        checkpoint_id: The folder or URL of a checkpoint, be it Shardkeep's or DCP's own. A run's
            directory stands for the newest whole checkpoint in it.
        storage_reader: A `FileSystemReader`, for its path. With any other, DCP makes the load.
        planner: Any. With one that is no `DefaultLoadPlanner`, DCP makes the load, through
            `StorageReader`.
        process_group: The ranks that call.
        no_dist: If True, this process loads alone.

    Raises:
        NoCheckpointError: There is none.
        DamagedError: It is not whole. Nothing is overwritten.
        MismatchError: It lacks an entry, or has another shape. Nothing is overwritten.

    Example:
        dcp.load({"model": model}, checkpoint_id="checkpoints/step-100")
    """

    def leave_to_dcp(**source: Any) -> None:
        source |= {"no_dist": True} if no_dist else {}  # which torch 2.6 does not take
        checkpoint.load(state_dict, planner=planner, process_group=process_group, **source)

    given = {"checkpoint_id": checkpoint_id, "storage_reader": storage_reader}
    only_name_a_path = checkpoint.FileSystemReader, FileSystemReader, StorageReader
    if storage_reader and type(storage_reader) not in only_name_a_path:
        return leave_to_dcp(**given)
    with raising_as_dcp():
        path = arguments.path_of(checkpoint_id, storage_reader)
        saver = saver_of(process_group, no_dist)
        if saver.ask_rank_0(lambda: arguments.is_torchs(path)):
            return leave_to_dcp(checkpoint_id=path)
        try:
            found = saver.find(path)
        except (NoCheckpointError, RefusedError):  # the second for a URL that no store serves
            if saver.ask_rank_0(lambda: arguments.is_torchs_url(path)):
                return leave_to_dcp(checkpoint_id=path)
            raise
        if not found or (planner and type(planner) is not checkpoint.DefaultLoadPlanner):
            return leave_to_dcp(storage_reader=StorageReader(path))
        states: dict[str, Any] = {}

        def take() -> Entries:
            states.update(_states_of(state_dict))
            return Entries(states, checkpoint.DefaultLoadPlanner())

        saver.load(found, saver.together(path, take), getattr(planner, "allow_partial_load", False))
    for key, state in states.items():
        if isinstance(state_dict[key], Stateful):
            state_dict[key].load_state_dict(state)
        else:
            state_dict[key] = state
    return None


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module 'shardkeep.dcp' has no attribute {name!r}")
    return getattr(checkpoint, name)


def _begin(
    state_dict: dict[str, Any],
    path: str,
    group: dist.ProcessGroup | None,
    no_dist: bool,
    use_collectives: bool,
) -> tuple[Saving, Metadata]:
    metadata: list[Metadata] = []

    def describe() -> Description:
        entries = Entries(_states_of(state_dict), checkpoint.DefaultSavePlanner())
        metadata.append(entries.metadata())
        return entries.describe(are_all_local=not use_collectives)

    return saver_of(group, no_dist).save(path, describe), metadata[0]


def _states_of(state_dict: dict[str, Any]) -> dict[str, Any]:
    """In the same order on all ranks, since a state_dict() may issue collectives."""
    items = sorted(state_dict.items(), key=lambda item: str(item[0]))
    return {key: one.state_dict() if isinstance(one, Stateful) else one for key, one in items}
