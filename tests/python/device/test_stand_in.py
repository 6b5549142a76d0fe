"""The stand-in GPU is as hostile as the tests that use it assume."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shardkeep
import stand_in
from native import needs_stand_in, output_of
from ranks import Signal, dawdle, run, wait_until
from training import assert_near, twin

pytestmark = needs_stand_in

NOT_READY, NOT_PINNED = 600, 713
OWN_STREAM = 0x200


class Driver:
    """Calls as Shardkeep's module makes them, on the thread that has made this."""

    def __init__(self):
        self.cuda = stand_in.library()
        self.cuda.cuCtxPushCurrent_v2(c_void_p(1))

    def pinned(self):
        tensor = torch.zeros(4)
        assert not self.cuda.cuMemHostRegister_v2(c_void_p(tensor.data_ptr()), c_size_t(16), 0)
        return tensor

    def download(self, to, source, stream=OWN_STREAM):
        pointers = c_void_p(to.data_ptr()), c_void_p(source.data_ptr())
        return self.cuda.cuMemcpyDtoHAsync_v2(*pointers, c_size_t(to.nbytes), c_void_p(stream))

    def record(self, stream=OWN_STREAM):
        event = c_void_p()
        assert not self.cuda.cuEventCreate(byref(event), 0)
        assert not self.cuda.cuEventRecord(event, c_void_p(stream))
        return event

    def is_done(self, event):
        return self.cuda.cuEventQuery(event) == 0

    def finish(self, stream=OWN_STREAM):
        event = self.record(stream)
        wait_until(lambda: self.is_done(event))

    def is_stuck(self, stream):
        event = self.record(stream)
        self.is_done(event)
        dawdle()
        return self.cuda.cuEventQuery(event) == NOT_READY


def test_copies_finish_late_and_in_order_and_need_pinned_memory():
    def script(_):
        driver, ones, twos = Driver(), torch.ones(4), torch.full([4], 2.0)
        assert driver.download(torch.zeros(4), ones) == NOT_PINNED
        host = driver.pinned()
        driver.download(host, ones)
        first = driver.record()
        driver.download(host, twos)
        assert not driver.is_done(first)
        assert not host.any()
        wait_until(lambda: driver.is_done(first))
        assert host.equal(ones)
        driver.finish()
        assert host.equal(twos)
        assert (stand_in.counts().downloads, stand_in.counts().round_trips) == (2, 2)

    run(1, script, place=stand_in.gpus())


def test_what_does_not_wait_for_a_step_gets_poison():
    def script(_):
        driver, weight = Driver(), torch.nn.Parameter(torch.ones(4))
        host, clones = driver.pinned(), [weight.detach().clone() for _ in range(2)]
        torch.optim.SGD([weight]).step()
        for clone, has_waited in zip(clones, (False, True), strict=True):
            driver.download(host, weight)
            driver.finish()
            with ThreadPoolExecutor() as other:
                other.submit(stand_in.produce, [clone], [weight]).result()
            assert [host.equal(weight), clone.equal(weight)] == [has_waited] * 2
            driver.finish(stand_in.TRAINERS_STREAM)

    run(1, script, place=stand_in.gpus())


@pytest.mark.parametrize("one_queue", [False, True])
def test_a_collective_blocks_its_stream_until_all_members_have_queued_theirs(one_queue):
    has_looked = Signal()

    def script(rank):
        driver, group, host = Driver(), dist.new_group([0, 2]), Driver().pinned()
        if rank == 0:
            work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
            assert driver.is_stuck(stand_in.TRAINERS_STREAM)
            driver.download(host, host)
            assert driver.is_stuck(OWN_STREAM) == one_queue
            has_looked.set()
            driver.finish(stand_in.TRAINERS_STREAM)
            work.wait()
            dist.send(torch.ones(1), 1)
        elif rank == 1:
            dist.recv(torch.ones(1), 0)
        else:
            has_looked.wait()
            dist.all_reduce(torch.ones(1), group=group)
        return stand_in.counts().collectives

    assert run(3, script, place=stand_in.gpus(hazard=None, one_queue=one_queue)) == [1, 0, 1]


def test_a_collective_behind_a_stuck_one_blocks_its_other_members_too():
    has_queued, has_looked = Signal(), Signal()

    def script(rank):
        driver, groups = Driver(), [dist.new_group([0, 1]), dist.new_group([1, 2])]
        if rank == 0:
            has_looked.wait()
        own = [group for group in groups if dist.get_rank(group) >= 0]
        works = [dist.all_reduce(torch.ones(1), group=group, async_op=True) for group in own]
        if rank == 1:
            has_queued.set()
        if rank == 2:
            has_queued.wait()
            assert driver.is_stuck(stand_in.TRAINERS_STREAM)
            has_looked.set()
        for work in works:
            work.wait()
        driver.finish(stand_in.TRAINERS_STREAM)
        dist.barrier()

    run(3, script, place=stand_in.gpus(hazard=None))


@pytest.mark.parametrize("hazard", ["pageable copy", "kernel load", "free"])
def test_a_hazard_waits_for_the_collective_and_holds_up_other_threads_calls(hazard):
    has_looked = Signal()

    def look():
        wait_until(lambda: stand_in.counts().blocked_threads)
        call = threading.Thread(target=lambda: Driver().record())
        call.start()
        dawdle()
        was_held_up = call.is_alive()
        has_looked.set()
        call.join()
        return was_held_up

    def script(rank):
        with ThreadPoolExecutor() as other:
            looking = other.submit(look if rank == 0 else has_looked.wait)
            if rank == 1:
                looking.result()
            dist.barrier()
            return looking.result()

    assert run(2, script, place=stand_in.gpus(hazard=hazard))[0]


@pytest.mark.parametrize("hazard", ["full queue", "worst"])
def test_a_hazard_can_keep_the_gil_until_the_watchdog_ends_it(hazard):
    def script(_):
        seen, is_over = set(), threading.Event()

        def look():
            while not is_over.wait(0.001):
                seen.add(stand_in.counts().blocked_threads)

        with ThreadPoolExecutor() as other, stand_in.stalled():
            other.submit(look)
            stand_in.produce([])
            wait_until(lambda: seen)
            with pytest.raises(RuntimeError, match="stuck"):
                stand_in.run_into(hazard)
            is_over.set()
        return seen

    assert run(1, script, place=stand_in.gpus(patience=0.1)) == [{0}]


def test_an_unsafe_call_on_any_thread_spoils_a_capture():
    def script(_):
        event = Driver().record()
        with pytest.raises(AssertionError, match="spoiled"), stand_in.capturing():  # noqa: SIM117
            with ThreadPoolExecutor() as other:
                other.submit(lambda: Driver().is_done(event))

    run(1, script, place=stand_in.gpus())


SCRIPT = """
import stand_in, torch.distributed as dist
from training import Job
dist.init_process_group("gloo")
job = Job("full_shard")
with job.keeper() as keeper:
    job.train(2)
    keeper.save("out")
assert stand_in.counts().downloads and stand_in.counts().collectives
dist.destroy_process_group()
"""


@pytest.mark.variant
def test_a_script_runs_on_it_under_torchrun():
    Path("script.py").write_text(SCRIPT)
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    output_of(*torchrun, "--local-addr=127.0.0.1", stand_in.__file__, "script.py")
    saved = shardkeep.read("out")
    assert_near({name: saved[name] for name in twin(2)}, twin(2))
