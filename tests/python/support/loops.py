"""An Accelerate script's loop over a loader, which can be stopped and resumed."""

import random

import accelerate
import torch
import transformers
from torch.utils import data

from engines import Wide
from frameworks import adam, assert_runs_as, make_accelerator
from training import Box, seeded

SAMPLES = 40


class Noisy(data.Dataset):
    """Its transform draws from the streams that dropout uses too."""

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        x = torch.randn(5, generator=torch.Generator().manual_seed(index))
        return index, x + 0.1 * torch.randn(5) + 0.1 * random.random()


class Stream(data.IterableDataset):
    def __iter__(self):
        return (
            Noisy()[index] for index in torch.randperm(SAMPLES, generator=self.generator).tolist()
        )


def shuffled(**options):
    return data.DataLoader(Noisy(), batch_size=2, shuffle=True, **options)


def streamed():
    stream = Stream()
    stream.generator = torch.Generator().manual_seed(1)
    return data.DataLoader(stream, batch_size=2)


class Loop:
    """With dropout, shuffling, accumulation, clipping and a warm-up."""

    def __init__(self, kind, seed, loader=shuffled, **options):
        self.accelerator = make_accelerator(
            f"{kind} clipping", gradient_accumulation_steps=2, **options
        )
        accelerate.utils.set_seed(100 * seed, device_specific=True)
        model = seeded(lambda: Wide(dropout=0.3), seed)
        optimizer = adam(model.parameters())
        ranks = self.accelerator.num_processes
        scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 12 * ranks, 30 * ranks)
        prepared = self.accelerator.prepare(model, optimizer, loader(), scheduler)
        self.model, self.optimizer, self.loader, self.scheduler = prepared
        assert_runs_as(kind, self.model)
        self.count = Box(steps=0, epoch=0, batches=0)
        self.accelerator.register_for_checkpointing(self.count)
        self.seen = []

    def run_epoch(self, loader, after_step=lambda: False):
        """Returns whether it was stopped."""
        for indices, x in loader:
            self.count.state["batches"] += 1
            with self.accelerator.accumulate(self.model):
                loss = (self.model(x) - x.sum(1, keepdim=True)).square().mean()
                self.accelerator.backward(loss)
                if self.accelerator.sync_gradients:
                    self.accelerator.clip_grad_norm_(self.model.parameters(), 0.5)
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
            self.seen.append((self.count.state["steps"], indices.tolist(), loss.item()))
            if self.accelerator.sync_gradients:
                self.count.state["steps"] += 1
                if after_step():
                    return True
        self.count.state.update(epoch=self.count.state["epoch"] + 1, batches=0)
        return False

    def run_to(self, end, first_loader=None, save_at=(), savers=(0,)):
        def after_step():
            steps = self.count.state["steps"]
            if steps in save_at and self.accelerator.process_index in savers:
                self.accelerator.save_state(f"step-{steps}")
            return steps == end

        loader = self.loader if first_loader is None else first_loader
        while not self.run_epoch(loader, after_step):
            loader = self.loader
        return self.seen


def after(step, runs):
    return [[one for one in seen if one[0] >= step] for seen in runs]
