"""A Trainer under each strategy: beside the stock run, resumed, and on another layout."""

from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint

import shardkeep
from ages import IS_NEWEST
from importing import import_
from lightnings import (
    KINDS,
    Regression,
    Samples,
    assert_goes_on,
    assert_runs_as,
    fit,
    history_of,
    loss_of,
    make_loader,
    make_plain_loader,
    make_trainer,
    ranks_of,
)
from ranks import logged, manifest_of, run
from training import assert_near, assert_same
from variants import leaving_to_soak


class SaveOnRankZero(Callback):
    def __init__(self, kind):
        self.kind = kind

    def on_train_batch_end(self, trainer, *_):
        assert_runs_as(self.kind, trainer.model)
        if trainer.global_step == 8 and trainer.is_global_zero:
            trainer.save_checkpoint("lone.ckpt")


def weights_in(path):
    return torch.load(path)["state_dict"]


@pytest.mark.parametrize(
    "kind",
    leaving_to_soak([*KINDS, "deepspeed 2 bf16"], "fsdp2", "deepspeed 2", "deepspeed 2 bf16"),
)
def test_it_trains_as_stock_and_resumes_exactly_from_a_save_of_rank_zero(kind):
    def first(rank):
        stock = fit(kind, make=lightning.Trainer)
        if kind == "fsdp" and not IS_NEWEST:  # whose full state dict crashes on a CPU
            Path("stock.ckpt").touch()
        else:
            stock.save_checkpoint("stock.ckpt")
        ours = fit(kind, callbacks=[SaveOnRankZero(kind), ModelCheckpoint("run")])
        assert history_of(ours) == history_of(stock)
        return history_of(ours), logged

    def second(rank):
        trainer = fit(kind, path="lone.ckpt")
        if rank == 0:
            trainer.save_checkpoint("end.ckpt")
        return history_of(trainer), logged

    ranks = ranks_of(kind)
    for (whole, said), (resumed, said_later) in zip(
        run(ranks, first), run(ranks, second), strict=True
    ):
        assert_goes_on(resumed, whole, 4)
        assert said == said_later == []
    assert_same(weights_in("end.ckpt"), weights_in("run/epoch=1-step=12.ckpt"))
    assert Path("lone.ckpt").is_file() == Path("stock.ckpt").is_file()
    assert manifest_of("lone.ckpt")["ranks"] == ranks


def train_plainly(kind, out, path=None, **options):
    def rank_main(rank):
        model = Regression(dropout=0.0, seed=5 if path else 0)
        trainer = fit(kind, model, path, make_plain_loader, **options)
        trainer.save_checkpoint(out)
        return history_of(trainer)

    return rank_main


def test_a_run_goes_on_through_every_strategy_and_other_world_sizes():
    layouts = ["single 1", "fsdp 2", "deepspeed 3 2", "tp 2", "ddp 4", "fsdp2 2", "deepspeed 2 2"]
    run(1, train_plainly("single", "twin.ckpt", max_epochs=3, max_steps=14))
    path = None
    for index, layout in enumerate(layouts, 1):
        kind, _, ranks = layout.rpartition(" ")
        steps = {"max_epochs": 3, "max_steps": 2 * index}
        history = run(int(ranks), train_plainly(kind, f"{index}.ckpt", path, **steps))[0]
        steps = (2 * index - 2, 2 * index - 1)
        assert [one[:3] for one in history] == [(*divmod(step, 6), step) for step in steps]
        path = f"{index}.ckpt"
    assert_near(weights_in(path), weights_in("twin.ckpt"))


@pytest.mark.parametrize(
    "kind", leaving_to_soak(KINDS[1:], "fsdp2", "tp", "deepspeed 2", "deepspeed 3")
)
def test_the_best_checkpoint_is_tested_and_opens_in_one_process(kind):
    def rank_main(rank):
        best = ModelCheckpoint("run", "{epoch}", monitor="val", mode="max")
        trainer = fit(kind, callbacks=[best])
        loader = make_loader(kind, 0.0, False)
        fresh = make_trainer(kind).test(Regression(seed=5), loader, best.best_model_path, False)
        again = trainer.test(None, loader, "best", False)
        return fresh[0]["test"], again[0]["test"], best.best_model_score.item()

    fresh, again, score = run(2, rank_main)[0]
    model = Regression.load_from_checkpoint("run/epoch=0.ckpt")
    alone = run(
        1, lambda _: make_trainer("single").test(model, make_loader(noise=0.0), verbose=False)
    )
    assert [fresh, again, alone[0][0]["test"]] == pytest.approx([score] * 3, rel=1e-5)


@pytest.mark.parametrize("kind", leaving_to_soak(["fsdp", "fsdp whole"], "fsdp whole"))
def test_fsdp_validates_and_trains_again_after_a_fit(kind):
    def rank_main(rank):
        model, loader, scores = Regression(dropout=0.0), make_loader(kind, 0.0, False), []
        for _ in range(2):
            trainer = fit(kind, model, None, make_plain_loader, max_epochs=1)
            scores.append(trainer.callback_metrics["val"].item())
            assert trainer.validate(model, loader, verbose=False) == [{"val": scores[-1]}]
        trainer.save_checkpoint("again.ckpt")
        return scores

    first, second = run(2, rank_main)[0]
    model = Regression.load_from_checkpoint("again.ckpt")
    assert loss_of(model.net, Samples().rows).item() == pytest.approx(second, rel=1e-5)
    assert second < first


STOCK = ["single", "ddp", "fsdp sharded", "fsdp2", "tp", "deepspeed 2", "deepspeed 3"]


@pytest.mark.parametrize("kind", leaving_to_soak(STOCK, "ddp", "fsdp2", "tp", "deepspeed 2"))
def test_a_stock_checkpoint_resumes_as_it_is_and_imported_on_another_strategy(kind):
    ranks, other = ranks_of(kind), "ddp" if "fsdp" in kind else "fsdp"
    run(ranks, train_plainly(kind, "stock.ckpt", make=lightning.Trainer, max_epochs=1))
    report = import_("stock.ckpt", "imported.ckpt")
    assert (report["step"], report["warnings"]) == (6, [])
    was_file = Path("stock.ckpt").is_file()
    assert Path("imported.ckpt").is_file() == was_file
    run(1, train_plainly("single", "twin.ckpt"))
    run(2, train_plainly(other, "moved.ckpt", "imported.ckpt"))
    # The save replaces the stock file or folder.
    history = run(ranks, train_plainly(kind, "stock.ckpt", "stock.ckpt"))[0]
    assert [one[2] for one in history] == list(range(6, 12))
    for path in ("moved.ckpt", "stock.ckpt"):
        assert_near(weights_in(path), weights_in("twin.ckpt"))
    assert len(list(Path().glob("stock*"))) == 1
    assert not list(Path("stock.ckpt").rglob("*.pt"))
    assert (Path("stock.ckpt").is_file(), manifest_of("stock.ckpt")["step"]) == (was_file, 12)
    assert Regression.load_from_checkpoint("imported.ckpt").hparams.dropout == 0
    assert "model/net.0.weight" in shardkeep.read("imported.ckpt")
