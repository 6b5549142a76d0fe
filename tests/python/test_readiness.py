"""When a peer may be read: each test forces the interleaving that a rule guards against."""

import pytest
import torch
import torch.distributed as dist

import shardkeep
from ranks import Signal, dawdle, error_of, logged, names_in, run, wait_for_request
from training import Box, Ema, Job, Net, assert_near, assert_same, local, stitch, twin, under

LAZY = {"checkpoint": {"snapshot": "lazy"}}


def check_ema(helds):
    saved = shardkeep.read("checkpoints")
    assert_same(under("ema", saved), under("ema", stitch(helds)))
    expected = {
        name: (t + twin(1)[f"model/{name}"]) / 2 for name, t in under("model", twin(0)).items()
    }
    assert_near(under("ema", saved), expected)


@pytest.mark.parametrize("then", ["forward", "barrier", "close"])
@pytest.mark.parametrize("in_place", [True, False])
def test_an_inferred_mark_is_too_early_for_a_slow_peers_ema(in_place, then):
    def script(rank):
        job = Job("full_shard")
        ema = Ema(job.model, in_place)
        with job.keeper(ema=ema) as keeper:
            job.step()
            if rank == 1:
                wait_for_request()
                dawdle()
            ema.update()
            held = ema.held()
            if rank == 0:
                keeper.save()
            {"forward": job.step, "barrier": dist.barrier, "close": keeper.close}[then]()
        return held

    check_ema(run(2, script))


def test_a_collective_that_the_caller_has_entered_too_is_no_sign():
    def script(rank):
        job = Job("full_shard")
        ema = Ema(job.model)
        with job.keeper(ema=ema) as keeper:
            job.step()
            dist.all_reduce(torch.ones(1))
            if rank == 1:
                wait_for_request()
                dawdle()
            ema.update()
            if rank == 0:
                keeper.save()
            dist.barrier()
        return ema.held()

    check_ema(run(2, script))


@pytest.mark.parametrize("traffic", ["send", "monitored_barrier"])
def test_point_to_point_traffic_is_no_sign(traffic):
    """Gloo counts both more often on rank 0 than on the caller."""

    def script(rank):
        job = Job("full_shard")
        ema = Ema(job.model)
        with job.keeper(ema=ema) as keeper:
            job.step()
            if traffic == "monitored_barrier":
                dist.monitored_barrier()
            elif rank < 2:
                (dist.recv if rank == 0 else dist.send)(torch.ones(1), 1 - rank)
            if rank == 0:
                wait_for_request()
                dawdle()
            ema.update()
            if rank == 2:
                keeper.save()
            dist.barrier()
        return ema.held()

    check_ema(run(3, script))


def test_counts_are_compared_since_the_mark():
    """Rank 1's count is higher from before, by traffic that Shardkeep never saw."""

    def script(rank):
        if rank > 0:
            backend = dist.group.WORLD._get_backend(torch.device("cpu"))
            (backend.send if rank == 1 else backend.recv)([torch.ones(1)], 3 - rank, 0).wait()
        job = Job("full_shard")
        ema = Ema(job.model)
        with job.keeper(ema=ema) as keeper:
            job.step()
            if rank == 1:
                wait_for_request()
                dawdle()
            ema.update()
            if rank == 0:
                keeper.save()
            dist.barrier()
        return ema.held()

    check_ema(run(3, script))


def test_readiness_passes_along_a_chain_of_groups():
    """Rank 2 shares no group with the caller. It waits for rank 1, which waits for the caller."""

    def script(rank):
        groups = [dist.new_group([0, 1]), dist.new_group([1, 2])]
        job = Job("full_shard")
        with job.keeper({"control": {"timeout": 20}}) as keeper:
            job.step()
            if rank == 0:
                keeper.save()
            for group, members in zip(groups, ([0, 1], [1, 2]), strict=True):
                if rank in members:
                    dist.barrier(group)

    run(3, script)
    assert_near(shardkeep.read("checkpoints"), twin(1))


def test_a_peer_at_the_callers_explicit_mark_is_ready():
    saved = Signal()

    def script(rank):
        job = Job("full_shard")
        ema = Ema(job.model)
        with job.keeper(ema=ema) as keeper:
            job.step()
            if rank == 1:
                wait_for_request()
                dawdle()
            ema.update()
            keeper.mark()
            if rank == 0:
                keeper.save().wait()
                saved.set()
            saved.wait()
        return ema.held()

    check_ema(run(2, script))


def test_an_explicit_mark_that_the_caller_has_left_behind_is_too_early():
    def script(rank):
        job = Job("full_shard")
        ema = Ema(job.model)
        with job.keeper(ema=ema) as keeper:
            job.step()
            keeper.mark()
            if rank == 1:
                wait_for_request()
                dawdle()
            ema.update()
            if rank == 0:
                keeper.save()
            dist.barrier()
        return ema.held()

    check_ema(run(2, script))


def test_a_peer_that_has_marked_again_gives_the_callers_mark():
    marked = Signal()

    def script(rank):
        job = Job("full_shard")
        ema, position = Ema(job.model), Box(batch=torch.tensor(1))
        with job.keeper(ema=ema, position=shardkeep.per_rank(position)) as keeper:
            job.step()
            ema.update()
            if rank == 0:
                marked.wait()
                keeper.save()
            position.state["batch"] += 1
            keeper.mark()
            marked.set()
            dist.barrier()
        return ema.held()

    check_ema(run(2, script))
    assert shardkeep.read("checkpoints", rank=1)["position/batch"] == 1


def test_the_fence_holds_a_peer_until_its_pieces_are_copied():
    """The peer's next step needs nothing from the caller, so only the fence can hold it."""

    def script(rank):
        job = Job("full_shard")
        with job.keeper(LAZY) as keeper:
            job.step()
            held = job.held()
            keeper.save() if rank == 0 else wait_for_request()
            job.optimizer.step()
        return held

    helds = run(2, script)
    assert_same(shardkeep.read("checkpoints"), stitch(helds))


def test_a_peer_that_has_begun_a_step_that_the_caller_has_not_is_an_error():
    stepped = Signal()

    def script(rank):
        first, second = Job("full_shard"), Job("full_shard")
        with first.keeper(other=second.model, other_optimizer=second.optimizer) as keeper:
            second.backward()
            first.step()
            message = None
            if rank == 0:
                stepped.wait()
                message = error_of(keeper.save)
            second.optimizer.step()
            stepped.set()
            dist.barrier()
            if rank == 0:
                keeper.save("after")
        return message

    assert "rank 1 has begun an optimizer step that the caller" in run(2, script)[0]
    assert names_in(".") == ["after"]


def test_a_peer_in_its_closure_has_not_begun_its_step():
    entered = Signal()

    def script(rank):
        job = Job("full_shard")

        def closure():
            entered.set()
            job.optimizer.zero_grad()
            return job.backward()

        with job.keeper() as keeper:
            job.step()
            if rank == 0:
                entered.wait()
                keeper.save()
            job.optimizer.step(closure)
            assert keeper.step == 2

    run(2, script)
    assert_near(shardkeep.read("checkpoints"), twin(1))


def test_a_step_that_the_scaler_skips_has_a_mark_and_a_name():
    def script(rank):
        job = Job("ddp")
        scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
        with job.keeper(scaler=scaler) as keeper:
            for overflow in (1.0, float("inf"), 1.0):
                job.optimizer.zero_grad()
                scaler.scale(job.loss() * overflow).backward()
                scaler.step(job.optimizer)
                scaler.update()
                if rank == 0:
                    keeper.save()

    run(2, script)
    assert names_in() == ["checkpoint-1", "checkpoint-2", "checkpoint-3"]
    assert_same(
        shardkeep.read("checkpoints/checkpoint-2"), shardkeep.read("checkpoints/checkpoint-1")
    )


def test_a_subclass_that_calls_its_parents_step_counts_one():
    class Child(torch.optim.SGD):
        def step(self):
            return super().step()

    Job("local", optimizer=torch.optim.SGD)  # from then on torch runs the hooks for the parent too
    job = Job("local", optimizer=Child)
    with job.keeper() as keeper:
        job.train(2)
        assert keeper.step == 2


def test_a_save_from_within_a_step_is_refused():
    job = Job("local")
    with job.keeper() as keeper:
        messages = []
        job.optimizer.register_step_pre_hook(lambda *_: messages.append(error_of(keeper.save)))
        job.step()
    assert "an optimizer step has begun" in messages[0]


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
    assert all("those of the mark" in text and "'@random'" in text for text in warnings)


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


def test_an_object_that_holds_an_fsdp_module_is_read_without_resharding_it():
    class Teacher:
        def __init__(self, module):
            self.module = module

        def state_dict(self):
            return {"weights": self.module.state_dict()}

        def load_state_dict(self, state):
            self.module.load_state_dict(state["weights"])

    def script(rank):
        job, teacher = Job("full_shard"), Job("shard_grad_op", seed=5)
        held = teacher.held()
        with job.keeper(teacher=Teacher(teacher.model)) as keeper:
            job.step()
            with torch.no_grad():
                before = teacher.loss()
                if rank == 0:
                    keeper.save()
                dist.barrier()
                assert type(teacher.bare.first.weight) is torch.nn.Parameter
                keeper.load()
                assert teacher.loss() == before
        return held

    helds = run(2, script)
    saved = shardkeep.read("checkpoints")
    assert_same(under("teacher/weights", saved), under("model", stitch(helds)))


def test_a_lazy_save_returns_before_a_slow_peer_is_ready():
    returned = Signal()

    def script(rank):
        job = Job("full_shard")
        ema = Ema(job.model)
        with job.keeper(LAZY, ema=ema) as keeper:
            job.step()
            if rank == 1:
                returned.wait()
            ema.update()
            if rank == 0:
                saving = keeper.save()
                dawdle()
                assert not saving.done()
                returned.set()
            job.step()
        return ema.held()

    check_ema(run(2, script))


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


def test_a_gather_after_collectives_does_not_read_a_peer_at_its_old_explicit_mark():
    def script(rank):
        job = Job("full_shard")
        with job.keeper() as keeper:
            keeper.mark()
            job.backward()
            if rank == 1:
                wait_for_request()
                dawdle()
            whole = keeper.state_dict("model")
            job.optimizer.step()
        return whole

    for whole in run(2, script):
        assert_same(whole, under("model", twin(0)))
