"""What each rank reports of a save is what the disk has."""

import fcntl
import os
import signal
import time
from pathlib import Path

import pytest

import shardkeep
from ranks import IS_SOAK, error_of, run, wait_until
from sandbox import watching_opens
from training import Job


@pytest.mark.soak
@pytest.mark.races
@pytest.mark.timeout(900)
def test_whenever_a_rank_raises_during_a_save_all_report_what_the_disk_has():
    def script(rank, victim, delay, path):
        job = Job("full_shard")
        try:
            with job.keeper() as keeper:
                job.step()
                saving = keeper.save(path)
                if rank == victim:
                    time.sleep(delay)
                    raise LookupError
        except (LookupError, shardkeep.Error):
            pass
        try:
            return bool(saving.wait())
        except shardkeep.Error as error:
            return False if "was not saved" in str(error) else str(error)
        except UnboundLocalError:
            return False  # save() itself has raised

    tries = 200 if IS_SOAK else 8
    for number in range(tries):
        arguments = number % 2, 0.008 * number / tries, f"out{number}"
        reports = run(2, lambda rank: script(rank, *arguments))  # noqa: B023
        assert reports == [Path(arguments[2]).exists()] * 2


class HeldCommit:
    """Rank 0's save over `out` stops before its commit point, while this holds the lock there."""

    def __init__(self):
        Path("out").mkdir()
        self.file = Path("out/_shardkeep-commit.lock").open("w")  # noqa: SIM115
        fcntl.flock(self.file, fcntl.LOCK_EX)

    def wait_until_written(self):
        wait_until(lambda: len(list(Path("out").glob("*/*own0*"))) == 2)
        with watching_opens(self.file.name) as is_tried:
            wait_until(is_tried)

    def release(self):
        Path("out/_shardkeep-commit.lock").unlink()


def test_a_rank_that_cannot_wait_for_a_slow_commit_says_that_it_does_not_know():
    def script(rank):
        held = HeldCommit() if rank == 1 else None
        job = Job("full_shard")
        keeper = job.keeper()
        saving = keeper.save("out")
        if rank == 0:
            return bool(saving.wait())
        held.wait_until_written()
        keeper.__exit__(LookupError, LookupError(), None)
        held.release()
        return error_of(saving.wait)

    saved, message = run(2, script)
    assert saved
    assert "out may or may not have been saved" in message


def test_a_rank_0_that_wakes_cannot_commit_what_the_others_have_reported_as_lost():
    def script(rank):
        held = HeldCommit() if rank == 1 else None
        job = Job("full_shard")
        Path(f"process{rank}").write_text(str(os.getpid()))
        keeper = job.keeper()
        saving = keeper.save("out")
        if rank == 0:
            return error_of(saving.wait)
        held.wait_until_written()
        first = int(Path("process0").read_text())
        os.kill(first, signal.SIGSTOP)
        message = error_of(saving.wait)
        held.release()
        os.kill(first, signal.SIGCONT)
        return message

    assert all("out was not saved" in message for message in run(2, script))
    assert not Path("out/shardkeep.json").exists()
