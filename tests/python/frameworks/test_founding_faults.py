"""Faults A to D, as scripts for Accelerate. E is in test_trainer.py."""

import faulthandler
import functools
import json
import os
import signal
from pathlib import Path

import accelerate
import bitsandbytes
import diffusers
import peft
import pytest
import torch
from accelerate.utils import ProjectConfiguration
from safetensors.torch import load_file, save_file
from torch import nn
from torch.optim import lr_scheduler

import shardkeep
from engines import Wide
from frameworks import (
    TYPES,
    UNET_UNITS,
    Script,
    adam,
    denoising_loss,
    make_accelerator,
    regression_loss,
    tiny_unet,
    twin,
)
from ranks import Signal, dawdle, launch, logged, names_in, run
from training import assert_near, assert_same, seeded, under


def make_pipeline(unet):
    vae = seeded(lambda: diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2))
    scheduler = diffusers.DDIMScheduler(clip_sample=False, steps_offset=1)
    pipeline = diffusers.StableDiffusionPipeline(
        vae, None, None, unet, scheduler, None, None, None, False
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def sample(unet):
    generator = torch.Generator().manual_seed(0)
    prompt = torch.randn(1, 3, 6, generator=generator).to(unet.dtype)
    # The pipeline would draw them in the model's dtype, and torch 2.11 has other noise for fp16.
    latents = torch.randn(1, 4, 8, 8, generator=generator).to(unet.dtype)
    options = {"guidance_scale": 1, "num_inference_steps": 2, "output_type": "latent"}
    pipeline = make_pipeline(unet).to("cpu")
    return pipeline(prompt_embeds=prompt, latents=latents, **options).images.float()


def text_to_image(kind, rank, **options):
    script = Script(kind, tiny_unet, units=UNET_UNITS, **{"loss": denoising_loss} | options)
    accelerator, samples = script.accelerator, []

    def save_hook(models, weights, output_dir):
        if accelerator.is_main_process:
            for model in models:
                model.save_pretrained(os.path.join(output_dir, "unet"))
                weights.pop()

    accelerator.register_save_state_pre_hook(save_hook)
    for _ in range(2):
        script.step()
        if accelerator.is_main_process:
            accelerator.save_state(f"checkpoint-{script.steps}")
            samples.append(sample(script.unwrapped()))
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        make_pipeline(script.unwrapped()).save_pretrained("final")
    accelerator.end_training()
    assert logged == []
    return samples


def distance(state, model):
    return torch.cat([(state[key] - t).flatten() for key, t in model.state_dict().items()]).norm()


def unet_in(folder):
    return diffusers.UNet2DConditionModel.from_pretrained(folder, subfolder="unet").state_dict()


@pytest.mark.parametrize("kind", TYPES)
def test_a_saving_and_sampling_on_the_main_process_alone(kind):
    samples = run(2, functools.partial(text_to_image, kind))[0]
    for step in (1, 2):
        expected = twin(step, tiny_unet, denoising_loss)
        assert_near(unet_in(f"checkpoint-{step}"), expected.state_dict())
        assert_same(
            under("model", shardkeep.read(f"checkpoint-{step}")), unet_in(f"checkpoint-{step}")
        )
        assert_near(samples[step - 1], sample(expected))
    assert_same(unet_in("final"), unet_in("checkpoint-2"))
    index = json.loads(Path("final/model_index.json").read_text())
    assert index["unet"] == ["diffusers", "UNet2DConditionModel"]


@pytest.mark.parametrize(
    ("kind", "ranks"), [("fsdp1 full_shard flat offload", 8), ("deepspeed 3 fp16 offload", 2)]
)
def test_a_with_offload_fp16_and_8_bit_adam(kind, ranks):
    dtype = torch.float16 if "fp16" in kind else torch.float32
    narrow = functools.partial(adam, kind=bitsandbytes.optim.AdamW8bit, min_8bit_size=64)
    options = {"optimizer": narrow, "loss": functools.partial(denoising_loss, dtype=dtype)}
    samples = run(ranks, lambda rank: text_to_image(kind, rank, **options))[0]
    expected = twin(2, tiny_unet, denoising_loss)
    # Rounding moves single weights far, but the whole by a small part of what the two steps did.
    assert distance(unet_in("final"), expected) < 0.1 * distance(
        twin(0, tiny_unet).state_dict(), expected
    )
    torch.testing.assert_close(samples[1], sample(expected), atol=0.2, rtol=0.05)
    assert any(t.dtype == torch.uint8 for t in shardkeep.read("checkpoint-2", rank=1).values())


def assert_a_collective_failed(outcomes):
    """Gloo aborts, or raises, when it pairs calls that differ."""
    assert any(one.exit_code == -signal.SIGABRT or "gloo" in (one.error or "") for one in outcomes)


def test_a_breaks_the_job_with_the_stock_class():
    def rank_main(rank):
        script = Script(
            "fsdp2", tiny_unet, denoising_loss, units=UNET_UNITS, make=accelerate.Accelerator
        )
        script.step()
        if rank == 0:
            script.accelerator.save_state("checkpoint-1")
        script.accelerator.wait_for_everyone()

    outcomes = launch(2, rank_main, patience=6)
    assert all(outcome.error or outcome.exit_code for outcome in outcomes)
    assert not list(Path("checkpoint-1").glob("random_states*"))
    assert_a_collective_failed(outcomes)


def unet_with_lora():
    unet = tiny_unet().requires_grad_(False)
    unet.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))
    return unet


def keep_lora_keys(kind, saves, **options):
    script = Script(kind, unet_with_lora, denoising_loss, units=UNET_UNITS, **options)
    losses = script.train(1)
    script.accelerator.wait_for_everyone()
    if saves and script.accelerator.is_main_process:
        state = script.accelerator.get_state_dict(script.model, unwrap=False)
        save_file(
            {key: tensor for key, tensor in state.items() if "lora" in key}, "lora.safetensors"
        )
    return losses + script.train(2)


@pytest.mark.parametrize("kind", TYPES)
def test_b_the_main_process_alone_takes_the_weights(kind):
    losses = run(2, lambda rank: keep_lora_keys(kind, saves=True))
    expected = twin(1, unet_with_lora, denoising_loss).state_dict()
    assert_near(load_file("lora.safetensors"), {k: t for k, t in expected.items() if "lora" in k})
    assert losses == run(2, lambda rank: keep_lora_keys(kind, False, make=accelerate.Accelerator))


def test_b_breaks_the_job_with_the_stock_class():
    def rank_main(rank):
        faulthandler.disable()  # Gloo may abort, and its trace would look like a failed test's
        return keep_lora_keys("fsdp2", True, make=accelerate.Accelerator)

    outcomes = launch(2, rank_main, patience=6)
    assert all(outcome.value is None for outcome in outcomes)
    assert_a_collective_failed(outcomes)
    assert run(2, lambda rank: keep_lora_keys("fsdp2", False, make=accelerate.Accelerator))


def numbered_saves(kind, saves, early=None, **options):
    project = ProjectConfiguration("run", automatic_checkpoint_naming=True, total_limit=2)
    accelerator = make_accelerator(
        kind, project_config=project, gradient_accumulation_steps=2, **options
    )
    model = seeded(Wide)
    optimizer = adam(model.parameters())
    parts = [lr_scheduler.ConstantLR(optimizer, 0.5), lr_scheduler.ExponentialLR(optimizer, 0.9)]
    scheduler = lr_scheduler.ChainedScheduler(parts)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    during = []
    accelerator.register_save_state_pre_hook(lambda *_: during.append(names_in("run/checkpoints")))
    if early and accelerator.is_main_process:
        early.wait()
        dawdle()
    elif early:
        early.set()
    return [Path(accelerator.save_state()).name for _ in range(saves)], during


@pytest.mark.parametrize("kind", TYPES)
def test_c_automatic_names_with_a_late_rank_and_a_relaunch(kind):
    early = Signal()
    for names, during in run(3, lambda rank: numbered_saves(kind, 3, early)):
        assert names == ["checkpoint_0", "checkpoint_1", "checkpoint_2"]
        assert [name for name in during[2] if name.startswith("check")] == names[:2]
    assert names_in("run/checkpoints") == ["checkpoint_1", "checkpoint_2"]

    assert [names for names, _ in run(2, lambda rank: numbered_saves(kind, 1))] == [
        ["checkpoint_3"]
    ] * 2
    assert names_in("run/checkpoints") == ["checkpoint_2", "checkpoint_3"]
    assert_same(under("model", shardkeep.read("run/checkpoints")), twin(0).state_dict())


def test_c_fails_after_a_relaunch_with_the_stock_class():
    def rank_main(rank):
        return numbered_saves("ddp", 1, make=accelerate.Accelerator)

    run(1, rank_main)
    assert "already exists" in launch(1, rank_main)[0].error


class TextEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.trained = nn.Linear(5, 5).requires_grad_(False), nn.Linear(5, 5)

    def forward(self, x):
        return self.trained(self.frozen(x))


class TwoModels:
    """DeepSpeed trains one model for each Accelerator, so there the text encoder is frozen."""

    def __init__(self, kind, seed, trains_both, **options):
        self.accelerator = accelerator = kind and make_accelerator(kind, **options)
        self.models = [seeded(Wide, seed), seeded(TextEncoder, seed).requires_grad_(trains_both)]
        self.models[1].frozen.requires_grad_(False)
        self.optimizers = [adam(model.parameters()) for model in self.models[: 1 + trains_both]]
        for i, optimizer in enumerate(self.optimizers if kind else ()):
            self.models[i], self.optimizers[i] = accelerator.prepare(self.models[i], optimizer)
        if kind and not trains_both:
            self.models[1] = accelerator.prepare_model(self.models[1], evaluation_mode=True)
        if kind:
            accelerator.register_save_state_pre_hook(self.save_hook)
            accelerator.register_load_state_pre_hook(self.load_hook)
        self.loaded = []

    def name_of(self, model):
        for name, known in zip(["transformer", "text_encoder"], self.models, strict=True):
            if isinstance(model, type(self.accelerator.unwrap_model(known))):
                return name
        raise ValueError(f"unexpected model: {model.__class__}")

    def save_hook(self, models, weights, output_dir):
        if self.accelerator.is_main_process:
            for model in models:
                save_file(model.state_dict(), f"{output_dir}/{self.name_of(model)}.safetensors")
                weights.pop()

    def load_hook(self, models, input_dir):
        while models:
            model = models.pop()
            self.loaded.append(self.name_of(model))
            model.load_state_dict(load_file(f"{input_dir}/{self.loaded[-1]}.safetensors"))

    def step(self, step):
        loss = regression_loss(lambda x: self.models[0](self.models[1](x)), step)
        self.accelerator.backward(loss) if self.accelerator else loss.backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()


@pytest.mark.parametrize("kind", TYPES)
def test_d_the_same_hooks_save_and_load_two_models(kind):
    trains_both = "deepspeed" not in kind

    def unbroken(rank):
        job = TwoModels(kind, 0, trains_both)
        job.step(0)
        job.accelerator.save_state("out")
        return job.step(1), job.step(2)

    def resumed(rank):
        job = TwoModels(kind, 1, trains_both)
        job.accelerator.load_state("out")
        assert job.loaded == ["text_encoder", "transformer"]
        return job.step(1), job.step(2)

    assert run(3, unbroken) == run(3, resumed)
    alone = TwoModels(None, 0, trains_both)
    alone.step(0)
    assert_near(load_file("out/transformer.safetensors"), alone.models[0].state_dict())
    assert_near(load_file("out/text_encoder.safetensors"), alone.models[1].state_dict())
    kept = ["trained.bias", "trained.weight"] if trains_both else []
    assert sorted(under("model_1", shardkeep.read("out"))) == kept


def test_d_crashes_with_the_stock_class():
    def rank_main(rank):
        job = TwoModels("deepspeed 2", 0, False, make=accelerate.Accelerator)
        del job.accelerator._models[1]  # it would ask the plain module for DeepSpeed's checkpoint
        job.name_of = lambda model: "transformer"
        job.step(0)
        job.accelerator.save_state("out")

    assert "pop from empty list" in launch(2, rank_main, stop_at_error=True)[0].error
