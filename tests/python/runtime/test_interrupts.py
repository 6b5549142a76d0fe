"""Ctrl-C at any moment ends in KeyboardInterrupt."""

import collections
import logging
import multiprocessing
import random
import signal
import sys
import time
import weakref

import pytest
import torch.distributed as dist

import shardkeep
from ranks import DEADLINE, IS_SOAK, launch, run
from training import Box, Job


def interrupt_in(seconds):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, seconds)


def is_overdue():
    return signal.getitimer(signal.ITIMER_REAL)[0] == 0


CALLS = {
    "step": lambda job, keeper: (job.step(), keeper.mark()),
    "save": lambda job, keeper: keeper.save(),
    "wait": lambda job, keeper: keeper.save("out").wait(),
    "hooks": lambda job, keeper: keeper._core.save_with(lambda *_: None, "out"),
    "load": lambda job, keeper: keeper.load("first"),
    "read": lambda job, keeper: shardkeep.read("first"),
    "state_dict": lambda job, keeper: keeper.state_dict("optimizer"),
    "gather": lambda job, keeper: keeper.gather("model"),
    "export": lambda job, keeper: keeper.export("model", "exported"),
    "track": lambda job, keeper: keeper.track(box=shardkeep.per_rank(Box())),
    "life": lambda job, keeper: job.keeper().close(),
}


def is_interrupted(name, seed, strategy="local", is_victim=True):
    """Repeats the call until a seeded moment."""
    dice = random.Random(seed)
    job = Job(strategy)
    snapshot = dice.choice(["copy", "lazy"])
    try:
        with job.keeper({"checkpoint": {"snapshot": snapshot}}) as keeper:
            keeper.load("first")
            CALLS[name](job, keeper)  # so that the moment falls in no first import
            if is_victim:
                interrupt_in(dice.uniform(1e-5, 0.03))
            while not (is_victim and is_overdue()):
                CALLS[name](job, keeper)
            CALLS[name](job, keeper)
    except KeyboardInterrupt:
        return True
    return False


@pytest.fixture
def _first_checkpoint():
    job = Job("local")
    with job.keeper() as keeper:
        job.step()
        keeper.save("first")


@pytest.mark.soak
@pytest.mark.races
@pytest.mark.timeout(1800)
@pytest.mark.usefixtures("_first_checkpoint")
def test_in_any_call_it_is_raised_and_the_process_ends_in_good_order():
    def attempt(name, seed):
        logging.getLogger("shardkeep").setLevel(logging.CRITICAL)
        sys.exit(0 if is_interrupted(name, seed) else 7)

    outcomes = collections.defaultdict(list)
    for seed in range(1000 if IS_SOAK else 3 * len(CALLS)):
        name = list(CALLS)[seed % len(CALLS)]
        process = multiprocessing.get_context("fork").Process(target=attempt, args=(name, seed))
        process.start()
        process.join(DEADLINE)
        if process.exitcode != 0:
            outcomes[{7: "dropped", None: "hung"}.get(process.exitcode, process.exitcode)].append(
                (name, seed)
            )
        process.kill()
    assert outcomes == {}


@pytest.mark.soak
@pytest.mark.races
@pytest.mark.timeout(1800)
@pytest.mark.usefixtures("_first_checkpoint")
def test_on_one_of_two_ranks_it_is_raised_and_the_other_gets_an_error():
    names = ["wait", "load", "state_dict", "export", "hooks"]
    for seed in range(200 if IS_SOAK else len(names)):

        def script(rank, seed=seed):
            try:
                return is_interrupted(names[seed % 5], seed, "full_shard", rank == seed % 2)
            except shardkeep.Error:
                return "error"

        outcomes = launch(2, script)
        assert [(one.value, one.exit_code) for one in outcomes[:: (-1) ** seed]] == [
            (True, 0),
            ("error", 0),
        ], (seed, outcomes)


def test_one_that_falls_in_a_finalizer_or_a_log_handler_is_not_dropped():
    class Interrupting(logging.Handler):
        def emit(self, record):
            signal.raise_signal(signal.SIGINT)

    def script(rank):
        dist.destroy_process_group()
        signal.signal(signal.SIGINT, signal.default_int_handler)  # in the background, it is ignored
        with Job("local").keeper() as keeper:
            with pytest.raises(KeyboardInterrupt):  # noqa: PT012
                weakref.finalize(Box(), signal.raise_signal, signal.SIGINT)
                time.sleep(0)
            keeper.track(box=Box())
            keeper.save().wait()
        logging.getLogger("shardkeep").addHandler(Interrupting())
        with Job("local").keeper() as keeper:
            keeper.load()
            with pytest.raises(KeyboardInterrupt):
                keeper.track(box=Box())  # which warns that the load has left it out

    run(1, script)


def test_none_of_thousands_is_dropped_while_a_model_is_copied():
    def script(rank):
        dice = random.Random(0)
        with Job("local").keeper() as keeper:
            keeper.gather("model")
            for _ in range(2000):
                with pytest.raises(KeyboardInterrupt):  # noqa: PT012
                    interrupt_in(dice.uniform(1e-5, 0.002))
                    while not is_overdue():
                        keeper.gather("model")
                    keeper.gather("model")

    run(1, script)
