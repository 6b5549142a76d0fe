"""zero with split = "parameters": optimizers that need whole weights, against one process."""

import functools

import pytest
import pytorch_optimizer
import torch
import transformers
from torch import nn

import shardkeep
from own_optimizers import Clipping
from ranks import error_of, logged, run
from sharded import Block, Net, assert_matches, config_for, loss_of, make_optimizer, train
from training import assert_same, seeded, under


def muon(model):
    """As scripts do it: the matrices by their dimensions, and the rest with another optimizer."""
    matrices = [one for one in model.parameters() if one.ndim == 2]
    others = [one for one in model.parameters() if one.ndim < 2]
    return torch.optim.Muon(matrices, 0.003), torch.optim.AdamW(others, 0.003, eps=1e-3)


OPTIMIZERS = {
    "Muon": muon,
    "Adafactor": lambda model: [torch.optim.Adafactor(model.parameters())],
    "transformers' Adafactor": lambda model: [transformers.Adafactor(model.parameters())],
    "Shampoo": lambda model: [pytorch_optimizer.Shampoo(model.parameters(), 0.01, matrix_eps=1e-2)],
    "LAMB": lambda model: [pytorch_optimizer.Lamb(model.parameters(), 0.01, eps=1e-4)],
}
KINDS = [kind for kind in OPTIMIZERS if kind != "Muon" or hasattr(torch.optim, "Muon")]


class Scaled(Net):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.blocks[1].norm.requires_grad_(False)

    def forward(self, x):
        return self.gain * super().forward(x)


def make_steps(model, optimizers, steps, alone=False):
    for step in steps:
        loss_of(model, step, alone).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def make_model(kind):
    """Those two libraries' optimizers take no scalar."""
    return seeded(Scaled if kind in ("Muon", "Adafactor") else Net)


@functools.cache
def twin(kind, steps):
    model = make_model(kind)
    make_steps(model, OPTIMIZERS[kind](model), range(steps), alone=True)
    return model.state_dict()


def go_on(kind, strategy, last_step, saves=True):
    """From the newest checkpoint, if there is one. The last rank saves."""
    with shardkeep.Keeper(config_for(strategy) | {"checkpoint": {"dir": kind}}) as keeper:
        model = keeper.shard(make_model(kind), [Block])
        optimizers = OPTIMIZERS[kind](model)
        keeper.track(model=model, **{f"optimizer{n}": one for n, one in enumerate(optimizers)})
        make_steps(model, optimizers, range(keeper.load(), last_step))
        if saves and torch.distributed.get_rank() == torch.distributed.get_world_size() - 1:
            keeper.save()
        return keeper.state_dict("model")


def assert_near_twin(kind, weights, steps):
    # Muon works in bf16, which magnifies the rounding of a sum of gradients.
    atol = 2e-4 if kind == "Muon" else 1e-5
    torch.testing.assert_close(weights, dict(twin(kind, steps)), atol=atol, rtol=0)
    start = make_model(kind).state_dict()
    assert (weights["blocks.0.up.weight"] - start["blocks.0.up.weight"]).abs().max() > 10 * atol


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_whole_matrix_optimizers_match_one_process_and_resume_exactly(stage):
    def rank_main(rank):
        for kind in KINDS:
            go_on(kind, f"zero {stage} parameters", 3)
            resumed = go_on(kind, f"zero {stage} parameters", 8, saves=False)
            assert_near_twin(kind, resumed, 8)
            with shardkeep.Keeper(config_for(f"zero {stage} parameters")) as keeper:
                model = keeper.shard(make_model(kind), [Block])
                keeper.track(model=model)
                make_steps(model, OPTIMIZERS[kind](model), range(8))
                assert_same(resumed, keeper.state_dict("model"))
        assert logged == []

    run(3, rank_main)


def test_their_state_moves_to_other_ranks_stages_and_strategies():
    legs = [
        (3, "zero 2 parameters"),
        (2, "zero 3 parameters"),
        (2, "ddp"),
        (4, "zero 1 parameters"),
    ]
    for leg, (ranks, strategy) in enumerate(legs, 1):
        results = run(ranks, lambda _, s=strategy, n=leg: [go_on(k, s, 2 * n) for k in KINDS])
    for kind, weights in zip(KINDS, results[0], strict=True):
        assert_near_twin(kind, weights, 8)


def test_muon_is_exact_where_the_gradients_are():
    """With the whole batch on both ranks, their mean is one process's gradient to the bit."""

    def rank_main(rank):
        with shardkeep.Keeper(config_for("zero 3 parameters")) as keeper:
            model, alone = keeper.shard(seeded(Net), [Block]), seeded(Net)
            keeper.track(model=model)
            for one in (model, alone):
                optimizers = muon(one)
                for step in range(10):
                    loss_of(one, step, alone=True).backward()
                    for optimizer in optimizers:
                        optimizer.step()
                    one.zero_grad()
            assert_same(keeper.state_dict("model"), alone.state_dict())

    if "Muon" not in KINDS:
        pytest.skip("this torch has no Muon")
    run(2, rank_main)


def test_adams_state_passes_between_owners_and_slices():
    def leg(strategy, rank):
        with shardkeep.Keeper(config_for(strategy)) as keeper:
            model = keeper.shard(seeded(Net), [Block])
            optimizer = make_optimizer(model)
            keeper.track(model=model, optimizer=optimizer)
            first = keeper.load()
            train(model, optimizer, range(first, first + 2))
            keeper.save()
            return keeper.state_dict("optimizer")["state"]

    for strategy in ("zero 2 parameters", "full_shard", "zero 3 parameters"):
        state = run(2, functools.partial(leg, strategy))[1]
    alone = seeded(Net)
    train(alone, optimizer := make_optimizer(alone), range(6), alone=True)
    assert_matches(under("model", shardkeep.read("checkpoints")), alone.state_dict())
    for name, weight in alone.named_parameters():
        assert_matches(state[name], optimizer.state[weight])


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_each_weight_has_one_owner_and_the_owners_are_balanced(ranks):
    config = transformers.GPT2Config(vocab_size=300, n_positions=32, n_embd=48, n_layer=6, n_head=2)
    config.bos_token_id = config.eos_token_id = 0
    model = transformers.GPT2LMHeadModel(config)
    shapes = {name: one.shape for name, one in model.named_parameters()}

    def rank_main(rank):
        with shardkeep.Keeper(config_for("zero 3 parameters")) as keeper:
            keeper.shard(model, [type(model.transformer.h[0])])
            assert all(one.ndim == len(shapes[name]) for name, one in model.named_parameters())
            return {name: one.shape for name, one in model.named_parameters() if one.numel()}

    owned = run(ranks, rank_main)
    assert sum(map(len, owned)) == len(shapes)
    assert {name: shape for some in owned for name, shape in some.items()} == shapes
    sizes = [sum(shape.numel() for shape in some.values()) for some in owned]
    assert max(sizes) < 1.01 * min(sizes)


def test_a_model_with_owners_is_built_in_parts_gathered_exported_and_loaded_on_the_meta_device():
    whole = seeded(Scaled)

    def rank_main(rank):
        with shardkeep.Keeper(config_for("zero 3 parameters")) as keeper:
            model = seeded(Scaled)
            for block in model.blocks:
                keeper.shard(block)
            keeper.track(model=keeper.shard(model))
            if rank == 1:
                assert_same(keeper.gather("model").state_dict(), whole.state_dict())
                keeper.export("model", "exported")
        with shardkeep.Keeper(config_for("zero 2 parameters")) as keeper:
            with torch.device("meta"):
                model = Scaled()
            keeper.track(model=keeper.shard(model, [Block]))
            keeper.load("exported")
            assert torch.equal(model(torch.ones(5)), whole(torch.ones(5)))

    run(3, rank_main)


def test_a_rank_that_owns_nothing_still_clips_scales_and_steps_with_a_closure():
    def train_one(model, alone):
        optimizer, scaler = torch.optim.Adafactor(model.parameters()), torch.amp.GradScaler("cpu")

        def closure():
            optimizer.zero_grad()
            loss_of(model, 7, alone).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)

        optimizer.step(closure)
        for step in range(2):
            optimizer.zero_grad(set_to_none=False)
            scaler.scale(loss_of(model, step, alone)).backward()
            scaler.step(optimizer)
            scaler.update()

    def rank_main(rank):
        with shardkeep.Keeper(config_for("zero 2 parameters")) as keeper:
            keeper.track(model=(model := keeper.shard(seeded(lambda: nn.Linear(5, 1)))))
            train_one(model, False)
            return keeper.state_dict("model")

    train_one(alone := seeded(lambda: nn.Linear(5, 1)), True)
    assert_matches(run(3, rank_main)[2], alone.state_dict())


def test_an_optimizer_that_joins_weights_is_refused():
    def rank_main(rank):
        with shardkeep.Keeper(config_for("zero 2 parameters")) as keeper:
            weights = list(keeper.shard(Net(), [Block]).parameters())
            for optimizer in (
                torch.optim.LBFGS(weights),
                pytorch_optimizer.Prodigy(weights),
                pytorch_optimizer.Lamb(weights, pre_norm=True),
                pytorch_optimizer.AdamS(weights),
                Clipping(weights, 0.5),
            ):
                assert "by what it finds in others" in error_of(optimizer.step, torch.ones)
            for kind in (pytorch_optimizer.SOAP, pytorch_optimizer.LARS, pytorch_optimizer.AdamP):
                kind(weights).step()
            by_kind = ([one for one in weights if one.ndim == ndim] for ndim in (1, 2))
            groups = [{"params": some, "use_muon": some[0].ndim == 2} for some in by_kind]
            pytorch_optimizer.Muon(groups).step()
        assert logged == []

    run(2, rank_main)


def test_a_wrong_split_is_named():
    config = {"strategy": {"name": "zero", "options": {"split": "matrices"}}}
    assert """'split' must be "elements" or "parameters\"""" in error_of(shardkeep.Keeper, config)
