"""Saving from one rank under each engine and framework, on the stand-in GPU."""

import pytest
import torch

import engines
import shardkeep
import stand_in
import test_founding_faults as faults
import test_trainer
from frameworks import TYPES
from native import needs_stand_in
from ranks import dawdle, logged, run
from sharded import Block, Net, assert_matches, config_for, make_optimizer, train
from test_trainer import twin as trainers_twin  # noqa: F401
from training import assert_near, assert_same, seeded, under
from variants import leaving_to_soak

pytestmark = needs_stand_in

ENGINES = [
    "ddp",
    "fsdp1 full_shard",
    "fsdp2 full_shard",
    "fsdp2 hsdp",
    "deepspeed 2",
    "deepspeed 3",
]
MORE_ENGINES = [
    "zero",
    "fsdp1 shard_grad_op flat",
    "fsdp1 hybrid_shard",
    "fsdp2 shard_grad_op",
    "fsdp2 tp",
    "fsdp2 hsdp compile",
    "deepspeed 1",
]
STRATEGIES = ["ddp", "zero 1", "zero 2", "shard_grad_op", "full_shard"]
HAZARDS = ["worst", pytest.param(None, marks=pytest.mark.variant)]


def save_in_turns(keeper, step, rank, ranks):
    """The first rank saves step 1, the last saves step 2, and the others train on."""
    weights = {}
    for number, caller in ((1, 0), (2, ranks - 1)):
        step()
        if rank == caller:
            dawdle()
            weights[number] = keeper.state_dict("model")
            keeper.save(f"step-{number}")
    step()
    return weights


def assert_used_the_gpu():
    assert stand_in.counts().downloads
    assert stand_in.counts().collectives


@pytest.mark.parametrize("hazard", HAZARDS)
@pytest.mark.parametrize("snapshot", ["copy", "lazy"])
@pytest.mark.parametrize("engine", leaving_to_soak(ENGINES + MORE_ENGINES, *MORE_ENGINES))
def test_one_rank_saves_the_whole_state_and_all_load_it(engine, snapshot, hazard):
    ranks = 4 if engines.ranks_for(engine) == 4 else 2

    def script(rank):
        job = engines.Job(engine)
        with job.keeper({"checkpoint": {"snapshot": snapshot}}) as keeper:
            weights = save_in_turns(keeper, job.step, rank, ranks)
            loss = job.step()
            job.steps = keeper.load("step-2")
            assert job.train(2)[1] == loss
        assert logged == []
        assert_used_the_gpu()
        return weights

    results = run(ranks, script, place=stand_in.gpus(hazard=hazard))
    for step, weights in (results[0] | results[-1]).items():
        saved, expected = shardkeep.read(f"step-{step}"), engines.twin(step)
        assert_same(weights, under("model", saved))
        saved = engines.at_full_precision(saved)
        assert_near({name: saved[name] for name in expected}, expected)


@pytest.mark.parametrize("hazard", HAZARDS)
@pytest.mark.parametrize("snapshot", ["copy", "lazy"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_one_rank_saves_under_our_own_strategies(strategy, snapshot, hazard):
    def script(rank):
        with shardkeep.Keeper(
            config_for(strategy) | {"checkpoint": {"snapshot": snapshot}}
        ) as keeper:
            model = keeper.shard(seeded(Net), [Block])
            optimizer, steps = make_optimizer(model), iter(range(3))
            keeper.track(model=model, optimizer=optimizer)
            weights = save_in_turns(keeper, lambda: train(model, optimizer, [next(steps)]), rank, 2)
        assert_used_the_gpu()
        return weights

    first, last = run(2, script, place=stand_in.gpus(hazard=hazard))
    twin = seeded(Net)
    optimizer = make_optimizer(twin)
    for step, weights in (first | last).items():
        train(twin, optimizer, [step - 1], alone=True)
        saved = shardkeep.read(f"step-{step}")
        assert_same(under("model", saved), weights)
        assert_matches(weights, twin.state_dict())
        for name, weight in twin.named_parameters():
            average = optimizer.state[weight]["exp_avg"]
            torch.testing.assert_close(saved[f"optimizer/{name}/exp_avg"], average)


@pytest.fixture
def _on_gpus(monkeypatch):
    """Moves the jobs of the tests of faults A to E there."""
    kernels = []

    def run_on_gpus(count, function):
        def rank_main(rank):
            return function(rank), stand_in.counts().kernels

        results = run(count, rank_main, place=stand_in.gpus())
        kernels.extend(launched for _, launched in results)
        return [value for value, _ in results]

    for module in (faults, test_trainer):
        monkeypatch.setattr(module, "run", run_on_gpus)
    yield
    assert any(kernels), "Shardkeep never opened the GPU"


def only_in_ci(*kinds):
    return leaving_to_soak(TYPES, *set(TYPES) - set(kinds))


@pytest.mark.usefixtures("_on_gpus")
class TestFoundingFaults:
    @pytest.mark.parametrize("kind", only_in_ci("fsdp2", "deepspeed 3"))
    def test_a(self, kind):
        faults.test_a_saving_and_sampling_on_the_main_process_alone(kind)

    @pytest.mark.parametrize("kind", only_in_ci("fsdp1 full_shard"))
    def test_b(self, kind):
        faults.test_b_the_main_process_alone_takes_the_weights(kind)

    @pytest.mark.parametrize("kind", only_in_ci("ddp", "fsdp2"))
    def test_c(self, kind):
        faults.test_c_automatic_names_with_a_late_rank_and_a_relaunch(kind)

    @pytest.mark.parametrize("kind", only_in_ci("fsdp2", "deepspeed 2"))
    def test_d(self, kind):
        faults.test_d_the_same_hooks_save_and_load_two_models(kind)

    @pytest.mark.parametrize(
        "kind",
        leaving_to_soak(
            ["fsdp1 full_shard flat sharded", "fsdp2", "fsdp1 full_shard compile", "deepspeed 3"],
            *("fsdp1 full_shard compile", "deepspeed 3"),
        ),
    )
    def test_e(self, kind, trainers_twin):  # noqa: F811
        test_trainer.test_e_every_save_is_whole(kind, 2, trainers_twin)
