"""What can be tested of the GPU path without a GPU. tests/cpp/device has its ordering."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shardkeep
from native import ROOT, output_of
from ranks import BUILD, run
from sharded import Block, Net, assert_matches, config_for, make_optimizer, train
from shardkeep._sharding import lender, memory
from training import Job, seeded


@pytest.mark.variant
def test_the_benchmark_for_a_gpu_reads_back_every_contenders_save_on_the_cpu():
    options = "--only", "training", "rest", "--model", "1", "24", "--rounds", "1"
    printed = output_of(sys.executable, ROOT / "tests/benchmarks/saves.py", *options)
    assert printed.count("| Shardkeep") == 7


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA toolkit")
def test_only_the_cuda_module_needs_the_driver_and_a_save_on_the_cpu_does_not_load_it():
    assert "libcuda.so" in output_of("readelf", "-d", BUILD / "lib/shardkeep/cuda.so")
    assert "cuda" not in output_of("readelf", "-d", BUILD / "lib/libshardkeep.so")

    def script(_):
        with Job("local").keeper() as keeper:
            keeper.save().wait()
        return Path("/proc/self/maps").read_text()

    (maps,) = run(1, script)
    assert "libshardkeep.so" in maps
    assert "shardkeep/cuda.so" not in maps


def test_strategies_train_with_the_memory_and_the_collectives_that_a_gpu_gets(monkeypatch):
    monkeypatch.setattr(memory, "allocate", memory.ResizedBuffer)
    monkeypatch.setattr(lender, "_is_gloo", lambda group, _: group.size() == 1)
    twin = seeded(Net)
    train(twin, make_optimizer(twin), range(4), alone=True)

    def script(_):
        for strategy in ("ddp", "zero 1", "zero 2", "shard_grad_op", "full_shard"):
            with shardkeep.Keeper(config_for(strategy)) as keeper:
                model = keeper.shard(seeded(Net), [Block])
                optimizer = make_optimizer(model)
                keeper.track(model=model, optimizer=optimizer)
                train(model, optimizer, range(4))
                assert_matches(keeper.state_dict("model"), twin.state_dict())

    run(2, script)


def test_a_peer_is_ready_in_a_collective_on_either_backend_of_its_group():
    def script(rank):
        group = dist.new_group()
        second = dist.ProcessGroupGloo(
            dist.PrefixStore("second", dist.distributed_c10d._get_process_group_store(group)),
            rank,
            2,
        )
        group._register_backend(torch.device("cuda"), dist.ProcessGroup.BackendType.CUSTOM, second)
        job = Job("full_shard")
        with job.keeper({"control": {"timeout": 10}}) as keeper:
            job.step()
            weights = keeper.state_dict("model") if rank == 0 else {}
            second.allreduce([torch.ones(1)]).wait()
            return len(weights) - len(job.model.state_dict())

    assert run(2, script)[0] == 0
