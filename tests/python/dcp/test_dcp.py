"""shardkeep.dcp, with torch's own as the reference."""

import importlib.util
import inspect
import os
import pickle
import resource
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as stock
from torch.distributed.checkpoint import staging

import shardkeep
from ages import IS_NEWEST, find, needs, since
from dcp_jobs import App
from ranks import cli, error_of, launch, names_in, run
from shardkeep import dcp
from training import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

NEEDS_EMPTY_SHARDS = since("torch", "2.7", "get_state_dict() for a rank with an empty FSDP1 shard")


def damage(checkpoint):
    file = max(Path(checkpoint).glob("*data*.safetensors"), key=os.path.getsize)
    content = bytearray(file.read_bytes())
    content[-1] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("name", ["save", "async_save", "load"])
def test_the_signature_is_torchs(name):
    def outline(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(one.name, one.kind, one.default) for one in parameters]

    # An older torch has fewer arguments.
    assert [one for one in outline(dcp) if IS_NEWEST or one in outline(stock)] == outline(stock)
    assert dcp.FileSystemWriter is stock.FileSystemWriter


@pytest.mark.parametrize(
    ("saving", "loading", "ranks"),
    [
        ("fsdp2 full_shard", "fsdp2 full_shard", 2),
        ("fsdp2 full_shard", "ddp", 3),
        pytest.param("fsdp1 full_shard", "fsdp2 full_shard", 3, marks=NEEDS_EMPTY_SHARDS),
        ("ddp", "fsdp2 full_shard", 2),
    ],
)
def test_a_script_resumes_as_with_torchs(saving, loading, ranks):
    def first(rank):
        app = App(saving)
        app.train(3)
        returned = [one.save({"app": app}, checkpoint_id=one.__name__) for one in (stock, dcp)]
        assert returned[0].planner_data == returned[1].planner_data
        return app.whole()

    def second(rank):
        results = []
        for module, path in ((stock, stock), (dcp, dcp), (dcp, stock)):
            app = App(loading, seed=1)
            module.load({"app": app}, checkpoint_id=path.__name__)
            results.append((app.whole(), app.train(3)))
        return results

    saved = run(2, first)[0]
    for (_, expected), *others in run(ranks, second):
        for state, losses in others:
            assert_same(state, saved)
            assert losses == expected
    assert cli("verify", dcp.__name__).returncode == 0


@NEEDS_EMPTY_SHARDS
def test_sharded_tensors_of_fsdp1_are_loaded_from_another_engines():
    """torch's own load fails here, since a rank with no shard of a weight lacks its keys."""

    def rank_main(rank):
        saved, loaded = App("ddp"), App("fsdp1 full_shard", seed=1)
        saved.train(3)
        dcp.save({"app": saved}, checkpoint_id="last")
        dcp.load({"app": loaded}, checkpoint_id="last")
        assert_same(loaded.whole(), saved.whole())

    run(2, rank_main)


@pytest.mark.parametrize("snapshot", ["copy", "lazy"])
def test_training_goes_on_beside_async_saves_on_its_own_group(snapshot):
    Path("shardkeep.toml").write_text(f'[checkpoint]\nkeep = 2\nsnapshot = "{snapshot}"')

    def rank_main(rank):
        app, futures = App("fsdp2 full_shard"), []
        for step in range(1, 6):
            app.train(1)
            expected = app.whole()
            path = f"checkpoints/checkpoint-{step}"
            futures.append(dcp.async_save({"app": app}, checkpoint_id=path))
        app.train(2)
        assert all("app.steps" in one.result().state_dict_metadata for one in futures)
        dcp.load({"app": app}, checkpoint_id="checkpoints")
        assert_same(app.whole(), expected)
        assert app.job.steps == 5
        dist.destroy_process_group()

    outcomes = launch(2, rank_main)
    assert [(one.error, one.logs, one.exit_code) for one in outcomes] == [(None, [], 0)] * 2
    assert names_in() == ["checkpoint-4", "checkpoint-5"]


def test_a_save_that_is_never_awaited_is_committed_before_the_process_ends():
    run(2, lambda _: bool(dcp.async_save({"x": torch.ones(1 << 22)}, checkpoint_id="last")))
    assert shardkeep.read("last")["state/x"].sum() == 1 << 22


def test_saves_over_one_name_each_have_their_own_values():
    def rank_main(rank):
        for number in range(20):
            dcp.save({"number": number, f"of {rank}": -number}, checkpoint_id="last")
            state = {"number": None, "of 0": None, "of 1": None}
            dcp.load(state, checkpoint_id="last")
            assert list(state.values()) == [number, -number, -number]

    run(2, rank_main)


@needs("torch.distributed.checkpoint.staging:DefaultStager")
def test_a_background_stager_gives_both_futures():
    def rank_main(rank):
        stager = staging.DefaultStager(staging.StagingOptions(False, False, True, False))
        writer = dcp.FileSystemWriter("last", thread_count=4)
        response = dcp.async_save({"x": 1}, storage_writer=writer, async_stager=stager)
        assert response.staging_completion.result() is None
        response.upload_completion.result()
        dcp.load(state := {"x": 0}, storage_reader=dcp.FileSystemReader("last"))
        return state

    assert run(1, rank_main) == [{"x": 1}]


def test_any_keys_and_values_come_back_in_place():
    def make(number):
        tensor = torch.full((2, 3), float(number))
        return {
            "a/b%2F@#1": {7: tensor.t(), "": number, 8: {"step": number}},
            "lists": [tensor.clone(), {"x": (number, "one")}, [number, [None]]],
            "whole": (tensor.clone(), {number}),
            "sparse": tensor.to_sparse(),
            "empty": torch.empty(0, 4),
        }

    def rank_main(rank):
        dcp.save(make(1), checkpoint_id="last")
        state = make(2)
        held = state["a/b%2F@#1"][7]
        dcp.load(state, checkpoint_id="last")
        assert state["a/b%2F@#1"][7] is held
        assert repr(state) == repr(make(1))

    run(2, rank_main)


def test_a_load_casts_and_fills_the_meta_device_as_torchs_does():
    def rank_main(rank):
        results = []
        for module in (stock, dcp):
            saved = {key: torch.linspace(0, 1, 7) for key in "ab"}
            module.save(saved, checkpoint_id=module.__name__)
            state = {"a": torch.zeros(7).bfloat16(), "b": torch.zeros(7, device="meta")}
            module.load(state, checkpoint_id=module.__name__)
            results.append(state)
        assert_same(*results)

    run(1, rank_main)


def test_each_rank_gets_its_own_small_state_back_and_stages_are_joined():
    def state_of(rank, fill):
        return {
            "rng": torch.full((5056,), fill + rank, dtype=torch.uint8),
            "seen": fill + rank,
            "model": {f"layers.{rank}": torch.full((300, 300), float(fill + rank))},
        }

    def rank_main(rank):
        dcp.save(state_of(rank, 10), checkpoint_id="last")
        dcp.load(state := state_of(rank, 0), checkpoint_id="last")
        assert repr(state) == repr(state_of(rank, 10))

    def alone(rank):
        state = {"model": state_of(0, 0)["model"] | state_of(1, 0)["model"], "seen": 0}
        dcp.load(state, checkpoint_id="last")
        return [one.mean().item() for one in state["model"].values()], state["seen"]

    run(2, rank_main)
    assert run(1, alone) == [([10, 11], 10)]


def test_large_plain_tensors_that_differ_are_refused_unless_there_are_no_collectives():
    def rank_main(rank):
        state = {"slice": torch.full((300, 300), float(rank))}
        message = error_of(dcp.save, state, checkpoint_id="last")
        dcp.save(state, checkpoint_id="last", use_collectives=False)
        state["slice"].fill_(-1)
        dcp.load(state, checkpoint_id="last")
        assert state["slice"].mean() == rank
        return message

    assert all("both hold" in one and "slice" in one for one in run(2, rank_main))


def test_subgroups_and_lone_ranks_save_apart_and_beside_a_keeper():
    def rank_main(rank):
        app = App("ddp")
        group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1]])
        with app.job.keeper() as keeper:
            app.train(1)
            dcp.save({f"r{rank}": rank}, checkpoint_id=f"group-{rank % 2}", process_group=group)
            dcp.save({"rank": rank}, checkpoint_id=f"rank-{rank}", no_dist=True)
            app.train(1)
            if rank == 0:
                keeper.save().wait()
            dist.barrier()
        dcp.load(state := {"r0": None, "r2": None}, checkpoint_id="group-0")
        dcp.load(own := {"rank": None}, checkpoint_id=f"rank-{rank}", no_dist=True)
        return state | own

    assert run(3, rank_main) == [{"r0": 0, "r2": 2, "rank": rank} for rank in range(3)]


def test_a_failure_on_one_rank_reaches_all_and_the_next_call_works():
    class Faulty:
        def state_dict(self):
            if dist.get_rank() == 1:
                raise KeyError("lost")
            return {}

        def load_state_dict(self, state):
            pass

    def rank_main(rank):
        with pytest.raises(KeyError if rank else shardkeep.RankError, match="lost"):
            dcp.save({"a": Faulty()}, checkpoint_id="last")
        assert "same checkpoint_id" in error_of(dcp.save, {"a": 1}, checkpoint_id=f"of-{rank}")
        dcp.save({"a": 1}, checkpoint_id="last")

    run(2, rank_main)
    assert names_in(".") == ["last"]


def test_a_load_that_fails_changes_nothing_and_is_caught_as_torchs():
    def rank_main(rank):
        dcp.save({"a": torch.ones(3), "b": torch.ones(3), "n": 1}, checkpoint_id="last")
        state = {"a": torch.zeros(3), "n": 0}

        def fails(kind, text, more, path="last"):
            with pytest.raises(stock.CheckpointException, match=text) as raised:
                dcp.load(state | more, checkpoint_id=path)
            assert isinstance(pickle.loads(pickle.dumps(raised.value)), kind)
            assert list(raised.value.failures) == [rank]
            assert state["a"].sum() == 0

        fails(shardkeep.NoCheckpointError, "absent", {}, "absent")
        fails(
            shardkeep.MismatchError,
            "Missing key in checkpoint state_dict: c",
            {"c": 0} if rank else {},
        )
        fails(
            shardkeep.MismatchError,
            r"b is F32 \[3\] there.* of the state dict",
            {"b": torch.zeros(4)},
        )
        partly = dcp.DefaultLoadPlanner(allow_partial_load=True)
        dcp.load(more := {"n": 0, "c": 0}, checkpoint_id="last", planner=partly)
        assert more == {"n": 1, "c": 0}
        dist.barrier()
        if rank == 0:
            damage("last")
        dist.barrier()
        fails(shardkeep.DamagedError, "damaged", {})

    run(2, rank_main)


def test_a_future_has_the_error_of_its_save():
    def rank_main(rank):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        error = dcp.async_save({"x": torch.ones(1 << 20)}, checkpoint_id="last").exception()
        assert isinstance(error, shardkeep.StorageError)
        assert isinstance(error, stock.CheckpointException)

    run(1, rank_main)
    assert names_in(".") == []


def test_an_argument_that_cannot_be_honoured_is_refused_by_name():
    class Renaming(stock.DefaultSavePlanner):
        pass

    def rank_main(rank):
        def message(**arguments):
            return error_of(dcp.save, {"x": 1}, **arguments)

        assert "planner=Renaming" in message(checkpoint_id="last", planner=Renaming())
        if kind := find("torch.distributed.checkpoint:HuggingFaceStorageWriter"):
            assert "storage_writer=HuggingFaceStorageWriter" in message(
                storage_writer=kind("other")
            )
        writer = stock.FileSystemWriter("last", overwrite=False)
        assert "overwrite=False" in message(storage_writer=writer)
        assert "checkpoint_id" in message()

    run(1, rank_main)
    assert "last" not in names_in(".")


def test_a_folder_that_both_have_saved_in_gives_the_later_save():
    def rank_main(rank):
        for number, module in enumerate((stock, dcp, stock)):
            module.save({"number": number}, checkpoint_id="last")
            dcp.load(state := {"number": None}, checkpoint_id="last")
            assert state == {"number": number}
            for file in Path("last").iterdir():
                os.utime(file, (0, file.stat().st_mtime - 1))  # the clock of files is coarse

    run(1, rank_main)


def load_torchs_own_from(url):
    def rank_main(rank):
        stock.save({"x": torch.ones(3), "step": 7}, checkpoint_id=f"{url}/last")
        dcp.load(state := {"x": torch.zeros(3), "step": 0}, checkpoint_id=f"{url}/last")
        assert (state["x"].sum(), state["step"]) == (3, 7)
        return error_of(dcp.load, state, checkpoint_id=f"{url}/absent")

    return run(2, rank_main)[1]


def test_torchs_own_checkpoint_is_read_from_a_url_that_no_store_serves():
    assert "has no store for 'file'" in load_torchs_own_from(f"file://{Path.cwd()}")


@pytest.mark.skipif(not importlib.util.find_spec("s3fs"), reason="DCP needs s3fs for a bucket")
def test_torchs_own_checkpoint_in_a_bucket_is_not_taken_for_none(bucket):
    assert "absent" in load_torchs_own_from(bucket.run)


def test_a_value_takes_the_place_of_a_dict_of_plain_values_as_with_torchs():
    def rank_main(rank):
        for module in (stock, dcp):
            module.save({"best": None, "log": []}, checkpoint_id=module.__name__)
            state = {"best": {"step": 1, "loss": {"val": 0.5}}, "log": [{"step": 1}]}
            module.load(state, checkpoint_id=module.__name__)
            assert state == {"best": None, "log": []}
        weights = {"best": {"step": 1, "weight": torch.ones(1)}}
        return error_of(dcp.load, weights, checkpoint_id=dcp.__name__)

    assert "Missing key in checkpoint state_dict: best.weight." in run(1, rank_main)[0]


def test_a_bucket(bucket):
    def rank_main(rank):
        app = App("fsdp2 full_shard")
        app.train(2)
        dcp.async_save({"app": app}, checkpoint_id=f"{bucket.run}/last").result()
        loaded, read = App("fsdp2 full_shard", seed=1), App("ddp", seed=2)
        dcp.load({"app": loaded}, checkpoint_id=f"{bucket.run}/last")
        stock.load({"app": read}, storage_reader=dcp.StorageReader(f"{bucket.run}/last"))
        assert_same(loaded.whole(), app.whole())
        assert_same(read.whole(), app.whole())

    run(2, rank_main)
