"""Keeper under FSDP1, DeepSpeed and two-dimensional meshes."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardkeep
from engines import Job, Wide, at_full_precision, ranks_for, twin, with_lora
from ranks import logged, run, strategies_in
from training import assert_near, assert_same, under
from variants import leaving_to_soak

FP32 = {
    "fsdp1 full_shard": "full_shard",
    "fsdp1 full_shard flat by_size": "full_shard",
    "fsdp1 full_shard one_unit offload": "full_shard",
    "fsdp1 full_shard by_size compile checkpointing": "full_shard",
    "fsdp1 shard_grad_op by_size groups": "shard_grad_op",
    "fsdp1 shard_grad_op flat one_unit": "shard_grad_op",
    "fsdp1 no_shard": "ddp",
    "fsdp1 no_shard flat": "ddp",
    "fsdp1 hybrid_shard": "full_shard",
    "fsdp1 _hybrid_shard_zero2 flat": "shard_grad_op",
    "fsdp2 hsdp": "full_shard",
    "fsdp2 hsdp compile checkpointing": "full_shard",
    "fsdp2 tp": "full_shard",
    "deepspeed 0": "ddp",
    "deepspeed 1 groups": "zero",
    "deepspeed 2 round_robin": "zero",
    "deepspeed 2 offload groups": "zero",
    "deepspeed 2 compile checkpointing": "zero",
    "deepspeed 3 groups sub_groups": "zero",
    "deepspeed 3 persistent offload": "zero",
    "deepspeed 3 compile checkpointing": "zero",
}
NARROW = {
    "fsdp1 full_shard bf16": "full_shard",
    "fsdp1 shard_grad_op flat bf16 offload": "shard_grad_op",
    "deepspeed 0 fp16": "ddp",
    "deepspeed 1 bf16 fp32_grads": "zero",
    "deepspeed 2 fp16 offload": "zero",
    "deepspeed 3 bf16": "zero",
}


@pytest.mark.parametrize(
    "engine", leaving_to_soak(FP32 | NARROW, "deepspeed 3 compile checkpointing")
)
def test_one_rank_saves_the_whole_state_and_a_resume_repeats_the_losses(engine):
    def unbroken(rank):
        job, losses = Job(engine), []
        with job.keeper() as keeper:
            for step in range(4):
                if rank == step % 3:
                    keeper.save()
                    weights = keeper.state_dict("model")
                losses.append(job.step())
        assert logged == []
        return losses, weights if rank == 2 else None

    def resumed(rank):
        job = Job(engine, seed=1)
        with job.keeper() as keeper:
            with torch.no_grad():
                job.loss()  # leaves weights gathered, which the load must drop
            job.steps = keeper.load("checkpoints/checkpoint-2")
            return job.train(2)

    first = run(ranks_for(engine), unbroken)
    assert run(ranks_for(engine), resumed) == [losses[2:] for losses, _ in first]
    assert_same(first[2][1], under("model", shardkeep.read("checkpoints/checkpoint-2")))
    assert strategies_in("checkpoints/checkpoint-3")["model"] == (FP32 | NARROW)[engine]
    for step in range(4):
        saved = at_full_precision(shardkeep.read(f"checkpoints/checkpoint-{step}"))
        expected = twin(step, primed=engine == "deepspeed 0 fp16")
        if engine in FP32:
            assert_near(saved, expected)
        else:
            assert saved.keys() == expected.keys()
            torch.testing.assert_close(
                under("model", saved), under("model", expected), atol=0.03, rtol=0
            )


def test_a_checkpoint_passes_through_every_engine_unchanged():
    def begin(rank):
        job = Job("deepspeed 2")
        with job.keeper() as keeper:
            job.train(2)
            keeper.save("0")

    def pass_on(engine, number, steps=0):
        def rank_main(rank):
            job = Job(engine, seed=1)
            with job.keeper() as keeper:
                job.steps = keeper.load(str(number))
                job.train(steps)
                keeper.save(str(number + 1))
            assert logged == [] or "is loaded on" in logged[0]

        run(2 + number % 2 if ranks_for(engine) == 3 else 4, rank_main)

    run(3, begin)
    chain = [
        "fsdp1 full_shard flat", "deepspeed 3", "fsdp2 tp", "fsdp1 shard_grad_op", "ddp",
        "deepspeed 1", "fsdp2 full_shard", "fsdp1 no_shard flat", "zero", "deepspeed 0",
        "fsdp1 hybrid_shard flat", "fsdp2 hsdp", "deepspeed 2 offload",
    ]  # fmt: skip
    for number, engine in enumerate(chain):
        pass_on(engine, number)
        assert_same(shardkeep.read(str(number + 1)), shardkeep.read("0"))
    pass_on("deepspeed 3", len(chain), steps=2)
    assert_near(shardkeep.read(str(len(chain) + 1)), twin(4))


@pytest.mark.parametrize("narrow", ["deepspeed 2 bf16", "deepspeed 3 fp16", "deepspeed 0 fp16"])
def test_masters_and_fp32_weights_become_each_other_bit_for_bit(narrow):
    def convert(engine, source, target, steps=0):
        def rank_main(rank):
            job = Job(engine, seed=len(target))
            with job.keeper() as keeper:
                if source:
                    keeper.load(source)
                job.train(steps)
                keeper.save(target)
            assert not any("cast" in line for line in logged)

        run(2, rank_main)
        return shardkeep.read(target)

    first = convert(narrow, None, "a", steps=2)
    assert first["model/first.weight"].element_size() == 2
    assert not torch.equal(
        first["model/first.weight"].float(), first["optimizer/first.weight/@master"]
    )
    assert_same(convert("fsdp1 full_shard", "a", "bb"), at_full_precision(first))
    assert_same(convert(narrow, "bb", "ccc"), first)


@pytest.mark.parametrize(
    "engine", ["deepspeed 0 bf16", "deepspeed 2", "deepspeed 2 bf16", "deepspeed 3 bf16"]
)
def test_masters_follow_a_load_of_the_weights_alone(engine):
    def rank_main(rank):
        job = Job(engine)
        with job.keeper() as keeper:
            job.train(1)
            saved = keeper.state_dict("model")
            keeper.save()
            job.train(2)
            keeper.load(only=["model"])
            job.optimizer.param_groups[0]["lr"] = 0.0
            job.train(1)
            assert_same(keeper.state_dict("model"), saved)

    run(2, rank_main)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_deepspeeds_own_scheduler_and_loss_scale_resume_after_a_skipped_step(stage):
    warm_up = {"warmup_max_lr": 0.05, "warmup_num_steps": 10, "warmup_type": "linear"}

    def job_and_keeper():
        job = Job(f"deepspeed {stage} fp16", scheduler={"type": "WarmupLR", "params": warm_up})
        return job, job.keeper()

    def go_on(job):
        engine = job.model
        facts = engine.get_lr, lambda: engine.optimizer.cur_scale if stage else None
        return [(job.step(), *(fact() for fact in facts), engine.skipped_steps) for _ in range(3)]

    def unbroken(rank):
        job, keeper = job_and_keeper()
        job.train(2)
        job.step(scale=1e30)
        if rank == 1:
            assert keeper.save().wait().name == "checkpoint-3"
        return go_on(job)

    def resumed(rank):
        job, keeper = job_and_keeper()
        job.steps = keeper.load()
        assert job.model.global_steps == 3
        return go_on(job)

    expected = run(2, unbroken)
    assert expected[0][0][2:] == (8 if stage else None, 1)
    assert run(2, resumed) == expected


@pytest.mark.parametrize(
    "engine",
    [
        "fsdp1 full_shard by_size",
        "fsdp1 shard_grad_op flat",
        "fsdp2 hsdp",
        "deepspeed 2",
        "deepspeed 3",
    ],
)
def test_peft_adapters_come_back_whole_and_resume_under_ddp(engine):
    def train(rank):
        job = Job(engine, with_lora)
        with job.keeper() as keeper:
            job.train(2)
            if rank == 1:
                keeper.save()
                return keeper.state_dict("model", keys="*lora*")

    def resume(rank):
        job = Job("ddp", with_lora, seed=1)
        with job.keeper() as keeper:
            job.steps = keeper.load()
            job.train(1)
            keeper.save()

    adapters = run(ranks_for(engine), train)[1]
    assert_near(
        adapters, {k: t for k, t in under("model", twin(2, with_lora)).items() if "lora" in k}
    )
    run(2, resume)
    assert_near(shardkeep.read("checkpoints"), twin(3, with_lora))


class Odd(nn.Module):
    """Tied weights, one number, a buffer, extra state, and a layer that forward never uses."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(2, 3)
        self.second.weight = self.first.weight
        self.gain = nn.Parameter(torch.tensor([0.5]))
        self.register_buffer("shift", torch.rand(5))
        self.note = torch.rand(()).item()

    def forward(self, x):
        return self.second(self.first(x + self.shift).tanh()).sum(1, keepdim=True) * self.gain

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


@pytest.mark.parametrize(
    "engine",
    ["fsdp1 full_shard one_unit", "fsdp1 full_shard one_unit flat", "deepspeed 1", "deepspeed 3"],
)
def test_odd_weights_go_from_one_process_to_flat_shards_and_back(engine):
    def convert(rank):
        job = Job(engine, Odd, seed=1)
        with job.keeper() as keeper:
            keeper.load("one")
            if rank == 2:
                keeper.save("flat")
                copy = keeper.gather("model")
                assert type(copy) is Odd
                assert copy.first.weight is copy.second.weight
                return copy(torch.ones(1, 5)).item(), job.bare.note

    job = Job("local", Odd)
    with job.keeper() as keeper:
        job.train(2)
        keeper.save("one")
    assert run(3, convert)[2] == (job.model(torch.ones(1, 5)).item(), job.model.note)
    before, after = shardkeep.read("one"), shardkeep.read("flat")
    assert after["model/second.weight"] is after["model/first.weight"]
    assert_same({name: after[name] for name in before}, before)
    added = [name for name in after if name not in before]
    assert all(name.startswith("optimizer/unused.") for name in added)
    assert not any(after[name].any() for name in added if not name.endswith("/step"))


@pytest.mark.parametrize(
    "engine",
    [
        "ddp",
        "fsdp1 full_shard flat compile",
        "fsdp2 tp",
        "fsdp2 shard_grad_op",
        "deepspeed 3 checkpointing",
    ],
)
def test_a_gathered_copy_runs_on_one_rank_and_leaves_training_alone(engine):
    def rank_main(rank):
        job = Job(engine)
        with job.keeper() as keeper:
            job.train(2)
            if rank == 1:
                copy = keeper.gather("model")
                assert {type(module) for module in copy.modules()} == {Wide, nn.Linear, nn.Dropout}
                assert_near(copy.state_dict(), under("model", twin(2)))
                copy(torch.ones(1, 5)).sum().backward()
                for parameter in copy.parameters():
                    parameter.data.zero_()
            job.train(1)
            dist.barrier()
            assert_near(keeper.state_dict("model"), under("model", twin(3)))

    run(ranks_for(engine), rank_main)
