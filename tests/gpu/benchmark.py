"""Times saves of GPT-2 beside DCP's, from a device at rest and with the host running ahead."""

import functools
import itertools
import shutil
import time
from collections import defaultdict
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from contenders import DcpAsync, DcpStaged
from workload import VOCABULARY, Setting, Workload

import shardkeep
from launcher import Case

COPY, LAZY = 'Shardkeep, `"copy"`', 'Shardkeep, `"lazy"`'
LEAST_ROUNDS = 2  # that have a spread


@dataclass(frozen=True)
class Size:
    setting: Setting
    plain_steps: int  # on each side of a save
    most_rounds: int


SIZES = {
    "cuda": Size(Setting("cuda", batch=(16, 1024)), plain_steps=12, most_rounds=60),
    "cpu": Size(Setting("cpu", layers=1, width=12, batch=(1, 4)), plain_steps=1, most_rounds=2),
}


class Ours:
    """Rank 0 alone saves. Unlike the CPU benchmark's contender, it never waits for the device."""

    def __init__(self, snapshot, workload):
        self.keeper = shardkeep.Keeper({"checkpoint": {"snapshot": snapshot}})
        self.keeper.track(model=workload.model, optimizer=workload.optimizer)
        self.load = self.keeper.load

    def save(self, path):
        if dist.get_rank() == 0:
            saving = self.keeper.save(path)
            return SimpleNamespace(done=saving.done, result=saving.wait)
        nothing = Future()
        nothing.set_result(None)
        return nothing


class Rounds:
    def __init__(self, make_contender, device):
        self._device, self._size = device, SIZES[device.type]
        self._workload = Workload(self._size.setting)
        self._batch = torch.randint(VOCABULARY, self._size.setting.batch, device=device.type)
        self._path = Path("checkpoint").resolve()
        self.contender = make_contender(self._workload)
        self.figures = defaultdict(list)

    def check_one_save(self):
        """It also fills every pool and cache."""
        workload = self._workload
        self._step()
        workload.remember()
        saving = self.contender.save(self._path)
        self._step()
        saving.result()
        workload.start()
        workload.forget()
        self.contender.load(self._path)
        workload.check()
        self.figures["bytes"].append(sum(tensor.nbytes for tensor in workload.state()))
        self._remove()

    def repeat(self, one_round, until):
        for done in range(self._size.most_rounds):
            if self._workload.most(done >= LEAST_ROUNDS and time.monotonic() > until):
                break
            one_round()
            self._remove()

    def save_at_rest(self):
        """With work still queued, the wait for that would count as the save's."""
        workload = self._workload
        self._step()
        self.figures["pinned copy"].append(workload.remember())
        began = workload.start()
        saving = self.contender.save(self._path)
        self.figures["blocked"].append(workload.most(time.perf_counter() - began))
        saving.result()
        self.figures["commit"].append(workload.most(time.perf_counter() - began))

    def save_in_training(self):
        """Compares the steps until the commit with plain ones on both sides, which cancels drift.

        Nothing waits for the device until all are queued. Its own clock times them.
        """
        device, plain_steps = self._device, self._size.plain_steps
        self._train(2)  # for the host to get ahead
        stamps = [device.stamp()]
        self._train(plain_steps)
        stamps.append(device.stamp())
        saving, steps = self.contender.save(self._path), 1
        while self._step_and_agree(lambda: not saving.done()):
            steps += 1
        stamps.append(device.stamp())
        saving.result()
        self._train(plain_steps)
        stamps.append(device.stamp())
        queued = time.perf_counter()
        before, during, after = itertools.starmap(
            device.seconds_between, itertools.pairwise(stamps)
        )
        self.figures["host's lead"].append(time.perf_counter() - queued)
        step = (before + after) / (2 * plain_steps)
        self.figures["step"].append(step)
        self.figures["steps"].append(steps)
        self.figures["added"].append(during - steps * step)

    def _train(self, steps):
        for _ in range(steps):
            self._step_and_agree(bool)

    def _step_and_agree(self, question):
        """The ranks agree over Gloo, on the host. Plain steps pay for that too."""
        self._step()
        return self._workload.most(question())

    def _step(self):
        workload = self._workload
        with torch.autocast("cuda", torch.bfloat16, enabled=workload.on_gpu):
            loss = workload.model(self._batch)
        loss.backward()
        workload.optimizer.step()
        workload.optimizer.zero_grad()

    def _remove(self):
        self._workload.start()
        if dist.get_rank() == 0:
            shutil.rmtree(self._path)


def measure(make_contender, seconds, share_at_rest, device):
    """Rank 0's figures, as lists by name. It begins no round after `seconds`."""
    end = time.monotonic() + seconds
    rounds = Rounds(make_contender, device)
    is_ours = isinstance(rounds.contender, Ours)
    if not is_ours:
        device.expect_background_collectives()
    rounds.check_one_save()
    now = time.monotonic()
    rounds.repeat(rounds.save_at_rest, now + share_at_rest * (end - now))
    rounds.repeat(rounds.save_in_training, end)
    if is_ours:
        rounds.contender.keeper.close()
    return dict(rounds.figures)


def cases(launch, seconds):
    """They plan for 70% of that time. The rest is for starting, and for each one's last round."""
    # With its share of the time, most of which goes to the figures that have a target.
    contenders = [
        (COPY, functools.partial(Ours, "copy"), 0.13, 0.7),
        (LAZY, functools.partial(Ours, "lazy"), 0.37, 0.05),
        ("DCP `async_save`", DcpAsync, 0.1, 0.5),
        ("DCP `async_save`, tuned", DcpStaged, 0.1, 0.5),
    ]
    return [
        Case(
            name,
            functools.partial(measure, make, share * seconds, share_at_rest),
            launch,
            share * seconds + 60,
        )
        for name, make, share, share_at_rest in contenders
    ]
