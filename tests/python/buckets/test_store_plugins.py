"""The template, the s3 store, and check-plugin's checks of stores."""

from pathlib import Path

import pytest

import shardkeep
from buckets import MINIO
from counting import Counting, step_in
from native import ROOT, build_plugin
from ranks import BUILD, cli, report

TEMPLATE = (ROOT / "sdk/store_template/flat.c").read_text()


def outcomes(plugin, url, *options, status=0):
    checks = report("check-plugin", plugin, "--url", url, *options, status=status)["checks"]
    return {one["name"]: one["outcome"] for one in checks if one["outcome"] != "passed"}


def test_the_s3_store_passes_every_check_and_leaves_nothing(bucket):
    faults = {} if MINIO.exists() else {"copies": "failed"}  # moto ignores a copy's condition
    plugin = BUILD / "lib/shardkeep/plugins/s3.so"
    assert outcomes(plugin, bucket.run, status=len(faults)) == faults
    # A check that fails leaves its objects.
    assert (len(bucket.sizes()), bucket.uploads()) == (3 * len(faults), [])
    assert [one["scheme"] for one in report("plugins")["stores"]] == ["s3"]


def test_the_template_passes_and_serves_a_job_from_a_plugin_directory():
    Path("trial").mkdir()
    plugin = BUILD / "test_stores/flat.so"
    assert outcomes(plugin, "flat://trial") == {"copies": "skipped"}
    assert "with --url" in cli("check-plugin", plugin).stderr
    Path("shardkeep.toml").write_text(
        f'[strategy]\nplugin_dirs = ["{plugin.parent}"]\n[checkpoint]\ndir = "flat://trial/run"\n'
    )
    job = Counting(20)
    job.keeper.close()
    with shardkeep.Keeper() as job.keeper:
        job.keeper.track(model=job.model, optimizer=job.optimizer)
        job.step()
        job.keeper.save().wait()
    assert step_in("flat://trial/run") == 1
    assert report("verify")["checkpoints"][0]["whole"]


@pytest.mark.parametrize(
    ("check", "right", "wrong"),
    [
        ("objects", "pread(file, data, bytes, (off_t)offset)", "pread(file, data, bytes, 0)"),
        ("versions", "strcmp(now.text, version) != 0", "file < 0"),
        ("conditions", "strcmp(expected, now.text) != 0", "(*expected || *now.text)"),
        (
            "keys",
            "replaced(file->d_name, '\\t', '/')",
            "replaced(replaced(file->d_name, '\\t', '/').text, '+', ' ')",
        ),
        ("listing", "recurses ? NULL :", "1 ? NULL :"),
        (
            "parts",
            "data, bytes, (off_t)offset) == (ssize_t)bytes ? NULL",
            "data, bytes, 0) == (ssize_t)bytes ? NULL",
        ),
    ],
)
def test_each_check_catches_its_fault(check, right, wrong):
    assert right in TEMPLATE
    Path("trial").mkdir()
    Path("faulty.c").write_text(TEMPLATE.replace(right, wrong))
    assert outcomes(build_plugin("faulty.c"), "flat://trial", "--only", check, status=1) == {
        check: "failed"
    }
    # Those two faults hide objects from a listing.
    assert check in ("keys", "listing") or not any(Path("trial").iterdir())
