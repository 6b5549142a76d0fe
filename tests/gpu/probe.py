"""Tries, while rank 0 alone saves, each thing by which a GPU could hang or spoil that save."""

import dataclasses
import functools
import time
from pathlib import Path

import torch
import torch.distributed as dist

from job import assert_saved, open_job, twin
from launcher import Case
from ranks import error_of, wait_until

SECONDS = 15
# In this time a peer that nothing held back would be deep in its hazard.
HEAD_START_SECONDS = 0.2


def save_alone(keeper):
    if dist.get_rank() == 0:
        time.sleep(HEAD_START_SECONDS)
        return keeper.save()


def a_peer_runs_into(hazard, device):
    with open_job(device) as (keeper, job):
        metric = torch.ones(64, device=device.type)
        job.train(2)
        saving = save_alone(keeper)
        dist.all_reduce(metric)
        device.run_into(hazard, metric)
        job.train(1)
        assert_saved(saving, twin(2))


def peers_run_on_behind_another_group(device):
    """Rank 3 shares no group with rank 0, so it gets well into the next step."""
    with open_job(device, "HSDP") as (keeper, job):
        job.train(2)
        saving = save_alone(keeper)
        device.run_into("pageable copy", job.train(1)[0])
        assert_saved(saving, twin(2))


class Clones:
    def __init__(self, model, device):
        self._weights, self._device = dict(model.named_parameters()), device

    def state_dict(self):
        self._device.delay(0.1)
        clones = {name: weight.detach().clone() for name, weight in self._weights.items()}
        self._device.note_written(clones.values(), self._weights.values())
        return clones

    def load_state_dict(self, state):
        raise AssertionError("nothing is loaded here")


def a_state_dict_clones(device):
    """On a peer that runs on the agent's thread, whose stream is not the trainer's."""
    with device.side_stream(), open_job(device) as (keeper, job):
        keeper.track(clones=Clones(job.model, device))
        job.train(2)
        saving = save_alone(keeper)
        job.train(1)
        assert_saved(saving, twin(2), "clones")


def all_ranks_clamp_after_the_step(device):
    with open_job(device) as (keeper, job):
        job.train(2)
        device.delay(2 * HEAD_START_SECONDS)
        with torch.no_grad():
            device.note_written([weight.clamp_(-0.1, 0.1) for weight in job.model.parameters()])
        saving = save_alone(keeper)
        job.train(1)
        assert_saved(saving, {name: weight.clamp(-0.1, 0.1) for name, weight in twin(2).items()})


def the_step_is_a_graph(device):
    with open_job(device, fused=True, capturable=True) as (keeper, job):
        # A graph keeps the addresses of the gradients.
        job.train(2, keeps_gradients=True)
        replay = device.capture(job.optimizer.step)
        job.train(2, replay, keeps_gradients=True)
        assert keeper.step == 4
        saving = save_alone(keeper)
        job.train(1, replay, keeps_gradients=True)
        assert_saved(saving, twin(4))


def a_lazy_save_overlaps_a_capture(device):
    """Rank 1's capture is open from before the call until the commit."""
    has_begun, checkpoint = Path("capturing"), Path("saved")

    def wait_for_commit():
        has_begun.touch()
        wait_until(checkpoint.exists)

    with open_job(device, config={"checkpoint": {"snapshot": "lazy"}}) as (keeper, job):
        count, saving = torch.zeros(1, device=device.type), None
        count.add_(1)
        job.train(2)
        keeper.mark()
        if dist.get_rank() == 0:
            wait_until(has_begun.exists)
            saving = keeper.save(checkpoint)
        replay = device.capture(lambda: count.add_(1), wait_for_commit)
        replay()
        job.train(1)
        assert count.item() == 2
        assert_saved(saving, twin(2))


def without_the_gate_a_lone_call_is_refused(device):
    with open_job(device, config={"control": {"gate": False}}) as (keeper, job):
        job.train(2)
        if not device.has_streams:
            device.skip("the refusal")
        elif dist.get_rank() == 0:
            assert "control.gate is false" in error_of(save_alone, keeper)
        job.train(1)
        assert_saved(keeper.save("by all"), twin(3))


def all_ranks_call_save_model(device):
    import framework_checks  # late, for the reason that it gives

    framework_checks.all_ranks_call_save_model(device)


def cases(launch):
    if launch.ranks == 1:
        return []
    one_queue = dataclasses.replace(launch, environment=(("CUDA_DEVICE_MAX_CONNECTIONS", "1"),))

    def case(name, function, *arguments, launch=launch, seconds=SECONDS):
        return Case(name, functools.partial(function, *arguments), launch, seconds)

    return [
        case("a copy to pageable memory", a_peer_runs_into, "pageable copy"),
        case("the first load of a kernel", a_peer_runs_into, "kernel load"),
        case("a full launch queue, with the GIL held", a_peer_runs_into, "full queue"),
        case("`empty_cache()` and pinning", a_peer_runs_into, "free"),
        case("a `state_dict()` that clones", a_state_dict_clones),
        case("`clamp_` on all ranks after the step", all_ranks_clamp_after_the_step),
        case("a captured optimizer step", the_step_is_a_graph),
        case("a lazy save beside a capture", a_lazy_save_overlaps_a_capture),
        case("`control.gate = false` refuses a lone call", without_the_gate_a_lone_call_is_refused),
        # These two also import, or start more of NCCL's communicators.
        case("`save_model` on all ranks", all_ranks_call_save_model, seconds=3 * SECONDS),
        case(
            "HSDP",
            peers_run_on_behind_another_group,
            launch=dataclasses.replace(launch, ranks=4),
            seconds=2 * SECONDS,
        ),
        case("`CUDA_DEVICE_MAX_CONNECTIONS=1`", a_peer_runs_into, "kernel load", launch=one_queue),
    ]
