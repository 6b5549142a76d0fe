"""Hugging Face folders, read straight into shards and into models with no memory."""

import copy
import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardkeep
from ages import in_dtype
from layouts import Parallel, cut_tensors, cut_to_stage, llama, qwen_moe, ranks_for, tokens, whole
from ranks import error_of, logged, peak_growth, run
from training import Net, assert_near, assert_same, seeded, under

from_pretrained = transformers.AutoModelForCausalLM.from_pretrained


def on_meta(make):
    with torch.device("meta"):
        return make()


def load(model, folder="hf"):
    with shardkeep.Keeper() as keeper:
        keeper.track(model=model)
        assert keeper.load(folder, only=["model"]) == 0
    return model


@pytest.mark.parametrize("layout", ["tp2", "fsdp4 ep2", "pp2 tp2"])
def test_experts_that_are_stored_apart_are_joined_and_cast_in_each_ranks_shards(layout):
    seeded(qwen_moe).bfloat16().save_pretrained("hf", max_shard_size="10KB")
    seeded(qwen_moe, 2).save_pretrained("other")
    expected = from_pretrained("hf", **in_dtype(torch.float32)).state_dict()

    def script(rank):
        job = Parallel(qwen_moe, layout, "other")
        load(job.model)
        assert not logged
        return job.whole_state()

    assert_same(under("model", run(ranks_for(layout), script)[0]), expected)


def tied_llama():
    return llama(tie_word_embeddings=True)


def test_a_sharded_model_on_the_meta_device_gets_memory_and_trains_as_the_pretrained_one():
    seeded(tied_llama).save_pretrained("hf")

    def losses_of(model, optimizer):
        losses = []
        for step in range(3):
            losses.append(model(tokens(step), labels=tokens(step)).loss)
            losses[-1].backward()
            optimizer.step(), optimizer.zero_grad()
        return [one.item() for one in losses]

    def script(rank):
        model = on_meta(tied_llama)
        for module in (*model.model.layers, model):
            fully_shard(module)
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model, optimizer=optimizer)
            assert "is on the meta device; load it first" in error_of(keeper.save)
            keeper.load("hf", only=["model"])
            losses = losses_of(model, optimizer)
            keeper.save().wait()
        assert not logged
        return losses

    stock = from_pretrained("hf")
    expected = losses_of(stock, torch.optim.SGD(stock.parameters(), 0.5))
    assert_near(run(3, script), [expected] * 3)
    resumed = load(on_meta(tied_llama), "checkpoints")
    assert_near(resumed(tokens(0)).logits, stock(tokens(0)).logits)


def test_the_last_stage_takes_its_tied_head_from_the_embedding():
    seeded(tied_llama).save_pretrained("hf")

    def script(rank):
        model = load(cut_to_stage(on_meta(tied_llama), rank, 2))
        return (model.lm_head if rank else model.model.embed_tokens).weight.detach()

    assert all(torch.equal(one, seeded(tied_llama).lm_head.weight) for one in run(2, script))


def neox():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 32}
    return transformers.GPTNeoXForCausalLM(
        transformers.GPTNeoXConfig(num_attention_heads=2, **sizes)
    )


@pytest.mark.parametrize("make", [neox, qwen_moe])
def test_a_model_after_to_empty_gets_renamed_weights_and_its_rotary_tables(make):
    seeded(make).save_pretrained("hf")
    model = load(on_meta(make).to_empty(device="cpu"))
    assert torch.equal(model(tokens(0)).logits, from_pretrained("hf")(tokens(0)).logits)


def test_a_base_model_takes_its_part_and_is_told_of_the_rest(caplog):
    seeded(llama).save_pretrained("hf")
    assert_same(load(on_meta(llama).model).state_dict(), seeded(llama).model.state_dict())
    assert "lm_head.weight is no part of a LlamaModel" in caplog.text


def test_an_adapted_model_takes_its_base_and_keeps_its_adapter():
    seeded(llama).save_pretrained("hf")
    model = peft.get_peft_model(seeded(llama, 1), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    adapter = {key: one.clone() for key, one in peft.get_peft_model_state_dict(model).items()}
    assert_same(peft.get_peft_model_state_dict(load(model)), adapter)
    assert_same(model.unload().state_dict(), seeded(llama).state_dict())


def test_any_module_takes_a_folder_with_its_own_keys():
    Path("hf").mkdir()
    state = seeded(Net).state_dict()
    save_file({key: one.clone() for key, one in state.items()}, "hf/model.safetensors")
    assert_same(load(seeded(Net, 1)).state_dict(), state)


def without_head(state):
    del state["lm_head.weight"]


def with_a_longer_head(state):
    state["lm_head.weight"] = torch.zeros(40, 16)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (without_head, "Missing from the checkpoint: lm_head.weight"),
        (with_a_longer_head, "lm_head.weight is F32 [40, 16] there but F32 [32, 16] here"),
        (None, "model.safetensors is cut short"),
    ],
)
def test_a_folder_that_one_stage_cannot_load_changes_none(edit, words):
    seeded(llama).save_pretrained("hf")
    file = Path("hf/model.safetensors")
    if edit:
        edit(state := {key: one.clone() for key, one in load_file(file).items()})
        save_file(state, file)
    else:
        file.write_bytes(file.read_bytes()[:-9])

    def script(rank):
        model = cut_to_stage(on_meta(llama), rank, 2)
        error = error_of(load, model)
        assert all(one.is_meta for one in model.parameters())
        return error

    assert all(words in error for error in run(2, script))


def test_a_folder_cannot_resume_an_optimizer():
    seeded(llama).save_pretrained("hf")
    model = llama()
    with shardkeep.Keeper() as keeper:
        keeper.track(model=model, optimizer=torch.optim.SGD(model.parameters()))
        assert 'as with only=["model"]' in error_of(keeper.load, "hf")


def large_moe():
    return qwen_moe(hidden_size=512, moe_intermediate_size=1024, num_experts=8)  # of 192 MiB


def test_neither_a_load_nor_an_import_holds_the_model():
    run(1, lambda _: large_moe().bfloat16().save_pretrained("hf"))

    def script(rank):
        model = fully_shard(on_meta(large_moe))
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model)
            load(on_meta(llama), "small")  # which imports what a load needs
            ctypes.CDLL(None).malloc_trim(0)  # or the weights may fit in what earlier tests freed
            return peak_growth(lambda: keeper.load("hf", only=["model"]))

    llama().save_pretrained("small")
    for growth in run(2, script):
        assert 96 <= growth < 96 + 32

    def peak_of(folder):
        command = [Path(sys.executable).with_name("shardkeep"), "import", folder, f"{folder}-out"]
        process = subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE)
        assert json.loads(process.stdout.read())["tensors"] > 0
        return os.wait4(process.pid, 0)[2].ru_maxrss / 1024

    qwen_moe().save_pretrained("tiny")
    assert peak_of("hf") < peak_of("tiny") + 32


@pytest.mark.hub
@pytest.mark.parametrize("layout", ["tp", "pp"])
def test_smollm2_gives_its_logits_from_shards(layout):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    prompt = transformers.AutoTokenizer.from_pretrained(folder)(
        "The capital of France is", return_tensors="pt"
    ).input_ids
    config = transformers.AutoConfig.from_pretrained(folder, use_cache=False)

    @torch.no_grad()
    def script(rank):
        model = on_meta(lambda: transformers.LlamaForCausalLM(config))
        if layout == "tp":
            cut_tensors(model, dist.init_device_mesh("cpu", (3,)), "layers")
            return whole(load(model, folder)(prompt).logits)
        given = [prompt]
        load(cut_to_stage(model, rank, 3), folder)
        if rank > 0:
            dist.recv_object_list(given, rank - 1)
        output = model(given[0])
        if rank < 2:
            dist.send_object_list([output], rank + 1)
        return output

    [expected] = run(
        1, lambda _: from_pretrained(folder, **in_dtype(torch.float32))(prompt).logits.detach()
    )
    torch.testing.assert_close(run(3, script, deadline=200)[2], expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("has_whole_config", [True, False])
def test_stages_that_are_numbered_from_0_export_all_layers(has_whole_config):
    whole = seeded(lambda: llama(num_hidden_layers=4))

    def script(rank):
        model = copy.deepcopy(whole)
        model.model.layers = nn.ModuleList(model.model.layers[2 * rank :][:2])
        model.config.num_hidden_layers = 4 if has_whole_config else 2
        names = {f"model.layers.{i}": f"model.layers.{2 * rank + i}" for i in range(2)}
        with shardkeep.Keeper() as keeper:
            keeper.track(model=shardkeep.stage(model, names))
            if rank == 0:
                keeper.export("model", "out")

    run(2, script)
    assert_same(load_file("out/model.safetensors"), whole.state_dict())
    assert Path("out/config.json").exists() == has_whole_config


def test_the_model_beside_a_runs_checkpoints_is_pointed_out_and_loads_by_its_files_name(caplog):
    final, earlier = seeded(llama), seeded(llama, 1)
    with shardkeep.Keeper({"checkpoint": {"dir": "hf"}}) as keeper:
        keeper.track(model=earlier)
        keeper.save()
    final.save_pretrained("hf")
    assert_same(load(llama()).state_dict(), earlier.state_dict())
    assert "hf stands for checkpoint-0; for the safetensors beside that" in caplog.text
    assert_same(load(llama(), "hf/model.safetensors").state_dict(), final.state_dict())
