"""All at once, at random: a job that saves and prunes, readers, copies, kills and signals."""

import collections
import contextlib
import multiprocessing
import os
import random
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest

import shardkeep
from frameworks import Script
from ranks import IS_SOAK, Signal, cli, launch, manifest_of, report, run
from stamped import Stamped, by_export, by_load, by_read, by_verify

SECONDS = 600 if IS_SOAK else 6
MILESTONE = 500
SIGNALS = signal.SIGKILL, signal.SIGTERM, signal.SIGINT
CONFIG = {
    "checkpoint": {"dir": "run", "keep": 1, "keep_every_steps": MILESTONE, "save_on_signal": True}
}


class Operation:
    def __init__(self):
        self.dice = random.Random(14)
        self.over = Signal()
        self.committed = multiprocessing.RawValue("q", 0)  # the last step that was reported so
        self.strangers = {}  # steps by name, of copies that the job need not descend from
        self.counts = collections.Counter()

    def train(self, rank, victim, number, delay):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        job = Stamped("full_shard")
        with contextlib.suppress(KeyboardInterrupt, shardkeep.Preempted):
            try:
                with shardkeep.Keeper(CONFIG) as keeper:
                    keeper.track(model=job.model, optimizer=job.optimizer)
                    start = keeper.load()
                    assert job.stamp() == start
                    Path(f"start{rank}").write_text(str(start))
                    if rank == victim:
                        threading.Timer(delay, os.kill, (os.getpid(), number)).start()
                    while True:
                        job.step()
                        keeper.save().wait()
                        self.committed.value = max(self.committed.value, keeper.step)
                        keeper.mark()
            except shardkeep.Error as error:
                return str(error)

    def live_once(self):
        dice, least = self.dice, self.committed.value
        ranks, number = dice.choice([1, 2, 2]), dice.choice(SIGNALS)
        fate = dice.randrange(ranks), number, dice.uniform(0.05, 1.5)
        outcomes = launch(ranks, lambda rank: self.train(rank, *fate), grace=0.2)
        assert [one.error for one in outcomes] == [None] * ranks
        assert int(Path("start0").read_text()) >= least
        for message in (one.value for one in outcomes if one.value):
            assert number != signal.SIGTERM, message
            name, _, cause = message.partition(" was not saved")
            assert not (cause and name not in self.strangers and Path("run", name).exists()), (
                message
            )
        self.counts[number.name] += 1

    def go_on_elsewhere(self, source, steps):
        def script(rank):
            job = Stamped()
            with shardkeep.Keeper() as keeper:
                keeper.track(model=job.model, optimizer=job.optimizer)
                keeper.load(source)
                for _ in range(steps):
                    job.step()
                keeper.save("elsewhere").wait()
                return keeper.step

        return run(1, script)[0]

    def copy_in(self, name):
        # A copy that is still on its way would rightly be reported as damaged.
        shutil.copytree("elsewhere", "arriving")
        Path("arriving").rename(Path("run", name))

    def between_lives(self):
        if self.dice.random() < 0.25:
            step = self.go_on_elsewhere("run", 3)
            if all(step // MILESTONE == (step - back) // MILESTONE for back in range(4)):
                self.copy_in(f"checkpoint-{step}")
                self.committed.value = step
                self.counts["descendants copied in"] += 1

    def read(self, number):
        """In a process of its own. Every reader also copies out, and one copies strangers in."""
        dice, reader, reads = random.Random(number), Stamped(), 0
        with shardkeep.Keeper() as keeper:
            keeper.track(model=reader.model)
            ways = [
                lambda: by_load(keeper, reader, "run"),
                lambda: by_read("run"),
                lambda: by_verify("run"),
                lambda: by_export("run", f"out{number}"),
            ]
            while not self.over.is_set():
                least = self.committed.value
                assert dice.choice(ways)() >= least
                self.copy_out(f"copy{number}")
                reads += 1
                Path(f"reads{number}").write_text(str(reads))
                time.sleep(dice.uniform(0, 0.1))

    def copy_out(self, name):
        """A copy that pruning has cut short must not pass for whole."""
        shutil.rmtree(name, ignore_errors=True)
        with contextlib.suppress(OSError, shardkeep.Error):
            shutil.copytree(Path("run", f"checkpoint-{self.committed.value}"), name)
            assert by_read(name) == manifest_of(name)["step"]

    def plant_stranger(self):
        """Of another branch, and older than the job's next save. It comes while the job runs."""
        name = f"checkpoint_{len(self.strangers)}"
        self.strangers[name] = self.go_on_elsewhere("run", 1)
        # Or it would be the newest, which the job resumes from and then rightly prunes.
        while self.committed.value < self.strangers[name]:
            self.live_once()
        timer = threading.Timer(self.dice.uniform(0, 0.5), self.copy_in, (name,))
        timer.start()
        self.live_once()
        timer.join()


@pytest.mark.soak
@pytest.mark.races
@pytest.mark.timeout(SECONDS + 240)
def test_nothing_that_is_due_to_be_kept_is_lost_and_no_reader_sees_a_mixture():
    operation, end = Operation(), time.monotonic() + SECONDS
    while not operation.committed.value:
        operation.live_once()
    fork = multiprocessing.get_context("fork")
    readers = [fork.Process(target=operation.read, args=(number,)) for number in range(2)]
    for reader in readers:
        reader.start()
    try:
        while time.monotonic() < end and all(reader.is_alive() for reader in readers):
            is_due = not operation.strangers or operation.dice.random() < 0.05
            operation.plant_stranger() if is_due else operation.live_once()
            operation.between_lives()
    finally:
        operation.over.set()
        for reader in readers:
            reader.join(60)
            reader.kill()
    assert [reader.exitcode for reader in readers] == [0, 0]
    steps = {one["name"]: one["step"] for one in report("ls", "run")["checkpoints"]}
    last = operation.committed.value
    due = {f"checkpoint-{step}": step for step in range(MILESTONE, last + 1, MILESTONE)}
    assert (due | operation.strangers).items() <= steps.items()
    assert max(steps.values()) >= last
    assert cli("verify", "run", "--all").returncode == 0
    reads = sum(int(file.read_text()) for file in Path().glob("reads*"))
    print(f"{last} steps, {reads} reads, {len(operation.strangers)} strangers, {operation.counts}")


def test_a_link_that_a_save_hook_makes_to_its_folder_leads_to_the_checkpoint():
    def hook(models, weights, folder):
        Path(folder, "own").write_text("text")
        Path(folder, "same").symlink_to(Path(folder, "own"))
        Path(folder).with_name("latest").symlink_to(folder)

    def script(rank):
        accelerator = Script("local").accelerator
        accelerator.register_save_state_pre_hook(hook)
        accelerator.save_state("run/first")

    run(1, script)
    assert Path("run/latest").resolve() == Path("run/first").resolve()
    assert Path("run/latest/same").read_text() == "text"
