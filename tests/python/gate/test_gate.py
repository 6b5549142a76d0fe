"""The gate's rule, on Gloo. test_packages.py runs this on the oldest torch too."""

import ctypes
import io
import os
import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh

import sharded
import shardkeep
from ranks import DEADLINE, Signal, dawdle, error_of, run, wait_until
from sandbox import Hosts, sandboxed
from shardkeep._compat import c10d, hook_filter
from shardkeep._compat.process_group import count_collectives
from shardkeep._ffi import abi
from training import Ema, Job, assert_near, assert_same, seeded, stitch, twin
from variants import leaving_to_soak

pytestmark = pytest.mark.races


def queued():
    """By c10d's own count, which knows nothing of the gate."""
    names = dist.distributed_c10d._world.pg_names
    return {name: group._get_sequence_number_for_group() for group, name in list(names.items())}


def lead_of_peers(make_job, then=Job.step, ranks=2, config=None, place=None):
    """How many collectives each peer has queued that rank 0 has not, as that one sleeps and saves.

    Also checks the checkpoint against what the ranks held.
    """
    saved, counted = Signal(), [Signal() for _ in range(ranks)]

    def script(rank):
        job, counts = make_job(), []

        def count():
            saved.wait()
            counts.append(queued())
            counted[rank].set()

        with job.keeper(config) as keeper:
            job.train(2)
            held = job.held()
            threading.Thread(target=count).start()
            if rank == 0:
                dawdle()
                keeper.save().wait()
                dawdle()
                saved.set()
                wait_until(lambda: all(one.is_set() for one in counted))
            then(job)
        return counts[0], held

    (first, *others), helds = zip(*run(ranks, script, place=place), strict=True)
    if ranks < 4:
        assert_same(shardkeep.read("checkpoints"), stitch(helds))
    assert_near(shardkeep.read("checkpoints"), twin(2))
    return [sum(peer[name] - first[name] for name in peer.keys() & first) for peer in others]


@pytest.mark.parametrize("strategy", ["ddp", "zero", "shard_grad_op", "full_shard"])
def test_no_peer_is_ahead_while_rank_zero_sleeps_before_a_lone_save(strategy):
    assert lead_of_peers(lambda: Job(strategy), ranks=3) == [0, 0]


def test_without_the_gate_a_peer_is_ahead_and_on_the_cpu_can_be_read_all_the_same():
    assert lead_of_peers(lambda: Job("full_shard"), config={"control": {"gate": False}}) == [1]


def on_a_new_group(_):
    dist.barrier(dist.new_group())


NEXT = {
    "barrier": lambda _: dist.barrier(),
    "asynchronous": lambda _: dist.all_reduce(torch.ones(1), async_op=True).wait(),
    "objects": lambda _: dist.broadcast_object_list([None]),
    "method": lambda _: dist.group.WORLD.allreduce(torch.ones(1)).wait(),
    "functional": lambda _: functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD) + 1,
    "DTensor": lambda job: job.bare.first.weight.full_tensor() + 1,
    "new group": on_a_new_group,
}


@pytest.mark.parametrize("then", NEXT)
def test_a_peer_is_held_at(then):
    assert lead_of_peers(lambda: Job("full_shard"), NEXT[then]) == [0]


def test_a_peer_is_held_on_another_host():
    def story():
        return lead_of_peers(lambda: Job("ddp"), ranks=3, place=Hosts(2).placing(1, 0, 1))

    os.mkdir("checkpoints")
    assert sandboxed(story) == [0, 0]


class Hybrid(Job):
    def __init__(self):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        super().__init__("full_shard", mesh=mesh)

    def loss(self):
        x = torch.randn(6, 5, generator=torch.Generator().manual_seed(self.steps))
        return (self.model(x) - x.sum(1, keepdim=True)).square().mean()


def test_under_hsdp_the_hold_passes_along_the_mesh():
    assert lead_of_peers(Hybrid, ranks=4) == [0, 0, 0]


def prefetching():
    job = Job("full_shard")
    job.bare.set_modules_to_forward_prefetch([job.bare.first, job.bare.second])
    job.bare.second.set_modules_to_backward_prefetch([job.bare.first])
    return job


def test_a_peer_is_held_at_an_early_prefetch():
    def prefetch_and_step(job):
        handle = job.bare.unshard(async_op=True)
        handle.wait()
        job.step()

    assert lead_of_peers(prefetching, prefetch_and_step) == [0]


@pytest.mark.parametrize("strategy", leaving_to_soak(["ddp", "full_shard"], "ddp"))
def test_a_peer_is_held_in_a_compiled_model(strategy):
    def compiled():
        job = Job(strategy)
        job.model = torch.compile(job.model, backend="aot_eager")
        return job

    assert lead_of_peers(compiled) == [0]


def test_a_peer_is_held_at_a_collective_inside_a_whole_graph():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def total(number):
        number = number * 2
        dist.all_reduce(number)
        return number + 1

    def then(_):
        assert total(torch.ones(1)) == 5

    def job_with_warm_graph():
        job = Job("ddp")
        then(job)
        return job

    assert lead_of_peers(job_with_warm_graph, then) == [0]


def stops_in(action):
    """Python makes some of them, and the native filter others."""
    names, reach = [], abi.lib.sk_gate_reach

    def spy(handle, name, is_open):
        names.append(name.decode())
        return reach(handle, name, is_open)

    def redirect(function):
        for watcher in c10d.watchers.values():
            watcher.filter._reach = ctypes.cast(function, ctypes.c_void_p)

    native_spy = ctypes.CFUNCTYPE(reach.restype, *reach.argtypes)(spy)
    abi.lib.sk_gate_reach = spy
    redirect(native_spy)
    action()
    redirect(reach)
    abi.lib.sk_gate_reach = reach
    return names


def test_only_the_first_collective_of_a_pass_stops():
    def script(_):
        job = Job("full_shard")
        with job.keeper():
            job.step()
            before = sum(queued().values())
            in_step = stops_in(job.step)
            assert sum(queued().values()) - before > 5
            with torch.no_grad():
                between = stops_in(lambda: (job.loss(), dist.barrier(), job.loss(), job.loss()))
        return len(in_step), len(between), between[1], stops_in(job.step)

    assert run(2, script) == [(2, 4, "barrier", [])] * 2


def test_only_the_first_collective_of_an_optimizers_step_stops():
    def script(_):
        job = Job("zero")
        with job.keeper():
            job.backward()
            before = queued()["0"]
            in_step = stops_in(job.optimizer.step)
            after = stops_in(lambda: [dist.all_reduce(torch.ones(1)) for _ in range(2)])
            return queued()["0"] - before - len(after), len(in_step), len(after)

    assert run(2, script) == [(6, 1, 2)] * 2


def in_python(action):
    """How many of its collectives reach the hook that is in Python."""
    watcher = c10d.watchers[dist.group.WORLD]
    before = watcher.collectives
    action()
    return watcher.collectives - before


@pytest.mark.skipif(not c10d.HAS_HOOKS, reason="this torch has no hooks to filter")
def test_a_rank_whose_hook_is_filtered_counts_like_one_whose_torch_does_not_allow_that():
    def spoil(rank):
        if rank == 1:
            hook_filter._CPP_ABI = b"another standard library"
            hook_filter._find_hooks.cache_clear()

    def train(rank):
        job = Job("full_shard")
        with job.keeper() as keeper:
            job.step()
            before = queued()["0"]
            seen = in_python(job.step)
            keeper.save() if rank == 0 else None
            dist.barrier()
            return seen, queued()["0"] - before - 1

    (filtered, made), (unfiltered, _) = run(2, train, place=spoil)
    assert (filtered, unfiltered) == (0, made)


def test_sends_and_other_groups_within_a_pass_are_not_taken_for_its_collectives():
    class Exchanging(nn.Module):
        def forward(self, aside):
            number = torch.ones(1)
            for _ in range(3):
                dist.all_reduce(number)
                (dist.send if dist.get_rank() == 0 else dist.recv)(number, 1 - dist.get_rank())
            return stops_in(lambda: (dist.all_reduce(number), dist.barrier(aside)))

    def script(_):
        model, aside = Exchanging(), dist.new_group()
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model)
            before = count_collectives()
            stops = model(aside) + model(aside)
            return stops, count_collectives() - before

    assert run(2, script) == [(["barrier"] * 2, 10)] * 2


def test_a_module_that_holds_the_whole_loop_is_no_pass():
    class Loop(nn.Module):
        def forward(self, job):
            dist.barrier()
            return stops_in(lambda: (dist.barrier(), job.step(), dist.barrier()))

    def script(_):
        job = Job("ddp")
        with job.keeper():
            return Loop()(job).count("barrier")

    assert run(2, script) == [2, 2]


def test_a_peer_that_waits_at_one_keepers_gate_is_read_for_another():
    def script(rank):
        job, other = Job("full_shard"), Job("full_shard")
        with other.keeper(), job.keeper() as keeper:
            job.step()
            if rank == 0:
                keeper.save()
            dist.barrier()

    run(2, script)
    assert_near(shardkeep.read("checkpoints"), twin(1))


def test_peers_that_come_one_by_one_to_a_group_that_the_caller_has_not_met_are_all_read():
    def script(rank):
        job = Job("full_shard")
        with job.keeper({"control": {"timeout": 10}}) as keeper:
            job.step()
            if rank == 0:
                keeper.save().wait()
            if rank == 2:
                dawdle()
            dist.barrier(dist.new_group())

    run(3, script)
    assert_near(shardkeep.read("checkpoints"), twin(1))


def test_a_collective_of_another_thread_does_not_show_that_a_peer_has_passed():
    began, updated = Signal(), Signal()

    def script(rank):
        job, aside = Job("full_shard"), dist.new_group()
        ema = Ema(job.model)
        with job.keeper(ema=ema) as keeper:
            job.step()
            thread = threading.Thread(target=dist.barrier, args=(aside,))
            if rank == 1:
                before = queued()
                thread.start()
                wait_until(lambda: queued() != before)
                began.set()
                dawdle()
            ema.update()
            if rank == 0:
                began.wait()
                keeper.save()
                assert updated.is_set()
                thread.start()
            updated.set()
            dist.barrier()
            thread.join()

    run(2, script)


def reduce_on_another_thread():
    thread = threading.Thread(target=dist.all_reduce, args=(torch.ones(1),))
    thread.start()
    thread.join()


def receive_from_any_source():
    dist.recv(torch.ones(1)) if dist.get_rank() == 0 else dist.send(torch.ones(1), 0)


@pytest.mark.parametrize("before", [reduce_on_another_thread, receive_from_any_source])
def test_a_peer_is_held_and_read_also_after(before):
    class Busy(Job):
        def train(self, steps):
            super().train(steps)
            before()

    assert lead_of_peers(lambda: Busy("full_shard")) == [0]


def test_a_peer_is_held_in_the_except_block_of_a_forward():
    class Failing(Job):
        def fail(self, then):
            with self.bare.head.register_forward_hook(lambda *_: 1 / 0):
                try:
                    self.loss()
                except ZeroDivisionError:
                    return then()

    def script(_):
        job = Failing("full_shard")
        with job.keeper():
            return job.fail(lambda: stops_in(lambda: dist.all_reduce(torch.ones(1))))

    assert run(2, script) == [["all_reduce"]] * 2


ENDS = """
import sys, torch, torch.distributed as dist, shardkeep

store = dist.FileStore("store", 2)
dist.init_process_group("gloo", store=store, rank=int(sys.argv[1]), world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
shardkeep.Keeper().track(model=model)
model(torch.ones(1)).backward()
dist.barrier()
sys.exit(75)
"""


def test_a_script_that_ends_without_destroying_its_group_keeps_its_exit_code():
    command = [sys.executable, "-c", ENDS]
    ranks = [subprocess.Popen([*command, rank]) for rank in "01"]
    try:
        assert [rank.wait(DEADLINE) for rank in ranks] == [75, 75]
    finally:
        for rank in ranks:
            rank.kill()


def test_ranks_must_agree_on_the_gate():
    def script(rank):
        return error_of(shardkeep.Keeper, {"control": {"gate": rank == 0}})

    assert all("differ in control.gate" in message for message in run(2, script))


def test_a_tracked_model_can_still_be_pickled_exported_and_compiled_whole():
    def script(_):
        model, x = seeded(sharded.Net), torch.ones(2, 5)
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model)
            torch.save(model, file := io.BytesIO())
            copies = [
                torch.load(io.BytesIO(file.getvalue()), weights_only=False),
                torch.export.export(model, (x,)).module(),
                torch.compile(model, backend="eager", fullgraph=True),
            ]
            assert all(torch.equal(one(x), model(x)) for one in copies)

    run(2, script)


def test_a_compiled_optimizer_step_is_counted_and_saved():
    def script(rank):
        job = Job("ddp")
        with job.keeper() as keeper:
            step = torch.compile(lambda: job.optimizer.step(), backend="eager")
            for _ in range(4):
                job.backward()
                step()
            keeper.save().wait() if rank == 0 else None
            dist.barrier()
            return keeper.step, keeper.load()

    assert run(2, script) == [(4, 4)] * 2
