"""A resume with other loaders, another batch size or another number of ranks."""

import functools
import math
import multiprocessing
import random

import datasets
import pytest
import torch
import transformers
from torch import nn
from torch.utils import data

import trainers
from frameworks import Script, make_accelerator, tiny_tokenizer
from ranks import logged, run
from shardkeep.transformers import Trainer
from trainers import arguments


class Counting(data.IterableDataset):
    def __init__(self, first, last):
        self.numbers = range(first, last)

    def __iter__(self):
        return iter(self.numbers)


def take(script, loader, steps):
    seen = []
    while len(seen) < steps:
        for batch, _ in zip(loader, range(steps - len(seen)), strict=False):
            seen.append(batch.tolist())
            script.step()
    return seen


def save_after(steps, ranks, make_loader):
    def rank_main(rank):
        script = Script("ddp" if ranks > 1 else "local")
        torch.manual_seed(0)
        batches, seen = iter(script.accelerator.prepare(make_loader())), []
        for batch in batches:
            seen.append(batch.tolist())
            script.step()
            if script.steps == steps:
                script.accelerator.save_state("saved")
        return seen

    return in_order(run(ranks, rank_main))


def in_order(by_rank):
    return [sample for step in zip(*by_rank, strict=True) for batch in step for sample in batch]


LOADERS = {
    "shuffled": lambda: data.DataLoader(range(60), 2, shuffle=True),
    "stream": lambda: data.DataLoader(Counting(0, 60), 2),
}


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 3), (3, 1)])
def test_on_other_ranks_the_epoch_goes_on_at_the_very_same_sample_also_twice(kind, before, after):
    def resume(source):
        def rank_main(rank):
            script = Script("ddp" if after > 1 else "local", seed=1)
            torch.manual_seed(7)
            loader = script.accelerator.prepare(LOADERS[kind]())
            script.accelerator.load_state(source)
            batches = iter(loader)
            seen = take(script, (next(batches) for _ in range(2)), 2)
            script.accelerator.save_state(source + "-again")
            return seen

        return in_order(run(after, rank_main))

    order = save_after(5, before, LOADERS[kind])
    assert resume("saved") + resume("saved-again") == order[10 * before :][: 8 * after]


@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize(("saved_at", "last"), [(2, 24), (5, 12)])
def test_a_script_that_counts_epochs_by_steps_reaches_its_last_on_fewer_ranks(
    skips, saved_at, last
):
    def resumed(rank):
        script, seen = Script("local"), []
        loader = script.accelerator.prepare(data.DataLoader(range(24), 2))
        script.accelerator.load_state("saved")
        first = script.accelerator.skip_first_batches(loader, saved_at) if skips else loader
        for epoch in range(saved_at // len(loader), math.ceil(last / len(loader))):
            for batch in loader if epoch else first:
                script.step()
                seen += batch.tolist()
        return script.accelerator.keeper.step, seen

    save_after(saved_at, 2, lambda: data.DataLoader(range(24), 2))
    ((step, seen),) = run(1, resumed)
    assert (step, seen[: 25 - 4 * saved_at]) == (last, [*range(4 * saved_at, 24), 0])


class Table(data.Dataset):
    def __init__(self, first):
        self.rows = torch.arange(first, first + 40)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


OTHER_DATA = {
    "the script's own class": (lambda: Table(0), lambda: Table(100)),
    "a stream": (lambda: Counting(0, 40), lambda: Counting(100, 140)),
    "as many samples": (lambda: torch.arange(40), lambda: torch.arange(100, 140)),
}


@pytest.mark.parametrize("kind", OTHER_DATA)
@pytest.mark.parametrize("has_optimizer", [False, True])
def test_other_data_gets_no_position(kind, has_optimizer):
    trained_on, other = OTHER_DATA[kind]

    def evaluate(rank):
        accelerator = Script("ddp").accelerator if has_optimizer else make_accelerator("ddp")
        if not has_optimizer:
            accelerator.prepare(Script(None).model)
        loader = accelerator.prepare(data.DataLoader(other(), 2))
        accelerator.load_state("saved")
        seen = [batch.tolist() for batch in loader]
        assert ["position is not used" in line for line in logged] == [True] * has_optimizer
        return seen

    save_after(5, 2, lambda: data.DataLoader(trained_on(), 2))
    assert in_order(run(2, evaluate)) == list(range(100, 140))


def test_other_data_gets_no_position_on_fewer_ranks_either():
    def resume(rank):
        accelerator = Script("local").accelerator
        loader = accelerator.prepare(data.DataLoader(torch.arange(100, 140), 4))
        accelerator.load_state("saved")
        return next(iter(loader)).tolist()

    save_after(5, 2, lambda: data.DataLoader(torch.arange(40), 2))
    assert run(1, resume) == [[100, 101, 102, 103]]


@pytest.mark.parametrize(("first", "expected"), [(0, 20), (100, 100)])
def test_on_more_ranks_only_the_same_data_gets_the_position(first, expected):
    def resume(rank):
        accelerator = Script("ddp").accelerator
        loader = accelerator.prepare(data.DataLoader(torch.arange(first, first + 40), 1))
        accelerator.load_state("saved")
        return next(iter(loader)).item()

    save_after(5, 2, lambda: data.DataLoader(torch.arange(40), 2))
    assert run(4, resume) == [*range(expected, expected + 4)]


class WithPositions(Counting):
    def __iter__(self):
        return ({"number": number, "places": torch.arange(3)} for number in self.numbers)


class Sentence:
    def __init__(self, document):
        self.document = document


def test_another_fold_and_a_stream_that_shares_only_what_every_batch_has_get_no_position():
    def prepare(first):
        script = Script("local")
        fold = data.SubsetRandomSampler(range(first, first + 12))
        loaders = (
            data.DataLoader(range(99), 2, sampler=fold),
            data.DataLoader(WithPositions(first, first + 12), 2),
        )
        return script, script.accelerator.prepare(*loaders)

    def rank_main(rank):
        script, loaders = prepare(0)
        for _ in zip(range(3), *loaders, strict=False):
            script.step()
        script.accelerator.save_state("saved")
        script, loaders = prepare(50)
        script.accelerator.load_state("saved")
        return [len(list(loader)) for loader in loaders]

    assert run(1, rank_main) == [[6, 6]]


def test_odd_datasets_are_prepared_and_iterated():
    document = []
    document += [Sentence(document) for _ in range(20)]
    columns = data.TensorDataset(torch.ones(1, 20, dtype=torch.float64).T)
    columns.secret = random.SystemRandom()

    def rank_main(rank):
        accelerator = Script("local").accelerator
        loaders = (data.DataLoader(one, 2, collate_fn=len) for one in (document, columns))
        return [sum(accelerator.prepare(loader)) for loader in loaders]

    assert run(1, rank_main) == [[20, 20]]


def test_a_loader_gets_its_position_wherever_it_is_among_the_prepared_ones():
    def resumed(rank):
        script = Script("local")
        validation = data.DataLoader(range(60), 2)
        loaders = script.accelerator.prepare(validation, LOADERS["shuffled"]())
        script.accelerator.load_state("saved")
        return [next(iter(loader)).tolist() for loader in loaders], logged

    order = save_after(5, 1, LOADERS["shuffled"])
    assert run(1, resumed) == [([[0, 1], order[10:12]], [])]


class Recording(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.seen = []

    def forward(self, input_ids, labels=None, attention_mask=None):
        noise = torch.rand(1).item()
        self.seen.append((input_ids.tolist(), noise))
        return {"loss": super().forward(input_ids.float().mean()[None]).sum()}


def train(ranks, rows, source=None, collator=None, **options):
    def rank_main(rank):
        defaults = {"per_device_train_batch_size": 2, "output_dir": "again" if source else "run"}
        args = arguments("ddp" if ranks > 1 else "local", **defaults | options)
        make = collator or (lambda: transformers.default_data_collator)
        trainer = Trainer(Recording(), args, train_dataset=rows(), data_collator=make())
        step = trainer.train(source).global_step
        return trainer.model.seen, step, logged

    return run(ranks, rank_main)


def numbered_rows(count=24):
    return [{"input_ids": [number % 22 + 1] * 5 + [number]} for number in range(count)]


def streamed_rows():
    return datasets.Dataset.from_list(numbered_rows(16)).to_iterable_dataset().shuffle(seed=1)


def masking(**options):
    multiprocessing.current_process().name = "MainProcess"  # as a launcher's ranks are
    tokenizer = tiny_tokenizer()
    tokenizer.mask_token = "22"
    return transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5, **options)


def shuffling_with(generator, rows):
    return {"input_ids": torch.tensor([generator.sample(row["input_ids"], 6) for row in rows])}


RANDOM_INPUTS = {
    "a bound generator": (
        numbered_rows,
        lambda: functools.partial(shuffling_with, random.Random(1)),
        {},
    ),
    "masking": (numbered_rows, masking, {}),
    "a collator's own seed": (numbered_rows, lambda: masking(seed=3), {}),
    "masking in workers": (lambda: numbered_rows(48), masking, {"dataloader_num_workers": 2}),
    "persistent workers": (
        numbered_rows,
        masking,
        {"dataloader_num_workers": 2, "dataloader_persistent_workers": True},
    ),
    "a stream": (streamed_rows, masking, {}),
}


@pytest.mark.parametrize("kind", RANDOM_INPUTS)
def test_a_trainer_gets_the_same_batches_and_draws_in_any_pass(kind):
    rows, collator, options = RANDOM_INPUTS[kind]
    options |= {"max_steps": 7, "gradient_accumulation_steps": 2, "save_steps": 1}
    unbroken = train(2, rows, collator=collator, **options)
    for step in (3, 5):
        expected = [(seen[2 * step :], 7, []) for seen, _, _ in unbroken]
        assert train(2, rows, f"run/checkpoint-{step}", collator, **options) == expected


@pytest.mark.parametrize(("before", "after", "last"), [(1, 2, 12), (3, 1, 12), (2, 3, 9)])
def test_a_trainer_on_other_ranks_goes_on_at_the_same_sample_to_its_last_step(before, after, last):
    def samples(results):
        return in_order([[[row[-1] for row in rows] for rows, _ in seen] for seen, _, _ in results])

    options = {"gradient_accumulation_steps": 2, "save_steps": 1}
    order = samples(train(before, lambda: numbered_rows(48), max_steps=12, **options))
    results = train(after, lambda: numbered_rows(48), "run/checkpoint-3", max_steps=last, **options)
    rest = order[12 * before : 48]
    assert samples(results)[: len(rest)] == rest
    assert results[0][1] == last


def test_a_trainer_whose_sampler_grows_ends_each_epoch_where_the_unbroken_run_did():
    class Growing(data.Sampler):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return 30 * (2 + min(self.epoch, 1))

        def __iter__(self):
            generator = torch.Generator().manual_seed(self.epoch)
            return iter(torch.randperm(len(self), generator=generator).tolist())

    class Curriculum(trainers.Trainer):
        def _get_train_sampler(self, *_):
            return Growing()

    def train(checkpoint):
        trainer = trainers.make_trainer("local", Curriculum, max_steps=8)
        trainer.train(resume_from_checkpoint=checkpoint)
        return trainers.losses_of(trainer)

    unbroken = run(1, lambda _: train(None))
    for step in (6, 4):
        assert run(1, lambda _, step=step: train(f"run/checkpoint-{step}")) == unbroken, step
