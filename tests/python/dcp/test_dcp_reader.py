"""Unchanged code of DCP's reads our checkpoints."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as stock
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict_from_keys

import shardkeep
from dcp_jobs import App
from ranks import run
from shardkeep import dcp
from training import assert_same, under

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.mark.parametrize(
    ("saving", "loading", "ranks"),
    [
        ("fsdp2 full_shard", "fsdp2 full_shard", 3),
        ("fsdp1 full_shard", "ddp", 2),
        ("ddp", "fsdp2 full_shard", 2),
    ],
)
def test_a_keepers_checkpoint_has_the_entries_of_get_state_dict(saving, loading, ranks):
    def first(rank):
        app = App(saving)
        with app.job.keeper(scheduler=app.scheduler) as keeper:
            app.train(3)
            keeper.save().wait()
        return app.whole()

    def second(rank):
        results = []
        reader = {"storage_reader": dcp.StorageReader("checkpoints")}
        for module, source in ((stock, reader), (dcp, {"checkpoint_id": "checkpoints"})):
            app = App(loading, seed=1)
            pair = app.job.model, app.job.optimizer
            model, optimizer = get_state_dict(*pair)
            state = {"model": model, "optimizer": optimizer, "scheduler": app.scheduler}
            module.load(state, **source)
            set_state_dict(*pair, model_state_dict=model, optim_state_dict=optimizer)
            assert (app.scheduler.last_epoch, pair[1].param_groups[0]["lr"]) == (3, 0.025)
            results.append(app.whole())
        return results

    saved = run(2, first)[0]
    for results in run(ranks, second):
        for state in results:
            assert_same(state, saved)


def test_the_whole_state_is_read_with_no_model_as_from_torchs_own():
    def first(rank):
        app = App("fsdp2 full_shard")
        app.train(2)
        for module in (stock, dcp):
            module.save({"app": app}, checkpoint_id=module.__name__)

    def second(rank):
        ours = _load_state_dict_from_keys("app", storage_reader=dcp.StorageReader(dcp.__name__))[
            "app"
        ]
        theirs = _load_state_dict_from_keys("app", checkpoint_id=stock.__name__)["app"]
        assert_same(ours.pop("model"), theirs.pop("model"))
        torch.testing.assert_close(
            ours["optim"].pop("state"), theirs["optim"].pop("state"), rtol=0, atol=0
        )
        assert ours == theirs

    run(2, first)
    run(1, second)


@pytest.mark.parametrize("saving", [stock, dcp], ids=["torchs", "ours"])
def test_the_reader_that_a_script_names_reads_either_format(saving):
    def rank_main(rank):
        saving.save({"x": torch.ones(2, 3), "step": 7}, checkpoint_id="last")
        reader = dcp.FileSystemReader("last")
        assert reader.read_metadata().state_dict_metadata["x"].size == (2, 3)
        for load in (dcp.load, stock.load, dcp.load_state_dict):
            load(state := {"x": torch.zeros(2, 3), "step": 0}, storage_reader=reader)
            assert (state["x"].sum(), state["step"]) == (6, 7)

    run(2, rank_main)


def test_a_planner_of_the_scripts_own_still_hears_that_there_is_no_checkpoint():
    class Own(stock.DefaultLoadPlanner):
        pass

    def rank_main(rank):
        with pytest.raises(shardkeep.NoCheckpointError):
            dcp.load({"step": 0}, checkpoint_id="absent", planner=Own())

    run(2, rank_main)


def test_a_planner_of_the_scripts_own_is_followed():
    class Renaming(stock.DefaultLoadPlanner):
        def set_up_planner(self, state_dict, *args, **kwargs):
            super().set_up_planner({"old": state_dict["new"]}, *args, **kwargs)

    def rank_main(rank):
        dcp.save({"old": torch.arange(4.0)}, checkpoint_id="last")
        dcp.load(state := {"new": torch.zeros(4)}, checkpoint_id="last", planner=Renaming())
        return state["new"].tolist()

    assert run(2, rank_main) == [[0, 1, 2, 3]] * 2


def test_only_the_files_that_are_read_are_verified_and_that_before_any_is_used():
    def rank_main(rank):
        dcp.save({f"of {rank}": torch.ones(1000)}, checkpoint_id="last")
        if rank == 0:
            (file,) = Path("last").glob("*-00001-data*")
            file.write_bytes(file.read_bytes()[:-1] + b"!")
        dist.barrier()
        state = {"of 0": torch.zeros(1000), "of 1": torch.zeros(1000)}
        with pytest.raises(stock.CheckpointException, match="is damaged"):
            stock.load(state, storage_reader=dcp.StorageReader("last"))
        assert state["of 0"].sum() == state.pop("of 1").sum() == 0
        stock.load(state, storage_reader=dcp.StorageReader("last"))
        assert state["of 0"].sum() == 1000

    run(2, rank_main)


def test_a_save_between_the_plan_and_the_read_is_noticed():
    class Overtaken(dcp.StorageReader):
        def prepare_local_plan(self, plan):
            dcp.save({"x": torch.full((2,), 2.0)}, checkpoint_id="last", no_dist=True)
            return super().prepare_local_plan(plan)

    def rank_main(rank):
        dcp.save({"x": torch.ones(2)}, checkpoint_id="last")
        with pytest.raises(stock.CheckpointException, match="newer checkpoint meanwhile"):
            stock.load({"x": torch.zeros(2)}, storage_reader=Overtaken("last"))

    run(1, rank_main)


def test_format_1_is_read():
    def rank_main(rank):
        path = FIXTURES / "format-1"
        state = _load_state_dict_from_keys("model", storage_reader=dcp.StorageReader(path))
        assert_same(state["model"], under("model", shardkeep.read(path)))

    run(1, rank_main)
