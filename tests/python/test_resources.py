"""Memory stays bounded, and forks do no harm."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import shardkeep
from native import output_of
from ranks import DEADLINE, IS_SOAK, cli, error_of, names_in, peak_growth, run
from training import (
    Job,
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
    job = Path(__file__).with_name("many_saves.py")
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
