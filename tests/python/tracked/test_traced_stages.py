"""Stages that torch.distributed.pipelining.pipeline traces."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed import pipelining

import shardkeep
from ages import averaged, since
from layouts import llama, loss_of, tokens
from ranks import error_of, run
from training import assert_near, assert_same, seeded, under


class Quirky(nn.Module):
    """With constants of three kinds, and a module that is called twice."""

    def __init__(self):
        super().__init__()
        self.embed, self.twice, self.head = nn.Embedding(32, 6), nn.Linear(6, 6), nn.Linear(6, 32)
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(2))
        self.register_buffer("scale", torch.full((6,), 0.5), persistent=False)
        self.register_buffer("kept", torch.rand(6))
        self.shift = torch.ones(6)

    def forward(self, x):
        x = self.layers[0](self.embed(x) * self.scale + self.shift) * torch.tensor([2.0])
        # An older torch refuses a view as the last stage's output.
        return self.head(self.twice(self.twice(self.layers[1](x) + self.kept))).clone()


class Logits(nn.Module):
    def __init__(self):
        super().__init__()
        self.lm = llama(use_cache=False)

    def forward(self, x):
        return self.lm(x).logits


@pytest.mark.parametrize(
    ("make", "cut"),
    [
        (Quirky, "layers.1"),
        pytest.param(
            Logits, "lm.model.layers.1", marks=since("torch", "2.11", "way to split a Llama")
        ),
    ],
)
def test_they_go_round_through_one_process_and_are_whole_on_any_rank(make, cut):
    example = tokens(0)[:1]

    def traced(rank):
        spec = {cut: pipelining.SplitPoint.BEGINNING}
        stage = pipelining.pipeline(seeded(make, 1), (example,), split_spec=spec).build_stage(
            rank, torch.device("cpu")
        )
        schedule = pipelining.ScheduleGPipe(
            stage, len(tokens(0)), averaged(loss_of, len(tokens(0)))
        )
        optimizer = torch.optim.AdamW(stage.submod.parameters(), 0.01, eps=1e-3)
        with shardkeep.Keeper() as keeper:
            keeper.track(model=stage.submod, optimizer=optimizer)
            step = keeper.load()
            schedule.step(*[tokens(step)] * stage.is_first, target=tokens(step))
            optimizer.step(), optimizer.zero_grad()
            if rank == 1:
                keeper.save().wait()
                keeper.export("model", "out")
                gathered = keeper.gather("model")
                return gathered(example).detach(), gathered.state_dict()
        return None

    def alone(steps, seed):
        model = seeded(make, seed)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model, optimizer=optimizer)
            for step in range(keeper.load(), steps):
                loss_of(model(tokens(step)), tokens(step)).backward()
                optimizer.step(), optimizer.zero_grad()
            keeper.save().wait()
        return model

    alone(1, 0)
    logits, state = run(2, traced, deadline=120)[1]
    assert_same(under("model", shardkeep.read("checkpoints")), state)
    assert_same(load_file("out/model.safetensors"), state)
    resumed = alone(2, 2)
    assert_same(resumed.state_dict(), {key: state[key] for key in resumed.state_dict()})
    assert_near(logits, resumed(example))
    shutil.rmtree("checkpoints")
    assert_near(alone(2, 0).state_dict(), resumed.state_dict())


def test_a_tie_across_them_is_refused_until_it_is_named_and_is_then_stored_once():
    def make():
        model = Quirky()
        model.head.weight = model.embed.weight
        return model

    def script(rank):
        spec = {"layers.1": pipelining.SplitPoint.BEGINNING}
        pipe = pipelining.pipeline(seeded(make), (tokens(0),), split_spec=spec)
        stage = pipe.build_stage(rank, torch.device("cpu"))
        with shardkeep.Keeper() as keeper:
            if rank == 0:
                assert "has left head.weight" in error_of(lambda: keeper.track(model=stage))
                del stage.submod.head
            keeper.track(model=shardkeep.stage(stage, tied={"head.weight": "embed.weight"}))
            keeper.save().wait()

    run(2, script)
    model = seeded(make, 1)
    with shardkeep.Keeper() as keeper:
        keeper.track(model=model)
        keeper.load()
    assert_same(model.state_dict(), seeded(make).state_dict())
