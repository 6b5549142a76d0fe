"""The arguments and the report. The native program checks them, and exports the adapter first."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from shardkeep._ffi.native import native_file
from shardkeep.errors import Error

_FLAG = "--merge-adapter"


def is_asked(arguments: list[str]) -> bool:
    return (
        arguments[:1] == ["export"] and _FLAG in arguments and not {"-h", "--help"} & {*arguments}
    )


def run(arguments: list[str]) -> int:
    """Returns the exit status."""
    parser = argparse.ArgumentParser("shardkeep export", allow_abbrev=False)
    for name in ("checkpoint", "out", "--object", "--submodule", "--base", "--dtype"):
        parser.add_argument(name)
    parser.add_argument("--max-file-size", default="5GB")
    parser.add_argument(_FLAG, action="store_true")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments[1:])
    # Each node of a cluster has it set, but this process is no rank of that job.
    os.environ.pop("WORLD_SIZE", None)
    with tempfile.TemporaryDirectory() as scratch:
        names = ("object", "submodule", "dtype", "max_file_size")
        given = [f"--{n.replace('_', '-')}={v}" for n in names if (v := getattr(options, n))]
        command = [str(native_file("bin/shardkeep")), "export", *given, "--json", "--"]
        native = subprocess.run(
            [*command, options.checkpoint, scratch], stdout=subprocess.PIPE, text=True, check=False
        )
        if native.returncode:
            print(native.stdout if options.json else "", end="")
            return native.returncode
        try:
            with contextlib.redirect_stdout(sys.stderr):
                from shardkeep._merging.merge import merge  # imports torch and PEFT

                report = merge(json.loads(native.stdout), options, Path(scratch))
        except (Error, ImportError, OSError, ValueError) as error:
            if options.json:
                print(json.dumps({"error": str(error)}))
            print(f"shardkeep: {error}", file=sys.stderr)
            return 1
    _show(report, options.json)
    return 0


def _show(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(report, indent=2))
        return
    for warning in report["warnings"]:
        print(f"shardkeep: warning: {warning}", file=sys.stderr)
    print(
        f"exported '{report['object']}' of {report['source']} (step {report['step']}) to "
        f"{report['path']} with its adapter merged: {', '.join(report['files'])}"
    )
