"""The ways in: `patch()` under both of Lightning's names, its own launchers, and the sample."""

import sys
import zipfile
from pathlib import Path

import lightning
import lightning_fabric
import pytest
import pytorch_lightning

import shardkeep
from lightnings import assert_goes_on, fit, history_of
from native import ROOT, output_of
from ranks import manifest_of, names_in, run
from variants import leaving_to_soak

SCRIPT = """
import sys
import {package} as L
import torch
from {fabric} import Fabric

class Net(L.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(width, 1)

    def training_step(self, batch):
        return self.layer(torch.dropout(batch, 0.5, True)).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

def train(steps, out, path=None):
    L.seed_everything(len(path or ""))
    saver = getattr(L, "pytorch", L).callbacks.ModelCheckpoint
    trainer = L.Trainer(max_steps=steps, callbacks=[saver(".", out)], accelerator="cpu", {options})
    loader = torch.utils.data.DataLoader(torch.arange(36.0).view(12, 3), 2, shuffle=True)
    trainer.fit(Net(3), loader, ckpt_path=path)
    return Net.load_from_checkpoint(f"{{out}}.ckpt").layer.weight

if __name__ == "__main__":
    train(4, "first")
    assert train(8, "resumed", "first.ckpt").equal(train(8, "whole"))
    fabric = Fabric(accelerator="cpu")
    fabric.save("fabric.ckpt", {{"net": fabric.setup(Net(3))}})
"""
NAMES = {"lightning": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}


def write_script(package, options=""):
    Path("train.py").write_text(
        SCRIPT.format(package=package, fabric=NAMES[package], options=options)
    )


def assert_it_saved_ours(ranks=1):
    assert (manifest_of("resumed.ckpt")["step"], manifest_of("resumed.ckpt")["ranks"]) == (8, ranks)
    assert "model/layer.weight" in shardkeep.read("fabric.ckpt")


@pytest.mark.parametrize("package", leaving_to_soak(NAMES, "lightning"))
def test_an_unedited_script_without_accelerate_or_lightnings_other_name(package):
    write_script(package)
    absent = ["accelerate", "deepspeed", *NAMES.keys() - {package}]
    start = f"import runpy, sys; sys.modules.update(dict.fromkeys({absent}))"
    output_of(
        sys.executable,
        "-c",
        f"{start}; runpy.run_module('shardkeep.run', None, '__main__')",
        "train.py",
    )
    assert_it_saved_ours()


@pytest.mark.variant
@pytest.mark.parametrize("strategy", ["ddp_fork", "ddp_spawn"])
def test_ranks_that_lightning_starts(strategy):
    write_script("lightning", f"devices=2, strategy='{strategy}'")
    script = Path("train.py").read_text()
    Path("train.py").write_text("import shardkeep; shardkeep.patch()" + script)
    output_of(sys.executable, "train.py", timeout=220)
    assert_it_saved_ours(2)


@pytest.mark.variant
def test_ranks_that_lightning_starts_by_the_scripts_name_are_patched_too():
    Path("train.py").write_text(
        """
from lightning_fabric import Fabric
fabric = Fabric(accelerator="cpu", devices=2)
fabric.launch()
fabric.save("saved.ckpt", {"step": 1})
"""
    )
    output_of(sys.executable, "-m", "shardkeep.run", "train.py")
    assert manifest_of("saved.ckpt")["ranks"] == 2


def test_patch_reaches_subclasses_and_a_stock_trainer_from_before_stays_stock():
    class Own(lightning.Trainer):
        def save_checkpoint(self, path):
            super().save_checkpoint(f"own-{path}")

    def rank_main(rank):
        earlier = fit("single", make=lightning.Trainer)
        shardkeep.patch()
        fit("single", make=Own, max_steps=4).save_checkpoint("saved.ckpt")
        resumed = fit("single", path="own-saved.ckpt", make=lightning.Trainer)
        assert_goes_on(history_of(resumed), history_of(earlier), 8)
        earlier.save_checkpoint("stock.ckpt")
        assert zipfile.is_zipfile("stock.ckpt")
        assert isinstance(pytorch_lightning.Trainer(), shardkeep.pytorch_lightning.Trainer)
        assert isinstance(lightning_fabric.Fabric(), shardkeep.pytorch_lightning.Fabric)

    run(1, rank_main)


@pytest.mark.variant
def test_the_sample_goes_on_with_fewer_ranks():
    sample = sys.executable, ROOT / "samples/lit_gpt.py"
    output_of(*sample, "--steps", "30", "--devices", "2", "--strategy", "ddp", timeout=200)
    assert manifest_of("final.ckpt")["ranks"] == 2
    assert "step 60: the best has a loss of" in output_of(*sample, "--steps", "60", timeout=200)
    assert names_in() == ["epoch=0-step=40.ckpt", "epoch=0-step=60.ckpt", "last.ckpt"]
