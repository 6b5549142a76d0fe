"""A wait at the gate that ends in a timeout or a signal."""

import ctypes
import datetime
import functools
import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardkeep
from ranks import Signal, launch, run
from sandbox import Hosts, sandboxed
from shardkeep._gate import gate
from training import Job

pytestmark = pytest.mark.races


def time_out_on_rank_two(over, rank):
    group = dist.new_group()
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1), group)
    with shardkeep.Keeper():
        message = None
        if rank == 2:
            with pytest.raises(RuntimeError) as raised:
                dist.all_gather_object([None] * 3, 0, group)
            assert isinstance(raised.value, shardkeep.Error)
            message = str(raised.value)
            over.set()
        over.wait()
        # It was never queued, so the group is as good as before.
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=30), group)
        dist.barrier(group)
    return message


@pytest.mark.parametrize("hosts", [None, (0, 1, 1)])
def test_a_wait_ends_at_the_groups_timeout_and_names_who_is_missing(hosts):
    def story():
        script = functools.partial(time_out_on_rank_two, Signal())
        return run(3, script, place=hosts and Hosts(2).placing(*hosts))

    assert sandboxed(story)[2].startswith(
        "rank 2 has waited 1 s, the timeout of its process group, to begin all_gather_object on "
        "group '1', which ranks 0, 1 have not reached"
    )


def test_the_timeout_comes_out_of_ddps_backward():
    over = Signal()

    def script(rank):
        job = Job("ddp")
        with job.keeper():
            job.train(2)
            if rank == 1:
                dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=0.5))
                with pytest.raises(RuntimeError, match="which rank 0 has not reached"):
                    job.step()
                over.set()
            over.wait()

    run(2, script)


@pytest.mark.parametrize("ending", [RuntimeError, KeyboardInterrupt])
def test_a_forward_that_fails_at_the_gate_can_be_made_again(ending):
    class Reducing(nn.Module):
        def forward(self):
            dist.all_reduce(number := torch.ones(1))
            return number.item()

    over = Signal()

    def script(rank):
        with shardkeep.Keeper() as keeper:
            keeper.track(model=(model := Reducing()))
            assert [model(), model()] == [2, 2]  # the filter makes the later stops
            if rank == 1:
                if ending is KeyboardInterrupt:
                    signal.signal(signal.SIGALRM, signal.default_int_handler)
                    signal.setitimer(signal.ITIMER_REAL, 0.3)
                else:
                    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=0.3))
                with pytest.raises(ending):
                    model()
                dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=30))
                over.set()
            over.wait()
            assert model() == 2
            keeper.save().wait() if rank == 0 else None
            dist.barrier()

    run(2, script)


def test_what_a_signals_handler_raises_in_a_backward_is_not_lost_at_the_gate():
    over = Signal()

    def script(rank):
        job = Job("ddp")
        with job.keeper():
            job.train(3)
            loss = job.loss()
            if rank == 1:
                signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
                # No Python code runs between this hook and the gate.
                send = functools.partial(ctypes.CDLL(None)["raise"], signal.SIGUSR1.value)
                send.func.restype, send.func.argtypes = None, [ctypes.c_int, ctypes.py_object]
                loss.grad_fn.register_prehook(send)
                with pytest.raises(ZeroDivisionError):
                    loss.backward()
                over.set()
            over.wait()

    run(2, script)


def test_ctrl_c_ends_the_wait_and_the_job_can_go_on():
    interrupted = Signal()

    def script(rank):
        with Job("local").keeper():
            if rank == 1:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                wait = gate.wait

                def press_and_wait(*arguments):
                    gate.wait = wait
                    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
                    wait(*arguments)

                gate.wait = press_and_wait
                with pytest.raises(KeyboardInterrupt):
                    dist.barrier()
                interrupted.set()
            interrupted.wait()
            dist.barrier()

    assert [outcome.error for outcome in launch(2, script)] == [None, None]
