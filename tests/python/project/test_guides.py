"""The tutorial and each guide run from top to bottom, and print what they show."""

from pathlib import Path

import pytest

from manual import GUIDES, PAGES, VARYING, blocks_of, check_page, shell
from ranks import BUILD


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


@pytest.mark.parametrize("page", GUIDES)
def test_a_page_prints_what_it_shows(page):
    # The step at which a signal falls varies too.
    varying = (
        r"(?<=rank )\d|(?<=step )\d+|(?<=checkpoint-)\d+"
        if page.endswith("cluster.md")
        else VARYING
    )
    prepare(page)
    check_page(page, varying)


def test_the_tutorial_and_the_guides_are_short():
    assert sum(len(PAGES[page].split()) for page in GUIDES) < 8000
