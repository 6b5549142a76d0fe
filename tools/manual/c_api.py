"""A C header as Markdown: each declaration under its name, with its comment as prose."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

# What only the compiler needs.
NOISE = re.compile(
    r"^(#ifdef __cplusplus\n.*\n#endif|#(if|endif|include).*|#define (\w+_H|SK_EXPORT .*)"
    r"|/\* --.*)$",
    re.MULTILINE,
)
NAMES = [r"^\} (sk_\w+);", r"\b(\w+)\(", r"typedef struct (sk_\w+)", r"\b(SK_[A-Z]+_?)"]


def describe(header: Path) -> str:
    blocks = [f"## {header.name}"]
    for paragraph in _paragraphs(NOISE.sub("", header.read_text())):
        comment = re.match(r"/\*(.*?)\*/\n?", paragraph, re.DOTALL)
        code = paragraph[comment.end() if comment else 0 :].replace("SK_EXPORT ", "")
        if code:
            blocks += [f"### `{_name(code)}`", f"```c\n{_realigned(code)}\n```"]
        if comment:
            blocks.append(_prose(comment[1]))
    return "\n\n".join(blocks)


def _paragraphs(source: str) -> Iterator[str]:
    """What blank lines part, outside braces."""
    pending = ""
    for part in re.split(r"\n{2,}", source.strip()):
        pending += part
        if pending.count("{") == pending.count("}"):
            yield pending
            pending = ""
        else:
            pending += "\n\n"


def _name(code: str) -> str:
    bare = re.sub(r"/\*.*?\*/", "", code, flags=re.DOTALL)
    name = next(found[1] for kind in NAMES if (found := re.search(kind, bare, re.MULTILINE)))
    return f"{name}*" if name.endswith("_") else name


def _realigned(code: str) -> str:
    """The further lines of a function's parameters, which SK_EXPORT had pushed to the right."""
    if "{" in code:
        return code
    return re.sub(rf"^ {{{len('SK_EXPORT ')}}}(?= )", "", code, flags=re.MULTILINE)


def _prose(comment: str) -> str:
    parts = []
    for part in re.sub(r"^ \* ?", "", comment, flags=re.MULTILINE).strip().split("\n\n"):
        if part.startswith("  "):
            parts.append(f"```c\n{textwrap.dedent(part)}\n```")
            continue
        part = re.sub(
            r'"\*"|\b(sk|SK)_\w+(\.\w+|\*)?|\S*<\w[\w.]*>\S*[\w>]|\S*<\w+>', r"`\g<0>`", part
        )
        parts.append(part.replace(":\n- ", ":\n\n- "))
    return "\n\n".join(parts)
