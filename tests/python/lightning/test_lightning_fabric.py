"""Fabric under each strategy, with the loops that scripts write around it."""

import gc
import weakref
from pathlib import Path

import lightning
import pytest
import torch
import torchmetrics
from torch import nn

import shardkeep.lightning
from importing import import_
from lightnings import (
    KINDS,
    assert_goes_on,
    assert_runs_as,
    loss_of,
    make_fabric,
    make_loader,
    make_net,
    make_optimizer,
    make_plain_loader,
    ranks_of,
)
from ranks import logged, run
from training import assert_near, assert_same
from variants import leaving_to_soak


class Script:
    def __init__(self, kind, make=shardkeep.lightning.Fabric, seed=0, loader=None, dropout=0.2):
        self.fabric = fabric = make_fabric(kind, make)
        fabric.seed_everything(seed, verbose=False)
        net = make_net(dropout=dropout)
        if kind.startswith("deepspeed"):
            self.net, self.optimizer = fabric.setup(net, make_optimizer(net.parameters()))
        else:
            self.net = fabric.setup_module(net)
            self.optimizer = fabric.setup_optimizers(make_optimizer(self.net.parameters()))
        assert_runs_as(kind, self.net._forward_module)
        self.loader = fabric.setup_dataloaders((loader or make_loader)(kind))
        self.scheduler = (
            torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.9) if kind[0] != "d" else None
        )
        self.state = {"net": self.net, "adam": self.optimizer, "pace": self.scheduler, "step": 0}
        self.losses = []

    def step(self, batch):
        loss = loss_of(self.net, batch)
        self.fabric.backward(loss)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.scheduler:
            self.scheduler.step()
        self.losses.append(loss.item())
        self.state["step"] += 1

    def train(self, steps=14, after_step=lambda step: None):
        while self.state["step"] < steps:
            for batch in self.loader:
                self.step(batch)
                after_step(self.state["step"])
                if self.state["step"] == steps:
                    break
        return self.losses


@pytest.mark.parametrize("kind", leaving_to_soak(KINDS, "fsdp2", "tp", "deepspeed 2"))
def test_it_trains_as_stock_and_resumes_exactly_from_saves_of_rank_zero(kind):
    def rank_main(rank):
        stock, ours = Script(kind, lightning.Fabric).train(), Script(kind)

        def save(step):
            if rank == 0 and step in (6, 8):
                ours.fabric.save(f"{step}.ckpt", ours.state | {"data": ours.loader, "note": "x"})

        assert ours.train(after_step=save) == stock
        for step in (6, 8):
            resumed = Script(kind, seed=5)
            resumed.state["data"] = resumed.loader
            assert resumed.fabric.load(f"{step}.ckpt", resumed.state) == {"note": "x"}
            assert_goes_on(resumed.train(), stock, 14 - step)
        assert logged == []

    run(ranks_of(kind), rank_main)


def train_plainly(kind, steps, path, out, make=shardkeep.lightning.Fabric):
    def rank_main(rank):
        script = Script(kind, make, 5 if path else 0, make_plain_loader, 0.0)
        script.scheduler = None
        script.state = {"net": script.net, "adam": script.optimizer, "step": 0}
        if make is not lightning.Fabric and path != "imported":
            script.state["data"] = script.loader
        if path:
            script.fabric.load(path, script.state)
        script.train(steps)
        script.fabric.save(out, script.state)
        return len(script.losses)

    return rank_main


@pytest.mark.variant
def test_a_run_goes_on_through_other_strategies_and_world_sizes():
    run(1, train_plainly("single", 8, None, "twin"))
    path = None
    for index, (kind, ranks) in enumerate(
        [("fsdp", 2), ("deepspeed 3", 4), ("tp", 2), ("single", 1)]
    ):
        assert run(ranks, train_plainly(kind, 2 * index + 2, path, "last"))[0] == 2
        path = "last"
    assert_near(torch.load("last")["net"], torch.load("twin")["net"])


STOCK = ["single", "fsdp sharded", "tp", "deepspeed 2"]


@pytest.mark.parametrize("kind", leaving_to_soak(STOCK, "tp"))
def test_a_stock_checkpoint_loads_as_it_is_and_imported(kind):
    run(1, train_plainly("single", 8, None, "twin"))
    run(ranks_of(kind), train_plainly(kind, 6, None, "stock.ckpt", lightning.Fabric))
    assert import_("stock.ckpt", "imported")["step"] == 6
    assert run(2, train_plainly("fsdp", 8, "imported", "moved"))[0] == 2
    assert_near(torch.load("moved")["net"], torch.load("twin")["net"])

    def rank_main(rank):
        script = Script(kind, seed=5)
        state = {"net": script.net, "adam": script.optimizer, "step": 0}
        script.fabric.load("stock.ckpt", state)
        script.fabric.save("again", state)

    run(ranks_of(kind), rank_main)
    assert_same(torch.load("again")["net"], torch.load("imported")["model"])
    assert torch.load("again")["step"] == 6


@pytest.mark.parametrize("workers", leaving_to_soak([0, 2], 2))
def test_a_loader_that_is_not_in_the_state_is_the_scripts_to_skip(workers):
    def make(seed):
        return Script("ddp", seed=seed, loader=lambda kind: make_loader(kind, num_workers=workers))

    def train(script, saves=False):
        for epoch in range(script.state["step"] // 6, 3):
            for index, batch in enumerate(script.loader, 6 * epoch):
                if index >= script.state["step"]:
                    script.step(batch)
                if saves and index == 8:
                    script.fabric.save("within", script.state)
            if saves and epoch == 1 and script.fabric.is_global_zero:
                script.fabric.save("between", script.state)
        return script.losses

    def rank_main(rank):
        whole = train(make(0), saves=True)
        for path, count in (("within", 9), ("between", 6)):
            script = make(5)
            script.fabric.load(path, script.state)
            assert_goes_on(train(script), whole, count)
        assert logged == []
        script.fabric.load("within", script.state)
        script.train(11)
        assert "trains again on batches" in logged.pop()

    run(2, rank_main)


@pytest.mark.parametrize("is_alone", [False, True])
def test_a_metric_in_the_state_goes_on_or_the_save_warns(is_alone):
    def rank_main(rank):
        def train(path):
            script, total = Script("ddp", seed=5 if path else 0), torchmetrics.SumMetric()
            script.state |= {"data": script.loader, "total": total}

            def after_step(step):
                total.update(script.losses[-1])
                if step == 3 and not (is_alone and rank):
                    script.fabric.save("saved", script.state)

            if path:
                script.fabric.load(path, script.state)
            script.train(5, after_step)
            return total.compute().item()

        return train(None) == train("saved"), logged

    is_exact, said = run(2, rank_main)[0]
    assert (is_exact, ["mark()" in one for one in said]) == (not is_alone, [True] * is_alone)


def test_the_loss_scale_is_restored():
    def rank_main(rank):
        scalers = [torch.amp.GradScaler("cpu", scale) for scale in (4.0, 64.0)]
        for scaler, call in zip(scalers, ("save", "load"), strict=True):
            precision = lightning.fabric.plugins.MixedPrecision("16-mixed", "cpu", scaler)
            fabric, net = (
                shardkeep.lightning.Fabric(accelerator="cpu", plugins=precision),
                make_net(),
            )
            net, optimizer = fabric.setup(net, make_optimizer(net.parameters()))
            getattr(fabric, call)("saved", {"net": net, "adam": optimizer})
        assert scalers[1].get_scale() == 4

    run(1, rank_main)


@pytest.mark.parametrize("kind", leaving_to_soak(["ddp", "fsdp", "fsdp synced", "fsdp2"], "fsdp2"))
def test_gradients_that_have_accumulated_are_kept_or_the_load_warns(kind):
    def rank_main(rank):
        weights = []
        for seed in (0, 5):
            script, batch = Script(kind, seed=seed), torch.full((4, 5), 1.0 + rank)
            if seed:
                script.fabric.load("saved", script.state)
            else:
                with script.fabric.no_backward_sync(script.net, "synced" not in kind):
                    script.fabric.backward(loss_of(script.net, -batch))
                script.fabric.save("saved", script.state)
            script.step(batch)
            weights.append(script.fabric.keeper.state_dict("model"))
        if kind != "fsdp2":
            assert_same(*weights)
        assert ["will lack those gradients" in one for one in logged] == [True] * (kind == "fsdp2")

    run(2, rank_main)


@pytest.mark.parametrize("kind", ["single", "fsdp"])
def test_a_filter_strictness_and_raw_weights(kind):
    def rank_main(rank):
        script, other = Script(kind), Script(kind, seed=5)
        only_head = {"net": lambda key, _: key.startswith("3.")}
        script.fabric.save("head", {"net": script.net}, only_head)
        script.fabric.save("whole", {"net": script.net})
        saved, before = torch.load("whole")["net"], other.fabric.keeper.state_dict("model")
        assert list(script.fabric.load("head")["net"]) == ["3.weight", "3.bias"]
        with pytest.raises(KeyError, match="has no entry for"):
            other.fabric.load("head", other.state)
        with pytest.raises(RuntimeError, match="Missing key"):
            other.fabric.load("head", {"net": other.net})
        other.fabric.load("head", other.state, strict=False)
        expected = before | {key: saved[key] for key in ("3.weight", "3.bias")}
        assert_same(other.fabric.keeper.state_dict("model"), expected)
        script.fabric.save("raw", saved)
        other.fabric.load_raw("raw", other.net)
        assert_same(other.fabric.keeper.state_dict("model"), saved)

    run(ranks_of(kind), rank_main)


def test_objects_go_by_their_keys_however_they_were_set_up():
    def set_up(fabric, *widths):
        nets = {width: nn.Linear(5, width) for width in widths}
        pairs = {
            key: fabric.setup(net, make_optimizer(net.parameters())) for key, net in nets.items()
        }
        return {
            f"{kind}{key}": one
            for key, pair in pairs.items()
            for kind, one in zip("no", pair, strict=True)
        }

    def rank_main(rank):
        state = set_up(fabric := make_fabric("ddp"), 1, 2) | {"average": nn.Linear(5, 2)}
        for key in "12":
            fabric.backward(state[f"n{key}"](torch.ones(5)).sum())
            state[f"o{key}"].step()
        fabric.save("saved", state)
        other = set_up(fabric := make_fabric("ddp"), 2, 1)
        bare = nn.Linear(5, 2)
        unprepared = {"n2": bare, "o2": make_optimizer(bare.parameters())}
        for loaded in (other, unprepared):
            fabric.load("saved", loaded)
            assert_same(loaded["n2"].state_dict(), state["n2"].state_dict())
            assert_same(*(one["o2"].state_dict()["state"][0] for one in (loaded, state)))

    run(2, rank_main)


def test_a_sweep_does_not_keep_its_earlier_models():
    def rank_main(rank):
        fabric, weights = make_fabric("single"), []
        for _ in range(3):
            net = make_net()
            weights.append(weakref.ref(net[0].weight))
            net, optimizer = fabric.setup(net, make_optimizer(net.parameters()))
            fabric.save("saved", {"net": net, "adam": optimizer})
        gc.collect()
        assert weights[0]() is None

    run(1, rank_main)


def test_automatic_saves_have_the_state_that_the_script_last_gave():
    def rank_main(rank):
        script = Script("single")
        script.state["data"] = script.loader
        script.fabric.save("first", script.state)
        whole = script.train()
        resumed = Script("single", seed=5)
        resumed.state["data"] = resumed.loader
        resumed.fabric.load("auto", resumed.state)
        assert_goes_on(resumed.train(), whole, 4)

    Path("shardkeep.toml").write_text('[checkpoint]\ndir = "auto"\nevery_steps = 5\n')
    run(1, rank_main)
