"""What a resume owes to metrics, and to the callbacks whose turn came after the save."""

import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC, BinaryF1Score

from lightnings import Regression, Saver, alone, check_resumes, fit
from ranks import logged, names_in
from variants import leaving_to_soak

ENDS = "on_train_batch_end", "on_validation_end", "on_train_epoch_end"
CALLERS = [("single", False), ("ddp", True), ("fsdp", False)]


class Measured(Regression):
    def __init__(self, **options):
        super().__init__(**options)
        self.scores = torchmetrics.MetricCollection([BinaryAccuracy(), BinaryF1Score()])
        self.area, self.best = BinaryAUROC(), torchmetrics.MinMetric()
        self.smooth, self.held_out = torchmetrics.RunningMean(4), torchmetrics.MeanMetric()

    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        for metric in (self.scores, self.area):
            metric.update(batch[:, 0].sigmoid(), (batch.sum(1) > 0).long())
        self.log_dict({**self.scores, "area": self.area}, on_step=False, on_epoch=True)
        self.smooth.update(loss.detach())
        return loss

    def validation_step(self, batch, index):
        self.held_out.update(self.net(batch))
        self.log("held out", self.held_out)

    def on_train_epoch_end(self):
        self.best.update(-self.smooth.compute())
        scores = {key: one.item() for key, one in self.trainer.callback_metrics.items()}
        self.history.append((scores, self.best.compute().item()))


class Measuring(Callback):
    def __init__(self):
        self.total = torchmetrics.SumMetric()

    def on_train_batch_start(self, trainer, module, batch, index):
        self.total.update(batch.sum())


@pytest.mark.parametrize(("kind", "is_alone"), CALLERS)
def test_metrics_that_are_not_persistent_go_on(kind, is_alone):
    def train(path, callbacks):
        model, measuring = Measured(seed=5 if path else 0), Measuring()
        fit(kind, model, path, callbacks=[measuring, *callbacks], max_epochs=3)
        return model.history, measuring.total.compute().item()

    check_resumes(kind, train, lambda: Saver(*ENDS, alone=is_alone), 4, "saved/0[2567]*")


class Tally(Callback):
    """Each of its hooks draws, and leaves a trace in its state."""

    def __init__(self, name):
        self.name, self.traces = name, []

    state_key = property(lambda self: self.name)

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        sums = (
            trainer.strategy.reduce(outputs["loss"] + batch.sum())
            if self.name == "after"
            else torch.ones(())
        )
        self.traces.append((index, sums.item(), torch.rand(()).item()))

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.traces.append(torch.rand(()).item())

    on_train_epoch_end = on_validation_end

    def state_dict(self):
        return {"traces": self.traces}

    def load_state_dict(self, state):
        self.traces = state["traces"]


class Decaying(Regression):
    def on_train_batch_end(self, *_):
        torch.rand(())

    on_validation_end = on_train_epoch_end = on_train_batch_end


@pytest.mark.parametrize(("kind", "is_alone"), CALLERS)
def test_those_after_the_callback_that_saves_get_their_turns(kind, is_alone):
    def train(path, callbacks):
        model, tallies = Decaying(seed=5 if path else 0), [Tally("before"), Tally("after")]
        trainer = fit(
            kind, model, path, callbacks=[tallies[0], *callbacks, tallies[1]], max_epochs=3
        )
        return model.history, [one.traces for one in tallies if trainer.is_global_zero]

    check_resumes(kind, train, lambda: Saver(*ENDS, alone=is_alone), 4, "saved/0[2567]*")


@pytest.mark.parametrize("at_epoch_end", leaving_to_soak([False, True], True))
@alone
def test_a_second_model_checkpoint_saves_what_the_first_came_before(at_epoch_end):
    def train(path, folder):
        options = {"save_top_k": -1, "save_on_train_epoch_end": at_epoch_end}
        first = ModelCheckpoint("first", "{epoch}", **options)
        second = ModelCheckpoint(folder, "{epoch}", "val", **options)
        fit("single", None, path, callbacks=[first, second])

    train(None, "whole")
    train("first/epoch=0.ckpt", "resumed")
    assert names_in("resumed") == names_in("whole") == ["epoch=0.ckpt", "epoch=1.ckpt"]


class Timing(Callback):
    def on_train_batch_start(self, trainer, *_):
        self.start = trainer.global_step

    def on_train_batch_end(self, trainer, *_):
        self.took = trainer.global_step - self.start

    def state_dict(self):
        return {"is": "there"}


@alone
def test_a_turn_that_cannot_be_made_up_for_or_comes_twice_is_warned_of():
    whole = fit("single", callbacks=[Saver("on_train_batch_end", "on_before_backward"), Timing()])
    for name in ("00-on_before_backward", "01-on_train_batch_end"):
        resumed = fit("single", path=f"saved/{name}.ckpt", callbacks=[Timing()])
        assert resumed.lightning_module.history[-1] == whole.lightning_module.history[-1]
    twice, missed = logged
    assert "Timing may count it twice" in twice
    assert "before Timing had its on_train_batch_end" in missed


class Collecting(Regression):
    def on_train_epoch_end(self):
        self.mean = sum(one[3] for one in self.history) / len(self.history)


@alone
def test_an_end_of_an_epoch_that_has_no_batches_to_go_by_does_not_stop_the_run():
    fit(
        "single",
        Collecting(),
        callbacks=[ModelCheckpoint("run", "{step}", every_n_train_steps=6, save_top_k=-1)],
    )
    assert fit("single", Collecting(), "run/step=6.ckpt").global_step == 12
    assert [
        "on_train_epoch_end, which cannot be made up for (ZeroDiv" in one for one in logged
    ] == [True]
