"""What a rank that did not call `save` may do to its GPU meanwhile, on the stand-in.

Where the gate is the cure, the same script runs without it too, and must then miss its deadline.
"""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import engines
import frameworks
import shardkeep
import stand_in
from native import needs_stand_in
from ranks import Signal, dawdle, error_of, logged, run
from shardkeep._gate import gate
from training import Ema, Job, assert_near, assert_same, stitch

pytestmark = needs_stand_in

SOON = {"control": {"timeout": 2}}
with_and_without_gate = pytest.mark.parametrize("has_gate", [True, False], ids=["gate", "no gate"])


class RunningAhead:
    """Lets peers get as far as they can before rank 0 calls. Make it before the ranks."""

    def __init__(self, has_gate, monkeypatch):
        self.has_gate = has_gate
        self.config = None if has_gate else SOON
        self.is_ahead = Signal()
        if not has_gate:
            monkeypatch.setattr(gate, "wait", lambda *_: None)

    def begin(self):
        """On rank 1, before the collective that rank 0 will not have reached."""
        if self.has_gate:
            self.is_ahead.set()
        else:
            stand_in.signal_when_blocked(self.is_ahead)

    def call(self, function, *arguments):
        """On rank 0. Returns the error, if there must be one."""
        self.is_ahead.wait()
        if not self.has_gate:
            return error_of(function, *arguments)
        dawdle()
        function(*arguments)


def assert_missed_deadline(error, waiting="on GPU 0 for the", rank=1):
    assert re.search(f"on rank {rank}: waited 2 s {waiting} .*control.timeout", error), error


def saved_of(path, expected):
    saved = shardkeep.read(path)
    return {name: saved[name] for name in expected}


@with_and_without_gate
@pytest.mark.parametrize("hazard", ["pageable copy", "kernel load", "full queue", "free"])
def test_a_peer_runs_into(hazard, has_gate, monkeypatch):
    ahead = RunningAhead(has_gate, monkeypatch)

    def script(rank):
        job = Job("full_shard")
        with job.keeper(ahead.config) as keeper:
            job.step()
            first = job.held()
            error = ahead.call(keeper.save, "first") if rank == 0 else ahead.begin()
            job.step()
            keeper.save("second")
            return error, first, job.held()

    errors, first, second = zip(*run(2, script, place=stand_in.gpus(hazard=hazard)), strict=True)
    if has_gate:
        assert_same(saved_of("first", stitch(first)), stitch(first))
    else:
        # The one keeps the GIL, and the others the driver's lock.
        waits = r"for a state_dict\(\)" if hazard == "full queue" else "on GPU 0 for the"
        assert_missed_deadline(errors[0], waits)
        assert not Path("first").exists()
    assert_same(saved_of("second", stitch(second)), stitch(second))


@with_and_without_gate
def test_a_peer_waits_in_our_own_broadcast_after_save_model(has_gate, monkeypatch):
    ahead = RunningAhead(has_gate, monkeypatch)
    if not has_gate:
        Path("shardkeep.toml").write_text("control.timeout = 2")

    def script(rank):
        job = frameworks.Script("fsdp2")
        job.step()
        core, errors = job.accelerator.keeper._core, []
        export = core.export
        core.export = lambda *arguments: errors.append(ahead.call(export, *arguments))
        if rank == 1:
            ahead.begin()
        job.accelerator.save_model(job.model, "out")
        return errors

    (error,), _ = run(2, script, place=stand_in.gpus(hazard="pageable copy"))
    if has_gate:
        assert_near(load_file("out/model.safetensors"), frameworks.twin(1).state_dict())
    else:
        assert_missed_deadline(error)


@with_and_without_gate
def test_all_streams_share_one_queue(has_gate, monkeypatch):
    ahead = RunningAhead(has_gate, monkeypatch)

    def script(rank):
        job = Job("full_shard")
        with job.keeper(ahead.config) as keeper:
            job.step()
            error = ahead.call(keeper.save, "out") if rank == 0 else ahead.begin()
            work = dist.all_reduce(torch.ones(1), async_op=True)
            ahead.is_ahead.set()
            work.wait()
            return error, job.held()

    errors, held = zip(
        *run(2, script, place=stand_in.gpus(hazard=None, one_queue=True)), strict=True
    )
    if has_gate:
        assert_same(saved_of("out", stitch(held)), stitch(held))
    else:
        assert_missed_deadline(errors[0])


@with_and_without_gate
def test_under_hsdp_peers_queue_collectives_of_one_group_behind_the_others(has_gate, monkeypatch):
    ahead, has_queued = RunningAhead(has_gate, monkeypatch), Signal()

    def script(rank):
        job = engines.Job("fsdp2 hsdp")
        mesh = next(job.model.parameters()).device_mesh
        groups = [mesh.get_group(name) for name in ("shard", "replicate", "replicate")]
        with job.keeper(ahead.config) as keeper:
            job.step()
            error = ahead.call(keeper.save, "out") if rank == 0 else None
            if rank == 1:
                ahead.begin()
            works = [dist.all_reduce(torch.ones(1), group=one, async_op=True) for one in groups]
            if rank == 3:
                has_queued.set()
            if rank == 1:
                has_queued.wait()
                ahead.is_ahead.set()
            for work in works:
                work.wait()
            return error

    error, *_ = run(4, script, place=stand_in.gpus(hazard=None))
    if has_gate:
        assert_near(saved_of("out", engines.twin(1)), engines.twin(1))
    else:
        assert_missed_deadline(error, rank=3)


class CloningEma(Ema):
    def update(self):
        super().update()
        stand_in.produce(self.shadow.values())

    def state_dict(self):
        clones = {name: tensor.clone() for name, tensor in self.shadow.items()}
        stand_in.produce(clones.values(), sources=self.shadow.values())
        return clones


def test_a_state_dict_that_clones_is_ordered_after_the_trainer_and_before_the_copy():
    def script(rank):
        job = Job("full_shard")
        ema = CloningEma(job.model)
        with job.keeper(ema=ema) as keeper:
            job.step()
            ema.update()
            held = ema.held()
            if rank == 0:
                keeper.save("out")
            job.step()
        return held

    expected = stitch(run(2, script, place=stand_in.gpus()))
    assert_same(saved_of("out", expected), expected)


@pytest.mark.parametrize("clampers", [{0, 1}, {1}], ids=["all ranks", "one rank"])
def test_a_change_after_the_step_is_saved_if_all_ranks_make_it(clampers):
    def script(rank):
        job = Job("full_shard")
        bias = job.model.first.bias
        with job.keeper() as keeper, torch.no_grad():
            bias.to_local().add_(10 * rank)  # so that the clamp changes only rank 1's bytes
            with torch.enable_grad():
                job.step()
            if rank in clampers:
                stand_in.produce([bias.clamp_(-5, 5)])
            if rank == 0 and len(clampers) == 1:
                assert "on rank 1 but not on rank 0" in error_of(keeper.save, "out")
            elif rank == 0:
                keeper.save("out")
                assert logged == []
            dist.barrier()
            return job.held()

    expected = stitch(run(2, script, place=stand_in.gpus()))
    if len(clampers) == 2:
        assert expected["model/first.bias"].max() == 5
        assert_same(saved_of("out", expected), expected)
