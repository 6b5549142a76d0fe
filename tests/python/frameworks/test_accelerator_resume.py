"""Stopping and resuming an Accelerate script, in the ways in which scripts find their place."""

from pathlib import Path

import accelerate
import pytest
import torch
from accelerate.utils import DummyOptim, DummyScheduler
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

import shardkeep
from ages import since
from engines import Wide
from frameworks import TYPES, Script, adam, make_accelerator, twin
from loops import Loop, after
from ranks import error_of, logged, run
from training import Box, assert_near, assert_same, seeded, under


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
        assert "the middle of gradient accumulation" in error_of(loop.accelerator.save_state, "out")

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


@pytest.mark.parametrize(
    "kind",
    [
        "ddp",
        pytest.param(
            "fsdp2",
            marks=since("accelerate", "1.10", "load of FSDP2's optimizer state before a step"),
        ),
        "deepspeed 2",
        "deepspeed 3",
    ],
)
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
