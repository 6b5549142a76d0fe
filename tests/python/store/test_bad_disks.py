"""Real file systems that are full or read-only, or lack what a save would like to use."""

import errno
import fcntl
import os
import signal
import subprocess
from pathlib import Path

import pytest
import torch.distributed as dist
from torch import nn

import shardkeep
from ranks import Signal, cli, error_of, logged, manifest_of, names_in, run, wait_until
from sandbox import command, refuse_system_call, sandboxed
from training import Job, Lora, assert_same, stitch


def wide():
    return nn.Linear(5, 200_000)  # with its moments, 14 MB


@pytest.mark.parametrize("target", [None, "checkpoints/checkpoint-1"])
def test_a_full_disk_fails_the_save_on_all_ranks_and_gives_its_room_back(target):
    def script(rank):
        job = Job("full_shard", wide)
        with job.keeper({"checkpoint": {"keep": 1}}) as keeper:
            job.step()
            keeper.save().wait()
            first = job.held()
            job.step()
            message = error_of(lambda: keeper.save(target).wait())
            dist.barrier()
            if rank == 0:
                survivor = shardkeep.read("checkpoints")
                assert not list(Path("checkpoints").rglob("_shardkeep-????????????????*"))
                command("mount -o remount,size=40m checkpoints")
            dist.barrier()
            keeper.save(target).wait()
        return message, first, job.held(), survivor if rank == 0 else None

    def story():
        Path("checkpoints").mkdir()
        command("mount -t tmpfs -o size=20m small checkpoints")
        messages, first, second, (survivor, _) = zip(*run(2, script), strict=True)
        for message in messages:
            assert "No space left on device; make room there" in message
            assert "directory. checkpoint-1 is the newest whole" in message
        assert_same(survivor, stitch(first))
        assert_same(shardkeep.read("checkpoints"), stitch(second))
        assert len(names_in()) == 1

    sandboxed(story)


def test_a_read_only_directory_loads_and_refuses_a_save_by_name():
    def script(rank, is_read_only):
        job = Job("full_shard")
        with job.keeper({"checkpoint": {"dir": "checkpoints"}}) as keeper:
            step = job.steps = keeper.load()
            job.step()
            if not is_read_only:
                return keeper.save().wait()
            message = error_of(keeper.save)
            keeper.save("elsewhere").wait()
        return step, message, logged

    def story():
        run(2, lambda rank: script(rank, False))
        command("mount --bind -o ro checkpoints checkpoints")
        return run(2, lambda rank: script(rank, True))

    for step, message, warnings in sandboxed(story):
        assert (step, warnings) == (1, [])
        assert f"{Path('checkpoints').resolve()}: Read-only file system" in message
    assert names_in() == ["checkpoint-1"]


def test_an_unfinished_commit_in_a_read_only_directory_stops_only_its_own_load():
    def story():
        command("mount --bind -o ro checkpoints checkpoints")
        with Job("local").keeper() as keeper:
            return keeper.load(), error_of(keeper.load, older)

    job = Job("local")
    with job.keeper() as keeper:
        older = keeper.save().wait()
        job.step()
        keeper.save().wait()
    (older / f"shardkeep-{manifest_of(older)['id']}-attached").mkdir()
    step, message = sandboxed(story)
    assert (step, "out of place" in message) == (1, True)


def without_links():
    for name in ("link", "linkat"):
        refuse_system_call(name, errno.EPERM)


def without_direct_io():
    refuse_system_call(
        "fcntl", errno.EINVAL, (1, 0xFFFF, fcntl.F_SETFL), (2, os.O_DIRECT, os.O_DIRECT)
    )


def without_mapping_or_flushing():
    refuse_system_call("mincore", errno.ENOSYS)
    refuse_system_call("madvise", errno.EINVAL, (2, 0xFF, 22))  # POPULATE_READ
    refuse_system_call("sync_file_range", errno.ENOSYS)


@pytest.mark.parametrize("lack", [without_links, without_direct_io, without_mapping_or_flushing])
def test_saves_and_loads_are_the_same(lack):
    def make():
        model = Lora()
        model.frozen = nn.Parameter(nn.Linear(4096, 3000).weight.data, requires_grad=False)
        return model

    def script(rank):
        job = Job("ddp", make)
        with job.keeper() as keeper:
            for _ in range(2):
                job.step()
                keeper.save().wait()
            held = job.held()
            job.step()
            keeper.load()
            assert_same(stitch([job.held()]), stitch([held]))
        assert logged == []

    run(2, script, place=lambda _: lack())
    links = {path.stat().st_nlink for path in Path("checkpoints").glob("*/*frozen*")}
    assert links == ({1} if lack is without_links else {2})
    assert cli("verify", "--all").returncode == 0


def test_a_disk_that_fails_to_sync_commits_nothing():
    def script(rank):
        with Job("full_shard").keeper() as keeper:
            return error_of(lambda: keeper.save().wait())

    place = lambda rank: rank and refuse_system_call("fsync", errno.EIO)  # noqa: E731
    for message in run(2, script, place=place):
        assert "on rank 1: cannot write" in message
        assert "Input/output error" in message
    assert not list(Path().glob("checkpoints/*"))


@pytest.mark.races
def test_ranks_that_fail_at_once_all_report_the_first_cause():
    """A later one may only be its effect, such as a staging directory that is gone."""

    def script(rank):
        job, messages = Job("full_shard"), []
        with job.keeper() as keeper:
            for _ in range(30):
                job.step()
                messages.append(error_of(lambda: keeper.save().wait()))
        return messages

    place = lambda rank: rank and refuse_system_call("fsync", errno.EIO)  # noqa: E731
    first, second, third = run(3, script, place=place)
    assert first == second == third
    assert all("Input/output error" in message for message in first)


@pytest.mark.parametrize("whole_folders", [False, True])
def test_a_checkpoint_that_cannot_be_removed_keeps_its_name_and_all_its_files(whole_folders):
    def script(rank):
        with Job("local").keeper({"checkpoint": {"keep": 1}}) as keeper:
            for number in range(3):
                keeper._core.save_with(
                    lambda folder, *_: (
                        Path(folder, "unet").mkdir() or Path(folder, "unet/a").touch()
                    ),
                    f"run/checkpoint-{number}",
                    keep=int(whole_folders),
                ).wait()
                if number == 0:
                    command("mount --bind -o ro run/checkpoint-0/unet run/checkpoint-0/unet")
        return logged

    (warnings,) = sandboxed(lambda: run(1, script))
    assert "checkpoint-0 stays, since this job may not remove unet" in warnings[0]
    assert names_in("run") == ["checkpoint-0", "checkpoint-2"]
    assert cli("verify", "run", "--all").returncode == 0


def test_a_file_under_a_lease_is_waited_for():
    """As on a host that exports the directory over NFS."""
    leased = Signal()

    def script(rank):
        dist.destroy_process_group()
        if rank == 0:
            leased.wait()
            return len(shardkeep.read("out"))
        signal.signal(signal.SIGIO, lambda *_: file.close())
        with next(Path("out").glob("*data0*")).open("r+") as file:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            leased.set()
            wait_until(lambda: file.closed)

    with Job("local").keeper() as keeper:
        keeper.save("out")
    assert run(2, script)[0] == len(shardkeep.read("out"))


@pytest.mark.variant
@pytest.mark.skipif(not os.access("/dev/fuse", os.W_OK), reason="FUSE is not available")
@pytest.mark.parametrize("settings", [{}, {"trust_fsync": True}])
def test_a_mount_that_uploads_later_is_named_and_keeps_the_previous_checkpoint(settings):
    def script(rank):
        job = Job("local")
        with job.keeper({"checkpoint": {"dir": "mount/run", "keep": 1, **settings}}) as keeper:
            for _ in range(3):
                job.step()
                name = keeper.save().wait().name
                wait_until(lambda: cli("verify", f"bucket/run/{name}").returncode == 0)  # noqa: B023
        return logged, names_in("mount/run")

    for name in ("bucket", "mount"):
        Path(name).mkdir()
    options = (
        "--vfs-cache-mode=writes",
        "--vfs-write-back=1s",
        "--cache-dir=cache",
        "--config=",
        "--quiet",
    )
    with subprocess.Popen(["rclone", "mount", "bucket", "mount", *options]) as rclone:
        try:
            wait_until(Path("mount").is_mount)
            ((warnings, names),) = run(1, script)
        finally:
            rclone.terminate()
    # Some versions of rclone cannot open a new checkpoint at first, so it displaces none anyway.
    assert settings or names == ["checkpoint-2", "checkpoint-3"]
    assert ["mount (fuse.rclone), fsync may" in one for one in warnings] == [True] * (not settings)
