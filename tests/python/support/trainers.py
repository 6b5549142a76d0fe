"""Trainers on each engine, with a tiny model and its data."""

import os

import datasets
import pytest
import torch
import transformers

from ages import IS_NEWEST, is_older
from engines import deepspeed_config
from frameworks import pretend_to_have_gpus, tiny_gpt, tiny_tokenizer
from shardkeep._core.handle import Core
from shardkeep.transformers import Trainer
from training import seeded

BATCH = 30  # divides among 1, 2, 3 and 5 ranks
TOKENS = torch.randint(1, 23, (3 * BATCH, 7), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]


datasets.disable_progress_bars()

if not IS_NEWEST:
    # On several ranks an older Trainer loads its own files to "cpu:0", which torch does not know.
    torch.serialization.register_package(
        99, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None
    )


def untied_gpt(dropout=0.0):
    """FSDP1 cannot share a weight between the units that wrapping by size makes."""
    return tiny_gpt(dropout, tied=False)


def arguments(kind, make=transformers.TrainingArguments, **options):
    words, ranks = kind.split(), torch.distributed.get_world_size()
    pretend_to_have_gpus(words[0])
    if words[0] in ("fsdp1", "fsdp2"):
        config = {"version": int(words[0][-1]), "sync_module_states": False}
        is_sharded = "sharded" in words or (words[0] == "fsdp2" and is_older("accelerate", "1.10"))
        config["state_dict_type"] = "SHARDED_STATE_DICT" if is_sharded else "FULL_STATE_DICT"
        if words[0] == "fsdp1":
            os.environ["FSDP_SHARDING_STRATEGY"] = words[1].upper()
            config |= {"auto_wrap_policy": "SIZE_BASED_WRAP", "min_num_params": 500}
            config |= {"reshard_after_forward": words[1], "use_orig_params": "flat" not in words}
        options |= {"fsdp": True, "fsdp_config": config}
        if is_older("transformers", "5.3"):
            options["fsdp"] = f"{words[1] if words[0] == 'fsdp1' else 'full_shard'} auto_wrap"
            # As `accelerate launch` sets them, which is the only way there.
            os.environ["FSDP_VERSION"] = str(config["version"])
            os.environ["FSDP_STATE_DICT_TYPE"] = config["state_dict_type"]
    elif words[0] == "deepspeed":
        automatic = (
            "train_micro_batch_size_per_gpu",
            "gradient_accumulation_steps",
            "gradient_clipping",
        )
        options["deepspeed"] = deepspeed_config(words) | dict.fromkeys(automatic, "auto")
    if "compile" in words:
        options |= {"torch_compile": True, "torch_compile_backend": "eager"}
    accumulation = options.get("gradient_accumulation_steps", 1)
    defaults = {
        "output_dir": "run",
        "use_cpu": words[0] in ("ddp", "local"),
        "per_device_train_batch_size": BATCH // ranks // accumulation,
        "max_steps": 3,
        "save_steps": 1,
        "logging_steps": 1,
        "learning_rate": 0.02,
        "adam_epsilon": 1e-3,
        "optim": "adamw_torch",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "report_to": [],
    }
    return make(**defaults | options)


def make_trainer(kind, make=Trainer, model=untied_gpt, seed=0, callbacks=None, **options):
    args = arguments(kind, **options)
    return make(
        seeded(model, seed),
        args,
        train_dataset=ROWS,
        eval_dataset=ROWS[:6],
        processing_class=tiny_tokenizer(),
        data_collator=transformers.default_data_collator,
        callbacks=callbacks,
    )


def losses_of(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def weights_in(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()


def forbid_gathers():
    Core.gather = lambda *_: pytest.fail("the weights were gathered")
