"""Signals on which a job saves and stops."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import shardkeep
from ranks import DEADLINE, IS_SOAK, Signal, error_of, launch, names_in, run, wait_until
from training import Job, Net, assert_near, twin

CONFIG = {"checkpoint": {"save_on_signal": True}}


def train_to(end, rank, marks, before_step=lambda step: None):
    """Returns the losses by step, and the Preempted if there was one."""
    torch.manual_seed(rank)
    job, losses = Job("full_shard", lambda: Net(dropout=0.3)), {}
    schedule = torch.optim.lr_scheduler.StepLR(job.optimizer, 1, 0.9)
    try:
        with job.keeper(CONFIG, schedule=schedule) as keeper:
            job.steps = keeper.load()
            while job.steps < end:
                before_step(job.steps)
                losses[job.steps - 1] = job.step()
                schedule.step()
                if marks:
                    keeper.mark()
    except shardkeep.Preempted as stop:
        return losses, (stop.code, str(stop))
    return losses, None


@pytest.mark.parametrize(
    ("victim", "number", "marks"), [(0, signal.SIGUSR1, True), (2, signal.SIGTERM, False)]
)
def test_a_signal_on_one_rank_stops_all_at_one_step_and_the_resume_is_exact(victim, number, marks):
    def preempted(rank):
        def before_step(step):
            if (rank, step) == (victim, 3):
                os.kill(os.getpid(), number)

        return train_to(8, rank, marks, before_step)

    unbroken = run(3, lambda rank: train_to(8, rank, marks))
    stops = {stop for _, stop in run(3, preempted)}
    (name,) = names_in()
    step = int(name.removeprefix("checkpoint-"))
    reason = f"rank {victim} got {number.name}, so the job stops after step {step}"
    assert stops == {(75, f"{reason}, which is saved as {Path('checkpoints', name).resolve()}")}
    assert step in ((4, 5) if marks else (3, 4))
    resumed = run(3, lambda rank: train_to(8, rank, marks))
    assert resumed == [({k: v for k, v in all.items() if k >= step}, None) for all, _ in unbroken]


@pytest.mark.soak
@pytest.mark.races
@pytest.mark.timeout(1800)
def test_signals_at_random_moments_each_give_one_agreed_step():
    def script(rank, seed):
        dice, job = random.Random(seed), Job("full_shard")
        victim, delay, marks = dice.randrange(3), dice.uniform(0, 0.05), dice.random() < 0.5
        dice.seed(seed + rank)
        with pytest.raises(shardkeep.Preempted), job.keeper(CONFIG) as keeper:  # noqa: PT012
            job.steps = keeper.load()
            job.step()
            if rank == victim:
                signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGTERM))
                signal.setitimer(signal.ITIMER_REAL, delay)
            while True:
                job.step()
                time.sleep(dice.choice([0, 0, 0.01]))
                if marks:
                    keeper.mark()
        return job.steps

    for seed in range(200 if IS_SOAK else 4):
        steps = run(3, lambda rank: script(rank, seed))  # noqa: B023
        assert steps == [steps[0]] * 3
        saved = shardkeep.read(f"checkpoints/checkpoint-{steps[0]}")
        assert {t.item() for name, t in saved.items() if name.endswith("/step")} <= {steps[0]}


def test_a_survivor_of_a_dead_rank_does_not_hold_the_signal_back():
    dead = Signal()

    def script(rank):
        with Job("local").keeper(CONFIG):
            if rank == 1:
                dead.set()
                os.kill(os.getpid(), signal.SIGKILL)
            dead.wait()
            os.kill(os.getpid(), signal.SIGTERM)
            Signal().wait()

    assert [outcome.exit_code for outcome in launch(2, script)] == [
        -signal.SIGTERM,
        -signal.SIGKILL,
    ]


def test_signals_are_left_alone_unless_they_are_configured_and_can_be_served():
    def script(case):
        job = Job("local")
        with shardkeep.Keeper(None if case == "unconfigured" else CONFIG) as keeper:
            keeper.track(model=job.model)
            if case != "no optimizer":
                keeper.track(optimizer=job.optimizer)
            if case == "closed":
                keeper.close()
            if case == "forked":
                child = multiprocessing.get_context("fork").Process(target=Signal().wait)
                child.start()
                child.terminate()
                child.join()
                return child.exitcode
            os.kill(os.getpid(), signal.SIGTERM)
            Signal().wait()

    for case in ("unconfigured", "no optimizer", "closed"):
        assert launch(1, lambda rank: script(case))[0].exit_code == -signal.SIGTERM  # noqa: B023
    assert run(1, lambda rank: script("forked")) == [-signal.SIGTERM]


def test_the_scripts_own_handler_still_runs():
    def script(rank):
        heard, job = [], Job("local")
        signal.signal(signal.SIGUSR2, lambda number, _: heard.append(number))
        with job.keeper({"checkpoint": {"save_on_signal": "usr2"}}):
            job.step()
            os.kill(os.getpid(), signal.SIGUSR2)
            with pytest.raises(shardkeep.Preempted):
                job.step()
        return heard

    assert run(1, script) == [[signal.SIGUSR2]]
    assert_near(shardkeep.read("checkpoints"), twin(1))


def test_a_last_save_that_fails_is_an_error_and_no_orderly_stop():
    def script(rank):
        job = Job("ddp")
        with job.keeper(CONFIG):
            job.step()
            if rank == 1:
                Path("checkpoints").touch()
                os.kill(os.getpid(), signal.SIGTERM)
            return error_of(job.train, 3)

    for message in run(2, script):
        assert "was not saved" in message
        assert "checkpoints is not a directory" in message


def test_a_signal_before_the_first_step_leaves_the_checkpoint_that_was_loaded_alone():
    def script(rank):
        job = Job("ddp")
        with job.keeper(CONFIG) as keeper:
            keeper.load()
            os.kill(os.getpid(), signal.SIGTERM)
            with pytest.raises(shardkeep.Preempted, match="stops before it has made a step"):
                job.step()

    with Job("local").keeper() as keeper:
        manifest = keeper.save().wait() / "shardkeep.json"
    before = manifest.read_bytes()
    run(2, script)
    assert manifest.read_bytes() == before


def test_after_a_last_save_that_failed_the_next_signal_counts():
    def script(rank):
        job = Job("local")
        with job.keeper(CONFIG):
            job.step()
            Path("checkpoints").touch()
            os.kill(os.getpid(), signal.SIGTERM)
            error_of(job.step)
            Path("checkpoints").unlink()
            job.step()
            os.kill(os.getpid(), signal.SIGTERM)
            with pytest.raises(shardkeep.Preempted):
                job.step()

    run(1, script)
    assert_near(shardkeep.read("checkpoints"), twin(2))


@pytest.mark.parametrize(("kind", "start"), [(StatefulDataLoader, "fork"), (DataLoader, "spawn")])
def test_a_loaders_workers_outlive_a_signal_from_the_launcher(kind, start):
    def script(rank):
        with Job("local").keeper(CONFIG):
            batches = iter(kind(range(9), num_workers=1, multiprocessing_context=start))
            next(batches)
            (worker,) = batches._workers
            subprocess.run(["sh", "-c", f"kill {worker.pid}"], check=True)
            return torch.cat(list(batches)).tolist()

    assert run(1, script) == [list(range(1, 9))]


SCRIPT = """
import json, os, pathlib, signal, torch, torch.distributed as dist, shardkeep

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
store = dist.FileStore(f"store-{attempt}", 2)
dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
model.module.weight.data.zero_()
optimizer = torch.optim.SGD(model.parameters(), lr=1)
with shardkeep.Keeper({"checkpoint": {"save_on_signal": True}}) as keeper:
    keeper.track(model=model, optimizer=optimizer)
    start = keeper.load()
    if dist.get_rank() == 0:
        pathlib.Path(f"start-{attempt}").write_text(str(start))
    for index, x in enumerate(torch.utils.data.DataLoader(torch.ones(10**6, 1), num_workers=1)):
        if (attempt, dist.get_rank(), index) == (0, 1, 5):
            os.kill(os.getpid(), signal.SIGUSR1)
        if (attempt, index) == (1, 5):
            pathlib.Path("running").touch()
        optimizer.zero_grad()
        (-model(x).sum()).backward()
        optimizer.step()
"""


def test_torchrun_restarts_a_job_that_stopped_and_passes_its_own_signal_on():
    Path("train.py").write_text(SCRIPT)
    options = "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1"
    with Path("log").open("w") as log:
        torchrun = subprocess.Popen(
            [sys.executable, "-m", "torch.distributed.run", *options, "train.py"], stderr=log
        )
    try:
        for name in ("start-0", "start-1", "running"):
            wait_until(Path(name).exists, DEADLINE)
    finally:
        torchrun.terminate()
        torchrun.wait(DEADLINE)
    log = Path("log").read_text()
    first, last = sorted(int(name.removeprefix("checkpoint-")) for name in names_in())
    assert f"rank 1 got SIGUSR1, so the job stops after step {first}" in log
    assert "exitcode: 75" in log
    assert int(Path("start-1").read_text()) == first
    assert f"got SIGTERM, so the job stops after step {last}" in log
    assert "DataLoader worker" not in log
    assert last >= first + 5
    assert shardkeep.read("checkpoints")["model/weight"].item() == last
    assert len(os.listdir("checkpoints")) == 2
