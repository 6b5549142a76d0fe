"""Lets DCP's own `load` read a checkpoint."""

import functools
import io
import os
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import checkpoint
from torch.distributed.checkpoint import LoadPlan, LoadPlanner, Metadata, ReadItem
from torch.futures import Future

from shardkeep._core.description import Description
from shardkeep._core.offer import Offer
from shardkeep._core.read import read_part
from shardkeep._dcp.stored import Destination, Entry, entries_of, whole_tensor
from shardkeep._engines.pieces import Piece, Shard
from shardkeep.errors import StorageError

StrPath = str | os.PathLike[str]


class StorageReader(checkpoint.StorageReader):
    """Lets `torch.distributed.checkpoint.load` read any of Shardkeep's checkpoints.

    Each rank verifies the files that it reads from. The entries of a Keeper's checkpoint are under
    the tracked names, and those of a model and an optimizer are as `get_state_dict` gives them.

    Args:
        path: A checkpoint, or a run's directory for its newest.

    Example:
        state = {"model": model.state_dict()}
        torch.distributed.checkpoint.load(state, storage_reader=StorageReader("checkpoints"))
    """

    def __init__(self, path: StrPath) -> None:
        self.path = path
        self._id = ""
        self._rank: int | None = None  # whose own state is read
        self._entries: dict[str, dict[str, Entry]] = {}  # by object and key

    def reset(self, checkpoint_id: StrPath | None = None) -> None:
        self.path = checkpoint_id or self.path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: StrPath) -> bool:
        return isinstance(checkpoint_id, str | os.PathLike)

    def read_metadata(self) -> Metadata:
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        offers = self._look(None)
        if offers[0].ranks == ranks:
            offers = self._look(rank)
        self._id = offers[0].id
        self._entries = {offer.name: entries_of(offer) for offer in offers}
        metadata = Metadata({}, {})
        for offer in offers:
            for key, entry in self._entries[offer.name].items():
                stored = entry.tensor and offer.tensor(entry.tensor)
                metadata.planner_data[key] = entry.path
                metadata.state_dict_metadata[key] = (
                    whole_tensor(stored.dtype, stored.shape)
                    if stored
                    else checkpoint.BytesStorageMetadata()
                )
        return metadata

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return replace(plan, storage_data=self._id)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        for plan in plans:
            self._check_is_same(plan.storage_data)
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        destinations: list[Destination] = []
        targets: list[tuple[ReadItem, torch.Tensor]] = []

        def prepare(offer: Offer) -> Description:
            self._check_is_same(offer.id)
            destinations.append(destination := Destination(offer))
            for item in plan.items:
                if not (entry := self._entries[offer.name].get(item.storage_index.fqn)):
                    continue
                if entry.tensor:
                    targets.append((item, target := planner.resolve_tensor(item)))
                    shard = Shard(offer.tensor(entry.tensor).shape, tuple(item.storage_offsets))
                    destination.add_piece(entry.tensor, Piece(target, shard))
                else:
                    live = getattr(planner, "state_dict", {}).get(item.dest_index.fqn)
                    destination.add_value(entry, live, functools.partial(_hand, planner, item))
            return destination.description

        read_part(self.path, self._rank, prepare)
        for destination in destinations:
            destination.finish()
        for item, target in targets:
            planner.commit_tensor(item, target)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _look(self, rank: int | None) -> list[Offer]:
        offers: list[Offer] = []
        read_part(self.path, rank, offers.append, offers.clear)
        self._rank = rank
        return offers

    def _check_is_same(self, id_of_save: str) -> None:
        if id_of_save != self._id:
            raise StorageError(f"{self.path} has got a newer checkpoint meanwhile; load it again")


def _hand(planner: LoadPlanner, item: ReadItem, value: Any) -> None:
    """A planner takes a value only as a pickle."""
    pickled = io.BytesIO()
    torch.save(value, pickled)
    pickled.seek(0)
    planner.load_bytes(item, pickled)
