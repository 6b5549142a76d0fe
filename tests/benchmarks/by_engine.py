"""What a lazy save's call and a plain step cost under each engine."""

import os
import time

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
import torch.distributed as dist
from hooks import HookClock
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from workload import VOCABULARY, Block, Gpt2

import shardkeep
from engines import as_torchrun_would

ENGINES = {
    "ddp": "DDP",
    "zero": "`ZeroRedundancyOptimizer`",
    "fsdp1": "FSDP1, `use_orig_params`",
    "fsdp1 flat": "FSDP1, flat",
    "fsdp2": "FSDP2",
    **{f"deepspeed {stage}": f"DeepSpeed, stage {stage}" for stage in range(4)},
    "own zero": "`keeper.shard`, `zero`",
    "own full_shard": "`keeper.shard`, `full_shard`",
}


def _wrap(model, words):
    if words[0] in ("ddp", "zero"):
        return torch.nn.parallel.DistributedDataParallel(model)
    if words[0] == "fsdp1":
        return fsdp.FullyShardedDataParallel(
            model,
            auto_wrap_policy=ModuleWrapPolicy([Block]),
            use_orig_params="flat" not in words,
            device_id=torch.device("cpu"),
        )
    if words[0] == "fsdp2":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for unit in (*model.blocks, model):
            fsdp.fully_shard(unit, mesh=mesh)
    return model


def _under_deepspeed(model, optimizer, stage):
    as_torchrun_would()
    buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 1 << 22)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage, **buckets}}
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[:2]


def measure(engine, setting, folder, rounds):
    """In seconds, each call of rank 0, which saves alone, and the parts of each step's hooks."""
    words = engine.split()
    torch.manual_seed(0)
    model = _wrap(Gpt2(setting), words)
    if words[0] == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    else:
        optimizer = torch.optim.AdamW(model.parameters())
    is_deepspeed = words[0] == "deepspeed"
    if is_deepspeed:
        model, optimizer = _under_deepspeed(model, optimizer, int(words[1]))
    batch = torch.randint(VOCABULARY, setting.batch)

    def train():
        if is_deepspeed:
            model.backward(model(batch))
            return model.step()
        model(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    clock = HookClock(optimizer, model if is_deepspeed else None)
    strategy = {"strategy": {"name": words[1]}} if words[0] == "own" else {}
    calls, steps = [], []
    with shardkeep.Keeper({"checkpoint": {"snapshot": "lazy"}, **strategy}) as keeper:
        if strategy:
            keeper.shard(model, [Block])
        keeper.track(model=model, optimizer=optimizer)
        train()  # which makes the last groups
        clock.close_around()
        for _ in range(rounds + 1):
            steps.append(clock.measure(train))
            dist.barrier()
            if dist.get_rank() == 0:
                began = time.perf_counter()
                saving = keeper.save(folder / "checkpoint")
                calls.append(time.perf_counter() - began)
                saving.wait()
            dist.barrier()
    return calls, steps[1:]
