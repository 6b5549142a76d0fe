"""A checkpoint in one file opens wherever a folder does. Its fixture is never written again.

Running this file writes such a checkpoint, to the path that it is given.
"""

import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as stock

import shardkeep
from native import ROOT
from ranks import cli, error_of, manifest_of, report, run
from sandbox import Hosts, sandboxed
from shardkeep import dcp
from test_fixture import Sample, ramp
from training import Job, assert_same, local, save_in_one_file, stitch, under

FIXTURE = ROOT / "tests/fixtures/format-2-one-file.ckpt"
WEIGHTS = {"embedding.weight": ramp((5, 3), 0), "frozen.weight": ramp((1, 3), 100)}


def write(rank, path, ranks=2):
    job = Job("full_shard", Sample)
    for key, whole in WEIGHTS.items():
        shard = local(job.bare.get_parameter(key))
        shard.data.copy_(whole.split(-(-len(whole) // ranks))[rank] if shard.numel() else shard)
    save_in_one_file(path, job.model, calls=rank == ranks - 1)


def assert_has_the_weights(tensors):
    assert_same({key: tensors[key] for key in WEIGHTS}, WEIGHTS)


@pytest.mark.parametrize("name", ["last.ckpt", "model.safetensors", "checkpoint-7"])
def test_every_reader_opens_the_fixture_under_any_name(name):
    Path("run").mkdir()
    path = shutil.copy(FIXTURE, f"run/{name}")

    def rank_main(rank):
        job = Job("full_shard", Sample)
        with shardkeep.Keeper() as keeper:
            keeper.track(model=job.model)
            keeper.load(path)
        for module, source in (
            (stock, {"storage_reader": dcp.StorageReader(path)}),
            (dcp, {"checkpoint_id": path}),
        ):
            state = {"model": {key: torch.zeros_like(one) for key, one in WEIGHTS.items()}}
            module.load(state, **source)
            assert_has_the_weights(state["model"])
        return job.held()

    assert_has_the_weights(under("model", stitch(run(3, rank_main))))
    for given in (path, "run") if name == "last.ckpt" else (path,):
        assert_has_the_weights(under("model", shardkeep.read(given)))
        assert [one["name"] for one in report("ls", given)["checkpoints"]] == [name]
        assert report("verify", given)["checkpoints"][0]["whole"]
    assert "embedding.weight" in cli("inspect", path, "--json").stdout
    assert cli("export", path, "out").returncode == cli("diff", path, FIXTURE).returncode == 0
    assert safetensors.torch.load_file("out/model.safetensors")["frozen.weight"].equal(
        WEIGHTS["frozen.weight"]
    )


def test_the_doctor_examines_the_place_of_it():
    assert "last.ckpt is the newest" in cli("doctor", shutil.copy(FIXTURE, "last.ckpt")).stdout


def test_the_safetensors_library_makes_a_folder_of_it():
    Path("folder").mkdir()
    for name, content in safetensors.torch.load_file(FIXTURE).items():
        Path("folder", name).write_bytes(content.numpy().tobytes())
    assert_has_the_weights(under("model", shardkeep.read("folder")))
    assert report("inspect", FIXTURE) | {"path": ""} == report("inspect", "folder") | {"path": ""}


def test_an_import_of_it_and_any_other_file_are_refused():
    assert "is a Shardkeep checkpoint already" in cli("import", FIXTURE, "out").stderr
    torch.save({}, "other.ckpt")
    assert "is a file, but no Shardkeep checkpoint" in error_of(shardkeep.read, "other.ckpt")
    Path("cut.ckpt").write_bytes(FIXTURE.read_bytes()[:-1])
    for command in ("verify", "inspect", "ls"):
        result = cli(command, "cut.ckpt")
        assert result.returncode == 1
        assert "was cut short" in " ".join((result.stdout + result.stderr).split())


@pytest.mark.parametrize("share_disk", [False, True])
def test_ranks_on_other_hosts_write_their_parts(share_disk):
    def story():
        place = Hosts(3, share_disk).placing(0, 1, 2)
        run(3, lambda rank: write(rank, "disk/saved.ckpt", 3), place=place)

    sandboxed(story)
    path = "disk/saved.ckpt" if share_disk else "disk0/saved.ckpt"
    assert manifest_of(path)["ranks"] == 3
    assert_has_the_weights(under("model", shardkeep.read(path)))


if __name__ == "__main__":
    run(2, lambda rank: write(rank, sys.argv[1]))
