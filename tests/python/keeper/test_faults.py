"""The faults that users report most, one test for each kind."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader, Sampler

import shardkeep
from ranks import Signal, error_of, logged, names_in, run
from training import (
    Box,
    Job,
    Lora,
    assert_near,
    assert_same,
    local,
    twin,
    under,
)


def test_every_slice_of_an_adapter_comes_back_and_an_empty_filter_is_an_error():
    def script(rank):
        job = Job("full_shard", Lora)
        with job.keeper() as keeper:
            for parameter in job.model.parameters():
                local(parameter).data.fill_(rank)
            if rank == 0:
                keeper.export("model", "adapter", keys="lora_*")
                nothing = error_of(keeper.state_dict, "model", keys=["lora_*", "*.lora_A.*"])
                assert "the pattern '*.lora_A.*' matches no tensor" in nothing
                assert "matches no tensor" in error_of(keeper.export, "model", "none", keys=[])
                return keeper.state_dict("model", keys="lora_*")
        return None

    adapter = run(3, script)[0]
    assert adapter.keys() == {"lora_a.weight", "lora_b.weight"}
    assert adapter["lora_a.weight"].tolist() == [[0] * 5, [1] * 5, [2] * 5]
    assert adapter["lora_b.weight"].tolist() == [[0] * 3] * 134 + [[1] * 3] * 134 + [[2] * 3] * 132
    assert_same(load_file("adapter/model.safetensors"), adapter)
    assert names_in(".") == ["adapter"]


@pytest.mark.parametrize("others", ["train", "close", "wait"])
def test_a_load_on_only_some_ranks_names_them(others):
    failed = [Signal(), Signal()]

    def script(rank):
        job = Job("ddp")
        with job.keeper({"control": {"timeout": 1 if others == "wait" else 60}}) as keeper:
            message = error_of(keeper.load) if rank < 2 else None
            if rank < 2:
                failed[rank].set()
            if others == "wait":
                for one in failed:
                    one.wait()
            if others == "train":
                job.step()
        return message

    expected = "ranks 0, 1 called load, but rank 2 went on without it"
    for message in run(3, script)[:2]:
        assert "rank 2 (at step 0" in message if others == "wait" else expected in message


def test_ranks_that_load_different_paths_are_named():
    def script(rank):
        with Job("ddp").keeper() as keeper:
            keeper.save("here").wait()
            return error_of(keeper.load, "elsewhere" if rank else "here")

    for message in run(2, script):
        assert "rank 0 asks for" in message
        assert f"rank 1 for {Path('elsewhere').resolve()}" in message


class Shuffled(Sampler):
    """A resumable order for one rank."""

    def __init__(self, rank):
        self.rank, self.epoch, self.done = rank, 0, 0

    def __iter__(self):
        order = torch.randperm(10, generator=torch.Generator().manual_seed(self.epoch))
        for index in order[self.rank :: 2][self.done :].tolist():
            self.done += 1
            yield index
        self.epoch, self.done = self.epoch + 1, 0

    def state_dict(self):
        return {"epoch": self.epoch, "done": self.done}

    def load_state_dict(self, state):
        self.epoch, self.done = state["epoch"], state["done"]


def test_the_same_samples_and_draws_follow_three_batches_into_the_second_epoch():
    def script(rank, seed):
        torch.manual_seed(seed)
        job, sampler, seen = Job("full_shard"), Shuffled(rank), []
        extra = torch.Generator().manual_seed(seed + rank)
        with job.keeper(sampler=sampler, extra=extra) as keeper:
            keeper.load()
            while sampler.epoch < 3:
                for sample in DataLoader(range(10), sampler=sampler, generator=torch.Generator()):
                    draws = torch.rand(1 + 3 * rank), torch.rand(1, generator=extra)
                    seen.append((sample.item(), torch.cat(draws).tolist()))
                    job.step()
                    if keeper.step == 8 and rank == 0:
                        keeper.save()
        assert logged == []
        return seen

    unbroken = run(2, lambda rank: script(rank, 0))
    assert run(2, lambda rank: script(rank, 50)) == [seen[8:] for seen in unbroken]


@pytest.mark.parametrize("declared", [True, False])
def test_each_rank_gets_its_own_integer_back(declared):
    """Declared, one rank can save it. Undeclared, it takes all ranks to call."""

    def script(rank, value):
        job, box = Job("ddp"), Box(number=value, tensor=torch.full((rank + 1,), value))
        with job.keeper(box=shardkeep.per_rank(box) if declared else box) as keeper:
            if not keeper.load():
                job.step()
                if rank == 0 or not declared:
                    keeper.save()
        return box.state["number"], box.state["tensor"].tolist(), logged

    run(2, lambda rank: script(rank, 10 + rank))
    assert run(2, lambda rank: script(rank, 0)) == [(10, [10], []), (11, [11, 11], [])]
    on_three = run(3, lambda rank: script(rank, 0))
    assert [number for number, _, _ in on_three] == ([10, 11, 10] if declared else [10, 10, 10])
    assert "saved on 2 ranks and is loaded on 3" in on_three[0][2][0]


def test_the_next_rates_and_scale_match_after_a_stop_inside_warm_up():
    def script(rank):
        job = Job("zero")
        schedulers = torch.optim.lr_scheduler
        parts = [
            schedulers.LambdaLR(job.optimizer, lambda step: (step + 1) / 6),
            schedulers.MultiStepLR(job.optimizer, [1, 3]),
        ]
        scheduler = schedulers.SequentialLR(job.optimizer, parts, [6])
        scaler, seen = torch.amp.GradScaler("cpu", init_scale=64.0, growth_interval=3), []
        with job.keeper(scheduler=scheduler, scaler=scaler) as keeper:
            for job.steps in range(keeper.load(), 11):
                job.optimizer.zero_grad()
                scaler.scale(job.loss() * (float("inf") if job.steps == 1 else 1)).backward()
                scaler.step(job.optimizer)
                scaler.update()
                scheduler.step()
                seen.append((scheduler.get_last_lr(), scaler.get_scale(), job.loss().item()))
                if keeper.step == 3 and rank == 1:
                    keeper.save()
        return seen

    unbroken = run(2, script)
    assert unbroken[0][2][1] == 32.0
    assert run(2, script) == [seen[3:] for seen in unbroken]


@pytest.mark.parametrize("synced", [True, False])
@pytest.mark.parametrize("strategy", ["ddp", "full_shard"])
def test_a_save_in_mid_accumulation_is_refused(strategy, synced):
    def script(rank):
        job = Job(strategy)
        with job.keeper() as keeper:
            job.step()
            job.optimizer.zero_grad(set_to_none=False)
            keeper.save("cleared")
            for micro_batch in range(4):
                sync = synced or micro_batch == 3
                if strategy == "ddp":
                    job.model.require_backward_grad_sync = sync
                else:
                    job.model.set_requires_gradient_sync(sync)
                (job.loss() / 4).backward()
                if micro_batch == 1:
                    assert "the middle of gradient accumulation" in error_of(keeper.save)
                    assert_near(keeper.state_dict("model"), under("model", twin(1)))
                keeper.mark()
            job.optimizer.step()
            if rank == 0:
                keeper.save()

    twin(1)
    run(2, script)
    assert names_in() == ["checkpoint-2"]
    assert_near(shardkeep.read("checkpoints"), twin(2))
