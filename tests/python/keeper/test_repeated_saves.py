"""Saves use cached descriptions and plans, which must follow whatever a script changes."""

import contextlib
import gc
import os
import weakref

import pytest
import torch
from torch import nn

import shardkeep
from counting import Counting
from ranks import logged, run
from training import Box, Job, assert_same, local, stitch, under


def replace_state(job):
    for state in job.optimizer.state.values():
        state["exp_avg"] = state["exp_avg"] + 1


def swap_state(job):
    for state in job.optimizer.state.values():
        state["exp_avg"], state["exp_avg_sq"] = state["exp_avg_sq"], state["exp_avg"]


def rename_state(job):
    for state in job.optimizer.state.values():
        state["variance"] = state.pop("exp_avg_sq")


def add_module(job):
    job.bare.more = nn.Linear(2, 2)
    for weight in job.bare.more.parameters():
        nn.init.ones_(weight)


def add_group(job):
    add_module(job)
    job.optimizer.add_param_group({"params": job.bare.more.parameters()})


def rename_module(job):
    job.bare.last = job.bare._modules.pop("head")


def give_new_data(job):
    job.bare.first.weight.data = job.bare.first.weight.data * 2


def transpose_in_place(job):
    job.bare.first.weight.data = job.bare.first.weight.data.T


def reinterpret(job):
    job.bare.first.weight.data = job.bare.first.weight.data.view(torch.float16)


def replace_weight(job):
    job.bare.head.bias = nn.Parameter(torch.full((1,), 7.0))
    job.optimizer.param_groups[0]["params"][-1] = job.bare.head.bias


CHANGES = {
    "full_shard": [replace_state, swap_state, rename_state, add_module, add_group, rename_module],
    "local": [replace_state, give_new_data, transpose_in_place, reinterpret, replace_weight],
}


@pytest.mark.parametrize("strategy", CHANGES)
def test_a_save_follows_what_has_changed_since_the_last(strategy):
    def script(rank):
        helds = {}
        for change in CHANGES[strategy]:
            job = Job(strategy)
            with job.keeper() as keeper:
                job.step()
                for name in ("first", "same", "changed"):
                    if name == "changed":
                        change(job)
                    keeper.mark()
                    if rank == 0:
                        keeper.save(f"{change.__name__}/{name}").wait()
                    helds[f"{change.__name__}/{name}"] = job.held()
                    torch.distributed.barrier()
        return helds

    ranks = run(2 if strategy == "full_shard" else 1, script)
    for path in ranks[0]:
        saved = {k: v for k, v in shardkeep.read(path).items() if isinstance(v, torch.Tensor)}
        assert_same(saved, stitch([helds[path] for helds in ranks]))


def test_values_that_change_under_a_cached_plan_are_saved_from_any_caller():
    def script(rank):
        job, box = Job("full_shard"), Box(best=0)
        with job.keeper(box=box) as keeper:
            for step in range(1, 7):
                job.step()
                box.state["best"] = step // 2
                job.optimizer.param_groups[0]["lr"] = step / 100
                if rank == step // 4:
                    keeper.save()
            job.step()
        for step in range(1, 7):
            with job.keeper(box=box) as keeper:
                keeper.load(f"checkpoints/checkpoint-{step}")
            assert (box.state["best"], job.optimizer.param_groups[0]["lr"]) == (
                step // 2,
                step / 100,
            )

    run(2, script)


def test_a_conjugate_view_is_saved_with_its_values_of_now():
    model = nn.Module()
    values = torch.tensor([1 + 2j])
    model.weight = nn.Parameter(values.conj(), requires_grad=False)
    with shardkeep.Keeper() as keeper:
        keeper.track(model=model)
        keeper.save("first").wait()
        values.mul_(2)
        keeper.save("second").wait()
    assert under("model", shardkeep.read("second"))["weight"].item() == 2 - 4j


def test_a_description_keeps_no_state_alive():
    def script(_):
        job = Job("full_shard")
        with job.keeper() as keeper:
            job.step()
            keeper.save().wait()
            moment = job.optimizer.state[job.bare.first.weight]["exp_avg"]
            memory = weakref.ref(local(moment).untyped_storage())
            del moment
            assert memory() is not None
            job.optimizer.state.clear()
            assert memory() is None

    run(2, script)


def test_a_removed_module_is_freed_on_a_rank_that_never_calls():
    def script(rank):
        job = Job("full_shard")
        job.bare.teacher = nn.Linear(2, 2).requires_grad_(False)
        teacher = weakref.ref(job.bare.teacher)
        with job.keeper() as keeper:
            job.step()
            del job.bare.teacher
            keeper.mark()
            if rank == 0:
                keeper.save().wait()
            torch.distributed.barrier()
            gc.collect()
            assert teacher() is None

    run(2, script)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_modules_of_torchscript_are_saved_and_loaded():
    def build():
        scripted = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.GELU())
        # Public in torch 2.11, and no longer in 2.16.
        model = nn.Sequential(torch.jit._script.script(scripted), nn.Linear(2, 1))
        return model, torch.optim.AdamW(model.parameters())

    model, optimizer = build()
    with shardkeep.Keeper() as keeper:
        keeper.track(model=model, optimizer=optimizer)
        for _ in range(2):
            model(torch.randn(4, 2)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            keeper.save().wait()
    again, its_optimizer = build()
    with shardkeep.Keeper() as keeper:
        keeper.track(model=again, optimizer=its_optimizer)
        assert keeper.load() == 2
    assert_same(again.state_dict(), model.state_dict())
    torch.testing.assert_close(
        its_optimizer.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0
    )


@pytest.mark.parametrize("resumes", [False, True])
def test_a_frozen_base_that_exceeds_the_pool_is_linked_only_while_its_file_is_whole(resumes):
    def start():
        return Counting(frozen_mib=16, dir="run", pool_mib=4)

    def save(job):
        job.step()
        folder = job.keeper.save().wait()
        assert torch.equal(shardkeep.read(folder)["model/base"], job.model.base)
        return next(folder.glob("*frozen*"))

    with contextlib.ExitStack() as stack:
        job = stack.enter_context(start())
        first = save(job)
        if resumes:
            job.keeper.close()
            job = stack.enter_context(start())
            job.load()
        assert save(job).samefile(first)
        before = first.stat()
        with first.open("r+b") as file:
            file.seek(before.st_size // 2)
            file.write(b"rot")
        os.utime(first, ns=(before.st_atime_ns, before.st_mtime_ns))
        third = save(job)
        assert not third.samefile(first)
        job.model.base.data[-1] = 0
        assert not save(job).samefile(third)


def test_replicas_that_part_between_two_saves_on_all_ranks_are_saved_as_rank_0_has_them():
    def script(rank):
        model = nn.Module()
        model.weight = nn.Parameter(torch.arange(2.0**20))
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model)
            for step in range(4):
                model.weight.data += 1
                model.weight.data[-77] += rank * (step == 3)
                torch.distributed.barrier()
                keeper.save(f"saved{step}").wait()
        return logged

    assert ["on rank 1 it differs" in one for one in run(2, script)[0]] == [True]
    for step in range(4):
        saved = shardkeep.read(f"saved{step}")["model/weight"]
        assert torch.equal(saved, torch.arange(2.0**20) + step + 1)
