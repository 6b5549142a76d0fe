"""The samples, started as users start them."""

import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import accelerate
import diffusers
import pytest
import torch
import torch.distributed.checkpoint as stock
import transformers

import shardkeep
from ages import since
from frameworks import pretend_to_have_gpus, tiny_gpt, tiny_tokenizer
from layouts import llama
from manual import shell
from native import output_of
from ranks import logged, names_in, run
from training import assert_near, assert_same, seeded, under

SAMPLES = Path(__file__).parents[3] / "samples"


def python(*arguments):
    return output_of(sys.executable, *arguments, timeout=220)


# What `accelerate launch` sets.
LAUNCHES = {
    "ddp": {},
    "fsdp": {
        "ACCELERATE_USE_FSDP": "true",
        "FSDP_VERSION": "2",
        "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP",
    },
    "deepspeed": {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"},
}


def launch(kind, ranks, script, *arguments, **settings):
    def rank_main(rank):
        pretend_to_have_gpus(kind)
        os.environ.update(LAUNCHES[kind], **settings)
        sys.argv = [script, *map(str, arguments)]
        runpy.run_path(SAMPLES / script, run_name="__main__")
        name = accelerate.state.AcceleratorState().distributed_type.name
        assert name == {"ddp": "MULTI_CPU"}.get(kind, kind.upper())
        return logged

    return run(ranks, rank_main, deadline=200)[0]


def test_the_demo_survives_its_kill():
    output = python(SAMPLES / "demo.py")
    assert output.startswith("This runs on ")
    assert "rank 0 stops: checkpoint-150 was not saved: rank 1" in output
    assert "checkpoint-200 is whole" in output
    assert "Equal: all 109 tensors" in output


@pytest.mark.variant
def test_the_trainer_under_torchrun():
    Path("shardkeep.toml").write_text("strategy.name = 'shard-grad-op'")
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1")
    options = ("--engine", "shard_grad_op", "--steps", "50")
    python(*torchrun, "--nproc-per-node", "2", SAMPLES / "train.py", *options)
    assert names_in() == ["checkpoint-50"]
    assert shardkeep.read("checkpoints")["optimizer/norm.bias/step"] == 50


def test_the_dcp_sample_goes_on_at_another_world_size_as_with_torchs():
    def train(ranks, steps):
        def rank_main(rank):
            sys.path.insert(0, str(SAMPLES))
            import dcp_loop

            ours = dcp_loop.train("ours", steps, torch.device("cpu"))
            dcp_loop.dcp = SimpleNamespace(load=stock.load, async_save=save_at_once)
            assert ours == dcp_loop.train("stock", steps, torch.device("cpu"))
            return list(ours)

        return run(ranks, rank_main, deadline=120)[0]

    def save_at_once(state, checkpoint_id):
        """torch's async_save would need a second process group."""
        stock.save(state, checkpoint_id=checkpoint_id)

    assert train(2, 10) == list(range(1, 11))
    assert train(3, 13) == [11, 12, 13]
    assert Path("ours/shardkeep.json").exists()


@pytest.mark.variant
def test_a_checked_job_starts_only_without_a_problem():
    job = f"{SAMPLES}/checked_job.sh touch started"
    Path("checkpoints").touch()
    assert "problem: /runs/demo/checkpoints is no folder" in shell(f"! {job}")
    assert not Path("started").exists()
    Path("checkpoints").unlink()
    shell(job)
    assert Path("started").exists()
    assert "nothing was found" in next(Path().glob("doctor-*.txt")).read_text()


def fine_tune_under_fsdp_and_then_deepspeed(options, steps):
    launch("fsdp", 2, "finetune.py", *options, "--steps", steps)
    launch("deepspeed", 2, "finetune.py", *options, "--steps", 2 * steps)
    assert names_in("finetuned/checkpoints") == ["checkpoint_0", "checkpoint_1"]
    saved = shardkeep.read("finetuned/checkpoints")
    assert {int(t) for name, t in saved.items() if name.endswith("/step")} == {2 * steps}
    return saved, transformers.AutoModelForCausalLM.from_pretrained("finetuned/model")


@pytest.mark.parametrize("lora", [[], ["--lora"]], ids=["full", "lora"])
def test_the_fine_tune_changes_engine_midway_and_learns_its_text(lora):
    seeded(tiny_gpt).save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    Path("text").write_text("3 1 4 15 9 2 6 " * 20)
    options = ["text", "--model", "base", "--context", 7, "--rate", 0.03, *lora]
    saved, tuned = fine_tune_under_fsdp_and_then_deepspeed(options, steps=12)
    if lora:
        assert all("lora" in name for name in saved)
        tokens = torch.tensor([[3, 1, 4, 15, 9, 2, 6]])
        assert (
            tuned(tokens, labels=tokens).loss < seeded(tiny_gpt)(tokens, labels=tokens).loss - 0.05
        )
    else:
        assert_same(under("model", saved), tuned.state_dict())
        printed = python(SAMPLES / "generate.py", "finetuned/model", "3 1", "--tokens", "4")
        # An older DeepSpeed greets on standard output.
        assert [one for one in printed.splitlines() if "[INFO]" not in one] == ["3 1 4 15 9 2"]


@pytest.mark.hub
@pytest.mark.timeout(600)
@pytest.mark.parametrize("lora", [[], ["--lora", "--rate", 3e-3]], ids=["full", "lora"])
def test_distilgpt2_learns_a_sentence(lora):
    sentence = "A checkpoint is whole or absent, and any rank may save it."
    Path("text").write_text(f"{sentence}\n" * 40)
    fine_tune_under_fsdp_and_then_deepspeed(["text", "--context", 32, *lora], steps=12)
    text = python(SAMPLES / "generate.py", "finetuned/model", "A checkpoint is")
    print(text)
    assert text.startswith(sentence)


def test_the_diffusion_sample_resumes_to_the_same_average_under_any_engine():
    def train(kind, folder, epochs):
        options = ("--images", 32, "--out", folder, "--epochs", epochs)
        logs = launch(
            kind, 2, "diffusion.py", *options, FSDP_TRANSFORMER_CLS_TO_WRAP="ResnetBlock2D"
        )
        assert logs == []
        return diffusers.DDIMPipeline.from_pretrained(f"{folder}/pipeline").unet.state_dict()

    train("fsdp", "stopped", 1)
    resumed = train("fsdp", "stopped", 2)
    assert_same(resumed, train("fsdp", "unbroken", 2))
    saved = diffusers.UNet2DModel.from_pretrained("stopped/checkpoints/checkpoint_1/unet_ema")
    assert_same(resumed, saved.state_dict())
    assert_near(resumed["conv_out.weight"], train("ddp", "twin", 2)["conv_out.weight"])
    assert Path("stopped/epoch-1.png").exists()


def train_on_a_mesh(ranks, *options):
    def rank_main(rank):
        sys.path.insert(0, str(SAMPLES))
        sample = runpy.run_path(SAMPLES / "parallel.py")
        pp, dp, tp, steps = options
        mesh = torch.distributed.init_device_mesh(
            "cpu", (pp, dp, tp), mesh_dim_names=("pp", "dp", "tp")
        )
        sample["train"]("base", mesh, steps, torch.device("cpu"))
        assert not [line for line in logged if "ranks" not in line]

    run(ranks, rank_main, deadline=120)


@since("transformers", "4.56", "dtype argument, which the sample uses")
def test_the_parallel_sample_goes_on_in_another_layout_as_one_process_does():
    model = seeded(lambda: llama(vocab_size=128, tie_word_embeddings=True))
    model.save_pretrained("base")
    train_on_a_mesh(1, 1, 1, 1, 20)
    Path("checkpoints").rename("alone")
    train_on_a_mesh(4, 2, 1, 2, 10)
    train_on_a_mesh(2, 1, 2, 1, 20)
    weights, expected = (under("model", shardkeep.read(one)) for one in ("checkpoints", "alone"))
    assert_near(weights, expected)
    assert not torch.allclose(weights["model.norm.weight"], model.model.norm.weight)
