"""keeper.shard: our own strategies in training, against one process on the joined batch."""

import dataclasses
import functools
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardkeep
from frameworks import Script, make_accelerator
from frameworks import twin as accelerate_twin
from native import TEMPLATE, build_plugin
from ranks import BUILD, error_of, logged, peak_growth, run
from sharded import (
    SAMPLES,
    STRATEGIES,
    Block,
    Net,
    assert_matches,
    config_for,
    loss_of,
    make_optimizer,
    train,
)
from shardkeep._compat import heap
from training import assert_near, assert_same, seeded, under

SOME = ["ddp", "zero 1", "zero 2 parameters", "shard_grad_op", "full_shard"]


class Checkpointed(Net):
    def run(self, block, x):
        if block is self.blocks[2]:
            return block(x)
        return checkpoint(block, x, use_reentrant=block is self.blocks[1])


@dataclasses.dataclass
class Pair:
    total: torch.Tensor
    parts: dict


class Fork(Block):
    def forward(self, x, *, other):
        y = super().forward(x * other[0])
        return Pair(y + other[1], {"view": y[:, :7], "weight": self.norm.bias[:7]})


class Awkward(Net):
    """All that training must cope with. Rows whose first input is large take a branch."""

    def __init__(self):
        super().__init__()
        self.fork, self.never, self.rare = Fork(), Block(), Block()
        self.rare_gain = nn.Parameter(torch.ones(7))
        self.blocks[0].norm.requires_grad_(False)
        self.blocks[1].requires_grad_(False)
        self.blocks[2].up.weight = self.blocks[0].up.weight

    def forward(self, x):
        rows, x = x[:, 0] > 1.2, self.embed(x)
        for number in (2, 0, 1, 2):
            x = self.blocks[number](x)
        pair = self.fork(x, other=(x.sigmoid(), x))
        x = pair.total + pair.parts["view"].tanh_() + pair.parts["weight"]
        if rows.any():
            x = torch.where(rows[:, None], self.rare(x) * self.rare_gain, x)
        return self.head(x)


@functools.cache
def twin(make, steps=20, **options):
    model = seeded(make)
    return train(model, make_optimizer(model), range(steps), True, **options), model.state_dict()


def sharded_run(strategy, ranks, make, steps=20, units=(Block,), config=None, **options):
    def rank_main(rank):
        with shardkeep.Keeper(config_for(strategy, **config or {})) as keeper:
            model = keeper.shard(seeded(make, seed=rank), units)
            optimizer = make_optimizer(model)
            keeper.track(model=model, optimizer=optimizer)

            def evaluate():
                with torch.no_grad():
                    loss_of(model, 99)

            results = train(model, optimizer, range(steps), between=evaluate, **options)
            return results, keeper.state_dict("model")

    return run(ranks, rank_main)[-1]


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_training_matches_one_process_on_an_awkward_model(strategy, ranks):
    _, weights = sharded_run(strategy, ranks, Awkward)
    assert_matches(weights, twin(Awkward)[1])
    assert torch.equal(weights["never.up.weight"], seeded(Awkward).never.up.weight)


@pytest.mark.parametrize("strategy", SOME)
@pytest.mark.parametrize("order", [2.0, float("inf")])
def test_accumulation_clipping_and_checkpointing_match_one_process(strategy, order):
    options = {"micro_batches": 3, "clip": (0.5, order)}
    norms, weights = sharded_run(strategy, 3, Checkpointed, 6, **options)
    expected_norms, expected = twin(Checkpointed, 6, **options)
    assert norms == pytest.approx(expected_norms, rel=1e-5)
    assert min(norms) > 0.5
    assert_matches(weights, expected)


@pytest.mark.parametrize(
    "choice",
    [
        {"units": (Block, nn.Linear)},
        {"config": {"units": "Block"}},
        {"config": {"unit_size": 40}},
        {},
    ],
    ids=str,
)
def test_units_are_chosen_by_class_or_by_size(choice):
    _, weights = sharded_run("full_shard", 2, Net, 3, **{"units": ()} | choice)
    assert_matches(weights, twin(Net, 3)[1])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_resume_is_exact_and_any_engine_takes_the_checkpoint(strategy):
    def rank_main(resumes):
        def main(rank):
            torch.manual_seed(rank + resumes)
            with shardkeep.Keeper(config_for(strategy)) as keeper:
                model = keeper.shard(seeded(lambda: Net(0.2), resumes), [Block])
                optimizer = make_optimizer(model)
                keeper.track(model=model, optimizer=optimizer)
                if resumes:
                    loss_of(model, 0)
                    keeper.load()
                else:
                    train(model, optimizer, range(3))
                    keeper.save() if rank == 1 else None
                losses = train(model, optimizer, range(3, 7))
            assert logged == []
            return losses

        return main

    assert run(3, rank_main(False)) == run(3, rank_main(True))
    with shardkeep.Keeper() as keeper:
        model = Net()
        keeper.track(model=model, optimizer=make_optimizer(model))
        keeper.load()
        keeper.save("again").wait()
    assert_same(shardkeep.read("again"), shardkeep.read("checkpoints"))


@pytest.mark.parametrize("strategy", ["ddp", "zero 2", "shard_grad_op"])
def test_accumulating_sends_nothing_and_is_no_place_to_save_or_step(strategy):
    def rank_main(rank):
        with shardkeep.Keeper(config_for(strategy)) as keeper:
            model = keeper.shard(Net(), [Block])
            optimizer = make_optimizer(model)
            keeper.track(model=model, optimizer=optimizer)
            with model.no_sync():
                loss = loss_of(model, 0)
                before = shardkeep._compat.process_group.count_collectives()
                loss.backward()
                loss_of(model, 1).backward()
            assert shardkeep._compat.process_group.count_collectives() == before
            assert "the middle of gradient accumulation" in error_of(keeper.save)
            assert "outside no_sync()" in error_of(optimizer.step)

    run(2, rank_main)


@pytest.mark.parametrize("strategy", SOME)
@pytest.mark.parametrize("compute", ["bf16", "fp16"])
def test_narrow_compute_keeps_fp32_masters_and_one_loss_scale(strategy, compute):
    def rank_main(rank):
        with shardkeep.Keeper(config_for(strategy, compute=compute)) as keeper:
            model, seen = keeper.shard(seeded(Net), [Block]), set()
            model.blocks[0].up.register_forward_hook(lambda up, *_: seen.add(up.weight.dtype))
            optimizer, scaler = make_optimizer(model), torch.amp.GradScaler("cpu", init_scale=64.0)
            keeper.track(model=model, optimizer=optimizer)
            for step in (0, 1, None, 2):
                scaler.scale(loss_of(model, step or 0)).backward()
                # An overflow in one element, which only one rank has unless all have everything.
                if step is None:
                    model.head.bias.grad.fill_(float("inf"))
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
            return seen, scaler.get_scale(), keeper.state_dict("model")

    for seen, scale, weights in run(2, rank_main):
        assert (seen, scale) == ({torch.bfloat16 if compute == "bf16" else torch.float16}, 32.0)
        torch.testing.assert_close(weights, dict(twin(Net, 3)[1]), atol=3e-3, rtol=0)
        assert not torch.equal(weights["head.weight"], weights["head.weight"].half().float())


@pytest.mark.parametrize("strategy", ["ddp", "full_shard"])
def test_buffers_are_kept_in_step(strategy):
    def rank_main(rank):
        with shardkeep.Keeper(config_for(strategy, compute="bf16")) as keeper:
            model = keeper.shard(nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 1)))
            seen = []
            model[1].register_forward_pre_hook(
                lambda norm, _: seen.append(norm.running_mean.tolist())
            )
            train(model, make_optimizer(model), range(3))
            return seen

    first, second = run(2, rank_main)
    assert first == second
    assert first[1] != first[2]


def test_a_model_too_large_for_one_rank_is_built_unit_by_unit_or_on_the_meta_device():
    """It has 192 MiB in 12 units."""

    def unit_by_unit(rank):
        with shardkeep.Keeper({"checkpoint": {"pool_mib": 4}}) as keeper:
            model = nn.Sequential()

            def build():
                for number in range(12):
                    model.append(keeper.shard(seeded(lambda: nn.Linear(2048, 2048), number)))
                keeper.shard(model)

            growth = peak_growth(build)
            keeper.track(model=model)
            keeper.save()
            return growth, model(torch.ones(2048)).detach()

    def on_meta(rank):
        with shardkeep.Keeper() as keeper:
            with torch.device("meta"):
                model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(12)))

            def build():
                keeper.track(model=keeper.shard(model))
                assert "has no weights yet" in error_of(model, torch.ones(2048))
                keeper.load()

            return peak_growth(build), model(torch.ones(2048)).detach()

    whole = nn.Sequential(*(seeded(lambda: nn.Linear(2048, 2048), n) for n in range(12)))
    for growth, output in (*run(4, unit_by_unit), *run(3, on_meta)):
        assert growth < 128
        torch.testing.assert_close(output, whole(torch.ones(2048)))
    assert_same(under("model", shardkeep.read("checkpoints")), whole.state_dict())


@pytest.mark.parametrize("strategy", ["ddp", "zero 1", "zero 2 parameters", "full_shard"])
def test_the_gradients_memory_goes_at_zero_grad_and_not_before(strategy):
    """The model has 64 MiB."""

    def resident():
        heap.trim()  # what is free there is for the next forward
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20

    def rank_main(rank):
        with shardkeep.Keeper(config_for(strategy)) as keeper:
            model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(4)))
            optimizer = torch.optim.SGD(keeper.shard(model, [nn.Linear]).parameters())
            model(torch.ones(2048)).sum().backward()
            optimizer.step()
            kept = [(one.grad, one.grad.sum()) for one in model.parameters()]
            optimizer.zero_grad()
            model(torch.randn(2048)).sum().backward()
            optimizer.step()
            assert all(gradient.sum() == total for gradient, total in kept)
            before = resident()
            optimizer.zero_grad()
            return before - resident()

    assert min(run(2, rank_main)) > (63 if strategy in ("ddp", "zero 1") else 31)


def test_a_freed_weight_can_be_touched_and_misuse_is_named():
    def rank_main(rank):
        with shardkeep.Keeper() as keeper:
            model, kept = keeper.shard(Net(), [Block]), []
            model.blocks[0].up.register_forward_hook(
                lambda up, *_: kept.extend([up.weight, up.weight.T])
            )
            loss = loss_of(model, 0)
            assert [float(tensor.detach().abs().sum()) for tensor in kept] == [0, 0]
            loss.backward()
            assert "would give this rank's slices" in error_of(model.state_dict)
            penalty = sum(parameter.square().sum() for parameter in model.parameters())
            assert "used outside its unit's forward" in error_of(penalty.backward)
            assert "neither a module of the model" in error_of(keeper.shard, Net(), [nn.Conv1d])
            wrapped = nn.parallel.DistributedDataParallel(Net())
            assert "another engine has wrapped" in error_of(keeper.shard, wrapped)
            model.double()
            assert "was cast or replaced" in error_of(loss_of, model, 0)

    run(2, rank_main)


def test_training_goes_on_after_a_backward_that_raised():
    def rank_main(rank):
        with shardkeep.Keeper() as keeper:
            model = keeper.shard(seeded(Net), [Block])
            optimizer = make_optimizer(model)
            keeper.track(model=model, optimizer=optimizer)
            hook = model.blocks[1].up.register_full_backward_hook(lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                loss_of(model, 7).backward()
            hook.remove()
            train(model, optimizer, range(3))
            return keeper.state_dict("model")

    assert_matches(run(2, rank_main)[0], twin(Net, 3)[1])


def test_mistakes_in_the_configuration_are_named():
    Path("shardkeep.toml").write_text('[strategy]\nunits = ["Blok"]\n')
    with shardkeep.Keeper() as keeper:
        assert "names Blok, but the classes that can be units in this model are Block," in error_of(
            keeper.shard, Net()
        )
    assert '"bf16", "fp16" or "fp32"' in error_of(
        shardkeep.Keeper, {"strategy": {"compute": "half"}}
    )


@pytest.mark.parametrize("strategy", ["ddp", "full_shard"])
def test_accelerator_shards_with_the_strategy_that_the_configuration_names(strategy):
    Path("shardkeep.toml").write_text(f'[strategy]\nname = "{strategy}"\nunits = ["Linear"]\n')

    def rank_main(rank):
        script = Script(None)
        script.accelerator = accelerator = make_accelerator("ddp")
        script.model, script.optimizer = accelerator.prepare(script.model, script.optimizer)
        script.train(2)
        if rank == 0:
            accelerator.save_state("out")
            with torch.no_grad():
                return script.unwrapped()(torch.ones(5))

    assert_near(run(3, rank_main)[0], accelerate_twin(2)(torch.ones(5)))
    assert_near(under("model", shardkeep.read("out")), accelerate_twin(2).state_dict())
    assert f'"sharded_by_{strategy}"' in Path("out/shardkeep.json").read_text()


def test_a_third_partys_strategy_trains():
    config = {"plugin_dirs": [SAMPLES], "options": {"group_size": 2}}
    options = {"micro_batches": 2, "clip": (0.5, 2.0)}
    norms, weights = sharded_run("hybrid_shard", 4, Awkward, config=config, **options)
    assert norms == pytest.approx(twin(Awkward, **options)[0], rel=1e-4)
    assert_matches(weights, twin(Awkward, **options)[1])

    def uneven(rank):
        with shardkeep.Keeper(config_for("hybrid_shard", **config)) as keeper:
            assert "groups of 2 do not divide 3 ranks" in error_of(keeper.shard, Net())

    run(3, uneven)


def test_a_unit_that_one_rank_owns_whole_is_saved_as_sharded():
    Path("plugins").mkdir()
    shutil.copy(BUILD / "test_plugins/one_owner.so", "plugins")
    config = config_for("one_owner", plugin_dirs=["plugins"])

    def rank_main(rank):
        with shardkeep.Keeper(config) as keeper:
            model = keeper.shard(seeded(Net), [Block])
            optimizer = make_optimizer(model)
            keeper.track(model=model, optimizer=optimizer)
            first = keeper.load()
            train(model, optimizer, range(first, first + 2))
            if rank == 1:
                keeper.save()

    run(3, rank_main)
    run(2, rank_main)
    assert_matches(under("model", shardkeep.read("checkpoints")), twin(Net, 4)[1])


def test_the_c_template_trains_also_with_no_process_group():
    build_plugin(TEMPLATE)
    config = {"plugin_dirs": ["."]}
    assert_matches(sharded_run("minimal", 3, Awkward, 4, config=config)[1], twin(Awkward, 4)[1])
    with shardkeep.Keeper(config_for("minimal", **config)) as keeper:
        model = keeper.shard(seeded(Net))
        train(model, make_optimizer(model), range(3), alone=True)
    assert_matches(model.state_dict(), twin(Net, 3)[1])
