"""Checkpoints that are copied between directories, and jobs that are set back."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch.distributed as dist

from frameworks import Script
from native import FORMATS
from ranks import DEADLINE, Signal, cli, logged, manifest_of, names_in, run
from trainers import make_trainer
from training import Job


def train(directory, steps, source=None, ranks=1, during=lambda step: None, **rules):
    """Saves after each step. Returns the step that it started from, and the warnings."""

    def script(rank):
        job = Job("ddp" if ranks > 1 else "local")
        with job.keeper({"checkpoint": {"dir": directory, **rules}}) as keeper:
            job.steps = start = keeper.load(source)
            for _ in range(steps):
                job.step()
                keeper.save().wait()
                if rank == 0:
                    during(keeper.step)
        return start, logged

    return run(ranks, script)[0]


def steps_in(directory):
    return sorted(int(name.removeprefix("checkpoint-")) for name in names_in(directory))


def copy_back(step):
    shutil.copytree(f"scratch/checkpoint-{step}", f"store/checkpoint-{step}")


def test_a_descendant_that_is_copied_back_is_the_newest():
    train("store", 4, ranks=2, keep=2)
    train("scratch", 1, "store", ranks=2)
    copy_back(5)
    assert train("store", 1, ranks=2, keep=2) == (5, [])
    assert steps_in("store") == [5, 6]


def test_one_that_arrives_during_a_job_is_kept_and_every_later_load_tells_of_it():
    train("store", 1)
    train("scratch", 8, "store", keep=1)
    _, (warning,) = train("store", 3, during=lambda step: step == 2 and copy_back(9), keep=1)
    assert "checkpoint-9 (step 9) is not pruned" in warning
    start, (on_load, on_pruning) = train("store", 1, keep=1)
    assert "checkpoint-4 (step 4) is taken since it was saved last" in on_load
    assert (start, on_pruning, steps_in("store")) == (4, warning, [5, 9])
    assert "another run or branch than checkpoint-9" in cli("export", "store", "out").stderr


def test_one_whose_number_the_job_reaches_is_moved_out_of_the_way():
    train("store", 1)
    train("scratch", 2, "store")
    _, (warning,) = train("store", 2, during=lambda step: step == 2 and copy_back(3))
    (aside,) = Path("store").glob("other-checkpoint-3-*")
    assert f"was moved to {aside.resolve()}. " in warning
    assert manifest_of(aside)["id"] == manifest_of("scratch/checkpoint-3")["id"]
    assert cli("verify", "store", "--all").stdout.count("is whole") == 4


@pytest.mark.parametrize("only", [None, ["model"]])
def test_a_job_that_starts_afresh_prunes_what_was_there_and_keeps_what_comes(only):
    train("store", 1)
    train("scratch", 8, "store", keep=1)
    job = Job("local")
    with job.keeper({"checkpoint": {"dir": "store", "keep": 1}}) as keeper:
        if only:
            keeper.load(only=only)
        copy_back(9)
        keeper.save()
    assert steps_in("store") == [0, 9]


def test_a_snapshot_of_a_live_run_made_with_hard_links_is_resumed():
    def snapshot(_):
        subprocess.run(["cp", "-al", "store", "snapshot"], check=True, timeout=DEADLINE)
        ready.set()
        done.wait()

    def either(rank):
        dist.destroy_process_group()
        with Job("local").keeper({"checkpoint": {"dir": ["store", "snapshot"][rank]}}) as keeper:
            if rank == 0:
                return snapshot(keeper.save().wait())
            ready.wait()
            keeper.load()
            done.set()
            return keeper.save().wait().name

    ready, done = Signal(), Signal()
    assert run(2, either)[1] == "checkpoint-0"


def test_a_rollback_wins_and_is_no_reason_for_a_warning():
    train("store", 5)
    assert train("store", 1, "store/checkpoint-2") == (2, [])
    assert train("store", 1, keep=2) == (3, [])
    assert steps_in("store") == [3, 4]


def test_a_checkpoint_of_format_1_is_older_than_what_is_saved_now():
    train("store", 1)
    shutil.copytree(FORMATS[1], "store/checkpoint-7")
    assert train("store", 1, keep=1)[0] == 1
    assert steps_in("store") == [2, 7]


@pytest.mark.parametrize("framework", ["accelerate", "trainer"])
def test_a_frameworks_resume_from_the_newest_is_no_rollback(framework):
    """The newest is damaged, as a copy is until its last file has come."""

    def finish_copy(*_):
        if not missing.exists():
            Path("aside").rename(missing)

    def with_accelerate(resumes):
        script = Script("local")
        if resumes:
            script.accelerator.load_state("run")
            finish_copy()
        for step in (3, 4) if resumes else (1, 2):
            script.train(1)
            script.accelerator.save_state(f"run/checkpoint-{step}")

    def with_trainer(resumes):
        trainer = make_trainer("local", max_steps=4 if resumes else 2)
        if resumes:
            trainer.model.register_forward_hook(finish_copy)
        trainer.train(resume_from_checkpoint=resumes)

    job = with_accelerate if framework == "accelerate" else with_trainer
    run(1, lambda rank: job(False))
    Path("run/checkpoint-2").rename("run/checkpoint-20")
    missing = next(Path("run/checkpoint-20").glob("*data0*"))
    missing.rename("aside")
    Path("shardkeep.toml").write_text("[checkpoint]\nkeep = 1")
    run(1, lambda rank: job(True))
    assert steps_in("run") == [4, 20]


def test_a_copy_whose_manifest_comes_after_the_jobs_own_commit_is_whole():
    train("far", 2)
    source = Path("far/checkpoint-2")

    def arrive(step):
        shutil.copytree(
            source, "run/checkpoint-2", ignore=shutil.ignore_patterns("*.json"), dirs_exist_ok=True
        )

    train("run", 2, during=arrive, keep=1)
    shutil.copy(source / "shardkeep.json", "run/checkpoint-2")
    assert cli("verify", "run").returncode == 0


def test_a_copy_whose_files_have_their_sizes_before_their_bytes_is_not_pruned():
    train("run", 2, keep=1)
    train("far", 4, source="run", keep=1)
    shutil.copytree("far/checkpoint-6", "run/checkpoint-6")
    file = next(Path("run/checkpoint-6").glob("*data0*"))
    file.write_bytes(bytes(file.stat().st_size))
    assert train("run", 2, keep=1)[0] == 2
    assert names_in("run") == ["checkpoint-4", "checkpoint-6"]
