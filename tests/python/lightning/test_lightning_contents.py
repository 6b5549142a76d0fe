"""What a Trainer's checkpoint holds, and what hooks, callbacks and other code make of it."""

import argparse
import copy
import functools
import os
import shutil
import zipfile
from pathlib import Path

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    BatchSizeFinder,
    LearningRateFinder,
    ModelCheckpoint,
    ModelPruning,
    StochasticWeightAveraging,
)
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader

import shardkeep
from ages import find, is_older, marking, needs
from lightnings import (
    Regression,
    Samples,
    alone,
    assert_goes_on,
    fit,
    history_of,
    make_loader,
    make_optimizer,
    make_plain_loader,
    make_trainer,
    ranks_of,
    settings_for,
)
from ranks import error_of, logged, manifest_of, names_in, run
from training import assert_same
from variants import leaving_to_soak


def tensors_in(path):
    return {one["name"] for one in manifest_of(path)["tensors"]}


@alone
def test_torch_load_gives_the_stock_dict_from_which_stock_lightning_resumes():
    for name, make in (("stock", lightning.Trainer), ("ours", shardkeep.lightning.Trainer)):
        saver = ModelCheckpoint("run", "saved", monitor="val")
        fit("single", make=make, callbacks=[saver], max_epochs=1)
        os.rename(saver.best_model_path, name)
    stock, ours = torch.load("stock"), torch.load("ours")
    assert list(ours) == list(stock)
    assert list(ours["state_dict"]) == list(stock["state_dict"])
    assert_same(ours.pop("state_dict"), stock.pop("state_dict"))
    states = [one["optimizer_states"][0].pop("state") for one in (ours, stock)]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert ours == stock
    torch.save(torch.load("ours"), "plain")
    resumed = [
        history_of(fit("single", path=one, make=lightning.Trainer)) for one in ("plain", "stock")
    ]
    assert resumed[0] == resumed[1]


@pytest.mark.parametrize("last", leaving_to_soak([True, "link"], "link"))
def test_model_checkpoint_keeps_what_stock_keeps_across_a_resume(last):
    def train(make, folder, epochs):
        saver = ModelCheckpoint(folder, "{epoch}", "val", save_last=last, save_top_k=2)
        model = Regression()
        fit("ddp", model, "last", make=make, callbacks=[saver], max_epochs=epochs)
        return Path(saver.best_model_path).name, saver.best_model_score.item(), len(model.history)

    def rank_main(rank):
        *stock, _ = train(lightning.Trainer, "stock", 4)
        train(shardkeep.lightning.Trainer, "ours", 2)
        assert train(shardkeep.lightning.Trainer, "ours", 4) == (*stock, 12)

    run(2, rank_main)
    assert set(names_in("stock")) == {"epoch=2.ckpt", "epoch=3.ckpt", "last.ckpt"}
    # Lightning spares the one that a run has resumed from.
    assert set(names_in("ours")) - {"epoch=1.ckpt"} == set(names_in("stock"))
    assert Path("ours/last.ckpt").is_symlink() == (last == "link")
    assert torch.load("ours/last.ckpt")["global_step"] == 24


class Unsynced(Regression):
    def validation_step(self, batch, index):
        self.log("val", 1.0 + self.global_rank)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["own"] = torch.full((100_000,), float(self.global_rank))


def test_rank_zero_names_the_checkpoint_and_fills_it():
    saver = ModelCheckpoint("run", "{val:.0f}", "val")

    def rank_main(rank):
        trainer = fit("ddp", Unsynced(), callbacks=[saver], max_epochs=1)
        trainer.test(dataloaders=make_loader("ddp"), ckpt_path="best", verbose=False)

    run(2, rank_main)
    assert names_in("run") == ["val=1.ckpt"]
    assert not torch.load("run/val=1.ckpt")["own"].any()


class Hooked(Regression):
    """Leaves its frozen layer out, and keeps a sum of a weight and of a moment."""

    def __init__(self, seed=0):
        super().__init__(seed=seed)
        self.strict_loading = False
        self.net[0].requires_grad_(False)
        nn.init.constant_(self.net[0].weight, 0.1)
        nn.init.zeros_(self.net[0].bias)

    def on_save_checkpoint(self, checkpoint):
        weights = checkpoint["state_dict"]
        for key in [key for key in weights if key.startswith("net.0")]:
            del weights[key]
        moment = checkpoint["optimizer_states"][0]["state"][0]["exp_avg"]
        checkpoint["sums"] = weights["net.2.up.weight"].sum(), moment.shape

    def on_load_checkpoint(self, checkpoint):
        self.seen = checkpoint["sums"], checkpoint["state_dict"]["net.2.up.weight"].sum()


@pytest.mark.parametrize("kind", leaving_to_soak(["single", "fsdp2", "deepspeed 3"], "fsdp2"))
def test_hooks_see_whole_tensors_and_may_leave_weights_out(kind):
    def rank_main(rank):
        whole = history_of(fit(kind, Hooked(), callbacks=[ModelCheckpoint("run", save_top_k=-1)]))
        model = Hooked(seed=5)
        assert_goes_on(history_of(fit(kind, model, "run/epoch=0-step=6.ckpt")), whole, 6)
        assert model.seen[0] == (model.seen[1], (8, 6))

    run(ranks_of(kind), rank_main)
    names = tensors_in("run/epoch=0-step=6.ckpt")
    assert "model/net.3.weight" in names
    assert "model/net.0.weight" not in names


class Renamed(Regression):
    def __init__(self):
        super().__init__()
        self.body = self._modules.pop("net")
        vars(self)["net"] = self.body

    def on_load_checkpoint(self, checkpoint):
        old = checkpoint["state_dict"]
        checkpoint["state_dict"] = {key.replace("net", "body"): one for key, one in old.items()}


class Slower(Regression):
    def on_load_checkpoint(self, checkpoint):
        checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = 0.001


@alone
def test_a_load_hook_may_rename_weights_or_change_the_optimizer():
    whole = history_of(fit("single", callbacks=[ModelCheckpoint("run", "{epoch}", save_top_k=-1)]))
    assert_goes_on(history_of(fit("single", Renamed(), "run/epoch=0.ckpt")), whole, 6)
    assert history_of(fit("single", Slower(), "run/epoch=0.ckpt"))[0] == (*whole[6][:4], 0.001)


@alone
def test_a_save_hook_may_rename_weights_as_pruning_does():
    def resume(make, folder):
        for path, epochs in ((None, 1), (f"{folder}/last.ckpt", 2)):
            pruning = ModelPruning("l1_unstructured", parameter_names=["weight"], amount=0.2)
            callbacks = [pruning, ModelCheckpoint(folder, save_last=True)]
            options = {"make": make, "callbacks": callbacks, "max_epochs": epochs}
            trainer = fit("single", Regression(dropout=0.0), path, make_plain_loader, **options)
        return history_of(trainer)

    assert_goes_on(
        resume(shardkeep.lightning.Trainer, "ours"), resume(lightning.Trainer, "stock"), 6
    )


class Unusual(Regression):
    def __init__(self):
        super().__init__()
        self.mean = torchmetrics.MeanMetric()
        self.mean.persistent(True)
        self.net[2].down = torch.compile(self.net[2].down, backend="eager")

    def on_train_batch_end(self, outputs, batch, index):
        self.mean.update(1.0 + index)

    def configure_optimizers(self):
        return ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam)


@pytest.mark.variant
def test_a_persistent_metric_a_compiled_layer_and_a_sharded_optimizer():
    def rank_main(rank):
        whole = fit("ddp", Unusual(), callbacks=[ModelCheckpoint("run", every_n_train_steps=8)])
        resumed = fit("ddp", Unusual(), "run/epoch=1-step=8.ckpt")
        assert_goes_on(history_of(resumed), history_of(whole), 4)
        assert_same(resumed.model.state_dict(), whole.model.state_dict())

    run(2, rank_main)


class WithBackbone(Regression):
    backbone = property(lambda self: self.net[2])


def averaging(*args, **kwargs):
    if is_older("torch", "2.11"):  # whose SWALR has that in its state
        torch.serialization.add_safe_globals([torch.optim.swa_utils.SWALR._cosine_anneal])
    return StochasticWeightAveraging(0.01, *args, **kwargs)


CALLBACKS = {
    "average": find("lightning.pytorch.callbacks:WeightAveraging"),
    "swa": lambda: averaging(1),
    "unfreezing": lambda: BackboneFinetuning(1),
}


@pytest.mark.parametrize(
    "name", marking(CALLBACKS, needs("lightning.pytorch.callbacks:WeightAveraging"), "average")
)
@alone
def test_callbacks_that_change_the_model_or_the_optimizer(name):
    def train(path, *callbacks):
        callbacks = [CALLBACKS[name](), *callbacks]
        return fit("single", WithBackbone(), path, callbacks=callbacks, max_epochs=4)

    whole = train(None, ModelCheckpoint("run", "{epoch}", save_top_k=-1))
    resumed = train("run/epoch=1.ckpt")
    assert_goes_on(history_of(resumed), history_of(whole), 12)
    assert_same(resumed.model.state_dict(), whole.model.state_dict())


class Normalized(Regression):
    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.BatchNorm1d(6))

    def configure_optimizers(self):
        return make_optimizer(self.parameters())


class SavingWithinEpochs(lightning.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if index == 2:
            trainer.save_checkpoint(f"{trainer.current_epoch}.ckpt")


@alone
def test_stochastic_weight_averaging_goes_on_within_an_epoch():
    def train(path, *callbacks):
        callbacks = [averaging(2, annealing_epochs=3), *callbacks]
        return fit("single", Normalized(), path, callbacks=callbacks, max_epochs=3)

    whole = train(None, SavingWithinEpochs())
    for epoch in range(4):  # it adds one for BatchNorm
        resumed = train(f"{epoch}.ckpt")
        assert_goes_on(history_of(resumed), history_of(whole), 21 - 6 * epoch)
        assert_same(resumed.model.state_dict(), whole.model.state_dict())


class Configured(Regression):
    def __init__(self, settings, activation=None, optimizer=None, backbone=None, **more):
        super().__init__()
        self.backbone = backbone


@alone
def test_hyperparameters_may_name_classes_which_a_load_must_trust():
    given = {
        "settings": argparse.Namespace(folder=Path("data"), sizes=(1, 2)),
        "activation": nn.GELU,
        "optimizer": functools.partial(torch.optim.Adam, betas=(0.8, 0.9)),
        "backbone": nn.Sequential(nn.Linear(2, 3), nn.ReLU()),
        "lock": dict.keys,
    }
    fit("single", Configured(**given), max_epochs=1).save_checkpoint("saved.ckpt")
    assert logged.pop().startswith("the hyperparameter 'lock' cannot be stored")
    model = Configured.load_from_checkpoint("saved.ckpt", weights_only=False)
    assert (model.hparams.settings, model.hparams.activation) == (given["settings"], nn.GELU)
    assert model.hparams.optimizer(model.parameters()).defaults["betas"] == (0.8, 0.9)
    assert model.backbone(torch.ones(2)).equal(given["backbone"](torch.ones(2)))
    assert logged == []

    with torch.serialization.safe_globals([nn.GELU, torch.uint4]):
        model = Configured.load_from_checkpoint("saved.ckpt", backbone=given["backbone"])
    trusts_all = is_older("lightning", "2.6")  # as its stock code does
    assert (model.hparams.activation, bool(model.hparams.optimizer)) == (nn.GELU, trusts_all)
    assert ["pass weights_only=False" in one for one in logged] == [True, True] * (not trusts_all)


@alone
def test_other_state_is_refused_if_it_cannot_be_stored_or_is_not_trusted():
    model = Regression()
    trainer = fit("single", model, max_epochs=1)
    model.on_save_checkpoint = lambda checkpoint: checkpoint.update(run=lambda: None)
    assert "run is a function" in error_of(trainer.save_checkpoint, "saved.ckpt")
    assert not Path("saved.ckpt").exists()
    model.on_save_checkpoint = lambda checkpoint: checkpoint.update(run=shutil.rmtree)
    trainer.save_checkpoint("saved.ckpt")
    assert "names shutil:rmtree" in error_of(torch.load, "saved.ckpt")
    if not is_older("lightning", "2.6"):
        assert "names shutil:rmtree" in error_of(fit, "single", path="saved.ckpt")
    assert torch.load("saved.ckpt", weights_only=False)["run"] is shutil.rmtree


@alone
def test_the_command_line_trains_as_stock_and_takes_the_hyperparameters_from_ckpt_path():
    def command(make, *words):
        settings = settings_for("single", None) | {"logger": False, "enable_progress_bar": False}
        options = {"trainer_defaults": settings, "save_config_callback": None, "args": [*words]}
        return LightningCLI(Regression, Data, trainer_class=make, **options).trainer

    start = "fit", "--trainer.limit_val_batches=0", "--model.width=4"
    stock = command(lightning.Trainer, *start, "--trainer.max_steps=9")
    first = command(shardkeep.lightning.Trainer, *start, "--trainer.max_steps=4")
    path = first.checkpoint_callback.best_model_path
    start = start if is_older("lightning", "2.5.6") else start[:-1]  # which reads none from it
    resumed = command(
        shardkeep.lightning.Trainer, *start, "--trainer.max_steps=9", f"--ckpt_path={path}"
    )
    assert history_of(first) + history_of(resumed) == history_of(stock)


class Data(lightning.LightningDataModule):
    def __init__(self, noise=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.seen = 0

    def train_dataloader(self):
        return make_loader(noise=self.hparams.noise)

    def state_dict(self):
        return {"seen": 7}

    def load_state_dict(self, state):
        self.seen = state["seen"]


@alone
def test_a_data_module_and_weights_only():
    model, trainer = Regression(width=4), make_trainer("single", max_epochs=1, limit_val_batches=0)
    trainer.fit(model, Data(0.3))
    trainer.save_checkpoint("saved.ckpt", weights_only=True)
    assert not any(name.startswith("optimizer") for name in tensors_in("saved.ckpt"))
    data = Data.load_from_checkpoint("saved.ckpt")
    assert (data.hparams.noise, data.seen) == (0.3, 7)
    assert_same(Regression.load_from_checkpoint("saved.ckpt").state_dict(), model.state_dict())
    with pytest.raises(KeyError, match="contains only the model"):
        fit("single", Regression(width=4), "saved.ckpt")


@alone
def test_a_save_with_no_run_and_a_copy_of_the_trainer():
    model, trainer = Regression(), make_trainer("single")
    trainer.strategy.connect(model)
    trainer.save_checkpoint("untrained.ckpt")
    assert_same(torch.load("untrained.ckpt")["state_dict"], model.state_dict())
    trainer = fit("single")
    trainer.test(dataloaders=make_loader(), ckpt_path="untrained.ckpt", verbose=False)
    copy.deepcopy(trainer).save_checkpoint("copy.ckpt")
    assert torch.load("copy.ckpt")["optimizer_states"][0]["state"][0]["step"] == 12


@alone
def test_the_tuner_saves_and_restores_as_in_stock():
    def tune(make):
        model, trainer = Regression(), make_trainer("single", make, max_epochs=1)
        found = Tuner(trainer).lr_find(model, make_loader(), num_training=12, update_attr=False)
        trainer.fit(model, make_loader())
        return found.results, model.history

    assert tune(shardkeep.lightning.Trainer) == tune(lightning.Trainer)
    assert names_in(".") == []


class Tunable(Regression):
    lr, batch_size = 0.02, 2

    def train_dataloader(self):
        return DataLoader(Samples(0.1), self.batch_size, shuffle=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


FINDERS = {
    "rate": lambda: LearningRateFinder(1e-4, 0.1, 14, early_stop_threshold=None),
    "batch size": lambda: BatchSizeFinder(max_trials=2),
}


@pytest.mark.parametrize("name", FINDERS)
@alone
def test_a_resume_goes_on_though_a_callback_tunes_first(name):
    def train(path, *callbacks):
        model = Tunable(seed=5 if path else 0)
        return fit("single", model, path, lambda _: None, callbacks=[FINDERS[name](), *callbacks])

    whole = train(None, SavingWithinEpochs())
    resumed = train("1.ckpt")
    assert resumed.global_step == whole.global_step
    assert_same(resumed.model.state_dict(), whole.model.state_dict())


class OwnFiles(TorchCheckpointIO):
    pass


@alone
def test_a_plugin_of_the_scripts_own_and_a_url_with_no_store_are_left_to_lightning():
    fit("single", plugins=[OwnFiles()], max_epochs=1).save_checkpoint("own.ckpt")
    assert zipfile.is_zipfile("own.ckpt")
    fit("single", max_epochs=1).save_checkpoint("memory://run/saved.ckpt")
    assert len(history_of(fit("single", path="memory://run/saved.ckpt"))) == 6
    assert "uses OwnFiles" in logged[0]
    assert "uses memory://" in logged[1]


@alone
def test_a_checkpoint_of_another_kind_is_refused():
    with shardkeep.Keeper() as keeper:
        keeper.track(model=(model := Regression()), optimizer=make_optimizer(model.parameters()))
        keeper.save("other")
    assert "not saved by a Lightning Trainer" in error_of(fit, "single", path="other")
    assert_same(torch.load("other")["model"], model.state_dict())
