"""Whatever a server or a rank does, the old checkpoint or the new one is whole."""

import itertools
import os
import random
import signal
import threading
from pathlib import Path

import pytest
import torch.distributed as dist

import shardkeep
from buckets import FAULTS, environment
from counting import Counting, step_in
from ranks import IS_SOAK, error_of, launch, run, wait_until
from shardkeep.extend import local_folder

MIB = 17  # so that each of two ranks has a file of several parts
DEADLINE = 3000 if IS_SOAK else 200


def past_the_proxy(bucket, action):
    through = os.environ["AWS_ENDPOINT_URL"]
    os.environ.update(environment(bucket.server.port))
    try:
        return action()
    finally:
        os.environ["AWS_ENDPOINT_URL"] = through


def sweep(bucket, fault, count, stride, attempt):
    """All ranks: fails the first request of an attempt, then the second, and so on."""
    for number in itertools.count(random.Random(fault).randint(1, stride), stride):
        dist.barrier()
        if dist.get_rank() == 0:
            bucket.proxy.fail(fault, number, count)
        dist.barrier()
        yield attempt()
        dist.barrier()
        is_over = [bucket.proxy.requests.value < number]
        dist.broadcast_object_list(is_over)
        if is_over[0]:
            return bucket.proxy.heal()


@pytest.mark.soak
@pytest.mark.timeout(DEADLINE + 30)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_save_and_a_load_outlast_one_fault_at_any_request(bucket, fault):
    def script(rank):
        with Counting(MIB, 1, {"timeout": 8}, dir=bucket.run, keep=1) as job:

            def attempt():
                job.step()
                job.keeper.save().wait()
                job.model.weight.data.zero_()
                return job.load()

            stride = (
                1 if IS_SOAK else 29 if fault == "stall" else 2 if fault == "lost answer" else 9
            )
            return list(sweep(bucket, fault, 1, stride, attempt))

    steps = run(2, script, DEADLINE)[0]
    assert steps == list(range(1, len(steps) + 1))
    assert len(steps) > 2
    assert bucket.names() == [f"checkpoint-{steps[-1]}"]
    assert bucket.uploads() == []


@pytest.mark.soak
@pytest.mark.timeout(DEADLINE + 30)
@pytest.mark.parametrize("fault", ["reset", "lost answer"])
def test_after_an_outage_from_any_request_on_all_hear_what_the_bucket_has(
    bucket, fault, monkeypatch
):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    path = f"{bucket.run}/last"

    def script(rank):
        with Counting(MIB) as job:

            def attempt():
                job.step()
                try:
                    job.keeper.save(path).wait()
                    said = "was saved"
                except shardkeep.Error as error:
                    said = str(error)
                return said, job.keeper.step, past_the_proxy(bucket, lambda: step_in(path))

            job.keeper.save(path).wait()
            return list(sweep(bucket, fault, 10**6, 1 if IS_SOAK else 2, attempt))

    outcomes, others = run(2, script, DEADLINE)
    assert outcomes == others
    before = 0
    for said, step, found in outcomes:
        allowed = (
            [before] if "was not saved" in said else [before, step] if "may not" in said else [step]
        )
        assert found in allowed, said
        before = found
    assert {"was not saved" in said for said, *_ in outcomes} == {True, False}

    def next_job(_):
        with Counting(dir=bucket.run) as job:
            job.keeper.save(path).wait()

    run(1, next_job)
    assert bucket.names() == ["last"]
    assert len({name.split("-")[1] for name in bucket.names("run/last/") if "-0" in name}) == 1
    assert bucket.uploads() == []


def test_what_an_outage_left_is_cleared_by_the_next_save_of_the_same_job(bucket, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with Counting(MIB) as job:
        job.keeper.save(f"{bucket.run}/first").wait()
        for _ in range(6):
            assert "NoSuchBucket" in error_of(lambda: job.keeper.save("s3://no-such/last").wait())
        bucket.proxy.fail("reset", 5, 10**6)
        assert "was not saved" in error_of(lambda: job.keeper.save(f"{bucket.run}/lost").wait())
        assert bucket.names() != ["first"]
        bucket.proxy.heal()
        job.keeper.save(f"{bucket.run}/next").wait()
        assert (bucket.names(), bucket.uploads()) == (["first", "next"], [])


@pytest.mark.parametrize("call", ["load", "named load", "save", "read", "export", "upload"])
def test_ctrl_c_ends_a_call_that_waits_for_a_silent_server(bucket, call):
    def interrupt():
        wait_until(lambda: bucket.proxy.requests.value > 0)
        os.kill(os.getpid(), signal.SIGINT)

    def script(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt), Counting() as job:  # noqa: PT012
            path = job.keeper.save(f"{bucket.run}/checkpoint-0").wait()
            bucket.proxy.fail("stall", 1, 10**6)
            threading.Thread(target=interrupt).start()
            if call == "save":
                job.keeper.save(path).wait()
            elif call == "read":
                shardkeep.read(path)
            elif call == "export":
                job.keeper.export("model", f"{bucket.url}/out")
            elif call == "upload":
                with local_folder(f"{bucket.url}/out") as folder:
                    Path(folder, "config.json").touch()
            else:
                job.keeper.load(path if call == "named load" else bucket.run)

    run(1, script, deadline=28)  # a stalled connection is otherwise first replaced after 30 s


@pytest.mark.soak
@pytest.mark.races
@pytest.mark.timeout(DEADLINE + 30)
def test_ranks_that_are_killed_at_random_lose_nothing_that_was_reported(bucket):
    def script(victim, seconds):
        def rank_main(rank):
            job, reported = Counting(MIB, 1, dir=bucket.run, keep=1), None
            first = job.load()
            if rank == victim:
                threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGKILL)).start()
            try:
                while True:
                    job.step()
                    job.keeper.save().wait()
                    reported = job.keeper.step
            except (shardkeep.Error, RuntimeError) as error:
                return reported or first, job.keeper.step, str(error)

        return rank_main

    chance = random.Random(0)
    for _ in range(60 if IS_SOAK else 4):
        victim = chance.randrange(2)
        survivor = launch(2, script(victim, chance.uniform(0, 1)))[1 - victim]
        assert survivor.error is None
        reported, tried, said = survivor.value
        found = step_in(bucket.run) if any("shardkeep.json" in k for k in bucket.sizes()) else 0
        assert found in ([reported] if "was not saved" in said else [reported, tried]), said

    def last(rank):
        with Counting(MIB, 1, dir=bucket.run, keep=1) as job:
            job.load()
            job.step()
            return job.keeper.save().wait().name

    name = run(2, last)[0]
    assert bucket.names() == [name]
    assert bucket.uploads() == []
