"""The gate adds no deadlock. Each job runs with no keeper first, to show that it may."""

import contextlib
import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

import sharded
import shardkeep
from ranks import Signal, launch, logged, run
from sandbox import Hosts, sandboxed
from shardkeep._gate import gate
from shardkeep._sharding import lender
from training import Job, assert_same, seeded, stitch

pytestmark = pytest.mark.races


def start_sum(group=None):
    number = torch.tensor(dist.get_rank() + 1)
    work = dist.all_reduce(number, group=group, async_op=True)
    return lambda: work.wait() and int(number)


def opposite_orders(rank):
    groups = [dist.new_group(), dist.new_group()]
    sums = [start_sum(group) for group in (groups[::-1] if rank == 1 else groups)]
    return [finish() for finish in sums]


def an_asynchronous_one_against_a_blocking_one(rank):
    first, second = dist.new_group(), dist.new_group()
    finish = start_sum(first) if rank == 0 else None
    dist.barrier(second)
    return (finish or start_sum(first))()


def a_ring_of_subgroups(rank):
    groups = [dist.new_group([one, (one + 1) % 3]) for one in range(3)]
    sums = [start_sum(groups[rank]), start_sum(groups[rank - 1])]
    return [finish() for finish in sums]


def subgroups_at_their_own_pace(rank):
    uneven = dist.new_group([0, 2])
    return [start_sum(uneven)() for _ in range(5 if rank != 1 else 0)], start_sum()()


def before_a_send(rank, source=0):
    letter = torch.tensor(rank + 7)
    if rank == 1:
        dist.recv(letter, source)
    finish = start_sum()
    if rank == 0:
        dist.send(letter, 1)
    return finish(), int(letter)


def before_a_receive(rank):
    letter = torch.tensor(rank + 7)
    if rank == 1:
        dist.send(letter, 2)
    finish = start_sum()
    if rank == 2:
        dist.recv(letter, 1)
    return finish(), int(letter)


def before_a_send_that_is_passed_on(rank):
    pair, letter = dist.new_group([0, 2]), torch.tensor(rank + 7)
    if rank > 0:
        dist.recv(letter, rank - 1)
    finish = start_sum(pair) if rank != 1 else lambda: None
    if rank < 2:
        dist.send(letter, rank + 1)
    return finish(), int(letter)


def before_a_monitored_barrier(rank):
    aside = dist.new_group()
    finish = start_sum() if rank == 0 else None
    dist.monitored_barrier(aside)
    return (finish or start_sum())()


def before_a_new_group(rank):
    finish = start_sum() if rank == 0 else None
    dist.new_group()
    return (finish or start_sum())()


def from_another_thread_on_one_rank(rank):
    results = []
    thread = threading.Thread(target=lambda: results.append(start_sum()()))
    thread.start() if rank == 1 else thread.run()
    if rank == 1:
        thread.join()
    return results


def a_retry_on_one_rank(rank):
    numbers = [torch.zeros(1) for _ in range(3)]
    with contextlib.suppress(RuntimeError, ValueError):
        dist.all_gather(numbers[:2], torch.ones(1)) if rank == 0 else None
    dist.all_gather(numbers, torch.tensor([float(rank)]))
    return torch.cat(numbers).tolist()


def ddp_with_uneven_inputs(rank):
    job = Job("ddp")
    with job.model.join():
        return job.train(1 + rank)


def ddp_with_collectives_in_callbacks(_):
    job = Job("ddp")
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.1)
    job.model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return job.train(5)


def before_a_send_that_any_rank_may_make(rank):
    return before_a_send(rank, None)


JOBS = [
    opposite_orders,
    an_asynchronous_one_against_a_blocking_one,
    a_ring_of_subgroups,
    subgroups_at_their_own_pace,
    before_a_send,
    before_a_receive,
    before_a_send_that_is_passed_on,
    before_a_monitored_barrier,
    before_a_new_group,
    from_another_thread_on_one_rank,
    a_retry_on_one_rank,
    ddp_with_uneven_inputs,
    ddp_with_collectives_in_callbacks,
    before_a_send_that_any_rank_may_make,
]


@pytest.mark.parametrize("hosts", [None, (0, 1, 1), (0, 1, 2)], ids=str)
def test_jobs_that_run_without_a_keeper_give_the_same_with_one(hosts):
    def script(rank):
        gate._PATIENCE_SECONDS = 1000  # so that only seeing the cycle lets a rank through
        for job in JOBS:
            stock = job(rank)
            with shardkeep.Keeper():
                assert [job(rank), job(rank)] == [stock] * 2, job.__name__
        assert logged == []

    sandboxed(lambda: run(3, script, place=hosts and Hosts(3).placing(*hosts)))


def start_functional_sum():
    number = functional.all_reduce(torch.tensor(dist.get_rank() + 1), "sum", dist.group.WORLD)
    return lambda: int(number + 0)


@pytest.mark.parametrize("start", [start_sum, start_functional_sum])
def test_an_asynchronous_collective_is_let_through_for_a_rank_that_waits_in_an_unseen_way(start):
    started = Signal()

    def script(rank):
        gate._PATIENCE_SECONDS = 0.2
        with shardkeep.Keeper():
            if rank == 1:
                started.wait()
            finish = start()
            started.set()
            return finish(), logged

    (total, (warning,)), _ = run(2, script)
    assert total == 3
    assert warning.startswith("an asynchronous all_reduce has waited")


def test_one_rank_can_save_when_collectives_come_from_callbacks():
    def script(rank):
        job = Job("ddp")
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.1)
        job.model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        with job.keeper({"control": {"timeout": 20}}) as keeper:
            for _ in range(5):
                job.step()
                keeper.save() if rank == 0 else None
        return job.held()

    helds = run(2, script)
    assert_same(shardkeep.read("checkpoints"), stitch(helds))


@pytest.mark.parametrize("hosts", [None, (0, 1)], ids=str)
@pytest.mark.parametrize("leaver", [0, 1])
@pytest.mark.parametrize("fails", [False, True])
def test_a_rank_that_has_left_its_keeper_is_not_waited_for(fails, leaver, hosts):
    def script(rank):
        with contextlib.suppress(ValueError), shardkeep.Keeper():
            if rank != leaver:
                return [dist.barrier(), start_sum()()][1]
            if fails:
                raise ValueError
        return [dist.barrier(), start_sum()()][1]

    assert sandboxed(lambda: run(2, script, place=hosts and Hosts(2).placing(*hosts))) == [3, 3]


@pytest.mark.parametrize(("victim", "hosts"), [(0, None), (1, None), (1, (0, 1))], ids=str)
def test_a_dead_rank_is_reported_by_the_collective_as_with_no_keeper(victim, hosts):
    def script(rank):
        with shardkeep.Keeper():
            if rank == victim:
                os.kill(os.getpid(), signal.SIGKILL)
            dist.barrier()

    outcomes = sandboxed(lambda: launch(2, script, place=hosts and Hosts(2).placing(*hosts)))
    assert "gloo" in outcomes[1 - victim].error.splitlines()[-1]


@pytest.mark.parametrize("skipped", [[0], [1], [2], [0, 2], [0, 1, 2]], ids=str)
@pytest.mark.parametrize("runs_it", [False, True], ids=["not run", "not in the loss"])
def test_a_rank_that_skips_units_orders_its_collectives_like_the_others(runs_it, skipped):
    """NCCL may deadlock if ranks use two groups in different orders."""

    class Skipping(sharded.Net):
        def run(self, block, x):
            skips = dist.get_rank() == 1 and list(self.blocks).index(block) in skipped
            output = block(x) if runs_it or not skips else None
            return x if skips else output

    def script(_):
        order, choose = [], lender.Lender._group
        lender.Lender._group = lambda self, number: order.append(number) or choose(self, number)
        with shardkeep.Keeper(sharded.config_for("full_shard")) as keeper:
            model = keeper.shard(seeded(Skipping), [sharded.Block])
            sharded.train(model, sharded.make_optimizer(model), range(2))
        return order

    first, second = run(2, script)
    assert first == second
    assert set(first) == {1, 2}
