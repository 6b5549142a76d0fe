"""A job that does not advance says why, in its log and to `shardkeep status`."""

import ctypes
import datetime
import inspect
import json
import logging
import os
import re
import signal
import threading
from pathlib import Path

import pytest
import torch.distributed as dist

import shardkeep
from ranks import CLAIM, DEADLINE, Signal, cli, error_of, launch, logged, names_in, run, wait_until
from training import Job, assert_near, twin

IMPATIENT = {"checkpoint": {"dir": "checkpoints"}, "control": {"timeout": 1}}

pytestmark = pytest.mark.races


def next_line():
    return f"test_hangs.py:{inspect.currentframe().f_back.f_lineno + 1} in script"


def status():
    return json.loads(cli("status", "checkpoints", "--json").stdout)


def in_background(action):
    threading.Thread(target=action, daemon=True).start()


def report_and_die():
    wait_until(lambda: logged)
    Path("report").write_text(logged[0])
    os._exit(0)


def test_a_collective_on_one_rank_gives_one_report_and_status_shows_the_same():
    seen = Signal()

    def script(rank):
        job, aside = Job("ddp"), dist.new_group()
        with job.keeper(IMPATIENT):
            job.train(2)
            if rank == 1:
                line = next_line()
                dist.barrier(aside)
                return line, logged
            if rank == 0:
                in_background(look)
            seen.wait()
            dist.barrier(aside)
        return shown, logged

    def look():
        wait_until(lambda: logged)
        wait_until(lambda: status()["odd"])
        shown.extend([status(), cli("status", "checkpoints")])
        seen.set()

    shown = []
    ((report, text), log), (line, odd_log), (_, other_log) = run(3, script)
    assert (len(log), odd_log, other_log) == (1, [], [])
    verdict = "rank 1 is the odd one: it is in a collective that the others have not entered"
    heading, columns, *rows, wait = log[0].splitlines()
    assert heading.startswith("training has not advanced for ")
    assert heading.endswith(verdict)
    assert columns.split() == ["RANK", "STEP", "COLLECTIVES", "PHASE", "LINE"]
    counts = [sum(rank["collectives"].values()) for rank in report["ranks"]]
    assert counts == [counts[0], counts[0] + 1, counts[0]]
    row = f"1 2 {counts[1]} running its script {line}, within barrier"
    assert row in [" ".join(one.split()) for one in rows]
    assert row in [" ".join(one.split()) for one in text.stdout.splitlines()]
    assert wait == "rank 1 waits at barrier on group '1', which ranks 0, 2 have not reached"
    assert text.stdout.splitlines()[-1] == wait
    assert report["waits"] == [
        {"collective": "barrier", "group": "1", "ranks": [1], "missing": [0, 2]}
    ]
    assert (report["odd"], report["summary"], text.returncode) == ([1], verdict, 0)


def test_ranks_that_wait_for_each_other_on_two_groups_are_both_named():
    def script(rank):
        job, aside = Job("ddp"), dist.new_group()
        with job.keeper(IMPATIENT):
            job.step()
            if rank == 0:
                in_background(report_and_die)
            dist.barrier(aside) if rank == 1 else dist.all_reduce(job.bare.head.bias.data)

    launch(2, script)
    assert Path("report").read_text().splitlines()[-2:] == [
        "rank 0 waits at all_reduce on group '0', which rank 1 has not reached",
        "rank 1 waits at barrier on group '1', which rank 0 has not reached",
    ]


def test_a_collective_that_pairs_with_the_others_next_is_found_by_its_line():
    def script(rank):
        job = Job("full_shard")
        with job.keeper(IMPATIENT):
            job.step()
            if rank == 0:
                in_background(report_and_die)
            if rank == 2:
                dist.barrier()
            job.step()

    launch(3, script)
    heading, _, most, odd = Path("report").read_text().splitlines()
    assert "rank 2 is the odd one" in heading
    assert most.startswith("0-1 ")
    assert odd.endswith("within barrier")


def test_a_rank_that_holds_pythons_lock_is_reported_all_the_same(capfd):
    def script(rank):
        with Job("ddp").keeper(IMPATIENT):
            if rank == 0:
                ctypes.PyDLL(None).read(blocked, ctypes.create_string_buffer(1), 1)
            elif rank == 1:
                in_background(release)
            dist.barrier()

    def release():
        wait_until(lambda: os.fstat(2).st_size)
        os.write(releasing, b"!")

    blocked, releasing = os.pipe()
    run(3, script)
    report = capfd.readouterr().err
    assert "rank 0 is the odd one: it has not entered the collective that the others" in report
    assert "a call that blocks its other threads" in report


def test_peers_that_near_the_process_groups_timeout_are_warned_of():
    def script(rank):
        job = Job("ddp")
        set_timeout(2)
        with job.keeper():
            set_timeout(DEADLINE)  # only the keeper need believe in the first
            job.step()
            if rank == 0:
                wait_until(lambda: any("gives up" in line for line in logged))
            dist.barrier()
        return logged

    def set_timeout(seconds):
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=seconds))

    (warning,) = (line for line in run(2, script)[0] if "gives up" in line)
    assert re.match(r"a collective on rank 1 has waited \d s for rank 0 \(at step 1, runn", warning)
    assert "the process group gives up after 2 s" in warning


@pytest.mark.parametrize("frozen", [0, 2])
def test_a_frozen_rank_is_named_to_every_caller_and_the_job_goes_on_when_it_wakes(frozen):
    failed = {rank: Signal() for rank in range(3) if rank != frozen}

    def script(rank):
        job, message = Job("full_shard"), None
        with job.keeper({"checkpoint": {"dir": "checkpoints"}}) as keeper:
            keeper.load()
            processes = [None] * 3
            dist.all_gather_object(processes, os.getpid())
            job.step()
            if rank == frozen:
                os.kill(os.getpid(), signal.SIGSTOP)
            else:
                message = error_of(keeper.save)
                failed[rank].set()
            if rank == 1:
                wait_until(lambda: all(one.is_set() for one in failed.values()))
                wait_until(lambda: status()["odd"] == [frozen] and "lost" in str(status()))
                os.kill(processes[frozen], signal.SIGCONT)
                wait_until(lambda: "lost" not in str(status()))
            job.step()
            keeper.save().wait()
        return message

    for rank, message in enumerate(run(3, script)):
        assert rank == frozen or re.search(
            f"saved: rank {frozen} stopped answering [89] s", message
        )
    assert names_in() == ["checkpoint-2"]
    assert_near(shardkeep.read("checkpoints"), twin(2))


def test_a_rank_that_dies_outside_any_save_is_reported_and_named_to_those_that_close():
    reported = Signal()

    def script(rank):
        job = Job("local")
        with job.keeper():
            if rank == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            if rank == 0:
                wait_until(lambda: logged)
                reported.set()
            reported.wait()
        return logged

    first, second, _ = (outcome.value for outcome in launch(3, script))
    assert "s; rank 2 stopped answering" in first[0]
    assert second == [second[0]]
    assert "rank 1 is closing, and waits no longer: rank 2 stopped answering" in second[0]


def test_status_tells_an_advancing_job_from_a_dead_one_and_from_none():
    def script(rank):
        job = Job("local")
        with job.keeper(IMPATIENT):
            wait_until(lambda: job.step() and status()["ranks"][0]["step"] > 0)
            Path("report").write_text(json.dumps(status()))
            os.kill(os.getpid(), signal.SIGKILL)

    assert cli("status", "checkpoints").returncode == 2
    launch(1, script)
    live = json.loads(Path("report").read_text())
    assert (live["alive"], live["summary"], live["odd"]) == (True, "it is advancing", [])
    dead = cli("status", "checkpoints")
    assert (dead.returncode, "rank 0 died" in dead.stdout) == (1, True)
    with Job("local").keeper(IMPATIENT):
        pass
    none = cli("status", "checkpoints")
    assert (none.returncode, "no job is using" in none.stderr) == (1, True)


def test_status_is_not_misled_by_another_hosts_clock():
    def beat():
        while not is_over.wait(0.05):
            record["beat"] += 1
            with claim.open("r+") as file:
                file.write(json.dumps(record))

    with Job("local").keeper(IMPATIENT) as keeper:
        keeper.save().wait()
        claim, is_over = Path("checkpoints", CLAIM), threading.Event()
        wait_until(lambda: "summary" in status())
        text = claim.read_text()
    record = json.loads(text) | {"boot": "another host's", "time": 0}
    claim.write_text(json.dumps(record))
    in_background(beat)
    shown = status()
    is_over.set()
    assert shown["alive"]
    assert shown["ranks"][0].keys() == {"step", "phase", "collectives", "place"}


@pytest.mark.parametrize("call", ["load", "state_dict", "close"])
def test_ctrl_c_ends_the_wait_in(call):
    interrupted = Signal()

    def script(rank):
        job = Job("full_shard")
        keeper = job.keeper({"checkpoint": {"dir": "checkpoints"}})
        job.step()
        if rank == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            in_background(lambda: (wait_until(is_waiting), os.kill(os.getpid(), signal.SIGINT)))
            with pytest.raises(KeyboardInterrupt):
                getattr(keeper, call)(*(["model"] if call == "state_dict" else []))
            interrupted.set()
        interrupted.wait()
        keeper.close()

    def is_waiting():
        return status()["ranks"][0]["phase"] in ("in a call of Shardkeep", "closing")

    run(2, script)


def test_ctrl_c_in_the_log_is_not_lost():
    class Interrupted(logging.Handler):
        def emit(self, record):
            signal.raise_signal(signal.SIGINT)

    interrupted = Signal()

    def script(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        keeper = Job("local").keeper(IMPATIENT)
        if rank == 0:
            logging.getLogger("shardkeep").addHandler(Interrupted())
            with pytest.raises(KeyboardInterrupt):
                keeper.close()
            interrupted.set()
        interrupted.wait()

    run(2, script)
