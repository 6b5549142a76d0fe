import os
from collections.abc import Callable

import torch

from shardkeep._compat.interrupts import keep_interrupts
from shardkeep._core.description import Description
from shardkeep._core.offer import Offer, make_receiver
from shardkeep._ffi.abi import RECEIVER_READS_PART, lib, path_to_c
from shardkeep._ffi.calls import check
from shardkeep.errors import RefusedError


def read(path: str | os.PathLike[str], *, rank: int | None = None) -> dict[str, torch.Tensor]:
    """Verifies a checkpoint and returns its tensors, whole, with no process group.

    Args:
        path: A checkpoint, or a run's directory for its newest.
        rank: Adds the tensors that this rank had for itself.

    Returns:
        Tensors under names like "model/head.weight" and "optimizer/head.weight/exp_avg".

    Raises:
        NoCheckpointError: There is none.
        DamagedError: It is not whole. Unlike a load, this does not turn to an older one.

    Example:
        weight = shardkeep.read("checkpoints")["model/head.weight"]
    """
    if rank is not None and rank < 0:
        raise RefusedError(f"there is no rank {rank}; give a number from 0")
    keep_interrupts()
    tensors: dict[str, torch.Tensor] = {}

    def prepare(offer: Offer) -> Description | None:
        if offer.name.startswith("@"):
            return None
        destination, whole = offer.allocate_whole()
        tensors.update(whole)
        return destination

    receiver = make_receiver(prepare, begin_again=tensors.clear)
    check(lib.sk_read(path_to_c(path), -1 if rank is None else rank, receiver))
    return tensors


def read_part(
    path: str | os.PathLike[str],
    rank: int | None,
    prepare: Callable[[Offer], Description | None],
    begin_again: Callable[[], None] = lambda: None,
) -> None:
    """Verifies only the files that have what `prepare` asks for."""
    keep_interrupts()
    receiver = make_receiver(prepare, begin_again=begin_again)
    receiver.flags = RECEIVER_READS_PART
    check(lib.sk_read(path_to_c(path), -1 if rank is None else rank, receiver))


def read_object(path: str, name: str) -> tuple[Offer, dict[str, torch.Tensor]]:
    """Likewise for one object that the checkpoint is known to have."""
    found: list[tuple[Offer, dict[str, torch.Tensor]]] = []

    def prepare(offer: Offer) -> Description | None:
        if offer.name != name:
            return None
        destination, whole = offer.allocate_whole()
        found.append((offer, whole))
        return destination

    read_part(path, 0, prepare)
    return found[-1]
