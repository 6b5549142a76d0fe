"""State that is taken for the same on all ranks, and is not."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardkeep
from ages import since
from engines import Job as EngineJob
from engines import Wide
from ranks import error_of, logged, names_in, run
from training import Job, Net, assert_same, batch, seeded, under, wrap


def backward(model, step):
    model(batch(step, "ddp")).square().mean().backward()


def test_stages_under_one_name_are_saved_whole_by_any_rank():
    def script(rank):
        with shardkeep.Keeper() as keeper:
            keeper.track(model=nn.ModuleDict({f"layer{rank}": nn.Linear(3, 3, bias=False)}))
            if rank == 1:
                keeper.save()

    run(2, script)
    assert sorted(shardkeep.read("checkpoints")) == ["model/layer0.weight", "model/layer1.weight"]


DIFFERENCES = {
    "shapes": (lambda rank: nn.Linear(5, 2 + rank), "rank 0 and rank 1 differ at bias"),
    "values": (lambda rank: seeded(Net, rank), "rank 0 and rank 1 differ at first.bias"),
}


@pytest.mark.parametrize("kind", DIFFERENCES)
def test_weights_that_differ_are_refused_on_all_ranks_before_the_first_step(kind):
    make, cause = DIFFERENCES[kind]

    def script(rank):
        model = make(rank)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model, optimizer=optimizer)
            dist.barrier()
            return error_of(optimizer.step), keeper.step

    for error, step in run(2, script):
        assert cause.replace("0", "1") in error or cause in error
        assert step == 0


@since("torch", "2.7", "ignored_params for fully_shard()")
def test_the_one_weight_that_fsdp_ignores_and_nobody_averages_is_named_despite_a_warm_up():
    def script(rank):
        model = seeded()
        model = wrap(model, "full_shard", ignored_params={model.head.weight})
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model, optimizer=optimizer)
            for step, rate in enumerate([0, 0.1, 0.1]):
                optimizer.param_groups[0]["lr"] = rate
                backward(model, step)
                optimizer.step()
            return error_of(optimizer.step)

    assert all("differ at head.weight" in error for error in run(2, script))


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize("is_added", [False, True])
def test_a_layer_that_is_unfrozen_long_after_ddp_wrapped_it_is_refused_at_once(kind, is_added):
    def script(rank):
        bare = seeded()
        bare.head.requires_grad_(False)
        model = wrap(bare, "ddp")
        optimizer = kind([p for p in model.parameters() if p.requires_grad or not is_added], 0.01)
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model, optimizer=optimizer)
            for step in range(21):
                if step == 18 and rank == 0:
                    assert not optimizer.state[bare.head.weight]  # which makes an empty entry
                if step == 20:
                    bare.head.requires_grad_(True)
                    if is_added:
                        optimizer.add_param_group({"params": list(bare.head.parameters())})
                backward(model, step)
                optimizer.step()
            return error_of(optimizer.step)

    assert all("differ at head." in error for error in run(2, script))


@pytest.mark.parametrize("edit", ["changed", "swapped"])
def test_a_weight_that_differs_in_a_few_rows_is_refused(edit):
    def script(rank):
        model = seeded(lambda: nn.Embedding(1000, 24))
        rows = model.weight.detach()
        if rank == 1:
            rows[[123, 321]] = rows[[321, 123 if edit == "swapped" else 321]]
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model, optimizer=optimizer)
            dist.barrier()
            return error_of(optimizer.step)

    assert all("differ at weight" in error for error in run(2, script))


@pytest.mark.parametrize("way", ["averaged after each step", "switched off"])
def test_ranks_may_step_apart(way):
    def script(rank):
        model = seeded()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with shardkeep.Keeper({"checkpoint": {"check_replicas": way != "switched off"}}) as keeper:
            keeper.track(model=model, optimizer=optimizer)
            for step in range(4):
                backward(model, step)
                optimizer.step()
                for weight in model.parameters() if way != "switched off" else ():
                    dist.all_reduce(weight.data.div_(2))
            optimizer.zero_grad()
            if rank == 0:
                keeper.save()
        return model.state_dict()

    assert_same(run(2, script)[0], under("model", shardkeep.read("checkpoints")))


def test_an_average_that_only_rank_zero_updates_and_swaps_in_is_no_difference():
    def script(rank):
        job, average = Job("ddp"), seeded(Net, rank)
        with job.keeper(average=average) as keeper:
            for _ in range(4):
                job.step()
                if rank == 0:
                    trained = {key: one.clone() for key, one in job.bare.state_dict().items()}
                    job.bare.load_state_dict(average.state_dict())
                    keeper.save()
                    job.bare.load_state_dict(trained)
        return logged

    assert run(2, script) == [[], []]


@pytest.mark.parametrize("strategy", ["ddp", "full_shard"])
def test_an_optimizer_that_only_one_rank_tracks_is_noticed_at_its_first_step(strategy):
    def script(rank):
        job = Job(strategy)
        with shardkeep.Keeper() as keeper:
            keeper.track(model=job.model, **{"optimizer": job.optimizer} if rank == 0 else {})
            if rank == 0 and strategy == "full_shard":
                return error_of(job.step)
            job.step()
        return logged[0] if logged else None

    assert "'optimizer' is not tracked on rank 1" in run(2, script)[0]


class Remembering(Wide):
    """Keeps what it has seen of its own rank's inputs, through get_extra_state()."""

    def __init__(self):
        super().__init__()
        self.seen = {"peaks": torch.ones(1), "sum": 0.0}

    def forward(self, x):
        peaks = torch.cat([self.seen["peaks"], x.abs().amax()[None]])
        self.seen = {"peaks": peaks, "sum": self.seen["sum"] + x.sum().item()}
        return super().forward(x / peaks.mean() + self.seen["sum"] / 100)

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


class RememberingByHooks(Remembering):
    get_extra_state, set_extra_state = nn.Module.get_extra_state, nn.Module.set_extra_state

    def __init__(self):
        super().__init__()

        def on_save(module, state, prefix, _):
            state[prefix + "seen"] = module.seen

        def on_load(module, state, prefix, *_):
            module.seen = state.pop(prefix + "seen")

        self.register_state_dict_post_hook(on_save)
        self.register_load_state_dict_pre_hook(on_load)


@pytest.mark.parametrize(
    ("engine", "make"),
    [("ddp", Remembering), ("fsdp1 full_shard", Remembering), ("ddp", RememberingByHooks)],
)
def test_extra_state_comes_back_to_the_rank_that_had_it(engine, make):
    def script(rank):
        job, fresh = EngineJob(engine, make), EngineJob(engine, make, seed=1)
        with job.keeper() as keeper:
            job.train(2)
            if rank == 0:
                keeper.save()
            expected = job.train(2)
        with fresh.keeper() as keeper:
            fresh.steps = keeper.load()
            assert fresh.train(2) == expected
        return logged

    assert run(2, script) == [[], []]


def test_frozen_weights_that_differ_are_refused_before_the_first_step():
    def script(rank):
        job = Job("ddp")
        job.bare.second.requires_grad_(False).bias.add_(rank)
        with job.keeper():
            dist.barrier()
            return error_of(job.optimizer.step)

    assert all("differ at second.bias (frozen)" in error for error in run(2, script))


def test_optimizer_state_that_differs_is_refused_though_the_weights_agree():
    def script(rank):
        job = Job("ddp")
        with job.keeper():
            job.step()
            job.optimizer.state[job.bare.head.bias]["residual"] = torch.full([1], rank)
            return error_of(job.step)

    assert all("differ at head.bias/residual" in error for error in run(2, script))


@pytest.mark.parametrize("batches", [(3, 5), (21, 20)])
def test_ranks_save_after_ddps_join_with_uneven_inputs(batches):
    def script(rank):
        model = wrap(seeded(), "ddp")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model, optimizer=optimizer)
            for _ in range(2):
                with model.join():
                    for step in range(batches[rank]):
                        optimizer.zero_grad()
                        backward(model, step)
                        optimizer.step()
                if rank == 0:
                    keeper.save().wait()
            return keeper.step

    assert run(2, script) == [2 * max(batches)] * 2
    assert f"checkpoint-{2 * max(batches)}" in names_in("checkpoints")


@pytest.mark.parametrize("is_tracked", [False, True])
def test_an_optimizer_that_replaces_the_tracked_one_is_noticed(is_tracked):
    def script(_):
        job = Job("local")
        with job.keeper() as keeper:
            job.step()
            torch.optim.SGD(nn.Linear(2, 2).parameters()).step()  # of other weights
            job.optimizer = torch.optim.Adam(job.model.parameters())
            if is_tracked:
                keeper.track(optimizer=job.optimizer)
            job.step()
            job.step()
        return [line.partition(",")[0] for line in logged]

    warning = "a new Adam steps the weights of 'optimizer' but is not tracked"
    assert run(1, script) == [[] if is_tracked else [warning]]


def test_a_group_is_added_again_for_a_weight_that_was_frozen_after_ddp_wrapped_it():
    def script(resumes):
        bare = seeded()
        model = nn.parallel.DistributedDataParallel(bare, find_unused_parameters=True)
        bare.head.requires_grad_(False)
        optimizer = torch.optim.Adam([one for one in bare.parameters() if one.requires_grad])
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model, optimizer=optimizer)
            for step in range(keeper.load("saved") if resumes else 0, 4):
                if step == 1:
                    optimizer.add_param_group({"params": bare.head.requires_grad_().parameters()})
                optimizer.zero_grad()
                backward(model, step)
                optimizer.step()
                if step == 1:
                    keeper.save("saved").wait()
        return bare.state_dict()

    assert_same(run(2, lambda _: script(False))[0], run(2, lambda _: script(True))[0])
