"""MkDocs' hooks. The pages link to the README and to source files, which lie outside docs/.

Each such file becomes a page of the site, so that the same links work there and in the repository.
"""

import os
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
OUTER_PAGES = {"index.md": ROOT / "README.md", "contributing.md": ROOT / "CONTRIBUTING.md"}
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#]+")


def page_of(file: Path) -> str:
    if file.is_relative_to(DOCS):
        return str(file.relative_to(DOCS))
    outer = (page for page, source in OUTER_PAGES.items() if source == file)
    return next(outer, f"source/{file.relative_to(ROOT)}.md")


def on_files(files: Files, config: Any) -> Files:
    pages = [*OUTER_PAGES.values(), *DOCS.rglob("*.md")]
    linked = {
        (page.parent / to).resolve() for page in pages for to in LINK.findall(page.read_text())
    }
    for file in sorted(linked | set(OUTER_PAGES.values())):
        # A link to anything else stays broken, and fails the build.
        if file.is_file() and not file.is_relative_to(DOCS):
            files.append(File.generated(config, page_of(file), content=_as_page(file)))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    name = page.file.src_uri
    if name.startswith("source/"):
        return markdown
    folder = OUTER_PAGES.get(name, DOCS / name).parent

    def relink(link: re.Match[str]) -> str:
        return os.path.relpath(page_of((folder / link[0]).resolve()), os.path.dirname(name) or ".")

    return LINK.sub(relink, markdown)


def _as_page(file: Path) -> str:
    if file.suffix == ".md":
        return file.read_text()
    language = file.suffix.removeprefix(".") or "text"
    heading = f"---\nsearch:\n  exclude: true\n---\n# `{file.relative_to(ROOT)}`"
    return f"{heading}\n\n````{language}\n{file.read_text()}````\n"
