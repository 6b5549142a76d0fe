"""The C ABI stays what each release in tests/abi promised."""

import re
import shutil
from pathlib import Path

import pytest

from abi_guard import declarations, find_breaks, functions_in, headers_in
from native import HEADERS, ROOT, TEMPLATE, assert_passes_all, build_plugin, output_of
from ranks import BUILD

FIRST_RELEASE = ROOT / "tests/abi/1.0"
RELEASES = sorted(FIRST_RELEASE.parent.iterdir())
ENTRY = "shardkeep_plugin_v1"
STORE_ENTRY = "shardkeep_store_v1"


def exports_of(library):
    """Each symbol's version, or ''."""
    lines = output_of("nm", "--dynamic", "--defined-only", library).splitlines()
    symbols = [name for _, kind, name in map(str.split, lines) if kind != "A"]
    return {name: version for name, _, version in (one.partition("@@") for one in symbols)}


def test_no_other_library_can_stand_in_for_a_part_of_cores_standard_library():
    taken = output_of(
        "nm", "--dynamic", "--undefined-only", "--demangle", BUILD / "lib/libshardkeep.so"
    )
    assert "zmq_ctx_new" in taken
    assert "std::" not in taken


def edited(header, pattern, replacement):
    """A copy of the first release's headers, with one change."""
    copy = Path(shutil.copytree(FIRST_RELEASE, Path("edited").resolve()))
    file = copy / "shardkeep" / header
    text, changes = re.subn(pattern, replacement, file.read_text(), count=1, flags=re.DOTALL)
    assert changes == 1
    file.write_text(text)
    return copy


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_the_headers_break_nothing_of(release):
    breaks = find_breaks(release, HEADERS)
    assert not breaks, breaks


@pytest.mark.parametrize(
    ("header", "pattern", "replacement", "expected"),
    [
        pytest.param(
            "types.h",
            r"flat_begin;(.*?)flat_count;",
            r"flat_count;\1flat_begin;",
            "flat_begin' offset changed",
            id="swapped fields",
        ),
        pytest.param(
            "plugin.h",
            r"\(\*plan_save\)(.*?)\(\*plan_load\)",
            r"(*plan_load)\1(*plan_save)",
            "offset changed",
            id="swapped hooks",
        ),
        pytest.param(
            "plugin.h",
            r"int64_t next;",
            "int64_t previous; int64_t next;",
            "sk_event",
            id="a field before the last",
        ),
        pytest.param("plugin.h", r"int64_t next;", "", "sk_event", id="a removed field"),
        pytest.param(
            "lender.h", r"\} sk_span;", "int64_t step; } sk_span;", "step", id="a longer span"
        ),
        pytest.param(
            "lender.h",
            r"uint32_t resident\)",
            "uint64_t resident)",
            "set_resident",
            id="a callback's argument",
        ),
        pytest.param(
            "trainer.h",
            r"int64_t\* step\)",
            "int32_t* step)",
            "sk_keeper_step",
            id="a function's argument",
        ),
        pytest.param(
            "trainer.h",
            r"SK_EXPORT sk_error\* sk_keeper_mark\(.*?;",
            "",
            "sk_keeper_mark",
            id="a removed function",
        ),
        pytest.param(
            "types.h",
            r"SK_ERROR_IO = 6",
            "SK_ERROR_IO = 60",
            "SK_ERROR_IO was 6 and is 60",
            id="a changed constant",
        ),
    ],
)
def test_the_guard_fails_on(header, pattern, replacement, expected):
    assert expected in find_breaks(FIRST_RELEASE, edited(header, pattern, replacement))


def test_the_guard_passes_a_reserved_field_that_is_put_to_use():
    assert find_breaks(FIRST_RELEASE, edited("lender.h", r"reserved;", "flags;")) == ""


def test_the_guard_passes_what_is_appended():
    appended = """
        void* later;
        } sk_trainer;
        enum { SK_LATER = 1 };
        typedef struct sk_later { uint32_t struct_size; } sk_later;
        SK_EXPORT void sk_do_later(const sk_later* later);"""
    assert find_breaks(FIRST_RELEASE, edited("trainer.h", r"\} sk_trainer;", appended)) == ""


@pytest.mark.parametrize("header", headers_in(HEADERS), ids=lambda header: header.name)
def test_each_header_stands_alone_as_c99_with_no_implicit_padding(header):
    strict = "-std=c99", "-pedantic-errors", "-Wall", "-Wextra", "-Wpadded", "-Wstrict-prototypes"
    output_of("cc", *strict, "-Werror", "-fsyntax-only", f"-I{HEADERS}", "-xc", header)


def test_the_library_exports_what_the_headers_declare_and_nothing_else():
    exports = exports_of(BUILD / "lib/libshardkeep.so")
    assert set(exports) == set(functions_in(declarations(HEADERS))) - {ENTRY, STORE_ENTRY}
    first = set(functions_in(declarations(FIRST_RELEASE))) - {ENTRY}
    assert {exports[name] for name in first} == {"SHARDKEEP_1.0"}


@pytest.mark.parametrize("name", ["ddp", "zero", "shard_grad_op", "full_shard"])
def test_a_plugin_exports_its_entry_point_alone(name):
    assert list(exports_of(BUILD / f"lib/shardkeep/plugins/{name}.so")) == [ENTRY]


def test_the_s3_store_exports_nothing_of_its_libraries():
    assert list(exports_of(BUILD / "lib/shardkeep/plugins/s3.so")) == [STORE_ENTRY]


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_plugin_passes_the_checks_when_built_from_the_headers_of(release):
    assert_passes_all(build_plugin(TEMPLATE, headers=release), "--ranks", "1,3")
