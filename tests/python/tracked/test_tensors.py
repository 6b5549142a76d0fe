"""Dtypes, masters, names, odd shapes and ties, through a save and a load."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, load_model
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy

import shardkeep
from ranks import run
from training import (
    STRATEGIES,
    Job,
    Net,
    assert_same,
    hold,
    seeded,
    stitch,
    twin,
    under,
    wrap,
)


class WithMasters(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            master = self.state[weight].setdefault("master", weight.float())
            weight.copy_(master.sub_(weight.grad.float(), alpha=self.param_groups[0]["lr"]))


class Half(Net):
    def __init__(self):
        super().__init__()
        self.bfloat16()

    def forward(self, x):
        return super().forward(x.bfloat16())


@pytest.mark.parametrize("strategy", ["zero", "full_shard"])
def test_no_dtype_drifts_and_masters_follow_loaded_weights(strategy):
    def script(rank):
        job = Job(strategy, Half, optimizer=WithMasters)
        with job.keeper() as keeper:
            job.step()
            saved = job.held()
            keeper.save()
            job.train(2)
            assert keeper.load(only=["model"]) == 3
            job.optimizer.param_groups[0]["lr"] = 0
            job.step()
            after_still_step = job.held()
        fresh = Job(strategy, Half, seed=9, optimizer=WithMasters)
        with fresh.keeper() as keeper:
            keeper.load()
        return saved, after_still_step, fresh.held()

    saved, after_still_step, resumed = map(stitch, zip(*run(2, script), strict=True))
    assert saved["model/head.weight"].dtype == torch.bfloat16
    assert saved["optimizer/head.weight/master"].dtype == torch.float32
    assert_same(under("model", after_still_step), under("model", saved))
    assert_same(resumed, saved)


def test_masters_that_are_the_optimizers_own_parameters_follow_too():
    model = seeded(Half)
    masters = [weight.detach().float().requires_grad_() for weight in model.parameters()]
    with shardkeep.Keeper() as keeper:
        keeper.track(model=seeded(Half, 1))
        keeper.save("other").wait()
        keeper.track(model=model, optimizer=torch.optim.SGD(masters))
        keeper.load("other", only="model")
    for master, weight in zip(masters, seeded(Half, 1).parameters(), strict=True):
        assert torch.equal(master, weight.float())


def test_mixed_precision_saves_the_fp32_shards():
    def script(rank):
        job = Job("full_shard", mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        with job.keeper() as keeper:
            job.step()
            held = job.held()
            if rank == 0:
                keeper.save()
            job.step()
        return held

    held = stitch(run(2, script))
    assert {tensor.dtype for tensor in held.values()} == {torch.float32}
    assert_same(shardkeep.read("checkpoints"), held)


class WithSpare(Net):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(3, 3)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_absent_optimizer_state_stays_absent(strategy):
    options = {"find_unused_parameters": True} if strategy in ("ddp", "zero") else {}

    def script(rank):
        job, fresh = (Job(strategy, WithSpare, seed, **options) for seed in (0, 9))
        with job.keeper() as keeper:
            keeper.save("start")
            job.step()
            held = job.held()
            keeper.save()
            keeper.load("start")
            assert not under("optimizer", job.held())
        steps = []
        fresh.optimizer.register_step_pre_hook(lambda *_: steps.append(1))
        with fresh.keeper() as keeper:
            keeper.load()
        assert steps == []
        return held, fresh.held()

    saved, loaded = map(stitch, zip(*run(2, script), strict=True))
    assert "optimizer/head.bias/exp_avg" in saved
    assert not under("optimizer/spare.weight", shardkeep.read("checkpoints"))
    assert_same(loaded, saved)


@pytest.mark.parametrize("strategy", ["ddp", "full_shard"])
def test_names_are_free_of_wrappers(strategy):
    def script(rank):
        bare = seeded()
        bare.first = checkpoint_wrapper(bare.first)
        bare.second = torch.compile(bare.second, backend="eager")
        model = torch.compile(wrap(bare, strategy), backend="eager")
        optimizer = torch.optim.AdamW(model.parameters())
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model, optimizer=optimizer)
            model(torch.ones(2, 5)).sum().backward()
            optimizer.step()
            if rank == 0:
                keeper.save()

    run(2, script)
    job = Job("local", seed=9)
    with job.keeper() as keeper:
        assert keeper.load() == 1
    assert stitch([job.held()]).keys() == twin(1).keys()
    assert_same(stitch([job.held()]), shardkeep.read("checkpoints"))


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.one_row = nn.Parameter(torch.randn(1, 5))
        self.empty = nn.Parameter(torch.randn(0, 5), requires_grad=False)
        self.register_buffer("scalar", torch.randn(()))

    def forward(self, x):
        return x @ self.one_row.T + self.scalar


@pytest.mark.parametrize("source", ["zero", "full_shard"])
def test_a_scalar_an_empty_tensor_and_one_row_on_other_rank_counts(source):
    def script(rank, strategy, seed):
        job = Job(strategy, Odd, seed)
        with job.keeper() as keeper:
            if not keeper.load():
                job.step()
                keeper.save()
        return job.held() | hold({"model/scalar": job.bare.scalar})

    saved = stitch(run(2, lambda rank: script(rank, source, 0)))
    assert_same(shardkeep.read("checkpoints"), saved)
    assert saved["model/empty"].shape == (0, 5)
    for ranks in (3, 1):
        assert_same(stitch(run(ranks, lambda rank: script(rank, "full_shard", 9))), saved)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 5)
        self.head = nn.Linear(5, 9, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, x):
        return self.head(x + self.embedding(torch.tensor(2)))


@pytest.mark.parametrize("strategy", ["ddp", "full_shard"])
def test_tied_weights_are_stored_once_and_stay_tied(strategy):
    def script(rank):
        job = Job(strategy, Tied)
        with job.keeper() as keeper:
            job.step()
            if rank == 0:
                keeper.save()
                keeper.export("model", "out")
                whole = keeper.state_dict("model")
                assert whole["head.weight"] is whole["embedding.weight"]
                head = keeper.state_dict("model", keys="head.*")
                assert_same(head, {"head.weight": whole["head.weight"]})
        return job.held()

    weight = stitch(run(2, script))["model/embedding.weight"]
    stored = [
        name for file in Path("checkpoints").rglob("*.safetensors") for name in load_file(file)
    ]
    assert "model/head.weight" not in stored
    assert torch.equal(shardkeep.read("checkpoints")["model/head.weight"], weight)
    assert list(load_file("out/model.safetensors")) == ["embedding.weight"]

    exported, resumed = Tied(), Job("local", Tied, seed=9)
    load_model(exported, "out/model.safetensors", strict=True)
    with resumed.keeper() as keeper:
        keeper.load()
    for model in (exported, resumed.bare):
        assert model.head.weight is model.embedding.weight
        assert torch.equal(model.head.weight, weight)
