"""What unwrap_model gives, on one rank and on all."""

import copy
import functools
import inspect
import io
import types
import weakref
from pathlib import Path

import diffusers
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import shardkeep
from ages import since
from engines import Wide, with_lora
from frameworks import (
    SHARDED,
    TYPES,
    UNET_UNITS,
    Script,
    denoising_loss,
    language_loss,
    make_accelerator,
    tiny_gpt,
    tiny_unet,
    twin,
)
from ranks import error_of, logged, run
from shardkeep._compat.process_group import count_collectives
from training import assert_near, assert_same, seeded, under
from variants import leaving_to_soak

X = torch.linspace(-1, 1, 10).view(2, 5)
PROMPT = torch.tensor([[3, 1, 4]])
GPT = {"units": ("GPT2Block",)}


def generate(model):
    return model.generate(PROMPT, max_new_tokens=5, do_sample=False, pad_token_id=0).tolist()


def gpt_with_lora():
    config = peft.LoraConfig(
        r=2, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False
    )
    return peft.get_peft_model(tiny_gpt(), config)


@pytest.mark.parametrize(
    "kind",
    leaving_to_soak([*TYPES, "fsdp1 full_shard flat compile", "fsdp2 compile"], "fsdp2 compile"),
)
def test_one_rank_generates_and_saves_with_no_collective_and_training_goes_on(kind):
    def rank_main(rank):
        script, tokens = Script(kind, tiny_gpt, language_loss, **GPT), []
        model = script.unwrapped()
        assert isinstance(model, transformers.GPT2LMHeadModel)
        assert type(model).__name__ == "GPT2LMHeadModel"
        assert "input_ids" in inspect.signature(model.forward).parameters
        for step in (1, 2):
            script.step()
            if rank == 0:
                before = count_collectives()
                tokens.append(generate(model.eval()))
                logits = model(PROMPT).logits.detach()
                model.train().save_pretrained(f"step-{step}")
                assert count_collectives() == before
        script.step()
        return tokens, logits if rank == 0 else None, model.state_dict()

    results = run(2, rank_main)
    expected = [twin(step, tiny_gpt, language_loss) for step in (1, 2, 3)]
    assert results[0][0] == [generate(model) for model in expected[:2]]
    assert_near(results[0][1], expected[1](PROMPT).logits)
    assert_near(results[1][2], expected[2].state_dict())
    loaded = transformers.AutoModelForCausalLM.from_pretrained("step-2")
    assert loaded.config.architectures == ["GPT2LMHeadModel"]
    assert_near(loaded.state_dict(), expected[1].state_dict())
    assert "lm_head.weight" not in load_file("step-2/model.safetensors")


@pytest.mark.parametrize("kind", SHARDED)
def test_adapters_are_switched_saved_and_merged_through_the_unwrapped_model(kind):
    def rank_main(rank):
        script = Script(kind, gpt_with_lora, language_loss, **GPT)
        script.train(1)
        model = script.unwrapped()
        if rank == 0:
            model.save_pretrained("adapter")
            model.merge_and_unload().save_pretrained("merged")
        with torch.no_grad():
            with model.disable_adapter():
                base = script.model(PROMPT).logits
            return base, script.model(PROMPT).logits, generate(model)

    base, tuned, tokens = run(2, rank_main)[0]
    expected = twin(1, gpt_with_lora, language_loss)
    assert_near(base, seeded(tiny_gpt)(PROMPT).logits)
    assert_near(tuned, expected(PROMPT).logits)
    assert tokens == generate(expected)
    assert_near(peft.PeftModel.from_pretrained(seeded(tiny_gpt), "adapter")(PROMPT).logits, tuned)
    assert_near(transformers.AutoModelForCausalLM.from_pretrained("merged")(PROMPT).logits, tuned)


@pytest.mark.parametrize("kind", SHARDED)
def test_a_forward_that_all_ranks_enter_with_gradients_trains_the_live_model(kind):
    def rank_main(rank):
        script = Script(kind)
        script.model = script.unwrapped()
        script.train(2)
        return script.model.state_dict()

    assert_near(run(2, rank_main)[0], twin(2).state_dict())


@pytest.mark.parametrize(
    "kind",
    [
        "ddp",
        "fsdp1 full_shard compile",
        pytest.param(
            "fsdp2",
            marks=since("accelerate", "1.10", "mixed precision under FSDP2 for a plain module"),
        ),
    ],
)
def test_unwrapping_leaves_the_live_model_compiled_and_in_mixed_precision(kind):
    def rank_main(rank):
        script = Script(kind, mixed_precision="bf16")
        modules = list(script.model.modules())
        with torch.no_grad():
            before = script.model(X)
            exact = script.accelerator.unwrap_model(script.model, keep_fp32_wrapper=False)(X)
            torch.testing.assert_close(script.unwrapped()(X.bfloat16()), before, atol=0.02, rtol=0)
            assert_same({"y": script.model(X)}, {"y": before})
        assert list(script.model.modules()) == modules
        return before, exact

    narrow, exact = run(2, rank_main)[0]
    assert torch.equal(exact, twin(0)(X))
    assert not torch.equal(narrow, exact)


@pytest.mark.parametrize("kind", SHARDED)
def test_the_unwrapped_model_passes_for_its_class_and_copies_whole(kind):
    def rank_main(rank):
        script = Script(kind, tiny_unet, denoising_loss, units=UNET_UNITS)
        unet = script.unwrapped()
        assert isinstance(tiny_unet(), type(unet))
        assert unet.__class__ is diffusers.UNet2DConditionModel
        assert script.accelerator.unwrap_model(unet) is unet
        unet.register_to_config(sample_size=16)
        if rank == 1:
            unet.save_pretrained("unet")
            assert type(type(unet).from_pretrained("unet")) is diffusers.UNet2DConditionModel
            pickled = io.BytesIO()
            torch.save(unet.down_blocks[1], pickled)
            block = torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)
            return copy.deepcopy(unet).state_dict(), block.state_dict()

    whole, block = run(2, rank_main)[1]
    assert_same(whole, twin(0, tiny_unet).state_dict())
    assert_same(block, twin(0, tiny_unet).down_blocks[1].state_dict())
    assert diffusers.UNet2DConditionModel.load_config("unet")["sample_size"] == 16


@pytest.mark.parametrize("kind", ["ddp", *SHARDED])
def test_a_cast_on_one_rank_is_what_that_rank_saves(kind):
    def rank_main(rank):
        script = Script(kind)
        script.train(1)
        if rank == 0:
            script.unwrapped().to(torch.float64)
            assert next(script.unwrapped().parameters()).dtype == torch.float64
            script.accelerator.save_model(script.model, "out")
        if kind != "ddp":
            script.train(1)
            return script.unwrapped().state_dict()

    later = run(2, rank_main)[0]
    expected = {key: tensor.double() for key, tensor in twin(1).state_dict().items()}
    assert_near(load_file("out/model.safetensors"), expected)
    assert kind == "ddp" or assert_near(later, twin(2).state_dict()) is None


@pytest.mark.parametrize("kind", SHARDED)
def test_weights_loaded_on_all_ranks_train_and_those_loaded_on_one_never_reach_the_shards(kind):
    first, other = twin(0).state_dict(), seeded(Wide, 5).state_dict()

    def rank_main(rank):
        script = Script(kind, seed=1)
        model = script.unwrapped()
        with torch.no_grad():
            script.model(X)
        with pytest.raises(RuntimeError, match=r"Missing key.*first\.bias"):
            model.load_state_dict({"first.weight": first["first.weight"]})
        if rank == 0:
            script.accelerator.save_state("aside")
        model.load_state_dict(first)
        script.train(1)
        if rank == 0:
            model.load_state_dict(other)
            assert_same(model.state_dict(), other)
            assert "other weights on only some ranks" in error_of(
                script.accelerator.save_state, "out"
            )
        script.train(1)
        assert rank == 1 or "training goes on without them" in logged[-1]
        return model.state_dict()

    assert_near(run(2, rank_main)[0], twin(2).state_dict())
    assert not Path("out").exists()


def test_one_ranks_many_forwards_gather_once_until_the_weights_change():
    def rank_main(rank):
        script = Script("fsdp2")
        core, gathers, outputs = script.accelerator.keeper._core, [], []
        gather = core.gather
        core.gather = lambda *selection: gathers.append(1) or gather(*selection)
        for _ in range(2):
            with torch.no_grad():
                outputs += [script.unwrapped()(X) for _ in range(3) if rank == 0]
                dist.barrier()
                for parameter in script.model.parameters():
                    parameter.data.zero_()
        return len(gathers), outputs

    gathers, outputs = run(2, rank_main)[0]
    assert gathers == 2
    assert [bool(output.any()) for output in outputs] == [True] * 3 + [False] * 3


def test_frozen_weights_that_changed_before_they_were_read_are_an_error():
    def rank_main(rank):
        model = Script("fsdp2", with_lora).unwrapped()
        other = seeded(with_lora, 3).state_dict()
        first, second = model.state_dict(), model.state_dict()
        model.load_state_dict({key: t for key, t in other.items() if "lora" in key}, strict=False)
        model.load_state_dict(first)
        assert_same(dict(model.state_dict()), twin(0, with_lora).state_dict())
        model.load_state_dict(other)
        assert "have changed since this state dict was made" in error_of(
            model.load_state_dict, second
        )

    twin(0, with_lora)
    run(2, rank_main)


@pytest.mark.parametrize("kind", SHARDED)
def test_a_load_of_one_weight_on_all_ranks_is_no_mixture_though_some_hold_none_of_it(kind):
    def rank_main(rank):
        script = Script(kind)
        model, expected = script.unwrapped(), twin(0).state_dict() | {"head.bias": torch.ones(1)}
        model.load_state_dict({"head.bias": torch.ones(1)}, strict=False)
        assert_near(dict(model.state_dict()), expected)
        script.accelerator.save_state("out")
        assert_near(under("model", shardkeep.read("out")), expected)

    twin(0)
    run(2, rank_main)


class Doubling:
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, x):
        return 2 * self.inner(x)


@pytest.mark.parametrize("kind", ["method", "function", "partial", "object", "default", "weak"])
def test_a_copy_runs_on_its_own_weights_however_its_forward_was_wrapped(kind):
    def wrap(module):
        inner = module.forward

        @functools.wraps(inner)
        def doubled(x, *, factor=2):
            return factor * inner(x)

        module.forward = {
            "method": types.MethodType(lambda _, x: doubled(x), module),
            "function": doubled,
            "partial": functools.partial(doubled, factor=2),
            "object": Doubling(inner),
            "default": lambda x, inner=[inner]: 2 * inner[0](x),
            "weak": lambda x, own=weakref.ref(module): 4 * Wide.forward(own(), x),  # noqa: B008
        }[kind]

    model = seeded(Wide)
    expected = 4 * model(X)
    wrap(model), wrap(model)
    with shardkeep.Keeper() as keeper:
        keeper.track(model=model)
        private = keeper.gather("model")
    model.head.bias.data += 1
    assert torch.equal(private(X), expected)
    assert not torch.equal(model(X), expected)


class Tapped(torch.nn.Module):
    """Reaches its layers through containers, and a layer's output through a hook."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(5, 5) for _ in range(20))
        self.order, self.stages = tuple(self.layers), [[self.layers[3]]]
        self.taps = taps = {}
        self.layers[1].register_forward_hook(lambda _, __, output: taps.update(early=output))

    def forward(self, x):
        for layer in (*self.order, *self.stages[0]):
            x = layer(x)
        return x + self.taps["early"]


def test_a_copy_has_its_own_modules_in_containers_and_its_own_containers_in_hooks():
    model = seeded(Tapped)
    with torch.no_grad(), shardkeep.Keeper() as keeper:
        expected = model(X)
        model(X + 1)
        keeper.track(model=model)
        private = keeper.gather("model")
        for layer in model.layers:
            layer.bias += 1
        assert torch.equal(private(X), expected)


@pytest.mark.parametrize("way", ["a global", "an object"])
def test_a_copy_that_would_enter_the_live_model_raises_and_training_goes_on(way):
    class Indirect(Wide):
        def forward(self, x):
            return Wide.forward(self.around.model, x)

    def rank_main(rank):
        model = seeded(Wide if way == "a global" else Indirect)
        script = Script("fsdp2", lambda: model)
        if way == "a global":
            forward = eval("lambda _, x: Wide.forward(live, x)", {"Wide": Wide, "live": model})
            model.forward = types.MethodType(forward, model)
        else:
            model.around = types.SimpleNamespace(model=model)
        script.step()
        if rank == 0:
            with torch.no_grad():
                for private in (script.unwrapped(), script.accelerator.keeper.gather("model")):
                    assert "about to run the live FSDPLinear" in error_of(private, X)
        script.step()
        return script.accelerator.get_state_dict(script.model)

    assert_near(run(2, rank_main)[0], twin(2).state_dict())


def test_a_sharded_model_stays_in_the_compilers_wrapper_if_the_script_asks():
    def script(rank):
        accelerator, whole = (
            make_accelerator("fsdp2"),
            torch.nn.Sequential(seeded(lambda: torch.nn.Linear(2, 4))),
        )
        model = copy.deepcopy(whole)
        model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
        kept = accelerator.unwrap_model(torch.compile(model, backend="eager"), True, True)
        if rank == 0:
            assert kept._orig_mod is accelerator.unwrap_model(model)
            assert_same(kept.state_dict(), torch.compile(whole).state_dict())
            assert torch.equal(kept(torch.ones(2)), whole(torch.ones(2)))
        accelerator.end_training()

    run(2, script)


@pytest.mark.parametrize("wrapper", [lambda model: model, torch.nn.DataParallel])
def test_a_model_with_whole_weights_stays_compiled_if_the_script_asks(wrapper):
    def script(_):
        accelerator, model = make_accelerator("local"), seeded(Wide)
        compiled = torch.compile(wrapper(model), backend="eager")
        assert accelerator.unwrap_model(compiled) is model
        assert accelerator.unwrap_model(compiled, keep_torch_compile=True)._orig_mod is model

    run(1, script)
