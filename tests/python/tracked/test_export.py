"""Exports, from the command line and from a keeper, as from_pretrained() then loads them."""

import copy
import importlib
import math
import os
import resource
from pathlib import Path

import diffusers
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.optim.swa_utils import AveragedModel

import shardkeep
from ages import in_dtype
from exports import assert_same_folder, save
from frameworks import (
    UNET_UNITS,
    Script,
    denoising_loss,
    language_loss,
    make_accelerator,
    tiny_gpt,
    tiny_unet,
    twin,
)
from native import attempt
from ranks import BUILD, error_of, names_in, report, run
from shardkeep.diffusers import EMAModel
from training import assert_near, assert_same, seeded, under

TOKENS = torch.tensor([[3, 1, 4, 15, 9, 2, 6]])
load_language_model = transformers.AutoModelForCausalLM.from_pretrained


def assert_same_logits(actual, expected):
    assert torch.equal(actual.eval()(TOKENS).logits, expected.eval()(TOKENS).logits)


def train_and_save(kind, make):
    def rank_main(rank):
        script = Script(kind, make, language_loss, units=("GPT2Block",))
        script.train(2)
        if rank == 0:
            script.accelerator.save_state("saved")
            script.accelerator.keeper.export("model", "live")
        script.accelerator.end_training()

    run(2, rank_main)


@pytest.mark.parametrize("kind", ["ddp", "fsdp1 full_shard", "fsdp2", "deepspeed 3"])
def test_a_trained_language_model_gives_its_twins_outputs(kind):
    train_and_save(kind, tiny_gpt)
    assert report("export", "saved", "out")["warnings"] == []
    assert_same_folder("out", "live")
    model, loading = load_language_model("out", output_loading_info=True)
    assert not any(loading.values())
    assert model.lm_head.weight is model.transformer.wte.weight
    assert_near(model(TOKENS).logits, twin(2, tiny_gpt, language_loss)(TOKENS).logits)
    assert report("diff", "saved", "out")["same"]


def tiny_t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=23, **sizes))


def tied_through_memory():
    model = tiny_gpt()
    model.lm_head.weight = torch.nn.Parameter(model.transformer.wte.weight.data)
    return model


@pytest.mark.parametrize(
    "make", [tiny_gpt, lambda: tiny_gpt(tied=False), tied_through_memory, tiny_t5, tiny_unet]
)
def test_the_folder_is_the_one_that_the_library_saves(make):
    model = seeded(make)
    save(model=model)
    report("export", "saved", "out")
    model.save_pretrained("stock")
    assert_same_folder("out", "stock")


def test_files_have_a_size_limit_and_none_of_an_earlier_export_stays():
    for seed, limit in enumerate(["5GB", "4kB", "4kB", "8kB", "5GB"]):
        model = seeded(tiny_gpt, seed)
        save(model=model)
        files = report("export", "saved", "out", "--max-file-size", limit)["files"]
        assert names_in("out") == sorted(files + ["notes"] * (seed > 0))
        Path("out/notes").touch()
        assert ("model.safetensors.index.json" in files) == (limit != "5GB")
        for file in Path("out").glob("model-*"):
            assert sum(t.nbytes for t in load_file(file).values()) <= 1000 * int(limit[0])
        assert report("verify", "out")["warnings"] == []
        assert_same_logits(load_language_model("out"), model)


@pytest.mark.parametrize("rival", ["pytorch_model.bin", "adapter_config.json"])
def test_a_file_that_would_be_loaded_in_its_place_is_named_and_left_alone(rival):
    os.mkdir("out")
    Path("out", rival).touch()
    with shardkeep.Keeper() as keeper:
        keeper.track(model=tiny_gpt())
        keeper.save("saved").wait()
        assert rival in error_of(keeper.export, "model", "out")
    assert rival in report("export", "saved", "out", status=2)["error"]
    assert names_in("out") == [rival]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_dtype_rounds_as_torch_does(dtype):
    bits = torch.randint(-(2**31), 2**31, (1_100_000,), generator=torch.Generator().manual_seed(1))
    halves = torch.arange(-(2**15), 2**15).short()
    ties = halves.view(torch.float16)[:-1].float().lerp(halves.view(torch.float16)[1:].float(), 0.5)
    tensors = {
        "single": torch.cat([bits.int().view(torch.float32), ties]),
        "half": halves.view(torch.float16).clone(),
        "brain": halves.view(torch.bfloat16).clone(),
        "count": halves.long(),
    }
    model = nn.Module()
    for key, tensor in tensors.items():
        model.register_buffer(f"{key}_", tensor.nan_to_num(0, math.inf, -math.inf))
    save(model=model)
    warnings = report("export", "saved", "out", "--dtype", dtype)["warnings"]
    assert ("became infinite" in warnings[-1]) == (dtype != "float32")
    assert_same(load_file("out/model.safetensors"), model.to(getattr(torch, dtype)).state_dict())


def test_the_config_follows_the_dtype():
    save(model=seeded(tiny_gpt))
    report("export", "saved", "out", "--dtype", "BF16")
    assert_same_logits(load_language_model("out", **in_dtype("auto")), seeded(tiny_gpt).bfloat16())


def test_keys_choose_tensors_and_among_two_models_one_must_be_named():
    save(student=seeded(tiny_gpt), teacher=seeded(tiny_gpt, 1))
    assert "choose among student, teacher" in report("export", "saved", "out", status=2)["error"]
    report("export", "saved", "out", "--object", "teacher", "--keys", "lm_*", "--keys", "*ln_f.b*")
    teacher = seeded(tiny_gpt, 1).state_dict()
    expected = {key: teacher[key] for key in ("lm_head.weight", "transformer.ln_f.bias")}
    assert_same(load_file("out/model.safetensors"), expected)


def test_torchs_averaged_model_exports_as_the_model():
    average = AveragedModel(seeded(tiny_gpt, 1))
    save(model=seeded(tiny_gpt), ema=average)
    report("export", "saved", "out", "--object", "ema")
    assert_same_logits(load_language_model("out"), average.module)


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_diffusers_average_exports_as_its_unet(kind):
    def rank_main(rank):
        script = Script(kind, tiny_unet, denoising_loss, units=UNET_UNITS)
        ema = EMAModel(seeded(tiny_unet).parameters(), decay=0.5, min_decay=0.5)
        script.accelerator.register_for_checkpointing(ema)
        for _ in range(3):
            script.step()
            ema.step(script.model.parameters())
        script.accelerator.save_state("saved")
        return ema.state_dict()["shadow_params"]

    averages = run(2, rank_main)[0]
    report("export", "saved", "out", "--object", "custom")
    unet = diffusers.UNet2DConditionModel.from_pretrained("out")
    assert_same(dict(enumerate(unet.parameters())), dict(enumerate(averages)))
    assert not torch.equal(unet.conv_in.weight, shardkeep.read("saved")["model/conv_in.weight"])


def lora_config(**options):
    return peft.LoraConfig(r=2, fan_in_fan_out=True, init_lora_weights=False, **options)


def with_lora():
    return peft.get_peft_model(seeded(tiny_gpt), lora_config(task_type="CAUSAL_LM"))


@pytest.mark.parametrize("kind", ["fsdp2", "deepspeed 3"])
def test_a_trained_adapter_gives_its_twins_outputs(kind):
    train_and_save(kind, with_lora)
    files = report("export", "saved", "out")["files"]
    assert files == ["adapter_config.json", "adapter_model.safetensors"]
    assert_same_folder("out", "live")
    model = peft.PeftModel.from_pretrained(seeded(tiny_gpt), "out")
    assert_near(model(TOKENS).logits, twin(2, with_lora, language_loss)(TOKENS).logits)


ADAPTERS = {
    "dora": lora_config(use_dora=True),
    "with a head": lora_config(modules_to_save=["ln_f"], bias="lora_only"),
    "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    "two": lora_config(),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapters_folder_is_the_one_that_peft_saves(kind):
    model = peft.get_peft_model(seeded(tiny_gpt), copy.deepcopy(ADAPTERS[kind]))
    if kind == "two":
        model.add_adapter("second", lora_config(target_modules=["c_fc"]))
    save(model=model)
    report("export", "saved", "out")
    model.save_pretrained("stock")
    assert_same_folder("out", "stock")


def test_an_adapter_that_transformers_has_added_is_exported_as_it_saves_it():
    model = seeded(tiny_gpt)
    model.add_adapter(lora_config())
    save(model=model)
    report("export", "saved", "out")
    model.save_pretrained("stock")
    assert "generation_config.json" in names_in("out")
    assert_same_folder("out", "stock")


def test_an_adapter_that_peft_has_injected_names_its_base():
    seeded(tiny_gpt).save_pretrained("base")
    model = type(tiny_gpt()).from_pretrained("base")
    save(model=peft.inject_adapter_in_model(lora_config(), model))
    report("export", "saved", "out")
    assert peft.PeftConfig.from_pretrained("out").base_model_name_or_path == "base"


def test_a_model_with_code_of_its_own_is_exported_with_that(monkeypatch):
    Path("own_gpt.py").write_text(
        "import transformers\n"
        "class Config(transformers.GPT2Config): model_type = 'own'\n"
        "class Model(transformers.GPT2LMHeadModel): config_class = Config\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    own = importlib.import_module("own_gpt")
    own.Config.register_for_auto_class()
    own.Model.register_for_auto_class("AutoModelForCausalLM")
    model = own.Model(own.Config(n_layer=1, n_embd=4, n_head=2, vocab_size=9, n_positions=4))
    save(model=model)
    report("export", "saved", "out")
    model.save_pretrained("stock")
    assert "the export has Python files" in report("export", "saved", ".", status=2)["error"]
    for folder in ("out", "stock"):
        assert Path(folder, "own_gpt.py").read_text() == Path("own_gpt.py").read_text()
        Path(folder, "own_gpt.py").unlink()
    assert_same_folder("out", "stock")


def test_an_adapter_is_never_split():
    save(model=with_lora())
    files = report("export", "saved", "out", "--max-file-size", "100")["files"]
    assert files == ["adapter_config.json", "adapter_model.safetensors"]


def test_what_a_checkpoint_lacks_or_has_damaged_is_never_exported():
    def rank_main(rank):
        model = seeded(tiny_gpt)
        model.transformer.wpe.requires_grad_(False)
        accelerator = Script("local", lambda: model).accelerator
        accelerator.register_save_state_pre_hook(lambda models, weights, folder: weights.pop())
        accelerator.save_state("partial")

    run(1, rank_main)
    assert "left 1 of them out as frozen" in report("export", "partial", "out", status=1)["error"]
    save(model=tiny_gpt())
    (file,) = Path("saved").glob("*data0*")
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    assert file.name in report("export", "saved", "out", status=1)["error"]
    assert names_in(".") == ["partial", "saved"]


def test_what_an_earlier_export_or_a_pipeline_has_left_is_pointed_out():
    model = with_lora()
    save("one", model=model)
    model.add_adapter("second", lora_config(target_modules=["c_fc"]))
    save("two", model=model)
    assert report("export", "two", "out")["warnings"] == []
    assert "out/second stays" in report("export", "one", "out")["warnings"][0]
    assert "'second' is not compared" in report("diff", "two", "out")["warnings"][0]
    Path("out/model_index.json").touch()
    assert "model_index.json" in report("export", "one", "out", status=2)["error"]


def test_a_quantized_models_scales_are_not_rounded():
    Path("hf").mkdir()
    save_file({"scale": torch.ones(1)}, "hf/model.safetensors")
    Path("hf/config.json").write_text('{"quantization_config":{"bits":4}}')
    attempt(BUILD / "bin/shardkeep", "import", "hf", "saved")
    assert "is quantized" in report("export", "saved", "out", "--dtype", "bf16", status=2)["error"]


def test_a_file_size_may_have_a_fraction():
    save(model=nn.ParameterList([torch.ones(150) for _ in range(4)]))
    assert len(report("export", "saved", "out", "--max-file-size", "1.5kB")["files"]) == 2 + 1
    for size, cause in (("5XB", "xb unit not recognized"), ("big", "'big' is not a size")):
        assert cause in report("export", "saved", "out", "--max-file-size", size, status=2)["error"]


def test_a_tensor_is_never_whole_in_memory():
    def cap_memory():
        resource.setrlimit(resource.RLIMIT_AS, (100 << 20, 100 << 20))

    save(model=nn.Embedding.from_pretrained(torch.arange(2.0**25).reshape(2, -1)))
    for command in ("export saved out", "import out again", "diff saved again --object model"):
        result = attempt(BUILD / "bin/shardkeep", *command.split(), preexec_fn=cap_memory)
        assert result.returncode == 0, result.stdout + result.stderr
    assert under("model", shardkeep.read("again"))["weight"][1, -4] == 2**25 - 4


class WithATower(transformers.GPT2LMHeadModel):
    def save_pretrained(self, folder):
        kept = {key: one for key, one in self.state_dict().items() if "tower" not in key}
        super().save_pretrained(folder, state_dict=kept)


def test_a_job_runs_a_models_own_save_pretrained_and_the_command_says_that_it_cannot():
    model = WithATower(tiny_gpt(tied=False).config)
    model.tower = nn.Linear(2, 2)
    model.save_pretrained("own")
    with shardkeep.Keeper() as keeper:
        keeper.track(model=model)
        keeper.save()
        keeper.export("model", "live")
    assert_same_folder("live", "own")
    (warning,) = report("export", "checkpoints", "out")["warnings"]
    assert "WithATower has a save_pretrained() of its own" in warning


@pytest.mark.parametrize("has_hook", [True, False])
def test_no_second_model_is_left_out_without_a_word(has_hook):
    name, joined = "pytorch_lora_weights.safetensors", {"text_encoder.lora": torch.ones(2)}

    def script(_):
        accelerator = make_accelerator("local")
        accelerator.prepare(tiny_gpt(), tiny_gpt())
        if has_hook:
            accelerator.register_save_state_pre_hook(
                lambda *args: save_file(joined, f"{args[2]}/{name}")
            )
        accelerator.save_state("saved")

    run(1, script)
    warnings = report("export", "saved", "out")["warnings"]
    assert ["further models (model_1)" in one for one in warnings] == [True] * (not has_hook)
    if has_hook:
        assert names_in("out") == [name]
        assert_same(load_file(f"out/{name}"), joined)
    assert report("export", "saved", "one", "--object", "model")["warnings"] == []
