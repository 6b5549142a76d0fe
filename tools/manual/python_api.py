"""The Python API as Markdown, from its docstrings. Nothing is imported, so it needs no torch."""

import functools
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

WIDTH = 88


@functools.cache
def load_package() -> Any:
    folder = Path(__file__).parents[2] / "hooks/python"
    return griffe.load("shardkeep", search_paths=[folder], docstring_parser="google")


def describe(*paths: str) -> str:
    """Each is of a class, a function, or a module for all that it exports."""
    blocks: list[str] = []
    for path in paths:
        found = load_package()[path.removeprefix("shardkeep.")]
        names = map(str, found.exports) if found.is_module else ()
        exported = {f"{path}.{name}": found[name] for name in names} or {path: found}
        for public, one in exported.items():
            blocks += [f"## {one.name}", *_entry(public, one)]
            for member in one.all_members.values() if one.is_class else ():
                # A mixin has no entry of its own.
                is_own = not member.inherited or member.final_target.parent.name.endswith("Mixin")
                if is_own and not member.name.startswith("_") and member.docstring:
                    name = f"{one.name}.{member.name}"
                    blocks += [f"### {name}", *_entry(name, member)]
    return "\n\n".join(blocks)


def describe_errors() -> str:
    module = load_package()["errors"]
    rows = [
        f"| `shardkeep.{name}` | {' '.join(one.docstring.value.split())} |"
        for name, one in module.classes.items()
    ]
    example = _code(textwrap.dedent(module.docstring.value.partition("Example:\n")[2]))
    return "\n".join([example, "", "| class | meaning |", "|---|---|", *rows])


def _entry(name: str, one: Any) -> Iterator[str]:
    yield _code(_signature(name, one))
    for section in one.docstring.parse(
        warnings=False, returns_multiple_items=False, returns_named_value=False
    ):
        kind, value = section.kind.value, section.value
        if kind == "text":
            yield value
        elif kind == "parameters":
            yield "**Arguments**\n\n" + _list({item.name: item.description for item in value})
        elif kind == "returns":
            yield "**Returns:** " + " ".join(value[0].description.split())
        elif kind == "raises":
            yield "**Raises**\n\n" + _list(
                {str(item.annotation): item.description for item in value}
            )
        elif kind == "admonition" and section.title == "Example":
            yield "**Example**\n\n" + _code(value.description)
        else:
            raise ValueError(f"the docstring of {name} has a section of the kind {kind}")


def _signature(name: str, one: Any) -> str:
    if one.is_attribute:
        return f"{name}: {one.annotation}" if one.annotation else name
    parts: list[str] = []
    for parameter in one.parameters:
        kind = parameter.kind.value
        if parameter.name in ("self", "cls") or parameter.name.startswith("_"):
            continue
        if kind == "keyword-only" and not any(part.startswith("*") for part in parts):
            parts.append("*")
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(kind, "")
        default = f" = {parameter.default}" if parameter.default and not stars else ""
        parts.append(f"{stars}{parameter.name}: {parameter.annotation}{default}")
    result = f" -> {one.returns}" if one.is_function else ""
    # A script gets some classes only from calls, and has no use for their constructors.
    is_made_by_scripts = "Args:" in one.docstring.value or any("*" in part for part in parts)
    if one.is_class and not (parts and is_made_by_scripts):
        return name
    line = f"{name}({', '.join(parts)}){result}"
    if len(line) <= WIDTH:
        return line
    return "".join([f"{name}(\n", *(f"    {part},\n" for part in parts), f"){result}"])


def _list(items: dict[str, str]) -> str:
    return "\n".join(f"- `{name}`: {' '.join(text.split())}" for name, text in items.items())


def _code(text: str) -> str:
    return f"```python\n{text.strip()}\n```"
