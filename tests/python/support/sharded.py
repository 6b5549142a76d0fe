"""The job that our own strategies are tested on. tests/libtorch/support.h has the same."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn

from ranks import BUILD

BATCH = 12
SAMPLES = BUILD / "installed/plugins"
STRATEGIES = [
    *("ddp", "zero 1", "zero 2", "zero 3", "zero 1 parameters", "zero 3 parameters"),
    *("shard_grad_op", "full_shard"),
]


def config_for(strategy, **more):
    name, *values = strategy.split()
    options = dict(zip(("stage", "split"), [*map(int, values[:1]), *values[1:]], strict=False))
    return {"strategy": {"name": name, "options": options, **more}}


def sample_config(name, **options):
    return config_for(name, plugin_dirs=[SAMPLES], options=options)


def own_config(name, **options):
    """For a plugin of the tests' own."""
    return config_for(name, plugin_dirs=[BUILD / "test_strategies"], options=options)


class Block(nn.Module):
    def __init__(self, width=7):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(width),
            nn.Linear(width, 45),
            nn.Linear(45, width),
        )

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.dropout = nn.Linear(5, 7), nn.Dropout(dropout)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(7, 1)

    def forward(self, x):
        x = self.dropout(self.embed(x))
        for block in self.blocks:
            x = self.run(block, x)
        return self.head(x)

    def run(self, block, x):
        return block(x)


def loss_of(model, step, alone=False):
    x = torch.randn(BATCH, 5, generator=torch.Generator().manual_seed(step))
    x = x if alone else x.chunk(dist.get_world_size())[dist.get_rank()]
    output = model(x).float()
    return (output - x.sum(1, keepdim=True).sin().to(output.device)).square().mean()


def make_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=0.003, eps=1e-3, weight_decay=0.5)


def train(model, optimizer, steps, alone=False, micro_batches=1, clip=None, between=lambda: None):
    results = []
    for step in steps:
        for micro in range(micro_batches):
            is_last = alone or micro % 2 == 1 or micro == micro_batches - 1
            with contextlib.nullcontext() if is_last else model.no_sync():
                loss = loss_of(model, micro_batches * step + micro, alone)
                loss.backward()
        results.append(
            nn.utils.clip_grad_norm_(model.parameters(), *clip).item() if clip else loss.item()
        )
        optimizer.step()
        optimizer.zero_grad(set_to_none=not clip)
        between()
    return results


def assert_matches(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), atol=1e-5, rtol=0)
