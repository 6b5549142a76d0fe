"""The tests for a GPU. They need no pytest, and with --device cpu they test themselves."""

import argparse
import contextlib
import copy
import functools
import os
import sys
import tempfile
import traceback
from pathlib import Path

# Before torch is imported: ranks are forked, which an OpenMP pool does not survive.
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", CUBLAS_WORKSPACE_CONFIG=":4096:8")
sys.path.append(str(Path(__file__).parents[1] / "python"))

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import shardkeep
from ranks import error_of, run
from sharded import Block, Net, assert_matches, config_for, make_optimizer, train
from training import assert_same, local, seeded, under

ENGINES = ["DDP", "FSDP2", "ddp", "zero 1", "zero 2", "shard_grad_op", "full_shard"]
DEADLINE = 120
LATE_CYCLES = 200_000_000  # a tenth of a second


@contextlib.contextmanager
def job(device, engine, dropout=0.0, **checkpoint):
    model = seeded(functools.partial(Net, dropout)).to(device)
    model.register_forward_pre_hook(lambda _, inputs: (inputs[0].to(device),))
    is_ours = engine not in ("DDP", "FSDP2")
    config = (config_for(engine) if is_ours else {}) | {"checkpoint": checkpoint}
    with shardkeep.Keeper(config) as keeper:
        if is_ours:
            keeper.shard(model, [Block])
        elif engine == "DDP":
            model = torch.nn.parallel.DistributedDataParallel(model)
        else:
            # A mesh of its own making would use NCCL, whatever the default group has.
            mesh = DeviceMesh.from_group(dist.group.WORLD, device)
            for unit in (*model.blocks, model):
                fully_shard(unit, mesh=mesh)
        optimizer = make_optimizer(model)
        keeper.track(model=model, optimizer=optimizer)
        yield keeper, model, functools.partial(train, model, optimizer)


def twin(steps):
    model = seeded(Net)
    train(model, make_optimizer(model), range(steps), alone=True)
    return model.state_dict()


def is_last_rank():
    return dist.get_rank() == dist.get_world_size() - 1


def delay_the_device(device):
    if device == "cuda":
        torch.cuda._sleep(LATE_CYCLES)


def one_rank_gathers_what_one_process_on_the_cpu_trains(device):
    for engine in ENGINES:
        with job(device, engine) as (keeper, _, train_steps):
            train_steps(range(5))
            if is_last_rank():
                assert_matches(keeper.state_dict("model"), twin(5))
            train_steps([5])


def one_rank_saves_before_any_kernel_has_run(device):
    os.environ["CUDA_MODULE_LOADING"] = "EAGER"  # as docs/gpu.md asks for this case
    with job(device, "FSDP2") as (keeper, _, train_steps):
        if is_last_rank():
            assert_matches(under("model", shardkeep.read(keeper.save().wait())), twin(0))
        train_steps([0])


def a_resume_repeats_the_losses_and_the_dropout(device):
    for engine, snapshot in zip(ENGINES, ["copy", "lazy"] * 4, strict=False):
        with job(device, engine, 0.3, snapshot=snapshot, dir=engine) as (keeper, _, train_steps):
            train_steps(range(3))
            if is_last_rank():
                keeper.save()
            unbroken = train_steps(range(3, 6))
        with job(device, engine, 0.3, dir=engine) as (keeper, _, train_steps):
            assert train_steps(range(keeper.load(), 6)) == unbroken, engine


def a_save_follows_a_step_that_is_only_queued_on_a_side_stream(device):
    side = torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext()
    for snapshot in ("copy", "lazy"):
        with side, job(device, "FSDP2", snapshot=snapshot) as (keeper, _, train_steps):
            optimizer = train_steps.args[1]
            optimizer.register_step_pre_hook(lambda *_: delay_the_device(device))
            train_steps(range(2))
            saving = keeper.save(snapshot) if is_last_rank() else None
            train_steps(range(2, 4))
            if saving:
                assert_matches(under("model", shardkeep.read(saving.wait())), twin(2))


def the_state_may_be_overwritten_once_a_copy_has_returned(device):
    """Through a pool that is smaller, and with a transposed weight."""
    model = torch.nn.Linear(1000, 3000, device=device)
    model.weight.data = model.weight.data.T.contiguous().T
    dist.broadcast(model.bias.data, 0)
    model.weight.data.copy_(model.bias.data[:, None] * torch.arange(1000, device=device))
    expected = copy.deepcopy(model).cpu().state_dict()
    with shardkeep.Keeper({"checkpoint": {"pool_mib": 4}}) as keeper:
        keeper.track(model=model)
        saving = keeper.save()
        model.weight.data.zero_()
        assert_same(under("model", shardkeep.read(saving.wait())), expected)
        delay_the_device(device)
        model.bias.data.zero_()
        keeper.load()
    assert_same(model.cpu().state_dict(), expected)


def a_rewrite_on_one_rank_fails_the_save(device):
    with job(device, "FSDP2") as (keeper, model, train_steps):
        train_steps(range(1))
        if dist.get_rank() == 1:
            delay_the_device(device)
            local(model.embed.weight).data.zero_()
        if dist.get_rank() == 0 and dist.get_world_size() > 1:
            assert "on all ranks" in error_of(keeper.save)
        train_steps([1])


CHECKS = [
    one_rank_gathers_what_one_process_on_the_cpu_trains,
    one_rank_saves_before_any_kernel_has_run,
    a_resume_repeats_the_losses_and_the_dropout,
    a_save_follows_a_step_that_is_only_queued_on_a_side_stream,
    the_state_may_be_overwritten_once_a_copy_has_returned,
    a_rewrite_on_one_rank_fails_the_save,
]


def passes(check, arguments):
    with tempfile.TemporaryDirectory() as folder:

        def script(_):
            os.chdir(folder)
            check(arguments.device)

        try:
            run(arguments.ranks, script, DEADLINE, arguments.backend)
        except AssertionError:
            traceback.print_exc(limit=0)
            print(f"FAILED {check.__name__}", flush=True)
            return False
    print(f"passed {check.__name__}", flush=True)
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="nccl")
    parser.add_argument("--ranks", type=int, default=1)
    given = parser.parse_args()
    outcomes = [passes(check, given) for check in CHECKS]
    sys.exit(not all(outcomes))
