"""A wait for a long save or load shows on a terminal, and leaves nothing there."""

import fcntl
import os
import re
import threading
import time
from pathlib import Path

import pytest
import torch.distributed as dist
from torch import nn

import shardkeep
from ranks import run
from shardkeep._runtime import callbacks
from terminal import ERASE, Terminal
from training import Job


def held_commit():
    """Until it is closed, no save over "out" can commit."""
    Path("out").mkdir(exist_ok=True)
    lock = Path("out/_shardkeep-commit.lock").open("w")  # noqa: SIM115
    fcntl.flock(lock, fcntl.LOCK_EX)
    return lock


@pytest.mark.parametrize("wanted", [True, False])
def test_only_the_lowest_caller_shows_a_save_and_only_if_that_is_wanted(wanted):
    def script(rank):
        job = Job("full_shard")
        with Terminal() as terminal, job.keeper({"control": {"progress": wanted}}) as keeper:
            usual = os.dup(2)
            os.dup2(terminal.descriptor, 2)
            if rank == 0:
                lock = held_commit()

                def release():
                    # A bar that is not wanted would have come after a second.
                    terminal.wait_for("#] 100% of") if wanted else time.sleep(1.5)
                    os.unlink(lock.name)

                threading.Thread(target=release).start()
            dist.barrier()
            keeper.save("out").wait()
            os.dup2(usual, 2)
        return terminal.shown

    first, second = run(2, script)
    assert not second
    assert bool(re.search(r"saving out \[#+\] 100% of [\d.]+ kB", first)) == wanted
    assert first.endswith(ERASE) if wanted else not first


def test_a_long_load_shows_both_of_its_passes():
    def attach(folder, *_):
        for number in range(8):
            Path(folder, str(number)).write_text("some bytes")

    def script(rank):
        pause = 0
        # A load asks this between any two files or tensors.
        callbacks.interrupt_poll = lambda: lambda _: time.sleep(pause) or 0
        with Terminal() as terminal, shardkeep.Keeper() as keeper:
            keeper.track(model=nn.Sequential(*(nn.Linear(2, 2) for _ in range(4))))
            keeper._core.save_with(attach, "saved").wait()
            usual, pause = os.dup(2), 0.2
            os.dup2(terminal.descriptor, 2)
            keeper.load("saved")
            os.dup2(usual, 2)
        return terminal.shown

    (shown,) = run(1, script)
    assert re.search(r"verifying saved \[#+\] 100% of.*loading saved \[#+ +\] +\d\d% of", shown)
    assert shown.endswith(ERASE)
