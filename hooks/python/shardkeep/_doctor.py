"""What `shardkeep doctor` asks of the Python packages. The native program does the rest."""

import contextlib
import importlib
import json
import platform
import sys
from importlib import metadata
from typing import Any

from shardkeep._compat.versions import RANGES, describe_misfit, is_too_old
from shardkeep.errors import Error

_OF_EVERY_JOB = ("tensors and modules", "process groups")


def hand_over() -> list[str]:
    """The further arguments for the native program."""
    versions = {"python": platform.python_version()}
    for package in RANGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    found: dict[str, Any] = {"versions": list(versions.items()), "problems": [], "warnings": []}
    too_old = {package for package, version in versions.items() if is_too_old(package, version)}
    for package in filter(versions.get, RANGES):
        if misfit := describe_misfit(package, versions[package]):
            stops_all = package == "torch" and package in too_old
            found["problems" if stops_all else "warnings"].append(misfit)
    try:
        # A package may greet on standard output.
        with contextlib.redirect_stdout(sys.stderr):
            _try_packages(set(versions) - too_old, found)
    except Exception as error:
        found["problems"].append(f"Shardkeep cannot be imported: {error}")
    return ["--packages", json.dumps(found)]


def _try_packages(installed: set[str], found: dict[str, Any]) -> None:
    """A script may never use the feature that a package lacks, so most are only warnings."""
    import torch

    from shardkeep._compat.internals import require
    from shardkeep._compat.private_names import PRIVATE_NAMES

    found["gpus"] = list(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
    for package in sorted(installed - {"python"}):
        try:
            importlib.import_module(package)
        except Exception as error:  # as when it was built for another torch
            found["warnings"].append(f"{package} is installed, but its import raises {error!r}")
            installed.remove(package)
    for feature, modules in PRIVATE_NAMES.items():
        if {module.partition(".")[0] for module in modules} <= installed:
            try:
                require(feature)
            except Error as error:
                found["problems" if feature in _OF_EVERY_JOB else "warnings"].append(str(error))
