"""Runs tests/libtorch/habits.txt, as habits_test.cpp there does in C++."""

import contextlib
import re

import pytest
import torch
import torch.distributed as dist

import shardkeep
from native import ROOT
from ranks import error_of, run
from sharded import STRATEGIES, Block, Net, assert_matches, config_for
from training import seeded

HABITS = re.findall(
    r"^([^#:\n]+): (.*?)(?: -> (.*))?$", (ROOT / "tests/libtorch/habits.txt").read_text(), re.M
)


class Ordered(Net):
    order = "012"

    def forward(self, x):
        x = self.embed(x)
        for number in self.order:
            x = self.blocks[int(number)](x)
        return self.head(x)


class Loop:
    """With no keeper, one process does the work of all ranks."""

    def __init__(self, keeper=None):
        self.keeper, self.model = keeper, seeded(Ordered)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05)
        self.order = self.first_order = "012"
        self.pending, self.unsynchronized = 0, contextlib.ExitStack()
        if keeper:
            keeper.track(model=keeper.shard(self.model, [Block]), optimizer=self.optimizer)

    def act(self, action):
        verb, *value = action.split("=")
        getattr(self, verb)(*value)

    def loss(self, batch):
        ranks = [dist.get_rank()] if self.keeper else range(dist.get_world_size())
        rows = torch.randn(12, 5, generator=torch.Generator().manual_seed(batch))
        total = 0
        for rank in ranks:
            self.model.order = self.order if rank else self.first_order
            total += (self.model(rows.chunk(dist.get_world_size())[rank]) - 1).square().mean()
        return total / len(ranks)

    def forward(self, batch):
        self.pending = self.pending + self.loss(int(batch))

    def backward(self):
        self.pending.backward()
        self.pending = 0

    def blocks(self, order):
        self.order = self.first_order = order

    def first(self, order):
        self.first_order = order

    def no_sync(self):
        if self.keeper:
            self.unsynchronized.enter_context(self.model.no_sync())

    def sync(self):
        self.unsynchronized.close()

    def step(self):
        self.optimizer.step()

    def zero(self):
        self.model.zero_grad()

    def clip(self):
        assert torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.1) > 0.1

    def freeze(self, block):
        self.model.blocks[int(block)].requires_grad_(False)

    def thaw(self, block):
        self.model.blocks[int(block)].requires_grad_(True)

    def evaluate(self):
        with torch.no_grad():
            self.loss(9)

    def mask(self):
        self.model.embed.weight.register_hook(torch.triu)

    def scale(self):
        self.model.embed.weight.detach().mul_(2)

    def bad_forward(self):
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            self.model(torch.ones(6))

    def bad_backward(self):
        (x := torch.ones(5, requires_grad=True)).register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            self.model(x).sum().backward()

    def cast(self):
        self.model.double().float()

    def outside(self):
        self.model.embed.weight.sum().backward()


def run_habit(keeper, actions, refusal):
    sharded, alone = Loop(keeper), Loop()
    for action in actions[:-1] if refusal else [*actions, "zero"]:
        sharded.act(action)
        alone.act(action)
    if refusal:
        assert refusal in error_of(sharded.act, actions[-1])
    else:
        assert_matches(keeper.state_dict("model"), alone.model.state_dict())


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_habit_gives_the_weights_of_one_process_or_is_refused(strategy):
    def rank_main(rank):
        for name, actions, refusal in HABITS:
            print(name)
            with shardkeep.Keeper(config_for(strategy)) as keeper:
                run_habit(keeper, actions.split(), refusal)

    assert len(HABITS) > 20
    run(2, rank_main)
