"""A keeper that the script drops gives back what it holds, once no rank can need it."""

import gc
import os
import weakref

import pytest
import torch.distributed as dist

import shardkeep
from ranks import logged, names_in, run, thread_names, wait_until
from training import Job, assert_near, twin


def holdings():
    ours = {name for name in thread_names() if name.startswith(("shardkeep", "ZMQ"))}
    return ours, len(os.listdir("/proc/self/fd"))


def is_freed(reference):
    gc.collect()
    return reference() is None


@pytest.mark.parametrize("settings", [{}, {"every_steps": 2, "save_on_signal": True}])
def test_a_sweep_that_closes_no_keeper_holds_no_more_than_one(settings):
    def trial(number):
        job = Job("local")
        keeper = job.keeper({"checkpoint": {"dir": f"run{number}", **settings}})
        job.train(2)
        if not settings:
            keeper.save()
        return weakref.ref(job.bare), holdings()[1]

    def script(rank):
        before = holdings()
        models, descriptors = zip(*map(trial, range(5)), strict=True)
        assert max(descriptors) < before[1] + 40
        assert all(map(is_freed, models[: -1 if settings else None]))
        if not settings:
            wait_until(lambda: holdings() == before)
        return logged

    assert run(1, script) == [[]]
    for number in range(5):
        assert_near(shardkeep.read(f"run{number}"), twin(2))


def test_a_rank_that_has_dropped_its_keeper_serves_until_all_have():
    def script(rank):
        job = Job("full_shard")
        job.step()
        before, keeper = holdings(), job.keeper()
        if rank == 1:
            del keeper
            gc.collect()
        for _ in range(2):
            job.step()
            if rank == 0:
                keeper.save("out")
        keeper = None
        job.train(20)  # while it closes
        wait_until(lambda: holdings() == before)
        model = weakref.ref(job.bare)
        del job
        wait_until(lambda: is_freed(model))
        dist.barrier()
        return logged

    assert run(2, script) == [[], []]
    assert_near(shardkeep.read("out"), twin(3))


def test_one_that_saves_unasked_goes_on_until_another_trial_begins_and_then_says_so():
    def script(rank):
        first, second = Job("ddp"), Job("ddp")
        first.keeper({"checkpoint": {"every_steps": 1}})
        second.keeper({"checkpoint": {"every_steps": 1, "dir": "second"}})
        first.train(2)
        with shardkeep.Keeper() as evaluator:
            evaluator.track(model=first.model)
        first.step()
        assert logged == []
        with Job("ddp").keeper():
            wait_until(lambda: "checkpoint-3" in names_in())
        first.train(2)
        second.step()
        return logged

    for (warning,) in run(2, script):
        assert "steps are no longer saved" in warning
    assert names_in() == [f"checkpoint-{step}" for step in (1, 2, 3)]
    assert names_in("second") == ["checkpoint-1"]
