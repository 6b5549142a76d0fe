"""What the ranks of the save benchmark do. Each job returns lists of figures by (measure, who)."""

import os
import shutil
import time
from collections import defaultdict

import torch.distributed as dist
from contenders import (
    Dcp,
    DcpAsync,
    DcpStaged,
    Gather,
    Raw,
    Shardkeep,
    ShardkeepDcp,
    ShardkeepDcpAsync,
)
from hooks import HookClock
from workload import Replicated, Workload

import shardkeep
from ranks import peak_growth


class Trials:
    def __init__(self, setting, folder, kind=Workload):
        self.workload = kind(setting)
        self.figures = defaultdict(list)
        self._path = folder / "checkpoint"

    def repeat(self, rounds, one_round):
        """The first round fills every pool and cache, and does not count."""
        before = self.figures
        self.figures = defaultdict(list)
        one_round()
        self.figures = before
        for _ in range(rounds):
            one_round()
        return dict(self.figures)

    def take_turns(self, rounds, trial, contenders):
        return self.repeat(rounds, lambda: [trial(*one) for one in contenders.items()])

    def save_at_rest(self, who, contender):
        self._prepare()
        began, used = self.workload.start(), time.process_time()
        saving = contender.save(self._path)
        returned = time.perf_counter()
        saving.result()
        ended, used = time.perf_counter(), time.process_time() - used
        self._note("commit", who, ended - began)
        self._note("processor", who, used)
        self._note("call", who, returned - began)
        self._read_back(who, contender)

    def save_in_training(self, who, contender):
        """Trains until the save is over, and compares that with the plain steps around it."""
        workload = self.workload
        step = workload.time(workload.train)
        self._prepare()
        began = workload.start()
        saving = contender.save(self._path)
        call = time.perf_counter() - began
        workload.train()
        first, fence, steps = time.perf_counter() - began, contender.hook_seconds[0], 1
        while workload.most(not saving.done()):
            workload.train()
            steps += 1
        saving.result()
        elapsed = time.perf_counter() - began
        step = (step + workload.time(workload.train)) / 2
        self._note("step", "plain", step)
        self._note("blocked", who, call + fence)
        self._note("slowed", who, (first - step) / step)
        self._note("lost", who, elapsed - steps * step)
        self._read_back(who, contender)

    def load(self, who, contender, path):
        self.workload.forget()
        for file in sorted(path.iterdir())[dist.get_rank() :: dist.get_world_size()]:
            with open(file, "rb") as source:
                while source.read(1 << 20):
                    pass
        self.figures["load", who].append(self.workload.time(lambda: contender.load(path)))

    def load_cold(self, who, contender, path):
        self.workload.forget()
        evict(path)
        self.figures["load", who].append(self.workload.time(lambda: contender.load(path)))
        self.workload.check()

    def block(self, who, save):
        """Notes how long the slowest rank is in `save`, which gives None if it makes no call."""
        self._prepare()
        began = self.workload.start()
        saving = save(self._path)
        blocked = time.perf_counter() - began
        if saving:
            saving.result()
        self._note("blocked", who, blocked)

    def _prepare(self):
        self.workload.advance()
        self.figures["copy", "raw"].append(self.workload.remember())

    def _read_back(self, who, contender):
        self.load(who, contender, self._path)
        self.workload.check()
        if dist.get_rank() == 0:
            shutil.rmtree(self._path)
            os.sync()

    def _note(self, measure, who, figure):
        self.figures[measure, who].append(self.workload.most(figure))


def evict(folder):
    """From the page cache."""
    for file in folder.iterdir():
        descriptor = os.open(file, os.O_RDONLY)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def loads(setting, folder, rounds):
    """With the files in the page cache, and without."""
    trials = Trials(setting, folder)
    kinds = {"raw": Raw, "copy": Shardkeep, "DCP": Dcp}
    contenders = {who: kind(trials.workload) for who, kind in kinds.items()}
    trials.workload.remember()
    for who, contender in contenders.items():
        contender.save(folder / who).result()

    def warm(who, contender):
        trials.load(who, contender, folder / who)
        trials.workload.check()

    def cold(who, contender):
        trials.load_cold(who, contender, folder / who)

    in_cache = trials.take_turns(rounds, warm, contenders)
    trials.figures.clear()
    return in_cache, trials.take_turns(rounds, cold, contenders)


def frozen_base(setting, folder, rounds, **checkpoint):
    trials = Trials(setting, folder)
    ours, peer = Shardkeep(trials.workload, **checkpoint), DcpAsync(trials.workload)

    def one_round():
        trials.block("copy", ours.save)
        trials.load_cold("copy", ours, folder / "checkpoint")
        trials.block("DCP async", lambda path: peer.save(path.with_name("dcp")))
        evict(folder / "checkpoint")

    return trials.repeat(rounds, one_round)


def callers(setting, folder, rounds):
    trials = Trials(setting, folder, Replicated)
    ours, peer = Shardkeep(trials.workload), DcpAsync(trials.workload)
    saves = {
        "one caller": lambda path: ours.save(path) if dist.get_rank() == 0 else None,
        "all callers": ours.save,
        "DCP async": lambda path: peer.save(path.with_name("dcp")),
    }
    return trials.take_turns(rounds, trials.block, saves)


def at_rest(setting, folder, rounds):
    trials = Trials(setting, folder)
    kinds = {"raw": Raw, "copy": Shardkeep, "DCP": Dcp, "DCP async": DcpAsync, "gather": Gather}
    if trials.workload.on_gpu and dist.get_backend() == "gloo":
        del kinds["gather"]  # Gloo cannot gather a DTensor on a GPU
    contenders = {who: kind(trials.workload) for who, kind in kinds.items()}
    return trials.take_turns(rounds, trials.save_at_rest, contenders)


def in_training(setting, folder, rounds):
    trials = Trials(setting, folder)
    contenders = {
        "copy": Shardkeep(trials.workload),
        "lazy": Shardkeep(trials.workload, snapshot="lazy"),
        "DCP async": DcpAsync(trials.workload),
        "DCP staged": DcpStaged(trials.workload),
    }
    trials.workload.train()
    return trials.take_turns(rounds, trials.save_in_training, contenders)


def one_import_at_rest(setting, folder, rounds):
    trials = Trials(setting, folder)
    contenders = {"our dcp": ShardkeepDcp(trials.workload), "DCP": Dcp(trials.workload)}
    return trials.take_turns(rounds, trials.save_at_rest, contenders)


def one_import_in_training(setting, folder, rounds):
    trials = Trials(setting, folder)
    kinds = {"our dcp async": ShardkeepDcpAsync, "DCP async": DcpAsync, "DCP staged": DcpStaged}
    contenders = {who: kind(trials.workload) for who, kind in kinds.items()}
    trials.workload.train()
    return trials.take_turns(rounds, trials.save_in_training, contenders)


def save_for_others(setting, folder, _):
    workload = Workload(setting)
    Shardkeep(workload).save(folder / "ours").result()
    Dcp(workload).save(folder / "dcp").result()


def reshard(setting, folder, rounds):
    trials = Trials(setting, folder)
    return load_from_others(
        trials, Shardkeep(trials.workload), Dcp(trials.workload), folder, rounds
    )


def load_from_others(trials, ours, peer, folder, rounds):
    def one_round():
        trials.load("DCP", peer, folder / "dcp")
        trials.workload.remember()
        trials.load("copy", ours, folder / "ours")
        trials.workload.check()

    return trials.repeat(rounds, one_round)


def second_save(setting, folder, _):
    """The bytes that a step changes, and for each contender those of its new files and its time."""
    workload = Workload(setting)
    contenders = {"copy": Shardkeep(workload), "DCP": Dcp(workload)}
    for who, contender in contenders.items():
        contender.save(folder / f"{who} 1").result()
    workload.remember()
    workload.advance()
    pairs = zip(workload.state(), workload.twin(), strict=True)
    changed = sum(old.nbytes for new, old in pairs if (new.cpu().flatten().numpy() != old).any())
    figures = {"changed": changed}
    workload.remember()
    for who, contender in contenders.items():
        began = workload.start()
        contender.save(folder / f"{who} 2").result()
        seconds = workload.most(time.perf_counter() - began)
        workload.forget()
        contender.load(folder / f"{who} 2")
        workload.check()
        files = (file.stat() for file in (folder / f"{who} 2").iterdir())
        figures[who] = sum(file.st_size for file in files if file.st_nlink == 1), seconds
    return figures


def ours_alone(setting, folder, rounds, **checkpoint):
    trials = Trials(setting, folder)
    ours = Shardkeep(trials.workload, **checkpoint)
    growth = peak_growth(lambda: ours.save(folder / "first").result())
    figures = trials.repeat(rounds, lambda: trials.save_at_rest("copy", ours))
    state = trials.workload.state()
    return figures | {
        "growth": trials.workload.most(growth),
        "tensors": sum(tensor.dim() > 0 for tensor in state),
        "MiB": sum(tensor.nbytes for tensor in state) / 2**20,
    }


def plain_steps(setting, _, rounds):
    """The seconds that a keeper adds to each on this rank, by part."""
    workload = Workload(setting)
    clock = HookClock(workload.optimizer)
    keeper = shardkeep.Keeper()
    keeper.track(model=workload.model, optimizer=workload.optimizer)
    clock.close_around()
    for _ in range(2):  # FSDP2 and the keeper set themselves up
        workload.train()
    steps = [clock.measure(workload.train) for _ in range(6 * rounds)]
    tensors = sum(tensor.dim() > 0 for tensor in workload.state())
    return tensors, {part: [step[part] for step in steps] for part in steps[0]}
