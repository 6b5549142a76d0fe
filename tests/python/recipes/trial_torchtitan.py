"""samples/titan, with torchtitan's own manager as the reference. test_recipes.py runs this."""

import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

from manual import check_page
from native import ROOT
from ranks import cli, launch, logged, names_in, run

sys.path.insert(0, str(ROOT / "samples/titan"))

import on_cpu  # noqa: F401

# isort: split
from debug_model import debug_model
from shardkeep_manager import ShardkeepManager
from torchtitan.components.checkpointer import CheckpointManager

STEPS = 8
LAYOUTS = {
    "one rank": (1, {}),
    "three ranks": (3, {}),
    "tensor": (2, {"tensor_parallel_degree": 2}),
    "pipeline": (
        2,
        {
            "pipeline_parallel_degree": 2,
            "num_pp_microbatches": 2,
            "pipeline_parallel_schedule": "Interleaved1F1B",
        },
    ),
}


def train(manager, folder, layout=None, before_step=lambda trainer: None, **settings):
    """On a rank. Returns the losses by step."""
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    config = debug_model(**layout or {})
    config.dump_folder, config.training.steps = folder, STEPS
    config.checkpointer = manager.Config(
        **{"interval": 2, "last_save_model_only": False} | settings
    )
    trainer, losses = config.build(), {}
    step = trainer.train_step
    trainer.train_step = lambda data: (before_step(trainer), step(data))
    trainer.metrics_processor.log = lambda step, loss, *_, **__: losses.update({step: loss})
    trainer.train()
    trainer.close()
    assert logged == []
    return losses


def losses_of(*arguments, ranks=2, **settings):
    """The last rank has them in a pipeline too."""
    return run(ranks, lambda _: train(*arguments, **settings), deadline=200)[-1]


def after(step, losses):
    return {later: losses[later] for later in range(step + 1, STEPS + 1)}


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """An unbroken run's checkpoints and losses."""
    folder = tmp_path_factory.mktemp("stock")
    return folder / "checkpoint", losses_of(CheckpointManager, str(folder))


@pytest.mark.parametrize("mode", ["disabled", "async", "async_with_pinned_mem"])
def test_a_job_that_is_killed_in_a_save_goes_on_with_the_stock_losses(stock, mode):
    def die_in_the_next_save(trainer):
        def save(**options):
            try:
                original(**options)
            finally:
                os.kill(os.getpid(), signal.SIGKILL)

        if trainer.engine.num_completed_steps == 5:
            trainer.engine.checkpointer.maybe_wait_for_saving()
            original, trainer.engine.save_checkpoint = trainer.engine.save_checkpoint, save
            # So that its shards cannot be written, however late the signal comes.
            if dist.get_rank() == 1:
                resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    settings = {"async_mode": mode, "keep_latest_k": 2}
    outcomes = launch(
        2, lambda _: train(ShardkeepManager, "run", None, die_in_the_next_save, **settings)
    )
    assert [one.exit_code for one in outcomes] == [-signal.SIGKILL] * 2, outcomes
    assert "step-6" not in names_in("run/checkpoint")
    assert losses_of(ShardkeepManager, "run", **settings) == after(4, stock[1])
    assert names_in("run/checkpoint") == ["step-6", "step-8"]
    assert cli("verify", "run/checkpoint/step-8").returncode == 0


@pytest.fixture(scope="module")
def ours(tmp_path_factory, stock):
    folder = tmp_path_factory.mktemp("ours")
    assert losses_of(ShardkeepManager, str(folder), async_mode="async") == stock[1]
    return folder / "checkpoint"


@pytest.mark.parametrize("name", LAYOUTS)
def test_another_layout_goes_on_as_from_the_stock_checkpoint(stock, ours, name):
    def resume(manager, checkpoints):
        shutil.copytree(checkpoints / "step-4", f"{manager.__name__}/checkpoint/step-4")
        # Its dataloader refuses another number of data-parallel ranks.
        settings = {"exclude_from_loading": ["dataloader"]}
        return losses_of(manager, manager.__name__, layout, ranks=ranks, **settings)

    ranks, layout = LAYOUTS[name]
    assert resume(ShardkeepManager, ours) == after(4, resume(CheckpointManager, stock[0]))
    # What that layout has saved goes back to the first.
    first, second = (
        losses_of(one, one.__name__, load_step=6, exclude_from_loading=["dataloader"])
        for one in (ShardkeepManager, CheckpointManager)
    )
    assert first == after(6, second)


def test_a_run_of_the_stock_manager_goes_on(stock):
    shutil.copytree(stock[0] / "step-4", "run/checkpoint/step-4")
    assert losses_of(ShardkeepManager, "run", keep_latest_k=2) == after(4, stock[1])
    assert names_in("run/checkpoint") == ["step-6", "step-8"]


def test_the_stock_manager_deletes_our_checkpoints_as_the_guide_warns(ours):
    shutil.copytree(ours / "step-4", "run/checkpoint/step-4")
    assert min(losses_of(CheckpointManager, "run", interval=STEPS)) == 1
    assert names_in("run/checkpoint") == ["step-8"]


@pytest.mark.parametrize("in_hf", [False, True], ids=["native", "hugging face"])
def test_the_last_weights_start_a_new_run_as_the_stock_ones_do(in_hf):
    def start_again(manager):
        first = Path(manager.__name__).resolve()
        last = {"last_save_model_only": True, "export_dtype": "bfloat16", "last_save_in_hf": in_hf}
        losses_of(manager, str(first), interval=STEPS, **last)
        initial = {"initial_load_path": f"{first}/checkpoint/step-8", "initial_load_in_hf": in_hf}
        return losses_of(manager, f"{first}-again", load_only=True, **initial)

    assert start_again(ShardkeepManager) == after(0, start_again(CheckpointManager))


def test_the_guide():
    shutil.copytree(ROOT / "samples/titan", ".", dirs_exist_ok=True)
    check_page("docs/recipes/torchtitan.md")
