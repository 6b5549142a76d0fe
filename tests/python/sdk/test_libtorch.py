"""Starts the ranks of tests/libtorch, and passes checkpoints between C++ and Python."""

import contextlib
import functools
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import deepspeed
import pytest
import torch
from torch.optim.lr_scheduler import StepLR

import engines
import shardkeep
from ranks import BUILD, logged, run
from sandbox import Hosts, sandboxed
from sharded import Block, Net, assert_matches, loss_of, make_optimizer, train
from training import assert_same, seeded, under
from variants import leaving_to_soak

TESTS = BUILD / "installed/libtorch_tests"
SAMPLE = BUILD / "installed/train_gpt"


def run_cpp(ranks, pattern, place=None):
    """With torchrun's variables, but rank 0 for the store."""
    with socket.socket() as reserved, contextlib.ExitStack() as running:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        world = {"MASTER_ADDR": "localhost", "MASTER_PORT": reserved.getsockname()[1]}
        world |= {"MASTER_ADDR": "10.9.0.1", "GLOO_SOCKET_IFNAME": "eth0"} if place else {}
        processes = []
        for rank in range(ranks):
            variables = world | {"WORLD_SIZE": ranks, "RANK": rank}
            process = subprocess.Popen(
                [TESTS, f"--gtest_filter={pattern}", "--gtest_fail_fast"],
                env=os.environ | {key: str(value) for key, value in variables.items()},
                stdout=running.enter_context(open(f"{rank}.log", "w")),
                stderr=subprocess.STDOUT,
                preexec_fn=place and functools.partial(place, rank),
            )
            processes.append(running.enter_context(process))
            running.callback(process.kill)
        deadline = time.monotonic() + 150
        while None in (codes := [process.poll() for process in processes]):
            if any(codes) or time.monotonic() > deadline:
                break
            time.sleep(0.02)
    logs = "\n".join(Path(f"{rank}.log").read_text() for rank in range(ranks))
    assert codes == [0] * ranks, logs
    assert "[       OK ]" in logs
    return logs


@pytest.mark.parametrize("ranks", leaving_to_soak([1, 2, 3], 2))
@pytest.mark.parametrize("suite", ["Training", "Saving"])
def test_the_cpp_suite(suite, ranks):
    run_cpp(ranks, f"{suite}.*")


@pytest.mark.parametrize("ranks", leaving_to_soak([1, 3, 4], 1, 3))
def test_strategies_with_owners_state_or_losses(ranks):
    run_cpp(ranks, "Strategies.*:Training.TheLenderPassesTheSuite")


def test_the_habits_that_pythons_driver_is_held_to():
    run_cpp(2, "Habits.*")


@pytest.mark.parametrize("ranks", leaving_to_soak([2, 3], 2))
def test_the_gate(ranks):
    run_cpp(ranks, "Gate.*")


def test_the_gate_between_hosts():
    sandboxed(lambda: run_cpp(3, "Gate.*", Hosts(2, share_disk=True).placing(0, 1, 1)))


# As in saving_test.cpp, which takes their settings from the checkpoint.
OPTIMIZERS = {
    "Adam": lambda model: torch.optim.Adam(model.parameters(), 0.002, eps=1e-3, amsgrad=True),
    "AdamW": make_optimizer,
    "SGD": lambda model: torch.optim.SGD(model.parameters(), 0.02, momentum=0.8),
    "RMSprop": lambda model: torch.optim.RMSprop(
        model.parameters(), 0.002, eps=1e-3, centered=True, momentum=0.5
    ),
    "Adagrad": lambda model: torch.optim.Adagrad(model.parameters(), lr_decay=0.1, eps=1e-3),
}


def test_a_checkpoint_passes_from_python_to_cpp_and_back():
    def three_steps(strategy, rank):
        results = {}
        for kind, make in OPTIMIZERS.items():
            with shardkeep.Keeper({"strategy": {"name": strategy}}) as keeper:
                model = keeper.shard(seeded(Net), [Block])
                optimizer, scaler = make(model), torch.amp.GradScaler("cpu", init_scale=128.0)
                scheduler = StepLR(optimizer, 3, 0.5)
                keeper.track(model=model, optimizer=optimizer, scaler=scaler, scheduler=scheduler)
                torch.manual_seed(rank)
                step = keeper.load(kind) if Path(kind).exists() else 0
                drawn = torch.rand(1)
                train(model, optimizer, range(step, step + 3), between=scheduler.step)
                keeper.save(kind).wait()
                results[kind] = keeper.step, drawn, keeper.state_dict("model")
        assert logged == []
        return results

    run(2, functools.partial(three_steps, "zero"))
    assert "was saved as" not in run_cpp(2, "Crossing.GoesOnFromPython")
    results = run(2, functools.partial(three_steps, "ddp"))[1]
    for kind, make in OPTIMIZERS.items():
        twin = seeded(Net)
        optimizer = make(twin)
        train(twin, optimizer, range(9), alone=True, between=StepLR(optimizer, 3, 0.5).step)
        step, drawn, weights = results[kind]
        assert step == 9
        assert drawn == torch.rand(5, generator=torch.Generator().manual_seed(1))[-1]
        assert_matches(weights, twin.state_dict())


def by_hand(rank):
    """A half of the ByHand in declared_test.cpp, with its parameters in the same order."""
    model, begin = torch.nn.Module(), 8 * rank
    model.norm = torch.nn.Parameter(torch.zeros(64))

    def add(key, own_shape, *place, name=None):
        model.register_parameter(key, torch.nn.Parameter(torch.zeros(own_shape)))
        shardkeep.declare_shard(getattr(model, key), *place, name=name)

    add("column", (8, 8), (16, 8), (begin, 0))
    add("row", (8, 8), (8, 16), (0, begin))
    halves = (shardkeep.Box((16 * i + begin, 0), (8, 8), (8 * i, 0)) for i in range(2))
    add("gate_up", (16, 8), (32, 8), *halves)
    for own, number in enumerate([2 * rank, 2 * rank + 1]):
        add(f"expert{own}", (8, 8), name=f"expert{number}")
        add(f"slice{own}", (8, 8), (4, 8, 8), (number, 0, 0), name="stacked")
    model.register_buffer("table", shardkeep.declare_shard(torch.zeros(8), (16,), (begin,)))
    model.register_buffer("count", torch.zeros(()))
    return model


def as_stage(rank):
    """Every other tensor of the same model, each whole."""
    model = torch.nn.Module()
    for key, tensor in sorted(under("model", shardkeep.read("declared")).items())[rank::2]:
        if key in ("count", "table"):
            model.register_buffer(key, torch.zeros_like(tensor))
        else:
            model.register_parameter(key, torch.nn.Parameter(torch.zeros_like(tensor)))
    return model


def test_declared_shards_pass_from_cpp_to_python_and_to_one_process():
    def load_and_save(make, rank):
        model = make(rank)
        weights = dict(model.named_parameters())
        norms = [{"params": [weights.pop("norm")]}] if "norm" in weights else []
        optimizer = torch.optim.AdamW([{"params": list(weights.values())}, *norms])
        with shardkeep.Keeper() as keeper:
            tracked = shardkeep.stage(model) if make is as_stage else model
            keeper.track(model=tracked, optimizer=optimizer)
            keeper.load("declared")
            keeper.save("from_python").wait()
        assert logged == []

    def names_of_parts(folder):
        stored = b"".join(file.read_bytes() for file in Path(folder).iterdir())
        return set(re.findall(rb"optimizer/@groups/[0-9a-f]{16}", stored))

    run_cpp(2, "Declared.*")
    for make in (as_stage, by_hand):
        run(2, functools.partial(load_and_save, make))
        assert "was saved as" not in run_cpp(1, "Crossing.TakesDeclaredShardsWhole")
        run_cpp(2, "Crossing.CutsWholeTensorsIntoDeclaredShards")
    for name in ("model", "optimizer"):
        assert_same(under(name, shardkeep.read("declared")), under(name, shardkeep.read("twin")))
    assert len(names_of_parts("declared")) == 2
    assert names_of_parts("declared") == names_of_parts("from_python")


def test_cpp_takes_deepspeeds_masters_for_its_weights():
    def rank_main(rank):
        engines.as_torchrun_would()
        model = seeded(Net)
        config = engines.deepspeed_config(["deepspeed", "2", "bf16"])
        engine, optimizer, _, _ = deepspeed.initialize(
            model=model, optimizer=make_optimizer(model), config=config
        )
        with shardkeep.Keeper() as keeper:
            keeper.track(model=engine, optimizer=optimizer)
            engine.backward(loss_of(lambda x: engine(x.bfloat16()), 0))
            engine.step()
            keeper.save("deepspeed")

    run(2, rank_main)
    run_cpp(3, "Crossing.TakesDeepSpeedsMasters")


def test_the_demo_changes_strategy_and_language_without_changing_the_result():
    demo = Path(__file__).parents[3] / "samples/demo_cpp.py"
    result = subprocess.run(
        [sys.executable, demo, SAMPLE, "--leg=2"], capture_output=True, text=True, timeout=200
    )
    assert result.returncode == 0, result.stdout + result.stderr
    listed = [line.split()[:4] for line in result.stdout.splitlines() if "checkpoint-" in line]
    assert [(ranks, strategy) for _, _, ranks, strategy in listed] == [
        ("2", "ddp"),
        ("3", "zero"),
        ("1", "ddp"),
        ("2", "shard_grad_op"),
        ("2", "full_shard"),
    ]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"WORLD_SIZE": "2"}, "WORLD_SIZE is set but RANK is not"),
        ({"WORLD_SIZE": "2", "RANK": "2"}, "RANK is '2', and not a number from 0 to 1"),
    ],
)
def test_a_wrong_launch_is_named(variables, message):
    result = subprocess.run(
        [SAMPLE, __file__, "1"],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert result.returncode == 1
    assert message in result.stderr
