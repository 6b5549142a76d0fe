"""What an import's destination has, which only the native program can tell of a bucket."""

import json
import subprocess
from pathlib import Path
from typing import Any

from shardkeep._ffi.native import native_file
from shardkeep.errors import Error


def is_vacant(url: Path) -> bool:
    error: str = _ask("ls", url).get("error", "")
    if error and not error.endswith("does not exist"):
        raise Error(error)
    return bool(error)


def summarize(checkpoint: Path) -> dict[str, Any]:
    report = _ask("inspect", checkpoint)
    if "error" in report:
        raise Error(report["error"])
    return {
        "step": report["step"],
        "objects": [one["name"] for one in report["objects"] if not one["name"].startswith("@")],
        "tensors": sum("tied_to" not in one for one in report["tensors"]),
        "bytes": report["bytes"],
    }


def _ask(command: str, path: Path) -> dict[str, Any]:
    line = [str(native_file("bin/shardkeep")), command, str(path), "--json"]
    report: dict[str, Any] = json.loads(subprocess.run(line, capture_output=True).stdout)
    return report
