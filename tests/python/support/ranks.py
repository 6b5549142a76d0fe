"""Runs a function as real processes. They are forked, so that torch is imported once."""

import contextlib
import datetime
import faulthandler
import gc
import json
import logging
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist

import shardkeep

DEADLINE = 60
IS_SOAK = os.environ.get("SHARDKEEP_SOAK") == "1"
CLAIM = "_shardkeep-job.json"
README = "README-shardkeep.txt"
BUILD = Path(__file__).parents[3] / "build"

_fork = multiprocessing.get_context("fork")
_ = shardkeep.Keeper  # imported before the forks

# What Shardkeep has logged on this rank.
logged = []


@dataclass
class Outcome:
    value: object = None
    error: str | None = None
    logs: list[str] = field(default_factory=list)
    exit_code: int | None = None


class Signal:
    """Forces an order between ranks, without a collective. Make it before the ranks."""

    def __init__(self):
        self.flag = _fork.RawValue("b", 0)

    def set(self):
        self.flag.value = 1

    def is_set(self):
        return bool(self.flag.value)

    def wait(self):
        wait_until(self.is_set)


def wait_until(condition, seconds=DEADLINE / 2):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.002)


def thread_names():
    names = set()
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            names.add((task / "comm").read_text().strip())
    return names


def wait_for_request():
    """Returns once this rank's agent has heard of a request and started a thread for it."""
    wait_until(lambda: "shardkeep-serve" in thread_names())


def dawdle():
    """Gives a keeper that would act too early the time to. No test needs it in order to pass."""
    time.sleep(0.15)


class _Collector(logging.Handler):
    def emit(self, record):
        logged.append(record.getMessage())


def take_gpu(rank, count):
    # NCCL refuses two ranks on one card, unless it takes them to be on different hosts.
    if count > torch.cuda.device_count():
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo")
    torch.cuda.set_device(rank % torch.cuda.device_count())


def _rank_main(function, rank, count, folder, patience, backend, place):
    faulthandler.dump_traceback_later(max(DEADLINE, patience) - 5, file=sys.__stderr__)
    logging.getLogger("shardkeep").addHandler(_Collector(logging.WARNING))
    if place:
        place(rank)
    if backend == "nccl":
        take_gpu(rank, count)
    dist.init_process_group(
        backend,
        init_method=f"file://{folder}/store",
        rank=rank,
        world_size=count,
        timeout=datetime.timedelta(seconds=patience),
    )
    # A rank that left the group at once would break another's connecting. A barrier would count.
    Path(folder, f"{rank}.joined").touch()
    wait_until(lambda: all(Path(folder, f"{one}.joined").exists() for one in range(count)))
    outcome = Outcome(logs=logged)
    try:
        outcome.value = function(rank)
    except BaseException:
        outcome.error = traceback.format_exc()
    Path(folder, f"{rank}.part").write_bytes(pickle.dumps(outcome))
    Path(folder, f"{rank}.part").rename(Path(folder, str(rank)))
    if outcome.error:
        Path(folder, "error").touch()


def launch(
    count,
    function,
    stop_at_error=False,
    patience=DEADLINE,
    backend="gloo",
    place=None,
    grace=DEADLINE,
):
    """Every rank's outcome, good or bad.

    `patience` is the process group's timeout, and `place(rank)` runs before that is made. As
    a launcher would, it kills the others `grace` seconds after a rank was killed.
    """
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            _fork.Process(
                target=_rank_main, args=(function, rank, count, folder, patience, backend, place)
            )
            for rank in range(count)
        ]
        deadline = time.monotonic() + max(DEADLINE, patience)
        all_lived = time.monotonic()
        try:
            # Or each rank's collector would copy every page of what the tests have imported.
            gc.freeze()
            for process in processes:
                process.start()
            gc.unfreeze()
            while hung := [rank for rank, process in enumerate(processes) if process.is_alive()]:
                if stop_at_error and Path(folder, "error").exists():
                    hung = []
                if all(process.exitcode != -signal.SIGKILL for process in processes):
                    all_lived = time.monotonic()
                elif time.monotonic() > all_lived + grace:
                    hung = []
                if not hung or time.monotonic() > deadline:
                    break
                time.sleep(0.01)
        finally:
            for process in processes:
                process.kill()
                process.join()
        outcomes = []
        for rank, process in enumerate(processes):
            result = Path(folder, str(rank))
            outcomes.append(pickle.loads(result.read_bytes()) if result.exists() else Outcome())
            outcomes[-1].exit_code = process.exitcode
    assert not hung, f"ranks {hung} hung; errors: {[outcome.error for outcome in outcomes]}"
    return outcomes


def run(count, function, deadline=DEADLINE, backend="gloo", place=None):
    """Every rank's return value. All must succeed."""
    outcomes = launch(
        count, function, stop_at_error=True, patience=deadline, backend=backend, place=place
    )
    failures = [
        f"rank {rank} (exit code {outcome.exit_code}): {outcome.error}"
        for rank, outcome in enumerate(outcomes)
        if outcome.error or outcome.exit_code
    ]
    assert not failures, "\n".join(failures)
    return [outcome.value for outcome in outcomes]


def error_of(call, *args, **kwargs):
    """The message of the shardkeep.Error that the call must raise."""
    try:
        call(*args, **kwargs)
    except shardkeep.Error as error:
        return str(error)
    raise AssertionError("no error was raised")


def peak_growth(action):
    """How far the resident set rose above its size at the start, in MiB."""

    def kibibytes(field):
        lines = Path("/proc/self/status").read_text().splitlines()
        return int(next(line for line in lines if line.startswith(field)).split()[1])

    Path("/proc/self/clear_refs").write_text("5")
    before = kibibytes("VmRSS")
    action()
    return (kibibytes("VmHWM") - before) / 1024


def cli(*arguments):
    command = [Path(sys.executable).with_name("shardkeep"), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, check=False)


def report(*arguments, status=0):
    result = cli(*arguments, "--json")
    assert result.returncode == status, result.stdout + result.stderr
    return json.loads(result.stdout)


def names_in(directory="checkpoints"):
    """Apart from the claim of a job that is live, or was killed."""
    return sorted({path.name for path in Path(directory).glob("*")} - {CLAIM})


def manifest_of(path):
    if Path(path).is_file():
        from safetensors.numpy import load_file  # the job of the package tests has only torch

        return json.loads(load_file(path)["shardkeep.json"].tobytes())
    return json.loads(Path(path, "shardkeep.json").read_text())


def strategies_in(checkpoint):
    objects = manifest_of(checkpoint)["objects"]
    return {one["name"]: one["strategy"] for one in objects}
