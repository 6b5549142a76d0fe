"""The ranges of versions, and what happens outside them."""

import json
import sys
from importlib import metadata

import peft
import pytest
import tomllib
import torch
import transformers

import shardkeep
from exports import assert_same_folder, contents, save
from frameworks import tiny_gpt
from native import ROOT, attempt
from ranks import error_of, logged, manifest_of, report, run
from shardkeep import _doctor
from shardkeep._compat import internals, versions
from shardkeep._ffi import dtypes
from shardkeep.accelerate import Accelerator
from shardkeep.diffusers import EMAModel
from shardkeep.transformers import Trainer
from training import assert_same, seeded


def pretend(package, version):
    """In a rank, whose process ends with the test."""
    sys.modules[package].__version__ = version
    internals.require.cache_clear()


def test_the_code_the_extras_the_oldest_set_and_the_manual_have_the_same_ranges():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"] | {"torch": project["dependencies"]}
    pins = (ROOT / "tests/versions/oldest.txt").read_text().split()
    page = (ROOT / "docs/reference/support.md").read_text().lower()
    for package, (oldest, end) in versions.RANGES.items():
        assert f"{package}>={oldest},<{end}" in extras[package]
        assert {f"{package}=={oldest}", f"{package}=={oldest}.0"} & {*pins}
        assert f"| {package} | from {oldest}, before {end} |" in page


@pytest.mark.parametrize(
    ("version", "fits"),
    [("2.5.1", False), ("2.6.0a0+df5bbc09d1.nv24.12", True), ("2.10.0", True), ("3.0.dev1", False)],
)
def test_versions_are_compared_by_their_numbers(version, fits):
    assert (versions.describe_misfit("torch", version) is None) == fits


@pytest.mark.parametrize("line", ["shardkeep.Keeper", "import shardkeep.dcp"])
def test_an_old_torch_is_named_at_the_first_use(line):
    script = f"import shardkeep, torch; torch.__version__ = '2.5.1'; {line}"
    result = attempt(sys.executable, "-c", script)
    assert "RefusedError: torch 2.5.1 is installed" in result.stderr
    assert "pip install 'torch>=2.6,<3'" in result.stderr


@pytest.mark.parametrize(
    ("package", "version", "call"),
    [
        ("accelerate", "1.5.2", lambda: Accelerator(cpu=True)),
        ("accelerate", "1.5.2", lambda: Trainer(tiny_gpt())),
        ("transformers", "4.50.3", lambda: Trainer(tiny_gpt())),
        ("diffusers", "0.32.2", lambda: EMAModel([])),
        ("deepspeed", "0.16.4", lambda: internals.require("DeepSpeed")),
    ],
)
def test_the_first_call_names_a_package_that_is_too_old(package, version, call):
    (message,) = run(1, lambda _: pretend(package, version) or error_of(call))
    assert message.startswith(f"{package} {version} is installed")
    assert "from {} and before {}".format(*versions.RANGES[package]) in message


def test_a_package_that_is_too_new_is_used_with_one_warning():
    def rank_main(rank):
        pretend("accelerate", "2.0.0")
        for _ in range(2):
            accelerator = Accelerator(cpu=True)
        accelerator.prepare(torch.nn.Linear(2, 2))
        accelerator.save_state("saved")
        return logged

    ((warning,),) = run(1, rank_main)
    assert "accelerate 2.0.0 is installed" in warning


def test_the_doctor_names_each_package_outside_its_range(monkeypatch):
    given = {"torch": "2.5.1", "transformers": "4.46.0", "peft": "1.0.0"}
    installed = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: given.get(name) or installed(name))
    found = json.loads(run(1, lambda _: _doctor.hand_over())[0][1])
    named = {key: [one.split(" is")[0] for one in found[key]] for key in ("problems", "warnings")}
    assert named == {"problems": ["torch 2.5.1"], "warnings": ["transformers 4.46.0", "peft 1.0.0"]}


def with_another_signature():
    model = seeded(tiny_gpt)
    transformers.GenerationConfig.to_json_string = lambda self, needed: ""
    return model


def with_an_old_peft():
    def fail(*_):
        raise ValueError("not in this version")

    pretend("peft", "0.9.0")
    peft.get_peft_model_state_dict = fail
    return peft.get_peft_model(seeded(tiny_gpt), peft.LoraConfig(fan_in_fan_out=True))


@pytest.mark.parametrize("make", [with_another_signature, with_an_old_peft])
def test_a_checkpoint_holds_no_refusal_that_is_due_to_a_version(make):
    def rank_main(rank):
        save(model=(model := make()))
        return dict(model.named_parameters()), logged

    ((weights, warnings),) = run(1, rank_main)
    assert "could not tell how" in warnings[-1]
    assert ("peft 0.9.0 is installed" in warnings[0]) == (make is with_an_old_peft)
    assert "refusal" not in json.dumps(manifest_of("saved"))
    assert warnings[-1] in report("export", "saved", "out")["warnings"]
    assert_same(contents("out")["model.safetensors"], {k: t.detach() for k, t in weights.items()})


def test_the_job_itself_then_exports_through_the_librarys_own_code():
    def rank_main(rank):
        with shardkeep.Keeper() as keeper:
            keeper.track(model=(model := with_an_old_peft()))
            keeper.export("model", "out")
        model.save_pretrained("stock")

    run(1, rank_main)
    assert_same_folder("out", "stock")


def test_a_dtype_that_this_torch_lacks_is_named(monkeypatch):
    save(model=torch.nn.Linear(2, 2).double())
    monkeypatch.delitem(dtypes.DTYPES, b"F64")
    with pytest.raises(shardkeep.MismatchError, match=r"stored as F64, a dtype that torch \d"):
        shardkeep.read("saved")
