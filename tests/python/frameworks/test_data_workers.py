"""What a loader's worker processes draw at random, across a resume."""

import itertools
import random

import datasets
import pytest
import torch
from accelerate.utils import DataLoaderConfiguration
from torch.utils import data

from ages import is_older
from loops import SAMPLES, Loop, Noisy, after, shuffled
from ranks import logged, run

STATEFUL = DataLoaderConfiguration(use_stateful_dataloader=True)


class Shares(data.IterableDataset):
    """Each worker shuffles a share of another size as it starts, and draws once more at its end."""

    taken = 0

    def __iter__(self):
        worker = data.get_worker_info().id
        share = list(range(*[(0, 6), (6, 28), (28, SAMPLES)][worker]))
        random.shuffle(share)
        for index in share[self.taken :]:
            self.taken += 1
            yield Noisy()[index]
        self.taken = self.after_the_end()
        random.random()

    def after_the_end(self):
        return 0


class StatefulShares(Shares):
    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]

    def after_the_end(self):
        return self.taken


class Thinned(StatefulShares):
    def __iter__(self):
        while True:
            self.taken += random.randrange(1, 100)
            yield Noisy()[self.taken]


class Unrepeatable(StatefulShares):
    def __iter__(self):
        while True:
            yield Noisy()[self.taken]
            self.taken += random.SystemRandom().randrange(1, 10**6)


def of_datasets(**options):
    def collate(rows):
        return data.default_collate([Noisy()[row["index"]] for row in rows])

    rows = datasets.Dataset.from_dict({"index": range(SAMPLES)})
    stream = rows.to_iterable_dataset(num_shards=4)
    return data.DataLoader(stream, 2, collate_fn=collate, num_workers=2, **options)


def shares(kind, **options):
    return data.DataLoader(kind(), 2, num_workers=3, **options)


LOADERS = {
    "persistent stream": {"loader": lambda: shares(Shares, persistent_workers=True)},
    "stateful stream": {"loader": lambda: shares(StatefulShares), "dataloader_config": STATEFUL},
    "stateful stream of datasets": {"loader": of_datasets, "dataloader_config": STATEFUL},
    "stateful, persistent stream": {
        "loader": lambda: of_datasets(persistent_workers=True),
        "dataloader_config": STATEFUL,
    },
    "persistent and dispatched": {
        "loader": lambda: shuffled(num_workers=3, persistent_workers=True),
        "dataloader_config": DataLoaderConfiguration(dispatch_batches=True),
    },
}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("loader", LOADERS)
def test_they_go_on_with_the_same_draws_in_any_pass(loader, ranks):
    if "stateful" in loader and ranks > 1 and is_older("accelerate", "1.16"):
        pytest.skip("this Accelerate has no stateful loader with workers on several ranks")
    kind, epoch = ("local", 10) if ranks == 1 else ("ddp", 5)
    steps, end = [1, epoch - 3, epoch - 1, epoch, epoch + 1, 2 * epoch - 1], 2 * epoch + 2

    def resumed(rank):
        loop, seen = Loop(kind, 1, **LOADERS[loader]), []
        for step in steps:
            loop.accelerator.load_state(f"step-{step}")
            loop.seen = []
            seen.append(loop.run_to(end))
        assert logged == []
        return seen

    unbroken = run(ranks, lambda rank: Loop(kind, 0, **LOADERS[loader]).run_to(end, None, steps))
    for step, actual in zip(steps, zip(*run(ranks, resumed), strict=True), strict=True):
        assert list(actual) == after(step, unbroken), step


def test_a_resumed_stream_is_not_read_again_and_can_be_saved_at_once():
    loaded = torch.zeros(3).share_memory_()

    def collate(samples):
        loaded[data.get_worker_info().id] += 1
        return data.default_collate(samples)

    def start(seed):
        return Loop(
            "local",
            seed,
            lambda: shares(StatefulShares, collate_fn=collate),
            dataloader_config=STATEFUL,
        )

    def resumed(step):
        loop = start(step)
        loop.accelerator.load_state(f"step-{step}")
        loaded.zero_()
        return loop.run_to(10, None, [step + 1]), loaded.sum().item()

    unbroken = run(1, lambda rank: start(0).run_to(10, None, [8]))
    # Two batches of each worker, and the rest of the epoch.
    assert run(1, lambda rank: resumed(8)) == [(after(8, unbroken)[0], 6 + 4)]
    assert run(1, lambda rank: resumed(9)) == [(after(9, unbroken)[0], 6 + 2)]


def test_persistent_workers_resume_after_a_look_at_the_data():
    def start(seed):
        loop = Loop("local", seed, lambda: shuffled(num_workers=3, persistent_workers=True))
        next(iter(loop.loader))
        return loop

    def resumed(rank):
        loop, seen = start(1), []
        for step in (1, 4):
            loop.accelerator.load_state(f"step-{step}")
            loop.seen = []
            seen.append(loop.run_to(12))
        return seen, logged

    unbroken = run(1, lambda rank: start(0).run_to(12, None, (1, 4)))
    assert run(1, resumed) == [([after(step, unbroken)[0] for step in (1, 4)], [])]


@pytest.mark.parametrize("kind", [Thinned, Unrepeatable])
def test_a_stream_whose_state_lacks_its_random_choices_is_read_again_or_warned_of(kind):
    def start(seed):
        return Loop("local", seed, lambda: shares(kind), dataloader_config=STATEFUL)

    def resumed(rank):
        loop = start(1)
        loop.accelerator.load_state("step-8")
        return loop.run_to(12), logged

    unbroken = run(1, lambda rank: start(0).run_to(12, None, [8]))
    ((seen, warnings),) = run(1, resumed)
    if kind is Thinned:
        assert ([seen], warnings) == (after(8, unbroken), [])
    else:
        (warning,) = warnings
        assert "after batch 16, but with other batches than it gave before" in warning


def test_persistent_workers_whose_epochs_are_cut_short_are_warned_of():
    def start(seed):
        return Loop("local", seed, lambda: shuffled(num_workers=2, persistent_workers=True))

    def saving(rank):
        loop = start(0)
        for _ in range(2):
            loop.run_epoch(itertools.islice(loop.loader, 4))
        loop.accelerator.save_state("saved")

    run(1, saving)
    ((warning,),) = run(1, lambda rank: (start(1).accelerator.load_state("saved"), logged)[1])
    assert "no persistent_workers in a loop that leaves its epochs early" in warning
