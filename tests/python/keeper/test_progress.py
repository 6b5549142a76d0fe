"""A wait for a long save or load shows on a terminal, and leaves nothing there."""

import fcntl
import os
import re
import threading
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from ranks import run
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
            keeper.save("quick").wait()
            dist.barrier()
            if rank == 0:
                lock = held_commit()

                def release():
                    # A bar that is not wanted would have come after a second.
                    terminal.wait_for("100% of") if wanted else time.sleep(1.5)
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
