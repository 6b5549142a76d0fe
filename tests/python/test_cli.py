import json
import subprocess
import sys
from pathlib import Path

import pytest

from ranks import DEADLINE, cli
from training import Job


@pytest.fixture
def _saved():
    job = Job("local")
    with job.keeper() as keeper:
        for path in ("checkpoints/checkpoint-9", "checkpoints/checkpoint-10", "checkpoints/best"):
            job.step()
            keeper.save(path)


def report(*arguments, status=0):
    result = cli(*arguments, "--json")
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout)


def test_plugins_lists_the_installed_four():
    plugins = {plugin["name"]: plugin for plugin in report("plugins")["plugins"]}
    assert list(plugins) == ["ddp", "full_shard", "shard_grad_op", "zero"]
    assert plugins["ddp"]["distributed_types"] == [
        "local",
        "ddp",
        "fsdp1_no_shard",
        "deepspeed_zero0",
    ]
    assert all(Path(plugin["file"]).name == f"{name}.so" for name, plugin in plugins.items())


@pytest.mark.usefixtures("_saved")
def test_ls_lists_in_the_order_of_the_commits():
    listed = report("ls")["checkpoints"]
    assert [(one["name"], one["step"]) for one in listed] == [
        ("checkpoint-9", 1),
        ("checkpoint-10", 2),
        ("best", 3),
    ]
    on_disk = sum(file.stat().st_size for file in Path("checkpoints/best").glob("*.safetensors"))
    assert listed[2]["bytes"] == on_disk
    rows = [line.split()[:4] for line in cli("ls", "checkpoints/best").stdout.splitlines()]
    assert rows == [["NAME", "STEP", "RANKS", "STRATEGY"], ["best", "3", "1", "ddp"]]

    Path("checkpoints/best/shardkeep.json").write_text("")
    assert "not valid JSON" in report("ls", status=1)["checkpoints"][2]["problem"]


@pytest.mark.usefixtures("_saved")
def test_verify_takes_the_newest_of_a_run_or_all():
    next(Path("checkpoints/checkpoint-9").glob("*data0*")).unlink()
    assert [Path(one["path"]).name for one in report("verify")["checkpoints"]] == ["best"]
    everything = report("verify", "checkpoints", "--all", status=1)["checkpoints"]
    assert [one["whole"] for one in everything] == [True, True, False]
    assert cli("verify", "checkpoints/checkpoint-9").returncode == 1


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["lss"],
        ["ls", "--wide"],
        ["ls", "absent"],
        ["verify", "absent"],
        ["ls", "--config", "x"],
    ],
)
def test_a_wrong_call_exits_with_two(arguments):
    result = cli(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr


def test_the_command_needs_no_torch():
    code = "import sys, shardkeep.__main__; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], timeout=DEADLINE) == b"False\n"
