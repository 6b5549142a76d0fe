"""Fine-tunes a language model on a text file with Accelerate, in full or with LoRA.

    accelerate launch --num_processes 2 --use_fsdp samples/finetune.py book.txt --steps 100
    accelerate launch --num_processes 4 --use_deepspeed samples/finetune.py book.txt --steps 200
    python samples/generate.py finetuned/model "Once upon"

The second command goes on where the first stopped. Only the import below is Shardkeep's.
"""

import argparse
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from accelerate.utils import ProjectConfiguration, set_seed
from torch.utils.data import DataLoader
from tqdm import tqdm

from shardkeep.accelerate import Accelerator


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--lora", action="store_true", help="train adapters only")
    parser.add_argument("--out", type=Path, default=Path("finetuned"))
    parser.add_argument("--steps", type=int, default=100, help="in all, over every launch")
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--batch", type=int, default=2, help="on each rank")
    parser.add_argument("--context", type=int, default=64, help="tokens in a sample")
    parser.add_argument("--rate", type=float, help="default: 5e-5, or 5e-4 with --lora")
    return parser.parse_args()


def read_samples(path: Path, tokenizer: Any, context: int) -> list[torch.Tensor]:
    tokens = tokenizer(path.read_text(encoding="utf-8-sig"), verbose=False).input_ids
    if len(tokens) < context:
        raise SystemExit(f"{path} has {len(tokens)} tokens, and one sample takes {context}")
    return list(torch.tensor(tokens).unfold(0, context, context))


def main() -> None:
    options = parse_arguments()
    project = ProjectConfiguration(options.out, automatic_checkpoint_naming=True, total_limit=2)
    accelerator = Accelerator(project_config=project)
    set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    if options.lora:
        lora = peft.LoraConfig(r=8, task_type="CAUSAL_LM", fan_in_fan_out=True)
        model = peft.get_peft_model(model, lora)
        # The checkpoints then leave out the frozen base, which every launch loads anyway.
        accelerator.register_save_state_pre_hook(lambda models, weights, folder: weights.pop())

    samples: Any = read_samples(options.text, tokenizer, options.context)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=options.rate or (5e-4 if options.lora else 5e-5))
    loader = DataLoader(samples, batch_size=options.batch, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model.train(), optimizer, loader)
    try:
        accelerator.load_state()
        accelerator.print(f"Resuming at step {accelerator.keeper.step}")
    except FileNotFoundError:
        accelerator.print("Starting afresh")

    step = accelerator.keeper.step
    progress = tqdm(initial=step, total=options.steps, disable=not accelerator.is_main_process)
    while step < options.steps:
        for tokens in loader:
            loss = model(input_ids=tokens, labels=tokens).loss
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
            progress.update()
            is_last = step == options.steps
            if accelerator.is_main_process and (is_last or step % options.save_every == 0):
                accelerator.save_state()
            if is_last:
                break
    progress.close()

    if accelerator.is_main_process:
        whole: Any = accelerator.unwrap_model(model)
        (whole.merge_and_unload() if options.lora else whole).save_pretrained(options.out / "model")
        tokenizer.save_pretrained(options.out / "model")
        print(f"The model is in {options.out / 'model'}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
