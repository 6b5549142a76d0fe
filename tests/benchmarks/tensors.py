"""A model of very many small weights with AdamW, beside DCP and torch.save.

Each contender has a process of its own, so that the memory is its own. See docs/performance.md.
"""

import argparse
import ctypes
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path
from statistics import median

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
sys.path.append(str(Path(__file__).parents[1] / "python/support"))

import torch
import torch.distributed.checkpoint as dcp
from saves import table
from torch import nn

import shardkeep
from ranks import run

DEADLINE = 3600
WIDTH, LAYERS_IN_A_BLOCK = 8, 50


class Job:
    def __init__(self, weights):
        blocks = range(weights // 2 // LAYERS_IN_A_BLOCK)
        layers = range(LAYERS_IN_A_BLOCK)
        self.model = nn.Sequential(
            *(nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in layers)) for _ in blocks)
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        # They stay, so that what is freed of them cannot hide a contender's memory.
        self._gradients = [torch.randn_like(weight) for weight in self.model.parameters()]
        self.step()

    def step(self):
        for weight, gradient in zip(self.model.parameters(), self._gradients, strict=True):
            weight.grad = gradient
        self.optimizer.step()
        self.optimizer.zero_grad()

    def tensors(self):
        states = self.optimizer.state.values()
        return [*self.model.parameters(), *(one for state in states for one in state.values())]

    def state(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def checksum(self):
        return sum(hash(one.detach().numpy().tobytes()) for one in self.tensors())


class Ours:
    def __init__(self, job):
        self._keeper = shardkeep.Keeper({"checkpoint": {"pool_mib": 16}})
        self._keeper.track(model=job.model, optimizer=job.optimizer)
        self.load = self._keeper.load

    def save(self, path):
        self._keeper.save(path).wait()


class Torch:
    def __init__(self, job):
        self._job = job

    def save(self, path):
        with open(path, "wb") as file:
            torch.save(self._job.state(), file)
            file.flush()
            os.fsync(file.fileno())

    def load(self, path):
        state = torch.load(path)
        self._job.model.load_state_dict(state["model"])
        self._job.optimizer.load_state_dict(state["optimizer"])


class Dcp(Torch):
    """With cached plans, and in place. get_state_dict() would add to its time."""

    def save(self, path):
        planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        dcp.save(self._job.state(), checkpoint_id=path, planner=planner)

    def load(self, path):
        dcp.load(self._job.state(), checkpoint_id=path)


CONTENDERS = {"Shardkeep": Ours, "torch": Torch, "DCP": Dcp}


def processor_seconds(action, *arguments):
    began = time.process_time()
    action(*arguments)
    return time.process_time() - began


def memory(which):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(which))


def measure(kind, weights, folder, rounds):
    job = Job(weights)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # the peak
    before = memory("VmRSS")
    contender, saves, loads = kind(job), [], []
    for number in range(rounds + 1):
        job.step()
        saves.append(processor_seconds(contender.save, folder / str(number)))
    peaks = [memory("VmHWM")]
    saved = job.checksum()
    for _ in range(rounds):
        job.step()
        loads.append(processor_seconds(contender.load, folder / str(rounds)))
        assert job.checksum() == saved, "the state has not come back"
    peaks.append(memory("VmHWM"))
    tensors = len(job.tensors())
    return saves[0], median(saves[1:]), median(loads), *((p - before) / tensors for p in peaks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=int, default=50_000)
    parser.add_argument("--rounds", type=int, default=3, help="that are timed")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--dir", default=".", help="on the file system that is to be measured")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")

    def figures_of(kind):
        with tempfile.TemporaryDirectory(dir=arguments.dir) as folder:
            setting = arguments.weights, Path(folder), arguments.rounds
            return run(1, lambda _: measure(kind, *setting), DEADLINE)[0]

    found = {who: figures_of(CONTENDERS[who]) for who in arguments.only}
    first = found[arguments.only[0]]
    rows = [
        [
            who,
            *(f"{seconds:.2f}" for seconds in figures[:3]),
            *(f"{first[which] / figures[which]:.2f}" for which in (1, 2)),
            *(f"{size:.0f}" for size in figures[3:]),
        ]
        for who, figures in found.items()
    ]
    times = ["first save, s", "later ones, s", "load, s"]
    ratios = [f"{arguments.only[0]}'s {which} to it" for which in ("save", "load")]
    table(["processor time", *times, *ratios, "bytes a tensor in saves", "with loads"], rows)


if __name__ == "__main__":
    main()
