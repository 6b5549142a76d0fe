"""Promise 2: whole or absent, through kills, full disks, overwriting and pruning."""

import fcntl
import os
import resource
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch.distributed as dist
from torch import nn

import shardkeep
from ranks import README, error_of, launch, logged, manifest_of, names_in, run, wait_until
from training import (
    Job,
    Lora,
    assert_near,
    assert_same,
    local,
    stitch,
    twin,
)


def test_frozen_files_are_linked_while_their_content_is_unchanged():
    def frozen_inodes(step):
        files = sorted(Path(f"checkpoints/checkpoint-{step}").glob("*frozen*"))
        return [file.stat().st_ino for file in files]

    def script(rank):
        job = Job("full_shard", Lora)
        with job.keeper() as keeper:
            for step in range(1, 6):
                dist.barrier()
                if step == 3 and rank == 1:
                    local(job.bare.base.weight).data[-1, -1] += 1
                if step == 4 and rank == 0:
                    with next(Path("checkpoints/checkpoint-3").glob("*00001-frozen*")).open(
                        "r+b"
                    ) as f:
                        f.seek(-1, os.SEEK_END)
                        f.write(b"!")
                job.step()
                if rank == 0:
                    keeper.save().wait()
        return job.held()

    held = stitch(run(2, script))
    inodes = {step: frozen_inodes(step) for step in range(1, 6)}
    assert inodes[1] == inodes[2]
    assert [a == b for a, b in zip(inodes[2], inodes[3], strict=True)] == [True, False]
    assert [a == b for a, b in zip(inodes[3], inodes[4], strict=True)] == [True, False]
    assert inodes[4] == inodes[5]
    for step in range(1, 5):
        shutil.rmtree(f"checkpoints/checkpoint-{step}")
    assert_same(shardkeep.read("checkpoints"), held)


def test_a_link_source_that_the_script_removed_is_written_again():
    job = Job("local", Lora)
    with job.keeper() as keeper:
        shutil.rmtree(keeper.save().wait())
        job.step()
        assert_same(shardkeep.read(keeper.save().wait()), stitch([job.held()]))


@pytest.mark.parametrize("target", [None, "checkpoints/latest"])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_killed_after_its_first_file_costs_only_that_save(victim, target):
    def script(rank, die):
        job = Job("full_shard", Lora)
        with job.keeper() as keeper:
            job.steps = resumed = keeper.load()
            if not resumed:
                job.step()
                first = keeper.save(target).wait()
            held = job.held()
            job.step()
            if not die:
                keeper.save(target).wait()
                return resumed, held, job.held()
            if rank == victim:
                die_on_opening(next(first.glob(f"*-{rank:05}-frozen0.safetensors")))
            return error_of(lambda: keeper.save(target).wait())

    outcomes = launch(2, lambda rank: script(rank, die=True))
    assert outcomes[victim].exit_code == -signal.SIGKILL
    assert f"rank {victim} stopped answering" in outcomes[1 - victim].value
    survivor = shardkeep.read("checkpoints")
    if victim == 0:
        assert list(Path("checkpoints").rglob("_shardkeep*/*-00000-data0.safetensors"))

    resumed, loaded, saved = zip(*run(2, lambda rank: script(rank, die=False)), strict=True)
    assert resumed == (1, 1)
    assert_same(stitch(loaded), survivor)
    assert_same(shardkeep.read("checkpoints"), stitch(saved))
    assert names_in() == (["latest"] if target else ["checkpoint-1", "checkpoint-2"])
    assert not list(Path("checkpoints").rglob("_shardkeep*"))


def die_on_opening(path):
    """A save opens the last one's frozen file, to link it, once it has written its first file."""
    lease = os.open(path, os.O_RDONLY)
    fcntl.fcntl(lease, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lease, fcntl.F_SETLEASE, fcntl.F_WRLCK)


def test_a_new_directory_appears_only_when_whole():
    stop, seen = threading.Event(), {}

    def watch():
        while not stop.is_set():
            for path in Path("checkpoints").glob("checkpoint*"):
                seen.setdefault(path.name, sorted(os.listdir(path)))

    job = Job("local", lambda: nn.Linear(5, 100_000))
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        with job.keeper() as keeper:
            for _ in range(10):
                job.step()
                keeper.save()
        wait_until(lambda: len(seen) == 10)
    finally:
        stop.set()
        watcher.join()
    assert seen == {name: names_in(f"checkpoints/{name}") for name in names_in()}


def test_a_save_over_a_checkpoint_leaves_the_files_of_others_alone():
    Path("out/notes").mkdir(parents=True)
    foreign = ["model.safetensors", "notes/a.txt", "shardkeep-mine.safetensors"]
    for name in foreign:
        Path("out", name).write_text(name)
    job = Job("local")
    with job.keeper() as keeper:
        for _ in range(2):
            job.step()
            keeper.save("out")
    assert_same(shardkeep.read("out"), twin(2))
    assert all(Path("out", name).read_text() == name for name in foreign)
    listed = [file["name"] for file in manifest_of("out")["files"]]
    assert names_in("out") == sorted([*listed, *foreign[::2], "notes", "shardkeep.json", README])


def test_retention_goes_by_commit_and_spares_other_names():
    Path("checkpoints/checkpoint-5").mkdir(parents=True)
    Path("checkpoints/checkpoint-5/pytorch_model.bin").touch()
    names = ["best", "checkpoint-2000", "checkpoint_800", "checkpoint-900", "checkpoint-1000"]
    for name in names:
        job = Job("local")
        with job.keeper({"checkpoint": {"keep": 2}}) as keeper:
            job.train(names.index(name))
            keeper.save(f"checkpoints/{name}")
        for path in Path("checkpoints").rglob("*"):
            os.utime(path, (1, 1))
    assert names_in() == ["best", "checkpoint-1000", "checkpoint-5", "checkpoint-900"]
    with Job("local").keeper() as keeper:
        assert keeper.load() == 4


def test_no_space_on_one_rank_reaches_all_callers_and_spares_older_checkpoints():
    def script(rank):
        job = Job("full_shard")
        with job.keeper({"checkpoint": {"keep": 1}}) as keeper:
            job.step()
            keeper.save().wait()
            job.step()
            limit = resource.getrlimit(resource.RLIMIT_FSIZE)
            if rank == 1:
                resource.setrlimit(resource.RLIMIT_FSIZE, (100, limit[1]))
            messages = [error_of(lambda: keeper.save(path).wait()) for path in paths]  # noqa: B023
            resource.setrlimit(resource.RLIMIT_FSIZE, limit)
        return messages

    paths = [None, "checkpoints/checkpoint-1"]
    for messages in run(3, script):
        assert all(
            "on rank 1: cannot write" in text and "<temporary file>: File too large" in text
            for text in messages
        )
    assert names_in() == ["checkpoint-1"]
    assert len(names_in("checkpoints/checkpoint-1")) == 8
    assert_near(shardkeep.read("checkpoints"), twin(1))


@pytest.mark.parametrize("then", ["save", "close"])
def test_a_failure_that_nobody_waited_for_is_raised_later(then):
    def script(rank):
        job = Job("local")
        keeper = job.keeper()
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limit[1]))
        wait_until(keeper.save().done)
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
        job.step()
        message = error_of(getattr(keeper, then))
        keeper.close()
        return message, logged

    message, errors = run(1, script)[0]
    assert message == f"an earlier save failed: {errors[0]}"
    assert names_in() == (["checkpoint-1"] if then == "save" else [])
