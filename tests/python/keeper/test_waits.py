"""Promise 4: no silent wait. Also the rules for closing."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.distributed import destroy_process_group

import shardkeep
from ranks import (
    DEADLINE,
    Signal,
    dawdle,
    error_of,
    launch,
    logged,
    names_in,
    run,
    wait_for_request,
    wait_until,
)
from training import Job, assert_near, twin

IMPATIENT = {"control": {"timeout": 1}}

pytestmark = pytest.mark.races


def test_a_live_rank_that_does_not_arrive_is_named_and_the_job_goes_on():
    failed = Signal()

    def script(rank):
        job = Job("full_shard")
        with job.keeper(IMPATIENT) as keeper:
            job.step()
            message = None
            if rank == 0:
                message = error_of(keeper.save)
                failed.set()
            failed.wait()
            job.step()
            keeper.mark()
            dist.barrier()
            if rank == 0:
                keeper.save()
        return message, logged

    (message, warnings), (_, peers_log), _ = run(3, script)
    assert message.startswith("checkpoint-1 was not saved: rank 1 (at step ")
    assert "within 1 s" in message
    assert "control.timeout" in message
    assert "checkpoint-1 has waited" in warnings[0]
    assert message in peers_log
    assert names_in() == ["checkpoint-2"]


@pytest.mark.parametrize("victim", [0, 2])
def test_a_dead_rank_is_named(victim):
    def script(rank):
        job = Job("full_shard")
        with job.keeper() as keeper:
            job.step()
            keeper.save().wait()
            job.step()
            if rank == victim:
                wait_for_request()
                os.kill(os.getpid(), signal.SIGKILL)
            return error_of(keeper.save)

    for rank, outcome in enumerate(launch(3, script)):
        if rank != victim:
            assert f"checkpoint-2 was not saved: rank {victim} stopped answering" in outcome.value
            assert outcome.value.endswith("checkpoint-1 is the newest whole checkpoint.")
    assert names_in() == ["checkpoint-1"]


def test_closing_outlasts_the_timeout_and_says_for_whom():
    noticed = Signal()

    def script(rank):
        job = Job("full_shard")
        with job.keeper(IMPATIENT) as keeper:
            job.step()
            if rank == 0:
                noticed.wait()
                keeper.save()
            else:
                # The third notice comes at twice the timeout.
                watch = lambda: (wait_until(lambda: len(logged) >= 3), noticed.set())  # noqa: E731
                threading.Thread(target=watch).start()
        return logged

    assert "for rank 0 (at step 1, running its script" in run(2, script)[1][2]
    assert_near(shardkeep.read("checkpoints"), twin(1))


@pytest.mark.parametrize("imported_by_name", [False, True])
def test_closing_starts_before_the_process_group_is_destroyed(imported_by_name):
    saved = Signal()

    def script(rank):
        job = Job("full_shard")
        with job.keeper() as keeper:
            job.step()
            if rank == 0:
                keeper.save().wait()
                saved.set()
            destroy_process_group() if imported_by_name else dist.destroy_process_group()
            saved.wait()
            if rank == 1:
                keeper.save("afterwards")

    run(2, script)
    assert_near(shardkeep.read("checkpoints"), twin(1))
    assert_near(shardkeep.read("afterwards"), twin(1))


def test_a_keeper_that_is_never_closed_serves_at_exit():
    ended = Signal()

    def script(rank):
        job = Job("full_shard")
        keeper = job.keeper()
        job.step()
        if rank == 0:
            ended.wait()
            keeper.save()
        ended.set()

    run(2, script)
    assert names_in() == ["checkpoint-1"]
    assert_near(shardkeep.read("checkpoints"), twin(1))


@pytest.mark.parametrize("leaver", [0, 1])
def test_a_rank_that_leaves_on_an_exception_fails_the_save_and_nobody_lingers(leaver):
    gone = Signal()

    def script(rank):
        job = Job("full_shard")
        try:
            with job.keeper() as keeper:
                job.step()
                if rank == leaver:
                    wait_for_request()
                    raise ValueError("bad batch")
                if rank == 2:
                    return None
                message = error_of(keeper.save)
                gone.wait()
                return message
        except ValueError:
            gone.set()

    message = run(3, script)[1 - leaver]
    assert f"rank {leaver} left on an error (ValueError: bad batch)" in message
    assert names_in(".") == []


@pytest.mark.parametrize(("leaver", "destroys"), [(0, False), (1, False), (1, True)])
def test_closing_does_not_wait_for_a_rank_that_waits_for_it_in_a_collective(leaver, destroys):
    """As after sys.exit(), or close() in a `finally`."""

    def script(rank):
        job = Job("ddp")
        with job.keeper() as keeper:
            job.step()
            if rank == leaver:
                keeper.save()
                if destroys:
                    dist.destroy_process_group()
            else:
                with pytest.raises(RuntimeError):
                    job.step()
        return logged

    warning = run(2, script)[leaver][0]
    assert f"waits no longer: rank {1 - leaver} " in warning
    assert_near(shardkeep.read("checkpoints"), twin(1))


def test_all_ranks_can_load_after_the_process_group_is_destroyed():
    def script(rank):
        with Job("full_shard").keeper() as keeper:
            keeper.save().wait()
            dist.destroy_process_group()
            if rank == 1:
                dawdle()
            return keeper.load()

    assert run(2, script) == [0, 0]


def test_a_rank_that_ended_a_step_early_is_named():
    def script(rank):
        job = Job("local")
        with job.keeper() as keeper:
            job.train(2 - rank)
            return error_of(keeper.save) if rank == 0 else None

    assert "rank 1 ended at step 1" in run(2, script)[0]


def test_ctrl_c_ends_a_wait():
    interrupted = Signal()

    def script(rank):
        job = Job("full_shard")
        with job.keeper() as keeper:
            job.step()
            if rank == 0:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                press = lambda: (wait_for_request(), os.kill(os.getpid(), signal.SIGINT))  # noqa: E731
                threading.Thread(target=press).start()
                with pytest.raises(KeyboardInterrupt):
                    keeper.save()
                interrupted.set()
            interrupted.wait()
            job.step()
            keeper.save()

    run(2, script)
    assert names_in() == ["checkpoint-2"]


SCRIPT = """
import torch, shardkeep

keeper = shardkeep.Keeper()
keeper.track(model=torch.nn.Linear(1000, 4000))
keeper.save()
"""


def test_a_plain_script_that_just_ends_commits_its_last_save():
    Path("train.py").write_text(SCRIPT)
    result = subprocess.run(
        [sys.executable, "train.py"], capture_output=True, text=True, timeout=DEADLINE, check=True
    )
    assert result.stderr == ""
    assert names_in() == ["checkpoint-0"]
    assert shardkeep.read("checkpoints")["model/weight"].shape == (4000, 1000)
