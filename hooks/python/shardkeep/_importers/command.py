"""The arguments, output and exit status of `shardkeep import`."""

import argparse
import contextlib
import json
import os
import re
import sys
from pathlib import Path
from typing import Any, NoReturn

from shardkeep._core.names import check_object_name
from shardkeep._ffi.urls import Url, is_url
from shardkeep._importers import formats
from shardkeep._importers.request import CallError, Request
from shardkeep.errors import Error


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CallError(message)


def parse(arguments: list[str]) -> Request | None:
    """None for whatever the native program answers, which includes help and unknown options."""
    if arguments[:1] != ["import"]:
        return None
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("source")
    parser.add_argument("out")
    parser.add_argument("--object", default="model")
    parser.add_argument("--step", type=int)
    parser.add_argument("--allow-pickle", action="store_true")
    parser.add_argument("--json", action="store_true")
    try:
        options = vars(parser.parse_args(arguments[1:]))
    except CallError:
        return None
    source, out = options.pop("source"), options.pop("out")
    found = formats.detect(Path(source)) if source and out else None
    if found is None:
        return None
    place = Url(out) if is_url(out) else Path(os.path.realpath(out))
    return Request(Path(os.path.realpath(source)), place, found, **options)


def hand_over(request: Request) -> list[str] | None:
    """The further arguments with which the native program can import it, in little memory."""
    if request.format != "safetensors":
        return None
    with contextlib.redirect_stdout(sys.stderr):
        from shardkeep._importers import converted  # imports torch

        found = converted.find_for_safetensors(request.source)
    if found is None or found.sources is None:
        return None if found else []
    descriptor = os.memfd_create("sources", 0)  # which outlasts the exec
    with open(descriptor, "w", closefd=False) as file:
        json.dump({"sources": [*found.sources.items()], "warnings": found.warnings}, file)
    return ["--sources", f"/proc/self/fd/{descriptor}"]


def run(request: Request) -> int:
    """Returns the exit status."""
    # Each node of a cluster has it set, but this process is no rank of that job.
    os.environ.pop("WORLD_SIZE", None)
    try:
        _check(request)
        # Unpickling may import a package that greets on standard output.
        with contextlib.redirect_stdout(sys.stderr):
            from shardkeep._importers.conversion import convert  # imports torch

            report = convert(request)
    except (Error, OSError) as error:
        if request.json:
            print(json.dumps({"error": str(error)}))
        print(_printable(f"shardkeep: {error}"), file=sys.stderr)
        return 2 if isinstance(error, CallError) else 1
    except KeyboardInterrupt:
        return 130
    _show(report, request.json)
    return 0


def _check(request: Request) -> None:
    source, out, name = request.source, request.out, request.object
    check_object_name(name, CallError)
    if request.step is not None and not 0 <= request.step <= 2**53:
        raise CallError(f"--step is {request.step}, but steps count from 0 to 2**53")
    if out.is_relative_to(source) or source.is_relative_to(out):
        raise CallError(f"{out} overlaps the source, {source}; choose a folder beside it")
    if not _is_vacant(out):
        raise CallError(f"{out} exists and is not an empty folder; remove it or choose another")


def _is_vacant(out: Path) -> bool:
    if is_url(out):
        from shardkeep._importers import written  # every command's start would pay for it

        return written.is_vacant(out)
    return not out.exists() or (
        out.is_dir() and all(p.name.startswith("_shardkeep") for p in out.iterdir())
    )


def _show(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(report, indent=2))
        return
    for warning in report["warnings"]:
        print(_printable(f"shardkeep: warning: {warning}"), file=sys.stderr)
    summary = (
        f"imported {report['source']} ({report['format']}) as {report['path']}: step "
        f"{report['step']}, {', '.join(report['objects'])}; {report['tensors']} tensors, "
        f"{report['bytes']:,} bytes"
    )
    print(_printable(summary))


def _printable(text: str) -> str:
    """Names come from the source, so no control character in one may reach a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: f"\\u{ord(match[0]):04x}", text)
