"""Calls on several ranks: which are one save, and whose view it has."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open

import shardkeep
from ranks import (
    Signal,
    dawdle,
    error_of,
    logged,
    manifest_of,
    names_in,
    run,
    wait_for_request,
    wait_until,
)
from training import Box, Job, assert_near, assert_same, stitch, twin, under

pytestmark = pytest.mark.races


def bytes_by_writer(path):
    sizes = {}
    for file in Path(path).glob("*-data*.safetensors"):
        with safe_open(file, "pt") as tensors:
            rank = int(file.name.split("-")[2])
            sizes[rank] = sum(tensors.get_tensor(name).nbytes for name in tensors.keys())  # noqa: SIM118
    return sizes


def test_calls_with_the_same_step_and_path_are_one_save_and_a_second_call_a_second():
    def script(rank):
        job = Job("full_shard")
        with job.keeper() as keeper:
            job.step()
            if rank == 2:
                wait_for_request()
                dawdle()
            first = manifest_of(keeper.save("checkpoints/checkpoint-1" if rank else None).wait())
            dist.barrier()
            second = manifest_of(keeper.save().wait())
            return first["sequence"], second["sequence"]

    assert run(3, script) == [(1, 2)] * 3
    assert names_in() == ["checkpoint-1"]


def test_a_call_after_the_save_is_over_still_joins_it():
    over = Signal()

    def script(rank):
        job = Job("full_shard")
        with job.keeper() as keeper:
            job.step()
            keeper.mark()
            if rank == 1:
                over.wait()
            sequence = manifest_of(keeper.save().wait())["sequence"]
            over.set()
            return sequence

    assert run(2, script) == [1, 1]


@pytest.mark.parametrize("snapshot", ["copy", "lazy"])
def test_different_calls_never_wait_on_each_other(snapshot):
    def script(rank):
        job = Job("full_shard")
        with job.keeper({"checkpoint": {"snapshot": snapshot}}) as keeper:
            job.step()
            result = keeper.state_dict("model") if rank == 2 else keeper.save(f"by-{rank}").wait()
            dist.barrier()
            return result

    results = run(3, script)
    assert_near(results[2], under("model", twin(1)))
    for rank in (0, 1):
        assert_near(shardkeep.read(f"by-{rank}"), twin(1))


def test_a_rank_that_waits_in_load_serves_a_save():
    def script(rank):
        job = Job("full_shard")
        with job.keeper() as keeper:
            job.step()
            if rank == 0:
                wait_for_request()
                keeper.save()
            return keeper.load()

    assert run(2, script) == [1, 1]


def test_rank_zero_names_the_directory_for_all():
    def script(rank):
        job = Job("ddp")
        with job.keeper({"checkpoint": {"dir": f"of-{rank}"}}) as keeper:
            job.step()
            path = keeper.save().wait()
            return path, keeper.load()

    assert run(2, script) == [(Path("of-0/checkpoint-1").resolve(), 1)] * 2
    assert names_in(".") == ["of-0"]


def wide():
    return torch.nn.Linear(5, 600)


def test_callers_that_agree_share_the_replicated_tensors():
    def script(rank):
        job = Job("ddp", wide)
        with job.keeper() as keeper:
            job.step()
            keeper.save("all")
            if rank > 0:
                keeper.save("some")
            dist.barrier()

    run(3, script)
    for path, writers in (("all", [0, 1, 2]), ("some", [1, 2])):
        sizes = bytes_by_writer(path)
        assert sorted(sizes) == writers
        assert max(sizes.values()) < 1.02 * min(sizes.values())
    assert_same(shardkeep.read("some"), shardkeep.read("all"))


@pytest.mark.parametrize("callers", [[0], [0, 1, 2]])
@pytest.mark.parametrize("change", ["swap", "cast", "one element"])
def test_what_rank_zero_alone_did_to_a_replicated_model_is_saved_unmixed(change, callers):
    def script(rank):
        job = Job("ddp", wide)
        with job.keeper() as keeper:
            job.step()
            if rank == 0 and change == "swap":
                for parameter in job.model.parameters():
                    parameter.data.fill_(3)
            elif rank == 0 and change == "cast":
                job.model.double()
            elif rank == 0:
                job.bare.weight.data[411, 2] = 9
            if rank in callers:
                keeper.save()
            dist.barrier()
        return job.bare.state_dict(), logged

    view, warnings = run(3, script)[0]
    assert_same(under("model", shardkeep.read("checkpoints")), view)
    expected = [
        "checkpoint-1: 'model' is saved as rank 0 has it; on ranks 1, 2 it differs. If that is "
        "not meant, keep it in sync, or track each rank's under a name of its own"
    ]
    assert warnings == (expected if len(callers) > 1 else [])


def test_a_peers_replicated_tensors_are_never_read():
    def script(rank):
        job = Job("zero")
        with job.keeper() as keeper:
            job.step()
            held = job.held()
            if rank == 1:
                keeper.save()
            else:
                for parameter in job.model.parameters():
                    parameter.data.zero_()
            dist.barrier()
        return held

    helds = run(2, script)
    assert_same(shardkeep.read("checkpoints"), stitch(helds))


def test_an_object_that_only_rank_zero_tracks():
    def script(rank):
        job, ema = Job("full_shard"), Box(weight=torch.ones(3))
        with job.keeper() as keeper:
            if rank == 0:
                keeper.track(ema=ema)
            job.step()
            if rank == 0:
                keeper.save("by-0")
            dist.barrier()
            if rank == 1:
                keeper.save("by-1")
            ema.state = None
            keeper.load("by-0")
        return ema.state, logged

    (restored, _), (untouched, warnings) = run(2, script)
    assert_same(restored, {"weight": torch.ones(3)})
    assert untouched is None
    assert warnings == [
        "by-1: 'ema' is left out, since no rank that called tracks it. Track it on the rank that "
        "saves"
    ]


@pytest.mark.parametrize("late", [0, 1])
def test_among_callers_that_differ_the_lowest_counts_though_it_was_read_before_it_called(late):
    over = Signal()

    def script(rank):
        job = Job("ddp")
        with job.keeper() as keeper:
            job.step()
            keeper.mark()
            job.bare.head.bias.data.fill_(rank)
            if rank == late:
                torch.rand(1)
                over.wait()
            keeper.save().wait()
            over.set()
        return logged

    assert "the state of rank 0 is saved" in run(2, script)[late][0]
    assert shardkeep.read("checkpoints")["model/head.bias"] == 0


@pytest.mark.parametrize("strategy", ["ddp", "full_shard"])
@pytest.mark.parametrize("first", [0, 1])
def test_a_later_call_on_new_weights_at_the_same_step_is_a_new_save(first, strategy):
    def script(rank):
        job = Job(strategy)
        with job.keeper() as keeper:
            if rank == first:
                keeper.save("final").wait()
            dist.barrier()
            job.bare.first.bias.data.fill_(7)
            if rank != first:
                keeper.save("final").wait()
            dist.barrier()

    run(2, script)
    assert shardkeep.read("final")["model/first.bias"].tolist() == [7] * 7


def test_a_late_rank_zero_does_not_share_a_save_that_lacks_its_own_object():
    over = Signal()

    def script(rank):
        job, own = Job("ddp"), {"ema": Box(weight=torch.ones(3))} if rank == 0 else {}
        with job.keeper(**own) as keeper:
            keeper.mark()
            if rank == 0:
                over.wait()
            keeper.save().wait()
            over.set()

    run(2, script)
    assert "ema/weight" in shardkeep.read("checkpoints")


def test_a_retry_on_all_ranks_does_not_inherit_the_failure():
    def script(rank):
        job = Job("full_shard")
        with job.keeper() as keeper:
            if rank == 0:
                assert "not a directory" in error_of(keeper.save, "out")
                Path("out").unlink()
            dist.barrier()
            keeper.save("out").wait()

    Path("out").touch()
    run(2, script)
    assert_same(shardkeep.read("out"), twin(0))


def test_a_late_caller_at_the_same_line_hears_of_the_failure_and_can_retry():
    has_failed = Signal()

    def script(rank):
        with Job("full_shard").keeper() as keeper:
            keeper.mark()
            if rank == 1:
                has_failed.wait()
            said = error_of(keeper.save, "out")
            if rank == 0:
                Path("out").unlink()
                has_failed.set()
            return said, manifest_of(keeper.save("out").wait())["id"]

    Path("out").touch()
    first, late = run(2, script)
    assert first == late


def test_a_peer_that_only_serves_keeps_no_threads():
    def script(rank):
        with Job("full_shard").keeper() as keeper:
            mappings = Path("/proc/self/maps")
            before = len(mappings.read_text().splitlines())
            for _ in range(300 if rank == 0 else 0):
                keeper.state_dict("model")
            dist.barrier()
            wait_until(lambda: len(mappings.read_text().splitlines()) < before + 100)

    run(2, script)


def test_new_weights_under_a_step_that_is_stuck_are_warned_of(caplog):
    job = Job("local")
    with job.keeper() as keeper:
        keeper.save()
        keeper.save()
        assert caplog.text == ""
        job.optimizer = torch.optim.SGD(job.model.parameters())
        job.step()
        job.optimizer.zero_grad()
        keeper.save()
    assert "checkpoint-0 is saved over, with other weights" in caplog.text
