"""Rewrites the parts of the manual that are made from the source. With --check, only compares.

A page asks for one with `<!-- generated: KIND ARGUMENTS -->`, and closes it with `<!-- end -->`.
"""

import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import c_api
import python_api

ROOT = Path(__file__).parents[2]
REGION = re.compile(r"(<!-- generated: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)


def describe_keys() -> str:
    source = (ROOT / "core/config/keys.cpp").read_text()
    entries = []
    for comment, table, name in re.findall(r'((?: *//.*\n)*) *Key\{"(\w+)", "(\w+)"', source):
        text, default = " ".join(re.sub("(?m)^ *//", "", comment).split()).split(" Default: ")
        entries.append(f"| `{table}.{name}` | {default} | {text} |")
    return "\n".join(["| key | default | meaning |", "|---|---|---|", *entries])


def describe_command(name: str) -> str:
    command = [str(ROOT / "build/bin/shardkeep"), name, "--help"]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return "\n".join(["```text", *map(str.rstrip, usage.strip().splitlines()), "```"])


def describe_headers(*names: str) -> str:
    folder = ROOT / "sdk/include/shardkeep"
    return "\n\n".join(c_api.describe(folder / f"{name}.h") for name in names)


KINDS: dict[str, Callable[..., str]] = {
    "command": describe_command,
    "errors": python_api.describe_errors,
    "headers": describe_headers,
    "keys": describe_keys,
    "python": python_api.describe,
}


def fill(region: re.Match[str]) -> str:
    kind, *arguments = region[2].split()
    return f"{region[1]}\n{KINDS[kind](*arguments)}\n\n{region[3]}"


def main() -> None:
    for page in sorted(ROOT.glob("docs/**/*.md")):
        old = page.read_text()
        if (new := REGION.sub(fill, old)) == old:
            continue
        if "--check" in sys.argv:
            sys.exit(f"{page.relative_to(ROOT)} is behind the source; run ./dev docs")
        page.write_text(new)


if __name__ == "__main__":
    main()
