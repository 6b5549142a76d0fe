"""For the tests of what an older version of a package does not have."""

import pkgutil
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from shardkeep._compat.versions import is_before

# There a missing name is an error, so that no test is lost when a package renames something.
IS_NEWEST = Path(sys.prefix).resolve() == (Path(__file__).parents[3] / ".venv").resolve()
SHIMS = Path(__file__).with_name("older")


def find(target):
    """What "module:name" stands for, or None if this older version lacks it."""
    try:
        return pkgutil.resolve_name(target)
    except (AttributeError, ImportError):
        if IS_NEWEST:
            raise
        return None


def needs(target):
    package = target.replace(":", ".").partition(".")[0]
    reason = f"{package} {version(package)} has no {target.replace(':', '.')}"
    return pytest.mark.skipif(find(target) is None, reason=reason)


def is_older(package, than):
    return is_before(version(package), than)


def marking(cases, mark, *chosen):
    return [pytest.param(one, marks=mark) if one in chosen else one for one in cases]


def skip_unless_stock_runs(parameters):
    """For a test's `kind`, which is the words for a framework's engine, or its `engine`."""
    kind, engine = ({*str(parameters.get(name)).split()} for name in ("kind", "engine"))
    if {"flat", "compile"} <= kind | engine and is_older("torch", "2.11"):
        pytest.skip(f"torch {version('torch')} cannot compile FSDP1 without use_orig_params")
    if {"deepspeed", "3", "checkpointing"} <= engine and is_older("deepspeed", "0.20"):
        pytest.skip(f"deepspeed {version('deepspeed')} fails on torch's wrapper for checkpointing")
    if {"fsdp2", "compile"} <= kind and is_older("accelerate", "1.7"):
        pytest.skip(f"accelerate {version('accelerate')} cannot compile a model under FSDP2")


def averaged(loss, microbatches):
    """For a pipeline's schedule, which in an older torch sums their gradients."""
    if is_older("torch", "2.7"):
        return lambda *arguments: loss(*arguments) / microbatches
    return loss


def in_dtype(dtype):
    """The argument of transformers' from_pretrained()."""
    return {"torch_dtype" if is_older("transformers", "4.56") else "dtype": dtype}


def since(package, first, feature):
    """For a feature that has no name of its own."""
    reason = f"{package} {version(package)} has no {feature}"
    return pytest.mark.skipif(is_older(package, first), reason=reason)
