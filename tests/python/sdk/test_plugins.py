"""Finding plugins, choosing among them, and not trusting their plans."""

import shutil
from pathlib import Path

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardkeep
from ranks import BUILD, cli, error_of, names_in, run, strategies_in
from training import STRATEGIES, Job, Net, assert_near, assert_same, stitch, twin


def install(name, as_name=None):
    Path("plugins").mkdir(exist_ok=True)
    return Path(shutil.copy(BUILD / f"test_plugins/{name}.so", f"plugins/{as_name or name}.so"))


def config(name="row_by_row", **options):
    return {"strategy": {"name": name, "plugin_dirs": ["plugins"], "options": options}}


@pytest.mark.parametrize("name", ["ROW-by_row", "auto"])
def test_a_third_partys_plugin_is_found_by_lying_in_the_directory(name):
    install("row_by_row", as_name="anything")
    Path("plugins/README.txt").write_text("not a library")

    def script(rank):
        job, fresh = Job("full_shard"), Job("full_shard", seed=9)
        with job.keeper(config(name), encoder=Net()) as keeper:
            job.step()
            if rank == 0:
                keeper.save()
        with fresh.keeper(config(name)) as keeper:
            keeper.load()
        return fresh.held()

    assert_near(stitch(run(2, script)), twin(1))
    used = strategies_in("checkpoints/checkpoint-1")
    assert (used["model"], used["optimizer"], used["encoder"]) == ("row_by_row",) * 2 + ("ddp",)


@pytest.mark.parametrize(
    ("fault", "strategy", "expected"),
    [
        ("gap", "full_shard", "the pieces leave a gap: they cover 30 of 35 elements"),
        ("overlap", "full_shard", "two pieces overlap"),
        ("every_replica", "ddp", "two pieces overlap"),
    ],
)
def test_a_plan_with_a_gap_or_an_overlap_commits_nothing(fault, strategy, expected):
    install("row_by_row")

    def script(rank):
        job = Job(strategy)
        with job.keeper() as keeper:
            keeper.save("checkpoints/old")
        with job.keeper(config(fault=fault)) as keeper:
            job.step()
            return [error_of(keeper.save, path) for path in (None, "checkpoints/old")]

    for messages in run(2, script):
        assert all("'row_by_row' for model/first.weight" in m and expected in m for m in messages)
    assert names_in() == ["old"]
    assert_same(shardkeep.read("checkpoints/old"), twin(0))


@pytest.mark.parametrize(
    ("fault", "expected"), [("outside", "which this rank does not hold"), ("error", "out of ideas")]
)
def test_a_plan_that_fails_on_its_own_rank_is_refused_at_track(fault, expected):
    install("row_by_row")

    def script(rank):
        model = Job("full_shard").model
        with shardkeep.Keeper(config(fault=fault)) as keeper:
            return error_of(keeper.track, model=model) if rank == 1 else None

    message = run(2, script)[1]
    assert message.startswith("strategy 'row_by_row' failed on 'model'")
    assert expected in message


def test_a_load_plan_with_a_gap_overwrites_nothing():
    install("row_by_row")

    def script(rank):
        job = Job("full_shard")
        with job.keeper(config(fault="load_gap")) as keeper:
            keeper.save()
            job.step()
            assert "leave a gap" in error_of(keeper.load)
            return job.held()

    assert_near(stitch(run(2, script)), twin(1))


def test_an_unknown_strategy_lists_those_found_and_where():
    message = error_of(shardkeep.Keeper, config("fsdp"))
    assert "unknown strategy 'fsdp'. Found: ddp, full_shard, shard_grad_op, zero." in message
    assert f"Looked in: {Path('plugins').resolve()} (does not exist), " in message


def test_a_strategy_must_agree_with_the_engine():
    def script(rank):
        for engine in STRATEGIES:
            job = Job(engine)
            for name in STRATEGIES:
                with shardkeep.Keeper({"strategy": {"name": name.upper().replace("_", "-")}}) as k:
                    objects = {"model": job.model, "optimizer": job.optimizer}
                    if name == engine:
                        k.track(**objects, frozen=Net(), replicated=Job("ddp").model)
                        assert strategies_in(k.save(engine).wait())["optimizer"] == engine
                    else:
                        message = error_of(k.track, **objects)
                        assert f"names strategy '{name}'" in message
                        assert f'Set name = "{engine}"' in message
        with shardkeep.Keeper(config("zero", stage=3)) as keeper:
            job = Job("zero")
            message = error_of(keeper.track, model=job.model, optimizer=job.optimizer)
            assert "stage = 3 contradicts the engine" in message

    run(2, script)


def test_fsdp2_with_its_defaults_is_full_shard_before_and_after_a_forward():
    def script(rank):
        model = fully_shard(Net(), mesh=init_device_mesh("cpu", (2,)))
        with shardkeep.Keeper({"strategy": {"name": "full_shard"}}) as keeper:
            keeper.track(model=model)
            model(torch.ones(1, 5))
            assert strategies_in(keeper.save().wait())["model"] == "full_shard"

    run(2, script)


def cut_short():
    file = install("row_by_row", as_name="bad")
    file.write_bytes(file.read_bytes()[:5000])


def write_text():
    Path("plugins").mkdir()
    Path("plugins/bad.so").write_text("<html>Not Found</html>")


def install_twice():
    install("row_by_row", as_name="a")
    install("row_by_row", as_name="bad")


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (write_text, "it is not a shared library"),
        (cut_short, "the file is cut short"),
        (lambda: install("no_entry", "bad"), "it does not export shardkeep_plugin_v1"),
        (lambda: install("later_major", "bad"), "it was built for ABI major 2"),
        (lambda: install("no_table", "bad"), "its entry point returned NULL"),
        (lambda: install("no_size", "bad"), "an sk_plugin has a struct_size of 0"),
        (lambda: install("later_minor", "bad"), "it was built for ABI 1.99"),
        (install_twice, "a.so beside it is also named 'row_by_row'"),
    ],
)
def test_a_file_that_is_no_usable_plugin(make, expected):
    make()
    Path("shardkeep.toml").write_text("[strategy]\nplugin_dirs = ['plugins']")
    expected = f"bad.so is not a usable plugin: {expected}"
    assert expected in error_of(shardkeep.Keeper)
    listed = cli("plugins")
    assert listed.returncode == 1
    assert expected in listed.stderr
    assert "full_shard" in listed.stdout
