"""`shardkeep doctor`. The native program makes most of it, and starts without torch."""

import json
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import torch

from native import output_of
from ranks import DEADLINE, cli, names_in, run
from shardkeep import _doctor
from shardkeep._compat import internals
from shardkeep._compat.private_names import PRIVATE_NAMES
from shardkeep._ffi.native import native_file
from training import Job


def examine(*arguments):
    command = [native_file("bin/shardkeep"), "doctor", "--json", *arguments]
    result = subprocess.run(command, capture_output=True, timeout=DEADLINE, check=False)
    report = json.loads(result.stdout)
    assert result.returncode == bool(report["problems"])
    return report


def test_it_prints_versions_and_plugins_and_leaves_nothing():
    result = cli("doctor", "runs/new")
    assert result.returncode == 0, result.stdout + result.stderr
    text = " ".join(result.stdout.split())
    for package in ("torch", "transformers", "accelerate"):
        assert f"{package} {version(package)}" in text
    for part in (
        "full_shard",
        "stores s3",
        "commit by a rename",
        "checkpoints none",
        "gpu devices",
    ):
        assert part in text
    assert text.endswith("nothing was found that would stop a job")
    assert "warning" not in text
    assert names_in(".") == []


def test_a_live_job_and_a_damaged_checkpoint_are_told_of():
    def rank_main(rank):
        job = Job("local")
        with job.keeper() as keeper:
            for _ in range(3):
                job.train(1)
                keeper.save().wait()
            Path("checkpoints/checkpoint-3/shardkeep.json").write_text("{}")
            return examine()

    (report,) = run(1, rank_main)
    assert report["run"]["checkpoints"] == "2, of which checkpoint-2 is the newest"
    assert ["is using" in one for one in report["problems"]] == [True]
    assert ["checkpoint-3" in one for one in report["warnings"]] == [True]
    assert examine()["problems"] == []


def test_each_mistake_is_a_problem_and_the_rest_is_still_examined():
    Path("file").touch()
    Path("shardkeep.toml").write_text(
        '[strategy]\nname = "mine"\n[checkpoint]\ndir = "gs://b/run"\nlocal_dir = "file/local"'
    )
    report = examine()
    expected = "'mine'", "has no store for", "file is no folder"
    assert all(part in one for part, one in zip(expected, report["problems"], strict=True))
    Path("shardkeep.toml").write_text("[checkpoint]\nkep = 1")
    report = examine()
    assert "kep" in report["problems"][0]
    assert "shardkeep" in report["versions"]


def test_a_module_that_does_not_load_is_a_problem_only_beside_a_gpu():
    if torch.cuda.is_available():
        assert examine()["gpu"]["module"] == "it loads"
        return
    assert examine("--packages", '{"gpus": []}')["problems"] == []
    (problem,) = examine("--packages", '{"gpus": ["H100"]}')["problems"]
    assert "CUDA module" in problem


def test_a_package_whose_internals_differ_is_named():
    def rank_main(rank):
        internals.require.cache_clear()
        PRIVATE_NAMES.clear()
        PRIVATE_NAMES["walking"] = {"torch.nn": "_legs"}
        PRIVATE_NAMES["flying"] = {"not_installed": "_wings"}
        return examine(*_doctor.hand_over())

    (report,) = run(1, rank_main)
    assert [f"walking in torch {torch.__version__}" in one for one in report["warnings"]] == [True]


def test_a_package_that_raises_in_its_import_is_named_and_the_rest_is_examined():
    Path("diffusers.py").write_text("raise RuntimeError('no such operator')")
    report = json.loads(output_of(sys.executable, "-m", "shardkeep", "doctor", "--json"))
    assert report["warnings"] == [
        "diffusers is installed, but its import raises RuntimeError('no such operator')"
    ]
    assert report["run"]["commit"] == "by a rename"


def test_a_link_that_leads_nowhere_is_a_problem():
    Path("scratch").symlink_to("unmounted")
    (problem,) = examine("scratch/run")["problems"]
    assert "scratch is a link that leads nowhere" in problem


def test_a_checkpoint_counts_itself():
    fixture = Path(__file__).parents[2] / "fixtures/format-2"
    shutil.copytree(fixture, "best")
    assert examine("best")["run"]["checkpoints"] == "1, of which best is the newest"


def test_a_bucket(bucket):
    assert examine(bucket.run)["run"]["commit"] == "by a conditional write"
    assert bucket.sizes() == {}
    (problem,) = examine("s3://no-such-bucket/run")["problems"]
    assert "NoSuchBucket" in problem
