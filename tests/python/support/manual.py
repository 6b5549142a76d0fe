"""The manual's pages, and their blocks of code."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from native import ROOT

PAGES = {
    str(page.relative_to(ROOT)): page.read_text()
    for page in [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/**/*.md"))]
}
GUIDES = [name for name in PAGES if name.startswith(("docs/tutorial", "docs/guides/"))]
# What differs from one machine or run to the next: a time, a loss or a size.
VARYING = r"\d{4}-\d\d-\d\d[ T][\d:]+|\d+\.\d+"


def blocks_of(page):
    """Each one's language, the name of the file that it is or None, and its text."""
    written = re.sub(r"<!-- generated.*?<!-- end -->", "", PAGES[page], flags=re.S)
    for language, code in re.findall(r"^```(.*)\n((?s:.*?))^```", written, re.M):
        file = re.match(r"(?:#|//) (\w+\.\w+)\n", code)
        yield language, file and file[1], code


def shell(code, *options):
    """All that it prints, with the manual's name for the working directory."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with subprocess.Popen(
        ["bash", *options, "-c", code],
        env=os.environ | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=200)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)  # which a launcher passes on
            raise
    assert process.returncode == 0, output
    return output.replace(str(Path.cwd()), "/runs/demo")


def as_script(commands):
    """One that is meant to fail must, and so may one whose status is printed."""
    lines = (line for line in commands if not line.startswith("cmake -B build"))
    return "\n".join(
        f"if {line}; then exit 1; fi"
        if "--crash-at" in line
        else line
        if line.endswith("&")
        else f"{{ {line}; }} || exit"
        for line in lines
    )


def check_page(page, varying=VARYING):
    """Writes its files and runs its commands, which must print what it shows."""

    def plain(line):
        return " ".join(re.sub(varying, "#", line).split())

    compared = 0
    for language, file, code in blocks_of(page):
        if file:
            Path(file).write_text(code)
        if language != "console":
            continue
        output = shell(as_script(re.findall(r"^\$ (.*)", code, re.M)))
        assert "Exception ignored" not in output
        rest = plain(output)
        for line in re.findall(r"^(?!\$ |\.\.\.$).+", code, re.M):
            _, found, rest = rest.partition(plain(line))
            assert found, f"{line}\nis not next in\n{output}"
            compared += 1
    assert compared
