"""Accelerator and Trainer on a tiny GPT-2.

With a GPU only the ranks import this. Some library that the frameworks import might start CUDA,
and no rank that is forked afterwards could use it.
"""

import contextlib
import os
from unittest import mock

import accelerate
import torch
import torch.distributed as dist
import transformers
from accelerate.utils import FullyShardedDataParallelPlugin
from safetensors.torch import load_file
from torch.distributed.fsdp import FSDPModule
from torch.utils.data import DataLoader

import shardkeep
from shardkeep.accelerate import Accelerator
from shardkeep.transformers import Trainer
from training import assert_same, under

WRAPPERS = {"DDP": torch.nn.parallel.DistributedDataParallel, "FSDP2": FSDPModule}
EPOCH_STEPS, BATCH, VOCABULARY = 3, 4, 64

transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()
_ = transformers.GPT2LMHeadModel  # its import is slow, and comes with the first use


def make_model(seed=0):
    """Its dropout is on. The backward of fused attention would not repeat itself bit for bit."""
    torch.manual_seed(seed)
    shape = {"n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, initializer_range=0.5, **shape
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def make_rows():
    shape = EPOCH_STEPS * BATCH * dist.get_world_size(), 8
    tokens = torch.randint(1, VOCABULARY, shape, generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in tokens]


def sample(model, device):
    prompt = torch.tensor([[3, 1, 4]], device=device.type)
    tokens = model.eval().generate(prompt, min_new_tokens=6, max_new_tokens=6, pad_token_id=0)
    model.train()
    return tokens.tolist()


def sample_from(weights, device):
    model = make_model()
    model.load_state_dict(weights)
    return sample(model.to(device.type), device)


@contextlib.contextmanager
def as_a_new_job(device):
    """The frameworks keep their settings in the environment and in singletons."""
    with mock.patch.dict(os.environ), contextlib.ExitStack() as stack:
        stack.callback(accelerate.state.AcceleratorState._reset_state, reset_partial_state=True)
        stack.callback(accelerate.state.GradientState._reset_state)
        if device.type == "cpu":
            # Or Accelerate would silently run no FSDP, and give DDP the number of a GPU.
            os.environ.update(ACCELERATE_TORCH_DEVICE="cpu", ACCELERATE_BYPASS_DEVICE_MAP="true")
            backend = "gloo", accelerate.DistributedType.MULTI_GPU
            stack.enter_context(
                mock.patch.object(accelerate.PartialState, "_prepare_backend", return_value=backend)
            )
        yield


def assert_runs_as(engine, accelerator, model):
    assert isinstance(model, WRAPPERS[engine]), type(model)
    assert accelerator.num_processes == dist.get_world_size()


@contextlib.contextmanager
def open_accelerator(device, engine, seed=0):
    """Gives it, the prepared model, and what trains that for an epoch."""
    with as_a_new_job(device):
        plugin = None
        if engine == "FSDP2":
            plugin = FullyShardedDataParallelPlugin(
                fsdp_version=2,
                auto_wrap_policy="transformer_based_wrap",
                transformer_cls_names_to_wrap=["GPT2Block"],
            )
        accelerator, model = Accelerator(fsdp_plugin=plugin), make_model(seed)
        # From pinned memory a batch goes to the device with no wait for the stream.
        accelerator.dataloader_config.non_blocking = is_pinned = device.type == "cuda"
        loader = DataLoader(make_rows(), BATCH, shuffle=True, pin_memory=is_pinned)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        model, optimizer, loader = accelerator.prepare(model.train(), optimizer, loader)
        assert_runs_as(engine, accelerator, model)

        def train_epoch():
            losses = []
            for batch in loader:
                loss = model(**batch).loss
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
                losses.append(loss.detach())
            return torch.stack(losses)

        yield accelerator, model, train_epoch
        accelerator.free_memory()


def all_ranks_call_save_model(device):
    """The others wait in Shardkeep's own broadcast, while rank 0 gathers from them and writes."""
    with open_accelerator(device, "FSDP2") as (accelerator, model, train_epoch):
        train_epoch()
        accelerator.save_model(model, "model")
        written, whole = load_file("model/model.safetensors"), accelerator.get_state_dict(model)
        del whole["lm_head.weight"]  # it is tied
        assert_same(written, {name: weight.cpu() for name, weight in whole.items()})
        train_epoch()


def accelerator_resumes(engine, device):
    """The main process saves and samples just as the others' loaders begin the next epoch."""
    with open_accelerator(device, engine) as (accelerator, model, train_epoch):
        train_epoch()
        if accelerator.is_main_process:
            accelerator.save_state("saved")
            tokens = sample(accelerator.unwrap_model(model), device)
        unbroken = train_epoch()
    with open_accelerator(device, engine, seed=1) as (accelerator, _, train_epoch):
        accelerator.load_state("saved")
        assert train_epoch().tolist() == unbroken.tolist()
    if dist.get_rank() == 0:
        assert tokens == sample_from(under("model", shardkeep.read("saved")), device)


class RecordingTrainer(Trainer):
    """Its own log would wait for the device at each step, and round the losses."""

    losses = ()

    def training_step(self, *args, **kwargs):
        self.losses += (super().training_step(*args, **kwargs),)
        return self.losses[-1]


class SaveAndSampleAlone(transformers.TrainerCallback):
    def __init__(self, trainer, device):
        self._trainer, self._device, self.tokens = trainer, device, None

    def on_step_end(self, args, state, control, **_):
        if state.is_world_process_zero and state.global_step == 2:
            self._trainer.save_model("alone")
            model = self._trainer.accelerator.unwrap_model(self._trainer.model)
            self.tokens = sample(model, self._device)


def run_trainer(engine, device, folder, seed=0, checkpoint=None):
    fsdp = {"fsdp": True, "fsdp_config": {"version": 2}} if engine == "FSDP2" else {}
    with as_a_new_job(device):
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH,
            max_steps=2 * EPOCH_STEPS,
            save_steps=EPOCH_STEPS + 1,
            learning_rate=0.01,
            logging_strategy="no",
            logging_nan_inf_filter=False,
            dataloader_pin_memory=device.type == "cuda",
            accelerator_config={"non_blocking": device.type == "cuda"},
            ddp_find_unused_parameters=False,
            disable_tqdm=True,
            report_to=[],
            **fsdp,
        )
        trainer = RecordingTrainer(make_model(seed), arguments, train_dataset=make_rows())
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(callback := SaveAndSampleAlone(trainer, device))
        trainer.train(resume_from_checkpoint=checkpoint)
        assert_runs_as(engine, trainer.accelerator, trainer.model_wrapped)
        trainer.accelerator.free_memory()
        return torch.stack(trainer.losses).tolist(), callback.tokens


def trainer_resumes(engine, device):
    unbroken, tokens = run_trainer(engine, device, "unbroken")
    saved_step = EPOCH_STEPS + 1
    resumed, _ = run_trainer(engine, device, "resumed", 1, f"unbroken/checkpoint-{saved_step}")
    assert resumed == unbroken[saved_step:]
    if dist.get_rank() == 0:
        saved = transformers.AutoModelForCausalLM.from_pretrained("alone")
        assert tokens == sample_from(saved.state_dict(), device)
