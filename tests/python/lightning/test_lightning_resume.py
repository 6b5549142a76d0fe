"""A resume from each place in the loop must repeat the run that was never interrupted."""

import functools
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import (
    Callback,
    EarlyStopping,
    GradientAccumulationScheduler,
    ModelCheckpoint,
)
from torch.utils.data import DataLoader, IterableDataset, Sampler
from torchdata.stateful_dataloader import StatefulDataLoader

import shardkeep
from lightnings import (
    Regression,
    Samples,
    Saver,
    assert_goes_on,
    check_resumes,
    fit,
    history_of,
    make_loader,
    make_optimizer,
)
from ranks import logged, run
from variants import leaving_to_soak

HOOKS = [
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_before_backward",
    "on_train_batch_end",
    "on_validation_epoch_end",
    "on_train_epoch_end",
]


class OnPlateau(Regression):
    """Its learning rate follows from every epoch's metric."""

    def __init__(self, monitor="val", **options):
        super().__init__(**options)
        self.monitor = monitor

    def on_train_epoch_end(self):
        self.history.append(self.trainer.callback_metrics["train"].item())

    def configure_optimizers(self):
        optimizer = make_optimizer(self.parameters())
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
        return [optimizer], [{"scheduler": scheduler, "monitor": self.monitor}]


def train_on_plateau(kind, monitor="val", **options):
    def train(path, callbacks):
        stopping = EarlyStopping("val", patience=99, mode="max")
        model = OnPlateau(monitor, seed=5 if path else 0)
        trainer = fit(kind, model, path, callbacks=[stopping, *callbacks], max_epochs=3, **options)
        return history_of(trainer), stopping.wait_count, trainer.global_step, trainer.current_epoch

    return train


@pytest.mark.parametrize(
    ("kind", "alone"), [("single", False), pytest.param("ddp", True, marks=pytest.mark.variant)]
)
def test_a_save_in_any_hook(kind, alone):
    train = train_on_plateau(kind, val_check_interval=3)
    check_resumes(kind, train, lambda: Saver(*HOOKS, alone=alone), 22)


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"every_n_train_steps": 3}, 5),
        ({"save_on_train_epoch_end": True}, 2),
        ({"save_on_train_epoch_end": False}, 2),
    ],
)
@pytest.mark.parametrize("monitor", leaving_to_soak(["val", "train"], "val"))
def test_a_save_of_model_checkpoint(options, count, monitor):
    saver = functools.partial(ModelCheckpoint, "saved", "{step}", save_top_k=-1, **options)
    train = train_on_plateau("single", monitor)
    check_resumes("single", train, saver, count, "saved/step=*[!8].ckpt")


class Stream(IterableDataset):
    def __iter__(self):
        samples = Samples(0.1, 16)
        return (samples[index] for index in torch.randperm(len(samples)))


class Turning(Sampler):
    """It counts its own passes."""

    def __init__(self):
        self.passes = 0

    def __len__(self):
        return 48

    def __iter__(self):
        self.passes += 1
        yield from torch.arange(48).roll(5 * self.passes).tolist()


def seeded_generator():
    return torch.Generator().manual_seed(3)


LOADERS = {
    "workers": lambda: make_loader(num_workers=2),
    "persistent workers": lambda: make_loader(num_workers=2, persistent_workers=True),
    "own generator": lambda: make_loader(generator=seeded_generator()),
    "own sampler": lambda: make_loader(shuffle=None, sampler=Turning()),
    "stream": lambda: DataLoader(Stream(), 3),
    "stream in workers": lambda: DataLoader(Stream(), 6, num_workers=2, persistent_workers=True),
    "stateful": lambda: StatefulDataLoader(Samples(0.1), 8, shuffle=True),
    "stateful with workers": lambda: StatefulDataLoader(Samples(0.1), 8, True, num_workers=2),
    "several": lambda: [make_loader(), DataLoader(Samples(0.1, 16), 4, shuffle=True)],
    "no DataLoader": lambda: Samples().rows.view(6, 8, 5),
}


@pytest.mark.parametrize(
    "name", leaving_to_soak(LOADERS, "workers", "stream in workers", "stateful with workers")
)
def test_the_data_goes_on(name):
    def train(path, callbacks):
        options = {"callbacks": callbacks, "max_epochs": 3, "validates": False}
        return (history_of(fit("single", None, path, lambda _: LOADERS[name](), **options)),)

    check_resumes("single", train, lambda: Saver("on_train_batch_end", "on_train_epoch_end"), 7)


class Reloading(Regression):
    def train_dataloader(self):
        return make_loader(noise=torch.rand(()).item() / 1e9, num_workers=1)

    def val_dataloader(self):
        return make_loader(shuffle=False, num_workers=1, persistent_workers=True)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param(lambda: {"reload_dataloaders_every_n_epochs": 2}, id="reload"),
        pytest.param(lambda: {"limit_train_batches": 3, "max_steps": 99}, id="limit"),
        pytest.param(
            lambda: {"callbacks": [GradientAccumulationScheduler({1: 3})]}, id="accumulation"
        ),
    ],
)
def test_settings_that_change_the_loop(options):
    def train(path, callbacks):
        given = options() | {"max_epochs": 3, "validates": False}
        given["callbacks"] = [*given.get("callbacks", ()), *callbacks]
        model = Reloading(seed=5 if path else 0)
        return (history_of(fit("single", model, path, lambda _: None, **given)),)

    saver = functools.partial(Saver, "on_train_batch_end", "on_train_epoch_end")
    check_resumes("single", train, saver, 2, "saved/0[13]*")


class Averaging(Regression):
    def __init__(self, **options):
        super().__init__(**options)
        self.register_buffer("average", torch.zeros(()))

    def on_train_batch_end(self, outputs, batch, index):
        self.average.lerp_(outputs["loss"], 0.5)


def test_model_checkpoint_saves_after_the_modules_own_end_of_the_batch():
    def train(path, callbacks):
        trainer = fit("single", Averaging(), path, callbacks=callbacks)
        return history_of(trainer), trainer.lightning_module.average.item()

    check_resumes("single", train, lambda: ModelCheckpoint("saved", every_n_train_steps=11), 1)


class Adversaries(Regression):
    def __init__(self, **options):
        super().__init__(**options)
        self.critic, self.automatic_optimization = torch.nn.Linear(1, 1), False

    def training_step(self, batch, index):
        for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
            self.toggle_optimizer(optimizer)
            loss = sign * self.critic(self.net(batch + torch.randn_like(batch))).tanh().mean()
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
            self.untoggle_optimizer(optimizer)
            self.history.append(loss.item())
        if self.global_step == 16 and not self.trainer.ckpt_path:
            self.trainer.save_checkpoint("saved/within.ckpt")

    def configure_optimizers(self):
        return [make_optimizer(one.parameters()) for one in (self.net, self.critic)]


@pytest.mark.parametrize("kind", ["single", "ddp unused"])
def test_manual_optimization_with_two_optimizers(kind):
    def train(path, callbacks):
        return (
            history_of(fit(kind, Adversaries(seed=5 if path else 0), path, callbacks=callbacks)),
        )

    check_resumes(kind, train, lambda: Saver("on_train_epoch_end", epochs=[0]), 2)


def test_a_run_that_max_steps_has_ended_goes_on_within_that_epoch():
    def rank_main(rank):
        whole = history_of(fit("single"))
        fit("single", max_steps=4, callbacks=[ModelCheckpoint("run", save_last=True)])
        assert_goes_on(history_of(fit("single", path="run/last.ckpt")), whole, 8)

    run(1, rank_main)


def test_a_save_within_a_batch_warns_of_buffers():
    def rank_main(rank):
        whole = history_of(fit("single", Averaging(), callbacks=[Saver("on_before_backward")]))
        resumed = fit("single", Averaging(), "saved/02-on_before_backward.ckpt")
        assert_goes_on(history_of(resumed), whole, 4)
        assert "saved within a batch" in logged[0]

    run(1, rank_main)


def test_a_trainer_that_had_nothing_left_to_do_can_be_given_more():
    def rank_main(rank):
        fit("single").save_checkpoint("saved.ckpt")
        loader = make_loader()
        trainer = fit("single", path="saved.ckpt", loader=lambda _: loader, validates=False)
        assert history_of(trainer) == []
        trainer.fit_loop.max_epochs = 3
        trainer.fit(trainer.model, loader)
        assert trainer.global_step == 18

    run(1, rank_main)


def test_other_data_gets_no_position():
    def rank_main(rank):
        fit("single", max_steps=4).save_checkpoint("saved.ckpt")
        rows, model = Samples(length=56), Regression(dropout=0.0)
        model.on_train_batch_start = lambda batch, index: model.history.append(batch)
        fit("single", model, "saved.ckpt", lambda _: DataLoader(rows, 8), max_epochs=1)
        assert model.history[0].equal(rows.rows[:8])
        assert "so that position is not used" in logged[0]

    run(1, rank_main)


def test_the_configuration_saves_by_itself_and_the_runs_directory_resumes():
    def rank_main(rank):
        whole = history_of(fit("ddp"))
        assert_goes_on(history_of(fit("ddp", path="auto")), whole, 2)

    Path("shardkeep.toml").write_text('[checkpoint]\ndir = "auto"\nevery_steps = 5\n')
    run(2, rank_main)


class Terminating(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 3:
            signal.raise_signal(signal.SIGTERM)


def test_a_signal_saves_though_lightning_has_a_handler_of_its_own():
    def stop(rank):
        with pytest.raises(shardkeep.Preempted):
            fit("single", callbacks=[Terminating()], max_epochs=50)

    def resume(rank):
        options = {"max_epochs": -1, "max_steps": torch.load("auto")["global_step"] + 3}
        resumed = fit("single", path="auto", **options)
        assert_goes_on(history_of(resumed), history_of(fit("single", **options)), 3)

    Path("shardkeep.toml").write_text('[checkpoint]\ndir = "auto"\nsave_on_signal = true\n')
    run(1, stop)
    run(1, resume)
