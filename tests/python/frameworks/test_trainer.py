"""transformers' Trainer, fault E, and patch()."""

import gc
import json
import os
import subprocess
import sys
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers
import trl
from safetensors.torch import load_file

import shardkeep
from ages import is_older
from frameworks import TYPES, assert_runs_as, tiny_gpt, tiny_tokenizer
from native import output_of
from ranks import DEADLINE, cli, launch, logged, names_in, run
from shardkeep.transformers import Trainer
from trainers import ROWS, TOKENS, arguments, losses_of, make_trainer, untied_gpt, weights_in
from training import assert_near, assert_same, seeded, under


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    """Where the stock Trainer, in one process, has saved each of three steps."""
    folder = tmp_path_factory.mktemp("twin")
    run(1, lambda rank: make_trainer("local", transformers.Trainer, output_dir=folder).train())
    return folder


def several_saves(kind):
    trainer = make_trainer(kind)
    trainer.train()
    assert_runs_as(kind, trainer.model_wrapped)
    trainer.save_model("final")


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [
        ("fsdp1 full_shard compile", 5),
        ("fsdp1 full_shard flat sharded", 2),
        ("fsdp2 sharded", 2),
        ("fsdp2 compile", 2),
        pytest.param("ddp compile", 2, marks=pytest.mark.variant),
        pytest.param("deepspeed 2 compile", 2, marks=pytest.mark.variant),
        pytest.param("fsdp1 shard_grad_op compile", 2, marks=pytest.mark.variant),
        pytest.param("deepspeed 3 compile", 2, marks=pytest.mark.variant),
    ],
)
def test_e_every_save_is_whole(kind, ranks, twin):
    run(ranks, lambda rank: several_saves(kind))
    for name in ("checkpoint-1", "checkpoint-2", "checkpoint-3"):
        assert_near(weights_in(f"run/{name}"), weights_in(twin / name))
        assert_same(under("model", shardkeep.read(f"run/{name}")), weights_in(f"run/{name}"))
    assert_same(weights_in("final"), weights_in("run/checkpoint-3"))


def test_e_the_stock_unwrap_model_drops_the_root_unit_and_later_saves_are_not_whole(twin):
    def rank_main(rank):
        # FSDP1's own offload of a full state dict crashes on the CPU.
        config = torch.distributed.fsdp.FullStateDictConfig
        config.offload_to_cpu = property(lambda _: False, lambda *_: None)
        trainer = make_trainer(
            "fsdp1 full_shard compile", transformers.Trainer, save_only_model=True, max_steps=1
        )
        trainer.train()
        trainer.accelerator.unwrap_model(trainer.model)
        trainer.save_model("final")

    run(2, rank_main)
    whole = load_file(twin / "checkpoint-1/model.safetensors")
    first, later = (
        load_file(f"{name}/model.safetensors") for name in ("run/checkpoint-1", "final")
    )
    assert sorted(t.shape for t in first.values()) == sorted(t.shape for t in whole.values())
    assert sorted(t.shape for t in later.values()) != sorted(t.shape for t in whole.values())


@pytest.mark.parametrize("kind", TYPES)
def test_a_resume_repeats_the_losses(kind):
    options = {
        "model": lambda: untied_gpt(0.2),
        "max_steps": 7,
        "warmup_steps": 6,
        "max_grad_norm": 0.3,
    }
    options |= {"gradient_accumulation_steps": 3}

    def unbroken(rank):
        trainer = make_trainer(kind, **options)
        trainer.train()
        assert logged == []
        return losses_of(trainer)

    def resumed(step):
        def rank_main(rank):
            trainer = make_trainer(kind, seed=1, output_dir="again", save_steps=7, **options)
            trainer.train(f"run/checkpoint-{step}")
            return losses_of(trainer)

        return rank_main

    expected = run(2, unbroken)
    for step in (3, 4) if kind == "ddp" else (4,):
        assert run(2, resumed(step)) == expected
        assert_same(weights_in("again/checkpoint-7"), weights_in("run/checkpoint-7"))


def test_a_run_goes_from_the_stock_trainer_through_other_engines_past_a_damaged_checkpoint(twin):
    class StopsAt(transformers.TrainerCallback):
        def __init__(self, step):
            self.step = step

        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step >= self.step

    def stage(kind, ranks, step, make=Trainer):
        def rank_main(rank):
            make_trainer(kind, make, seed=step - 1, callbacks=[StopsAt(step)]).train(step > 1)

        run(ranks, rank_main)

    stage("ddp", 2, 1, transformers.Trainer)
    stage("ddp", 2, 3)
    next(Path("run/checkpoint-3").glob("shardkeep-*data0*")).unlink()
    stage("deepspeed 3", 3, 3)
    assert cli("verify", "run/checkpoint-3").returncode == 0
    assert_near(weights_in("run/checkpoint-3"), weights_in(twin / "checkpoint-3"))


@pytest.mark.parametrize("kind", ["ddp", "fsdp1 full_shard", "deepspeed 3"])
def test_the_best_and_the_newest_survive_and_the_best_is_loaded_at_the_end(kind):
    class Checks(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            folder = Path(f"run/checkpoint-{state.global_step}")
            names = {"model.safetensors", "tokenizer.json", "trainer_state.json", "shardkeep.json"}
            assert names <= set(os.listdir(folder))
            os.utime(folder, (0, 0))

    def rank_main(rank):
        best = {
            "load_best_model_at_end": True,
            "metric_for_best_model": "loss",
            "greater_is_better": True,
        }
        steps = {"eval_strategy": "steps", "eval_steps": 1, "max_steps": 4, "save_total_limit": 2}
        trainer = make_trainer(kind, callbacks=[Checks()], **best, **steps)
        trainer.train()
        if rank == 1:
            trainer.save_model("best")
        return trainer.evaluate()["eval_loss"] == trainer.state.best_metric

    assert run(2, rank_main) == [True, True]
    assert names_in("run") == ["checkpoint-1", "checkpoint-4"]
    state = json.loads(Path("run/checkpoint-4/trainer_state.json").read_text())
    assert state["best_model_checkpoint"] == "run/checkpoint-1"
    assert_same(weights_in("best"), weights_in("run/checkpoint-1"))


def test_a_save_that_one_rank_asks_for_is_whole_and_one_that_fails_is_absent(twin):
    class SavesOnOneRank(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = args.process_index == 1

    class Fails(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            if self.state.global_step == 2:
                raise OSError("no space")

    def rank_main(rank):
        make_trainer("fsdp2", Fails, callbacks=[SavesOnOneRank()], save_strategy="no").train()

    assert "OSError: no space" in launch(2, rank_main, patience=10)[1].error
    assert [name for name in names_in("run") if "checkpoint" in name] == ["checkpoint-1"]
    assert_near(weights_in("run/checkpoint-1"), weights_in(twin / "checkpoint-1"))


def test_trainers_follow_each_other_in_one_process():
    def rank_main(rank):
        gc.disable()  # so that each is collected as the next one starts
        return [make_trainer("local", max_steps=n).train(n > 1).global_step for n in (1, 2, 3)]

    assert run(1, rank_main) == [[1, 2, 3]]


def test_save_only_model_leaves_out_the_rest_and_resumes_from_the_weights():
    kind = "fsdp1 full_shard" if is_older("accelerate", "1.10") else "fsdp2"  # which refuses that
    run(2, lambda rank: make_trainer(kind, save_only_model=True, max_steps=1).train())
    assert {name.split("/")[0] for name in shardkeep.read("run/checkpoint-1")} == {"model"}
    run(2, lambda rank: make_trainer("ddp", seed=1, max_steps=2, learning_rate=0.0).train(True))
    assert_same(weights_in("run/checkpoint-2"), weights_in("run/checkpoint-1"))


def test_lora_is_saved_without_its_base_under_fsdp_and_resumes_under_deepspeed():
    def with_lora():
        config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
        return peft.get_peft_model(untied_gpt(), config)

    def train(kind, folder, source=None, make=Trainer):
        return lambda rank: make_trainer(kind, make, with_lora, output_dir=folder).train(source)

    run(1, train("local", "twin", make=transformers.Trainer))
    run(2, train("fsdp1 full_shard", "first"))
    run(3, train("deepspeed 2", "second", "first/checkpoint-1"))
    assert all("lora" in name for name in shardkeep.read("first/checkpoint-1"))
    adapters = [
        load_file(f"{name}/checkpoint-3/adapter_model.safetensors") for name in ("second", "twin")
    ]
    assert_near(*adapters)


def test_a_frozen_half_of_an_adapter_resumes_too():
    def train(seed, folder, source=None):
        def half_frozen():
            config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
            model = peft.get_peft_model(seeded(untied_gpt), config)
            for name, parameter in model.named_parameters():
                parameter.requires_grad_("lora_B" in name)
            return model

        def rank_main(rank):
            trainer = make_trainer("ddp", Trainer, half_frozen, seed, output_dir=folder)
            trainer.train(source)
            return losses_of(trainer)

        return run(2, rank_main)

    assert train(0, "first") == train(1, "second", "first/checkpoint-1")


def test_patch_reaches_seq2seq_trainer():
    def tiny_t5():
        sizes = {
            "vocab_size": 23,
            "d_model": 8,
            "d_kv": 4,
            "d_ff": 8,
            "num_layers": 1,
            "num_heads": 2,
        }
        config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
        return transformers.T5ForConditionalGeneration(config)

    def train(kind, folder):
        def rank_main(rank):
            shardkeep.patch() if kind != "local" else None
            args = arguments(kind, transformers.Seq2SeqTrainingArguments, output_dir=folder)
            args.average_tokens_across_devices = False  # T5's loss is a mean on each rank already
            trainer = transformers.Seq2SeqTrainer(seeded(tiny_t5), args, train_dataset=ROWS)
            assert type(trainer).__name__ == "Seq2SeqTrainer"
            trainer.train()

        return rank_main

    run(1, train("local", "twin"))
    run(2, train("deepspeed 2", "run"))
    assert cli("verify", "run", "--all").returncode == 0
    assert_near(*(load_file(f"{name}/checkpoint-3/model.safetensors") for name in ("run", "twin")))


def test_patch_reaches_trls_trainer():
    def train(kind, folder, source=None):
        def rank_main(rank):
            shardkeep.patch() if kind != "local" else None
            args = arguments(kind, trl.SFTConfig, output_dir=folder, bf16=False)
            args.average_tokens_across_devices = True  # as a newer Trainer does by itself
            texts = [{"text": " ".join(map(str, row.tolist()))} for row in TOKENS]
            options = {
                "train_dataset": datasets.Dataset.from_list(texts),
                "processing_class": tiny_tokenizer(),
            }
            trl.SFTTrainer(seeded(tiny_gpt), args, **options).train(source)

        return rank_main

    run(1, train("local", "twin"))
    run(2, train("fsdp2", "run"))
    run(2, train("fsdp2", "again", "run/checkpoint-2"))
    assert cli("verify", "run", "--all").returncode == 0
    assert_near(weights_in("run/checkpoint-3"), weights_in("twin/checkpoint-3"))
    assert_same(weights_in("again/checkpoint-3"), weights_in("run/checkpoint-3"))


UNEDITED = """
import pickle, sys
assert "accelerate" not in sys.modules
import torch
from accelerate import Accelerator
from helper import make_model

class Mine(Accelerator):
    def save_state(self, folder):
        return super().save_state(folder + "-mine")

if __name__ == "__main__":
    accelerator = Mine(cpu=True)
    assert isinstance(pickle.loads(pickle.dumps(accelerator)), Mine)
    accelerator.prepare(make_model())
    if accelerator.process_index == 1:
        accelerator.save_state(" ".join(sys.argv[1:]))
    accelerator.end_training()
"""


def test_an_unedited_script_runs_under_torchrun():
    Path("my scripts").mkdir()
    Path("my scripts/train.py").write_text(UNEDITED)
    Path("my scripts/helper.py").write_text(
        "import torch\nmake_model = lambda: torch.nn.Linear(2, 3)"
    )
    torchrun = [Path(sys.executable).with_name("torchrun"), "--standalone", "--nproc-per-node=2"]
    command = [
        *torchrun,
        "--local-addr=127.0.0.1",
        "-m",
        "shardkeep.run",
        "my scripts/train.py",
        "out",
        "-m",
    ]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=2 * DEADLINE, check=False
    )
    assert result.returncode == 0, result.stderr
    assert shardkeep.read("out -m-mine")["model/weight"].shape == (3, 2)


def test_running_a_script_that_is_not_there_is_a_wrong_call():
    command = [sys.executable, "-m", "shardkeep.run", "missing.py"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, check=False)
    assert (result.returncode, "missing.py does not exist" in result.stderr) == (2, True)


def test_a_module_runs_as_a_script_does():
    Path("mine.py").write_text("import sys; print(__name__, sys.argv[1:])")
    printed = output_of(sys.executable, "-m", "shardkeep.run", "-m", "mine", "--fast")
    assert printed == "__main__ ['--fast']\n"
