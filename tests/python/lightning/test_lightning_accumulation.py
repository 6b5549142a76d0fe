"""A save between two optimizer steps, whose gradients a resume restores or computes again."""

import os
import shutil

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from lightnings import (
    Regression,
    Samples,
    Saver,
    check_resumes,
    fit,
    history_of,
    make_loader,
    make_plain_loader,
)
from ranks import logged, run
from variants import leaving_to_soak

# An epoch has six batches, so DeepSpeed's steps fall across their ends.
ACCUMULATING = {"accumulate_grad_batches": 4, "val_check_interval": 3, "max_epochs": 3}


class Counting(Regression):
    """Each batch leaves a trace in a buffer and in an attribute."""

    def __init__(self, **options):
        super().__init__(**options)
        self.register_buffer("batches", torch.zeros(()))
        self.samples = 0

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch + torch.randn_like(batch) / 10 if self.hparams.dropout else batch

    def training_step(self, batch, index):
        self.batches += 1
        self.samples += len(batch)
        return super().training_step(batch, index)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["samples"] = self.samples

    def on_load_checkpoint(self, checkpoint):
        self.samples = checkpoint["samples"]


def train_counting(kind, loader=make_loader):
    def train(path, callbacks):
        model = Counting(seed=5 if path else 0)
        trainer = fit(kind, model, path, loader, callbacks=callbacks, **ACCUMULATING)
        batches = trainer.strategy.broadcast(model.batches.item())
        return model.history, model.samples, batches, trainer.callback_metrics["train"].item()

    return train


SOAKED = "ddp", "fsdp2", "tp", "deepspeed 1", "deepspeed 3", "deepspeed 2 bf16"


@pytest.mark.parametrize(
    "kind", leaving_to_soak(["single", "fsdp", "deepspeed 2", *SOAKED], *SOAKED)
)
def test_a_save_of_all_ranks(kind):
    hooks = "on_validation_end", "on_train_batch_start", "on_train_epoch_end"
    pattern, count = ("saved/*", 9) if kind == "single" else ("saved/0[238]*", 3)
    check_resumes(
        kind,
        train_counting(kind),
        lambda: Saver(*hooks, epochs=[0] if kind == "single" else [0, 1]),
        count,
        pattern,
    )


@pytest.mark.parametrize(
    "kind", leaving_to_soak(["ddp", "fsdp", "deepspeed 3"], "fsdp", "deepspeed 3")
)
def test_a_save_of_rank_zero_alone(kind):
    train = train_counting(kind, lambda kind: make_loader(kind, num_workers=2 * (kind == "fsdp")))
    check_resumes(kind, train, lambda: Saver("on_train_batch_end", alone=True), 3, "saved/0[024]*")


def test_batches_that_are_computed_again_make_no_saves():
    def rank_main(rank):
        fit("single", callbacks=[Saver("on_after_backward")], **ACCUMULATING)
        os.rename("saved/02-on_after_backward.ckpt", "kept")
        shutil.rmtree("saved")
        fit("single", path="kept", callbacks=[Saver("on_after_backward")], **ACCUMULATING)
        assert len(os.listdir("saved")) == 4

    run(1, rank_main)


def test_a_save_after_a_backward():
    def train(path, callbacks):
        return (history_of(fit("single", None, path, callbacks=callbacks, **ACCUMULATING)),)

    check_resumes("single", train, lambda: Saver("on_after_backward"), 6)


@pytest.mark.parametrize(("kind", "ranks"), [("single", 1), ("fsdp", 4)])
def test_another_strategy_and_world_size(kind, ranks):
    def train(kind, path=None, *callbacks):
        model = Counting(dropout=0.0, seed=5 if path else 0)
        trainer = fit(kind, model, path, make_plain_loader, callbacks=[*callbacks], **ACCUMULATING)
        return model.history[0][:2], trainer.callback_metrics["val"].item(), logged

    _, score, _ = run(2, lambda _: train("ddp", None, Saver("on_validation_end")))[0]
    start, resumed, said = run(ranks, lambda _: train(kind, "saved/00-on_validation_end.ckpt"))[0]
    assert (start, resumed) == ((1, 3), pytest.approx(score, rel=1e-4))
    assert ["the RNG state and the epoch's metrics" in one for one in said] == [True]


@pytest.mark.parametrize("make", [DataLoader, StatefulDataLoader])
def test_another_batch_size_goes_back_to_the_last_step_or_warns(make):
    def train(path, size, *callbacks):
        return fit(
            "single",
            None,
            path,
            lambda _: make(Samples(), size),
            callbacks=[*callbacks],
            **ACCUMULATING,
        )

    def rank_main(rank):
        train(None, 8, Saver("on_train_batch_end"))
        assert history_of(train("saved/04-on_train_batch_end.ckpt", 2))[0][:2] == (1, 16)
        assert ["will lack those gradients" in one for one in logged] == [True] * (
            make is not DataLoader
        )

    run(1, rank_main)


class Drifting(Regression):
    """What a batch gives depends on those before it."""

    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.zeros(()))

    def training_step(self, batch, index):
        self.shift += 1
        return super().training_step(batch + self.shift, index)


def test_batches_that_do_not_come_out_as_before_are_warned_of():
    def rank_main(rank):
        fit("single", Drifting(), callbacks=[Saver("on_after_backward")], **ACCUMULATING)
        fit("single", Drifting(), "saved/02-on_after_backward.ckpt", **ACCUMULATING)
        assert "now give other losses" in logged[-1]

    run(1, rank_main)
