"""checkpoint.local_dir, in front of a bucket or a folder."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch.distributed as dist

from counting import Counting, step_in
from ranks import Signal, dawdle, error_of, launch, logged, names_in, run
from sandbox import Hosts, sandboxed
from trainers import losses_of, make_trainer


def copies(folder="fast"):
    return sorted(path.name for path in Path(folder).glob("*/*/checkpoint*"))


def test_saves_go_on_while_the_bucket_is_stuck_and_the_drain_skips_to_the_newest(bucket):
    def script(rank):
        settings = {"dir": bucket.run, "local_dir": "fast", "keep_every_steps": 4, "keep": 9}
        with Counting(**settings, local_copies=4) as job:
            bucket.proxy.holds_data.value = True
            savings = []
            for _ in range(7):
                job.step()
                if rank == 1:
                    savings.append(job.keeper.save())
                    savings[-1].wait(local=True)
                    assert len(copies()) <= 4
            if rank == 1:
                assert not any(one.done() for one in savings)
                bucket.proxy.holds_data.value = False
                assert step_in(savings[4].wait()) == 7
        assert logged == []

    run(2, script)
    assert bucket.names() == ["checkpoint-1", "checkpoint-4", "checkpoint-7"]
    assert [step_in(f"{bucket.run}/checkpoint-{step}") for step in (1, 4)] == [1, 4]
    assert copies() == ["checkpoint-7"]


def test_a_save_waits_for_room(bucket):
    with Counting(dir=bucket.run, local_dir="fast", local_copies=2, snapshot="lazy") as job:
        bucket.proxy.holds_data.value = True
        for _ in range(2):
            job.step()
            job.keeper.save().wait(local=True)
        job.step()
        third = job.keeper.save()
        dawdle()
        assert copies() == ["checkpoint-1", "checkpoint-2"]
        bucket.proxy.holds_data.value = False
        assert step_in(third.wait()) == 3


def test_a_restart_takes_the_local_copy_if_it_is_whole_and_the_run_was_not_emptied(bucket):
    settings = {"mib": 4, "dir": bucket.run, "local_dir": "fast"}
    saved = Signal()

    def dying(rank):
        job = Counting(**settings)
        job.step()
        job.keeper.save().wait()
        dist.barrier()
        bucket.proxy.holds_data.value = True
        job.step()
        job.keeper.save().wait(local=True)
        saved.set()
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    def restart(rank):
        bucket.proxy.heal()
        with Counting(**settings) as job:
            return job.load(), bucket.proxy.fetched.value > 2**20

    launch(2, dying)
    assert saved.is_set()
    bucket.proxy.holds_data.value = False
    assert run(3, restart) == [(2, False)] * 3
    shutil.copytree("fast", "spare")
    next(Path("fast").glob("*/*/checkpoint-2/*00001-data0*")).unlink()
    for older in Path("fast").glob("*/*/checkpoint-1"):
        shutil.rmtree(older)
    assert run(1, restart) == [(1, True)]
    shutil.copytree("spare", "fast", dirs_exist_ok=True)
    bucket.empty()
    assert run(1, restart) == [(0, False)]


def test_a_local_copy_stands_in_for_a_far_one_with_a_damaged_manifest(bucket):
    with Counting(dir=bucket.run, local_dir="fast") as job:
        for _ in range(2):
            job.step()
            job.keeper.save().wait()
    bucket.damage("run/checkpoint-2/", "shardkeep.json", at=60)
    with Counting(dir=bucket.run, local_dir="fast") as job:
        assert job.load() == 2


def test_a_drain_that_fails_says_where_the_checkpoint_is(bucket):
    with Counting(dir=bucket.run, local_dir="fast") as job:
        bucket.proxy.refuses_writes.value = True
        job.step()
        saving = job.keeper.save()
        saving.wait(local=True)
        assert f"not copied to {bucket.run}, and stays in checkpoint.local" in error_of(saving.wait)
        bucket.proxy.refuses_writes.value = False
        job.step()
        assert step_in(job.keeper.save().wait()) == 2


@pytest.mark.parametrize("loses_a_host", [False, True])
def test_hosts_read_each_others_parts(loses_a_host):
    def script(last):
        def rank_main(rank):
            with Counting(4, dir="run", local_dir="disk/fast", keep=1) as job:
                first = job.load()
                for _ in range(first, last):
                    job.step()
                    if rank == 0:
                        job.keeper.save()
                return first, logged

        return rank_main

    def main():
        hosts = Hosts(2)
        run(2, script(3), place=hosts.placing(0, 1))
        assert names_in("run") == ["checkpoint-3"]
        if loses_a_host:
            shutil.rmtree("disk1/fast")
        else:
            for file in Path("run/checkpoint-3").glob("*data0*"):
                file.write_bytes(b"")
        return run(3, script(4), place=hosts.placing(1, 0, 1))[0]

    first, warnings = sandboxed(main)
    assert first == 3
    assert any("no longer have all of checkpoint-3" in one for one in warnings) == loses_a_host
    assert step_in("run") == 4


def test_trainers_own_files_go_through_it():
    def script(resumes):
        def rank_main(rank):
            trainer = make_trainer("ddp", seed=resumes, max_steps=2 + resumes)
            trainer.train(resume_from_checkpoint=bool(resumes) or None)
            return losses_of(trainer)

        return rank_main

    Path("shardkeep.toml").write_text('[checkpoint]\ndir = "run"\nlocal_dir = "fast"\n')
    losses = run(2, script(0))[0]
    assert Path("run/checkpoint-2/model.safetensors").exists()
    Path("run/checkpoint-2/trainer_state.json").write_text("damaged")
    resumed = run(2, script(1))[0]
    assert (resumed[:2], len(resumed)) == (losses, 3)
    assert Path("run/checkpoint-2/trainer_state.json").read_text() == "damaged"
    assert copies() == ["checkpoint-3"]
