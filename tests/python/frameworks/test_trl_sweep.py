"""TRL's trainers after patch(), resumed and with sampling on rank 0, against the stock run."""

import datasets
import pytest
import torch
import transformers
import trl

import shardkeep
from ages import in_dtype, is_older
from architectures import tiny_llama
from frameworks import assert_runs_as, tiny_tokenizer
from ranks import logged, run
from trainers import TOKENS, arguments, losses_of
from training import seeded
from variants import leaving_to_soak

TEXTS = [" ".join(map(str, row.tolist())) for row in TOKENS[:24]]
SAMPLING = {"num_generations": 2, "max_completion_length": 4, "beta": 0.1}


def reward(completions, **_):
    return [float(sum(map(ord, text)) % 7) for text in completions]


def row_for(method, number, text):
    prompt, answer = text[:5] + " ", text[5:].strip()
    return {
        "SFT": {"text": text},
        "DPO": {"prompt": prompt, "chosen": answer, "rejected": answer[::-1]},
        "KTO": {"prompt": prompt, "completion": answer, "label": number % 2 == 0},
    }.get(method, {"prompt": prompt})


class SamplesOnRankZero(transformers.TrainerCallback):
    def __init__(self, trainer):
        self.trainer, self.samples = trainer, []

    def on_step_end(self, args, state, control, **_):
        if state.is_world_process_zero:
            model = self.trainer.accelerator.unwrap_model(self.trainer.model)
            with torch.random.fork_rng():
                self.samples.append(model.generate(TOKENS[:1], max_new_tokens=2, do_sample=False))


def train(method, kind, folder, source=None):
    if folder != "stock":
        shardkeep.patch()
    options = {"max_steps": 4, "per_device_train_batch_size": 4, "bf16": False}
    options |= SAMPLING if method in ("GRPO", "RLOO") else {}
    options |= {"save_strategy": "no"} if folder == "stock" else {"save_steps": 2}
    args = arguments(kind, getattr(trl, f"{method}Config"), output_dir=folder, **options)
    args.model_init_kwargs = in_dtype(torch.float32)
    further = {"reward_funcs": reward} if method in ("GRPO", "RLOO") else {}
    if method == "DPO" and is_older("trl", "1"):
        further["ref_model"] = transformers.AutoModelForCausalLM.from_pretrained("base")
    trainer = getattr(trl, f"{method}Trainer")(
        model="base",
        args=args,
        train_dataset=datasets.Dataset.from_list(
            [row_for(method, *one) for one in enumerate(TEXTS)]
        ),
        processing_class=tiny_tokenizer(),
        **further,
    )
    sampler = SamplesOnRankZero(trainer)
    if folder != "stock":
        trainer.add_callback(sampler)
    trainer.train(source)
    assert_runs_as(kind, trainer.model_wrapped)
    assert logged == []
    return losses_of(trainer), [one.tolist() for one in sampler.samples]


CASES = [(m, k) for m in ("SFT", "DPO", "KTO", "GRPO", "RLOO") for k in ("fsdp2", "deepspeed 3")]
IN_CI = [("GRPO", "fsdp2"), ("DPO", "deepspeed 3")]


@pytest.mark.parametrize("case", leaving_to_soak(CASES, *set(CASES) - set(IN_CI)), ids=" ".join)
def test_a_trainer_of_trl(case):
    seeded(lambda: tiny_llama(eos_token_id=0, pad_token_id=0)).save_pretrained("base")
    expected, _ = run(2, lambda rank: train(*case, "stock"))[0]
    losses, samples = run(2, lambda rank: train(*case, "run"))[0]
    assert (losses, len(samples)) == (expected, 4)
    resumed = run(2, lambda rank: train(*case, "again", "run/checkpoint-2"))[0]
    assert resumed == (expected, samples[2:])
