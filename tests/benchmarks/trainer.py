"""For how long a Trainer's checkpoint blocks, and its size, beside the stock Trainer's.

The model is GPT-2 124M. The last rows are for Accelerate, with a save hook that writes the model.
"""

import argparse
import ctypes
import os
import shutil
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path
from statistics import median

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
sys.path.append(str(Path(__file__).parents[1] / "python/support"))

import accelerate
import torch
import torch.distributed as dist
import transformers
from saves import DEADLINE, spread, table

import shardkeep.accelerate
import shardkeep.transformers
from frameworks import make_accelerator
from ranks import run
from trainers import arguments

TOKENS = torch.arange(16)
CONFIG = "[checkpoint]\nasynchronous = true\njoint_files = true\nsnapshot = '{}'\n"


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))


class Figures(defaultdict):
    def __init__(self):
        super().__init__(list)
        self._twin = None

    def begin(self, model, optimizer):
        moments = (one for state in optimizer.state.values() for one in state.values())
        shards = [getattr(one, "_local_tensor", one) for one in (*model.parameters(), *moments)]
        self._twin = self._twin or [torch.zeros_like(one) for one in shards]
        os.sync()
        dist.barrier()
        began = time.perf_counter()
        for to, shard in zip(self._twin, shards, strict=True):
            ctypes.memmove(to.data_ptr(), shard.data_ptr(), shard.nbytes)
        self["memcpy"].append(time.perf_counter() - began)
        dist.barrier()
        self._began = time.perf_counter()

    def note_return(self):
        self["blocked"].append(time.perf_counter() - self._began)

    def before_step(self, optimizer):
        """A lazy save holds up the next step, in a hook that runs before this one."""

        def add(*_):
            self["blocked"][-1] += time.perf_counter() - began
            hook.remove()

        hook, began = optimizer.optimizer.register_step_pre_hook(add), time.perf_counter()

    def end(self, settle, folder):
        settle()
        dist.barrier()
        if dist.get_rank() == 0:
            self["bytes"].append(sum(one.stat().st_size for one in Path(folder).rglob("*")))
            shutil.rmtree(folder)


def with_trainer(kind, is_ours, rounds):
    figures = Figures()

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, optimizer, **_):
            if state.global_step > 1:
                settle = trainer._saving.wait if is_ours else bool
                figures.end(settle, f"run/checkpoint-{state.global_step - 1}")
            control.should_save = state.global_step <= rounds
            if control.should_save:
                figures.begin(model, optimizer)

        def on_step_begin(self, args, state, control, **_):
            if state.global_step:
                figures.note_return()

        def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
            if state.global_step:
                figures.before_step(optimizer)

    args = arguments(
        kind, max_steps=rounds + 1, per_device_train_batch_size=1, logging_strategy="no"
    )
    make = shardkeep.transformers.Trainer if is_ours else transformers.Trainer
    rows = [{"input_ids": TOKENS, "labels": TOKENS}] * 2 * (rounds + 1)
    trainer = make(gpt2(), args, train_dataset=rows, callbacks=[Clock()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return dict(figures)


def with_hook(kind, is_ours, rounds):
    def hook(models, weights, folder):
        unwrapped = accelerator.unwrap_model(model)
        # Stock needs all ranks for its gather.
        state = None if is_ours else accelerator.get_state_dict(model)
        if accelerator.is_main_process:
            unwrapped.save_pretrained(folder, state_dict=state)
        weights.clear()

    make = shardkeep.accelerate.Accelerator if is_ours else accelerate.Accelerator
    accelerator, figures, model = make_accelerator(kind, make, ("GPT2Block",)), Figures(), gpt2()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), fused=True))
    accelerator.register_save_state_pre_hook(hook)
    for step in range(rounds + 1):
        accelerator.backward(model(TOKENS[None], labels=TOKENS[None]).loss)
        if step:
            figures.before_step(optimizer)
        optimizer.step()
        optimizer.zero_grad()
        if step:
            figures.end(accelerator._saving.wait if is_ours else bool, "saved")
        if step < rounds:
            figures.begin(model, optimizer)
            accelerator.save_state("saved")
            figures.note_return()
    return dict(figures)


def measure(job, kind, snapshot, options):
    """With no `snapshot`, the stock class."""
    with tempfile.TemporaryDirectory(dir=options.dir) as folder:

        def in_folder(_):
            os.chdir(folder)
            return job(kind, bool(snapshot), options.rounds + 1)

        Path(folder, "shardkeep.toml").write_text(CONFIG.format(snapshot))
        ranks = run(1 if kind == "local" else 2, in_folder, DEADLINE)
    # The first round fills the pool.
    slowest = (
        [*map(max, zip(*(rank[key] for rank in ranks), strict=True))][1:]
        for key in ("blocked", "memcpy")
    )
    return *slowest, ranks[0]["bytes"][-1]


def main():
    jobs = {"Trainer": with_trainer, "hook": with_hook}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=jobs, default=list(jobs))
    parser.add_argument("--rounds", type=int, default=5, help="that are timed")
    parser.add_argument("--dir", default=".", help="on the file system that is to be measured")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    rows = []
    for name in options.only:
        for kind, title in {"local": "one process", "fsdp2": "FSDP2"}.items():
            stock, _, stock_size = measure(jobs[name], kind, None, options)
            for snapshot in ("copy", "lazy"):
                blocked, memcpy, size = measure(jobs[name], kind, snapshot, options)
                ratios = (f"{median(blocked) / median(peer):.2f}" for peer in (memcpy, stock))
                times, sizes = map(spread, (blocked, stock)), f"{size / stock_size:.3f}"
                rows.append([f'{name}, {title}, `"{snapshot}"`', *times, *ratios, sizes])
    table(["", "blocked, ms", "stock's", "to a memcpy", "to stock", "size, to stock"], rows)


if __name__ == "__main__":
    main()
