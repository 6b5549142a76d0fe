"""Promise 3: an exact resume on the same layout, and every value on any other."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh

import shardkeep
from ranks import logged, run
from training import (
    STRATEGIES,
    Job,
    Net,
    assert_near,
    assert_same,
    make_optimizer,
    stitch,
    train_and_save,
    twin,
    under,
)


@pytest.mark.parametrize("source", STRATEGIES)
def test_every_pair_of_strategies_from_two_ranks_to_one_two_and_three(source):
    saved = train_and_save(2, source)
    assert_near(saved, twin(3))

    def script(rank):
        results = {}
        for target in STRATEGIES:
            job = Job(target, seed=99)
            with job.keeper({"strategy": {"name": target}}) as keeper:
                job.steps = keeper.load()
                loaded = job.held()
                job.train(2)
                assert keeper.step == 5
                results[target] = loaded, job.held()
        return results

    for ranks in (1, 2, 3):
        results = run(ranks, script)
        for target in STRATEGIES:
            assert_same(stitch([result[target][0] for result in results]), saved)
            assert_near(stitch([result[target][1] for result in results]), twin(5))
            for result in results:
                whole = {name: t for name, (cut, t) in result[target][0].items() if not cut}
                assert_same(whole, {name: saved[name] for name in whole})


class Noisy(Net):
    """Its loss depends on all three random streams, and on a buffer that each forward moves."""

    def __init__(self):
        super().__init__(dropout=0.3)
        self.norm = nn.BatchNorm1d(5)

    def forward(self, x):
        noise = random.random() + np.random.rand() + self.norm.running_mean.sum().item()
        return super().forward(self.norm(x)) + 0.1 * noise


@pytest.mark.parametrize("caller", ["first", "last", "all"])
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_training_continues_bit_for_bit(strategy, ranks, caller):
    def script(rank, resume):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(rank + 100 * resume)
        job = Job(strategy, Noisy, seed=int(resume))
        scheduler = torch.optim.lr_scheduler.LinearLR(job.optimizer, 0.1, total_iters=6)
        losses = []
        with job.keeper(scheduler=scheduler) as keeper:
            job.steps = keeper.load()
            while job.steps < 8:
                losses.append(job.step())
                scheduler.step()
                if job.steps == 3 and caller in ("all", {0: "first", ranks - 1: "last"}.get(rank)):
                    keeper.save()
        assert logged == []
        return losses, job.held(), dict(job.bare.named_buffers())

    unbroken = run(ranks, lambda rank: script(rank, resume=False))
    resumed = run(ranks, lambda rank: script(rank, resume=True))
    assert_same(stitch([held for _, held, _ in resumed]), stitch([held for _, held, _ in unbroken]))
    for (losses, _, buffers), (all_losses, _, all_buffers) in zip(resumed, unbroken, strict=True):
        assert losses == all_losses[3:]
        assert_same(buffers, all_buffers)


def test_a_model_that_is_tracked_without_its_ddp_wrapper_continues_bit_for_bit():
    def script(rank):
        job = Job("ddp")
        with shardkeep.Keeper() as keeper:
            keeper.track(model=job.bare, optimizer=job.optimizer)
            job.steps = keeper.load()
            while job.steps < 6:
                job.step()
                if rank == 0 and job.steps == 3:
                    keeper.save()
        return job.held()

    unbroken = stitch(run(3, script))
    assert_same(stitch(run(3, script)), unbroken)


def test_where_ddps_buckets_cannot_be_restored_the_save_warns():
    def script(rank):
        job = Job("ddp")
        job.model.register_comm_hook(None, default_hooks.allreduce_hook)
        with job.keeper() as keeper:
            job.step()
            keeper.save()
            keeper.save()
        return logged

    (warning,) = run(3, script)[0]
    assert "may differ in their last bit" in warning


def test_shards_that_groups_of_ranks_repeat_are_written_once():
    def script(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        job = Job("full_shard", mesh=mesh)
        with job.keeper() as keeper:
            job.model(torch.ones(2, 5)).sum().backward()
            job.optimizer.step()
            if rank == 3:
                keeper.save()
            return job.held()

    held = run(4, script)
    assert_same(shardkeep.read("checkpoints"), stitch(held[:2]))


@pytest.mark.parametrize("strategy", ["shard_grad_op", "full_shard"])
def test_a_load_drops_weights_that_an_evaluation_left_gathered(strategy):
    train_and_save(2, strategy)

    def script(rank):
        job = Job(strategy, seed=99)
        with job.keeper() as keeper, torch.no_grad():
            job.model(torch.ones(1, 5))
            keeper.load()
            return job.model(torch.ones(1, 5))

    expected = Net()
    expected.load_state_dict(under("model", shardkeep.read("checkpoints")))
    assert torch.equal(run(2, script)[1], expected(torch.ones(1, 5)))


def test_several_models_each_go_to_their_own_strategy():
    def build(seed):
        unet, encoder, critic = Job("full_shard", seed=seed), Net(), Job("zero", seed=seed + 1)
        for parameter in encoder.requires_grad_(False).parameters():
            parameter.fill_(seed)
        keeper = shardkeep.Keeper()
        keeper.track(unet=unet.model, encoder=encoder, optimizer=unet.optimizer)
        keeper.track(critic=critic.model, critic_optimizer=critic.optimizer)
        return keeper, unet, encoder, critic

    def save(rank):
        keeper, unet, _, critic = build(1)
        with keeper:
            for _ in range(2):
                critic.train(2)
                unet.step()
            if rank == 1:
                assert keeper.save().path.name == "checkpoint-2"
        return unet.held(), critic.held()

    def load(rank):
        keeper, unet, encoder, critic = build(7)
        with keeper:
            assert keeper.load() == 2
        assert all((parameter == 1).all() for parameter in encoder.parameters())
        return unet.held(), critic.held()

    saved, loaded = run(2, save), run(3, load)
    for model in (0, 1):
        assert_same(stitch([one[model] for one in loaded]), stitch([one[model] for one in saved]))


def test_one_optimizer_over_two_models_and_a_loose_parameter():
    def build(seed):
        torch.manual_seed(seed)
        a, b, loose = nn.Linear(2, 2), nn.Linear(2, 2), nn.Parameter(torch.randn(()))
        both = nn.ModuleList([a, b])
        both.register_parameter("loose", loose)
        optimizer = make_optimizer(both, "local")
        keeper = shardkeep.Keeper()
        keeper.track(optimizer=optimizer, a=a, b=b)
        return keeper, both, optimizer

    keeper, saved, optimizer = build(0)
    with keeper:
        sum(parameter.square().sum() for parameter in saved.parameters()).backward()
        optimizer.step()
        stored = shardkeep.read(keeper.save().wait())
    assert torch.equal(
        stored["optimizer/b/bias/exp_avg"], optimizer.state[saved[1].bias]["exp_avg"]
    )

    keeper, loaded, fresh = build(1)
    with keeper:
        keeper.load()
    assert_same(loaded.state_dict(), saved.state_dict())
    for old, new in zip(saved.parameters(), loaded.parameters(), strict=True):
        assert_same(fresh.state[new], optimizer.state[old])


def test_a_load_into_the_running_job_goes_back():
    def script(rank):
        job = Job("full_shard")
        with job.keeper() as keeper:
            job.train(2)
            if rank == 0:
                keeper.save()
            first = job.train(3)
            job.steps = keeper.load()
            assert job.train(3) == first
            if rank == 0:
                keeper.save()
            dist.barrier()

    run(2, script)
    assert_near(shardkeep.read("checkpoints/checkpoint-5"), twin(5))
