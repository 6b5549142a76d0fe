"""What has moved or changed since the mark: whose value is saved, and when it is an error."""

import pytest
import torch
import torch.distributed as dist

import shardkeep
from ranks import Signal, dawdle, error_of, logged, names_in, run, wait_for_request
from training import Box, Job, Net, assert_same, local, stitch

pytestmark = pytest.mark.races

LAZY = {"checkpoint": {"snapshot": "lazy"}}


def test_a_peer_gives_its_marks_moving_state_though_its_next_forward_has_run():
    forwarded = Signal()

    class Normed(Net):
        def __init__(self):
            super().__init__(dropout=0.5)
            self.norm = torch.nn.BatchNorm1d(5)
            self.register_buffer("large", torch.zeros(50_000))

        def forward(self, x):
            self.large.data.add_(dist.get_rank() + 1)
            return super().forward(self.norm(x))

    def script(rank):
        job = Job("ddp", Normed, broadcast_buffers=False)
        position, shared = Box(batch=0), Box(epoch=0)
        with job.keeper(position=shardkeep.per_rank(position), shared=shared) as keeper:
            for _ in range(2):
                position.state["batch"] += rank + 1
                job.step()
            shared.state["epoch"] = 7 if rank == 0 else None
            at_mark = {name: buffer.clone() for name, buffer in job.bare.named_buffers()}
            stream = torch.get_rng_state()
            if rank == 0:
                forwarded.wait()
                keeper.save()
            position.state["batch"] = -1
            loss = job.loss()
            forwarded.set()
            loss.backward()

            keeper.load()
            assert_same(dict(job.bare.named_buffers()), at_mark)
            assert torch.equal(torch.get_rng_state(), stream)
            assert (position.state, shared.state) == ({"batch": 2 * rank + 2}, {"epoch": 7})
            assert logged == []

    run(2, script)


@pytest.mark.parametrize("callers", [[0], [0, 1]])
def test_a_caller_gives_its_current_stream_and_warns_if_it_is_alone(callers):
    def script(rank):
        job = Job("ddp")
        with job.keeper() as keeper:
            job.step()
            at_mark = torch.get_rng_state()
            torch.rand(3)
            now = torch.get_rng_state()
            if rank in callers:
                keeper.save()
            dist.barrier()
            keeper.load()
        assert torch.equal(torch.get_rng_state(), now if rank in callers else at_mark)
        return logged

    warnings = run(2, script)[0]
    assert len(warnings) == (callers == [0])
    assert all("saved as they were then" in text and "the RNG state" in text for text in warnings)


@pytest.mark.parametrize("write", ["tensor", "data", "sparse", "cast"])
@pytest.mark.parametrize("changer", [0, 1])
def test_sharded_state_that_changed_on_one_rank_is_an_error(changer, write):
    def script(rank):
        job = Job("full_shard", lambda: torch.nn.Sequential(torch.nn.Linear(5, 64)))
        with job.keeper() as keeper:
            job.step()
            job.optimizer.zero_grad()
            weight = job.bare[0].weight
            if rank == changer:
                with torch.no_grad():
                    if write == "tensor":
                        weight.mul_(2)
                    elif write == "data":
                        local(weight).data.mul_(2)
                    elif write == "sparse":
                        local(weight)[7, 3] = 5
                    else:
                        job.model.double()
            calls = (keeper.save, lambda: keeper.state_dict("model"))
            messages = [error_of(call) for call in calls] if rank == 0 else []
            dist.barrier()
        return messages

    for message in run(2, script)[0]:
        assert "on all ranks" in message
        assert write == "cast" or f"on rank {changer} but not on rank {1 - changer}" in message
    assert names_in() == []


def test_a_change_on_all_ranks_is_judged_by_object_not_by_tensor():
    """Rank 1 has no row of the head, and zeros stay zeros on rank 0."""

    def script(rank):
        job = Job("full_shard")
        with torch.no_grad():
            local(job.bare.first.bias).fill_(rank)
        with job.keeper() as keeper:
            for parameter in job.model.parameters():
                local(parameter).data.mul_(2)
            if rank == 0:
                keeper.save()
            dist.barrier()
        return job.held()

    helds = run(2, script)
    assert_same(shardkeep.read("checkpoints"), stitch(helds))


def test_after_a_copying_save_the_caller_may_do_anything():
    def script(rank):
        job = Job("full_shard")
        with job.keeper() as keeper:
            job.step()
            held = job.held()
            if rank == 0:
                keeper.save()
            else:
                wait_for_request()
                dawdle()
            dist.barrier()
            for parameter in job.model.parameters():
                local(parameter).data.zero_()
        return held

    helds = run(2, script)
    assert_same(shardkeep.read("checkpoints"), stitch(helds))


@pytest.mark.parametrize("barrier", [False, True])
def test_weights_that_a_peer_has_swapped_in_and_out_again_are_not_mixed_in(barrier):
    swapped_back = Signal()

    @torch.no_grad()
    def script(rank):
        job = Job("full_shard")
        with job.keeper() as keeper:
            weights = list(job.model.parameters())
            originals = [weight.clone() for weight in weights]
            for weight in weights:
                weight.fill_(7)
            message = None
            if rank == 0 and barrier:
                keeper.save()
            elif rank == 0:
                swapped_back.wait()
                message = error_of(keeper.save)
            if barrier:
                dist.barrier()
            for weight, original in zip(weights, originals, strict=True):
                weight.copy_(original)
            swapped_back.set()
        return message

    message = run(2, script)[0]
    if barrier:
        assert all((tensor == 7).all() for tensor in shardkeep.read("checkpoints").values())
    else:
        assert "on rank 1 more often than on rank 0" in message
        assert names_in() == []


def test_a_lazy_caller_that_does_not_leave_its_shards_alone_is_told():
    changed = Signal()

    def script(rank):
        job = Job("full_shard")
        with job.keeper(LAZY) as keeper:
            if rank == 1:
                changed.wait()
            saving = keeper.save()
            for parameter in job.model.parameters():
                local(parameter).data.zero_()
            changed.set()
            return error_of(saving.wait)

    assert all("changed while it was being copied" in text for text in run(2, script))


@pytest.mark.parametrize("edits", [False, True])
def test_a_lazy_caller_that_edits_its_replicated_weights_is_warned(edits):
    changed = Signal()

    def script(rank):
        job = Job("ddp")
        with job.keeper(LAZY) as keeper:
            if rank == 1:
                return changed.wait()
            saving = keeper.save()
            for parameter in job.model.parameters() if edits else ():
                parameter.data.mul_(0.9)
            changed.set()
        saving.wait()
        return ["'model' changed during the lazy copy" in one for one in logged]

    assert run(2, script)[0] == [True] * edits


def test_a_peers_buffers_that_were_the_callers_at_the_mark_follow_it():
    def script(rank):
        job = Job("ddp")
        average = torch.optim.swa_utils.AveragedModel(job.bare)
        with job.keeper(average=average) as keeper:
            for _ in range(keeper.load(), 5):
                job.steps = keeper.step
                job.step()
                average.update_parameters(job.bare)
                if rank == 0 and keeper.step == 3:
                    keeper.save()
        assert logged == []
        return average.state_dict()

    unbroken = run(2, script)
    for resumed in run(2, script):
        assert_same(resumed, unbroken[0])
