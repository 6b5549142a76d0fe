"""What FSDP1 and DeepSpeed can do that has no exact description, and how early that is said."""

import functools

import bitsandbytes
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp

import shardkeep
from engines import Job, Wide
from ranks import error_of, logged, names_in, run


def track(**objects):
    with shardkeep.Keeper() as keeper:
        return error_of(keeper.track, **objects)


@pytest.mark.parametrize("flat", ["", "flat"])
def test_a_part_of_an_fsdp1_unit_is_refused(flat):
    def rank_main(rank):
        job = Job(f"fsdp1 full_shard one_unit {flat}")
        for part in (job.bare, job.bare.first):
            assert "track the FullyShardedDataParallel wrapper" in track(model=part)

    run(2, rank_main)


@pytest.mark.parametrize("engine", ["fsdp1 full_shard", "deepspeed 2", "deepspeed 3"])
def test_an_optimizer_of_flat_tensors_needs_its_model(engine):
    def rank_main(rank):
        job = Job(engine)
        inner = getattr(job.optimizer, "optimizer", job.optimizer)
        assert "track that model with it" in track(optimizer=inner)

    run(2, rank_main)


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeeds_bare_module_and_inner_optimizer_stand_for_the_engine(stage):
    def rank_main(rank):
        job = Job(f"deepspeed {stage} bf16")
        with shardkeep.Keeper() as keeper:
            keeper.track(optimizer=job.optimizer.optimizer, model=job.bare)
            job.train(2)
            assert keeper.save().wait().name == "checkpoint-2"

    run(2, rank_main)
    assert shardkeep.read("checkpoints")["optimizer/first.weight/@master"].shape == (10, 5)


def test_layouts_with_no_exact_description_are_refused_by_track():
    class Adding(nn.Linear):
        def _save_to_state_dict(self, destination, prefix, keep_vars):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination[prefix + "scale"] = torch.ones(1)

    def rank_main(rank):
        shard = functools.partial(fsdp.FullyShardedDataParallel, device_id=torch.device("cpu"))
        channels_last = nn.Conv2d(3, 3, 2).to(memory_format=torch.channels_last)
        assert "channels-last" in track(model=shard(channels_last))
        assert "adds scale, which cannot be loaded back" in track(model=shard(Adding(3, 3)))
        pair = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
        assert "only some ranks" in track(model=shard(Wide(), process_group=pair))

    run(4, rank_main)


def test_an_engine_with_other_internals_is_named():
    def rank_main(rank):
        job = Job("fsdp1 full_shard one_unit")
        del job.model._handle.flat_param._shard_param_infos
        assert f"the internals of FSDP1 in torch {torch.__version__.split('+')[0]}" in track(
            model=job.model
        )
        job = Job("deepspeed 2")
        del job.optimizer.bit16_groups_flat
        assert "the internals of DeepSpeed in deepspeed 0." in track(model=job.model)

    run(2, rank_main)


@pytest.mark.parametrize("engine", ["ddp", "fsdp1 full_shard", "deepspeed 3"])
def test_optimizer_state_that_cannot_be_saved_is_refused_by_the_first_step(engine):
    class Opaque(torch.optim.SGD):
        def step(self, closure=None):
            for group in self.param_groups:
                for parameter in group["params"]:
                    self.state[parameter]["helper"] = object()

    def rank_main(rank):
        job = Job(engine, optimizer=Opaque)
        with job.keeper():
            assert "helper is a object, which cannot be saved" in error_of(job.step)

    run(2, rank_main)


@pytest.mark.parametrize(
    "engine", ["fsdp1 full_shard", "fsdp1 shard_grad_op flat", "deepspeed 2", "deepspeed 3"]
)
def test_a_save_in_mid_accumulation_is_refused(engine):
    def rank_main(rank):
        job = Job(engine, gradient_accumulation_steps=2)
        with job.keeper() as keeper:
            job.train(2)
            with torch.no_grad():
                job.loss()
            keeper.save("between").wait()
            if job.is_deepspeed:
                job.step()
            else:
                with job.model.no_sync():
                    job.loss().backward()
            assert "the middle of gradient accumulation" in error_of(keeper.save, "within")
            assert not job.is_deepspeed or "the middle of gradient accumulation" in error_of(
                keeper.load, "between"
            )

    run(2, rank_main)
    assert names_in(".") == ["between"]


@pytest.mark.parametrize(
    "engine", ["fsdp1 full_shard", "fsdp1 full_shard flat", "deepspeed 2", "deepspeed 3"]
)
def test_8_bit_adam_resumes_exactly_on_its_own_layout_and_says_so_on_another(engine):
    # Some ranks' shards are under this size, and keep wide state.
    adam = functools.partial(bitsandbytes.optim.AdamW8bit, min_8bit_size=20)

    def unbroken(rank):
        job = Job(engine, optimizer=adam)
        with job.keeper() as keeper:
            job.train(2)
            if rank == 0:
                keeper.save()
            return job.train(2)

    def resumed(rank):
        job = Job(engine, seed=1, optimizer=adam)
        with job.keeper() as keeper:
            job.steps = keeper.load()
            return job.train(2)

    def elsewhere(rank):
        job = Job(engine, seed=1, optimizer=adam)
        with job.keeper() as keeper:
            assert "loads only on the layout that saved it (3 ranks" in error_of(keeper.load)
            keeper.load(only=["model"])

    assert run(3, unbroken) == run(3, resumed)
    assert any(t.dtype == torch.uint8 for t in shardkeep.read("checkpoints", rank=0).values())
    run(2, elsewhere)


def test_weights_that_were_stepped_unequally_share_a_count_with_a_warning():
    job = Job("local")
    with job.keeper() as keeper:
        job.train(2)
        job.optimizer.state[job.bare.head.bias]["step"] -= 1
        keeper.save()

    def rank_main(rank):
        job = Job("deepspeed 2")
        with job.keeper() as keeper:
            keeper.load()
        assert any("different values of 'step', from 1.0 to 2.0" in line for line in logged)

    run(2, rank_main)


@pytest.mark.parametrize("engine", ["fsdp1 full_shard", "deepspeed 3"])
def test_shards_that_one_rank_has_rewritten_are_no_checkpoint(engine):
    def rank_main(rank):
        job = Job(engine)
        with job.keeper() as keeper:
            job.train(1)
            if rank == 0:
                for parameter in job.model.parameters():
                    getattr(parameter, "ds_tensor", parameter).data.fill_(7)
                assert "would be a mixture" in error_of(keeper.save)
            dist.barrier()

    run(2, rank_main)
    assert names_in() == []


def test_the_stage_option_must_be_deepspeeds():
    def rank_main(rank):
        job = Job("deepspeed 2")
        job.keeper({"strategy": {"name": "zero", "options": {"stage": 2}}}).close()
        with shardkeep.Keeper({"strategy": {"name": "zero", "options": {"stage": 1}}}) as keeper:
            assert "contradicts the engine, which is deepspeed_zero2" in error_of(
                keeper.track, model=job.model
            )

    run(2, rank_main)


def test_mid_accumulation_is_seen_by_a_rank_whose_shards_are_all_frozen():
    def head_only():
        model = Wide().requires_grad_(False)
        model.head.requires_grad_()
        return model

    def rank_main(rank):
        job = Job("fsdp1 full_shard one_unit", head_only)
        with job.keeper() as keeper:
            job.train(1)
            keeper.save("between").wait()
            job.loss().backward()
            if rank == 0:
                assert "the middle of gradient accumulation" in error_of(keeper.save)

    run(2, rank_main)
