"""On every engine, marks and later saves go by what was found before, and never by stale facts."""

import contextlib
import gc
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import sharded
import shardkeep
from engines import Job, Wide
from ranks import error_of, run
from shardkeep._core.description import Description
from shardkeep._core.spans import Spans
from training import assert_same, local

SHARDING = [
    "zero",
    "fsdp2 full_shard",
    "fsdp1 full_shard",
    "fsdp1 full_shard flat",
    "deepspeed 1",
    "deepspeed 2 bf16",
    "deepspeed 3 bf16",
    "own zero 2",
    "own full_shard",
]
ENGINES = ["ddp", "deepspeed 0", "own ddp", *SHARDING]


class Counting(torch.optim.Optimizer):
    """Counts steps in an int, as DeepSpeed's own optimizers do."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for weight in (one for group in self.param_groups for one in group["params"]):
            state = self.state[weight]
            if weight.grad is not None:
                state["step"] = state.get("step", 1000) + 1
                moment = state.setdefault("exp_avg", torch.zeros_like(weight))
                weight.sub_(moment.lerp_(weight.grad, 0.1), alpha=0.05)


@contextlib.contextmanager
def tracked(engine, **options):
    config = sharded.config_for(engine.removeprefix("own ")) if "own" in engine else None
    with shardkeep.Keeper(config) as keeper:
        job = Job("local" if config else engine, **options)
        if config:
            keeper.shard(job.model, [nn.Linear])
        keeper.track(model=job.model, optimizer=job.optimizer)
        yield job, keeper


def state_of(keeper):
    return keeper._registry.objects["optimizer"].stateful.state


def count_calls(owner, name):
    """In a rank's own process, so nothing needs undoing."""
    calls, original = [], getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: calls.append(args) or original(*args, **kwargs))
    return calls


def save(keeper, path, callers=(0, 1)):
    if dist.get_rank() in callers:
        keeper.save(path).wait()
    dist.barrier()


def assert_same_checkpoints(first, second):
    assert_same(shardkeep.read(first), shardkeep.read(second))


@pytest.mark.parametrize("engine", ENGINES)
def test_later_steps_walk_no_tensors_and_later_saves_describe_none(engine):
    def script(_):
        with tracked(engine) as (job, keeper):
            job.train(2)
            walks = count_calls(Spans, "of")
            job.train(2)
            assert walks == []
            pieces = count_calls(Description, "add_piece")
            for callers in ([0, 1], [0]):
                for round_ in range(2):
                    pieces.clear()
                    job.step()
                    save(keeper, f"{len(callers)} {round_}", callers)
                assert [name for _, name, *_ in pieces if not name.startswith("@")] == []
            keeper.track(model=job.model, optimizer=job.optimizer)
            save(keeper, "afresh")
            assert pieces != []

    run(2, script)
    assert_same_checkpoints("1 1", "afresh")


@pytest.mark.parametrize("engine", ["ddp", "fsdp2 full_shard"])
def test_a_load_in_place_keeps_the_descriptions(engine):
    def script(_):
        with tracked(engine) as (job, keeper):
            job.train(2)
            save(keeper, "before")
            job.step()
            keeper.load("before")
            pieces = count_calls(Description, "add_piece")
            save(keeper, "after")
            assert [name for _, name, *_ in pieces if not name.startswith("@")] == []

    run(2, script)
    assert_same_checkpoints("before", "after")


def replace_state(job, keeper):
    for state in state_of(keeper).values():
        state["exp_avg"] = state["exp_avg"] + 1


def give_state_new_data(job, keeper):
    for state in state_of(keeper).values():
        shard = getattr(state["exp_avg_sq"], "_local_tensor", state["exp_avg_sq"])
        shard.data = shard + 1


def move_weights(job, keeper):
    """Those of the engines that let a script do so."""
    for weight in job.model.parameters():
        if hasattr(weight, "ds_tensor"):
            old, weight.ds_tensor = weight.ds_tensor, weight.ds_tensor + 1
            vars(weight.ds_tensor).update(vars(old))
        elif hasattr(weight, "_local_shard"):
            weight.data = weight._local_shard = weight._local_shard + 1
        elif hasattr(weight, "_local_tensor"):
            weight._local_tensor = weight._local_tensor.detach() + 1
        elif job.words[0] in ("fsdp1", "zero"):
            weight.data = weight.data + 1


def add_buffer(job, keeper):
    job.bare.register_buffer("more", torch.ones(2))


@pytest.mark.parametrize("engine", SHARDING)
def test_a_save_after_a_change_equals_that_of_a_keeper_that_knew_nothing(engine):
    changes = replace_state, give_state_new_data, move_weights, add_buffer

    def script(_):
        with tracked(engine) as (job, keeper):
            job.train(2)
            for change in changes:
                for callers in ([0], [1]):
                    save(keeper, "before", callers)
                change(job, keeper)
                keeper.mark()
                for callers in ([0], [1]):
                    save(keeper, f"{change.__name__} {callers}", callers)
                with shardkeep.Keeper() as other:
                    other.track(model=job.model, optimizer=job.optimizer)
                    save(other, change.__name__)

    run(2, script)
    for change in changes:
        for callers in ([0], [1]):
            assert_same_checkpoints(f"{change.__name__} {callers}", change.__name__)


@pytest.mark.parametrize("engine", ["ddp", "fsdp2 full_shard", "fsdp1 full_shard", "deepspeed 3"])
def test_steps_that_are_counted_in_an_int_are_saved_as_they_are_now(engine):
    def script(_):
        with tracked(engine, optimizer=Counting) as (job, keeper):
            job.step()
            save(keeper, "first")
            job.step()
            pieces, walks = count_calls(Description, "add_piece"), count_calls(Spans, "of")
            job.step()
            counts = {state["step"] for state in state_of(keeper).values() if state}
            save(keeper, "second")
            assert (walks, [name for _, name, *_ in pieces if name[0] != "@"]) == ([], [])
            job.step()
            keeper.load("second")
            assert {state["step"] for state in state_of(keeper).values() if state} == counts

    run(2, script)


@pytest.mark.parametrize("engine", SHARDING)
def test_an_edit_on_one_rank_is_refused_only_if_it_came_after_the_last_step(engine):
    def script(rank):
        def edit():
            if rank == 1:
                moment = max((local(s["exp_avg"]) for s in state_of(keeper).values()), key=len)
                moment.add_(1)

        with tracked(engine) as (job, keeper):
            job.train(3)
            edit()
            job.step()
            save(keeper, "before", [0])
            replace_state(job, keeper)
            job.step()
            save(keeper, "replaced", [0])
            job.step()
            edit()
            message = error_of(keeper.save, "after") if rank == 0 else None
            dist.barrier()
        return message

    assert "on rank 1 but not on rank 0" in run(2, script)[0]
    assert not Path("after").exists()


def test_marks_follow_the_parameters_that_fsdp2_has_taken_over():
    def script(rank):
        with tracked("fsdp2 full_shard") as (job, keeper):
            job.train(2)
            job.optimizer.zero_grad()
            old = list(job.model.parameters())
            state = {key: tensor + 1 for key, tensor in job.model.state_dict().items()}
            job.model.load_state_dict(state, assign=True)
            job.optimizer.param_groups[0]["params"] = list(job.model.parameters())
            assert old[0] is not job.bare.first.weight
            job.optimizer.state.clear()
            keeper.mark()
            if rank == 1:
                local(job.bare.first.weight).data.add_(1)
            message = error_of(keeper.save) if rank == 0 else None
            dist.barrier()
        return message

    assert "on rank 1 but not on rank 0" in run(2, script)[0]


def test_a_save_follows_a_parameter_that_fsdp1_takes_over_in_its_next_forward():
    def script(_):
        with tracked("fsdp1 full_shard") as (job, keeper):
            job.train(2)
            layer, parameters = job.bare.second.module, job.optimizer.param_groups[0]["params"]
            old, layer.weight = layer.weight, nn.Parameter(layer.weight.detach() + 1)
            save(keeper, "before")
            parameters[:] = [layer.weight if one is old else one for one in parameters]
            del job.optimizer.state[old]
            job.step()
            save(keeper, "after")
            keeper.track(model=job.model, optimizer=job.optimizer)
            save(keeper, "afresh")

    run(2, script)
    assert_same_checkpoints("after", "afresh")


def test_a_mark_reads_no_state_that_has_been_offloaded_or_dropped():
    def script(_):
        with tracked("fsdp2 full_shard") as (job, keeper):
            job.train(2)
            for state in job.optimizer.state.values():
                local(state["exp_avg"]).untyped_storage().resize_(0)
            keeper.mark()
            job.optimizer.state.clear()
            keeper.mark()
            job.step()
            save(keeper, "anew")

    run(2, script)


class Deep(Wide):
    """Has too many parameters for a step to note all of their gradients."""

    def __init__(self):
        super().__init__()
        self.more = nn.Sequential(*(nn.Linear(5, 5) for _ in range(20)))

    def forward(self, x):
        return super().forward(x + self.more(x))


@pytest.mark.parametrize("engine", ["ddp", "fsdp2 full_shard", "fsdp1 full_shard"])
def test_mid_accumulation_is_seen_in_a_model_of_many_parameters(engine):
    def script(_):
        with tracked(engine, make=Deep) as (job, keeper):
            job.train(3)
            job.loss()
            keeper.save("uncleared").wait()
            for clear in (int, job.optimizer.zero_grad):
                clear()
                job.loss().backward()
                assert "the middle of gradient accumulation" in error_of(keeper.save)
            job.optimizer.zero_grad(set_to_none=False)
            keeper.save("cleared").wait()

    run(2, script)


def test_a_gradient_of_any_one_parameter_counts_if_it_is_new():
    with tracked("local", make=Deep) as (job, keeper):
        job.train(2)
        for weight in job.model.parameters():
            job.step()
            job.optimizer.zero_grad()
            weight.sum().backward()
            assert "the middle of gradient accumulation" in error_of(keeper.save)
        for kept in range(0, 46, 5):
            job.step()
            for index, weight in enumerate(job.model.parameters()):
                weight.grad = weight.grad if index == kept else None
            keeper.save("partly cleared").wait()


@pytest.mark.parametrize("engine", ["fsdp2 full_shard", "fsdp1 full_shard", "deepspeed 3"])
def test_a_whole_copy_is_placed_where_the_engine_computes_and_not_where_it_offloads_to(engine):
    def script(_):
        with tracked(engine) as (job, keeper):
            job.step()
            whole, elsewhere = keeper._wholes["model"], torch.device("meta")
            for weight in whole.tracked.structure.weights.values():
                if engine.startswith("fsdp2"):
                    weight._managed.device = elsewhere
                elif engine.startswith("fsdp1"):
                    weight._unit.compute_device = elsewhere
                else:
                    weight._parameter = Placeholder(weight._parameter, elsewhere)
            running = whole.for_running(job.bare).root
            kept = whole.private_copy(to_run=False)
            whole.show({"head.bias": torch.ones(1)})
            placed = [*running.parameters(), whole.private["head.bias"]]
            assert {weight.device for weight in placed} == {elsewhere}
            assert all(weight.is_cpu for weight in kept.parameters())

    run(2, script)


class Placeholder:
    """A parameter of ZeRO stage 3 that is on another device than its shard."""

    def __init__(self, parameter, device):
        self._parameter, self.device = parameter, device

    def __getattr__(self, name):
        return getattr(self._parameter, name)


def test_the_whole_weights_of_a_sampling_loop_are_freed_when_the_live_model_runs():
    def script(rank):
        with tracked("fsdp2 full_shard") as (job, keeper):
            job.step()
            gc.disable()
            if rank == 0:
                copy = keeper._wholes["model"].for_running(job.bare).root
                copy.forward = copy.forward  # as Accelerate's wrapper makes a cycle
                memory = weakref.ref(copy.first.weight.untyped_storage())
                del copy
            dist.barrier()
            assert rank == 1 or memory() is not None
            job.loss()
            assert rank == 1 or memory() is None

    run(2, script)
