"""The strategy template and the C sample, built against an installed tree alone."""

import re
from pathlib import Path

import pytest

from native import ROOT, assert_passes_all, attempt, output_of
from ranks import BUILD


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("installed")
    output_of("cmake", "--install", BUILD, "--prefix", prefix)
    return prefix


def build_against(installed, source):
    output_of("cmake", "-S", source, "-B", "out", "-GNinja", f"-DCMAKE_PREFIX_PATH={installed}")
    output_of("cmake", "--build", "out")
    return Path("out").resolve()


def test_the_installed_template_is_a_whole_strategy_in_under_100_lines(installed):
    template = installed / "share/shardkeep/template"
    assert len((template / "minimal.c").read_text().splitlines()) < 100
    assert_passes_all(build_against(installed, template) / "minimal.so")


def test_the_c_sample_resumes_exactly_and_reports_a_damaged_checkpoint(installed, bucket):
    program = build_against(installed, ROOT / "samples/c") / "fit_cubic"

    def fit(directory, steps):
        Path(directory).mkdir(exist_ok=True)
        start, *coefficients = output_of(program, str(steps), cwd=directory).splitlines()
        return start, [float(line.split()[1]) for line in coefficients]

    _, unbroken = fit("unbroken", 2000)
    assert unbroken == pytest.approx([1, -2, 0.5, 3], abs=0.01)
    assert fit("stopped", 750)[1] != unbroken
    assert fit("stopped", 2000) == ("starting after step 500", unbroken)

    Path("far").mkdir()
    Path("far/shardkeep.toml").write_text(f'[checkpoint]\ndir = "{bucket.run}"')
    fit("far", 750)
    assert fit("far", 2000) == ("starting after step 500", unbroken)
    assert "checkpoint-2000" in bucket.names()

    for file in Path("stopped/checkpoints").glob("*/*.safetensors"):
        file.write_bytes(b"")
    result = attempt(program, "2500", cwd="stopped")
    assert result.returncode == 1
    assert re.search(r"fit_cubic: .*checkpoint-2000", result.stderr, re.DOTALL)
