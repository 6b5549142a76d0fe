"""A folder of torch.distributed.checkpoint."""

import io
import math
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import (
    DefaultLoadPlanner,
    FileSystemReader,
    LoadPlan,
    Metadata,
    ReadItem,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType

from shardkeep._compat import heap
from shardkeep._importers import nesting, progress, unpickling
from shardkeep._importers.contents import Contents
from shardkeep._importers.reading import Reading, member_of
from shardkeep.errors import Error

_METADATA = ".metadata"
_LEAST_TRIMMED_BYTES = 1 << 20


def read(folder: Path, reading: Reading) -> Contents:
    return nesting.find_objects(read_tree(folder, reading), is_flattened=True)


def read_tree(folder: Path, reading: Reading) -> dict[str, Any]:
    """The dict that was saved, with whole tensors."""
    metadata = _read_metadata(folder, reading)
    _check_files(folder, metadata)
    planner, reader = _Planner(folder, reading), FileSystemReader(folder)
    reader.set_up_storage_reader(metadata, True)

    def read_entry(key: str) -> None:
        stored = metadata.state_dict_metadata[key]
        if isinstance(stored, TensorStorageMetadata):
            items = _tensor_items(folder, key, stored)
            planner.entries[key] = reading.allocate(stored.size, stored.properties.dtype)
        else:
            items = [_item(LoadItemType.BYTE_IO, MetadataIndex(key), torch.Size(), torch.Size())]
        try:
            reader.read_data(LoadPlan(items), planner).wait()
        except Error:
            raise
        except Exception as error:
            raise unpickling.unreadable(f"{key} in {folder}", error) from error
        # glibc would keep the freed shards, in holes that add up over a large checkpoint.
        if getattr(planner.entries[key], "nbytes", 0) >= _LEAST_TRIMMED_BYTES:
            heap.trim()

    progress.each(f"reading {folder.name}", metadata.state_dict_metadata, read_entry)
    # The paths are in the script's order, and the entries in that of the ranks that wrote them.
    paths = metadata.planner_data or {}
    paths = paths | {key: (key,) for key in planner.entries if key not in paths}
    entries = {key: planner.entries[key] for key in paths if key in planner.entries}
    return unflatten_state_dict(entries, paths)


class _Planner(DefaultLoadPlanner):
    """The default one unpickles whatever is not a tensor, with no restriction."""

    def __init__(self, folder: Path, reading: Reading) -> None:
        super().__init__()
        self._folder, self._reading = folder, reading
        self.entries: dict[str, Any] = {}

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        key = read_item.dest_index.fqn
        label = f"{key} in {self._folder}"
        self.entries[key] = unpickling.load(value, label, self._reading.allow_pickle)

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        tensor: torch.Tensor = self.entries[index.fqn]
        return tensor


def _read_metadata(folder: Path, reading: Reading) -> Metadata:
    if (folder / _METADATA).is_file():
        return unpickling.load_dcp_metadata(folder / _METADATA, reading.allow_pickle)
    if any(folder.glob(f"__*{_METADATA}")):
        raise Error(
            f"{folder} was saved with use_collectives=False, and does not say how many ranks it "
            "needs; load it with DCP and save it again"
        )
    raise Error(
        f"{folder / _METADATA} is missing; DCP writes it last, so the save did not finish; import "
        "an earlier checkpoint"
    )


def _check_files(folder: Path, metadata: Metadata) -> None:
    ends: dict[str, int] = {}
    for place in metadata.storage_data.values():
        name = place.relative_path
        ends[name] = max(ends.get(name, 0), place.offset + place.length)
    for name, end in ends.items():
        size = member_of(folder, name, _METADATA).stat().st_size
        if size < end:
            raise Error(
                f"{folder / name} is cut short: it has {size} of {end} bytes. Copy it again, or "
                "import an earlier checkpoint"
            )


def _tensor_items(folder: Path, key: str, stored: TensorStorageMetadata) -> list[ReadItem]:
    chunks = {tuple(one.offsets): one for one in stored.chunks if 0 not in one.sizes}.values()
    covered = sum(math.prod(chunk.sizes) for chunk in chunks)
    if covered != math.prod(stored.size):
        raise Error(f"{folder} has {covered} of the {math.prod(stored.size)} elements of {key}")
    return [
        _item(LoadItemType.TENSOR, MetadataIndex(key, one.offsets), one.offsets, one.sizes)
        for one in chunks
    ]


def _item(
    kind: LoadItemType, index: MetadataIndex, offsets: torch.Size, sizes: torch.Size
) -> ReadItem:
    return ReadItem(
        type=kind,
        dest_index=index,
        dest_offsets=offsets,
        storage_index=index,
        storage_offsets=torch.Size([0] * len(sizes)),
        lengths=sizes,
    )
