"""`shardkeep import` of what DeepSpeed's save_checkpoint writes."""

import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import shardkeep
from engines import Job
from importing import (
    Awkward,
    MakesFolder,
    assert_needs_the_flag,
    cut,
    eight_bit_adam,
    import_,
    refusal,
    values_in,
)
from ranks import DEADLINE, cli, logged, run
from training import assert_near, assert_same, seeded, under

ZERO = [
    "deepspeed 1 groups",
    "deepspeed 1 bf16 fp32_grads groups",
    "deepspeed 2 groups round_robin",
    "deepspeed 2 fp16 groups",
    "deepspeed 3 groups sub_groups",
    "deepspeed 3 bf16 groups",
    "deepspeed 3 fp16 groups persistent",
]
WARMUP = {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9}}}


@pytest.fixture(scope="module")
def zero(tmp_path_factory):
    """For each engine, DeepSpeed's own checkpoint on 3 ranks, and ours of the same moment."""
    folder = tmp_path_factory.mktemp("zero")

    def rank_main(rank):
        for engine in (*ZERO, "deepspeed 0 groups"):
            job = Job(engine, Awkward, **WARMUP)
            with job.keeper() as keeper:
                job.train(2)
                job.step(scale=1e9 if "fp16" in engine else 1.0)  # lowers the loss scale
                keeper.save(folder / f"{engine} reference").wait()
                job.model.save_checkpoint(folder / engine, client_state={"epoch": 7})
                if engine == "deepspeed 3 bf16 groups":
                    job.model.save_checkpoint(folder / "trainable", exclude_frozen_parameters=True)
                job.train(2)
                keeper.save(folder / f"{engine} final")
        job = Job("deepspeed 2 bf16", Awkward, optimizer=eight_bit_adam)
        job.step()
        job.model.save_checkpoint(folder / "8-bit")

    run(3, rank_main)
    return folder


@pytest.mark.parametrize("engine", ZERO)
def test_zero_gives_what_our_own_save_has(engine, zero):
    report = import_(zero / engine)
    assert (report["format"], report["step"], report["warnings"]) == ("deepspeed", 3, [])
    assert report["objects"] == ["model", "optimizer", "scheduler", "client_state"]
    reference = zero / f"{engine} reference"
    assert_same(shardkeep.read("out"), shardkeep.read(reference))
    ours, imported = (values_in(one)["optimizer"] for one in (reference, "out"))
    for settings in (ours, imported):
        del settings["class"], settings["deepspeed"]["scheduler"]["class"]
        for group in settings["param_groups"]:
            group["params"].sort()
    assert imported == ours
    assert values_in("out")["client_state"] == {"epoch": 7}


def test_zero_resumes_on_another_stage_and_rank_count(zero):
    moves = {
        "deepspeed 2 fp16 groups": "deepspeed 3 fp16 groups",
        "deepspeed 3 bf16 groups": "deepspeed 1 bf16 groups",
        "deepspeed 3 groups sub_groups": "deepspeed 2 groups",
        "deepspeed 0 groups": "deepspeed 3 groups",
    }
    for source in moves:
        import_(zero / source / "global_step3", source)

    def rank_main(rank):
        for source, engine in moves.items():
            job = Job(engine, Awkward, seed=1, **WARMUP)
            with job.keeper() as keeper:
                job.steps = keeper.load(source)
                keeper.save(f"{source} loaded")
                job.train(2)
                keeper.save(f"{source} final")
        return logged

    assert run(2, rank_main) == [[], []]
    for source in moves:
        loaded, reference = f"{source} loaded", zero / f"{source} reference"
        assert_same(shardkeep.read(loaded), shardkeep.read(reference))
        ours, theirs = (values_in(one)["optimizer"]["deepspeed"] for one in (loaded, reference))
        assert ours["scheduler"] == theirs["scheduler"]
        if "fp16" in source:
            assert ours == theirs
            assert (ours["skipped_steps"], ours["scaler"]["cur_scale"]) == (1, 8)
        elif "bf16" not in source:
            final = shardkeep.read(f"{source} final")
            assert_near(final, shardkeep.read(zero / f"{source} final"))


def test_eight_bit_moments_are_left_out_with_a_warning(zero):
    assert "moments are left out" in import_(zero / "8-bit")["warnings"][0]
    kept = {name.rpartition("/")[2] for name in under("optimizer", shardkeep.read("out"))}
    assert kept == {"@master"}


def test_frozen_weights_that_deepspeed_left_out_stay_as_they_are(zero):
    assert "lacks the frozen weights" in import_(zero / "trainable")["warnings"][0]
    model = seeded(Awkward, 1)
    first, second, *rest = model.parameters()
    with shardkeep.Keeper() as keeper:
        groups = [{"params": [first, second]}, {"params": rest}]
        keeper.track(model=model, optimizer=torch.optim.AdamW(groups))
        keeper.load("out")
    reference = shardkeep.read(zero / "deepspeed 3 bf16 groups reference")
    assert_same(model.frozen.state_dict(), seeded(Awkward, 1).frozen.state_dict())
    assert torch.equal(model.pair.right.weight, reference["optimizer/pair.left.weight/@master"])


@pytest.mark.parametrize(
    ("stage", "file", "damage", "message"),
    [
        (2, "zero_pp_rank_2_*optim*", Path.unlink, "rank_2_mp_rank_00_optim_states.pt is missing"),
        (2, "zero_pp_rank_1_*optim*", cut, "rank_1_mp_rank_00_optim_states.pt cannot be read"),
        (2, "*model_states*", Path.unlink, "mp_rank_00_model_states.pt is missing"),
        (4, "zero_pp_rank_0_*optim*", Path.unlink, "rank_0_mp_rank_00_optim_states.pt is missing"),
        (4, "zero_pp_rank_1_*model*", Path.unlink, "rank_1_mp_rank_00_model_states.pt is missing"),
        (4, ".", shutil.rmtree, "global_step3 is missing, though latest names it"),
    ],
)
def test_a_damaged_zero_folder_is_refused(stage, file, damage, message, zero):
    shutil.copytree(zero / ZERO[stage], "source")
    tag = Path("source/global_step3")
    damage(tag if file == "." else next(tag.glob(file)))
    assert message in refusal("source")


def test_a_rank_s_file_from_another_step_is_refused(zero):
    shutil.copytree(zero / "deepspeed 2 groups round_robin", "source")
    path = next(Path("source").glob("*/zero_pp_rank_1_*"))
    saved = torch.load(path, weights_only=False)
    saved["optimizer_state_dict"]["base_optimizer_state"]["state"][0]["step"] += 1
    torch.save(saved, path)
    assert "different values of 'step'" in refusal("source")


def test_a_pickle_s_code_runs_only_with_the_flag(zero):
    shutil.copytree(zero / ZERO[0], "source")
    path = next(Path("source").glob("*/zero_pp_rank_1_*"))
    torch.save(torch.load(path, weights_only=False) | {"extra": MakesFolder()}, path)
    assert_needs_the_flag("source")


def test_the_real_command_shows_progress_on_a_terminal_and_needs_no_deepspeed(zero):
    Path("deepspeed.py").write_text("raise ImportError")
    reader, terminal = pty.openpty()
    result = subprocess.run(
        [sys.executable, "-m", "shardkeep", "import", zero / ZERO[3], "my run/é"],
        stdout=subprocess.PIPE,
        stderr=terminal,
        text=True,
        env=os.environ | {"WORLD_SIZE": "8"},
        timeout=DEADLINE,
        check=False,
    )
    os.close(terminal)
    with open(reader, "rb", buffering=0) as screen:
        shown = screen.read(1 << 16).decode()
    assert result.returncode == 0, shown
    assert "reading global_step3 [" in shown
    assert "writing [" in shown
    assert "step 3, model, optimizer, scheduler, client_state;" in result.stdout
    assert cli("verify", "my run/é").returncode == 0
