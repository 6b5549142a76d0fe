"""Memory stays bounded, and forks do no harm."""

import contextlib
import json
import os
import re
import resource
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import shardkeep
from native import output_of
from ranks import DEADLINE, IS_SOAK, cli, error_of, logged, names_in, peak_growth, run
from sandbox import watching_opens
from training import (
    Box,
    Job,
    Net,
    assert_near,
    assert_same,
    local,
    stitch,
    twin,
    wrap,
)


def test_a_rank_needs_its_own_shard_and_a_bounded_buffer():
    """The state is 576 MiB, or 288 on each rank."""

    def script(rank):
        model = wrap(nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(3))), "full_shard")
        optimizer = torch.optim.AdamW(model.parameters())
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        with shardkeep.Keeper({"checkpoint": {"pool_mib": 8}}) as keeper:
            keeper.track(model=model, optimizer=optimizer)
            before = local(model[2].weight).sum()
            growth = [peak_growth(lambda: keeper.save().wait())]
            local(model[2].weight).data.zero_()
            growth.append(peak_growth(keeper.load))
            assert local(model[2].weight).sum() == before
        return growth

    for growth in run(2, script):
        assert max(growth) < 48


@pytest.mark.parametrize("snapshot", ["copy", "lazy"])
def test_a_save_at_every_step_through_a_pool_smaller_than_the_state(snapshot):
    def script(rank):
        job = Job("full_shard", lambda: nn.Linear(5, 200_000))
        helds = []
        with job.keeper({"checkpoint": {"pool_mib": 4, "snapshot": snapshot}}) as keeper:
            for _ in range(8):
                job.step()
                helds.append(job.held())
                if rank == 0:
                    keeper.save()
        return helds

    for step, helds in enumerate(zip(*run(2, script), strict=True), start=1):
        assert_same(shardkeep.read(f"checkpoints/checkpoint-{step}"), stitch(helds))
    assert cli("verify", "--all").returncode == 0


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_saves_leak_no_memory_descriptor_or_thread(monkeypatch):
    # torch keeps a record of its last 2,000 collectives, which takes 3.4 MB once it is full.
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "0")
    # glibc counts the freed blocks and stacks that it caches as used: up to 430 kB of noise.
    monkeypatch.setenv(
        "GLIBC_TUNABLES", "glibc.malloc.tcache_count=0:glibc.pthread.stack_cache_size=0"
    )
    saves = 10_000 if IS_SOAK else 100
    job = Path(__file__).parents[1] / "support" / "many_saves.py"
    report = output_of(sys.executable, job, str(saves), timeout=2 * DEADLINE + saves / 4)
    first, second = json.loads(report)
    for descriptors, threads, heap_bytes, objects in (first, second):
        print(f"{saves} saves: {heap_bytes} more bytes of heap, {objects} more Python objects")
        assert (descriptors, threads) == (0, 0)
        assert heap_bytes < 64_000
        assert objects < 100


@pytest.mark.parametrize("persistent", [False, True])
def test_data_loader_workers_that_fork_do_no_harm(persistent):
    class Data:
        def __init__(self, keeper):
            self.keeper = keeper

        def __len__(self):
            return 3

        def __getitem__(self, index):
            return error_of(self.keeper.save)

    def script(rank):
        job = Job("full_shard")
        with job.keeper() as keeper:
            loader = DataLoader(Data(keeper), num_workers=2, persistent_workers=persistent)
            for _ in range(2):
                for (message,) in loader:
                    assert "forked" in message
                    job.step()
                    # Still being written when the next epoch's workers fork.
                    saving = keeper.save() if rank == 0 else None
            if (child := os.fork()) == 0:
                del saving
                keeper.close()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
            job.step()
            keeper.save()
            dist.barrier()

    run(2, script)
    assert len(names_in()) == 7
    for step in range(1, 8):
        assert_near(shardkeep.read(f"checkpoints/checkpoint-{step}"), twin(step))


class Quantized(Net):
    """With 128 MiB of weights in buffers."""

    def __init__(self, count=16):
        super().__init__()
        for number in range(count):
            packed = torch.full((2**25 // count,), number, dtype=torch.int32)
            self.register_buffer(f"packed{number}", packed)


@pytest.mark.parametrize(("ranks", "count"), [(1, 16), (2, 16), (2, 2048)])
def test_constant_buffers_take_no_more_than_the_pool(ranks, count):
    def script(rank):
        job = Job("ddp" if ranks > 1 else "local", lambda: Quantized(count), **options)
        job.step()

        def work():
            with job.keeper({"checkpoint": {"pool_mib": 16}}) as keeper:
                job.train(2)
                if rank == 0:
                    keeper.save().wait()
                dist.barrier()
                job.bare.packed7.zero_()
                keeper.load()
                job.step()

        growth = peak_growth(work)
        return growth, job.bare.packed7.unique().tolist(), logged

    options = {"broadcast_buffers": False} if ranks > 1 else {}
    for growth, values, warnings in run(ranks, script):
        assert (values, warnings) == ([7], [])
        assert growth < 64


def test_a_buffer_without_a_copy_that_moves_before_it_is_read_fails_that_save_only():
    def script(rank):
        job, errors = Job("ddp", Quantized, broadcast_buffers=False), []
        with job.keeper({"checkpoint": {"pool_mib": 16}}) as keeper:
            for step in range(2):
                job.step()
                if rank == 0:
                    errors.append(keeper.save().wait() if step else error_of(keeper.save))
                job.bare.packed0.add_(1)  # as the next forward might
                dist.barrier()
        return errors

    assert "model/packed0 changed for the first time before" in run(2, script)[0][0]
    assert names_in() == ["checkpoint-2"]
    assert shardkeep.read("checkpoints", rank=1)["model/packed0"][0] == 1


def test_a_per_rank_object_that_slows_every_step_is_named_once():
    class Slow(Box):
        def state_dict(self):
            time.sleep(0.02)
            return {}

    class SlowNet(Net):
        get_extra_state, set_extra_state = Slow.state_dict, Slow.load_state_dict

    def script(rank):
        job = Job("local", SlowNet)
        with job.keeper(slow=shardkeep.per_rank(Slow()), quick=shardkeep.per_rank(Box())):
            job.train(8)
        return logged

    ((of_object, of_model),) = run(1, script)
    assert "'slow' is per-rank" in of_object
    assert "the extra state of 'model'" in of_model


@contextlib.contextmanager
def only_descriptors(count):
    """On rank 0."""
    taken = []
    if dist.get_rank() == 0:
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.dup(0))
        os.closerange(200 - count, 200)
    yield
    for number in taken[: len(taken) - count]:
        os.close(number)


def test_too_few_descriptors_give_an_error_on_all_ranks_that_says_how_many_will_do():
    def script(rank):
        job = Job("ddp")
        job.step()
        with job.keeper() as keeper:
            keeper.save().wait()
        for spare in (0, 1, 9, 20):
            with only_descriptors(spare):
                message = error_of(shardkeep.Keeper)
            needed, left = map(
                int, re.search(r"needs (\d+) file .* has (\d+) left", message).groups()
            )
            assert left == spare
        with only_descriptors(needed), job.keeper() as keeper:
            keeper.save().wait()
            keeper.load()
        with job.keeper() as keeper:
            for spare in range(4):
                with only_descriptors(spare):
                    assert error_of(keeper.load).startswith("nothing was loaded")
        with job.keeper() as keeper, only_descriptors(0):
            return error_of(lambda: keeper.save("out").wait())

    for message in run(2, script):
        assert "needs 12 free file descriptors" in message


@pytest.mark.parametrize("name", ["checkpoint-1", "last"])
def test_a_save_lists_no_directory_beside_its_own(name):
    Path("run/dataset").mkdir(parents=True)
    with watching_opens("run/dataset") as was_listed:
        with Job("local").keeper({"checkpoint": {"dir": "run", "keep": 1}}) as keeper:
            for _ in range(2):
                keeper.save(f"run/{name}").wait()
        assert not was_listed()
        os.listdir("run/dataset")
        assert was_listed()


@pytest.mark.skipif(os.geteuid() != 0, reason="it needs a user with no other processes")
@pytest.mark.parametrize("limit", [1, 2, 5, 8])
def test_too_few_threads_give_an_error_that_says_how_many(limit):
    def rank_main(rank):
        dist.destroy_process_group()
        shardkeep.Keeper().close()  # for what it imports, which that user may not read
        if (child := os.fork()) == 0:
            try:
                os.chdir("/")
                os.setuid(50_000 + limit)
                resource.setrlimit(resource.RLIMIT_NPROC, (limit, limit))
                os._exit("needs 10 threads" not in error_of(shardkeep.Keeper))
            finally:
                os._exit(2)
        return os.waitpid(child, 0)[1]

    assert run(1, rank_main) == [0]
