"""Runs train.py on 2 ranks, kills one during a save, and resumes on 3 under another strategy.

It uses the GPUs, if there are any. CUDA_VISIBLE_DEVICES= keeps it on the CPU.
"""

import fcntl
import logging
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from tqdm import tqdm

import shardkeep
import train

SAVED_STEP = 2 * train.SAVE_EVERY
FATAL_STEP = 3 * train.SAVE_EVERY
LAST_STEP = 4 * train.SAVE_EVERY
GRACE_SECONDS = 60  # for the other ranks, once one has ended


def say(text: str) -> None:
    print(f"\n{text}", flush=True)


def record(label: str, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Writes what this rank holds, without Shardkeep, for the comparison at the end."""
    state = getattr(optimizer, "optim", optimizer).state
    tensors = {}
    for name, parameter in getattr(model, "module", model).named_parameters():
        tensors[name] = parameter.detach()
        tensors.update({f"{name}/{key}": value for key, value in state.get(parameter, {}).items()})
    shards = {name: t.to_local() for name, t in tensors.items() if isinstance(t, DTensor)}
    whole = {name: t for name, t in tensors.items() if name not in shards}
    torch.save((shards, whole), f"{label}-{dist.get_rank()}.pt")


def recorded(label: str) -> dict[str, torch.Tensor]:
    ranks = [torch.load(file, "cpu") for file in sorted(Path().glob(f"{label}-*.pt"))]
    tensors = {name: torch.cat([shards[name] for shards, _ in ranks]) for name in ranks[0][0]}
    return tensors | {name: tensor for _, whole in ranks for name, tensor in whole.items()}


def die_during_the_next_save() -> None:
    """Has the kernel kill this rank between two of its files.

    After its first, the rank opens its last frozen file to link it, which breaks this lease.
    """
    last = Path(f"checkpoints/checkpoint-{SAVED_STEP}")
    lease = os.open(next(last.glob(f"*-{dist.get_rank():05}-frozen0.safetensors")), os.O_RDONLY)
    fcntl.fcntl(lease, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lease, fcntl.F_SETLEASE, fcntl.F_WRLCK)


def before_the_crash(step: int, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    if step == SAVED_STEP:
        record("saved", model, optimizer)
    if step == FATAL_STEP and dist.get_rank() == 1:
        die_during_the_next_save()


def after_the_crash(step: int, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    if step == SAVED_STEP:
        record("restored", model, optimizer)


def run_rank(rank: int, ranks: int, strategy: str, observe: train.Observer) -> None:
    torch.set_num_threads(1)
    logging.basicConfig(format="\n%(message)s")
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed rank would leak
    store = f"file://{Path(f'{strategy}.store').resolve()}"
    device, backend = train.choose_device(rank, ranks)
    dist.init_process_group(backend, init_method=store, rank=rank, world_size=ranks)
    try:
        # So the save tells of a dead rank. NCCL's next collective would only wait for it.
        train.train(strategy, LAST_STEP, device, observe, waits_for_saves=True)
    except shardkeep.Error as error:
        say(f"rank {rank} stops: {textwrap.shorten(str(error), 200)}")
        os._exit(1)  # NCCL's own shutdown might wait for the dead rank too
    dist.destroy_process_group()


def launch(ranks: int, strategy: str, observe: train.Observer) -> list[int | None]:
    config = f'[strategy]\nname = "{strategy}"\n\n[checkpoint]\nkeep = 2\n'
    Path("shardkeep.toml").write_text(config)
    print(f'shardkeep.toml: name = "{strategy}", keep = 2', flush=True)
    start = multiprocessing.get_context("spawn").Process
    processes = [start(target=run_rank, args=(r, ranks, strategy, observe)) for r in range(ranks)]
    for process in processes:
        process.start()
    multiprocessing.connection.wait([process.sentinel for process in processes])
    deadline = time.monotonic() + GRACE_SECONDS
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
        process.join()
    return [process.exitcode for process in processes]


def command(*arguments: str) -> None:
    say(f"$ shardkeep {' '.join(arguments)}")
    subprocess.run([sys.executable, "-m", "shardkeep", *arguments], check=True)


def describe_devices() -> str:
    if not torch.cuda.is_available():
        return "the CPU, with Gloo, since there is no GPU"
    gpus = torch.cuda.device_count()
    sharing = ". Ranks will share a GPU, which is slow" if gpus < 3 else ""
    return f"{gpus} x {torch.cuda.get_device_name()}, with NCCL{sharing}"


def demonstrate() -> None:
    print(f"This runs on {describe_devices()}.")
    say(f"1. Train on 2 ranks. Rank 0 alone saves, and rank 1 is killed in save {FATAL_STEP}.")
    if launch(2, "full_shard", before_the_crash) != [1, -signal.SIGKILL]:
        sys.exit("The first job did not end as planned.")
    command("ls")

    say("2. Resume on 3 ranks, under another strategy.")
    if launch(3, "zero", after_the_crash) != [0, 0, 0]:
        sys.exit("The second job failed.")
    command("ls")
    command("verify")

    say(f"3. Compare what the 2 ranks held at step {SAVED_STEP} with what the 3 ranks restored.")
    saved, restored = recorded("saved"), recorded("restored")
    if saved.keys() != restored.keys() or not all(saved[n].equal(restored[n]) for n in saved):
        sys.exit("The restored state differs from the saved one.")
    numbers = sum(tensor.numel() for tensor in saved.values())
    print(f"Equal: all {len(saved)} tensors of weights and optimizer state, {numbers:,} numbers.")


def main() -> None:
    started = time.monotonic()
    os.environ.pop("SHARDKEEP_CONFIG", None)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory(prefix="shardkeep-demo-") as folder:
        os.chdir(folder)
        demonstrate()
    say(f"Done in {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()
