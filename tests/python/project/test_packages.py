"""Each way to install, in a fresh environment outside the checkout.

UV_PYTHON chooses the environment's Python.
"""

import os
import re
import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from ages import SHIMS
from native import ROOT, attempt, output_of

pytestmark = pytest.mark.timeout(900)

TOOLS = Path(sys.executable).parent
# With no hooks on process groups, the gate sees collectives in another way.
OF_TORCH = ["gate/test_gate.py", "gate/test_gate_cycles.py", "compat/test_private_names.py"]
FAULTS_A_TO_E = [
    "frameworks/test_founding_faults.py",
    "frameworks/test_trainer.py::test_e_every_save_is_whole",
]
RESUMES = ["frameworks/test_trainer_epochs.py"]
# What every Linux has, by the manylinux policy.
SYSTEM_LIBRARY = re.compile(r"lib(c|m|z|dl|rt|pthread|resolv|gcc_s|stdc\+\+)\.so")


def slowly(*command):
    return output_of(*command, timeout=800)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A repository with the working tree's files."""
    listed = output_of("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines()
    for name in filter(lambda name: (ROOT / name).exists(), listed):
        (tmp_path / "checkout" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / "checkout" / name)
    git = "git", "-C", "checkout", "-c", "user.name=test", "-c", "user.email=test@localhost"
    for arguments in (["init"], ["add", "."], ["commit", "-m", "All"]):
        output_of(*git, *arguments)
    # With the compilers and the relative paths of ./dev's build, ccache has every object.
    for compiler in ("CC", "CXX"):
        monkeypatch.setenv(compiler, os.environ.get(compiler, sysconfig.get_config_var(compiler)))
    monkeypatch.setenv("CMAKE_CXX_COMPILER_LAUNCHER", "ccache")
    monkeypatch.setenv("SKBUILD_BUILD_DIR", "build")
    monkeypatch.setenv("CCACHE_BASEDIR", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path / "checkout"


@pytest.fixture
def environment(tmp_path):
    output_of(TOOLS / "uv", "venv", "--seed", "environment")
    yield tmp_path / "environment"
    shutil.rmtree("environment")


def add(environment, *requirements):
    slowly(TOOLS / "uv", "pip", "install", "--python", environment, *requirements)


def run_main_job(environment):
    shutil.rmtree("checkout")
    for name in ("main_job.py", "ranks.py"):
        shutil.copy(Path(__file__).parents[1] / "support" / name, name)
    assert str(environment) in slowly(environment / "bin/python", "main_job.py")
    command = environment / "bin/shardkeep"
    assert "checkpoint-6 is whole" in output_of(command, "verify")
    assert "are the same" in output_of(command, "diff", "checkpoints", "exported")
    return Path(output_of(command, "--prefix").strip())


@pytest.mark.parametrize(
    "source",
    [
        pytest.param("git+file://{}", id="git"),
        pytest.param("{}", id="directory", marks=pytest.mark.variant),
    ],
)
def test_pip_installs_from_source(checkout, environment, source):
    add(environment, "numpy", "torch")
    slowly(environment / "bin/pip", "install", source.format(checkout))
    assert run_main_job(environment).is_relative_to(environment)


@pytest.mark.parametrize(
    ("packages", "tests", "choice"),
    [
        pytest.param(
            ["--requirements", ROOT / "tests/versions/oldest.txt"],
            OF_TORCH + FAULTS_A_TO_E + RESUMES,
            "",
            id="oldest",
        ),
        pytest.param(
            ["--requirements", ROOT / "tests/versions/between.txt"],
            OF_TORCH + FAULTS_A_TO_E + RESUMES,
            "",
            id="between",
            marks=pytest.mark.variant,
        ),
        *(
            pytest.param(
                [f"torch=={one}.*"],
                OF_TORCH,
                "not of_frameworks",
                id=one,
                marks=pytest.mark.variant,
            )
            for one in ("2.7", "2.11")
        ),
    ],
)
def test_the_wheel_is_self_contained_and_serves_older_packages(
    packages, tests, choice, checkout, environment, monkeypatch
):
    monkeypatch.setenv("PATH", f"{TOOLS}:{os.environ['PATH']}")
    for variable in ("CMAKE_PREFIX_PATH", "AWS_PREFIX"):
        monkeypatch.setenv(variable, str(ROOT / "build/aws"))
    slowly("pip", "wheel", "--no-deps", "--no-build-isolation", "-w", "plain", checkout)
    slowly(checkout / "tools/repair-wheel", *Path("plain").iterdir(), "dist")
    (wheel,) = Path("dist").iterdir()
    assert "-py3-none-manylinux" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        names = {Path(name).name for name in archive.namelist()}
    assert names >= {"py.typed", "LICENSE", "NOTICE", "SOURCES", "libzmq5.copyright", "LGPL-3"}
    assert names >= {"s3.so", "aws-c-s3.LICENSE", "libssl3.copyright"}

    add(environment, *packages, wheel.resolve(), "pytest", "pytest-timeout")
    paths = (f"checkout/tests/python/{name}" for name in tests)
    slowly(environment / "bin/python", "-m", "pytest", *paths, "-k", choice)
    monkeypatch.setenv("PYTHONPATH", str(SHIMS))
    tree = run_main_job(environment)
    for binary in (tree / "bin/shardkeep", *tree.rglob("*.so")):
        for name, place in re.findall(r"(\S+) => (\S+)", output_of("ldd", binary)):
            is_bundled = Path(place).resolve().is_relative_to(environment)
            assert is_bundled or SYSTEM_LIBRARY.match(name) or name == "libcuda.so.1", binary
    output_of("cmake", "-S", ROOT / "samples/c", "-B", "out", f"-DCMAKE_PREFIX_PATH={tree}")
    output_of("cmake", "--build", "out")
    Path("run").mkdir()
    assert "after step 0" in output_of(Path("out/fit_cubic").resolve(), "500", cwd="run")


def test_a_build_names_all_libraries_that_it_lacks():
    lacking = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("CLI11", "spdlog")]
    result = attempt("cmake", "-S", ROOT, "-B", "out", *lacking)
    assert result.returncode == 1
    assert "apt install libcli11-dev libspdlog-dev\n" in result.stderr
