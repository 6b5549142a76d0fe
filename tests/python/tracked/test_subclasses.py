"""Tensor subclasses that flatten to plain tensors, and other quantized weights."""

import functools
import importlib
from pathlib import Path

import bitsandbytes
import peft
import pytest
import torch
import torch.distributed as dist
import torchao.optim
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard
from torchao import quantization
from torchao.prototype.quantized_training import int8_weight_only_quantized_training

import shardkeep
from ages import in_dtype, is_older
from layouts import llama, tokens
from ranks import error_of, manifest_of, report, run
from shardkeep.transformers import Trainer
from trainers import arguments, weights_in
from training import assert_same, local, seeded, under

X = torch.randn(4, 128, generator=torch.Generator().manual_seed(0))


def net(rows=128):
    return nn.Sequential(nn.Linear(128, rows), nn.Tanh(), nn.Linear(rows, 128))


def leaves(tensor, name=""):
    if not hasattr(tensor, "__tensor_flatten__"):
        return {name: tensor.detach().clone()}
    inner = (
        leaves(getattr(tensor, key), f"{name}.{key}") for key in tensor.__tensor_flatten__()[0]
    )
    return {key: leaf for one in inner for key, leaf in one.items()}


def flat(state):
    return {k: leaf for key, one in state.items() for k, leaf in leaves(local(one), key).items()}


def train(kind, last, make=net, prepare=lambda model: model):
    """All ranks get the same batch, so 1, 2 and 4 of them agree in every bit."""

    def script(rank):
        torch.compiler.set_stance("force_eager")  # compiling its step takes a minute
        is_new = not has_saved()
        model = prepare(seeded(make, 0 if is_new else 1))
        if dist.get_world_size() > 1:
            fully_shard(model)
        optimizer = kind([one for one in model.parameters() if one.requires_grad], 0.01)
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model, optimizer=optimizer)
            for _ in range(keeper.load(), last):
                torch.manual_seed(0)
                model(X).square().mean().backward()
                optimizer.step(), optimizer.zero_grad()
            if rank == 0:
                keeper.save().wait()
            dist.barrier()

    return script


def has_saved():
    return Path("checkpoints").exists()


def unbroken(ranks, script):
    Path("checkpoints").rename("resumed")
    run(ranks, script)
    return flat(shardkeep.read("resumed")), flat(shardkeep.read("checkpoints"))


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_a_low_bit_optimizer_resumes_bit_for_bit_on_other_layouts(name):
    kind = getattr(torchao.optim, name)
    for steps, ranks in enumerate((2, 4, 1, 2), 1):
        run(ranks, train(kind, steps))
        assert type(
            shardkeep.read("checkpoints")["optimizer/0.weight/exp_avg"]
        ).__name__.startswith("OptimState")
    assert_same(*unbroken(1, train(kind, 4)))


def test_state_that_only_some_shards_quantize_resumes_on_its_own_layout_and_refuses_another():
    def script(steps):
        return train(torchao.optim.AdamW8bit, steps, lambda: net(rows=67))

    run(2, script(1))
    run(2, script(2))
    optimizer = manifest_of("checkpoints/checkpoint-2")["objects"][1]
    assert optimizer["bound_to_layout"]
    errors = run(1, lambda rank: error_of(script(3), rank))
    assert "only on the layout that saved it" in errors[0]
    assert_same(*unbroken(2, script(2)))


def with_int8_training(model):
    quantization.quantize_(model, int8_weight_only_quantized_training())
    return model


def test_weights_that_train_in_int8_resume_exactly_and_load_on_another_layout():
    def script(steps):
        return train(torchao.optim._AdamW, steps, prepare=with_int8_training)

    run(2, script(1))
    run(2, script(2))
    resumed, expected = unbroken(2, script(2))
    assert_same(resumed, expected)
    for ranks in (1, 4):
        run(ranks, script(2))  # which only loads, and saves again
        assert_same(flat(shardkeep.read("checkpoints")), expected)


def with_nf4(model):
    to_nf4 = (torchao.dtypes if is_older("torchao", "0.17") else quantization).to_nf4
    for layer in (model[0], model[2]):
        layer.weight = nn.Parameter(to_nf4(layer.weight.detach(), 64, 16), requires_grad=False)
    return model


def with_int8(model):
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    return model


@pytest.mark.parametrize(("quantize", "ranks"), [(with_int8, 1), (with_nf4, 1), (with_nf4, 2)])
def test_quantized_weights_are_loaded_in_place_and_gathered_whole(quantize, ranks):
    expected = quantize(seeded(net))

    def script(rank):
        model, other = (quantize(seeded(net, seed)) for seed in range(2))
        if ranks > 1:
            fully_shard(model), fully_shard(other)
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model)
            keeper.save().wait()
            keeper.track(model=other)
            keeper.load()
            if rank == 0:
                assert_same(flat(keeper.state_dict("model")), flat(expected.state_dict()))
                assert torch.equal(keeper.gather("model")(X), expected(X))
            assert torch.equal(other(X), expected(X))

    run(ranks, script)


def test_a_plain_model_refuses_quantized_weights():
    with shardkeep.Keeper() as keeper:
        keeper.track(model=with_int8(net()))
        keeper.save().wait()
        keeper.track(model=net())
        assert "Missing from the checkpoint: 0.weight" in error_of(keeper.load)


def quantized_base():
    if is_older("transformers", "4.56"):  # which takes bitsandbytes to need a GPU
        checks = importlib.import_module("transformers.integrations.bitsandbytes")
        checks._validate_bnb_multi_backend_availability = bool
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_quant_storage=torch.float32,
    )
    load = transformers.AutoModelForCausalLM.from_pretrained
    base = load("base", quantization_config=settings, device_map="cpu", **in_dtype(torch.float32))
    assert type(base.model.layers[0].mlp.up_proj.weight) is bitsandbytes.nn.Params4bit
    return base


def train_qlora(engine, last, then=lambda keeper: None):
    def rank_main(rank):
        lora, base = peft.LoraConfig(r=4, target_modules=["q_proj"]), quantized_base()
        model = seeded(lambda: peft.get_peft_model(base, lora), int(has_saved())).train()
        wrap = {"fsdp2": fully_shard, "ddp": nn.parallel.DistributedDataParallel}
        model = wrap[engine](model) if engine else model
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model, optimizer=optimizer)
            for step in range(keeper.load(), last):
                model(tokens(step), labels=tokens(step)).loss.backward()
                optimizer.step(), optimizer.zero_grad()
            result = (keeper.save().wait(), then(keeper))[1] if rank == 0 else None
            dist.barrier()
        return result

    return rank_main


@pytest.fixture
def _base():
    seeded(lambda: llama(hidden_size=64, intermediate_size=64)).save_pretrained("base")


@pytest.mark.usefixtures("_base")
def test_qlora_goes_round_other_layouts_and_is_gathered_and_exported():
    def look(keeper):
        keeper.export("model", "adapter")
        gathered = keeper.gather("model").eval()
        served = peft.PeftModel.from_pretrained(quantized_base(), "adapter")
        # On some CPUs bitsandbytes has another kernel for inputs that need no gradient.
        with torch.no_grad():
            assert torch.equal(gathered(tokens(0)).logits, served(tokens(0)).logits)
        # That one repacks the weight and its scales in place.
        again = keeper.gather("model").eval()
        with torch.no_grad():
            assert torch.equal(again(tokens(0)).logits, served(tokens(0)).logits)

    for steps, (ranks, engine) in enumerate([(2, "fsdp2"), (1, ""), (2, "ddp"), (4, "fsdp2")], 1):
        run(ranks, train_qlora(engine, steps, look))
    assert_same(*unbroken(1, train_qlora("", 4)))


@pytest.mark.variant
@pytest.mark.usefixtures("_base")
def test_a_qlora_run_of_trainer_is_merged_into_its_unquantized_base():
    def rank_main(rank):
        lora = peft.LoraConfig(r=4, target_modules=["q_proj"])
        rows = [{"input_ids": row, "labels": row} for row in tokens(0)]
        model = peft.get_peft_model(quantized_base(), lora)
        Trainer(model, arguments("local", max_steps=1), train_dataset=rows).train()

    run(1, rank_main)
    report("export", "run", "merged", "--merge-adapter", "--base", "base")
    base = transformers.AutoModelForCausalLM.from_pretrained("base")
    expected = peft.PeftModel.from_pretrained(base, "run/checkpoint-1").merge_and_unload()
    assert_same(weights_in("merged"), expected.state_dict())


@pytest.mark.usefixtures("_base")
def test_a_4_bit_base_comes_back_with_its_scales():
    run(2, train_qlora("fsdp2", 1))
    saved = flat(under("model", shardkeep.read("checkpoints")))
    seeded(lambda: llama(hidden_size=64, intermediate_size=64), 1).save_pretrained("base")
    assert any(key.endswith("absmax") for key in saved)
    assert_same(run(1, train_qlora("", 1, lambda keeper: keeper.state_dict("model")))[0], saved)


@pytest.mark.usefixtures("_base")
@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_qlora_resumes_exactly_with_its_4_bit_base(engine):
    script = functools.partial(train_qlora, engine)
    run(2, script(1))
    run(2, script(3))
    assert_same(*unbroken(2, script(3)))
