"""When a peer may be read: each test forces the interleaving that a rule guards against."""

import pytest
import torch
import torch.distributed as dist

import shardkeep
from ranks import Signal, dawdle, error_of, names_in, run, wait_for_request
from training import Box, Ema, Job, assert_near, assert_same, stitch, twin, under

pytestmark = pytest.mark.races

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

    assert "rank 1 has begun an optimizer step that the calling rank" in run(2, script)[0]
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
