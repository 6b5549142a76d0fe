"""Each save tells its bytes and times, in one line and on its handle."""

import logging
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from ranks import Signal, cli, run, wait_until
from training import Job


class Lines(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []
        logging.getLogger("shardkeep").setLevel(logging.INFO)
        logging.getLogger("shardkeep").addHandler(self)

    def emit(self, record):
        self.lines.append((record.levelname, record.getMessage()))


@pytest.mark.parametrize("snapshot", ["copy", "lazy"])
def test_the_lowest_caller_logs_what_its_handle_says(snapshot):
    """Rank 0 is late, which holds a copying caller and not a lazy one."""
    called = Signal()

    def script(rank):
        job, log = Job("full_shard"), Lines()
        with job.keeper({"checkpoint": {"snapshot": snapshot}}) as keeper:
            job.step()
            dist.barrier()
            if rank == 0:
                if snapshot == "lazy":
                    called.wait()
                time.sleep(0.3)
                return log.lines
            began = time.monotonic()
            saving = keeper.save()
            in_call = time.monotonic() - began
            if snapshot == "lazy":
                assert (saving.bytes, saving.blocked_seconds, saving.total_seconds) == (None,) * 3
            called.set()
            saving.wait()
            assert 0 < saving.blocked_seconds <= in_call
            assert saving.blocked_seconds < saving.total_seconds <= time.monotonic() - began
        return log.lines, saving.bytes, saving.blocked_seconds, saving.total_seconds

    peers_lines, (lines, size, blocked, total) = run(2, script)
    folder = Path("checkpoints/checkpoint-1").resolve()
    assert size == sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    assert snapshot == "copy" or total - blocked > 0.3
    expected = f"{size / 1000:.1f} kB, blocked for {blocked:.3f} s, {total:.3f} s in all"
    assert (peers_lines, lines) == ([], [("INFO", f"saved {folder} (step 1): {expected}")])


def test_the_wait_at_the_next_step_counts_as_blocked():
    stepping = Signal()

    def script(rank):
        job = Job("local")
        with job.keeper({"checkpoint": {"snapshot": "lazy", "dir": "checkpoints"}}) as keeper:
            if rank == 0:
                stepping.wait()
                wait_until(lambda: "about to step" in cli("status", "checkpoints").stdout)
                time.sleep(0.3)
                return None
            saving = keeper.save()
            stepping.set()
            job.step()
            saving.wait()
        return saving.blocked_seconds

    Path("checkpoints").mkdir()
    assert run(2, script)[1] > 0.3
