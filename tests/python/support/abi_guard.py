"""Finds what a set of C headers breaks of the ABI that an earlier set promised.

abidiff reports an appended field like a moved one, and a suppression for the first hides the
second. So the later structs are cut to their earlier number of fields, and then nothing may differ.
"""

import re
from pathlib import Path

from native import attempt, output_of

STRUCT = re.compile(r"(typedef struct (sk_\w+) \{)(.*?)(\})", re.DOTALL)
EXPORTED = re.compile(r'visibility\("default"\)\)\)[^(;]*?(\w+)\s*\(')


def headers_in(include):
    return sorted(include.glob("shardkeep/*.h"))


def _includes(include):
    return "".join(f'#include "{header}"\n' for header in headers_in(include))


def declarations(include):
    """All of the headers as one text, without comments or macros."""
    return output_of("cc", "-E", "-P", f"-I{include}", "-", input=_includes(include))


def functions_in(text):
    return EXPORTED.findall(text)


def _fields(text):
    return {name: body.split(";")[:-1] for _, name, body, _ in STRUCT.findall(text)}


def _as_reserved(field):
    """A reserved field may be put to use, and so is the only one that may get another name."""
    return re.sub(r"\w+$", "reserved", field)


def _without_appended_fields(text, earlier):
    def cut(struct):
        opening, name, body, closing = struct.groups()
        fields = body.split(";")[:-1]
        # Only a struct that tells its size may grow.
        if name in earlier and earlier[name][0].endswith("struct_size"):
            pairs = zip(earlier[name], fields, strict=False)
            fields = [_as_reserved(new) if old.endswith(" reserved") else new for old, new in pairs]
        return opening + "".join(f"{field};" for field in fields) + closing

    return STRUCT.sub(cut, text)


def _build_probe(text, file):
    """A library whose debug information has every struct, and the type of every function."""
    uses = [f"{name} struct_{name};" for name in _fields(text)]
    uses += [f"__typeof__({name})* function_{name};" for name in functions_in(text)]
    source = "\n".join([text, *uses])
    output_of("cc", "-g", "-shared", "-fPIC", "-xc", "-", "-o", file, input=source)
    return file


def _constants(include, text):
    """abidiff sees neither macros nor the enumerators of unnamed enums."""
    names = sorted({"SK_ABI_MAJOR", *re.findall(r"\bSK_\w+", text)})
    prints = "".join(f'printf("%lld ", (long long){name});' for name in names)
    source = f"#include <stdio.h>\n{_includes(include)}int main(void) {{ {prints} }}"
    output_of("cc", f"-I{include}", "-xc", "-", "-o", "constants", input=source)
    return dict(zip(names, output_of(Path("constants").resolve()).split(), strict=True))


def find_breaks(earlier, later):
    """A report, which is empty if there are none. Leaves files in the working directory."""
    old, new = declarations(earlier), declarations(later)
    compared = attempt(
        "abidiff",
        "--no-default-suppression",
        "--no-added-syms",
        # Once the struct is cut, a field put before its last shows only as a change of name.
        "--harmless",
        "--fail-no-debug-info",
        _build_probe(old, "earlier.so"),
        _build_probe(_without_appended_fields(new, _fields(old)), "later.so"),
    )
    breaks = [f"abidiff: {compared.stdout}{compared.stderr}"] if compared.returncode else []
    now = _constants(later, new)
    for name, value in _constants(earlier, old).items():
        if now.get(name) != value:
            breaks.append(f"{name} was {value} and is {now.get(name, 'gone')}")
    return "\n".join(breaks)
