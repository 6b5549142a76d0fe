"""Where an Accelerate script's loaders go on after a resume."""

import random
import re
from pathlib import Path

import datasets
import pytest
import torch
from accelerate.utils import DataLoaderConfiguration
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

from ages import marking, since
from frameworks import Script, make_accelerator
from loops import SAMPLES, Loop, Noisy, after, shuffled, streamed
from ranks import logged, run
from samplers import Balanced, ByName, Counting, Rebuilt

STATEFUL = DataLoaderConfiguration(use_stateful_dataloader=True)


def resumable(buffer=0):
    """A stream with a state_dict()."""

    def collate(rows):
        return data.default_collate([Noisy()[row["index"]] for row in rows])

    stream = datasets.Dataset.from_dict({"index": range(SAMPLES)}).to_iterable_dataset()
    stream = stream.shuffle(seed=1, buffer_size=buffer) if buffer else stream
    return data.DataLoader(stream, batch_size=2, collate_fn=collate)


LOADERS = {
    "own sampler with pools": {"loader": lambda: data.DataLoader(Noisy(), 2, sampler=Balanced())},
    "own sampler with helpers": {"loader": lambda: data.DataLoader(Noisy(), 2, sampler=Rebuilt())},
    "own sampler of objects": {"loader": lambda: data.DataLoader(Noisy(), 2, sampler=ByName())},
    "own sampler": {"loader": lambda: data.DataLoader(Noisy(), 2, sampler=Counting())},
    "own generator": {
        "loader": lambda: shuffled(generator=torch.Generator().manual_seed(random.getrandbits(9)))
    },
    "seedable": {"dataloader_config": DataLoaderConfiguration(use_seedable_sampler=True)},
    "dispatched": {"dataloader_config": DataLoaderConfiguration(dispatch_batches=True)},
    "streamed": {"loader": streamed},
    "streamed to each": {
        "loader": streamed,
        "dataloader_config": DataLoaderConfiguration(dispatch_batches=False),
    },
    "stateful": {"dataloader_config": STATEFUL},
    "stateful stream": {"loader": resumable, "dataloader_config": STATEFUL},
    "stateful, with a buffer": {"loader": lambda: resumable(8), "dataloader_config": STATEFUL},
    "torchdata's": {
        "loader": lambda: StatefulDataLoader(Noisy(), 2, shuffle=True),
        "dataloader_config": STATEFUL,
    },
    "stateful workers": {"loader": lambda: shuffled(num_workers=2), "dataloader_config": STATEFUL},
    "torchdata's workers": {
        "loader": lambda: StatefulDataLoader(Noisy(), 2, shuffle=True, num_workers=3),
        "dataloader_config": STATEFUL,
    },
    "stateful, seedable": {
        "loader": lambda: shuffled(num_workers=2),
        "dataloader_config": DataLoaderConfiguration(
            use_stateful_dataloader=True, use_seedable_sampler=True
        ),
    },
    "stateful, persistent": {
        "loader": lambda: shuffled(num_workers=2, persistent_workers=True),
        "dataloader_config": STATEFUL,
    },
    "persistent": {"loader": lambda: shuffled(num_workers=3, persistent_workers=True)},
    "workers": {"loader": lambda: shuffled(num_workers=2)},
    "default": {},
}


IN_WORKERS = (
    "stateful workers",
    "torchdata's workers",
    "stateful, seedable",
    "stateful, persistent",
)
NEEDS_WORKERS = since("accelerate", "1.16", "stateful loader with workers on several ranks")


@pytest.mark.parametrize("loader", marking(LOADERS, NEEDS_WORKERS, *IN_WORKERS))
@pytest.mark.parametrize("skips", ["never", "by its own count"])
def test_each_loader_resumes_wherever_it_was_whether_or_not_the_script_skips(loader, skips):
    # The first step, one in the middle, an epoch's last, and one in the second epoch.
    steps = [1, 3, 5, 9]

    def resumed(rank):
        loop, seen = Loop("ddp", 1, **LOADERS[loader]), []
        for step in steps:
            loop.accelerator.load_state(f"step-{step}")
            first, loop.seen = None, []
            if skips != "never":
                done = loop.count.state["batches"]
                first = loop.accelerator.skip_first_batches(loop.loader, done)
            seen.append(loop.run_to(12, first))
        assert logged == []
        return seen

    unbroken = run(
        2, lambda rank: Loop("ddp", 0, **LOADERS[loader]).run_to(12, None, steps, (0, 1))
    )
    for index, actual in enumerate(zip(*run(2, resumed), strict=True)):
        assert list(actual) == after(steps[index], unbroken), steps[index]


@pytest.mark.parametrize(
    "loader",
    [key for key in LOADERS if re.search("stateful|torchdata|workers|persistent|default", key)],
)
def test_a_loader_in_one_process_resumes_too(loader):
    def resumed(rank):
        loop = Loop("local", 1, **LOADERS[loader])
        for step in (3, 10, 13):
            loop.accelerator.load_state(f"step-{step}")
            loop.seen = []
            yield loop.run_to(22)

    unbroken = run(
        1, lambda rank: Loop("local", 0, **LOADERS[loader]).run_to(22, None, (3, 10, 13))
    )
    assert run(1, lambda rank: list(resumed(rank))) == [
        [after(step, unbroken)[0] for step in (3, 10, 13)]
    ]


@since("datasets", "3.6", "state that is true within a shard")
def test_a_stream_with_a_state_is_not_read_again_and_one_that_is_over_gives_nothing():
    def resumed(rank):
        loop, read = Loop("local", 1, **LOADERS["stateful stream"]), []
        collate = loop.loader.collate_fn
        loop.loader.base_dataloader.collate_fn = lambda rows: read.append(rows) or collate(rows)
        loop.accelerator.load_state("step-8")
        assert (len(list(loop.loader)), len(read)) == (4, 6)
        loop.accelerator.load_state("step-10")
        loop.loader.set_epoch(0)
        return len(list(loop.loader)), len(list(loop.loader))

    run(1, lambda rank: Loop("local", 0, **LOADERS["stateful stream"]).run_to(10, None, (8, 10)))
    assert run(1, resumed) == [(0, 20)]


def test_a_stateful_loader_keeps_its_own_position():
    options = {"dataloader_config": DataLoaderConfiguration(use_stateful_dataloader=True)}
    options["loader"] = lambda: data.DataLoader(Noisy(), batch_size=2)

    def resumed(rank):
        loop = Loop("ddp", 1, **options)
        loop.accelerator.load_state("step-2")
        return [indices for _, indices, _ in loop.run_to(7)]

    unbroken = after(2, run(2, lambda rank: Loop("ddp", 0, **options).run_to(7, save_at=[2])))
    assert run(2, resumed) == [[indices for _, indices, _ in seen] for seen in unbroken]


def test_a_save_after_breaking_out_keeps_the_place_but_a_look_at_other_data_keeps_none():
    def make(seed):
        loop = Loop("ddp", seed)
        return loop, loop.accelerator.prepare(data.DataLoader(range(SAMPLES), batch_size=2))

    def look_at(loader):
        with torch.random.fork_rng():
            return [batch.tolist() for batch, _ in zip(loader, range(2), strict=False)]

    def stopped(rank):
        loop, validation = make(0)
        look_at(validation)
        loop.run_to(2)
        look_at(validation)
        loop.accelerator.save_state("out")

    def resumed(rank):
        loop, validation = make(1)
        loop.accelerator.load_state("out")
        assert "had left a dataloader after batch 4" in logged[0]
        return look_at(validation)[0], loop.run_to(6)

    run(2, stopped)
    unbroken = after(2, run(2, lambda rank: make(0)[0].run_to(6)))
    assert run(2, resumed) == [([0, 1], unbroken[0]), ([2, 3], unbroken[1])]


def plain_loaders(seed, *lengths):
    script = Script("ddp", seed=seed)
    torch.manual_seed(seed)
    loaders = (data.DataLoader(range(length), batch_size=2, shuffle=True) for length in lengths)
    return script, [script.accelerator.prepare(loader) for loader in loaders]


@pytest.mark.parametrize("cut_by", ["zip", "break"])
def test_a_loader_that_every_epoch_cuts_short_starts_the_next_epoch_afresh(cut_by):
    def epochs(script, loaders, count):
        seen = []
        for _ in range(count):
            for index, (batch, _) in enumerate(zip(*loaders, strict=False)):
                if cut_by == "break" and index == 2:
                    break
                script.step()
                seen.append(batch.tolist())
            if script.accelerator.is_main_process and script.steps <= 6:
                script.accelerator.save_state(f"step-{script.steps}")
        return seen

    def resumed(rank):
        script, loaders = plain_loaders(1, 40, 12)
        script.accelerator.load_state(f"step-{2 * length}")
        script.steps = 9
        return epochs(script, loaders, 2)

    length = {"zip": 3, "break": 2}[cut_by]
    unbroken = run(2, lambda rank: epochs(*plain_loaders(0, 40, 12), 4))
    assert run(2, resumed) == [seen[2 * length :] for seen in unbroken]


def test_a_batch_that_no_step_has_followed_comes_again_from_each_of_two_loaders():
    def alternate(script, loaders, steps, saves):
        iterators, seen = [iter(loader) for loader in loaders], []
        for _ in range(steps):
            seen.append(next(iterators[script.steps % 2]).tolist())
            if saves and script.steps == 4:
                script.accelerator.save_state("out")
            script.step()
        return seen

    def resumed(rank):
        script, loaders = plain_loaders(1, 40, 40)
        script.accelerator.load_state("out")
        return alternate(script, loaders, 4, False)

    unbroken = run(2, lambda rank: alternate(*plain_loaders(0, 40, 40), 8, saves=rank == 0))
    assert run(2, resumed) == [seen[4:] for seen in unbroken]


def test_a_script_that_never_steps_resumes_after_the_batches_that_it_has_had():
    def first(rank):
        script, (loader,) = plain_loaders(0, 24)
        list(loader)
        batches = iter(loader)
        for _ in range(3):
            next(batches)
        script.accelerator.save_state("out")
        return [batch.tolist() for batch in (*batches, *loader)]

    def resumed(rank):
        script, (loader,) = plain_loaders(1, 24)
        script.accelerator.load_state("out")
        next(iter(loader))
        return [batch.tolist() for batch in (*loader, *loader)]

    assert run(2, first) == run(2, resumed)


def test_a_script_that_passes_over_batches_by_hand_is_warned():
    def resumed(rank):
        loop = Loop("ddp", 1)
        loop.accelerator.load_state("step-2")
        assert len(list(loop.loader)) == 6
        assert "have it call skip_first_batches" in logged[0]

    run(2, lambda rank: Loop("ddp", 0).run_to(2, save_at=[2]))
    run(2, resumed)


def test_another_rank_count_warns_of_the_new_pace_and_batch_size():
    def resumed(rank):
        loop = Loop("deepspeed 2", 1)
        loop.accelerator.load_state("step-3")
        loop.run_to(4)
        return logged, loop.scheduler.get_last_lr()[0], loop.seen

    before = run(2, lambda rank: Loop("fsdp2", 0).run_to(5, save_at=[3]))
    results = run(3, resumed)
    logs, rate, _ = results[0]
    warning = next(line for line in logs if "saved on 2 ranks and loaded on 3" in line)
    # The script's longer warm-up happens to give the next step the rate of the last.
    assert rate == pytest.approx(0.02 * 6 / 24)
    assert "3 times for each optimizer step, and not 2. To follow" in warning
    assert "in epoch 0, with 6 samples in a batch of all ranks, and not 4" in warning

    def samples(runs):
        return {index for seen in runs for _, indices, _ in seen for index in indices}

    assert samples(seen for _, _, seen in results) < samples(after(3, before))


def test_a_loop_that_fetches_ahead_is_warned_in_its_first_steps():
    def rank_main(rank):
        loop = Loop("ddp", 0)
        batches = iter(loop.loader)
        next(batches)
        for _ in range(4):
            next(batches)
            loop.optimizer.step()
        return logged

    ((warning,),) = run(1, rank_main)
    assert "seems to fetch 1 batch(es) ahead" in warning


def test_a_loop_that_fetches_ahead_resumes_as_torchdata_does_or_by_its_own_count():
    def train(loader, steps, step=lambda: None):
        batches = iter(loader)
        ahead = next(batches)
        for _ in range(steps):
            batch, ahead = ahead, next(batches)
            step()
        return batch[0].tolist()

    def rank_main(rank):
        loop = Loop("ddp", 0, lambda: data.DataLoader(Noisy(), 2))

        def step():
            loop.optimizer.step()
            if loop.accelerator.keeper.step == 3:
                loop.accelerator.save_state("saved")

        unbroken = train(loop.loader, 4, step)
        loop.accelerator.load_state("saved")
        by_count = train(loop.accelerator.skip_first_batches(loop.loader, 3), 1)
        loop.accelerator.load_state("saved")
        return unbroken, by_count, train(loop.loader, 1)

    stock, resumed = (StatefulDataLoader(Noisy(), 2) for _ in range(2))
    train(stock, 3)
    resumed.load_state_dict(stock.state_dict())
    assert run(1, rank_main) == [([6, 7], [6, 7], train(resumed, 1))]


def test_a_rate_that_stays_as_it_was_is_not_announced():
    schedules = torch.optim.lr_scheduler
    makers = {
        "constant": lambda optimizer: schedules.LambdaLR(optimizer, lambda _: 1),
        "warmed up": lambda optimizer: schedules.ConstantLR(optimizer, total_iters=1),
        "checks its step": lambda optimizer: schedules.LambdaLR(
            optimizer, lambda n: [1, 1, 1, 1][n]
        ),
        "falling": lambda optimizer: schedules.LambdaLR(optimizer, lambda n: 1 / (1 + n)),
        "later": lambda optimizer: schedules.StepLR(optimizer, 50_000),
    }

    def rank_main(rank):
        warnings = {}
        for name, make in makers.items():
            accelerator, model = make_accelerator("ddp"), torch.nn.Linear(2, 2)
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            _, optimizer, scheduler = accelerator.prepare(model, optimizer, make(optimizer))
            if accelerator.num_processes == 1:
                optimizer.step()
                scheduler.step()
                accelerator.save_state(name)
                continue
            logged.clear()
            accelerator.load_state(name)
            warnings[name] = " ".join(line for line in logged if "scheduler" in line)
        return warnings

    run(1, rank_main)
    warnings = run(2, rank_main)[0]
    assert "which was 0.005, will be 0.0025 after" in warnings["falling"]
    assert warnings["constant"] == warnings["warmed up"] == ""
    assert "2 times for each optimizer step, and not 1. To follow" in warnings["later"]


def test_a_pass_that_python_collects_during_the_next_leaves_its_place_alone():
    def start():
        accelerator = make_accelerator("local")
        model = torch.nn.Linear(1, 1)
        loader = torch.utils.data.DataLoader(torch.arange(4.0).unsqueeze(1))
        return accelerator, *accelerator.prepare(model, torch.optim.SGD(model.parameters()), loader)

    def saving(rank):
        accelerator, model, optimizer, loader = start()
        passes = []
        for count in (4, 2):
            passes.append(iter(loader))
            for number in range(count):
                batch = next(passes[-1])
                if len(passes) == 2 and number == 1:
                    passes[0].close()
                model(batch).sum().backward()
                optimizer.step(), optimizer.zero_grad()
        accelerator.save_state("saved")

    def resuming(rank):
        accelerator, _, _, loader = start()
        accelerator.load_state("saved")
        return [batch.item() for batch in loader]

    run(1, saving)
    assert run(1, resuming) == [[2, 3]]


@since("datasets", "3.6", "state that is true within a shard")
@pytest.mark.parametrize("rereads", [True, False])
def test_a_shuffle_buffer_is_exact_however_far_the_stream_has_gone(rereads):
    def start():
        accelerator = make_accelerator("local", dataloader_config=STATEFUL)
        stream = datasets.IterableDataset.from_generator(lambda: ({"i": i} for i in range(20_000)))
        loader = data.DataLoader(stream.shuffle(seed=1, buffer_size=50))
        optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
        return accelerator, *accelerator.prepare(optimizer, loader)

    def unbroken(rank):
        accelerator, optimizer, loader = start()
        batches = iter(loader)
        for _ in range(10_010):
            next(batches)
        optimizer.step()
        accelerator.save_state("saved")
        return [next(batches)["i"].item() for _ in range(60)]

    def resumed(rank):
        accelerator, _, loader = start()
        accelerator.load_state("saved")
        batches = iter(loader)
        return [next(batches)["i"].item() for _ in range(60)], logged

    (expected,) = run(1, unbroken)
    Path("shardkeep.toml").write_text("" if rereads else "[checkpoint]\nreread_streams = false\n")
    ((seen, (warning,)),) = run(1, resumed)
    assert (seen == expected) == rereads
    assert ("is read again up to batch 10010" if rereads else "in its shuffle buffer") in warning
    assert min(seen) > 9_000
