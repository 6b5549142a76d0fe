"""Accelerate and Trainer on every distributed type, on the CPU."""

import contextlib
import functools
import os
import shutil
from pathlib import Path

import accelerate
import diffusers
import tokenizers
import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType
from accelerate.utils import DeepSpeedPlugin, FullyShardedDataParallelPlugin, ProjectConfiguration
from deepspeed import DeepSpeedEngine
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy

from ages import is_older
from engines import Wide, as_torchrun_would, deepspeed_config
from shardkeep.accelerate import Accelerator
from training import seeded

TYPES = ["ddp", "fsdp1 full_shard", "fsdp1 shard_grad_op", "fsdp2", "deepspeed 2", "deepspeed 3"]
SHARDED = ["fsdp1 full_shard", "fsdp1 shard_grad_op", "fsdp2", "deepspeed 3"]
BATCH = 24  # divides among 1, 2, 3 and 8 ranks

# Imported before the forks.
_ = transformers.GPT2LMHeadModel, diffusers.StableDiffusionPipeline, diffusers.AutoencoderKL
transformers.logging.disable_progress_bar()
diffusers.logging.disable_progress_bar()

if is_older("accelerate", "1.7"):
    nn.Module._no_split_modules = None  # it wraps by class under FSDP2 only a model that has this
if is_older("accelerate", "1.10"):
    # Its accumulate() calls that under ZeRO 2 and 3 too, where DeepSpeed refuses it.
    DeepSpeedEngine.no_sync = lambda _: contextlib.nullcontext()


def pretend_to_have_gpus(kind):
    """Accelerate runs FSDP and DeepSpeed only on accelerators, and elsewhere silently runs DDP."""
    if kind == "local":
        return
    as_torchrun_would()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    if kind == "ddp":
        os.environ["ACCELERATE_USE_CPU"] = "true"
        return
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    accelerate.PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)


def make_accelerator(kind, make=Accelerator, units=("Linear",), **options):
    words = kind.split()
    pretend_to_have_gpus(words[0])
    by_class = {
        "auto_wrap_policy": "transformer_based_wrap",
        "transformer_cls_names_to_wrap": units,
    }
    if units == ("Linear",) and words[0] == "fsdp1":
        # With no weights in the outermost unit, SHARD_GRAD_OP itself computes wrong gradients.
        by_class = {"auto_wrap_policy": size_based_auto_wrap_policy, "min_num_params": 20}
    if words[0] == "fsdp1":
        options["fsdp_plugin"] = FullyShardedDataParallelPlugin(
            fsdp_version=1,
            sharding_strategy=words[1].upper(),
            use_orig_params="flat" not in words,
            sync_module_states=False,
            cpu_offload="offload" in words,
            **by_class,
        )
    elif words[0] == "fsdp2":
        options["fsdp_plugin"] = FullyShardedDataParallelPlugin(fsdp_version=2, **by_class)
    elif words[0] == "deepspeed":
        config = deepspeed_config(words)
        config["gradient_accumulation_steps"] = options.get("gradient_accumulation_steps", 1)
        config["gradient_clipping"] = 0.5 if "clipping" in words else 0.0
        options["deepspeed_plugin"] = DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)
    if "compile" in words:
        options["dynamo_backend"] = "eager"
    return make(cpu=words[0] in ("ddp", "local"), **options)


def numbered(**options):
    return {
        "project_config": ProjectConfiguration("run", automatic_checkpoint_naming=True, **options)
    }


def assert_runs_as(kind, model):
    model = getattr(model, "_orig_mod", model) if not isinstance(model, FSDPModule) else model
    expected = {
        "ddp": nn.parallel.DistributedDataParallel,
        "fsdp1": FullyShardedDataParallel,
        "fsdp2": FSDPModule,
        "deepspeed": DeepSpeedEngine,
        "local": nn.Module,
    }
    words = kind.split()
    assert isinstance(model, expected[words[0]])
    assert words[0] == "local" or accelerate.PartialState().num_processes == dist.get_world_size()
    if words[0] == "fsdp1":
        assert model.sharding_strategy.name == words[1].upper()
    if words[0] == "deepspeed":
        assert model.zero_optimization_stage() == int(words[1])


def own_share(tensor):
    return tensor.chunk(dist.get_world_size())[dist.get_rank()] if dist.is_initialized() else tensor


def regression_loss(model, step):
    x = own_share(torch.randn(BATCH, 5, generator=torch.Generator().manual_seed(step)))
    return (model(x) - x.sum(1, keepdim=True)).square().mean()


def adam(parameters, kind=torch.optim.AdamW, **options):
    """A large eps, since Adam makes a full step of a gradient that is only rounding noise."""
    return kind([p for p in parameters if p.requires_grad], lr=0.02, eps=1e-3, **options)


class Script:
    """A training loop as Accelerate's users write it. With kind None it is the unsharded twin."""

    def __init__(self, kind, model=Wide, loss=regression_loss, seed=0, optimizer=adam, **options):
        self.model, self.loss, self.steps = seeded(model, seed), loss, 0
        self.accelerator = kind and make_accelerator(kind, **options)
        if kind and "flat" in kind:
            self.model = self.accelerator.prepare(self.model)
            self.optimizer = self.accelerator.prepare(optimizer(self.model.parameters()))
        else:
            self.optimizer = optimizer(self.model.parameters())
        if kind and "flat" not in kind:
            self.model, self.optimizer = self.accelerator.prepare(self.model, self.optimizer)
        if kind:
            assert_runs_as(kind, self.model)

    def step(self):
        loss = self.loss(self.model, self.steps)
        self.accelerator.backward(loss) if self.accelerator else loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1
        return loss.item()

    def train(self, steps):
        return [self.step() for _ in range(steps)]

    def unwrapped(self):
        return self.accelerator.unwrap_model(self.model)


def load_under_saves(disk):
    """Another checkpoint takes the name at each run of a load hook. Gives what that has read."""
    script, read = Script("ddp" if dist.get_world_size() > 1 else "local"), []
    ours = script.accelerator
    ours.register_save_state_pre_hook(
        lambda *given: Path(given[2], "own").write_text(str(script.steps))
    )
    for name in ("last", "2", "3"):
        script.train(1)
        ours.save_state(f"{disk}/{name}")

    def hook(_, folder):
        read.append(Path(folder, "own").read_text())
        if dist.get_rank() == 0 and (len(read) == 1 or dist.get_world_size() == 1):
            shutil.rmtree(f"{disk}/last")
            Path(disk, str(len(read) + 1)).rename(f"{disk}/last")

    ours.register_load_state_pre_hook(hook)
    ours.load_state(f"{disk}/last")
    return read, ours.keeper.step


@functools.cache
def twin(steps, make=Wide, loss=regression_loss):
    """The model of one process that trained on the joined batches. Call it outside the ranks."""
    script = Script(None, make, loss)
    script.train(steps)
    return script.model.eval()


UNET_UNITS = ("ResnetBlock2D", "Transformer2DModel")


def tiny_unet():
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 8),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        mid_block_type=None,
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=6,
        attention_head_dim=2,
    )


def denoising_loss(unet, step, dtype=torch.float32):
    generator = torch.Generator().manual_seed(step)
    noise, latents = (own_share(torch.randn(BATCH, 4, 4, 4, generator=generator)) for _ in range(2))
    prompts = own_share(torch.randn(BATCH, 3, 6, generator=generator))
    predicted = unet((latents + noise).to(dtype), 10 * step, prompts.to(dtype)).sample
    return (predicted.float() - noise).square().mean()


def tiny_gpt(dropout=0.0, tied=True):
    config = transformers.GPT2Config(
        vocab_size=23,
        n_positions=16,
        n_embd=12,
        n_layer=2,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
        resid_pdrop=dropout,
        embd_pdrop=dropout,
        attn_pdrop=dropout,
        tie_word_embeddings=tied,
    )
    return transformers.GPT2LMHeadModel(config)


def tiny_tokenizer():
    words = tokenizers.models.WordLevel({str(number): number for number in range(23)}, "0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="0",
        pad_token="0",
        model_input_names=["input_ids", "attention_mask"],
    )


def language_loss(model, step):
    tokens = own_share(torch.randint(23, (BATCH, 7), generator=torch.Generator().manual_seed(step)))
    return model(input_ids=tokens, labels=tokens).loss
