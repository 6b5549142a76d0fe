"""Exports whose keys or values are not those in memory, of submodules, and with merged adapters."""

import json
from pathlib import Path

import diffusers
import huggingface_hub
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import shardkeep
from ages import is_older, since
from architectures import tiny_llama, tiny_mixtral
from exports import assert_same_folder, contents, save
from frameworks import Script, language_loss, tiny_gpt, tiny_unet
from ranks import error_of, names_in, report, run
from trainers import make_trainer
from training import assert_same, seeded


@pytest.mark.parametrize("kind", ["fsdp2", "deepspeed 3"])
def test_fused_experts_are_split_from_any_shards_and_compared_as_split(kind):
    def rank_main(rank):
        script = Script(kind, tiny_mixtral, language_loss, units=("MixtralDecoderLayer",))
        if rank == 1:
            script.accelerator.save_state("saved")
            script.accelerator.keeper.export("model", "live")
        script.accelerator.end_training()

    run(2, rank_main)
    seeded(tiny_mixtral).save_pretrained("stock")
    assert_same_folder("live", "stock")
    assert report("diff", "saved", "stock")["same"]
    seeded(tiny_mixtral, 1).save_pretrained("other")
    differing = [one["name"] for one in report("diff", "saved", "other", status=1)["tensors"]]
    assert "model.layers.0.block_sparse_moe.experts.2.w3.weight" in differing
    report("export", "saved", "narrow", "--dtype", "bf16")
    seeded(tiny_mixtral).bfloat16().save_pretrained("stock")
    assert_same_folder("narrow", "stock")


class Rearranging(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(5, 6), nn.Linear(5, 6)

    def forward(self, x):
        return self.first(x) + self.second(x)

    def state_dict(self, *args, **kwargs):
        state = super().state_dict(*args, **kwargs)
        if type(self.first.weight).__name__ == "DTensor":
            return state  # these would be collectives
        both = torch.stack([state.pop("first.weight"), state.pop("second.weight")], -1)
        state["interleaved"] = both.reshape(6, 10).T.contiguous()[1:]
        state["first.bias"] = state["first.bias"].view(2, 3).T.reshape(-1)
        return state


class Computing(Rearranging):
    def state_dict(self, *args, **kwargs):
        state = nn.Module.state_dict(self, *args, **kwargs)
        return state | {
            "first.weight": state["first.weight"].half(),
            "first.bias": 2 * state["first.bias"],
        }


@pytest.mark.parametrize("make", [Rearranging, Computing])
@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_an_export_has_what_the_models_own_state_dict_gives(kind, make):
    def rank_main(rank):
        script = Script(kind, make, units=())
        if rank == 0:
            script.accelerator.save_state("saved")
            script.accelerator.keeper.export("model", "live")
            script.accelerator.save_model(script.model, "bare")
        script.accelerator.end_training()

    run(2, rank_main)
    folders = ["live", "bare"]
    if (kind, make) == ("fsdp2", Computing):
        assert "only a running job" in report("export", "saved", "out", status=1)["error"]
    else:
        folders.append(report("export", "saved", "out")["path"])
    for folder in folders:
        assert_same(load_file(f"{folder}/model.safetensors"), seeded(make).state_dict())


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.policy, self.heads = tiny_mixtral(), nn.ModuleDict({"value": nn.Linear(8, 1)})


def test_a_submodule_is_exported_as_it_would_save_itself():
    model = seeded(Pair)
    with shardkeep.Keeper() as keeper:
        keeper.track(model=model)
        keeper.save("saved")
        keeper.export("model", "live", submodule="policy")
        keeper.export("model", "live-head", submodule="heads.value")
        assert "no submodule 'head'" in error_of(keeper.export, "model", "x", submodule="head")
    model.policy.save_pretrained("stock")
    report("export", "saved", "out", "--submodule", "policy")
    report("export", "saved", "head", "--submodule", "heads.value")
    for folder in ("out", "live"):
        assert_same_folder(folder, "stock")
    for folder in ("head", "live-head"):
        assert_same(load_file(f"{folder}/model.safetensors"), model.heads.value.state_dict())
    error = report("export", "saved", "x", "--submodule", "head", status=2)["error"]
    assert "its own children: heads, policy" in error


def lora(model, targets, **options):
    config = peft.LoraConfig(
        r=2, lora_alpha=6, target_modules=targets, init_lora_weights=False, **options
    )
    if isinstance(model, diffusers.ModelMixin):
        model.add_adapter(config)
        return model
    return peft.get_peft_model(model, config)


@since("diffusers", "0.34", "alpha in an adapter's file")
def test_a_pipeline_loads_a_diffusers_adapter_with_its_alpha_from_one_file():
    unet = seeded(lambda: lora(tiny_unet(), ["to_q", "conv_in"]))
    save(model=unet)
    files = report("export", "saved", "out", "--max-file-size", "100")["files"]
    assert files == ["pytorch_lora_weights.safetensors"]
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    pipeline = diffusers.StableDiffusionPipeline(
        None, None, None, seeded(tiny_unet), scheduler, None, None, requires_safety_checker=False
    )
    pipeline.load_lora_weights("out")
    inputs = torch.ones(1, 4, 4, 4), 3, torch.ones(1, 3, 6)
    assert torch.equal(pipeline.unet(*inputs).sample, unet(*inputs).sample)


def test_a_variant_stays_beside_an_export():
    seeded(tiny_unet, 1).save_pretrained("out", variant="ema", max_shard_size="20KB")
    save(model=seeded(tiny_unet))
    report("export", "saved", "out", "--max-file-size", "20kB")
    for seed, variant in enumerate([None, "ema"]):
        loaded = diffusers.UNet2DConditionModel.from_pretrained("out", variant=variant)
        assert_same(loaded.state_dict(), seeded(tiny_unet, seed).state_dict())


def test_a_trainers_checkpoint_can_be_served_and_its_export_has_the_tokenizer():
    def rank_main(rank):
        trainer = make_trainer("local", max_steps=1)
        trainer.processing_class.chat_template = {"default": "{{ 1 }}", "tools": "{{ 2 }}"}
        trainer.train()

    run(1, rank_main)
    report("export", "run", "out")
    for folder in ("out", "run/checkpoint-1"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert (tokenizer("3 4").input_ids, tokenizer.chat_template["tools"]) == ([3, 4], "{{ 2 }}")
    assert not {"trainer_state.json", "training_args.bin"} & set(names_in("out"))
    index = json.loads(Path("run/checkpoint-1/model.safetensors.index.json").read_text())
    weights = load_file("out/model.safetensors")
    assert index["weight_map"] == dict.fromkeys(weights, "model.safetensors")
    assert index["metadata"]["total_size"] == sum(one.nbytes for one in weights.values())


def test_the_export_of_a_trainers_checkpoint_has_its_processor(monkeypatch):
    if is_older("transformers", "5"):  # which insists on the class that this names
        monkeypatch.setattr(
            transformers.WhisperProcessor, "tokenizer_class", "PreTrainedTokenizerFast"
        )

    def rank_main(rank):
        trainer = make_trainer("local", max_steps=1)
        sound = transformers.WhisperFeatureExtractor(feature_size=7)
        trainer.processing_class = transformers.WhisperProcessor(sound, trainer.processing_class)
        trainer.train()

    run(1, rank_main)
    report("export", "run", "out")
    processor = transformers.AutoProcessor.from_pretrained("out")
    assert processor.feature_extractor.feature_size == 7
    assert processor.tokenizer("3 4").input_ids == [3, 4]


class OnTheHub(nn.Module, huggingface_hub.PyTorchModelHubMixin):
    def __init__(self, width: int = 2):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, width), nn.Linear(width, 5)
        self.head.weight = self.embed.weight


def test_a_model_with_the_hubs_mixin_is_exported_as_it_saves_itself():
    model = OnTheHub(width=3)
    model.save_pretrained("stock")
    save(model=model)
    assert report("export", "saved", "out")["warnings"] == []
    assert_same_folder("out", "stock")
    assert_same(OnTheHub.from_pretrained("out").state_dict(), model.state_dict())


def own_layers():
    layers = {"tokens": nn.Embedding(7, 4), "filter": nn.Conv2d(4, 3, 3), "head": nn.Linear(3, 2)}
    return nn.ModuleDict(layers | {"norm": nn.LayerNorm(2)})


MERGED = {
    "tied": lambda: lora(tiny_gpt(), ["c_attn"], fan_in_fan_out=True, modules_to_save=["ln_f"]),
    "dora": lambda: lora(tiny_mixtral(), ["q_proj"], use_dora=True),
    "own": lambda: lora(own_layers(), ["tokens", "filter", "head"], modules_to_save=["norm"]),
}


@pytest.mark.parametrize("name", ["tied", "own", pytest.param("dora", marks=pytest.mark.variant)])
def test_a_merged_export_is_what_peft_merges(name):
    model = seeded(MERGED[name])
    save(model=model)
    files = report("export", "saved", "out", "--merge-adapter")["files"]
    assert files == names_in("out")
    merged = model.merge_and_unload()
    if name == "own":
        assert_same(load_file("out/model.safetensors"), merged.state_dict())
    else:
        merged.save_pretrained("stock")
        assert_same_folder("out", "stock")


@pytest.mark.variant
@pytest.mark.parametrize("is_merged", [False, True])
def test_the_adapter_that_was_active_at_the_save_is_merged_once(is_merged):
    model = seeded(lambda: lora(tiny_llama(), ["q_proj"]))
    model.add_adapter("second", peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    with shardkeep.Keeper() as keeper:
        keeper.track(model=model)
        keeper.save("earlier")
        model.set_adapter("second")
        if is_merged:
            model.merge_adapter()
        keeper.save("saved")
    report("export", "saved", "out", "--merge-adapter")
    merged = model.unload() if is_merged else model.merge_and_unload()
    assert_same(load_file("out/model.safetensors"), merged.state_dict())


@pytest.mark.variant
def test_a_diffusers_adapter_is_merged():
    unet = seeded(lambda: lora(tiny_unet(), ["to_q", "conv_in"]))
    save(model=unet)
    report("export", "saved", "out", "--merge-adapter", "--dtype", "bf16")
    unet.fuse_lora()
    unet.unload_lora()
    expected = {key: one.bfloat16() for key, one in unet.state_dict().items()}
    assert_same(contents("out")["diffusion_pytorch_model.safetensors"], expected)


def test_a_base_that_was_left_out_is_loaded_for_the_merge_and_must_be_the_same():
    def adapted():
        return lora(transformers.LlamaForCausalLM.from_pretrained("base"), ["q_proj"])

    seeded(tiny_llama).save_pretrained("base")
    seeded(tiny_llama, 1).save_pretrained("other")
    run(2, lambda rank: make_trainer("fsdp2", model=adapted, max_steps=1).train())
    assert "tokenizer.json" in report("export", "run", "out", "--merge-adapter")["files"]
    base = transformers.LlamaForCausalLM.from_pretrained("base")
    merged = peft.PeftModel.from_pretrained(base, "run/checkpoint-1").merge_and_unload()
    assert_same(load_file("out/model.safetensors"), merged.state_dict())
    error = report("export", "run", "out", "--merge-adapter", "--base", "other", status=1)["error"]
    assert "other values than in the job that saved it" in error
