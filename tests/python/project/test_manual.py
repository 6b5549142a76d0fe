"""The manual's examples run, its links lead somewhere, and it has all that is public."""

import importlib
import inspect
import os
import pkgutil
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import yaml

import shardkeep
from native import ROOT, output_of
from ranks import cli, names_in, run
from sharded import Block, Net, loss_of

PAGES = {
    page.name: page.read_text() for page in [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]
}
PUBLIC_MODULES = ["accelerate", "diffusers", "errors", "extend", "keeper", "run", "transformers"]
REFERENCES = ["python", "accelerate", "extending"]

SCRIPT = """
import accelerate, torch
accelerator = accelerate.Accelerator(cpu=True)
accelerator.prepare(torch.nn.Linear(2, 2))
if accelerator.is_main_process:
    accelerator.save_state("saved")
accelerator.end_training()
"""


def blocks(language):
    return [
        pytest.param(code, id=f"{name}-{number}")
        for name, text in PAGES.items()
        for number, code in enumerate(re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S))
    ]


def shell(code):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return output_of("bash", "-euxc", code, env=os.environ | {"PATH": path}, timeout=200)


def test_no_block_is_of_a_language_that_nothing_runs():
    # tests/libtorch/manual_test.cpp has the one in C++, and test_launchers.py the one in bash.
    languages = re.findall(r"^```(.*)\n(?s:.*?)^```", "".join(PAGES.values()), re.M)
    assert set(languages) == {"bash", "cmake", "cpp", "python", "sh", "text", "toml", "yaml"}
    assert languages.count("cpp") == 1


@pytest.mark.parametrize("code", blocks("python"))
def test_python(code):
    def rank_main(rank):
        model = Net()
        is_loop = "train_one_step" in code
        if is_loop:
            model = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)

        def train_one_step(step):
            loss_of(model, step).backward()
            optimizer.step()
            optimizer.zero_grad()

        names = locals() | {"Block": Block, "shardkeep": shardkeep, "torch": torch}
        if not code.startswith("keeper."):
            return exec(code, names)
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model)
            exec(code, names | {"keeper": keeper})
            dist.barrier()

    run(2, rank_main)
    assert bool(names_in()) == ("keeper.save()" in code or "integration.save(" in code)


@pytest.mark.parametrize("code", blocks("toml"))
def test_toml(code):
    if "mine/build" in code:
        shell(re.search(r"```sh\n(.*?)shardkeep check-plugin", PAGES["strategies.md"], re.S)[1])
    Path("shardkeep.toml").write_text(code)
    result = cli("config", "shardkeep.toml")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("code", blocks("yaml"))
def test_a_kubernetes_job_is_not_failed_by_a_preemption(code):
    job = yaml.safe_load(code)["spec"]
    (container,) = job["template"]["spec"]["containers"]
    (rule,) = job["podFailurePolicy"]["rules"]
    assert rule["onExitCodes"]["values"] == [shardkeep.Preempted("").code]
    assert cli(container["command"][1], "true").returncode == 0


@pytest.mark.parametrize("code", blocks("cmake"))
def test_cmake_is_as_in_a_sample_that_is_built(code):
    def lines_of(text):
        return set(re.sub(r"(target_\w+\()\w+", r"\1", text).splitlines())

    samples = ROOT.glob("samples/*/CMakeLists.txt")
    assert any(lines_of(code) <= lines_of(file.read_text()) for file in samples)


@pytest.mark.parametrize("code", blocks("sh"))
def test_shell(code):
    if code.startswith("./dev"):
        # These start this very suite, or need a GPU. test_samples.py runs the demo.
        usage = output_of(ROOT / "dev", "help")
        assert all(f"\n  {name} " in usage for name in re.findall(r"^\./dev (\w+)", code, re.M))
        return
    shutil.copytree(ROOT / "samples", "samples")
    Path("train.py").write_text(SCRIPT)
    Path("accelerate.yaml").write_text("distributed_type: FSDP\n")
    if "checkpoints" in code and "cmake" not in code:
        with shardkeep.Keeper() as keeper:
            keeper.track(model=Net())
            keeper.save()
    Path("run/checkpoint-400").mkdir(parents=True)
    torch.save(Net().state_dict(), "run/checkpoint-400/pytorch_model.bin")
    shell(code)
    assert Path("saved/shardkeep.json").exists() == ("train.py" in code)


def test_each_link_leads_to_a_file_and_a_heading():
    for name, text in PAGES.items():
        folder = ROOT if (ROOT / name).exists() else ROOT / "docs"
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
            target = folder / (path or name)
            assert target.exists(), (name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", line).replace(" ", "-") for line in headings]
                assert anchor in anchors, (name, path, anchor)
    assert all(f"{name})" in PAGES["README.md"] for name in PAGES.keys() - {"README.md"})


def test_each_toml_key_has_an_entry():
    keys = re.findall(r'Key\{"(\w+)", "(\w+)"', (ROOT / "core/config/config.cpp").read_text())
    rows = " ".join(re.findall(r"^\| (`[^|]*) \|", PAGES["configuration.md"], re.M))
    assert set(re.findall(r"`(strategy|checkpoint|control)\.(\w+)`", rows)) == set(keys)


def test_each_command_and_option_has_an_entry():
    _, *sections = PAGES["cli.md"].split("\n## ")
    entries = {section.split()[0]: section for section in sections}
    listed = cli("--help").stdout.split("Subcommands:")[1].split("\n\n")[0]
    assert set(re.findall(r"^  ([a-z-]+) ", listed, re.M)) == set(entries)
    for command, entry in entries.items():
        usage = cli(command, "--help").stdout
        assert "Examples:" in usage
        options = set(re.findall(r"^  (--[a-z-]+)", usage, re.M)) - {"--json"}
        if "[PATH]" in entry:
            options.remove("--config")
        assert options == set(re.findall(r"--[a-z][a-z-]*", entry)), command


def test_each_public_name_has_an_entry_and_no_other_is_public():
    modules = [module.name for module in pkgutil.iter_modules(shardkeep.__path__)]
    assert sorted(n for n in modules if n[0] != "_" and n != "native") == PUBLIC_MODULES
    # The name that a code span starts with, or ends a dotted path with.
    spans = re.findall(r"`([^`\n]+)`", "".join(PAGES[f"{name}.md"] for name in REFERENCES))
    words = set(re.findall(r"^(?:shardkeep\.[\w.]*?)?(\w+)(?:\(|$)", "\n".join(spans), re.M))
    for name in ("shardkeep", *(f"shardkeep.{name}" for name in PUBLIC_MODULES)):
        module = importlib.import_module(name)
        for public in module.__all__:
            assert public in words
            value = getattr(module, public)
            is_exception = inspect.isclass(value) and issubclass(value, BaseException)
            assert is_exception or "Example:" in value.__doc__, public
            if not inspect.isclass(value):
                continue
            stock = [base for base in value.__mro__ if not base.__module__.startswith("shardkeep")]
            members = {m for m in dir(value) if not any(hasattr(base, m) for base in stock)}
            assert {member for member in members if member[0] != "_"} <= words, public
