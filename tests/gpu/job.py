"""A small job whose steps never wait for the device, and its twin in one process on the CPU."""

import contextlib
import functools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardkeep
from sharded import BATCH, Block, Net, assert_matches, config_for
from training import seeded, under

MOST_STEPS = 8
LAG_SECONDS = 0.02  # more than the host takes for a step of this model


class Job:
    def __init__(self, model, share, device=None, **adam):
        self.model, self.device, self.steps = model, device, 0
        self.optimizer = torch.optim.AdamW(
            model.parameters(), lr=0.003, eps=1e-3, weight_decay=0.5, **adam
        )
        batches = torch.randn(MOST_STEPS, BATCH, 5, generator=torch.Generator().manual_seed(0))
        # All at once, since a copy from pageable memory waits for the stream.
        self._batches = share(batches).to(device.type if device else "cpu")

    def train(self, steps, step_optimizer=None, keeps_gradients=False):
        """Returns the losses, which stay on the device."""
        losses = []
        for _ in range(steps):
            x = self._batches[self.steps]
            loss = (self.model(x) - x.sum(1, keepdim=True).sin()).square().mean()
            loss.backward()
            if self.device:
                self.device.delay(LAG_SECONDS)
            (step_optimizer or self.optimizer.step)()
            self.optimizer.zero_grad(set_to_none=not keeps_gradients)
            self.steps += 1
            losses.append(loss.detach())
        return losses


@contextlib.contextmanager
def open_job(device, engine="FSDP2", config=None, dropout=0.0, **adam):
    """Gives a keeper and the job that it tracks. An engine in lower case is a strategy of ours."""
    model = seeded(functools.partial(Net, dropout)).to(device.type)
    is_ours = engine.islower()
    with shardkeep.Keeper((config_for(engine) if is_ours else {}) | (config or {})) as keeper:
        if is_ours:
            keeper.shard(model, [Block])
        elif engine == "DDP":
            model = torch.nn.parallel.DistributedDataParallel(model)
        else:
            mesh = _mesh_for(engine, device)
            for unit in (*model.blocks, model):
                fully_shard(unit, mesh=mesh)
        job = Job(model, _own_share, device, **adam)
        keeper.track(model=model, optimizer=job.optimizer)
        yield keeper, job


def _mesh_for(engine, device):
    if engine == "HSDP":
        return init_device_mesh(device.type, (2, 2), mesh_dim_names=("replicate", "shard"))
    # A mesh of its own making would use NCCL, whatever the default group has.
    return DeviceMesh.from_group(dist.group.WORLD, device.type)


def _own_share(batches):
    return batches.chunk(dist.get_world_size(), 1)[dist.get_rank()]


def twin(steps):
    """The weights after as many steps."""
    job = Job(seeded(Net), lambda batches: batches)
    job.train(steps)
    return job.model.state_dict()


def assert_saved(saving, weights, name="model"):
    """On the rank that has a `saving`."""
    if saving:
        assert_matches(under(name, shardkeep.read(saving.wait())), weights)
