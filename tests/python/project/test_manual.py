"""The manual's other examples run, and it has all that is public. `./dev docs` checks its links."""

import importlib
import inspect
import pkgutil
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import yaml
from accelerate.commands.launch import launch_command_parser

import shardkeep
from frameworks import make_accelerator
from manual import PAGES, blocks_of, shell
from native import ROOT, output_of
from ranks import cli, names_in, run
from sharded import Block, Net, loss_of

PUBLIC_MODULES = [
    "accelerate",
    "dcp",
    "diffusers",
    "errors",
    "extend",
    "keeper",
    "lightning",
    "pytorch_lightning",
    "run",
    "transformers",
]


def blocks(wanted):
    """test_guides.py runs the whole scripts, and test_parallel_pages.py those pages' parts."""
    return [
        pytest.param(code, id=f"{Path(page).stem}-{number}")
        for page in PAGES
        for number, (language, file, code) in enumerate(blocks_of(page))
        if language == wanted and not (language == "python" and (file or "parallelism" in page))
    ]


def test_no_block_is_of_a_language_that_nothing_checks():
    languages = [language for page in PAGES for language, _, _ in blocks_of(page)]
    checked = {"bash", "c", "cmake", "console", "cpp", "python", "sh", "text", "toml", "yaml"}
    assert set(languages) == checked
    # tests/installed builds these, and the sample that the others are taken from.
    sample = (ROOT / "samples/diloco/diloco.cpp").read_text()
    excerpts = [one for one in blocks("cpp") if one.values[0] in sample]
    assert (languages.count("c"), languages.count("cpp") - len(excerpts)) == (1, 2)


@pytest.mark.parametrize("code", blocks("python"))
def test_python(code):
    def rank_main(rank):
        model = Net()
        if "train_one_step" in code:
            model = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)

        def train_one_step(step):
            loss_of(model, step).backward()
            optimizer.step()
            optimizer.zero_grad()

        names = locals() | {"Block": Block, "shardkeep": shardkeep, "torch": torch}
        if "accelerator." in code:
            accelerator = make_accelerator("fsdp2", units=[])
            model, _ = accelerator.prepare(model, optimizer)
            exec(code, names | {"accelerator": accelerator, "model": model})
            return accelerator.save_state()
        if "keeper." not in code or "Keeper(" in code or "Integration(" in code:
            return exec(code, names)
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model, optimizer=optimizer)
            if "keeper.load(" in code:
                keeper.save().wait()
            exec(code, names | {"keeper": keeper})
            dist.barrier()

    run(2, rank_main)
    assert bool(names_in()) == bool(re.search(r"\.save\(|\.load\(|accelerator\.", code))


@pytest.mark.parametrize("code", blocks("bash"))
def test_a_command_for_gpus_or_a_cluster_is_well_formed(code):
    shell(code, "-n")
    for line in re.findall(
        r"^accelerate launch (.*?) (?:-m )?\S+\.(?:py|run)\b", code.replace("\\\n", ""), re.M
    ):
        launch_command_parser().parse_args([*line.split(), "train.py"])
    for command, rest in re.findall(r"^shardkeep ([a-z]+) (.*)", code, re.M):
        assert all(flag in cli(command, "--help").stdout for flag in re.findall(r"--\S+", rest))


@pytest.mark.parametrize("code", blocks("toml"))
def test_toml(code):
    if "mine/build" in code:
        return  # test_guides.py trains with it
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
        text = re.sub(r"(target_\w+\()\w+", r"\1", text)
        return set(re.findall(r"^(?:cmake_|find_|target_).*", text, re.M))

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
    Path("accelerate.yaml").write_text("distributed_type: FSDP\n")
    if "checkpoints" in code and "cmake" not in code:
        with shardkeep.Keeper() as keeper:
            keeper.track(model=Net())
            keeper.save()
    Path("run/checkpoint-400").mkdir(parents=True)
    torch.save(Net().state_dict(), "run/checkpoint-400/pytorch_model.bin")
    shell(code, "-eux")


def test_the_readme_leads_to_each_page():
    assert all(f"({page})" in PAGES["README.md"] for page in PAGES.keys() - {"README.md"})


def test_each_command_has_an_entry():
    entries = re.findall(r"<!-- generated: command (\S+) -->", PAGES["docs/reference/cli.md"])
    listed = cli("--help").stdout.split("Subcommands:")[1].split("\n\n")[0]
    assert set(re.findall(r"^  ([a-z-]+) ", listed, re.M)) == set(entries)
    assert all("Examples:" in cli(command, "--help").stdout for command in entries)


def test_each_public_name_has_an_entry_and_no_other_is_public():
    modules = [module.name for module in pkgutil.iter_modules(shardkeep.__path__)]
    assert sorted(n for n in modules if n[0] != "_" and n != "native") == PUBLIC_MODULES
    text = PAGES["docs/reference/python.md"] + PAGES["docs/reference/extend.md"]
    entries = set(re.findall(r"^(?:##+ |\| `shardkeep\.)([\w.]+)", text, re.M))
    for name in ("shardkeep", *(f"shardkeep.{name}" for name in PUBLIC_MODULES)):
        module = importlib.import_module(name)
        for public in module.__all__:
            assert public in entries
            value = getattr(module, public)
            is_exception = inspect.isclass(value) and issubclass(value, BaseException)
            assert is_exception or "Example:" in value.__doc__, public
            if is_exception or not inspect.isclass(value):
                continue
            members = {m for m in dir(value) if not any(hasattr(b, m) for b in value.__bases__)}
            members -= inspect.signature(value).parameters.keys()  # listed as its arguments
            assert {f"{public}.{one}" for one in members if one[0] != "_"} <= entries


def test_each_function_in_the_reference_has_its_arguments_and_an_example():
    text = PAGES["docs/reference/python.md"] + PAGES["docs/reference/extend.md"]
    entries = re.findall(
        r"^##+ (\S+)\n\n```python\n\S+\(([^`]*)\) -> [^`]*```(.*?)(?=^##|\Z)", text, re.M | re.S
    )
    assert len(entries) > 90
    for name, parameters, entry in entries:
        assert "**Example**" in entry, name
        for parameter in re.findall(r"(?:^|, |\n +)(\**\w+): ", parameters):
            assert f"- `{parameter}`: " in entry, (name, parameter)
