"""The process groups that strategies ask for."""

import weakref
from typing import Any

import torch
import torch.distributed as dist


class Groups:
    """Each live model has a set of its own, since ranks that skip units interleave the collectives
    of two models differently. A set goes to a later model once no rank uses it."""

    def __init__(self) -> None:
        self._sets: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._made: dict[tuple[int, ...], Any] = {}

    def claim(self, user: object, shapes: list[tuple[int, int]], device: torch.device) -> list[Any]:
        """On all ranks. One group for each size and stride."""
        free_from = torch.tensor(max(self._sets.values(), default=-1) + 1, device=device)
        # This also shows a keeper where a rank waits, which the making of a group would not.
        if dist.is_initialized():
            dist.all_reduce(free_from, dist.ReduceOp.MAX)
        self._sets[user] = int(free_from)
        keys = [(int(free_from), number, *shape) for number, shape in enumerate(shapes)]
        for key, shape in zip(keys, shapes, strict=True):
            if key not in self._made:
                self._made[key] = _make(*shape, device)
        return [self._made[key] for key in keys]


def _make(size: int, stride: int, device: torch.device) -> Any:
    if size == 1:
        # Made without the default group, which a lone process may not have.
        return dist.ProcessGroupGloo(dist.HashStore(), 0, 1)
    ranks = torch.arange(dist.get_world_size(), device="cpu")
    members = ranks.view(-1, size, stride).mT.reshape(-1, size).tolist()
    world: Any = dist.group.WORLD
    scripts_timeout = world._get_backend(device).options._timeout
    return dist.new_subgroups_by_enumeration(members, scripts_timeout)[0]
