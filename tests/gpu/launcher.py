"""Runs cases on forked ranks, each with a deadline.

CUDA and NCCL take seconds to start, so cases share their ranks until one fails.
"""

import contextlib
import ctypes
import datetime
import faulthandler
import gc
import multiprocessing.connection
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch.distributed as dist

START_SECONDS = 60
# Beyond any case's deadline, so that a hang shows as stacks and not as NCCL's abort.
GROUP_TIMEOUT = datetime.timedelta(minutes=10)
_EXIT_SECONDS = 3
_PR_SET_PDEATHSIG = 1

_fork = multiprocessing.get_context("fork")


@dataclass(frozen=True)
class Launch:
    ranks: int
    backend: str
    environment: tuple[tuple[str, str], ...] = ()

    def __str__(self):
        return f"{self.ranks}-{self.backend}"


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable  # every rank calls it with the device, in an empty folder that they share
    launch: Launch
    seconds: float


@dataclass
class Result:
    case: Case
    outcome: str  # "passed", "FAILED", "HUNG" or "CUT OFF"
    seconds: float = 0.0
    detail: str = ""
    value: object = None  # rank 0's
    skipped: list[str] = field(default_factory=list)  # what the device could not do


def run_cases(cases, device, directory, end):
    """Yields a result for each, in order, and is over soon after the monotonic time `end`."""
    pending = list(cases)
    while pending and time.monotonic() < end:
        with (
            tempfile.TemporaryDirectory(prefix="gpu-tests-", dir=directory) as folder,
            contextlib.closing(_Ranks(pending, device, Path(folder).resolve())) as ranks,
        ):
            launch = pending[0].launch
            result = ranks.start(end)
            if result.outcome != "passed":
                result.detail = f"The ranks did not start.\n{result.detail}"
                del pending[0]
                yield result
            while result.outcome == "passed" and pending and pending[0].launch == launch:
                result = ranks.run(pending.pop(0), end)
                yield result
    for case in pending:
        yield Result(case, "CUT OFF", detail="Its part's time was over before it began.")


class _Ranks:
    def __init__(self, cases, device, folder):
        self._cases, self._device, self._folder = list(cases), device, folder
        self._launch = cases[0].launch
        self._processes, self._pipes = [], []

    def start(self, end):
        gc.freeze()  # or each rank's collector would copy every page of torch
        for rank in range(self._launch.ranks):
            ours, theirs = _fork.Pipe()
            self._pipes.append(ours)
            self._processes.append(_fork.Process(target=self._serve, args=(rank, theirs)))
            self._processes[-1].start()
            theirs.close()
        gc.unfreeze()
        return self._collect(self._cases[0], START_SECONDS, end)

    def run(self, case, end):
        number = self._cases.index(case)
        (self._folder / str(number)).mkdir()
        for pipe in self._pipes:
            with contextlib.suppress(OSError):  # its end is then reported as a death
                pipe.send(number)
        return self._collect(case, case.seconds, end)

    def close(self):
        for process in self._processes:
            process.kill()
        self._join()

    def _serve(self, rank, pipe):
        # A rank that hangs must not outlive this program, and keep its GPU.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        for ours in self._pipes:
            ours.close()
        stacks = os.open(self._folder / f"stacks-{rank}", os.O_WRONLY | os.O_CREAT)
        # It needs no GIL, and the signal's own action then ends the rank.
        signal.signal(signal.SIGUSR2, signal.SIG_DFL)
        faulthandler.register(signal.SIGUSR2, stacks, chain=True)
        faulthandler.enable(stacks)
        try:
            self._join_job(rank)
            pipe.send((None, None, []))
            while True:
                number = pipe.recv()
                os.chdir(self._folder / str(number))
                value = self._cases[number].function(self._device)
                pipe.send((None, value, self._device.take_skipped()))
        except BaseException:
            pipe.send((traceback.format_exc(), None, []))
        finally:
            os._exit(1)  # an orderly exit would wait for the other ranks

    def _join_job(self, rank):
        ranks = self._launch.ranks
        os.environ.update(self._launch.environment)
        os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(ranks))
        self._device.take(rank, ranks)
        store = f"file://{self._folder}/store"
        dist.init_process_group(
            self._launch.backend, store, GROUP_TIMEOUT, world_size=ranks, rank=rank
        )
        self._device.warm_up()

    def _collect(self, case, seconds, end):
        began, waited_for = time.monotonic(), list(self._pipes)
        deadline, result = min(began + seconds, end), Result(case, "passed")
        while waited_for and result.outcome == "passed":
            ready = multiprocessing.connection.wait(waited_for, max(deadline - time.monotonic(), 0))
            if not ready:
                result.outcome = "HUNG" if deadline < end else "CUT OFF"
                limit = f"its {seconds:.0f} s" if deadline < end else "its part's time"
                result.detail = f"It was not over within {limit}.\n{self._dump_stacks()}"
            for pipe in ready:
                waited_for.remove(pipe)
                self._receive(self._pipes.index(pipe), result)
        result.seconds = time.monotonic() - began
        return result

    def _receive(self, rank, result):
        try:
            error, value, skipped = self._pipes[rank].recv()
        except (EOFError, OSError):
            self._processes[rank].join(_EXIT_SECONDS)
            error = f"died with exit code {self._processes[rank].exitcode}\n{self._stacks_of(rank)}"
        if error:
            result.outcome = "FAILED"
            result.detail += f"rank {rank}: {error}"
            return
        result.value = value if rank == 0 else result.value
        result.skipped = sorted({*result.skipped, *skipped})

    def _dump_stacks(self):
        threads = [_list_threads(process.pid) for process in self._processes]
        # All are stopped first, or the end of one would release the others.
        for number in (signal.SIGSTOP, signal.SIGUSR2, signal.SIGCONT):
            for process in self._processes:
                if process.exitcode is None:
                    os.kill(process.pid, number)
        self._join()
        return "".join(
            f"--- rank {rank} ---\n{self._stacks_of(rank)}All threads: {names}\n"
            for rank, names in enumerate(threads)
        )

    def _stacks_of(self, rank):
        file = self._folder / f"stacks-{rank}"
        return file.read_text() if file.exists() else ""

    def _join(self):
        """Not for ever, since a process may be stuck in the driver."""
        deadline = time.monotonic() + _EXIT_SECONDS
        for process in self._processes:
            process.join(max(deadline - time.monotonic(), 0))


def _list_threads(pid):
    """With what each waits for in the kernel, since those of core and NCCL have no Python stack."""
    threads = []
    for task in sorted(Path(f"/proc/{pid}/task").glob("*")):
        with contextlib.suppress(OSError):
            name, place = (task / "comm").read_text().strip(), (task / "wchan").read_text()
            threads.append(f"{name} ({'running' if place == '0' else place})")
    return ", ".join(threads)
