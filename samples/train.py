"""An ordinary trainer that saves from rank 0 alone and resumes wherever it is started again.

torchrun --standalone --nproc-per-node 2 samples/train.py --engine full_shard
"""

import argparse
import os
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from tqdm import tqdm

import gpt
import shardkeep

ENGINES = ("ddp", "zero", "shard_grad_op", "full_shard")
BATCH = 24  # over all ranks
SAVE_EVERY = 50

Observer = Callable[[int, nn.Module, torch.optim.Optimizer], None]


def choose_device(local_rank: int, local_ranks: int) -> tuple[torch.device, str]:
    """This rank's device, and the backend for it. Call it before the process group is made."""
    if not torch.cuda.is_available():
        return torch.device("cpu"), "gloo"
    if local_ranks > torch.cuda.device_count():
        # NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
        os.environ["NCCL_HOSTID"] = f"{os.uname().nodename}-{local_rank}"
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device, "nccl"


def build(engine: str, device: torch.device) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = gpt.GPT().to(device)
    if engine in ("ddp", "zero"):
        replicated = nn.parallel.DistributedDataParallel(model)
        if engine == "zero":
            return replicated, ZeroRedundancyOptimizer(
                model.parameters(), torch.optim.AdamW, lr=4e-3
            )
        return replicated, torch.optim.AdamW(model.parameters(), lr=4e-3)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=mesh, reshard_after_forward=engine == "full_shard")
    return model, torch.optim.AdamW(model.parameters(), lr=4e-3)


def train(
    engine: str,
    steps: int,
    device: torch.device,
    observe: Observer = lambda *_: None,
    waits_for_saves: bool = False,
) -> None:
    """`observe` sees the state after the load and after each step."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    model, optimizer = build(engine, device)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=30)

    with shardkeep.Keeper() as keeper:
        keeper.track(model=model, optimizer=optimizer, scheduler=scheduler)
        start = keeper.load()
        observe(start, model, optimizer)
        with tqdm(desc=engine, initial=start, total=steps, disable=rank != 0, ncols=90) as progress:
            for step in range(start + 1, steps + 1):
                loss = model(gpt.batch(step, BATCH).tensor_split(ranks)[rank].to(device))
                loss.backward()
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
                progress.update()
                observe(step, model, optimizer)
                if rank == 0 and step % SAVE_EVERY == 0:
                    saving = keeper.save()
                    if waits_for_saves:
                        saving.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small GPT, with checkpoints.")
    parser.add_argument("--engine", choices=ENGINES, default="full_shard")
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    device, backend = choose_device(local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    dist.init_process_group(backend)
    train(arguments.engine, arguments.steps, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
