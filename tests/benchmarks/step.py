"""Step time and peak memory of our strategies beside torch's own, on GPT-2 124M and 2 ranks.

The two jobs of a comparison are alive together and take turns step by step, so that a change in
the machine's speed falls on both.
"""

import argparse
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

# Before torch is imported: ranks are forked, which an OpenMP pool does not survive.
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from transformers.models.gpt2.modeling_gpt2 import GPT2Block, GPT2Config, GPT2LMHeadModel

import shardkeep

RANKS = 2
WARM_UP = 4  # until then the heap still grows
DEADLINE = 600
PEERS = {
    "ddp": "torch DDP",
    "zero 1": "torch ZeroRedundancyOptimizer",
    "zero 2": "torch ZeroRedundancyOptimizer",
    "shard_grad_op": "torch FSDP2, no reshard",
    "full_shard": "torch FSDP2",
    "zero 3 parameters, Muon": "torch FSDP2, Muon",
}


def build(name):
    torch.manual_seed(0)
    config = GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
    model, keeper = GPT2LMHeadModel(config), None
    if "FSDP2" in name:
        mesh = init_device_mesh("cpu", (RANKS,))
        # None is torch's default, which keeps only the root gathered.
        reshards = False if "no reshard" in name else None
        for unit in (*model.transformer.h, model):
            fully_shard(unit, mesh=mesh, reshard_after_forward=reshards)
    elif name.startswith("torch"):
        model = DistributedDataParallel(model)
    else:
        strategy, *stage = name.split()
        options = {"stage": int(stage[0])} if stage else {}
        options |= {"split": "parameters"} if "parameters" in name else {}
        keeper = shardkeep.Keeper({"strategy": {"name": strategy, "options": options}})
        keeper.shard(model, [GPT2Block])
    settings = {"lr": 1e-4, "fused": True}
    weights = list(model.parameters())
    if "ZeroRedundancy" in name:
        optimizers = [ZeroRedundancyOptimizer(weights, torch.optim.AdamW, **settings)]
    elif "Muon" in name:
        matrices = {one: None for one in model.transformer.h.parameters() if one.ndim == 2}
        others = [one for one in weights if one not in matrices]
        optimizers = [torch.optim.Muon(list(matrices), 1e-4), torch.optim.AdamW(others, **settings)]
    else:
        optimizers = [torch.optim.AdamW(weights, **settings)]
    if keeper:
        keeper.track(model=model, **{f"optimizer{n}": one for n, one in enumerate(optimizers)})
    return model, optimizers


def serve(name, rank, store, tokens, pipe):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    model, optimizers = build(name)
    batch = torch.randint(50257, (1, tokens), generator=torch.Generator().manual_seed(rank))
    while pipe.recv():
        dist.barrier()
        started = time.perf_counter()
        logits = model(batch).logits
        loss = torch.nn.functional.cross_entropy(logits[0], batch[0].roll(-1))
        del logits
        loss.backward()
        backward_ended = time.perf_counter()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        ended = time.perf_counter()
        peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
        pipe.send((ended - started, ended - backward_ended, int(peak) / 1024, loss.item()))


class Job:
    def __init__(self, name, store, tokens):
        self.name, self.seconds, self.peak, self.loss = name, [], 0, None
        self.optimizer_seconds, self._pipes, self._ranks = [], [], []
        fork = multiprocessing.get_context("fork")
        for rank in range(RANKS):
            ours, theirs = fork.Pipe()
            arguments = name, rank, store, tokens, theirs
            self._pipes.append(ours)
            self._ranks.append(fork.Process(target=serve, args=arguments, daemon=True))
            self._ranks[-1].start()
            theirs.close()

    def step(self):
        for pipe in self._pipes:
            pipe.send(True)
        assert all(pipe.poll(DEADLINE) for pipe in self._pipes), f"{self.name} hangs"
        seconds, of_optimizers, peaks, losses = zip(
            *(pipe.recv() for pipe in self._pipes), strict=True
        )
        self.seconds.append(max(seconds))
        self.optimizer_seconds.append(max(of_optimizers))
        self.peak, self.loss = max(peaks), losses[0]

    def stop(self):
        for pipe in self._pipes:
            pipe.send(False)
        for rank in self._ranks:
            rank.join(DEADLINE)


def compare(names, tokens, steps):
    with tempfile.TemporaryDirectory() as folder:
        jobs = [Job(name, f"{folder}/{number}", tokens) for number, name in enumerate(names)]
        for _ in range(WARM_UP + steps):
            for job in jobs:
                job.step()
        for job in jobs:
            job.stop()
    peer = jobs[0]
    for job in jobs:
        assert abs(job.loss - peer.loss) < 1e-3, f"{job.name} trains otherwise than {peer.name}"
        seconds = job.seconds[WARM_UP:]
        median = statistics.median(seconds)
        ratio = median / statistics.median(peer.seconds[WARM_UP:])
        print(
            f"| {tokens} | {job.name} | {median:.2f} ({min(seconds):.2f} to {max(seconds):.2f}) "
            f"| {ratio:.2f} | {job.peak:.0f} | {job.peak / peer.peak:.2f} "
            f"| {statistics.median(job.optimizer_seconds[WARM_UP:]):.2f} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--tokens", nargs="+", type=int, default=[128, 1024], help="for each rank")
    parser.add_argument("--steps", type=int, default=7, help="that are timed")
    arguments = parser.parse_args()
    print(
        "| tokens | engine | step, s: median (range) | ratio | peak, MiB | ratio | optimizer, s |"
    )
    print("|---|---|---|---|---|---|---|", flush=True)
    for tokens in arguments.tokens:
        for ours in arguments.only:
            compare([PEERS[ours], ours], tokens, arguments.steps)


if __name__ == "__main__":
    main()
