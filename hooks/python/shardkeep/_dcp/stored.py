"""What a checkpoint offers, in the entries that DCP would have made of the same state."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.distributed.checkpoint import ChunkStorageMetadata, TensorStorageMetadata
from torch.distributed.checkpoint.metadata import TensorProperties

from shardkeep._core import subclasses
from shardkeep._core.description import Description
from shardkeep._core.offer import Offer
from shardkeep._dcp import names
from shardkeep._engines.pieces import Piece
from shardkeep._ffi.abi import Kind
from shardkeep._tracked.trees import Reader
from shardkeep._tree import Context, pairs_in


@dataclass(frozen=True)
class Entry:
    path: names.Path
    node: Any

    @property
    def tensor(self) -> str | None:
        """Its name, if the entry is one."""
        return self.node.get("$tensor") if isinstance(self.node, dict) else None


class Destination:
    """Where the entries of one offer go."""

    def __init__(self, offer: Offer) -> None:
        self.description = Description(offer.name, offer.kind, "dtensor")
        self._offer = offer
        self._values = Reader(offer, self.description)
        self._afterwards: list[Callable[[], object]] = []

    def add_piece(self, name: str, piece: Piece) -> None:
        """It is cast, as by `copy_`."""
        stored, local = self._offer.tensor(name), piece.local.detach()
        is_alike = replace(stored, shape=local.shape).fits(local)
        if is_alike or (stored.outline and subclasses.is_subclass(local)):
            self.description.add_piece(name, piece)
        elif stored.outline:
            self.description.add_tensor(name, whole := stored.allocate(local))
            self._afterwards.append(lambda: local.copy_(piece.cut(whole)))
        else:
            plain = torch.empty(local.shape, dtype=stored.dtype, device=local.device)
            self.description.add_piece(name, Piece(plain, piece.shard))
            self._afterwards.append(lambda: local.copy_(plain))

    def add_value(self, entry: Entry, live: Any, put: Callable[[Any], None]) -> None:
        value = self._values.prepare_node(entry.node, live, Context())
        self._afterwards.append(lambda: put(value()))

    def finish(self) -> None:
        for action in self._afterwards:
            action()


def entries_of(offer: Offer) -> dict[str, Entry]:
    """Those of a Keeper's model and optimizer are as `get_state_dict` gives them."""
    entries = (
        Entry(path, node) for root, tree in _trees_of(offer) for path, node in _walk(root, tree)
    )
    return {names.key_of(one.path): one for one in entries}


def whole_tensor(dtype: torch.dtype, shape: Sequence[int]) -> TensorStorageMetadata:
    chunk = ChunkStorageMetadata(torch.Size([0] * len(shape)), torch.Size(shape))
    return TensorStorageMetadata(TensorProperties(dtype), chunk.sizes, [chunk])


def _trees_of(offer: Offer) -> Iterator[tuple[names.Path, Any]]:
    is_of_dcp = offer.name == names.OBJECT and offer.name not in offer.values
    is_of_dcp = is_of_dcp and offer.kind == Kind.OTHER
    trees = {
        name: {"$tensor": name}
        for name in (*offer.tensors, *offer.aliases)
        if not any(outer in offer.values for outer in _names_above(name))
    }
    for name, tree in (trees | offer.values).items():
        key = name.partition("/")[2]
        if name.startswith("@") or "/@" in name:
            continue
        if is_of_dcp:
            yield names.path_of(name), tree
        elif offer.kind != Kind.OPTIMIZER:
            yield (offer.name, key) if key else (offer.name,), tree
        elif key:
            yield (offer.name, "state", key), tree
        else:
            yield (offer.name, "param_groups"), dict(pairs_in(tree) or ())["param_groups"]


def _names_above(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition("/")[0]


def _walk(path: names.Path, node: Any) -> Iterator[tuple[names.Path, Any]]:
    if (pairs := pairs_in(node)) is not None:
        for key, item in pairs:
            yield from _walk((*path, str(key)), item)
    elif isinstance(node, list) and _is_opened(node):
        for index, item in enumerate(node):
            yield from _walk((*path, index), item)
    else:
        yield path, node


def _is_opened(node: Any) -> bool:
    """DCP keeps a list whole, unless it has a mapping or a tensor at some depth."""
    if isinstance(node, list):
        return any(map(_is_opened, node))
    return isinstance(node, dict) and ("$tensor" in node or pairs_in(node) is not None)
