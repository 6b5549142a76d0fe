"""A script's state dict, in the flat entries that DCP makes of it."""

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch.distributed.checkpoint import (
    BytesStorageMetadata,
    DefaultLoadPlanner,
    DefaultSavePlanner,
    Metadata,
)
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan

from shardkeep._core.description import Description
from shardkeep._dcp import names
from shardkeep._dcp.stored import whole_tensor
from shardkeep._engines.dtensor import local_of, piece_of
from shardkeep._engines.pieces import Piece, Shard
from shardkeep._ffi.abi import Flag, Kind, Spread
from shardkeep._tracked.trees import add_tree
from shardkeep._tree import Context

# Ranks may differ in a plain tensor up to this size, as in an RNG state or batch-norm statistics.
# A larger one is taken for a weight, whose writing they share.
_MOST_LOCAL_BYTES = 256 << 10


class Entries:
    def __init__(
        self, state: dict[str, Any], planner: DefaultSavePlanner | DefaultLoadPlanner
    ) -> None:
        planner.set_up_planner(state)
        self._state = state
        self.live: dict[str, Any] = planner.state_dict
        self.paths: dict[str, names.Path] = planner.mappings

    def describe(self, are_all_local: bool) -> Description:
        description = no_entries()
        for key, live in self.live.items():
            name = names.name_of(self.paths[key])
            if not is_dense(live):
                add_tree(description, name, live, Spread.LOCAL, Context())
                continue
            for piece in self.pieces_of(key):
                is_local = are_all_local or piece.local.nbytes <= _MOST_LOCAL_BYTES
                description.add_piece(name, piece, Spread.LOCAL if is_local else Spread.REPLICATED)
        return description

    def pieces_of(self, key: str) -> list[Piece]:
        tensor = self.live[key]
        if not _describes_itself(local_of(tensor)):
            return [piece_of(key, tensor)]
        reader = DefaultSavePlanner()
        reader.state_dict = {key: tensor}
        return [
            Piece(
                reader.lookup_object(item.index),
                Shard(tuple(data.size), tuple(data.chunk.offsets), finds_replicas=True),
            )
            for item in create_default_local_save_plan(reader.state_dict, False).items
            if (data := item.tensor_data)
        ]

    def fold(self, stored: Container[str]) -> None:
        """Makes one entry of a dict or a list of plain values where one value is stored.

        A `best` may have been None at the save, and a history empty.
        """
        for key, live in list(self.live.items()):
            if key in stored or isinstance(live, torch.Tensor):
                continue
            above = (self.paths[key][:length] for length in range(1, len(self.paths[key])))
            if path := next((one for one in above if names.key_of(one) in stored), None):
                del self.live[key]
                self.live[names.key_of(path)], self.paths[names.key_of(path)] = None, path

    def replace(self, key: str, value: Any) -> None:
        """In the script's own containers, under their own keys, which need not be strings."""
        holder: Any = self._state
        *outer, last = self.paths[key]
        for part in outer:
            holder = holder[_own_key(holder, part)]
        holder[_own_key(holder, last)] = value

    def metadata(self) -> Metadata:
        """Of this rank's entries."""
        entries = {
            key: whole_tensor(live.dtype, getattr(live, "global_shape", live.size()))
            if is_dense(live)
            else BytesStorageMetadata()
            for key, live in self.live.items()
        }
        return Metadata(entries, self.paths)


def no_entries() -> Description:
    flags = Flag.SPLIT | Flag.SHARDED | Flag.UNWRAPPED
    return Description(names.OBJECT, Kind.OTHER, "dtensor", flags)


def is_dense(value: object) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    return _describes_itself(value) or (value.layout == torch.strided and not value.is_quantized)


def _describes_itself(tensor: torch.Tensor) -> bool:
    """To DCP, as ShardedTensor does."""
    signs = "__create_write_items__", "local_shards", "global_offsets"
    return any(hasattr(tensor, sign) for sign in signs)


def _own_key(holder: Any, part: str | int) -> Any:
    if isinstance(holder, Mapping) and part not in holder:
        return next(key for key in holder if str(key) == part)
    return part
