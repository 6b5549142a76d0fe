"""Stopping and resuming an Accelerate script, in the ways in which scripts find their place."""

import random
import re
from pathlib import Path

import accelerate
import pytest
import torch
import transformers
from accelerate.utils import DataLoaderConfiguration, DummyOptim, DummyScheduler
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.utils import data

import shardkeep
from engines import Wide
from frameworks import TYPES, Script, adam, assert_runs_as, make_accelerator, twin
from ranks import error_of, logged, run
from training import Box, assert_near, assert_same, seeded, under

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


@pytest.mark.parametrize(
    ("kind", "ranks"), [*((kind, 2) for kind in TYPES), ("ddp", 3), ("local", 1)]
)
def test_a_resume_in_the_second_shuffled_epoch_repeats_the_losses(kind, ranks):
    step = {1: 12, 2: 7, 3: 6}[ranks]

    def unbroken(rank):
        seen = Loop(kind, 0).run_to(step + 10, save_at=[step])
        assert logged == []
        return seen

    def resumed(rank):
        loop = Loop(kind, 1)
        loop.accelerator.load_state(f"step-{step}")
        assert loop.count.state["epoch"] == 1
        return loop.run_to(step + 10)

    expected = after(step, run(ranks, unbroken))
    assert run(ranks, resumed) == expected


LOADERS = {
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
    "default": {},
}


@pytest.mark.parametrize("loader", LOADERS)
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
                first = loop.accelerator.skip_first_batches(
                    loop.loader, done % 10 if "stream" in loader else done
                )
            seen.append(loop.run_to(12, first))
        assert logged == []
        return seen

    unbroken = run(
        2, lambda rank: Loop("ddp", 0, **LOADERS[loader]).run_to(12, None, steps, (0, 1))
    )
    for index, actual in enumerate(zip(*run(2, resumed), strict=True)):
        assert list(actual) == after(steps[index], unbroken), steps[index]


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
        assert "had left a data loader after batch 4" in logged[0]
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


def test_another_rank_count_warns_with_the_old_and_new_rate_and_position():
    def resumed(rank):
        loop = Loop("deepspeed 2", 1)
        loop.accelerator.load_state("step-3")
        loop.run_to(4)
        return logged, loop.scheduler.get_last_lr()[0], loop.seen

    before = run(2, lambda rank: Loop("fsdp2", 0).run_to(5, save_at=[3]))
    results = run(3, resumed)
    logs, rate, _ = results[0]
    warning = next(line for line in logs if line.startswith("saved on 2 ranks and loaded on 3"))
    old, new = re.search(r"which was (\S+), will be (\S+) after", warning).groups()
    assert (float(old), float(new)) == pytest.approx((0.02 * 6 / 24, rate))
    assert "was batch 6 of epoch 0 at 4 samples a batch, and is batch 4 at 6" in warning

    def samples(runs):
        return {index for seen in runs for _, indices, _ in seen for index in indices}

    assert samples(seen for _, _, seen in results) < samples(after(3, before))


def test_the_accumulation_counter_and_each_ranks_own_values_come_back():
    def make(seed):
        script = Script("fsdp2", seed=seed)
        boxes = Box(number=-1), Box(number=-1)
        script.accelerator.register_for_checkpointing(boxes[0], shardkeep.per_rank(boxes[1]))
        return script, boxes

    def save(rank):
        script, boxes = make(0)
        for box in boxes:
            box.state = {"number": 10 + rank}
        script.train(1)
        script.accelerator.step = 6
        script.accelerator.save_state("out")

    def load(rank):
        script, boxes = make(1)
        script.accelerator.load_state("out")
        return script.accelerator.step, [box.state["number"] for box in boxes]

    run(2, save)
    assert run(2, load) == [(6, [10, 10]), (6, [11, 11])]


def test_a_save_in_mid_accumulation_is_refused():
    def rank_main(rank):
        loop = Loop("deepspeed 2", 0)
        with loop.accelerator.accumulate(loop.model):
            loop.accelerator.backward(loop.model(torch.ones(1, 5)).sum())
        assert "mid-accumulation" in error_of(loop.accelerator.save_state, "out")

    run(2, rank_main)


@pytest.mark.parametrize("kind", ["ddp", "fsdp1 full_shard"])
def test_a_step_that_overflow_skipped_has_a_checkpoint_of_its_own(kind):
    def make(seed):
        accelerator = make_accelerator(kind)
        # Accelerate makes a loss scaler only on a GPU.
        accelerator.scaler = (torch.amp.GradScaler if kind == "ddp" else ShardedGradScaler)(
            "cpu", init_scale=8.0
        )
        model = seeded(Wide, seed)
        return accelerator, *accelerator.prepare(model, adam(model.parameters()))

    def save(rank):
        accelerator, model, optimizer = make(0)
        for factor in (1.0, float("inf")):
            accelerator.backward(model(torch.ones(1, 5)).sum() * factor)
            optimizer.step()
            optimizer.zero_grad()
            if rank == 1:
                accelerator.save_state()
        assert optimizer.step_was_skipped

    def load(rank):
        accelerator, _, _ = make(1)
        accelerator.load_state()
        return accelerator.scaler.get_scale(), accelerator.keeper.step

    run(2, save)
    assert_same(
        shardkeep.read("checkpoints/checkpoint-1"), shardkeep.read("checkpoints/checkpoint-2")
    )
    assert run(2, load) == [(4.0, 2)] * 2


def test_an_optimizer_and_a_scheduler_from_deepspeeds_configuration_resume():
    def make(seed):
        accelerator = make_accelerator("deepspeed 2")
        accelerator.state.deepspeed_plugin.deepspeed_config.update(
            optimizer={"type": "AdamW", "params": {"lr": 0.02, "torch_adam": True}},
            scheduler={
                "type": "WarmupLR",
                "params": {"warmup_max_lr": "auto", "warmup_num_steps": 9},
            },
        )
        script = Script(None, seed=seed)
        optimizer = DummyOptim(script.model.parameters(), lr=0.02)
        prepared = accelerator.prepare(
            script.model, optimizer, DummyScheduler(optimizer, warmup_num_steps=9)
        )
        script.accelerator, (script.model, script.optimizer, _) = accelerator, prepared
        return script

    def unbroken(rank):
        script = make(0)
        script.train(2)
        script.accelerator.save_state("out")
        return script.train(3)

    def resumed(rank):
        script = make(1)
        script.accelerator.load_state("out")
        script.steps = 2
        return script.train(3)

    assert run(2, unbroken) == run(2, resumed)


@pytest.mark.parametrize("kind", ["ddp", "fsdp2", "deepspeed 2", "deepspeed 3"])
def test_a_running_project_switches_from_the_stock_class(kind):
    def project():
        return accelerate.utils.ProjectConfiguration("run", automatic_checkpoint_naming=True)

    def stock(rank):
        script = Script(kind, make=accelerate.Accelerator, project_config=project())
        script.train(2)
        script.accelerator.save_state()
        script.accelerator.wait_for_everyone()
        Path(f"run/checkpoints/checkpoint_0/random_states_{rank}.pkl").unlink()

    def switched(rank):
        script = Script(kind, seed=1, project_config=project())
        script.accelerator.load_state()
        script.steps = 2
        if rank == 0:
            script.accelerator.save_state()
        script.train(1)
        return script.accelerator.save_state().name

    run(2, stock)
    assert run(2, switched) == ["checkpoint_2"] * 2
    for number in (1, 2):
        saved = under("model", shardkeep.read(f"run/checkpoints/checkpoint_{number}"))
        assert_near(saved, twin(number + 1).state_dict())
