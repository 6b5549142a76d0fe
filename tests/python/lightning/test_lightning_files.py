"""A checkpoint is a file wherever stock Lightning writes one, and scripts treat it as such."""

import importlib.util
import io
import os
import shutil
from pathlib import Path

import fsspec
import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.loggers.utilities import _scan_checkpoints

import shardkeep
from lightnings import Regression, alone, assert_goes_on, fit, history_of, make_fabric
from ranks import cli, error_of, logged, manifest_of, names_in, run
from training import assert_same


@alone
def test_a_script_finds_copies_and_opens_it():
    def train(path, steps):
        saver = ModelCheckpoint("run", save_last=True)
        path = path if os.path.isfile(path) else None
        return fit("single", path=path, callbacks=[saver], max_steps=steps)

    weights = train("run/last.ckpt", 4).model.state_dict()
    shutil.copy("run/last.ckpt", "copy")
    assert_goes_on(history_of(train("copy", 12)), history_of(fit("single")), 8)
    with open("copy", "rb") as stream:
        for source in ("copy", Path("copy"), stream, io.BytesIO(Path("copy").read_bytes())):
            assert_same(torch.load(source)["state_dict"], weights)
    assert fit("single", path="copy", make=lightning.Trainer, max_steps=5).global_step == 5
    assert logged == []


class Uploading(CSVLogger):
    """Finds what to upload as the loggers of wandb and MLflow do."""

    def after_save_checkpoint(self, saver):
        for _, path, _, _ in _scan_checkpoints(saver, {}):
            shutil.copy(path, "uploads")


@alone
def test_a_logger_uploads_it():
    os.mkdir("uploads")
    fit("single", logger=Uploading("logs"), callbacks=[ModelCheckpoint("run", "{epoch}")])
    assert names_in("uploads") == ["epoch=0.ckpt", "epoch=1.ckpt"]
    assert cli("verify", "uploads", "--all").stdout.count("is whole") == 2


def test_a_file_and_a_folder_replace_each_other_and_a_link_but_no_other_folder():
    def rank_main(rank):
        fabrics = {kind: make_fabric(kind) for kind in ("fsdp", "fsdp sharded")}
        for step, kind in enumerate(["fsdp", "fsdp sharded", "fsdp sharded", "fsdp", "fsdp"]):
            fabrics[kind].save("last.ckpt", {"step": step})
            assert Path("last.ckpt").is_file() == (kind == "fsdp")
            assert fabrics[kind].load("last.ckpt") == {"step": step}
        fabrics["fsdp"].save("link.ckpt", {"step": 9})
        assert "is a directory" in error_of(fabrics["fsdp"].save, "data", {})

    os.symlink("last.ckpt", "link.ckpt")
    os.makedirs("data/images")
    run(2, rank_main)
    assert sorted(os.listdir()) == ["data", "last.ckpt", "link.ckpt"]
    assert [torch.load(one)["step"] for one in ("last.ckpt", "link.ckpt")] == [4, 9]


@alone
def test_one_that_is_cut_short_or_altered_is_refused():
    fit("single", max_epochs=1).save_checkpoint("saved.ckpt")
    whole = Path("saved.ckpt").read_bytes()
    Path("cut.ckpt").write_bytes(whole[: len(whole) // 2])
    weight = torch.load("saved.ckpt")["state_dict"]["net.0.weight"].numpy().tobytes()
    Path("altered.ckpt").write_bytes(whole.replace(weight, weight[::-1]))
    for name, cause in (("cut.ckpt", "was cut short"), ("altered.ckpt", "was altered")):
        with pytest.raises(shardkeep.DamagedError, match=cause):
            Regression.load_from_checkpoint(name)
        with pytest.raises(shardkeep.DamagedError, match=cause):
            fit("single", path=name)


@alone
def test_at_a_url_with_no_store_it_loads_with_a_warning():
    fit("single", max_epochs=1).save_checkpoint("saved.ckpt")
    fsspec.filesystem("memory").put("saved.ckpt", "/saved.ckpt")
    assert len(history_of(fit("single", path="memory://saved.ckpt"))) == 6
    assert ["has no store for that URL" in one for one in logged] == [True]


def test_in_a_bucket_a_file_and_a_folder_replace_each_other(bucket):
    path = f"{bucket.url}/last.ckpt"

    def rank_main(rank):
        fabrics = {kind: make_fabric(kind) for kind in ("fsdp", "fsdp sharded")}
        for step, kind in enumerate(["fsdp sharded", "fsdp", "fsdp sharded"]):
            fabrics[kind].save(path, {"step": step})
            assert fabrics[kind].load(path) == {"step": step}

    bucket.put("last.ckpt", b"as stock code has saved it")
    run(2, rank_main)
    assert "last.ckpt" not in bucket.sizes()


def test_in_a_bucket_it_is_one_object(bucket):
    path = f"{bucket.url}/saved.ckpt"

    def rank_main(rank):
        fit("ddp", max_steps=2).save_checkpoint(path)
        trainer = fit("ddp", max_steps=4)
        trainer.save_checkpoint(path)
        weights = trainer.lightning_module.state_dict()
        assert_same(Regression.load_from_checkpoint(path).state_dict(), weights)
        assert_goes_on(history_of(fit("ddp", path=path)), history_of(fit("ddp")), 8)

    run(2, rank_main)
    assert "saved.ckpt" in cli("ls", bucket.url).stdout
    (key,) = bucket.sizes()
    Path("downloaded").write_bytes(bucket.get(key))
    assert manifest_of("downloaded")["step"] == 4


@pytest.mark.skipif(not importlib.util.find_spec("s3fs"), reason="Lightning needs s3fs for a URL")
def test_only_the_newest_stays_in_a_bucket_that_lightning_has_listed(bucket):
    bucket.put("run/notes.txt", b"so that the listing is cached")

    def rank_main(rank):
        fit("single", callbacks=[ModelCheckpoint(bucket.run, "{epoch}")], max_epochs=3)

    run(1, rank_main)
    assert bucket.names() == ["epoch=2.ckpt", "notes.txt"]
