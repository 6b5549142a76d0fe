import os

import torch

from shardkeep._abi import lib, path_to_c
from shardkeep._calls import check, keep_interrupts
from shardkeep._description import Description
from shardkeep._error import Error
from shardkeep._offer import Offer, make_receiver


def read(path: str | os.PathLike[str], *, rank: int | None = None) -> dict[str, torch.Tensor]:
    """Verifies a checkpoint and returns its tensors, whole, with no process group.

    Names are like "model/head.weight" and "optimizer/head.weight/exp_avg". A run's directory
    stands for its newest checkpoint. With `rank`, the tensors that it had for itself are there too.
    """
    if rank is not None and rank < 0:
        raise Error(f"there is no rank {rank}")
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


def read_object(path: str, name: str) -> tuple[Offer, dict[str, torch.Tensor]]:
    """Likewise for one object that the checkpoint is known to have."""
    found: list[tuple[Offer, dict[str, torch.Tensor]]] = []

    def prepare(offer: Offer) -> Description | None:
        if offer.name != name:
            return None
        destination, whole = offer.allocate_whole()
        found.append((offer, whole))
        return destination

    check(lib.sk_read(path_to_c(path), 0, make_receiver(prepare)))
    return found[-1]
