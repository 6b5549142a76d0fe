"""Strategies with state of their own, and replicas that train apart, against plain PyTorch."""

import copy
import functools
import re
from pathlib import Path

import pytest
import pytorch_optimizer
import torch
import torch.distributed as dist
from torch import nn

import shardkeep
import stand_in
from frameworks import Script, make_accelerator
from native import needs_stand_in
from ranks import cli, error_of, launch, logged, run
from sharded import (
    BATCH,
    Block,
    Net,
    assert_matches,
    config_for,
    loss_of,
    make_optimizer,
    own_config,
    sample_config,
    train,
)
from training import assert_same, seeded, under

LOCAL_STEPS = 4


class Branching(Net):
    """Only rows with a large first input use its last block, so replicas count other steps."""

    def __init__(self):
        super().__init__()
        self.blocks[0].norm.requires_grad_(False)
        self.tied = nn.Linear(7, 1)
        self.tied.weight = self.head.weight

    def forward(self, x):
        rows, x = x[:, :1] > 1.5, self.blocks[1](self.blocks[0](self.embed(x)))
        if rows.any():
            x = torch.where(rows, self.blocks[2](x), x)
        return self.head(x) + self.tied(x)


def one_optimizer(model):
    return [make_optimizer(model)]


def two_optimizers(model):
    weights = list(model.parameters())
    return [torch.optim.SGD(weights[:5], 0.02, 0.9), torch.optim.Adafactor(weights[5:])]


def estimating(model):
    """It keeps an estimate in its groups, which is each replica's own."""
    return [pytorch_optimizer.Prodigy(model.parameters(), d0=1e-3, eps=1e-4)]


def local_step(model, optimizers, step, part, parts):
    x = torch.randn(BATCH, 5, generator=torch.Generator().manual_seed(step)).chunk(parts)[part]
    (model(x) - x.sum(1, keepdim=True).sin()).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    for optimizer in optimizers:
        optimizer.step()
    model.zero_grad()


class PlainDiloco:
    """Each replica in turn, in one process."""

    def __init__(self, replicas, make=one_optimizer):
        self.anchor, self.steps = seeded(Branching), 0
        self.outer = torch.optim.SGD(self.anchor.parameters(), 0.7, 0.9, nesterov=True)
        self.replicas = [(one := copy.deepcopy(self.anchor), make(one)) for _ in range(replicas)]

    def go_on_from_the_first(self, replicas):
        self.replicas = [copy.deepcopy(self.replicas[0]) for _ in range(replicas)]

    def train_to(self, last):
        for step in range(self.steps, last):
            for part, (model, optimizers) in enumerate(self.replicas):
                local_step(model, optimizers, step, part, len(self.replicas))
            if (step + 1) % LOCAL_STEPS == 0:
                self._meet()
        self.steps = last
        return [model.state_dict() for model, _ in self.replicas]

    @torch.no_grad()
    def _meet(self):
        models = [model for model, _ in self.replicas]
        for name, anchor in self.anchor.named_parameters():
            anchor.grad = anchor - torch.stack([m.get_parameter(name) for m in models]).mean(0)
        self.outer.step()
        for model in models:
            model.load_state_dict(self.anchor.state_dict())


def diloco(**options):
    return sample_config("diloco", local_steps=LOCAL_STEPS, **options)


def go_on(config, last, rank, saves_at=(), make=one_optimizer):
    """This rank's masters at the end, and the first replica's weights."""
    ranks = dist.get_world_size()
    with shardkeep.Keeper(config) as keeper:
        model = keeper.shard(seeded(Branching, seed=rank), [Block])
        optimizers = make(model)
        keeper.track(model=model, **{f"optimizer{n}": one for n, one in enumerate(optimizers)})
        for step in range(keeper.load(), last):
            local_step(model, optimizers, step, rank, ranks)
            if step + 1 in saves_at and rank == ranks - 1:
                keeper.save()
        own = {name: one.detach().clone() for name, one in model.named_parameters()}
        return own, keeper.state_dict("model")


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_diloco_matches_plain_pytorch_on_each_replica(ranks):
    expected = PlainDiloco(ranks).train_to(14)
    for rank, (own, first) in enumerate(run(ranks, functools.partial(go_on, diloco(), 14))):
        assert_matches(own, {name: expected[rank][name] for name in own})
        assert_matches(first, expected[0])
    assert ranks == 1 or not torch.allclose(expected[0]["head.bias"], expected[1]["head.bias"])


def test_two_optimizers_make_one_step_of_diloco():
    _, weights = run(2, functools.partial(go_on, diloco(), 10, make=two_optimizers))[1]
    assert_matches(weights, PlainDiloco(2, two_optimizers).train_to(10)[0])


def test_replicas_that_are_sharded_match_it_too():
    _, weights = run(4, functools.partial(go_on, diloco(group_size=2), 14))[3]
    assert_matches(weights, PlainDiloco(2).train_to(14)[0])


LAZY = {"checkpoint": {"snapshot": "lazy"}}
OWNERS_APART = own_config("lossy_owners", group_size=2, apart=True)
RESUMES = {
    "between two syncs": (3, diloco(), 6, one_optimizer),
    "at a sync": (2, diloco(), 8, one_optimizer),
    "just before one, with two optimizers": (2, diloco(), 7, two_optimizers),
    "from a lazy snapshot": (2, diloco() | LAZY, 7, one_optimizer),
    "with estimates in the groups": (2, diloco(), 6, estimating),
    "with sharded replicas": (4, diloco(group_size=2), 6, one_optimizer),
    "with owners in each replica": (4, OWNERS_APART, 6, two_optimizers),
    "with owners in equal replicas": (
        4,
        own_config("lossy_owners", group_size=2),
        6,
        two_optimizers,
    ),
    "with each kind of state": (3, own_config("drifting"), 7, one_optimizer),
}


@pytest.mark.parametrize("case", RESUMES)
def test_a_save_from_one_rank_resumes_every_replica_exactly(case):
    ranks, config, step, make = RESUMES[case]

    def rank_main(rank):
        unbroken = go_on(config, 14, rank, [step], make)
        assert_same(go_on(config, 14, rank, make=make)[0], unbroken[0])
        assert logged == []

    run(ranks, rank_main)
    assert cli("verify", f"checkpoints/checkpoint-{step}").returncode == 0


def test_on_other_ranks_the_state_arrives_and_all_go_on_from_the_first_replica():
    plain = PlainDiloco(3)
    run(3, functools.partial(go_on, diloco(), 6, saves_at=[6]))
    plain.train_to(6)

    def rank_main(rank):
        return go_on(diloco(), 13, rank, [13])[1], list(logged)

    plain.go_on_from_the_first(2)
    weights, warnings = run(2, rank_main)[0]
    assert_matches(weights, plain.train_to(13)[0])
    assert any("so all go on from the first one" in one for one in warnings)

    # On as many ranks, but as one replica that is sharded.
    plain.go_on_from_the_first(1)
    _, weights = run(2, functools.partial(go_on, diloco(group_size=2), 18))[1]
    assert_matches(weights, plain.train_to(18)[0])


def test_other_strategies_and_readers_get_the_first_replica():
    run(2, functools.partial(go_on, diloco(), 6, saves_at=[6]))
    (plain := PlainDiloco(2)).train_to(6)
    model, optimizers = plain.replicas[0]
    assert_matches(under("model", shardkeep.read("checkpoints")), model.state_dict())

    def rank_main(rank):
        return go_on(config_for("ddp"), 9, rank)[1], list(logged)

    weights, warnings = run(2, rank_main)[0]
    for step in range(6, 9):
        local_step(model, optimizers, step, 0, 1)
    assert_matches(weights, model.state_dict())
    assert any("has state of the strategy 'diloco' for 'model'" in one for one in warnings)


@pytest.mark.parametrize("source", ["checkpoints", "exported"])
def test_a_load_of_the_weights_alone_starts_the_state_anew(source):
    def rank_main(rank):
        go_on(diloco(), 6, rank, [6])
        if rank == 0:
            assert cli("export", "checkpoints", "exported").returncode == 0
        dist.barrier()
        with shardkeep.Keeper(diloco()) as keeper:
            model = keeper.shard(Branching(), [Block])
            keeper.track(model=model)
            for step in range(5):
                local_step(model, one_optimizer(model), step, rank, 2)
            keeper.load(source, only=["model"])
            optimizers = one_optimizer(model)
            for step in range(9):
                local_step(model, optimizers, step, rank, 2)
            return keeper.state_dict("model")

    weights = run(2, rank_main)[1]
    plain = PlainDiloco(2)
    for model in (plain.anchor, *(one for one, _ in plain.replicas)):
        model.load_state_dict(under("model", shardkeep.read("checkpoints")))
    assert_matches(weights, plain.train_to(9)[0])


def test_state_that_the_checkpoint_lacks_is_refused_with_advice_that_works():
    def rank_main(rank):
        go_on(diloco(), 3, rank, [3])
        with shardkeep.Keeper(diloco()) as keeper:
            model = keeper.shard(Branching().requires_grad_(), [Block])
            keeper.track(model=model, optimizer0=make_optimizer(model))
            dist.barrier()
            error = error_of(keeper.load, only=["model", "optimizer0"])
            keeper.load(only=["model"])
            return error

    for error in run(2, rank_main):
        assert 'start its state anew with keeper.load(only=["model"])' in error


def test_the_state_is_saved_unasked_and_for_a_model_that_was_tracked_first():
    config = diloco() | {"checkpoint": {"every_steps": 4, "keep": 9}}

    def leg(path, last):
        with shardkeep.Keeper(config) as keeper:
            model = seeded(Branching)
            keeper.track(model=model, optimizer=(optimizer := make_optimizer(model)))
            keeper.shard(model, [Block])
            for step in range(keeper.load(path), last):
                local_step(model, [optimizer], step, dist.get_rank(), 2)
            return model.state_dict()

    def rank_main(rank):
        unbroken = leg(None, 11)
        assert_same(leg("checkpoints/checkpoint-4", 11), unbroken)

    run(2, rank_main)


@pytest.mark.parametrize("is_joined", [False, True])
def test_parts_that_are_sharded_apart_resume_from_before_the_first_step_and_after(is_joined):
    def leg(path):
        with shardkeep.Keeper(diloco() | {"checkpoint": {"keep": 9}}) as keeper:
            model = seeded(lambda: nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 1)), seed=bool(path))
            for part in model:
                keeper.shard(part)
            keeper.track(model=model, optimizer=(optimizer := make_optimizer(model)))
            if is_joined:
                keeper.shard(model)
            for step in range(keeper.load(path), 10):
                if step in (0, 6) and not path and dist.get_rank() == 1:
                    keeper.save()
                local_step(model, [optimizer], step, dist.get_rank(), 2)
            return model.state_dict()

    def rank_main(rank):
        unbroken = leg(None)
        for step in (0, 6):
            assert_same(leg(f"checkpoints/checkpoint-{step}"), unbroken)

    run(2, rank_main)


def test_accelerator_resumes_diloco_exactly():
    options = diloco()["strategy"]
    Path("shardkeep.toml").write_text(
        f'[strategy]\nname = "diloco"\nplugin_dirs = ["{options["plugin_dirs"][0]}"]\n'
        "options = {local_steps = 3}\n"
    )

    def rank_main(resumes, rank):
        script = Script(None)
        script.accelerator = accelerator = make_accelerator("ddp")
        script.model, script.optimizer = accelerator.prepare(script.model, script.optimizer)
        script.train(4)
        if resumes:
            script.train(1)
            accelerator.load_state("out")
        elif rank == 0:
            accelerator.save_state("out")
        for step in range(6):
            accelerator.backward(loss_of(script.model, step))
            script.optimizer.step()
            script.optimizer.zero_grad()
        return [one.tolist() for one in script.model.parameters()]

    unbroken = run(2, functools.partial(rank_main, False))
    assert run(2, functools.partial(rank_main, True)) == unbroken
    assert unbroken[0] != unbroken[1]


def test_one_rank_evaluates_its_replica_and_lbfgs_is_refused():
    def rank_main(rank):
        with shardkeep.Keeper(diloco()) as keeper:
            model = keeper.shard(nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 1)))
            train(model, make_optimizer(model), range(2))
            if rank == 1:
                with torch.no_grad():
                    model(torch.ones(2, 5))
            message = error_of(torch.optim.LBFGS(model.parameters()).step, torch.ones)
            assert "more often in some replicas" in message
            return model[0].num_batches_tracked.item()

    assert run(2, rank_main) == [2, 3]


@pytest.mark.parametrize(
    ("fault", "step", "message"),
    [
        ("undeclared", 1, "A strategy that lets them differ must declare that"),
        ("late", 21, "A strategy that lets them differ must declare that"),
        ("undeclared_state", 23, r"both hold @strategy:model/drift/\S+, with different values"),
    ],
)
def test_replicas_that_differ_undeclared_are_an_error(fault, step, message):
    def rank_main(rank):
        with shardkeep.Keeper(own_config("drifting", fault=fault)) as keeper:
            model = keeper.shard(Net(), [Block])
            keeper.track(model=model, optimizer=(optimizer := make_optimizer(model)))
            try:
                train(model, optimizer, range(23))
                keeper.save().wait()
            except shardkeep.RankError as error:
                return keeper.step, str(error)

    for outcome in launch(2, rank_main):
        assert outcome.value[0] == step
        assert re.search(message, outcome.value[1])
    assert not list(Path().glob("checkpoints/checkpoint-*"))


@pytest.mark.parametrize(
    ("callers", "on_gpus"),
    [((0,), False), ((0, 1), False), pytest.param((1,), True, marks=needs_stand_in)],
)
def test_a_save_refuses_replicas_that_part_late_though_they_still_send_something(callers, on_gpus):
    def rank_main(rank):
        with shardkeep.Keeper(own_config("drifting", fault="busy_and_late")) as keeper:
            model = keeper.shard(Net(), [Block])
            keeper.track(model=model, optimizer=(optimizer := make_optimizer(model)))
            train(model, optimizer, range(20))
            keeper.save().wait()
            train(model, optimizer, [20])
            return error_of(lambda: keeper.save().wait()) if rank in callers else None

    errors = run(2, rank_main, place=stand_in.gpus() if on_gpus else None)
    assert all("on rank 1 they are not the same as on rank 0" in errors[one] for one in callers)
    assert [one.name for one in Path().glob("checkpoints/checkpoint-*")] == ["checkpoint-20"]


@pytest.mark.parametrize("checks", [True, False])
def test_under_ddp_a_save_refuses_only_weights_that_a_step_began_with_apart(checks):
    def rank_main(rank):
        config = config_for("ddp") | {"checkpoint": {"check_replicas": checks}}
        with shardkeep.Keeper(config) as keeper:
            model = keeper.shard(Net(), [Block])
            keeper.track(model=model, optimizer=(optimizer := make_optimizer(model)))
            bias = model.head.bias.detach()

            def save():
                return keeper.save().wait() if rank == 0 else None

            train(model, optimizer, range(17))
            save()
            dist.barrier()
            keeper.load()
            # They step apart, and the script brings them together.
            optimizer.param_groups[0]["lr"] *= 1 + rank
            for step in range(17, 34):
                train(model, optimizer, [step])
                for weight in model.parameters():
                    dist.broadcast(weight.detach(), 0)
            save()
            bias += rank
            train(model, optimizer, [34])
            error = error_of(save) if checks and rank == 0 else save()
            keeper.load("checkpoints/checkpoint-34")
            save()
        train(model, optimizer, [34])
        return error

    error = run(2, rank_main)[0]
    assert not checks or "a script must change them on all ranks alike" in error


def test_so_are_replicas_of_a_shard():
    def rank_main(rank):
        with shardkeep.Keeper(sample_config("hybrid_shard", group_size=2)) as keeper:
            model = keeper.shard(Net(), [Block])
            keeper.track(model=model, optimizer=(optimizer := make_optimizer(model)))
            train(model, optimizer, range(1))
            model.blocks[0].up.weight.detach().mul_(1 + (rank == 2))
            keeper.mark()
            return error_of(keeper.save), error_of(train, model, optimizer, [1])

    for errors in run(4, rank_main):
        assert all(re.search(r"rank 0 and rank 2 both hold \S*blocks.0.up", one) for one in errors)
