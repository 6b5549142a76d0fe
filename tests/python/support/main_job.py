"""Saves from one rank of two under FSDP2, and resumes on three under DDP. It needs only torch."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardkeep
from ranks import run


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1))


def take_step(model, optimizer, step, rank=0, ranks=1):
    inputs = torch.randn(12, 5, generator=torch.Generator().manual_seed(step))
    model(inputs.chunk(ranks)[rank]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def train(wrap, first, last):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    model = wrap(make_model())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    with shardkeep.Keeper() as keeper:
        keeper.track(model=model, optimizer=optimizer)
        assert keeper.load() == first
        for step in range(first, last):
            take_step(model, optimizer, step, rank, ranks)
        if rank == 0:
            keeper.save().wait()
            keeper.export("model", "exported")


twin = make_model()
twin_optimizer = torch.optim.SGD(twin.parameters(), 0.1, momentum=0.9)
run(2, lambda _: train(lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (2,))), 0, 3))
run(3, lambda _: train(nn.parallel.DistributedDataParallel, 3, 6))
for step in range(6):
    take_step(twin, twin_optimizer, step)
saved = shardkeep.read("checkpoints")
torch.testing.assert_close(
    {key: saved[f"model/{key}"] for key in twin.state_dict()}, twin.state_dict()
)
print(shardkeep.__file__)
