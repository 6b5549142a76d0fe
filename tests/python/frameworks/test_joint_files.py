"""The weights of save_pretrained() in a checkpoint: all ranks write them, and only there."""

import json
import os
from pathlib import Path

import diffusers
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import shardkeep
from ages import since
from frameworks import TYPES, Script, tiny_gpt
from ranks import cli, error_of, logged, manifest_of, names_in, run
from sandbox import Hosts, sandboxed
from shardkeep._core.handle import Core
from shardkeep.extend import Integration
from shardkeep.transformers import Trainer
from trainers import TOKENS, forbid_gathers, losses_of, make_trainer, untied_gpt, weights_in
from training import assert_same, seeded, under

FILE = "model.safetensors"


@pytest.fixture
def asynchronous():
    Path("shardkeep.toml").write_text("[checkpoint]\nasynchronous = true\n")


@pytest.fixture
def for_hooks():
    Path("shardkeep.toml").write_text("[checkpoint]\njoint_files = true\n")


def joint_in(folder):
    return [one["path"] for one in manifest_of(folder).get("joint", [])]


def weights_in_data_files(folder):
    files = Path(folder).glob("shardkeep-*.safetensors")
    return [key for file in files for key in load_file(file) if key.startswith("model/")]


def language_loss(model, step):
    return model(TOKENS[step : step + 2], labels=TOKENS[step : step + 2]).loss


def tiny_moe():
    config = transformers.Qwen3MoeConfig(
        vocab_size=23,
        hidden_size=8,
        num_hidden_layers=1,
        head_dim=4,
        num_attention_heads=2,
        num_key_value_heads=2,
        moe_intermediate_size=6,
        num_experts=4,
        num_experts_per_tok=2,
    )
    return transformers.Qwen3MoeForCausalLM(config)


def with_many_dtypes():
    model = tiny_gpt()
    for name in ("bool", "int8", "uint8", "int16", "half", "bfloat16", "int", "long", "double"):
        model.register_buffer(f"été_{name}", torch.ones(3, dtype=getattr(torch, name)))
    return model


def tiny_autoencoder():
    return diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2, latent_channels=2)


@pytest.mark.parametrize(
    "kind",
    [
        *("local", "fsdp2", "deepspeed 3"),
        *(pytest.param(one, marks=pytest.mark.variant) for one in TYPES[:3] + TYPES[4:5]),
    ],
)
def test_a_trainer_stores_its_weights_once_and_gathers_none(kind):
    def script(rank):
        gather = Core.gather
        forbid_gathers()
        trainer = make_trainer(kind)
        trainer.train()
        Core.gather = gather
        trainer.save_model("final")

    run(1 if kind == "local" else 3, script)
    folder = Path("run/checkpoint-3")
    assert joint_in(folder) == [FILE]
    assert not weights_in_data_files(folder)
    assert_same(under("model", shardkeep.read(folder)), weights_in(folder))
    for name in (FILE, "config.json", "generation_config.json"):
        assert (folder / name).read_bytes() == Path("final", name).read_bytes()
    index = json.loads((folder / f"{FILE}.index.json").read_text())
    assert index["weight_map"] == dict.fromkeys(load_file(folder / FILE), FILE)
    assert cli("export", folder, "exported").returncode == 0
    assert_same(weights_in("exported"), weights_in("final"))


@pytest.mark.parametrize(
    ("kind", "second"),
    [
        *(("ddp", None), ("fsdp2", None), ("fsdp2", "other"), ("deepspeed 3", None)),
        pytest.param("fsdp1 full_shard", None, marks=pytest.mark.variant),
    ],
)
def test_an_adapter_is_stored_once_and_its_base_not_at_all(kind, second):
    def adapted():
        options = {"r": 3, "target_modules": ["c_attn"], "fan_in_fan_out": True}
        patterns = {"h.0.attn.c_attn": 64, "c_attn": 2}  # the first that matches applies
        config = peft.LoraConfig(**options, modules_to_save=["ln_f"], alpha_pattern=patterns)
        model = peft.get_peft_model(seeded(untied_gpt), config)
        if second:
            model.add_adapter(second, peft.LoraConfig(**options))
        return model

    def script(resumed):
        gather = Core.gather
        if not second:
            forbid_gathers()
        trainer = make_trainer(kind, model=adapted, seed=bool(resumed))
        trainer.train(resume_from_checkpoint=resumed)
        Core.gather = gather
        trainer.save_model("final")
        return losses_of(trainer)

    losses = run(2, lambda _: script(None))
    folder, adapter = Path("run/checkpoint-3"), "adapter_model.safetensors"
    assert joint_in(folder) == ([] if second else [adapter])
    assert any("lora" in key for key in weights_in_data_files(folder)) == bool(second)
    assert any("wte" in name for name in shardkeep.read(folder)) == bool(second)
    assert not list(folder.glob("*.index.json"))
    for name in (adapter, "adapter_config.json", "README.md"):
        assert (folder / name).read_bytes() == Path("final", name).read_bytes()
    assert run(2, lambda _: script("run/checkpoint-1")) == losses


@pytest.mark.parametrize("doubt", ["a callback", "a base on the Hub"])
def test_peft_writes_an_adapter_itself_where_its_file_may_be_another(doubt):
    class SavingAgain(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            model.save_pretrained(f"run/checkpoint-{state.global_step}")

    def adapted():
        base = seeded(untied_gpt)
        if doubt == "a base on the Hub":
            base.name_or_path = "someone/base"
            peft.utils.save_and_load.check_file_exists_on_hf_hub = lambda *_, **__: True
            type(base.config).from_pretrained = lambda _: transformers.GPT2Config(vocab_size=20)
        config = peft.LoraConfig(r=3, target_modules=["c_attn"], fan_in_fan_out=True)
        return peft.get_peft_model(base, config)

    def script(resumed):
        callbacks = [SavingAgain()] if doubt == "a callback" else []
        trainer = make_trainer("local", model=adapted, callbacks=callbacks)
        trainer.train(resume_from_checkpoint=resumed)
        return losses_of(trainer)

    losses = run(1, lambda _: script(None))
    assert not joint_in("run/checkpoint-3")
    keys = load_file("run/checkpoint-3/adapter_model.safetensors")
    assert any("wte" in key for key in keys) == (doubt != "a callback")
    exported = cli("export", "run/checkpoint-3", "out")
    assert ("lack the embeddings" in exported.stderr) == (doubt != "a callback")
    assert run(1, lambda _: script("run/checkpoint-1")) == losses


def save_sharded(make, dim, folder="saved", config=None, **options):
    """From rank 0 alone. Returns the weights, and those that a load has given."""
    model = seeded(make, 0)
    whole = {key: one.clone() for key, one in model.state_dict().items()}
    if dist.get_rank() == 0:
        model.save_pretrained("stock", **options)
    ranks = dist.get_world_size()
    fully_shard(
        model,
        mesh=init_device_mesh("cpu", (ranks,)),
        shard_placement_fn=lambda one: Shard(dim if one.shape[dim] % ranks == 0 else 0),
    )
    integration = Integration(bool, config)
    integration.track({"model": model})
    if dist.get_rank() == 0:
        hook = lambda path, _: integration.unwrap(model).save_pretrained(path, **options)  # noqa: E731
        integration.save(hook, folder, writes_jointly=True)
    dist.barrier()
    for one in model.parameters():
        one.detach().zero_()
    integration.keeper.load(folder)
    assert_same(integration.keeper.state_dict("model"), whole)
    integration.keeper.close()


def assert_as_stock(folder):
    files = sorted(one.name for one in Path("stock").glob("*.safetensors"))
    assert sorted(joint_in(folder)) == files
    for name in (*files, "config.json"):
        assert Path(folder, name).read_bytes() == Path("stock", name).read_bytes()
    assert not weights_in_data_files(folder)


@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize("make", [with_many_dtypes, tiny_moe, tiny_autoencoder])
def test_rows_and_columns_give_stocks_file_with_its_ties_and_experts(make, dim):
    run(2, lambda rank: save_sharded(make, dim))
    assert_as_stock("saved")


def test_a_large_model_gets_numbered_files_and_replaces_a_single_one():
    run(2, lambda rank: save_sharded(untied_gpt, 0))
    run(2, lambda rank: save_sharded(untied_gpt, 0, max_shard_size="4KB"))
    assert len(joint_in("saved")) > 1
    assert FILE not in names_in("saved")
    assert_same(weights_in("saved"), weights_in("stock"))


@since("transformers", "5", "reader for this model's config")
def test_the_fixture_of_format_2_loads():
    """It is what `save_sharded(tiny_moe, -1)` has left on two ranks."""
    fixture = Path(__file__).parents[2] / "fixtures/format-2-joint"
    assert joint_in(fixture) == [FILE]
    assert_same(under("model", shardkeep.read(fixture)), weights_in(fixture))


@pytest.mark.parametrize("share_disk", [False, True])
def test_ranks_on_other_hosts_write_their_parts(share_disk):
    def story():
        place = Hosts(3, share_disk).placing(0, 1, 2)
        run(3, lambda rank: save_sharded(untied_gpt, 0, "disk/saved"), place=place)

    sandboxed(story)
    assert_as_stock("disk/saved" if share_disk else "disk0/saved")


@pytest.mark.parametrize("key", ["joint_files", "verify_hook_files"])
def test_either_setting_leaves_the_file_to_the_script(key):
    run(2, lambda rank: save_sharded(untied_gpt, 0, config={"checkpoint": {key: False}}))
    assert not joint_in("saved")
    assert_same(weights_in("saved"), weights_in("stock"))


def test_damage_to_the_file_is_found_by_every_reader():
    def resume(rank):
        trainer = make_trainer("local")
        trainer.train(resume_from_checkpoint=True)
        return logged

    run(1, lambda rank: make_trainer("local").train())
    with open(f"run/checkpoint-3/{FILE}", "r+b") as file:
        file.seek(-3, os.SEEK_END)
        file.write(b"bad")
    assert f"{FILE} was altered" in error_of(shardkeep.read, "run/checkpoint-3")
    for command in (("verify", "run/checkpoint-3"), ("export", "run/checkpoint-3", "out")):
        result = cli(*command)
        assert result.returncode == 1
        assert f"{FILE} was altered" in result.stdout + result.stderr
    assert any("passing over it for checkpoint-2" in line for line in run(1, resume)[0])


@pytest.mark.usefixtures("asynchronous")
@pytest.mark.parametrize("reader", [None, "callback", "subclass"])
def test_an_asynchronous_trainer_waits_only_for_what_reads_the_folder(reader):
    def script(rank):
        def look(state):
            seen.append(Path(f"run/checkpoint-{state.global_step}/shardkeep.json").exists())

        class Reading(Trainer):
            def _save_checkpoint(self, model, trial):
                super()._save_checkpoint(model, trial)
                look(self.state)

        class AtEnd(transformers.TrainerCallback):
            def on_train_end(self, args, state, control, **_):
                look(state)

        class OnSave(AtEnd):
            on_save = AtEnd.on_train_end

        seen, waits, wait = [], [], shardkeep.Saving.wait
        shardkeep.Saving.wait = lambda one, **given: waits.append(one.path) or wait(one, **given)
        trainer = make_trainer(
            "fsdp2",
            Reading if reader == "subclass" else Trainer,
            callbacks=[OnSave() if reader == "callback" else AtEnd()],
            eval_strategy="steps",
            eval_steps=1,
            load_best_model_at_end=True,
        )
        trainer.train()
        return seen, {path.name for path in waits}, losses_of(trainer)

    for seen, awaited, losses in run(2, script):
        assert seen == [True] * (4 if reader else 1)
        assert awaited == {f"checkpoint-{step}" for step in ((1, 2, 3) if reader else (3,))}
        assert len(losses) == 3
    assert [joint_in(f"run/checkpoint-{step}") for step in (1, 2, 3)] == [[FILE]] * 3


@pytest.mark.parametrize(("kind", "ranks"), [("local", 1), ("fsdp2", 2)])
def test_a_lazy_trainer_saves_what_one_that_waits_does(kind, ranks):
    def train(folder):
        run(ranks, lambda _: make_trainer(kind, output_dir=folder).train())
        return [shardkeep.read(f"{folder}/checkpoint-{step}") for step in (1, 2, 3)]

    waited = train("waited")
    Path("shardkeep.toml").write_text("[checkpoint]\nasynchronous = true\nsnapshot = 'lazy'\n")
    for ours, theirs in zip(train("lazy"), waited, strict=True):
        for part in ("model", "optimizer"):
            assert_same(under(part, ours), under(part, theirs))
    assert joint_in("lazy/checkpoint-1") == [FILE]


@pytest.mark.usefixtures("asynchronous")
@pytest.mark.parametrize("kind", [RuntimeError, KeyboardInterrupt])
def test_a_trainer_that_stops_early_has_its_last_checkpoint(kind):
    class Stop(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step:
                raise kind

    def script(rank):
        with pytest.raises(kind):
            make_trainer("local", callbacks=[Stop()]).train()
        return joint_in("run/checkpoint-1")

    assert run(1, script) == [[FILE]]


@pytest.mark.usefixtures("asynchronous")
def test_a_subclass_or_a_hook_may_read_the_file_unless_it_is_asked_for():
    class Reading(Trainer):
        def _save_rng_state(self, output_dir):
            assert load_file(Path(output_dir, FILE))

    def read_back(model, folder):
        model.save_pretrained(folder)
        assert load_file(folder / FILE)

    run(1, lambda rank: make_trainer("local", Reading).train())
    run(1, lambda rank: save_with_hook("local", read_back))
    assert joint_in("run/checkpoint-3") == joint_in("saved") == []


def save_with_hook(kind, hook):
    script = Script(kind, untied_gpt, language_loss)
    accelerator = script.accelerator

    def on_main(models, weights, folder):
        if accelerator.is_main_process:
            hook(models[0], Path(folder))
            weights.clear()

    accelerator.register_save_state_pre_hook(on_main)
    script.step()
    accelerator.save_state("saved")
    return accelerator.get_state_dict(script.model)


@pytest.mark.usefixtures("for_hooks")
@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_a_hook_may_move_the_file_and_leave_frozen_weights_out(kind, monkeypatch):
    def hook(model, folder):
        model.save_pretrained(folder / "draft")
        (folder / "draft").rename(folder / "gpt")

    def partly_frozen(make=untied_gpt):
        (model := make()).transformer.wpe.requires_grad_(False)
        return model

    monkeypatch.setitem(globals(), "untied_gpt", partly_frozen)
    weights, _ = run(2, lambda rank: save_with_hook(kind, hook))
    assert joint_in("saved") == [f"gpt/{FILE}"]
    assert_same(weights_in("saved/gpt"), weights)
    assert_same(under("model", shardkeep.read("saved")), weights)


def save_other_weights(model, folder):
    row = model.lm_head.weight.detach()[1]
    trained = row.clone()
    row.zero_()
    model.save_pretrained(folder)
    row.copy_(trained)


@pytest.mark.usefixtures("for_hooks")
def test_weights_that_a_hook_has_swapped_in_are_written_at_once():
    (weights,) = run(1, lambda rank: save_with_hook("local", save_other_weights))
    assert not weights_in("saved")["lm_head.weight"][1].any()
    assert_same(under("model", shardkeep.read("saved")), weights)


@pytest.mark.usefixtures("for_hooks")
def test_a_hook_that_changes_the_weights_afterwards_is_refused():
    def hook(model, folder):
        model.save_pretrained(folder / "trained")
        save_other_weights(model, folder / "other")

    (error,) = run(1, lambda rank: error_of(save_with_hook, "local", hook))
    assert "checkpoint.joint_files = false" in error
    assert not Path("saved").exists()
