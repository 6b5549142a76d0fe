"""A host whose lowest rank passes on the messages of its others."""

import contextlib
import os
import signal
import time
from pathlib import Path

import pytest
import torch.distributed as dist

import shardkeep
from counting import Counting, step_in
from ranks import error_of, launch, logged, run, wait_until
from sandbox import Hosts, command, enter_own_mounts, sandboxed
from training import Job, assert_near, twin

CONFIG = {"checkpoint": {"dir": "disk/run"}}


def test_rank_0_has_one_connection_for_each_other_host():
    def script(rank):
        job = Job("full_shard")
        with job.keeper(CONFIG | {"control": {"port": 4321}}) as keeper:
            job.step()
            if rank == 2:
                keeper.save().wait()
            connections = command("ss -Htn state established sport = :4321").splitlines()
            dist.barrier()
        return len(connections), logged

    def story():
        return run(3, script, place=Hosts(2, share_disk=True).placing(0, 1, 1))

    assert sandboxed(story) == [(1, []), (0, []), (0, [])]
    assert_near(shardkeep.read("disk/run"), twin(1))


@pytest.mark.parametrize(("lost", "how"), [(1, "SIGKILL"), (2, "SIGKILL"), (1, "SIGSTOP")])
def test_a_rank_that_is_lost_on_a_host_with_a_relay_is_named_on_all(lost, how):
    def script(rank):
        with contextlib.suppress(shardkeep.Error), Job("local").keeper(CONFIG) as keeper:
            processes = [None] * 3
            dist.all_gather_object(processes, os.getpid())
            dist.barrier()
            if rank == lost:
                os.kill(os.getpid(), signal.Signals[how])
            Path(f"said{rank}").write_text(error_of(lambda: keeper.save().wait()))
            wait_until(lambda: len(list(Path().glob("said*"))) == 2)
            with contextlib.suppress(ProcessLookupError):
                os.kill(processes[lost], signal.SIGKILL)

    sandboxed(lambda: launch(3, script, place=Hosts(2).placing(0, 1, 1)))
    said = [path.read_text() for path in Path().glob("said*")]
    assert [f"rank {lost} stopped answering" in one for one in said] == [True, True], said


@pytest.mark.parametrize("lost", [0, 3])
def test_a_lost_rank_is_named_though_a_hosts_lowest_has_closed_since(lost):
    def script(rank):
        with Counting(dir="disk/run") as job:
            job.step()
            Path(f"stepped{rank}").touch()
            if rank == lost:
                wait_until(lambda: len(list(Path().glob("stepped*"))) == 4)
                os.kill(os.getpid(), signal.SIGKILL)
            if rank in (0, 2):
                wait_until(Path("closed").exists)
                Path(f"said{rank}").write_text(error_of(lambda: job.keeper.save().wait()))
        if rank == 1:
            Path("closed").touch()

    sandboxed(lambda: launch(4, script, place=Hosts(2).placing(0, 1, 1, 1)))
    for rank in {0, 2} - {lost}:
        assert f"rank {lost} stopped answering" in Path(f"said{rank}").read_text()


def test_a_save_outlasts_a_hosts_lowest_rank_once_that_host_has_written_its_part():
    def script(rank):
        if rank == 3:
            command("mount --bind disk2 disk")  # so it writes through rank 0, and slowly
        with contextlib.suppress(ZeroDivisionError), Counting(12, dir="disk/run") as job:
            job.step()
            saving = job.keeper.save()
            if rank == 1:
                wait_until(lambda: len(list(Path("disk/run").rglob("*data0*"))) == 4)
                time.sleep(1)
                raise ZeroDivisionError
            return error_of(saving.wait) if rank == 2 else saving.wait().name

    def story():
        hosts = Hosts(3, share_disk=True)
        hosts.throttle(2, 3)

        def place(rank):
            hosts.enter([0, 1, 1, 2][rank])
            enter_own_mounts()

        return run(4, script, place=place)

    said = sandboxed(story)
    assert said[0] == said[3] == "checkpoint-1"
    assert "may or may not have been saved: rank 1 left on an error" in said[2]
    assert step_in("disk/run") == 1
