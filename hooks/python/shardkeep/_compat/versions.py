"""The versions of other packages that Shardkeep serves. pyproject.toml declares the same."""

import functools
import importlib
import logging
import re

from shardkeep.errors import RefusedError

logger = logging.getLogger("shardkeep")

# The oldest version, and the first that is too new.
RANGES = {
    "torch": ("2.6", "3"),
    "accelerate": ("1.6", "2"),
    "transformers": ("4.51", "6"),
    "diffusers": ("0.33", "1"),
    "deepspeed": ("0.16.5", "1"),
    "peft": ("0.15", "1"),
    "lightning": ("2.5", "3"),
    "pytorch_lightning": ("2.5", "3"),
}


def of(package: str) -> str:
    """Imports it."""
    return str(getattr(importlib.import_module(package), "__version__", "of this Python"))


def is_before(version: str, other: str) -> bool:
    """A development build counts as its release, as those in NVIDIA's images must."""
    return _numbers(version) < _numbers(other)


def describe_misfit(package: str, version: str) -> str | None:
    """None for a version within the range."""
    oldest, end = RANGES[package]
    if not is_before(version, oldest) and is_before(version, end):
        return None
    return (
        f"{package} {version} is installed, and this Shardkeep supports {package} from {oldest} "
        f"and before {end}. To get such a version, run: pip install '{package}>={oldest},<{end}'"
    )


def is_too_old(package: str, version: str) -> bool:
    return package in RANGES and is_before(version, RANGES[package][0])


def check(package: str) -> None:
    """Before its internals are used. A newer one may well work, and its names are checked too."""
    if is_too_old(package, of(package)):
        raise RefusedError(describe_misfit(package, of(package)))
    warn_of_misfit(package)


@functools.cache
def warn_of_misfit(package: str) -> None:
    if package in RANGES and (misfit := describe_misfit(package, of(package))):
        logger.warning("%s", misfit)


def _numbers(version: str) -> tuple[int, ...]:
    release = re.match(r"[\d.]*", version)
    return tuple(map(int, re.findall(r"\d+", release[0] if release else "")))
