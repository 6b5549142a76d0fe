"""Optimizers that are more than `state` and `step()`, and scripts that drive them in other ways."""

import functools

import pytest
import pytorch_optimizer
import torch
import torch.distributed as dist
from torch import nn

import engines
import sharded
import shardkeep
from frameworks import Wide, make_accelerator
from own_optimizers import Delegating, sharing
from ranks import error_of, logged, run
from training import Job, Net, assert_near, assert_same, seeded, stitch, twin, under, wrap


class Listing(Delegating):
    def state_dict(self):
        return [part.state_dict() for part in self.parts]

    def load_state_dict(self, states):
        for part, state in zip(self.parts, states, strict=True):
            part.load_state_dict(state)


def lookahead(parameters, lr):
    optimizer = pytorch_optimizer.Lookahead(torch.optim.AdamW(parameters, lr), k=2)

    @torch.no_grad()
    def update(group):  # its own has an operator that DTensor lacks
        for weight in group["params"]:
            slow = optimizer.state[weight]["slow_params"]
            slow.copy_(weight.lerp_(slow, 0.5))

    optimizer.update = update
    return optimizer


def go_on(strategy, kind, last):
    def script(rank):
        job = Job(strategy, optimizer=kind)
        with job.keeper() as keeper:
            job.steps = keeper.load()
            job.train(last - job.steps)
            if rank == 0:
                keeper.save()
            return job.held()

    return script


@pytest.mark.parametrize("kind", [Delegating, Listing, lookahead])
def test_state_that_only_its_state_dict_gives_moves_between_layouts(kind):
    for ranks, strategy, last in ((2, "ddp", 1), (2, "full_shard", 3), (3, "full_shard", 5)):
        run(ranks, go_on(strategy, kind, last))
    weights = under("model", stitch(run(1, go_on("local", kind, 7))))
    assert_near(weights, under("model", twin(7, kind)))


def test_such_state_of_flat_slices_loads_only_on_their_layout():
    def train(steps, strategy="full_shard"):
        def script(rank):
            with shardkeep.Keeper({"strategy": {"name": strategy}}) as keeper:
                model = keeper.shard(seeded(sharded.Net), [sharded.Block])
                optimizer = Delegating(model.parameters(), 0.05)
                keeper.track(model=model, optimizer=optimizer)
                try:
                    first = keeper.load()
                except shardkeep.Error as error:
                    return str(error)
                for step in range(first, steps):
                    sharded.loss_of(model, step).backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    if (step, rank) == (1, 0):
                        keeper.save()
                return keeper.state_dict("model")

        return script

    unbroken = run(2, train(4))[0]
    assert_same(run(2, train(4))[0], unbroken)
    assert all("only on the layout that saved it" in text for text in run(3, train(4)))


def test_loading_code_of_its_own_sees_the_stored_state_and_casts_none():
    class Counting(torch.optim.AdamW):
        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.steps = int(state["state"][0]["step"])

    job, fresh = Job("local", optimizer=Counting), Job("local", optimizer=Counting)
    with job.keeper() as keeper:
        job.train(2)
        for state in job.optimizer.state.values():
            state["exp_avg"] = state["exp_avg"].double() / 3
        keeper.save()
    with fresh.keeper() as keeper:
        keeper.load()
    assert fresh.optimizer.steps == 2
    assert_same(stitch([fresh.held()]), stitch([job.held()]))


@pytest.mark.parametrize("dtypes", [[torch.float32] * 2, [torch.float32, torch.float64]])
def test_state_keeps_its_dtype_while_its_weight_does(dtypes):
    def make():
        weights = nn.ParameterList(torch.ones(3, dtype=dtype) for dtype in dtypes)
        return {"model": weights, "optimizer": torch.optim.AdamW(weights)}

    saved, fresh = make(), make()
    for weight in saved["model"]:
        saved["optimizer"].state[weight]["exp_avg"] = torch.ones(3, dtype=torch.bfloat16)
    with shardkeep.Keeper() as keeper:
        keeper.track(**saved)
        keeper.save()
        keeper.track(**fresh)
        keeper.load()
    assert [one["exp_avg"].dtype for one in fresh["optimizer"].state.values()] == [
        torch.bfloat16
    ] * 2


def test_state_follows_weights_that_were_cast_for_the_save():
    job, fresh = Job("local"), Job("local", lambda: Net().bfloat16())
    with job.keeper() as keeper:
        job.step()
        job.optimizer.zero_grad()
        job.bare.bfloat16()
        keeper.save()
    with fresh.keeper() as keeper:
        keeper.load()
    assert {one["exp_avg"].dtype for one in fresh.optimizer.state.values()} == {torch.bfloat16}


def test_a_model_that_accelerate_has_widened_under_fsdp1_resumes_exactly():
    def train(resumes):
        def script(_):
            accelerator = make_accelerator("fsdp1 full_shard", mixed_precision="bf16")
            model = seeded(Wide).bfloat16()
            model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
            for step in range(2):
                if resumes and step == 0:
                    accelerator.load_state("saved")
                    continue
                accelerator.backward(model(torch.ones(2, 5).bfloat16()).square().mean())
                optimizer.step()
                optimizer.zero_grad()
                if step == 0:
                    accelerator.save_state("saved")
            return accelerator.get_state_dict(model)

        return run(2, script)[0]

    unbroken = train(False)
    assert_same(train(True), unbroken)


def test_a_learning_rate_in_a_tensor_and_a_shared_count_are_loaded_as_they_were():
    def make():
        model = seeded(Net)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), torch.tensor(0.5))}

    saved, fresh, count = make(), make(), torch.tensor(3)
    saved["optimizer"].param_groups[0]["lr"].fill_(0.25)
    for weight in saved["model"].parameters():
        saved["optimizer"].state[weight]["count"] = count
    rate = fresh["optimizer"].param_groups[0]["lr"]
    with shardkeep.Keeper() as keeper:
        keeper.track(**saved)
        keeper.save()
        keeper.track(**fresh)
        keeper.load()
    assert fresh["optimizer"].param_groups[0]["lr"] is rate
    assert rate == 0.25
    assert len({id(state["count"]) for state in fresh["optimizer"].state.values()}) == 1


@pytest.mark.parametrize("strategy", ["local", "full_shard"])
def test_a_group_that_was_added_in_training_is_added_by_the_load(strategy):
    def script(_):
        def make(seed):
            job = Job(strategy, lambda: frozen_first(Net()), seed)
            job.optimizer = torch.optim.AdamW(p for p in job.bare.parameters() if p.requires_grad)
            return job

        job, fresh = make(0), make(1)
        with job.keeper() as keeper:
            later = [one.requires_grad_() for one in job.bare.first.parameters()]
            job.optimizer.add_param_group({"params": later, "lr": 0.2})
            job.train(2)
            keeper.save()
        with fresh.keeper() as keeper:
            fresh.steps = keeper.load()
        assert not logged
        assert fresh.train(2) == job.train(2)
        assert_same(stitch([fresh.held()]), stitch([job.held()]))

    def frozen_first(model):
        model.first.requires_grad_(False)
        return model

    run(1 if strategy == "local" else 2, script)


@pytest.mark.parametrize("strategy", ["local", "ddp"])
def test_an_added_group_has_names_if_the_others_do_and_is_not_one_that_ddp_ignores(strategy):
    def script(_):
        def make():
            model = seeded(Net)
            model.first.requires_grad_(False)
            optimizer = torch.optim.SGD(model.second.named_parameters("second"))
            return {"model": wrap(model, strategy), "optimizer": optimizer}, model.first

        (saved, first), (fresh, _) = make(), make()
        later = first.requires_grad_().named_parameters("first")
        saved["optimizer"].add_param_group({"params": later})
        saved["optimizer"].state[first.bias]["count"] = 1
        with shardkeep.Keeper() as keeper:
            keeper.track(**saved)
            keeper.save()
            keeper.track(**fresh)
            if strategy == "ddp":
                assert "add the groups that the saving job had added" in error_of(keeper.load)
                return
            keeper.load()
        assert fresh["optimizer"].state_dict() == saved["optimizer"].state_dict()

    run(1 if strategy == "local" else 2, script)


def test_a_wrapper_still_shares_its_inner_optimizers_groups_and_state_after_a_load():
    job, fresh = Job("local", optimizer=sharing), Job("local", optimizer=sharing, seed=1)
    with job.keeper() as keeper:
        job.step()
        keeper.save()
    with fresh.keeper() as keeper:
        fresh.steps = keeper.load()
    for one in (job, fresh):
        one.optimizer.param_groups[0]["lr"] = 0.5
        one.train(2)
    assert_same(stitch([fresh.held()]), stitch([job.held()]))


def test_a_count_beside_the_parameters_state_does_not_bind_it_to_its_layout():
    def madgrad(parameters, lr):
        optimizer = torch.optim.AdamW(parameters, lr)
        optimizer.state["k"] = torch.tensor([7 if dist.get_world_size() == 2 else 0])
        return optimizer

    def script(_):
        job = engines.Job("fsdp1 full_shard", optimizer=madgrad)
        with job.keeper() as keeper:
            keeper.load()
            job.step()
            keeper.save()
        return job.optimizer.state["k"].item()

    assert run(2, script) + run(3, script) == [7] * 5


def test_a_sharpness_aware_step_in_two_calls_counts_as_one():
    def sam(parameters, lr):
        return pytorch_optimizer.SAM(parameters, torch.optim.AdamW, lr=lr)

    def script(rank):
        job = Job("ddp", optimizer=sam)
        with job.keeper({"checkpoint": {"snapshot": "lazy"}}) as keeper:
            first = keeper.load()
            for job.steps in range(first, 4):
                job.backward()
                job.optimizer.first_step(zero_grad=True)
                job.backward()
                job.optimizer.second_step(zero_grad=True)
                if (job.steps, rank) == (1, 0):
                    keeper.save()
        assert "first_step" not in vars(job.optimizer)
        return first, under("model", stitch([job.held()]))

    (_, unbroken), (first, resumed) = run(2, script)[0], run(2, script)[0]
    assert first == 2
    assert_same(resumed, unbroken)


def test_a_schedule_free_optimizer_moves_no_weight_under_a_lazy_save():
    def script(rank):
        model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))
        optimizer = pytorch_optimizer.ScheduleFreeAdamW(model.parameters())
        with shardkeep.Keeper({"checkpoint": {"snapshot": "lazy"}}) as keeper:
            keeper.track(model=model, optimizer=optimizer)
            for _ in range(4):
                model(torch.randn(2, 512)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                optimizer.eval()
                averages = {key: one.clone() for key, one in model.state_dict().items()}
                saving = keeper.save()
                optimizer.train()
                assert_same(under("model", shardkeep.read(saving.wait())), averages)
        assert "train" not in vars(optimizer)

    run(1, script)


def test_training_that_no_step_has_shown_is_warned_of(caplog):
    job = Job("local")
    with job.keeper() as keeper:
        nn.init.zeros_(job.bare.head.weight)
        keeper.save()
        assert not caplog.messages
        job.backward()
        for weight in job.bare.parameters():
            weight.data -= weight.grad
            weight.grad = None
        keeper.save("by hand")
    assert "the weights of 'optimizer' have changed although its step() has not run" in caplog.text


def test_an_optimizer_whose_weights_an_engine_has_replaced_is_warned_of():
    def script(_):
        job = Job("full_shard")
        job.optimizer = torch.optim.AdamW(seeded(Net).parameters())
        with job.keeper():
            job.train(2)
        return logged

    for (warning,) in run(2, script):
        assert "'optimizer' holds none of the weights of 'model'" in warning


def test_a_wrapper_that_is_no_optimizer_resumes_under_fsdp2():
    class Wrapper:
        def __init__(self, inner):
            self.inner = inner
            self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict

    def rank_main(rank, resumes):
        model = torch.distributed.fsdp.fully_shard(seeded(lambda: nn.Linear(3, 5), int(resumes)))
        wrapper = Wrapper(torch.optim.Adam(model.parameters(), 0.1))

        def step():
            model(torch.ones(3) + rank).square().sum().backward()
            wrapper.inner.step()
            wrapper.inner.zero_grad()

        with shardkeep.Keeper() as keeper:
            keeper.track(model=model, optimizer=wrapper)
            if resumes:
                keeper.load()
            else:
                step()
                keeper.save()
            step()
            return keeper.state_dict("model")

    unbroken, resumed = (run(2, lambda rank, r=r: rank_main(rank, r))[0] for r in (False, True))
    assert_same(resumed, unbroken)


class WithoutInit(Delegating):
    def __init__(self, parameters, lr):
        first, *rest = parameters
        self.parts = torch.optim.RMSprop([first], lr), torch.optim.AdamW(rest, lr)
        self.param_groups = [part.param_groups[0] for part in self.parts]

    def zero_grad(self):
        for part in self.parts:
            part.zero_grad()


def test_one_that_leaves_out_torchs_constructor_is_counted_and_resumed():
    script = functools.partial(engines.train_on_from, engine="local", optimizer=WithoutInit)
    assert run(1, lambda _: script(0)) == run(1, lambda _: script(3))
