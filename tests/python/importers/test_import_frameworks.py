"""`shardkeep import` of what stock Accelerate and Trainer write."""

import ctypes
import random
import re
import shutil
from pathlib import Path

import accelerate
import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed import fsdp

import shardkeep
from ages import needs, since
from frameworks import Script, assert_runs_as, tiny_gpt
from importing import Awkward, cut, import_, refusal, values_in
from layouts import llama
from ranks import cli, logged, run
from shardkeep._importers import converted
from shardkeep._importers.reading import Reading
from shardkeep.accelerate import Accelerator
from trainers import losses_of, make_trainer, untied_gpt, weights_in
from training import Box, assert_near, assert_same, seeded, under


def two_groups(parameters):
    """The frozen weights are among them, which DeepSpeed drops."""
    parameters = list(parameters)
    groups = [{"params": parameters[:4]}, {"params": parameters[4:], "weight_decay": 0.3}]
    return torch.optim.AdamW(groups, lr=0.02, eps=1e-3)


def without_offload():
    """FSDP1's own state dicts are wrong, or crash, when they are offloaded from CPU to CPU."""
    for config in (fsdp.FullStateDictConfig, fsdp.FullOptimStateDictConfig):
        config.offload_to_cpu = property(lambda _: False, lambda *_: None)


class Scheduled(Script):
    def __init__(self, kind, seed=0, make=Accelerator, model=Awkward, optimizer=two_groups):
        options = {"make": make, "units": ("Pair",), "step_scheduler_with_optimizer": False}
        super().__init__(kind, model, seed=seed, optimizer=optimizer, **options)
        bare = self.optimizer.optimizer if kind else self.optimizer
        self.scheduler = torch.optim.lr_scheduler.StepLR(getattr(bare, "optimizer", bare), 3, 0.5)
        self.box = Box(seen=torch.tensor([seed]), name=f"run {seed}")
        if kind:
            self.scheduler = self.accelerator.prepare_scheduler(self.scheduler)
            self.accelerator.register_for_checkpointing(self.box)

    def step(self):
        super().step()
        self.scheduler.step()


def save_with_stock(kind, ranks=2, **options):
    """Two steps as "source", and our checkpoint of the same moment as "reference"."""

    def rank_main(rank):
        script = Scheduled(kind, make=accelerate.Accelerator, **options)
        if "fsdp" in kind:
            plugin = script.accelerator.state.fsdp_plugin
            plugin.state_dict_config = plugin.optim_state_dict_config = None
            plugin.set_state_dict_type(
                "SHARDED_STATE_DICT" if "sharded" in kind else "FULL_STATE_DICT"
            )
        if "fsdp1" in kind:
            without_offload()
        script.train(2)
        with shardkeep.Keeper() as keeper:
            keeper.track(
                model=script.model,
                optimizer=script.optimizer,
                scheduler=script.scheduler,
                custom=script.box,
            )
            keeper.save("reference")
        script.accelerator.save_state("source")

    run(ranks, rank_main)


def resume(kind, ranks, **options):
    def rank_main(rank):
        script = Scheduled(kind, seed=1, **options)
        script.accelerator.load_state("out")
        script.steps = script.accelerator.keeper.step
        script.accelerator.save_state("loaded")
        script.train(3)
        script.accelerator.save_state("final")
        return logged

    return run(ranks, rank_main)[0]


def assert_went_on(**options):
    assert_same(shardkeep.read("loaded"), shardkeep.read("reference"))
    loaded, reference = values_in("loaded"), values_in("reference")
    assert (loaded["scheduler"], loaded["custom"]) == (reference["scheduler"], reference["custom"])
    twin = Scheduled(None, **options)
    twin.train(5)
    assert_near(under("model", shardkeep.read("final")), twin.model.state_dict())


@pytest.mark.parametrize(
    ("saver", "loader", "ranks"),
    [
        ("ddp", "deepspeed 3", 3),
        ("ddp", "fsdp1 full_shard", 3),
        ("fsdp1 full_shard", "fsdp2", 3),
        ("fsdp1 full_shard sharded", "local", 1),
        pytest.param(
            "fsdp2",
            "deepspeed 2",
            1,
            marks=since("accelerate", "1.10", "full state dict under FSDP2"),
        ),
        ("fsdp2 sharded", "ddp", 3),
        ("deepspeed 3", "local", 1),
    ],
)
def test_accelerate_resumes_on_another_engine_and_rank_count(saver, loader, ranks):
    save_with_stock(saver)
    report = import_("source")
    assert (report["format"], report["step"]) == ("accelerate", 2)
    assert report["objects"] == ["model", "optimizer", "scheduler", "custom"]
    assert [one.partition(",")[0] for one in report["warnings"]] == [
        "the RNG state of its 2 ranks is left out"
    ]
    assert sorted(one.name for one in Path("out").iterdir() if "shardkeep" not in one.name) == []
    assert resume(loader, ranks) == []
    assert_went_on()


def test_flat_parameters_take_numbered_state_in_the_bare_model_s_order():
    def all_trained():
        return Awkward().requires_grad_()

    options = {"model": all_trained, "optimizer": lambda p: torch.optim.AdamW(p, 0.02, eps=1e-3)}
    save_with_stock("local", 1, **options)
    import_("source")
    assert "in the order of the bare model's" in resume("fsdp1 full_shard flat", 2, **options)[0]
    assert_went_on(**options)


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


def two_models(make, seed):
    """With a loss scaler, which Accelerate itself makes only on a GPU."""
    accelerator = make(cpu=True)
    accelerate.utils.set_seed(seed)
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0 ** (4 + seed))
    models = [Awkward(), Awkward()]
    prepared = accelerator.prepare(*models, *(two_groups(one.parameters()) for one in models))
    return accelerator, prepared[:2], prepared[2:]


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    """A folder that one process saved, with what that held then and drew next."""
    folder = tmp_path_factory.mktemp("single") / "source"

    def rank_main(rank):
        accelerator, models, optimizers = two_models(accelerate.Accelerator, 0)
        for index in (0, 1, 1):
            accelerator.backward(models[index](torch.ones(5)).sum())
            optimizers[index].step()
        accelerator.register_save_state_pre_hook(lambda *a: Path(a[2], "note").write_text("hi"))
        accelerator.save_state(folder)
        return [one.state_dict() for one in (*models, *optimizers, accelerator.scaler)], draws()

    return folder, run(1, rank_main)[0]


def test_one_process_gets_back_several_models_its_scaler_and_its_random_streams(single):
    folder, (states, drawn) = single
    report = import_(folder)
    assert report["objects"] == ["model", "model_1", "optimizer", "optimizer_1"]
    assert (report["step"], report["warnings"]) == (1, [])
    assert Path("out/note").read_text() == "hi"

    def rank_main(rank):
        accelerator, models, optimizers = two_models(Accelerator, 1)
        accelerator.load_state("out")
        return [one.state_dict() for one in (*models, *optimizers, accelerator.scaler)], draws()

    loaded, drawn_again = run(1, rank_main)[0]
    torch.testing.assert_close(loaded, states, rtol=0, atol=0)
    assert drawn_again == drawn


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.safetensors", cut, "model.safetensors is cut short or damaged"),
        ("optimizer_1.bin", cut, "optimizer_1.bin cannot be read"),
        ("optimizer.bin", Path.unlink, "has optimizer_1.bin, but lacks the one before it"),
        ("model.safetensors", Path.unlink, "has model_1.safetensors, but lacks the one before"),
        ("optimizer.bin", lambda path: torch.save([1], path), "is not laid out as accelerate"),
        ("pytorch_model_fsdp_rank0.bin", Path.touch, "one rank's own shards"),
    ],
)
def test_a_damaged_accelerate_folder_is_refused(file, damage, message, single):
    shutil.copytree(single[0], "source")
    damage(Path("source", file))
    assert message in refusal("source")


def test_weights_that_a_save_hook_took_come_back_through_the_load_hook():
    def save_hook(models, weights, folder):
        Path(folder, "unet").mkdir()
        state = {key: tensor.clone() for key, tensor in weights.pop().items()}
        save_file(state, Path(folder, "unet/weights.safetensors"))

    def load_hook(models, folder):
        models.pop().load_state_dict(load_file(Path(folder, "unet/weights.safetensors")))

    def save(rank):
        script = Scheduled("local", make=accelerate.Accelerator)
        script.accelerator.register_save_state_pre_hook(save_hook)
        script.train(2)
        script.accelerator.save_state("source")
        script.train(2)
        return script.model.state_dict()

    def load(rank):
        script = Scheduled("fsdp2", seed=1)
        script.accelerator.register_load_state_pre_hook(load_hook)
        script.accelerator.load_state("out")
        script.steps = 2
        script.train(2)
        return script.accelerator.get_state_dict(script.model)

    unbroken = run(1, save)[0]
    assert "unet/weights.safetensors" in import_("source")["warnings"][0]
    assert_near(run(2, load)[0], unbroken)


def lora_gpt():
    config = peft.LoraConfig(
        r=2, target_modules=["c_attn"], modules_to_save=["ln_f"], fan_in_fan_out=True
    )
    torch.manual_seed(0)  # of the base, which is not saved
    return peft.get_peft_model(untied_gpt(), config)


SMALL = {"vocab_size": 23, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1}


def with_renamed_head():
    return transformers.GPTNeoXForCausalLM(
        transformers.GPTNeoXConfig(num_attention_heads=2, **SMALL)
    )


def with_joined_experts():
    config = transformers.MixtralConfig(num_attention_heads=2, num_key_value_heads=2, **SMALL)
    return transformers.MixtralForCausalLM(config)


@pytest.mark.parametrize("make", [with_renamed_head, with_joined_experts])
@since("transformers", "5", "conversion on saving")
def test_weights_that_transformers_converts_on_saving_are_converted_back(make):
    original, model = seeded(make).bfloat16(), seeded(make, 1).bfloat16()
    original.save_pretrained("hf")
    assert load_file("hf/model.safetensors").keys() != original.state_dict().keys()
    assert import_("hf")["format"] == "safetensors"
    with shardkeep.Keeper() as keeper:
        keeper.track(model=model)
        keeper.load("out")
    assert_same(model.state_dict(), original.state_dict())
    assert cli("export", "out", "back").returncode == 0
    assert_same(weights_in("back"), original.state_dict())


@needs("transformers.core_model_loading:WeightConverter")
def test_a_conversion_that_computes_values_holds_no_model_in_memory():
    from transformers.conversion_mapping import register_checkpoint_conversion_mapping
    from transformers.core_model_loading import ConversionOps, WeightConverter

    class Double(ConversionOps):
        def convert(self, input_dict, source_patterns, target_patterns, **_):
            held.append(anonymous_bytes())
            return {target_patterns[0]: 2 * input_dict[source_patterns[0]][0]}

    def anonymous_bytes():
        return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    def script(rank):
        converter = WeightConverter("halved.weight", "up_proj.weight", [Double()])
        register_checkpoint_conversion_mapping("llama", [converter], overwrite=True)
        ctypes.CDLL(None).mallopt(-3, 1 << 20)  # M_MMAP_THRESHOLD, so that freed memory shows
        stored = load_file("hf/model.safetensors")
        live = converted.as_live(Path("hf"), stored, Reading(Path("out"), False))
        assert_same(live, original)
        return max(held[-24:]) - held[-24]

    held = []
    model = seeded(lambda: llama(hidden_size=64, intermediate_size=8192, num_hidden_layers=24))
    original = model.state_dict()
    model.save_pretrained("hf")
    halved = {
        k.replace("up_proj", "halved"): t / (1 + ("up_proj" in k)) for k, t in original.items()
    }
    save_file(halved, "hf/model.safetensors")
    assert run(1, script)[0] < 16 << 20  # of 48 MiB that are computed


@pytest.mark.parametrize(
    ("saver", "saving_ranks", "loader", "ranks", "model"),
    [
        ("ddp", 2, "deepspeed 3", 3, tiny_gpt),
        ("fsdp2 sharded", 2, "local", 1, tiny_gpt),
        ("deepspeed 2", 2, "local", 1, tiny_gpt),
        ("local", 1, "fsdp2", 2, lora_gpt),
        pytest.param(
            "deepspeed 3",
            2,
            "local",
            1,
            lora_gpt,
            marks=since("deepspeed", "0.20", "stage 3 for modules_to_save"),
        ),
        ("local", 1, "fsdp2", 2, with_joined_experts),
    ],
)
def test_trainer_resumes_on_another_engine_and_rank_count(
    saver, saving_ranks, loader, ranks, model
):
    def train(kind, resumed=None, **options):
        trainer = make_trainer(kind, model=model, max_steps=4, save_steps=2, **options)
        trainer.train(resumed)
        assert_runs_as(kind, trainer.model_wrapped)
        return losses_of(trainer), trainer.state.log_history[-2]["learning_rate"]

    unbroken = run(saving_ranks, lambda rank: train(saver, make=transformers.Trainer))[0]
    found = import_("run/checkpoint-2")
    assert (found["format"], found["step"]) == ("trainer", 2)
    assert found["objects"][:3] == ["model", "optimizer", "scheduler"]
    resumed = run(ranks, lambda rank: train(loader, "out", seed=1, output_dir="resumed"))[0]
    assert_near(resumed, unbroken)

    import_("run/checkpoint-4", "unbroken")
    theirs, ours = (
        under("model", shardkeep.read(one)) for one in ("unbroken", "resumed/checkpoint-4")
    )
    if model is lora_gpt:
        theirs, ours = (
            load_file(f"{run}/checkpoint-4/adapter_model.safetensors") for run in ("run", "resumed")
        )
    assert_near({key: ours[key] for key in theirs}, theirs)
    if saver == "ddp":
        assert_same(weights_in("out"), weights_in("run/checkpoint-2"))
        Path("run/checkpoint-2/trainer_state.json").unlink()
        shutil.rmtree("out")
        assert "the save did not finish" in refusal("run/checkpoint-2")
