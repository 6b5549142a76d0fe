"""The other known faults, where FSDP1, DeepSpeed or Accelerate could bring them back."""

import os
import resource
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardkeep
from ages import since
from engines import Job, Wide, with_lora
from frameworks import Script, numbered, twin
from ranks import error_of, launch, logged, names_in, peak_growth, run
from training import assert_near, assert_same, under


@pytest.mark.parametrize("engine", ["fsdp1 full_shard", "deepspeed 3"])
def test_every_ranks_slice_of_an_adapter_comes_back(engine):
    def rank_main(rank):
        job = Job(engine, with_lora)
        for parameter in job.model.parameters():
            getattr(parameter, "ds_tensor", parameter).data.fill_(rank + 1)
        with job.keeper() as keeper:
            assert "matches no tensor" in error_of(keeper.state_dict, "model", keys="lora")
            return keeper.state_dict("model", keys="*lora*") if rank == 0 else None

    adapters = run(3, rank_main)[0]
    assert len(adapters) == 4
    for tensor in adapters.values():
        assert tensor.flatten().tolist() == sorted(tensor.flatten().tolist())
        assert tensor.unique().tolist() == [1, 2, 3]


class Normed(Wide):
    def __init__(self):
        super().__init__()
        self.dropout = nn.BatchNorm1d(10)
        self.unused = nn.Linear(3, 3)


def test_fsdp1s_narrowed_buffers_keep_their_dtype_and_an_unused_layer_has_no_state():
    def unbroken(rank):
        job = Job("fsdp1 full_shard bf16", Normed)
        with job.keeper() as keeper:
            job.train(2)
            keeper.save()
            job.train(1)
            job.model.eval()
            return job.loss().item()

    def resumed(rank):
        job = Job("fsdp1 full_shard bf16", Normed, seed=1)
        with job.keeper() as keeper:
            job.steps = keeper.load()
            assert not any(p in job.optimizer.state for p in job.bare.unused.parameters())
            job.train(1)
            job.model.eval()
            assert logged == []
            return job.loss().item()

    assert run(2, unbroken) == run(2, resumed)
    saved = shardkeep.read("checkpoints")
    assert {tensor.dtype for tensor in saved.values()} == {torch.float32, torch.int64}
    assert not any(name.startswith("optimizer/unused") for name in saved)


@pytest.mark.parametrize("engine", ["fsdp1 full_shard flat", "deepspeed 3"])
def test_a_rank_needs_its_own_shard_and_a_bounded_buffer(engine):
    """The state is 192 MiB, or 96 on each rank."""

    def large():
        return nn.Sequential(nn.Linear(5, 2048), *(nn.Linear(2048, 2048) for _ in range(4)))

    def rank_main(rank):
        job = Job(engine, large)
        job.train(1)
        with job.keeper({"checkpoint": {"pool_mib": 4}}) as keeper:
            return peak_growth(lambda: keeper.save().wait()), peak_growth(keeper.load)

    for growth in run(2, rank_main):
        assert max(growth) < 24


def test_a_rank_that_is_killed_in_its_hook_leaves_the_last_checkpoint_to_resume():
    def rank_main(dies):
        def main(rank):
            script = Script("deepspeed 3", **numbered(total_limit=1))

            def hook(models, weights, folder):
                Path(folder, str(rank)).touch()
                if dies and rank == 1 and script.steps == 2:
                    os.kill(os.getpid(), signal.SIGKILL)

            script.accelerator.register_save_state_pre_hook(hook)
            if not dies:
                script.accelerator.load_state()
                script.steps = script.accelerator.keeper.step
            while script.steps < 2:
                script.step()
                script.accelerator.save_state()

        return main

    assert "rank 1 stopped answering" in launch(2, rank_main(dies=True))[0].error
    assert names_in("run/checkpoints") == ["checkpoint_0"]
    run(2, rank_main(dies=False))
    assert names_in("run/checkpoints") == ["checkpoint_1"]
    assert_near(under("model", shardkeep.read("run/checkpoints")), twin(2).state_dict())


def test_no_space_on_one_rank_fails_every_save_state_and_prunes_nothing():
    def rank_main(rank):
        script = Script("fsdp1 full_shard", **numbered(total_limit=1))
        script.accelerator.save_state()
        script.step()
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        if rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, limit[1]))
        message = error_of(script.accelerator.save_state)
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
        return message

    assert all("on rank 1: cannot write" in message for message in run(2, rank_main))
    assert names_in("run/checkpoints") == ["checkpoint_0"]
    assert_same(under("model", shardkeep.read("run/checkpoints")), twin(0).state_dict())


def test_load_state_on_only_some_ranks_names_the_others():
    def rank_main(rank):
        accelerator = Script("deepspeed 2").accelerator
        accelerator.save_state("out")
        if rank == 0:
            assert "rank 1 went on without it" in error_of(accelerator.load_state, "out")
        dist.barrier()

    run(2, rank_main)


@pytest.mark.parametrize(
    "engine",
    [
        "fsdp1 full_shard",
        pytest.param(
            "fsdp1 no_shard", marks=since("torch", "2.11", "way to take in new data under NO_SHARD")
        ),
    ],
)
def test_new_data_that_fsdp1_has_not_taken_in_yet_is_saved_and_is_loaded_over(engine):
    def rank_main(rank):
        job = Job(engine)
        with job.keeper() as keeper:
            job.train(1)
            keeper.save()
            loss = job.step()
            for parameter in job.model.parameters():
                parameter.data = torch.zeros_like(parameter)
            assert not any(tensor.any() for tensor in keeper.state_dict("model").values())
            job.steps = keeper.load()
            assert job.step() == loss

    run(2, rank_main)


def hop(engine, make=Wide, steps=0, then=lambda job, keeper: keeper.save("out"), **config):
    """Loads what the last hop saved, trains and saves. Returns rank 0's warnings and result."""

    def rank_main(rank):
        job = Job(engine, make, **config)
        job.words += ["bf16"] if make is narrow else []
        with job.keeper() as keeper:
            job.steps = keeper.load("out" if resumes else None)
            job.train(steps)
            result = then(job, keeper)
        return logged, None if isinstance(result, shardkeep.Saving) else result

    resumes = Path("out").exists()
    return run(2, rank_main)[0]


def narrow():
    return Wide().bfloat16()


def test_optimizer_state_takes_the_dtype_of_what_is_stepped():
    hop("fsdp2 full_shard", narrow, steps=1)
    assert hop("deepspeed 3 bf16", steps=1)[0] == []
    assert shardkeep.read("out")["optimizer/head.bias/exp_avg"].dtype == torch.float32
    logs, _ = hop("ddp", narrow, steps=1)
    assert "this job keeps none" in logs[0]
    assert "was rounded to its weights' dtype" in logs[1]
    assert shardkeep.read("out")["optimizer/head.bias/step"] == 3


def test_a_scheduler_inside_deepspeed_is_not_lost_in_silence():
    warm_up = {"scheduler": {"type": "WarmupLR", "params": {}}}
    hop("deepspeed 2", steps=2, **warm_up)
    assert "saved with WarmupLR inside DeepSpeed" in hop("fsdp1 full_shard")[0][0]
    logs, steps = hop("deepspeed 2", then=lambda job, _: job.model.global_steps, **warm_up)
    assert "is loaded with WarmupLR there" in logs[0]
    assert steps == 2


@pytest.mark.parametrize("engine", ["ddp", "deepspeed 3 bf16"])
def test_weights_that_one_rank_swapped_in_are_not_undone_by_their_old_masters(engine):
    def swap_and_save(job, keeper):
        if dist.get_rank() == 0:
            job.bare.first.weight.data.fill_(7)
            keeper.save("out")

    def step_in_place(job, keeper):
        job.optimizer.param_groups[0]["lr"] = 0.0
        job.train(1)
        return keeper.state_dict("model")["first.weight"].unique().tolist()

    hop("deepspeed 2 bf16", steps=1, then=swap_and_save)
    logs, values = hop(engine, then=step_in_place)
    assert values == [7]
    assert "1 weights of 'model' were changed between the step and the save" in logs[0]
