"""The faults that users report most, one test for each kind."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, load_model
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.utils.data import DataLoader, Sampler

import shardkeep
from ranks import Signal, error_of, logged, names_in, run
from training import (
    STRATEGIES,
    Box,
    Job,
    Lora,
    Net,
    assert_near,
    assert_same,
    hold,
    local,
    seeded,
    stitch,
    twin,
    under,
    wrap,
)


def test_every_slice_of_an_adapter_comes_back_and_an_empty_filter_is_an_error():
    def script(rank):
        job = Job("full_shard", Lora)
        with job.keeper() as keeper:
            for parameter in job.model.parameters():
                local(parameter).data.fill_(rank)
            if rank == 0:
                keeper.export("model", "adapter", keys="lora_*")
                nothing = error_of(keeper.state_dict, "model", keys=["lora_*", "*.lora_A.*"])
                assert "the pattern '*.lora_A.*' matches no tensor" in nothing
                assert "matches no tensor" in error_of(keeper.export, "model", "none", keys=[])
                return keeper.state_dict("model", keys="lora_*")
        return None

    adapter = run(3, script)[0]
    assert adapter.keys() == {"lora_a.weight", "lora_b.weight"}
    assert adapter["lora_a.weight"].tolist() == [[0] * 5, [1] * 5, [2] * 5]
    assert adapter["lora_b.weight"].tolist() == [[0] * 3] * 134 + [[1] * 3] * 134 + [[2] * 3] * 132
    assert_same(load_file("adapter/model.safetensors"), adapter)
    assert names_in(".") == ["adapter"]


@pytest.mark.parametrize("others", ["train", "close", "wait"])
def test_a_load_on_only_some_ranks_names_them(others):
    failed = [Signal(), Signal()]

    def script(rank):
        job = Job("ddp")
        with job.keeper({"control": {"timeout": 1 if others == "wait" else 60}}) as keeper:
            message = error_of(keeper.load) if rank < 2 else None
            if rank < 2:
                failed[rank].set()
            if others == "wait":
                for one in failed:
                    one.wait()
            if others == "train":
                job.step()
        return message

    expected = "ranks 0, 1 called load, but rank 2 went on without it"
    for message in run(3, script)[:2]:
        assert "rank 2 (at step 0" in message if others == "wait" else expected in message


def test_ranks_that_load_different_paths_are_named():
    def script(rank):
        with Job("ddp").keeper() as keeper:
            keeper.save("here").wait()
            return error_of(keeper.load, "elsewhere" if rank else "here")

    for message in run(2, script):
        assert "rank 0 asks for" in message
        assert f"rank 1 for {Path('elsewhere').resolve()}" in message


class Shuffled(Sampler):
    """A resumable order for one rank."""

    def __init__(self, rank):
        self.rank, self.epoch, self.done = rank, 0, 0

    def __iter__(self):
        order = torch.randperm(10, generator=torch.Generator().manual_seed(self.epoch))
        for index in order[self.rank :: 2][self.done :].tolist():
            self.done += 1
            yield index
        self.epoch, self.done = self.epoch + 1, 0

    def state_dict(self):
        return {"epoch": self.epoch, "done": self.done}

    def load_state_dict(self, state):
        self.epoch, self.done = state["epoch"], state["done"]


def test_the_same_samples_and_draws_follow_three_batches_into_the_second_epoch():
    def script(rank, seed):
        torch.manual_seed(seed)
        job, sampler, seen = Job("full_shard"), Shuffled(rank), []
        extra = torch.Generator().manual_seed(seed + rank)
        with job.keeper(sampler=sampler, extra=extra) as keeper:
            keeper.load()
            while sampler.epoch < 3:
                for sample in DataLoader(range(10), sampler=sampler, generator=torch.Generator()):
                    draws = torch.rand(1 + 3 * rank), torch.rand(1, generator=extra)
                    seen.append((sample.item(), torch.cat(draws).tolist()))
                    job.step()
                    if keeper.step == 8 and rank == 0:
                        keeper.save()
        assert logged == []
        return seen

    unbroken = run(2, lambda rank: script(rank, 0))
    assert run(2, lambda rank: script(rank, 50)) == [seen[8:] for seen in unbroken]


@pytest.mark.parametrize("declared", [True, False])
def test_each_rank_gets_its_own_integer_back(declared):
    """Declared, one rank can save it. Undeclared, it takes all ranks to call."""

    def script(rank, value):
        job, box = Job("ddp"), Box(number=value, tensor=torch.full((rank + 1,), value))
        with job.keeper(box=shardkeep.per_rank(box) if declared else box) as keeper:
            if not keeper.load():
                job.step()
                if rank == 0 or not declared:
                    keeper.save()
        return box.state["number"], box.state["tensor"].tolist(), logged

    run(2, lambda rank: script(rank, 10 + rank))
    assert run(2, lambda rank: script(rank, 0)) == [(10, [10], []), (11, [11, 11], [])]
    on_three = run(3, lambda rank: script(rank, 0))
    assert [number for number, _, _ in on_three] == ([10, 11, 10] if declared else [10, 10, 10])
    assert "saved on 2 ranks and is loaded on 3" in on_three[0][2][0]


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


def test_the_next_rates_and_scale_match_after_a_stop_inside_warm_up():
    def script(rank):
        job = Job("zero")
        schedulers = torch.optim.lr_scheduler
        parts = [
            schedulers.LambdaLR(job.optimizer, lambda step: (step + 1) / 6),
            schedulers.MultiStepLR(job.optimizer, [1, 3]),
        ]
        scheduler = schedulers.SequentialLR(job.optimizer, parts, [6])
        scaler, seen = torch.amp.GradScaler("cpu", init_scale=64.0, growth_interval=3), []
        with job.keeper(scheduler=scheduler, scaler=scaler) as keeper:
            for job.steps in range(keeper.load(), 11):
                job.optimizer.zero_grad()
                scaler.scale(job.loss() * (float("inf") if job.steps == 1 else 1)).backward()
                scaler.step(job.optimizer)
                scaler.update()
                scheduler.step()
                seen.append((scheduler.get_last_lr(), scaler.get_scale(), job.loss().item()))
                if keeper.step == 3 and rank == 1:
                    keeper.save()
        return seen

    unbroken = run(2, script)
    assert unbroken[0][2][1] == 32.0
    assert run(2, script) == [seen[3:] for seen in unbroken]


@pytest.mark.parametrize("synced", [True, False])
@pytest.mark.parametrize("strategy", ["ddp", "full_shard"])
def test_a_save_in_mid_accumulation_is_refused(strategy, synced):
    def script(rank):
        job = Job(strategy)
        with job.keeper() as keeper:
            job.step()
            job.optimizer.zero_grad(set_to_none=False)
            keeper.save("cleared")
            for micro_batch in range(4):
                sync = synced or micro_batch == 3
                if strategy == "ddp":
                    job.model.require_backward_grad_sync = sync
                else:
                    job.model.set_requires_gradient_sync(sync)
                (job.loss() / 4).backward()
                if micro_batch == 1:
                    assert "mid-accumulation" in error_of(keeper.save)
                    assert_near(keeper.state_dict("model"), under("model", twin(1)))
                keeper.mark()
            job.optimizer.step()
            if rank == 0:
                keeper.save()

    twin(1)
    run(2, script)
    assert names_in() == ["checkpoint-2"]
    assert_near(shardkeep.read("checkpoints"), twin(2))
