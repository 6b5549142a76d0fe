"""`shardkeep import` of what torch.save writes, its guards, and what the other formats share."""

import collections
import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import shardkeep
import training
from engines import Job
from importing import (
    Awkward,
    MakesFolder,
    assert_needs_the_flag,
    eight_bit_adam,
    import_,
    refusal,
    save_plainly,
)
from ranks import error_of
from shardkeep._importers import command
from training import Box, assert_same, seeded, under


def test_numbered_parameters_in_another_order_or_number_are_refused():
    job = Job("local", Awkward)
    job.step()
    save_plainly(job)
    import_("source.pt")
    model = seeded(Awkward, 1)
    parameters = list(model.parameters())
    for given, message in (
        (parameters[::-1], "has exp_avg of [7, 5] in the checkpoint, but is head.bias of [1] here"),
        (parameters[:-1], "has 8 parameters and the checkpoint's 9"),
        ([{"params": parameters[:2]}, {"params": parameters[2:]}], "has 2 parameter groups"),
    ):
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model, optimizer=torch.optim.AdamW(given))
            assert message in error_of(keeper.load, "out")
    assert_same(model.state_dict(), seeded(Awkward, 1).state_dict())


def test_numbered_parameters_follow_the_optimizer_s_order_and_not_the_model_s():
    def backwards(parameters, **options):
        return torch.optim.AdamW(parameters[::-1], **options)

    job, other = (Job("local", Awkward, seed, backwards) for seed in (0, 1))
    job.train(2)
    save_plainly(job)
    import_("source.pt")
    with other.keeper() as keeper:
        other.steps = keeper.load("out")
    assert other.train(2) == job.train(2)


def test_eight_bit_adam_goes_on_exactly():
    job, other = (Job("local", Awkward, seed, eight_bit_adam) for seed in (0, 1))
    job.train(2)
    save_plainly(job)
    import_("source.pt")
    with other.keeper() as keeper:
        other.steps = keeper.load("out")
    assert other.train(3) == job.train(3)


def test_names_that_the_optimizer_was_given_are_used_and_wrappers_stripped():
    job = training.Job("local")
    job.model = nn.DataParallel(torch.compile(job.bare, backend="eager"))
    job.optimizer = torch.optim.AdamW(job.model.named_parameters())
    job.bare(torch.ones(5)).backward()
    job.optimizer.step()
    save_plainly(job)
    import_("source.pt")
    assert_same(shardkeep.read("out"), training.stitch([job.held()]))


def test_an_optimizer_that_counts_no_steps_warns_and_other_values_are_kept():
    job = Job("local", Awkward, optimizer=torch.optim.SGD)
    job.step()
    best = {"loss": np.float64(0.25), "seen": np.arange(3), "tally": collections.Counter("aab")}
    save_plainly(job, best=best)
    assert "give it with --step" in import_("source.pt")["warnings"][0]
    box = Box()
    with job.keeper(best=box) as keeper:
        assert keeper.load("out") == 0
    assert repr(box.state) == repr(best)


def test_a_pickle_s_code_runs_only_with_the_flag():
    save_plainly(Job("local"), extra=MakesFolder())
    assert_needs_the_flag("source.pt")


def test_getattr_is_allowed_only_for_an_enum_s_members():
    class Attribute:
        def __reduce__(self):
            return getattr, (torch.Size, "numel")

    save_plainly(Job("local"), extra=Attribute())
    assert "calls builtins.getattr" in refusal("source.pt")


def test_an_old_hugging_face_folder_takes_the_given_name_and_step():
    state = seeded(Awkward).state_dict()
    Path("source").mkdir()
    files = {key: f"part-{index % 2}.bin" for index, key in enumerate(state)}
    for name in set(files.values()):
        torch.save({key: state[key] for key in state if files[key] == name}, f"source/{name}")
    Path("source/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    report = import_("source", "out", "--object", "unet", "--step", "40")
    assert (report["objects"], report["step"]) == (["unet"], 40)
    assert report["tensors"] == len(state) - 1  # the tied pair is in one file, and stays one
    assert report["bytes"] == sum(one.stat().st_size for one in Path("out").glob("*.safetensors"))
    assert_same(under("unet", shardkeep.read("out")), state)

    shutil.rmtree("out")
    Path("source/part-1.bin").unlink()
    assert "part-1.bin is missing" in refusal("source")


def test_the_model_cannot_take_another_object_s_name():
    save_plainly(Job("local"))
    assert "cannot rename" in refusal("source.pt", "--object", "optimizer", status=2)


def test_an_object_that_only_a_pickle_can_hold_is_left_out_with_a_warning():
    torch.save({"model": Awkward().state_dict(), "args": logging.Filter()}, "source.pt")
    report = import_("source.pt", "out", "--allow-pickle")
    assert report["objects"] == ["model"]
    assert report["warnings"][0].startswith("'args' is left out")


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("run/source", [], "overlaps the source"),
        ("run/source/inside", [], "overlaps the source"),
        ("run", [], "overlaps the source"),
        ("link", [], "overlaps the source"),
        ("taken", [], "is not an empty folder"),
        ("taken/notes", [], "is not an empty folder"),
        ("out", ["--object", "a/b"], "cannot name an object"),
        ("out", ["--step", "-1"], "steps count from 0"),
    ],
)
def test_a_wrong_call_changes_nothing(out, options, message):
    Path("run/source").mkdir(parents=True)
    job = Job("local")
    torch.save(job.model.state_dict(), "run/source/pytorch_model.bin")
    Path("link").symlink_to("run/source")
    Path("taken").mkdir()
    Path("taken/notes").write_text("mine")
    before = sorted(Path().rglob("*"))
    assert message in import_("run/source", out, *options, status=2)["error"]
    assert sorted(Path().rglob("*")) == before


@pytest.mark.parametrize(
    ("file", "options"),
    [
        ("model.safetensors", []),
        ("shardkeep.json", []),
        ("optimizer.bin", ["--help"]),
        ("optimizer.bin", ["--step", "many"]),
    ],
)
def test_all_else_is_for_the_native_program(file, options):
    Path("source").mkdir()
    Path("source", file).touch()
    assert command.parse(["import", "source", "out", *options]) is None
