"""Runs the compilers and the build's own `shardkeep` program."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from ranks import BUILD, DEADLINE

ROOT = Path(__file__).parents[3]
FORMATS = {number: ROOT / f"tests/fixtures/format-{number}" for number in (1, 2)}
HEADERS = ROOT / "sdk/include"
TEMPLATE = ROOT / "sdk/template/minimal.c"

needs_stand_in = pytest.mark.skipif(
    not shutil.which("nvcc"), reason="the stand-in GPU needs the CUDA toolkit"
)


def attempt(*command, timeout=DEADLINE, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


def output_of(*command, **options):
    result = attempt(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build_plugin(*arguments, headers=HEADERS, compiler="cc"):
    output_of(compiler, "-shared", "-fPIC", f"-I{headers}", "-o", "plugin.so", *arguments)
    return Path("plugin.so")


def run_check_plugin(*arguments, **options):
    if options:
        lines = [f"{key} = {json.dumps(value)}" for key, value in options.items()]
        named = f"strategy.name = '{Path(arguments[0]).stem}'"
        Path("options.toml").write_text("\n".join([named, "[strategy.options]", *lines]))
        arguments = (*arguments, "--config", "options.toml")
    return attempt(BUILD / "bin/shardkeep", "check-plugin", *arguments)


def check_plugin(*arguments, **options):
    """The details of the checks, by outcome and then by name."""
    result = run_check_plugin(*arguments, "--json", **options)
    assert result.returncode in (0, 1), result.stderr
    report = json.loads(result.stdout)
    outcomes = {"passed": {}, "skipped": {}, "failed": {}}
    for check in report["checks"]:
        outcomes[check["outcome"]][check["name"]] = check["detail"]
    assert report["passes"] == (result.returncode == 0) == (not outcomes["failed"])
    return outcomes


def assert_passes_all(*arguments, **options):
    outcomes = check_plugin(*arguments, **options)
    assert (outcomes["failed"], outcomes["skipped"]) == ({}, {})
    return outcomes["passed"]
