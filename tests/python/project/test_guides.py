"""The tutorial and each guide run from top to bottom, and print what they show."""

import re
from pathlib import Path

import pytest

from manual import GUIDES, PAGES, blocks_of, shell
from ranks import BUILD

# What differs from one machine or run to the next: a time, a loss or a size.
VARYING = r"\d{4}-\d\d-\d\d[ T][\d:]+|\d+\.\d+"


def script_of(page):
    return next(code for _, file, code in blocks_of(page) if file == "train.py")


def prepare(page):
    """What a page takes from another."""
    if page.endswith("cluster.md"):
        Path("train.py").write_text(script_of("docs/tutorial.md"))
    if page.endswith("moving.md"):
        script = script_of("docs/guides/trainer.md")
        Path("train.py").write_text(script)
        stock = script.replace("shardkeep.transformers", "transformers")
        Path("old.py").write_text(stock.replace('"run"', '"old-run"'))
        shell("python old.py 20")
    if page.endswith("cpp.md"):
        Path("build").mkdir()
        Path("build/train").symlink_to(BUILD / "installed/guide")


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


@pytest.mark.parametrize("page", GUIDES)
def test_a_page_prints_what_it_shows(page):
    # The step at which a signal falls varies too.
    varying = (
        r"(?<=rank )\d|(?<=step )\d+|(?<=checkpoint-)\d+"
        if page.endswith("cluster.md")
        else VARYING
    )

    def plain(line):
        return " ".join(re.sub(varying, "#", line).split())

    prepare(page)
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


def test_the_tutorial_and_the_guides_are_short():
    assert sum(len(PAGES[page].split()) for page in GUIDES) < 8000
