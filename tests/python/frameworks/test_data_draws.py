"""Generators and counters that lie deep in a dataset, or are made only as it is read."""

import random

import datasets
import numpy as np
import pytest
import torch
from accelerate.utils import DataLoaderConfiguration
from torch.utils import data

from loops import SAMPLES, Loop, after
from ranks import logged, run
from trainers import losses_of, make_trainer, untied_gpt


def sample(index, noise=0.0):
    return index, torch.full((5,), index / SAMPLES + noise)


class Jitter:
    def __init__(self):
        self.rng = np.random.default_rng(1)

    def __call__(self, noise):
        return noise + self.rng.random()


class Transformed(data.Dataset):
    def __init__(self, count=SAMPLES):
        self.count, self.transforms = count, [abs, Jitter()]

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return sample(index, self.transforms[1](0))


class SeededInTheWorker(Transformed):
    rng = None

    def __getitem__(self, index):
        self.rng = self.rng or random.Random(torch.initial_seed())
        return sample(index, self.rng.random())


class CountingPasses(data.IterableDataset):
    passes = 0

    def __iter__(self):
        order, worker = list(range(SAMPLES)), data.get_worker_info()
        random.Random(self.passes).shuffle(order)
        self.passes += 1
        yield from map(sample, order[worker.id :: 2] if worker else order)


def mapped_in_chunks(**options):
    def collate(rows):
        return data.default_collate([sample(row["index"], row["noise"]) for row in rows])

    def draw(chunk):
        return {"noise": [random.random() for _ in chunk["index"]]}

    stream = datasets.Dataset.from_dict({"index": range(80)}).to_iterable_dataset(num_shards=2)
    return data.DataLoader(
        stream.map(draw, batched=True, batch_size=16), 2, collate_fn=collate, **options
    )


LOADERS = {
    "lists of datasets and transforms": lambda: data.DataLoader(
        Transformed(20) + Transformed(20), 2, True
    ),
    "seeded in the worker": lambda: data.DataLoader(SeededInTheWorker(), 2, True, num_workers=2),
    "counting passes": lambda: data.DataLoader(CountingPasses(), 2),
    "counting passes in workers": lambda: data.DataLoader(
        CountingPasses(), 2, num_workers=2, persistent_workers=True
    ),
    "stateful, mapped in chunks": mapped_in_chunks,
    "stateful, mapped in chunks in workers": lambda: mapped_in_chunks(num_workers=2),
    "dispatched, with a short last batch": lambda: data.DataLoader(
        list(map(sample, range(45))), 2, True
    ),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_resume_has_the_same_batches(name):
    dispatches = name.startswith("dispatched")
    config = DataLoaderConfiguration(
        dispatch_batches=dispatches or None, use_stateful_dataloader="stateful" in name
    )
    kind, ranks, steps = ("ddp", 2, [3]) if dispatches else ("local", 1, [7, 10, 14])

    def start(seed):
        return Loop(kind, seed, LOADERS[name], dataloader_config=config)

    def resumed(step):
        loop = start(1)
        loop.accelerator.load_state(f"step-{step}")
        seen = loop.run_to(17)
        assert logged == []
        return seen

    unbroken = run(ranks, lambda _: start(0).run_to(17, None, steps))
    for step in steps:
        assert run(ranks, lambda _, step=step: resumed(step)) == after(step, unbroken), step


class Files(data.Dataset):
    def __init__(self, folder, first):
        self.paths = [f"{folder}/{first + index}.png" for index in range(SAMPLES)]

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return sample(index)


@pytest.mark.parametrize(("first", "batches"), [(0, 14), (100, 20)])
def test_files_get_the_position_in_any_folder_but_other_files_do_not(first, batches):
    def start(*place):
        return Loop("local", 0, lambda: data.DataLoader(Files(*place), 2, True))

    def resumed(_):
        loop = start("/scratch", first)
        loop.accelerator.load_state("step-3")
        return len(list(loop.loader)), sum("position is not used" in one for one in logged)

    run(1, lambda _: start("/data", 0).run_to(3, None, [3]))
    assert run(1, resumed) == [(batches, int(first > 0))]


def test_a_trainer_that_evaluates_with_persistent_workers_draws_the_same_after_a_resume():
    def train(source):
        options = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
        options |= {"eval_strategy": "steps", "eval_steps": 1, "max_steps": 4, "save_steps": 2}
        trainer = make_trainer("local", model=lambda: untied_gpt(0.3), **options)
        trainer.train(source)
        return losses_of(trainer)

    assert run(1, lambda _: train(None)) == run(1, lambda _: train("run/checkpoint-2"))
