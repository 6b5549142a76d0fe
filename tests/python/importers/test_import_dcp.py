"""`shardkeep import` of what torch.distributed.checkpoint writes."""

import pickle
import shutil
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import shardkeep
from engines import Job
from importing import (
    Awkward,
    MakesFolder,
    assert_needs_the_flag,
    cut,
    import_,
    refusal,
    values_in,
)
from ranks import error_of, logged, run
from training import assert_near, assert_same, seeded, under

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def decay(optimizer):
    inner = getattr(optimizer, "optimizer", optimizer)  # DeepSpeed's
    return torch.optim.lr_scheduler.MultiStepLR(inner, [1, 3], gamma=0.5)


def train(job, scheduler, steps):
    for _ in range(steps):
        job.step()
        scheduler.step()


def resume(engine, ranks, steps=2):
    """Saves what it has loaded as "loaded", and trains on to "final"."""

    def rank_main(rank):
        job = Job(engine, Awkward, seed=1)
        scheduler = decay(job.optimizer)
        with job.keeper(scheduler=scheduler) as keeper:
            job.steps = keeper.load("out")
            keeper.save("loaded")
            train(job, scheduler, steps)
            keeper.save("final")
        return logged

    return run(ranks, rank_main)[0]


def unbroken():
    job = Job("local", Awkward)
    scheduler = decay(job.optimizer)
    train(job, scheduler, 4)
    return job.bare.state_dict()


NESTINGS = {
    "plain": lambda m, o, s: {"model": m, "optimizer": o, "scheduler": s},
    "app": lambda m, o, s: {"app": {"model": m, "optim": o}, "lr_scheduler": s, "step": 2},
    "lists": lambda m, o, s: {"net": m, "optimizers": [o], "schedule": s},
    "flat": lambda m, o, s: {**m, "optimizer": o, "lr_scheduler": s},
}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """What dcp.save writes on 3 ranks, and our checkpoint of the same moment."""
    folder = tmp_path_factory.mktemp("dcp")

    def rank_main(rank):
        job = Job("fsdp2 full_shard groups", Awkward)
        scheduler = decay(job.optimizer)
        with job.keeper(scheduler=scheduler) as keeper:
            train(job, scheduler, 2)
            keeper.save(folder / "reference").wait()
        for name, nest in NESTINGS.items():
            options = StateDictOptions(flatten_optimizer_state_dict=name == "flat")
            states = get_state_dict(job.model, job.optimizer, options=options)
            dcp.save(nest(*states, scheduler.state_dict()), checkpoint_id=folder / name)
        states = job.model.state_dict(), job.optimizer.state_dict(), scheduler.state_dict()
        dcp.save(NESTINGS["plain"](*states), checkpoint_id=folder / "numbered")

    run(3, rank_main)
    return folder


@pytest.mark.parametrize("nesting", [*NESTINGS, "numbered"])
def test_dcp_resumes_in_each_usual_nesting(nesting, shards):
    report = import_(shards / nesting)
    assert (report["format"], report["step"], report["warnings"]) == ("dcp", 2, [])
    assert report["objects"][:3] == ["model", "optimizer", "scheduler"]
    engine, ranks = ("deepspeed 3 groups", 2) if nesting == "flat" else ("local groups", 1)
    assert resume(engine, ranks) == []
    assert_same(shardkeep.read("loaded"), shardkeep.read(shards / "reference"))
    assert values_in("loaded")["scheduler"] == values_in(shards / "reference")["scheduler"]
    assert_near(under("model", shardkeep.read("final")), unbroken())


def test_a_scheduler_gets_back_the_empty_dicts_that_dcp_drops():
    class Halving:
        def __call__(self, step):
            return 0.5**step

    def make():
        job = Job("local", Awkward)
        return job, torch.optim.lr_scheduler.LambdaLR(job.optimizer, Halving())

    job, scheduler = make()
    train(job, scheduler, 2)
    dcp.save({"model": job.bare.state_dict(), "lr": scheduler.state_dict()}, checkpoint_id="source")
    import_("source")
    loaded = make()[1]
    with shardkeep.Keeper() as keeper:
        keeper.track(scheduler=loaded)
        keeper.load("out")
    assert loaded.state_dict() == scheduler.state_dict()


def test_weights_that_differ_in_the_source_cannot_be_tied():
    model = seeded(Awkward)
    model.pair.right.weight = nn.Parameter(model.pair.left.weight.detach().clone())
    model.pair.right.weight.data[0, 1] += 1
    dcp.save(model.state_dict(), checkpoint_id="source")
    assert import_("source", "out", "--object", "unet", "--step", "40")["objects"] == ["unet"]
    with shardkeep.Keeper() as keeper:
        keeper.track(unet=Awkward())
        assert "is tied to pair.left.weight here but not there" in error_of(keeper.load, "out")
        keeper.track(unet=model)
        assert keeper.load("out") == 40


def edit_metadata(edit):
    def damage(path):
        metadata = pickle.loads(path.read_bytes())
        edit(metadata)
        path.write_bytes(pickle.dumps(metadata))

    return damage


def point_outside(metadata):
    next(iter(metadata.storage_data.values())).relative_path = "../__0_0.distcp"


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("__1_0.distcp", Path.unlink, "__1_0.distcp is missing"),
        ("__2_0.distcp", cut, "__2_0.distcp is cut short"),
        ("__0_0.distcp", lambda f: f.write_bytes(bytes(f.stat().st_size)), "cannot be read"),
        (".metadata", Path.unlink, "the save did not finish"),
        (".metadata", cut, ".metadata cannot be read"),
        (".metadata", edit_metadata(point_outside), "outside its folder"),
        (
            ".metadata",
            edit_metadata(lambda m: m.state_dict_metadata["model.first.bias"].chunks.pop(0)),
            "has 4 of the 7 elements of model.first.bias",
        ),
    ],
)
def test_a_damaged_dcp_folder_is_refused(file, damage, message, shards):
    shutil.copytree(shards / "plain", "source")
    damage(Path("source", file))
    assert message in refusal("source")


def test_shards_are_joined_outside_the_process_s_own_memory():
    def own_mebibytes():
        status = Path("/proc/self/status").read_text()
        return int(status.partition("RssAnon:")[2].split()[0]) / 1024

    def weights():
        return {f"layer{i}.weight": torch.full((1 << 10, 1 << 10), float(i)) for i in range(48)}

    def import_and_watch(rank):
        samples, over = [own_mebibytes()], threading.Event()

        def watch():
            while not over.wait(0.002):
                samples.append(own_mebibytes())

        threading.Thread(target=watch, daemon=True).start()
        import_("source")
        over.set()
        return max(samples) - samples[0]

    run(1, lambda rank: dcp.save({"model": weights()}, checkpoint_id="source") and None)
    assert run(1, import_and_watch)[0] < 128  # of 192, with 64 for the pool
    assert torch.equal(
        shardkeep.read("out")["model/layer47.weight"], torch.full((1024, 1024), 47.0)
    )


def test_the_code_in_an_item_runs_only_with_the_flag():
    dcp.save({"model": Awkward().state_dict(), "extra": MakesFolder()}, checkpoint_id="source")
    assert_needs_the_flag("source")


def test_the_code_in_the_metadata_runs_only_with_the_flag():
    dcp.save({"model": Awkward().state_dict()}, checkpoint_id="source")
    edit_metadata(lambda one: setattr(one, "version", MakesFolder()))(Path("source/.metadata"))
    assert_needs_the_flag("source")
