"""What differs on a GPU, through the stand-in driver: a gate that is off, and CUDA graphs."""

import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import frameworks
import shardkeep
import stand_in
from native import needs_stand_in
from ranks import dawdle, error_of, names_in, run
from shardkeep._runtime import graphs
from training import Job, assert_near, twin

pytestmark = [needs_stand_in, pytest.mark.races]


def gate_off(snapshot):
    return {"control": {"gate": False}, "checkpoint": {"snapshot": snapshot}}


@pytest.mark.parametrize("snapshot", ["copy", "lazy"])
@pytest.mark.parametrize("marks", [False, True])
def test_with_the_gate_off_a_lone_call_is_refused_and_one_on_all_ranks_works(marks, snapshot):
    def script(rank):
        job, messages = Job("full_shard"), []
        with job.keeper(gate_off(snapshot)) as keeper:
            for call in (keeper.save, lambda: keeper.state_dict("model")):
                job.step()
                keeper.mark() if marks else None
                messages += [error_of(call)] if rank == 0 else []
            job.step()
            keeper.mark() if marks else None
            dawdle() if rank == 1 else None
            keeper.save()
            job.step()
        return messages

    # A hazard that holds Python's lock would only keep the peer from logging the refusal.
    for message in run(2, script, place=stand_in.gpus(hazard="kernel load"))[0]:
        assert "rank 1 went on without making this call" in message
        assert "control.gate is false" in message
    assert names_in() == ["checkpoint-3"]
    assert_near(shardkeep.read("checkpoints"), twin(3))


def test_with_the_gate_off_a_lone_save_works_once_the_others_are_closing():
    def script(rank):
        job = Job("full_shard")
        with job.keeper(gate_off("copy")) as keeper:
            job.step()
            if rank == 0:
                keeper.save()

    run(2, script, place=stand_in.gpus())
    assert_near(shardkeep.read("checkpoints"), twin(1))


def test_with_the_gate_off_all_ranks_can_call_what_only_the_first_writes():
    def script(_):
        script = frameworks.Script("fsdp2")
        script.step()
        script.accelerator.save_model(script.model, "model")
        script.step()

    Path("shardkeep.toml").write_text("control.gate = false")
    run(2, script, place=stand_in.gpus())
    assert_near(load_file("model/model.safetensors"), frameworks.twin(1).state_dict())


def test_training_does_not_wait_for_a_thread_that_uses_its_groups_other_backend():
    """As with DCP's async_save on a group of Gloo and NCCL."""

    def script(rank):
        world = dist.group.WORLD
        spare = dist.ProcessGroupGloo(
            dist.PrefixStore("spare", dist.distributed_c10d._get_process_group_store(world)),
            rank,
            2,
        )
        world._register_backend(torch.device("cuda"), dist.ProcessGroup.BackendType.CUSTOM, spare)
        job, works = Job("ddp"), []
        with job.keeper():
            writer = threading.Thread(target=lambda: works.append(spare.allreduce(torch.ones(1))))
            if rank == 0:
                writer.start()
                writer.join()
            job.train(2)
            if rank == 1:
                writer.start()
                writer.join()
            works[0].wait()

    run(2, script, place=stand_in.gpus())


class Graph:
    """Stands for torch.cuda.CUDAGraph. Its replay does a job's step with no hook of torch's."""

    def __init__(self, job):
        self.job = job

    def capture_begin(self):
        pass

    def capture_end(self):
        pass

    def replay(self):
        job, backend = self.job, dist.group.WORLD._get_backend(torch.device("cpu"))
        job.optimizer.zero_grad()
        x = torch.randn(6, 5, generator=torch.Generator().manual_seed(job.steps))
        x = x.chunk(2)[dist.get_rank()]
        (job.bare(x) - x.sum(1, keepdim=True)).square().mean().backward()
        for parameter in job.bare.parameters():
            type(backend).allreduce.__wrapped__(backend, parameter.grad.div_(2)).wait()
        job.optimizer.param_groups[0]["capturable"] = False  # which the CPU refuses
        type(job.optimizer).step.__wrapped__(job.optimizer)
        stand_in._declare_step(job.optimizer)
        job.steps += 1

    def capture(self):
        self.capture_begin()
        with stand_in.capturing():
            self.job.optimizer.zero_grad()
            for _ in self.job.bare.parameters():
                dist.all_reduce(torch.zeros(1))
            self.job.optimizer.step()  # which has no gradients, and so changes nothing
        self.capture_end()


def job_with_graphs():
    torch.cuda.CUDAGraph = Graph
    graphs.install_patches.cache_clear()
    stand_in.set_hazard(None)
    return Job("local")


def test_the_replay_of_a_captured_step_counts_as_a_step_and_stops_at_the_gate():
    def script(rank):
        job = job_with_graphs()
        with job.keeper() as keeper:
            graph = Graph(job)
            graph.capture()
            assert keeper.step == 0
            for _ in range(3):
                graph.replay()
                if rank == 0:
                    dawdle()
                    keeper.save()
            dist.barrier()
            return keeper.step

    assert run(2, script, place=stand_in.gpus()) == [3, 3]
    for step in (1, 2, 3):
        assert_near(shardkeep.read(f"checkpoints/checkpoint-{step}"), twin(step))


def test_a_step_that_was_captured_before_the_keeper_was_made_ends_at_the_mark():
    def script(_):
        job = job_with_graphs()
        graph = Graph(job)
        graph.capture()
        with job.keeper() as keeper:
            for step in (1, 2):
                job.optimizer.param_groups[0]["capturable"] = True
                graph.replay()
                keeper.mark()
                assert keeper.step == step
            keeper.save()

    run(2, script, place=stand_in.gpus())
    assert names_in() == ["checkpoint-2"]
    assert_near(shardkeep.read("checkpoints"), twin(2))
