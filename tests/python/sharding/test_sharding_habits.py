"""What real scripts do beyond forward, backward and step, under our own strategies."""

import contextlib
import copy
import gc
import weakref
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardkeep
from frameworks import make_accelerator, tiny_gpt
from ranks import error_of, peak_growth, run
from sharded import Block, Net, assert_matches, config_for, loss_of
from training import seeded


def rows(seed, rank):
    return torch.randn(12, 5, generator=torch.Generator().manual_seed(seed)).chunk(2)[rank]


def distance(y):
    return (y - 1).square().mean()


class Skipping(Net):
    skips = False

    def run(self, block, x):
        return x if self.skips and block is not self.blocks[0] else block(x)


class Recomputed(Net):
    def run(self, block, x):
        return checkpoint(block, x, use_reentrant=False)


class Collecting(Block):
    def forward(self, states):
        states.append(super().forward(states[-1]))
        return states[-1]


class Listing(Net):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Collecting() for _ in range(3))
        self.blocks[1].requires_grad_(False)

    def forward(self, x):
        states = [self.embed(x)]
        for block in self.blocks:
            block(states)
        return self.head(sum(states))


def two_models_of_which_one_rank_skips_units(shard):
    first, second = shard(Skipping()), shard(Skipping())

    def backward(rank):
        second.skips = rank == 1
        distance(second(first(rows(0, rank)).expand(-1, 5))).backward()

    return backward


def two_forwards_with_frozen_recomputed_units(shard):
    model = Recomputed()
    model.blocks.requires_grad_(False)
    shard(model)
    return lambda rank: sum(distance(model(rows(seed, rank))) for seed in (0, 1)).backward()


def a_list_that_units_append_to(shard):
    model = shard(Listing())
    return lambda rank: distance(model(rows(0, rank))).backward()


def prefix_tuning(shard):
    model = peft.get_peft_model(
        tiny_gpt(), peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    )
    shard(model, [transformers.models.gpt2.modeling_gpt2.GPT2Block])

    def backward(rank):
        tokens = (rows(0, rank).abs() * 5).long()
        (100 * model(input_ids=tokens, labels=tokens).loss).backward()

    return backward


def backward_for_chosen_parameters(shard):
    first, second = shard(Net()), shard(Net())

    def backward(rank):
        loss = distance(second(first(rows(0, rank)).expand(-1, 5)))
        loss.backward(inputs=list(first.parameters()))

    return backward


def a_gradient_penalty(shard):
    model = shard(Net())

    def backward(rank):
        y = model(x := rows(0, rank).requires_grad_())
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        (distance(y) + slope.square().mean()).backward()

    return backward


def a_hook_that_masks_a_gradient(shard):
    model = Net()
    model.embed.weight.register_hook(lambda gradient: gradient.triu())
    shard(model)
    return lambda rank: distance(model(rows(0, rank))).backward()


def weights_after_a_step(habit, keeper=None):
    """With no keeper, one process does the work of both ranks."""
    models = {}

    def shard(model, units=(Block,)):
        models[f"model{len(models)}"] = model
        return keeper.shard(model, units) if keeper else model

    backward = seeded(lambda: habit(shard))
    for rank in [dist.get_rank()] if keeper else [0, 1]:
        backward(rank)
    parameters = [one for model in models.values() for one in model.parameters()]
    torch.optim.SGD(parameters, 0.2 if keeper else 0.1).step()
    if keeper:
        keeper.track(**models)
    return [keeper.state_dict(name) if keeper else models[name].state_dict() for name in models]


@pytest.mark.parametrize(
    ("habit", "strategies"),
    [
        (two_models_of_which_one_rank_skips_units, ["ddp", "zero 2", "full_shard"]),
        (two_forwards_with_frozen_recomputed_units, ["shard_grad_op", "full_shard"]),
        (a_list_that_units_append_to, ["full_shard"]),
        (prefix_tuning, ["shard_grad_op", "full_shard"]),
        (backward_for_chosen_parameters, ["ddp", "full_shard"]),
        (a_hook_that_masks_a_gradient, ["ddp", "full_shard"]),
        (a_gradient_penalty, ["ddp", "zero 1", "zero 2"]),
    ],
)
def test_a_habit_gives_the_weights_of_one_process(habit, strategies):
    def rank_main(rank):
        for strategy in strategies:
            with shardkeep.Keeper(config_for(strategy)) as keeper:
                weights = weights_after_a_step(habit, keeper)
            for actual, expected in zip(weights, weights_after_a_step(habit), strict=True):
                assert_matches(actual, expected)

    run(2, rank_main)


@pytest.mark.parametrize("strategy", ["ddp", "zero 1", "full_shard"])
def test_zero_grad_drops_what_was_added_up_and_a_replaced_gradient_is_clipped(strategy):
    def script(model, alone):
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        for holder in (model, optimizer):
            with contextlib.nullcontext() if alone else model.no_sync():
                loss_of(model, 7, alone).backward()
            holder.zero_grad()
            loss_of(model, 0, alone).backward()
            for parameter in model.parameters():
                parameter.grad = parameter.grad / 2
            assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
            optimizer.step()
        return model

    def rank_main(rank):
        with shardkeep.Keeper(config_for(strategy)) as keeper:
            keeper.track(model=script(keeper.shard(seeded(Net), [Block]), False))
            return keeper.state_dict("model")

    assert_matches(run(2, rank_main)[0], script(seeded(Net), True).state_dict())


def test_lbfgs_searches_one_line_on_all_ranks():
    def script(model, alone):
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

        def closure():
            optimizer.zero_grad()
            (loss := loss_of(model, 0, alone)).backward()
            return loss

        optimizer.step(closure)
        return model.state_dict()

    def rank_main(rank):
        with shardkeep.Keeper(config_for("ddp")) as keeper:
            return script(keeper.shard(seeded(Net)), False)

    for weights in run(2, rank_main):
        assert_matches(weights, script(seeded(Net), True))


def test_an_input_that_all_units_share_keeps_none_of_them_gathered():
    class Conditioned(nn.Linear):
        def forward(self, x, condition):
            return super().forward(x + condition).tanh()

    class Stack(nn.Sequential):
        def forward(self, x):
            condition = x * 2
            for layer in self:
                x = layer(x, condition)
            return x

    def rank_main(rank):
        with shardkeep.Keeper() as keeper:
            layers = (Conditioned(1024, 1024).requires_grad_(False) for _ in range(24))
            model = keeper.shard(Stack(*layers), [Conditioned])
            return peak_growth(model(torch.ones(1024, requires_grad=True)).sum().backward)

    assert max(run(2, rank_main)) < 48  # of 96 MiB


def test_habits_that_would_train_wrongly_are_refused():
    def swap(model, others):
        for parameter, other in zip(model.parameters(), others, strict=True):
            parameter.data, other.data = other.data, parameter.data

    def rank_main(rank):
        with shardkeep.Keeper() as keeper:
            model = keeper.shard(seeded(Net), [Block])
            before = loss_of(model, 0).item()
            averages = [torch.zeros_like(parameter) for parameter in model.parameters()]
            swap(model, averages)
            assert "new values with copy_()" in error_of(loss_of, model, 0)
            swap(model, averages)
            assert loss_of(model, 0).item() == before

            assert "use keeper.gather()" in error_of(copy.deepcopy, model)
            other = nn.Sequential(model.embed, nn.Linear(7, 1))
            assert "some of the weights of another" in error_of(keeper.shard, other)
            assert "needs weights that stay" in error_of(a_gradient_penalty(keeper.shard), rank)

            table = keeper.shard(nn.Embedding(3, 4, max_norm=0.1))
            assert "has changed weight in place" in error_of(table, torch.tensor([1]))
            model.head.bias.register_post_accumulate_grad_hook(print)
            assert "a hook that follows accumulation" in error_of(loss_of, model, 0)

            teacher, features = keeper.shard(Net().requires_grad_(False), [Block]), []
            teacher.blocks[1].up.register_forward_hook(lambda *call: features.append(call[2]))
            teacher(rows(0, rank).requires_grad_())
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                features[0].sum().backward()

    run(2, rank_main)


def test_a_model_that_is_let_go_is_freed_and_its_groups_serve_the_next():
    def rank_main(rank):
        counts = []
        with shardkeep.Keeper() as keeper:
            for _ in range(2):
                model = keeper.shard(Net(), [Block])
                loss_of(model, 0).backward()
                loss_of(model, 1)
                reference = weakref.ref(model)
                del model
                gc.collect()
                assert reference() is None
                counts.append(dist.get_pg_count())
        assert counts[0] == counts[1]

    run(2, rank_main)


def test_a_model_that_was_prepared_for_evaluation_is_sharded_for_training():
    """As Trainer does, if evaluate() comes before train()."""
    Path("shardkeep.toml").write_text('[strategy]\nname = "full_shard"\n')

    def rank_main(rank):
        accelerator = make_accelerator("ddp")
        model = accelerator.prepare_model(seeded(Net), evaluation_mode=True)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        accelerator.backward(loss_of(model, 0))
        optimizer.step()
        return accelerator.get_state_dict(model)

    twin = seeded(Net)
    loss_of(twin, 0, alone=True).backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()
    assert_matches(run(2, rank_main)[1], twin.state_dict())
