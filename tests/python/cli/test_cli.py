"""What all commands share, and those that read one checkpoint: ls, verify and inspect."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import shardkeep
from ranks import BUILD, DEADLINE, cli, report, run
from terminal import ERASE, Terminal
from training import Box, Job, Lora


@pytest.fixture
def _saved():
    job = Job("local")
    with job.keeper() as keeper:
        for path in ("checkpoints/checkpoint-9", "checkpoints/checkpoint-10", "checkpoints/best"):
            job.step()
            if job.steps == 2:
                keeper.set_metrics(loss=0.25)
            keeper.save(path)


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
    assert [one["metrics"] for one in listed] == [{}, {"loss": 0.25}, {}]
    assert "loss=0.25" in cli("ls").stdout.splitlines()[2]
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
        ["inspect", "absent"],
        ["diff", "."],
        ["export", "absent", "out"],
        ["export", ".", "out", "--dtype", "int4"],
        ["export", ".", "out", "--max-file-size", "0"],
        ["import", "absent", "out"],
        ["config", "absent.toml"],
    ],
)
def test_a_wrong_call_exits_with_two(arguments):
    result = cli(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr
    assert os.listdir() == []
    if arguments:
        assert report(*arguments, status=2)["error"] in result.stderr


def test_the_command_needs_no_torch():
    code = "import sys, shardkeep.__main__; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], timeout=DEADLINE) == b"False\n"


def test_a_mistyped_command_gets_the_nearest():
    assert "did you mean 'export'?" in cli("exprot").stderr


def test_every_command_has_examples_and_each_is_a_call_that_it_takes():
    commands = re.findall(r"^  ([a-z-]+) ", cli("--help").stdout.split("Subcommands:")[1], re.M)
    assert len(commands) == 12
    for command in set(commands) - {"supervise"}:  # whose examples would start jobs
        examples = cli(command, "--help").stdout.split("Examples:")[1].strip().splitlines()
        assert examples
        for example in examples:
            words = shlex.split(example.partition(">")[0])
            assert words[:2] == ["shardkeep", command]
            assert "--help" not in cli(*words[1:]).stderr, example


def test_inspect_shows_the_layout_the_tensors_and_what_is_shared():
    def script(rank):
        job = Job("full_shard", Lora)
        with job.keeper() as keeper:
            for _ in range(2):
                job.step()
                keeper.save().wait()

    run(2, script)
    found = report("inspect")
    assert (Path(found["path"]).name, found["step"], found["ranks"]) == ("checkpoint-2", 2, 2)
    tensors = shardkeep.read("checkpoints")
    assert {
        one["name"]: (one["dtype"], one["shape"], one["bytes"]) for one in found["tensors"]
    } == {name: ("F32", list(tensor.shape), tensor.nbytes) for name, tensor in tensors.items()}
    model = next(one for one in found["objects"] if one["name"] == "model")
    assert (model["strategy"], model["tensors"]) == ("full_shard", 4)
    assert model["bytes"] == 4 * sum(weight.numel() for weight in Lora().parameters())
    frozen = sum(file.stat().st_size for file in Path(found["path"]).glob("*frozen*"))
    (shared,) = found["shared_with"]
    assert (Path(shared["path"]).name, shared["bytes"]) == ("checkpoint-1", frozen)

    rows = [row.split() for row in cli("inspect", "--keys", "lora_?.weight").stdout.splitlines()]
    assert ["checkpoint-1", "2"] in [row[:2] for row in rows]
    assert rows[-3:] == [
        ["TENSOR", "DTYPE", "SHAPE", "SIZE"],
        ["model/lora_a.weight", "F32", "[3,", "5]", "60", "B"],
        ["model/lora_b.weight", "F32", "[400,", "3]", "4.8", "kB"],
    ]
    assert "choose among model, optimizer" in report("inspect", "--object", "m", status=2)["error"]
    assert "matches no tensor" in report("inspect", "--keys", "lora", status=2)["error"]


def test_a_name_from_a_file_cannot_steer_the_terminal():
    with shardkeep.Keeper() as keeper:
        keeper.track(box=Box(**{"\x1b[2Jé\n": torch.ones(1)}))
        keeper.save("saved")
    assert "box/\\u001b[2Jé\\u000a " in cli("inspect", "saved").stdout
    assert [one["name"] for one in report("inspect", "saved")["tensors"]] == ["box/\x1b[2Jé\n"]


@pytest.mark.parametrize("command", ["verify saved", "export saved out", "diff saved saved"])
def test_a_terminal_gets_a_progress_bar_and_a_pipe_gets_none(command):
    with shardkeep.Keeper() as keeper:
        keeper.track(model=nn.Linear(2000, 2000))
        keeper.save("saved")
    program = [BUILD / "bin/shardkeep", *command.split()]
    with Terminal() as terminal:
        process = subprocess.Popen(program, stdout=subprocess.DEVNULL, stderr=terminal.descriptor)
    assert process.wait() == 0
    assert re.search(r"\] +0% of 16.0 MB.*#\] 100% of", terminal.shown)
    assert "%" not in terminal.shown.rpartition(ERASE)[2]
    assert "%" not in cli(*command.split()).stderr


def test_ls_fits_100_columns_whatever_a_run_has():
    long_name = "the-best-so-far-by-validation-loss-" * 2
    with shardkeep.Keeper() as keeper:
        keeper.track(model=nn.Linear(2, 2))
        keeper.set_metrics(eval_loss=0.5, **{f"eval_accuracy_{n}": n / 7 for n in range(12)})
        for name in ("checkpoint-1", long_name, "damaged"):
            keeper.save(f"checkpoints/{name}").wait()
    Path("checkpoints/damaged/shardkeep.json").write_text('{"version": 99}')
    lines = cli("ls").stdout.splitlines()
    assert max(map(len, lines)) <= 100
    assert long_name in lines
    assert sum("eval_loss=0.5 and 12 more" in line for line in lines) == 2
    (damaged,) = (one for one in report("ls", status=1)["checkpoints"] if "problem" in one)
    assert damaged["problem"] in " ".join(" ".join(lines).split())
