"""A job whose state says which step it is of, so that any mixture of two shows."""

import torch
import torch.distributed as dist
from torch import nn

import shardkeep


class Counting:
    """Each rank holds a range of `weight`, whose elements count up from the step."""

    def __init__(self, mib=0.25, frozen_mib=0, control=None, **checkpoint):
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.model, self.size = nn.Module(), int(mib * 2**17)
        self.model.weight = nn.Parameter(
            torch.arange(self.size).double().chunk(ranks)[rank].clone()
        )
        self.start = self.model.weight.detach().clone()
        if ranks > 1:
            shardkeep.declare_shard(self.model.weight, (self.size,), (int(self.start[0]),))
        if frozen_mib:
            self.model.base = nn.Parameter(torch.arange(frozen_mib * 2**17).double(), False)
        self.optimizer = torch.optim.SGD([self.model.weight], lr=1.0)
        self.keeper = shardkeep.Keeper({"checkpoint": checkpoint, "control": control or {}})
        self.keeper.track(model=self.model, optimizer=self.optimizer)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.keeper.__exit__(*exception)

    def step(self):
        if dist.is_initialized():
            dist.barrier()
        self.model.weight.grad = torch.full_like(self.start, -1)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.keeper.mark()

    def load(self, path=None):
        step = self.keeper.load(path)
        assert torch.equal(self.model.weight, self.start + step)
        return step


def step_in(path):
    weight = shardkeep.read(path)["model/weight"]
    assert torch.equal(weight, torch.arange(len(weight)) + weight[0])
    return int(weight[0])
