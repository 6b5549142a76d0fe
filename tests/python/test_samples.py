"""The samples, started as users start them."""

import subprocess
import sys
from pathlib import Path

import shardkeep
from ranks import names_in

SAMPLES = Path(__file__).parents[2] / "samples"


def python(*arguments):
    result = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=220, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_demo_survives_its_kill():
    output = python(SAMPLES / "demo.py")
    assert "checkpoint-200 is whole" in output
    assert "Equal: all 109 tensors" in output


def test_the_trainer_under_torchrun():
    Path("shardkeep.toml").write_text("strategy.name = 'shard-grad-op'")
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1")
    options = ("--engine", "shard_grad_op", "--steps", "50")
    python(*torchrun, "--nproc-per-node", "2", SAMPLES / "train.py", *options)
    assert names_in() == ["checkpoint-50"]
    assert shardkeep.read("checkpoints")["optimizer/norm.bias/step"] == 50
