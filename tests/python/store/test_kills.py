"""kill -9 of a random rank at a random moment, again and again in one directory."""

import collections
import multiprocessing
import os
import random
import signal
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardkeep
from ranks import IS_SOAK, launch, names_in
from training import local, wrap

KILLS = 1000 if IS_SOAK else 20
CONFIG = {"checkpoint": {"keep": 2}}
SHAPE = (1001, 300)


def start_of(name):
    return torch.arange(SHAPE[0] * SHAPE[1]).reshape(SHAPE).float() * (name == "frozen" or -1)


class Counter:
    """After step k, every weight is its start plus k, and its momentum is -1."""

    def __init__(self, strategy):
        self.model = nn.Module()
        for name in ("weight", "frozen"):
            self.model.register_parameter(name, nn.Parameter(start_of(name), name == "weight"))
        if strategy == "full_shard":
            wrap(self.model, strategy)
        self.optimizer = torch.optim.SGD([self.model.weight], 1, momentum=0.5, dampening=0.5)

    def step(self):
        self.model.weight.grad = -torch.ones_like(self.model.weight)
        dist.barrier()
        self.optimizer.step()

    def check(self, step):
        for name, offset in (("weight", step), ("frozen", 0)):
            held, whole = getattr(self.model, name), start_of(name) + offset
            mine = (
                whole
                if held is local(held)
                else whole.chunk(dist.get_world_size())[dist.get_rank()]
            )
            assert torch.equal(local(held), mine), (name, step)
        if step > 0:
            assert (local(self.optimizer.state[self.model.weight]["momentum_buffer"]) == -1).all()


def life(rank, seed, committed, resumed):
    dice = random.Random(seed)
    counter = Counter(dice.choice(["full_shard", "full_shard", "local"]))
    victim, delay = dice.randrange(dist.get_world_size()), dice.expovariate(1 / 0.08)
    killer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL))
    with shardkeep.Keeper(CONFIG) as keeper:
        keeper.track(model=counter.model, optimizer=counter.optimizer)
        dies_early = dice.random() < 0.1 and seed not in (1, 4)
        if rank == victim and dies_early:
            killer.start()
        step = keeper.load()
        counter.check(step)
        resumed[rank] = step
        # However slow the machine is, some lives end in a save, and some only after a commit.
        if seed == 1 and rank == 0:
            keeper._core.save_with(lambda *_: killer.function(*killer.args), None)
        is_armed = rank != victim or dies_early or seed == 1
        awaited = step + 1 if seed % 5 == 4 else 0
        pending = collections.deque()
        while True:
            if not is_armed and max(committed) >= awaited:
                is_armed = True
                killer.start()
            counter.step()
            keeper.mark()
            path = dice.choice([None, None, "checkpoints/latest"])
            callers = dice.sample(range(dist.get_world_size()), dice.randint(1, 2))
            if rank in callers:
                pending.append((keeper.step, keeper.save(path)))
            while pending and pending[0][1].done():
                step, saving = pending.popleft()
                saving.wait()
                committed[rank] = step


@pytest.mark.soak
@pytest.mark.races
@pytest.mark.timeout(240 + 5 * KILLS)
def test_each_restart_resumes_a_whole_checkpoint_and_none_that_was_committed_is_lost():
    committed, resumed = (multiprocessing.RawArray("q", 3) for _ in range(2))
    in_a_save = 0
    for seed in range(KILLS):
        floor, ranks = max(*committed, *resumed), 2 + seed % 2
        resumed[:] = [-1] * 3
        outcomes = launch(ranks, lambda rank: life(rank, seed, committed, resumed), grace=0.3)  # noqa: B023
        assert -signal.SIGKILL in [outcome.exit_code for outcome in outcomes], seed
        for outcome in outcomes:
            assert "AssertionError" not in (outcome.error or ""), outcome.error
            assert not [line for line in outcome.logs if "damaged" in line], seed
        assert all(step == -1 or step >= floor for step in resumed), seed
        assert len(set(resumed) - {-1}) <= 1, seed
        committed[0] = max(committed[0], floor)
        in_a_save += any(Path("checkpoints").rglob("_shardkeep-????????????????"))
        for folder in Path().glob("checkpoints/[cl]*"):
            saved = shardkeep.read(folder)
            step = int(saved["model/weight"][0, 0])
            assert torch.equal(saved["model/weight"], start_of("weight") + step), seed
            assert folder.name in ("latest", f"checkpoint-{step}")

    with shardkeep.Keeper(CONFIG) as keeper:
        counter = Counter("local")
        keeper.track(model=counter.model, optimizer=counter.optimizer)
        assert keeper.load() >= max(committed) > 0
        keeper.save()
    assert not list(Path().rglob("_shardkeep*"))
    assert len(names_in()) <= 3
    print(f"{KILLS} kills, {in_a_save} of them in a save; {max(committed)} steps were committed")
    assert in_a_save > 0
