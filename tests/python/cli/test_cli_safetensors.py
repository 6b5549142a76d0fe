"""verify, inspect and import of folders that Hugging Face's libraries write."""

import json
import os
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import shardkeep
from frameworks import make_accelerator, tiny_gpt, tiny_unet
from native import attempt
from ranks import BUILD, cli, report, run
from training import assert_same, seeded

INDEX = Path("hf/model.safetensors.index.json")


@pytest.fixture
def parts():
    seeded(tiny_gpt).save_pretrained("hf", max_shard_size="6kB")
    return sorted(Path("hf").glob("*.safetensors"))


def problems(folder="hf"):
    found = report("verify", folder, status=1)["checkpoints"]
    return " ".join(problem for one in found for problem in one["problems"])


def edit_index(**places):
    index = json.loads(INDEX.read_text())
    weight_map = {key: file for key, file in (index["weight_map"] | places).items() if file}
    INDEX.write_text(json.dumps(index | {"weight_map": weight_map}))


def test_sound_folders_of_a_model_and_of_a_pipeline_are_whole(parts):
    assert f"is whole: 28 tensors in {len(parts)} files" in cli("verify", "hf").stdout
    assert len(report("inspect", "hf")["tensors"]) == 28
    seeded(tiny_unet).save_pretrained("pipeline/unet")
    shutil.copytree("hf", "pipeline/text_encoder")
    assert [one["whole"] for one in report("verify", "pipeline")["checkpoints"]] == [True, True]


BREAKAGES = {
    "is missing": lambda parts: parts[1].unlink(),
    "is cut short": lambda parts: os.truncate(parts[0], parts[0].stat().st_size - 1),
    "git lfs pull": lambda parts: parts[0].write_text("version https://git-lfs.github.com/spec"),
    "the index is damaged": lambda parts: INDEX.write_text(INDEX.read_text()[:-9]),
    "no index in": lambda parts: INDEX.unlink(),
    "the index puts ghost in": lambda parts: edit_index(ghost=parts[0].name),
    "no file of its folder": lambda parts: edit_index(ghost="../other.safetensors"),
    "does not put there": lambda parts: edit_index(**{"transformer.h.0.ln_1.bias": None}),
    "it has both": lambda parts: shutil.copy(parts[0], "hf/model.safetensors"),
}


@pytest.mark.parametrize("problem", BREAKAGES)
def test_a_broken_folder_is_pointed_out_and_not_imported(parts, problem):
    BREAKAGES[problem](parts)
    assert problem in problems()
    # Python's command ends in this program too, after seconds of importing transformers.
    assert attempt(BUILD / "bin/shardkeep", "import", "hf", "out").returncode != 0
    assert os.listdir() == ["hf"]


def test_pythons_command_leaves_a_broken_folder_to_the_native_program(parts):
    parts[1].unlink()
    assert "is missing" in cli("import", "hf", "out").stderr
    assert os.listdir() == ["hf"]


@pytest.mark.parametrize(
    ("kind", "problem"), [("deepspeed 3", "empty tensor"), ("fsdp1 full_shard", "flat weight")]
)
def test_what_an_engine_leaves_without_a_gather_is_pointed_out(kind, problem):
    def script(rank):
        model = seeded(lambda: tiny_gpt(tied=False))
        accelerator = make_accelerator(kind, units=("GPT2Block",))
        accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        if rank == 0:
            weights = {key: weight.detach().clone() for key, weight in model.named_parameters()}
            os.mkdir("hf")
            save_file(weights, "hf/model.safetensors")

    run(2, script)
    assert problem in problems()
    assert problem in " ".join(report("import", "hf", "out")["warnings"])


@pytest.mark.usefixtures("parts")
def test_an_import_loads_on_any_ranks_and_exports_as_it_came():
    assert report("import", "hf", "run/checkpoint-5", "--step", "5")["warnings"] == []

    def script(rank):
        model = seeded(tiny_gpt, 9)
        accelerator = make_accelerator("fsdp2", units=("GPT2Block",))
        model, _ = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        accelerator.keeper.load("run", only=["model"])
        return accelerator.get_state_dict(model)

    assert_same(run(3, script)[0], seeded(tiny_gpt).state_dict())
    assert report("export", "run", "back")["step"] == 5
    assert report("diff", "hf", "back")["same"]
    again = transformers.AutoModelForCausalLM.from_pretrained("back")
    assert_same(again.state_dict(), seeded(tiny_gpt).state_dict())


def test_an_imported_adapter_loads_beside_the_live_base():
    def adapted():
        config = peft.LoraConfig(r=2, fan_in_fan_out=True, init_lora_weights=False)
        return peft.get_peft_model(seeded(tiny_gpt), config)

    seeded(adapted).save_pretrained("adapter")
    assert "lacks the frozen weights" in report("import", "adapter", "out")["warnings"][0]
    model = seeded(adapted, 9)
    with shardkeep.Keeper() as keeper:
        keeper.track(model=model)
        keeper.load("out")
    assert_same(model.state_dict(), seeded(adapted).state_dict())
    report("export", "out", "back")
    name = "adapter_model.safetensors"
    assert_same(load_file(f"back/{name}"), load_file(f"adapter/{name}"))


def test_one_file_is_imported_without_wrappers_and_never_over_anything():
    weight = torch.arange(6.0).reshape(2, 3)
    save_file({"module._orig_mod.w": weight, "module.n": torch.tensor(3)}, "é x.safetensors")
    report("import", "é x.safetensors", "out", "--object", "net")
    assert_same(shardkeep.read("out"), {"net/w": weight, "net/n": torch.tensor(3)})
    assert "not an empty folder" in report("import", "é x.safetensors", "out", status=2)["error"]
    assert "checkpoint already" in report("import", "out", "more", status=2)["error"]


def test_the_final_model_beside_a_runs_checkpoints_is_not_overlooked():
    with shardkeep.Keeper() as keeper:
        keeper.track(model=seeded(tiny_gpt))
        keeper.save("run/checkpoint-0")
    Path("run/model.safetensors").write_text("junk")
    assert [one["whole"] for one in report("verify", "run", status=1)["checkpoints"]] == [
        True,
        False,
    ]
    assert "stands for checkpoint-0" in report("inspect", "run")["warnings"][0]


def test_null_metadata_is_none():
    entry = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}
    header = json.dumps({"__metadata__": None, "w": entry}).encode()
    data = torch.tensor([3.0]).numpy().tobytes()
    Path("model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
    assert cli("import", "model.safetensors", "out").returncode == 0
    assert shardkeep.read("out")["model/w"].item() == 3
