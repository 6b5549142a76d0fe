"""Checkpoints that stay on the hosts that saved them."""

import contextlib
import json
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from counting import Counting, step_in
from ranks import logged, names_in, run
from sandbox import Hosts, command, sandboxed

LOCAL_ONLY = {"dir": "disk/run", "local_dir": "disk/fast", "local_only": True}


def test_checkpoints_that_stay_on_their_hosts_send_no_state_to_rank_0_until_the_last():
    def received_mib():
        return json.loads(command("ip -j -s link show eth0"))[0]["stats64"]["rx"]["bytes"] / 2**20

    def crash(rank):
        with contextlib.suppress(ZeroDivisionError), Counting(24, **LOCAL_ONLY) as job:
            for _ in range(3):
                job.step()
                assert job.keeper.save().wait().name == f"checkpoint-{job.keeper.step}"
            received = received_mib()
            dist.barrier()
            raise ZeroDivisionError
        return received

    def go_on(rank):
        with Counting(24, **LOCAL_ONLY) as job:
            step = job.load()
            for _ in range(2):
                job.step()
                job.keeper.save().wait()
        return step

    def story():
        place = Hosts(2).placing(0, 1, 1)
        assert run(3, crash, place=place)[0] < 1
        assert not list(Path("disk0/run").glob("checkpoint*"))
        assert len(list(Path("disk1/fast").glob("*/*/checkpoint-3/*data0*"))) == 2
        return run(3, go_on, place=place)

    assert sandboxed(story) == [3] * 3
    assert names_in("disk0/run") == ["checkpoint-3", "checkpoint-5"]
    assert step_in("disk0/run") == 5


@pytest.mark.parametrize("delay", [0, 0.5])
def test_the_last_checkpoint_leaves_its_hosts_though_rank_0_closes_before_it_is_saved(delay):
    def script(rank):
        with Counting(**LOCAL_ONLY) as job:
            job.step()
            job.keeper.save().wait()
            job.step()
            if rank == 2:
                time.sleep(delay)
                job.keeper.save()

    sandboxed(lambda: run(3, script, place=Hosts(2).placing(0, 1, 1)))
    assert step_in("disk0/run") == 2


@pytest.mark.parametrize("hosts", [(0, 2), (2, 1)])
def test_a_restart_says_what_is_lost_with_a_host_whose_part_stayed_there(hosts):
    def crash(rank):
        with contextlib.suppress(ZeroDivisionError), Counting(**LOCAL_ONLY) as job:
            job.step()
            job.keeper.save().wait()
            dist.barrier()
            raise ZeroDivisionError

    def load(rank):
        with Counting(**LOCAL_ONLY) as job:
            return job.keeper.load(), logged

    def story():
        cluster = Hosts(3)
        run(2, crash, place=cluster.placing(0, 1))
        return run(2, load, place=cluster.placing(*hosts))

    step, [warning] = sandboxed(story)[0]
    assert step == 0
    assert "no longer have all of checkpoint-1" in warning
    assert "restart before that on the hosts that saved it" in warning
