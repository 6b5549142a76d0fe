"""Saves, gathers and resumes under each engine, with the host ahead of the device."""

import copy

import torch
import torch.distributed as dist

import shardkeep
from job import assert_saved, open_job, twin
from launcher import Case
from ranks import error_of
from sharded import assert_matches
from training import assert_same, local, under

ENGINES = ["DDP", "FSDP2", "ddp", "zero 1", "zero 2", "shard_grad_op", "full_shard"]
SECONDS = 60  # each of our strategies starts two communicators
LATE_SECONDS = 0.1


def is_last_rank():
    return dist.get_rank() == dist.get_world_size() - 1


def one_rank_saves_before_the_first_step(device):
    """First on its ranks, so that the peers have yet to load the step's kernels."""
    with open_job(device) as (keeper, job):
        saving = keeper.save() if is_last_rank() else None
        job.train(1)
        assert_saved(saving, twin(0))


def a_save_follows_a_step_that_is_only_queued_on_a_side_stream(device):
    for snapshot in ("copy", "lazy"):
        config = {"checkpoint": {"snapshot": snapshot}}
        with device.side_stream(), open_job(device, config=config) as (keeper, job):
            job.optimizer.register_step_pre_hook(lambda *_: device.delay(LATE_SECONDS))
            job.train(2)
            saving = keeper.save(snapshot) if is_last_rank() else None
            job.train(2)
            assert_saved(saving, twin(2))


def the_state_may_be_overwritten_once_a_copy_has_returned(device):
    """Through a pool that is smaller, and with a transposed weight."""
    model = torch.nn.Linear(1000, 3000, device=device.type)
    model.weight.data = model.weight.data.T.contiguous().T
    dist.broadcast(model.bias.data, 0)
    model.weight.data.copy_(model.bias.data[:, None] * torch.arange(1000, device=device.type))
    expected = copy.deepcopy(model).cpu().state_dict()
    with shardkeep.Keeper({"checkpoint": {"pool_mib": 4}}) as keeper:
        keeper.track(model=model)
        saving = keeper.save()
        model.weight.data.zero_()
        assert_same(under("model", shardkeep.read(saving.wait())), expected)
        device.delay(LATE_SECONDS)
        model.bias.data.zero_()
        keeper.load()
    assert_same(model.cpu().state_dict(), expected)


def a_rewrite_on_one_rank_fails_the_save(device):
    with open_job(device) as (keeper, job):
        job.train(1)
        if dist.get_rank() == 1:
            device.delay(LATE_SECONDS)
            device.note_written([local(job.model.embed.weight).data.zero_()])
        if dist.get_rank() == 0:
            assert "on all ranks" in error_of(keeper.save)
        job.train(1)


def one_rank_gathers_what_one_process_on_the_cpu_trains(device):
    for engine in ENGINES:
        with open_job(device, engine) as (keeper, job):
            job.train(3)
            weights = keeper.state_dict("model") if is_last_rank() else None
            job.train(1)
        if weights is not None:
            assert_matches(weights, twin(3))


def a_resume_repeats_the_losses_and_the_dropout(device):
    for engine, snapshot in zip(ENGINES, ["copy", "lazy"] * 4, strict=False):
        config = {"checkpoint": {"snapshot": snapshot, "dir": engine}}
        with open_job(device, engine, config, dropout=0.3) as (keeper, job):
            job.train(2)
            if is_last_rank():
                keeper.save()
            unbroken = job.train(2)
        with open_job(device, engine, config, dropout=0.3) as (keeper, job):
            job.steps = keeper.load()
            assert torch.stack(job.train(2)).equal(torch.stack(unbroken)), engine


def cases(launch):
    checks = [
        one_rank_saves_before_the_first_step,
        a_save_follows_a_step_that_is_only_queued_on_a_side_stream,
        the_state_may_be_overwritten_once_a_copy_has_returned,
        *([a_rewrite_on_one_rank_fails_the_save] if launch.ranks > 1 else []),
        one_rank_gathers_what_one_process_on_the_cpu_trains,
        a_resume_repeats_the_losses_and_the_dropout,
    ]
    return [Case(check.__name__.replace("_", " "), check, launch, SECONDS) for check in checks]
