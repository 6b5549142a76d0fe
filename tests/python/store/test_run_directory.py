"""What a job keeps in its directory, what it clears there, and whom it shares it with."""

import errno
import fcntl
import json
import os
import signal
from pathlib import Path

import pytest
import torch.distributed as dist

import shardkeep
from frameworks import Script
from ranks import CLAIM, README, Signal, cli, error_of, launch, logged, manifest_of, names_in, run
from sandbox import refuse_system_call
from trainers import make_trainer
from training import Job, assert_near, twin


def steps_in(directory="checkpoints"):
    return sorted(int(name.removeprefix("checkpoint-")) for name in names_in(directory))


def set_up_locks(has_locks):
    if not has_locks:
        refuse_system_call("flock", errno.ENOSYS)
        refuse_system_call("fcntl", errno.ENOLCK, (1, 0xFFFF, fcntl.F_SETLK))


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"keep": 2}, [8, 9]),
        ({"keep": 1, "trust_fsync": False}, [8, 9]),
        ({"keep_best": 2, "metric": "loss", "best": "lowest"}, [1, 5, 9]),
        ({"keep_best": 1, "metric": "loss", "best": "highest", "keep": 2}, [3, 8, 9]),
        ({"keep_every_steps": 4}, [4, 8, 9]),
    ],
)
def test_retention_holds_across_a_restart(settings, kept):
    losses = [0.1, 0.5, 7, float("nan"), 0.2, float("-inf"), None, 0.2, 3]

    def script(rank, end):
        job = Job("ddp")
        with job.keeper({"checkpoint": settings}) as keeper:
            for loss in losses[keeper.load() : end]:
                job.step()
                if rank == 1 and loss is not None:
                    keeper.set_metrics(loss=loss)
                keeper.mark()
                if rank == 0:
                    keeper.save()

    for end in (4, 9):
        run(2, lambda rank: script(rank, end))  # noqa: B023
    assert steps_in() == kept


def test_metrics_that_lack_the_configured_one_are_warned_of():
    def script(rank):
        settings = {"keep_best": 1, "metric": "val_loss", "best": "lowest"}
        with Job("local").keeper({"checkpoint": settings}) as keeper:
            assert "'loss' is 'low', which is not a number" in error_of(
                keeper.set_metrics, loss="low"
            )
            keeper.set_metrics(loss=0.5)
            keeper.save()
        return logged

    assert "no finite 'val_loss'" in run(1, script)[0][0]


def test_a_trainers_evaluation_gives_the_metrics():
    def script(rank):
        trainer = make_trainer("local", eval_strategy="steps", eval_steps=1, learning_rate=0.001)
        trainer.train()
        return [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]

    Path("shardkeep.toml").write_text('[checkpoint]\nkeep_best=1\nmetric="eval_loss"\nbest="max"')
    (losses,) = run(1, script)
    assert steps_in("run") == [1, 3]
    assert manifest_of("run/checkpoint-1")["metrics"]["eval_loss"] == max(losses)


def test_pruning_leaves_what_the_script_added():
    job = Job("local")
    with job.keeper({"checkpoint": {"keep": 1}}) as keeper:
        for _ in range(3):
            job.step()
            folder = keeper.save().wait()
            if job.steps == 1:
                (folder / "samples.png").touch()
    assert steps_in() == [1, 3]
    assert names_in("checkpoints/checkpoint-1") == ["samples.png"]
    assert cli("verify", "--all").returncode == 0


def beside_a_live_job(script, has_locks=True):
    """That job has saved step 1, and goes on afterwards. Returns its process, and the result."""
    saved, may_end = Signal(), Signal()

    def either(rank):
        dist.destroy_process_group()
        set_up_locks(has_locks)
        if rank == 1:
            saved.wait()
            result = script()
            may_end.set()
            return result
        job = Job("local")
        with job.keeper() as keeper:
            job.step()
            keeper.save().wait()
            saved.set()
            may_end.wait()
            job.step()
            keeper.save()
        return os.getpid()

    return run(2, either)


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_second_live_job_may_neither_resume_nor_save(has_locks):
    def second():
        with Job("local").keeper() as keeper:
            return error_of(keeper.load), error_of(keeper.save, "checkpoints/best")

    process, messages = beside_a_live_job(second, has_locks)
    for message in messages:
        assert f"another live job (process {process} on " in message
        assert f"is using {Path('checkpoints').resolve()}" in message
    assert sorted(os.listdir("checkpoints")) == ["checkpoint-1", "checkpoint-2"]
    assert_near(shardkeep.read("checkpoints"), twin(2))


def test_a_job_that_only_reads_or_saves_elsewhere_is_welcome():
    def second():
        job = Job("local")
        with shardkeep.Keeper({"checkpoint": {"dir": "checkpoints"}}) as keeper:
            keeper.track(model=job.model)
            step = keeper.load()
        with job.keeper() as keeper:
            keeper.load("checkpoints")
            keeper.save("fork/checkpoint-1")
        return step, logged

    assert beside_a_live_job(second)[1] == (1, [])


def test_accelerate_and_trainer_are_refused_before_they_train():
    def script(rank):
        resumed = Script("ddp").accelerator.load_state
        return error_of(resumed), error_of(make_trainer("ddp", output_dir="checkpoints").train)

    with Job("local").keeper() as keeper:
        keeper.save().wait()
        for messages in run(2, script):
            assert all("another live job" in message for message in messages)


@pytest.mark.parametrize("when", ["before a save", "in a save"])
def test_a_lock_that_a_crashed_host_has_left_is_overruled_and_its_job_told_if_it_wakes(when):
    def second():
        claim = Path("checkpoints", CLAIM)
        record = json.loads(claim.read_text())
        os.kill(record["process"], signal.SIGSTOP)
        claim.write_text(json.dumps(record | {"boot": "another host's", "time": 0}))
        with Job("local").keeper() as keeper:
            step = keeper.load()
            os.kill(record["process"], signal.SIGCONT)
            woken.set()
            refused.wait()
        return step

    def either(rank):
        dist.destroy_process_group()
        if rank == 1:
            saved.wait()
            return second()
        with Job("local").keeper() as keeper:
            keeper.save().wait()
            if when == "before a save":
                be_suspended()
                message = error_of(keeper.save)
            else:
                save = keeper._core.save_with
                message = error_of(lambda: save(be_suspended, "checkpoints/checkpoint-9").wait())
            refused.set()
        return message

    def be_suspended(*_):
        saved.set()
        woken.wait()

    saved, woken, refused = Signal(), Signal(), Signal()
    message, step = run(2, either)
    assert ("another live job" in message, step) == (True, 0)
    assert names_in() == ["checkpoint-0"]


def test_all_ranks_hear_of_the_refusal():
    def script(rank):
        with Job("ddp").keeper() as keeper:
            return error_of(keeper.load)

    with Job("local").keeper() as keeper:
        keeper.save().wait()
        assert all("another live job" in message for message in run(2, script))


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_killed_job_blocks_nobody_and_its_leftovers_are_cleared(has_locks):
    worker_may_end = Signal()

    def killed(rank):
        dist.destroy_process_group()
        set_up_locks(has_locks)
        job = Job("local")
        with job.keeper() as keeper:
            job.step()
            keeper.save().wait()
            # As a DataLoader's worker would, it outlives the rank with all of its descriptors.
            if os.fork() == 0:
                worker_may_end.wait()
                os._exit(0)
            keeper._core.save_with(lambda *_: os.kill(os.getpid(), signal.SIGKILL), None)

    def resumed(rank):
        dist.destroy_process_group()
        set_up_locks(has_locks)
        with Job("local").keeper() as keeper:
            return keeper.load()

    try:
        launch(1, killed)
        assert Path("checkpoints", CLAIM).exists()
        assert list(Path("checkpoints/checkpoint-1").glob("_shardkeep*"))
        assert run(1, resumed) == [1]
    finally:
        worker_may_end.set()
    assert not list(Path().rglob("_shardkeep*"))


def test_a_job_that_saves_nothing_leaves_no_directory():
    with Job("local").keeper({"checkpoint": {"dir": "runs/one"}}) as keeper:
        assert os.listdir() == []  # or a script would take it that there is a checkpoint
        assert keeper.load() == 0
        assert os.listdir("runs/one") == [CLAIM]
    assert os.listdir() == []


@pytest.mark.races
def test_a_path_is_resolved_while_its_folder_comes_and_goes():
    done = Signal()

    def script(rank):
        while rank == 1 and not done.is_set():
            Path("run").mkdir()
            Path("run").rmdir()
        if rank == 0:
            messages = {error_of(shardkeep.read, "run/a") for _ in range(5000)}
            done.set()
            assert not [text for text in messages if "cannot reach" in text]

    run(2, script)


def test_a_save_onto_the_runs_directory_warns_that_a_resume_would_miss_it():
    def rank_main(rank):
        with Job("local").keeper() as keeper:
            keeper.save("checkpoints")
        return logged

    ((warning,),) = run(1, rank_main)
    assert "is checkpoint.dir itself" in warning


def test_a_checkpoint_says_what_it_is_and_does_not_need_that_note():
    job = Job("local")
    with job.keeper({"checkpoint": {"keep": 1}}) as keeper:
        Path("own").mkdir()
        Path("own/README.txt").write_text("mine")
        for path in (None, "own", "own", None):
            job.step()
            note = keeper.save(path).wait() / README
            assert "shardkeep export FOLDER" in note.read_text()
        assert Path("own/README.txt").read_text() == "mine"
        assert names_in() == ["checkpoint-4"]
        note.unlink()
        assert keeper.load() == 4
