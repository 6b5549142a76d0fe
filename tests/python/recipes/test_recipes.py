"""Runs each recipe's trials in an environment of its own, on a network with nothing but loopback.

torchtitan needs older versions of packages that transformers uses, so they cannot share one.
"""

import shutil
import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path

import pytest

from native import output_of
from sandbox import sandboxed

REQUIREMENTS = {"torchtitan": "torchtitan~=0.4.0", "ray": "ray[train]~=2.61.0"}
TOOLS = Path(sys.executable).parent
DEADLINE = 1200


def make_environment(place, requirement):
    """With this one's torch and this build of Shardkeep. Returns its Python."""
    shared = (f"{name}=={version(name)}" for name in ("torch", "numpy", "pytest", "pytest-timeout"))
    output_of(TOOLS / "uv", "venv", "--python", sys.executable, place)
    output_of(TOOLS / "uv", "pip", "install", "--python", place, requirement, *shared, timeout=600)
    packages = Path(sysconfig.get_path("purelib"))
    for ours in (*packages.glob("*shardkeep*"), TOOLS / "shardkeep"):
        (place / ours.relative_to(sys.prefix)).symlink_to(ours)
    return place / "bin/python"


@pytest.mark.variant
@pytest.mark.timeout(2 * DEADLINE)
@pytest.mark.parametrize("recipe", REQUIREMENTS)
def test_a_recipe(recipe, tmp_path):
    python = make_environment(tmp_path / "environment", REQUIREMENTS[recipe])
    trials = Path(__file__).with_name(f"trial_{recipe}.py")
    command = python, "-m", "pytest", trials, "--basetemp", tmp_path / "trials"
    print(sandboxed(lambda: output_of(*command, timeout=DEADLINE), DEADLINE + 10))
    shutil.rmtree(tmp_path / "environment")
    shutil.rmtree(tmp_path / "trials")
