"""A small job that can run under every engine, and its unsharded twin."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor

import shardkeep
import shardkeep.extend
from ranks import run

STRATEGIES = ["ddp", "zero", "shard_grad_op", "full_shard"]
BATCH = 6  # divides among 1, 2 and 3 ranks


class Net(nn.Module):
    """Its shapes divide unevenly, and its last weight has one row, so some shards are empty."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.first = nn.Linear(5, 7)
        self.dropout = nn.Dropout(dropout)
        self.second = nn.Linear(7, 4)
        self.head = nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.second(self.dropout(self.first(x).tanh())).tanh())


def seeded(make=Net, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return make()


def wrap(model, strategy, mesh=None, **options):
    if strategy == "local":
        return model
    if strategy in ("ddp", "zero"):
        return nn.parallel.DistributedDataParallel(model, **options)
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    options |= {"mesh": mesh, "reshard_after_forward": strategy == "full_shard"}
    for child in model.children():
        if isinstance(child, nn.Linear) and child is not getattr(model, "head", None):
            fully_shard(child, **options)
    return fully_shard(model, **options)


def make_optimizer(model, strategy, kind=torch.optim.AdamW, **options):
    options = {"lr": 0.05} | options
    if strategy == "zero":
        return ZeroRedundancyOptimizer(model.parameters(), kind, **options)
    return kind(model.parameters(), **options)


def batch(step, strategy="local"):
    x = torch.randn(BATCH, 5, generator=torch.Generator().manual_seed(step))
    return x if strategy == "local" else x.chunk(dist.get_world_size())[dist.get_rank()]


class Job:
    def __init__(self, strategy, make=Net, seed=0, optimizer=torch.optim.AdamW, **options):
        self.strategy = strategy
        self.bare = seeded(make, seed)
        self.model = wrap(self.bare, strategy, **options)
        self.optimizer = make_optimizer(self.model, strategy, optimizer)
        self.steps = 0

    def keeper(self, config=None, **more):
        keeper = shardkeep.Keeper(config)
        keeper.track(model=self.model, optimizer=self.optimizer, **more)
        return keeper

    def loss(self):
        x = batch(self.steps, self.strategy)
        return (self.model(x).float() - x.sum(1, keepdim=True)).square().mean()

    def backward(self):
        loss = self.loss()
        loss.backward()
        return loss.item()

    def step(self):
        self.optimizer.zero_grad()
        loss = self.backward()
        self.optimizer.step()
        self.steps += 1
        return loss

    def train(self, steps):
        return [self.step() for _ in range(steps)]

    def held(self):
        """Copies of what this rank holds between steps, found without Shardkeep or a collective."""
        state = getattr(self.optimizer, "optim", self.optimizer).state
        tensors = {}
        for name, parameter in self.bare.named_parameters():
            tensors[f"model/{name}"] = parameter
            for key, value in state.get(parameter, {}).items():
                if isinstance(value, torch.Tensor):
                    tensors[f"optimizer/{name}/{key}"] = value
        return hold(tensors)


def hold(tensors):
    return {
        name: (isinstance(tensor, DTensor), local(tensor).detach().clone())
        for name, tensor in tensors.items()
    }


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def save_in_one_file(path, model, calls=True):
    integration = shardkeep.extend.Integration(lambda is_trial: None)
    with integration.keeper:
        integration.track({"model": model})
        if calls:
            integration.save(lambda folder, callers: None, path, one_file=True)


def stitch(helds):
    """The whole tensors, from what each rank holds."""
    whole = {}
    for name in dict.fromkeys(name for held in helds for name in held):
        parts = [held[name] for held in helds if name in held]
        shards = [tensor for _, tensor in parts]
        whole[name] = torch.cat(shards) if parts[0][0] else shards[0]
    return whole


@functools.cache
def twin(steps, optimizer=torch.optim.AdamW):
    """The state of one process that trained on the joined batches."""
    job = Job("local", optimizer=optimizer)
    job.train(steps)
    return stitch([job.held()])


def under(prefix, tensors):
    prefix += "/"
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def as_bytes(tensor):
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach()).reshape(-1)
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def assert_same(actual, expected):
    """Bit for bit."""
    assert sorted(actual) == sorted(expected)
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert as_bytes(actual[name]) == as_bytes(tensor), name


def assert_near(actual, expected):
    """Within what another order of summing gradients explains; a step moves a weight by 0.05."""
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


class Box:
    """The smallest object with state."""

    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Ema:
    """Sharded like its model. With `in_place` off, every update makes new tensors."""

    def __init__(self, model, in_place=True):
        self.weights = dict(model.named_parameters())
        self.shadow = {name: weight.detach().clone() for name, weight in self.weights.items()}
        self.in_place = in_place

    def update(self):
        for name, weight in self.weights.items():
            if self.in_place:
                self.shadow[name].lerp_(weight.detach(), 0.5)
            else:
                self.shadow[name] = self.shadow[name].lerp(weight.detach(), 0.5)

    def held(self):
        return hold({f"ema/{name}": tensor for name, tensor in self.shadow.items()})

    def state_dict(self):
        return dict(self.shadow)

    def load_state_dict(self, state):
        self.shadow = dict(state)


class Lora(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(5, 400).requires_grad_(False)
        self.lora_a = nn.Linear(5, 3, bias=False)
        self.lora_b = nn.Linear(3, 400, bias=False)

    def forward(self, x):
        return self.base(x) + self.lora_b(self.lora_a(x))


def train_and_save(ranks, strategy, **options):
    def script(rank):
        job = Job(strategy, **options)
        with job.keeper() as keeper:
            job.train(3)
            if rank == 0:
                keeper.save()
            return job.held()

    return stitch(run(ranks, script))


def resume_and_shrink(model, optimizer, last):
    """Up to that step, which rank 0 saves. No weight's gradient depends on another, or on data."""
    with shardkeep.Keeper() as keeper:
        keeper.track(model=model, optimizer=optimizer)
        for _ in range(keeper.load(), last):
            sum(one.square().sum() for one in model.parameters()).backward()
            optimizer.step(), optimizer.zero_grad()
        if dist.get_rank() == 0:
            keeper.save().wait()
