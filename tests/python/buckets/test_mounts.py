"""A bucket that is mounted as a folder, with the strictest rules that such a mount has."""

import os
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from counting import Counting, step_in
from lightnings import make_fabric
from native import ROOT, output_of
from ranks import BUILD, error_of, logged, names_in, run
from training import save_in_one_file


def job_on_the_mount(rank):
    with Counting(8, 1, dir="mount/run", keep=1) as job:
        for _ in range(job.load(), job.keeper.step + 2):
            job.step()
            if rank == 1:
                job.keeper.save().wait()
                job.keeper.save("mount/last").wait()
                job.keeper.export("model", "mount/export")
    assert logged == []
    assert "cannot rename a file" in error_of(save_in_one_file, "mount/one", torch.nn.Linear(1, 1))


def save_with_fabric(rank):
    fabric = make_fabric("ddp")
    for step in (1, 2):
        fabric.save("mount/one.ckpt", {"step": step})
    assert fabric.load("mount/one.ckpt") == {"step": 2}
    assert ["are folders" in one for one in logged] == [True]


def test_it_takes_saves_pruning_and_exports():
    Path("mount").mkdir()
    torch.save({"step": 0}, "mount/one.ckpt")
    variables = os.environ | {
        "MOUNT": os.path.abspath("mount"),
        "LD_PRELOAD": str(BUILD / "test_preloads/libmount_rules.so"),
        "PYTHONPATH": str(ROOT / "tests/python/support"),
    }
    output_of(sys.executable, __file__, env=variables)
    assert names_in("mount") == ["export", "last", "one.ckpt", "run"]
    assert (names_in("mount/run"), names_in("mount/export")) == (
        ["checkpoint-4"],
        ["model.safetensors"],
    )
    assert step_in("mount/run") == step_in("mount/last") == 4
    assert len(names_in("mount/last")) == len(names_in("mount/run/checkpoint-4"))
    assert Path("mount/one.ckpt/shardkeep.json").exists()
    weight = load_file("mount/export/model.safetensors")["weight"]
    assert torch.equal(weight, torch.arange(len(weight)).double() + 4)


if __name__ == "__main__":
    with pytest.raises(OSError, match="not implemented"):
        os.rename("mount", os.path.abspath("mount2"))
    for _ in range(2):
        run(2, job_on_the_mount)
    # As after a restart, the first path that this job meets on the mount is a file.
    run(2, save_with_fabric)
