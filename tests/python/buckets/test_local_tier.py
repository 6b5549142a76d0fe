"""checkpoint.local_dir, in front of a bucket or a folder."""

import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers

import shardkeep
from counting import Counting, step_in
from ranks import Signal, dawdle, error_of, launch, logged, names_in, run, wait_until
from sandbox import Hosts, sandboxed
from trainers import losses_of, make_trainer


def copies(folder="fast"):
    return sorted(path.name for path in Path(folder).glob("*/*/checkpoint*"))


def committed_in(bucket):
    """The proxy lets the writes of a dead job through late, which leaves other files there."""
    return [key.split("/")[0] for key in bucket.sizes("run/") if key.endswith("/shardkeep.json")]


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

    def restore():
        shutil.rmtree("fast")
        shutil.copytree("spare", "fast")

    launch(2, dying)
    assert saved.is_set()
    bucket.proxy.holds_data.value = False
    shutil.copytree("fast", "spare")
    next(Path("fast").glob("*/*/checkpoint-2/*00001-data0*")).unlink()
    for older in Path("fast").glob("*/*/checkpoint-1"):
        shutil.rmtree(older)
    assert run(1, restart) == [(1, True)]
    restore()
    assert run(3, restart) == [(2, False)] * 3
    assert step_in(f"{bucket.run}/checkpoint-2") == 2
    bucket.empty()
    assert run(1, restart) == [(0, False)]


@pytest.mark.parametrize("is_seen", [True, False])
@pytest.mark.parametrize("recovers", [True, False])
def test_closing_tries_again_to_copy_a_checkpoint_that_is_only_local(bucket, is_seen, recovers):
    def script(rank):
        job = Counting(dir=bucket.run, local_dir="fast")
        job.step()
        job.keeper.save().wait()
        dist.barrier()
        bucket.proxy.refuses_writes.value = True
        job.step()
        saving = job.keeper.save()
        wait_until(saving.done)
        assert not is_seen or "was not copied" in error_of(saving.wait)
        dist.barrier()
        job.step()
        bucket.proxy.refuses_writes.value = not recovers
        if recovers or (rank == 1 and is_seen):
            return job.keeper.close()
        return "was not copied" in error_of(job.keeper.close)

    assert run(2, script) == ([None, None] if recovers else [True, None if is_seen else True])
    assert step_in(bucket.run) == (2 if recovers else 1)


def die_with_undrained_copies(bucket, settings, steps):
    def script(rank):
        job = Counting(**settings)
        bucket.proxy.holds_data.value = True
        for _ in range(steps):
            job.step()
            job.keeper.save().wait(local=True)
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    launch(2, script)


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_restart_drains_what_a_dead_job_owed_while_it_trains(bucket, ranks):
    settings = {"dir": bucket.run, "local_dir": "fast", "keep_every_steps": 3, "local_copies": 4}

    def restart(rank):
        with Counting(**settings, keep=9) as job:
            assert job.load() == 5
            job.step()
            assert rank > 0 or committed_in(bucket) == []  # the ranks share that connection
            dist.barrier()
            bucket.proxy.holds_data.value = False
        assert [line for line in logged if "saved on 2 ranks" not in line] == []

    die_with_undrained_copies(bucket, settings, 5)
    run(ranks, restart)
    assert committed_in(bucket) == ["checkpoint-3", "checkpoint-5"]
    assert [step_in(f"{bucket.run}/checkpoint-{step}") for step in (3, 5)] == [3, 5]
    assert bucket.uploads() == []


def test_the_path_of_a_local_commit_can_be_loaded_after_a_kill(bucket):
    settings = {"dir": bucket.run, "local_dir": "fast"}
    die_with_undrained_copies(bucket, settings, 2)
    with Counting(**settings) as job:
        assert "does not exist" in error_of(job.load, f"{bucket.run}/checkpoint-7")
        assert job.load(f"{bucket.run}/checkpoint-2") == 2
        bucket.proxy.holds_data.value = False
    assert step_in(f"{bucket.run}/checkpoint-2") == 2


def test_a_local_dir_that_is_no_folder_is_named_at_the_start():
    Path("fast").touch()
    assert "checkpoint.local_dir is" in error_of(lambda: Counting(dir="run", local_dir="fast"))


def test_the_copies_of_a_dead_job_go_before_the_first_of_the_next_is_whole(bucket):
    settings = {"dir": bucket.run, "local_dir": "fast", "local_copies": 2}

    def run_out_of_room(rank):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        with Counting(**settings) as job:
            assert "was not saved" in error_of(lambda: job.keeper.save().wait())

    die_with_undrained_copies(bucket, settings, 2)
    assert copies() == ["checkpoint-1", "checkpoint-2"]
    run(1, run_out_of_room)
    assert copies() == []


def test_copies_take_over_the_files_of_earlier_ones_and_leave_none_behind(bucket):
    def data_files():
        return {path.stat().st_ino for path in Path("fast").rglob("*data0*")}

    with Counting(frozen_mib=1, dir=bucket.run, local_dir="fast", keep=9) as job:
        held = []  # so that no number is given out again
        for step in range(1, 7):
            job.step()
            if step == 4:
                job.model.base.data = job.model.base[:1000].clone()
                job.keeper.track(model=job.model)
            job.keeper.save().wait()
            held += [path.open() for path in Path("fast").rglob("*data0*")]
            assert copies() == [f"checkpoint-{step}"]
        assert len({os.fstat(file.fileno()).st_ino for file in held}) == 2
    assert len(data_files()) == 1
    assert [step_in(f"{bucket.run}/checkpoint-{step}") for step in range(1, 7)] == [*range(1, 7)]
    assert step_in(next(Path("fast").glob("*/*/checkpoint-6"))) == 6


def test_a_reader_beside_the_live_job_keeps_to_the_runs_directory(bucket):
    settings = {"dir": bucket.run, "local_dir": "fast"}
    saved, read = Signal(), Signal()

    def train():
        with Counting(**settings) as job:
            job.step()
            job.keeper.save().wait()
            bucket.proxy.holds_data.value = True
            job.step()
            job.keeper.save().wait(local=True)
            saved.set()
            read.wait()
            bucket.proxy.holds_data.value = False

    def evaluate():
        saved.wait()
        with shardkeep.Keeper({"checkpoint": settings}) as keeper:
            model = torch.nn.ParameterDict({"weight": torch.zeros(2**15).double()})
            keeper.track(model=model)
            keeper.load(only=["model"])
        read.set()
        return int(model["weight"][0])

    def on_its_own(rank):
        dist.destroy_process_group()
        return (train, evaluate)[rank]()

    assert run(2, on_its_own)[1] == 1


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


def test_trainer_goes_on_while_the_bucket_is_stuck(bucket):
    class Releasing(transformers.TrainerCallback):
        def on_train_end(self, *_, **__):
            assert committed_in(bucket) == []
            bucket.proxy.holds_data.value = False

    def script(rank):
        options = {"output_dir": bucket.run, "max_steps": 4, "save_steps": 1}
        make_trainer("ddp", callbacks=[Releasing()] if rank == 0 else [], **options).train()
        assert rank > 0 or "checkpoint-4/trainer_state.json" in bucket.sizes("run/")

    Path("shardkeep.toml").write_text(f'[checkpoint]\ndir = "{bucket.run}"\nlocal_dir = "fast"\n')
    bucket.proxy.holds_data.value = True
    run(2, script)
    assert committed_in(bucket) == ["checkpoint-1", "checkpoint-4"]


def test_what_is_left_over_is_drained_with_its_hooks_files_though_rank_0_is_on_another_host():
    def script(resumes):
        def rank_main(rank):
            trainer = make_trainer("ddp", seed=resumes, max_steps=2)
            trainer.train(resume_from_checkpoint=bool(resumes) or None)
            trainer.accelerator.free_memory()

        return rank_main

    def main():
        hosts = Hosts(2)
        run(2, script(0), place=hosts.placing(0, 1))
        state = Path("run/checkpoint-2/trainer_state.json").read_text()
        # As if the job had died before its first drain.
        shutil.rmtree("run")
        next(Path("disk0/fast").glob("*/drained")).unlink()
        run(2, script(1), place=hosts.placing(1, 0))
        return state

    Path("shardkeep.toml").write_text('[checkpoint]\ndir = "run"\nlocal_dir = "disk/fast"\n')
    assert sandboxed(main) == Path("run/checkpoint-2/trainer_state.json").read_text()
    assert "model/lm_head.weight" in shardkeep.read("run/checkpoint-2")


@pytest.mark.parametrize("ending", ["at once", "beside another save", "after uneven steps"])
def test_closing_waits_for_the_first_try_before_it_tries_again(bucket, ending):
    bucket.proxy.refuses_once.value = b"PUT.*checkpoint-1/.*00000-data"

    def script(rank):
        job = Counting(dir=bucket.run, local_dir="fast")
        job.step()
        saving = job.keeper.save()
        if ending == "beside another save":
            try:
                job.keeper.save(f"{bucket.url}/final")
            except shardkeep.StorageError:  # the first one's, if that has failed by now
                saving = None
        elif ending == "after uneven steps" and rank == 0:
            job.model.weight.grad = torch.zeros_like(job.start)
            job.optimizer.step()
        job.keeper.close()
        return step_in(saving.wait() if saving else f"{bucket.run}/checkpoint-1")

    assert run(2, script) == [1, 1]
    assert not bucket.proxy.refuses_once.value


def test_closing_tells_of_a_best_checkpoint_that_never_arrived(bucket):
    job = Counting(dir=bucket.run, local_dir="fast", keep_best=1, metric="loss", best="lowest")
    bucket.proxy.holds_data.value, bucket.proxy.refuses.value = True, b"PUT.*checkpoint-1/.*data"
    for loss in (0.1, 0.9):
        job.step()
        job.keeper.set_metrics(loss=loss)
        job.keeper.save().wait(local=True)
    bucket.proxy.holds_data.value = False
    assert "checkpoint-1 was not copied" in error_of(job.keeper.close)


def test_a_late_drain_prunes_nothing_since_a_framework_may_have_spared_it(bucket):
    with Counting(dir=bucket.run, local_dir="fast", keep=1) as job:
        job.step()
        job.keeper.save().wait()
        bucket.proxy.refuses_writes.value = True
        job.step()
        wait_until(job.keeper.save().done)
        bucket.proxy.refuses_writes.value = False
    assert bucket.names() == ["checkpoint-1", "checkpoint-2"]


def test_finished_runs_give_up_their_room_and_live_ones_do_not():
    with Counting(dir="live", local_dir="fast") as live:
        live.step()
        live.keeper.save().wait()
        for trial in range(3):
            with Counting(dir=f"trial-{trial}", local_dir="fast") as job:
                job.step()
                job.step()
                job.keeper.save()
        found = sorted(one.parent.name for one in Path("fast").rglob("shardkeep.json"))
        assert found == ["checkpoint-1", "checkpoint-2"]


def test_a_local_copy_counts_again_after_the_run_was_set_back(bucket):
    settings = {"dir": bucket.run, "local_dir": "fast"}

    def script(first, dies):
        with Counting(**settings) as job:
            assert job.load() == first
            bucket.proxy.holds_data.value = dies
            for _ in range(2):
                job.step()
                job.keeper.save().wait(local=dies)
            if dies:
                os.kill(os.getpid(), signal.SIGKILL)

    run(1, lambda _: script(0, False))
    bucket.empty("run/checkpoint-2/")
    assert launch(1, lambda _: script(1, True))[0].exit_code == -signal.SIGKILL
    bucket.proxy.holds_data.value = False
    run(1, lambda _: script(3, False))


def test_preemption_waits_for_the_bucket(bucket):
    def script(rank):
        settings = {"local_dir": "fast", "save_on_signal": True, "every_steps": 1}
        with pytest.raises(shardkeep.Preempted), Counting(dir=bucket.run, **settings) as job:  # noqa: PT012
            bucket.proxy.delay.value = 0.02
            for step in range(1000):
                job.step()
                if (step, rank) == (2, 1):
                    os.kill(os.getpid(), signal.SIGTERM)
        return int(job.model.weight[0] - job.start[0])

    assert run(2, script) == [step_in(bucket.run)] * 2
