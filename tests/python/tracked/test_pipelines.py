"""Stages of a pipeline, which each rank tracks under one name."""

import shutil

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed import pipelining
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import shardkeep
from ages import averaged, marking, since
from ranks import error_of, launch, logged, manifest_of, run
from training import assert_near, assert_same, resume_and_shrink, seeded, under

LAYERS = 8
MICROBATCHES = 4
# With the stages that a rank has.
SCHEDULES = {
    "ScheduleGPipe": 1,
    "Schedule1F1B": 1,
    "ScheduleInterleaved1F1B": 2,
    "ScheduleInterleavedZeroBubble": 2,
    "ScheduleZBVZeroBubble": 2,
}
NEEDS_V = since("torch", "2.11", "V schedule on Gloo, where a rank cannot send to itself")


class Tower(nn.Module):
    """A stage is what is left of it, as in torchtitan."""

    def __init__(self, norm=nn.LayerNorm):
        super().__init__()
        self.embed = nn.Embedding(11, 6)
        blocks = (nn.Sequential(nn.Linear(6, 6), norm(6), nn.Tanh()) for _ in range(LAYERS))
        self.layers = nn.ModuleDict({str(number): one for number, one in enumerate(blocks)})
        self.head = nn.Linear(6, 11, bias=False)

    def forward(self, x):
        for module in filter(None, (self.embed, *self.layers.values(), self.head)):
            x = module(x)
        return x


def cut(model, index, count):
    for number in range(LAYERS):
        if number * count // LAYERS != index:
            del model.layers[str(number)]
    model.embed = model.embed if index == 0 else None
    model.head = model.head if index == count - 1 else None
    return model


def optimizer_for(model):
    groups = [[p for p in model.parameters() if (p.dim() > 1) == decays] for decays in (1, 0)]
    options = [{"params": groups[0]}, {"params": groups[1], "weight_decay": 0.0, "lr": 0.005}]
    optimizer = torch.optim.AdamW(options, 0.01, eps=1e-3)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)


def batch(step):
    return torch.randint(11, (2 * MICROBATCHES,), generator=torch.Generator().manual_seed(step))


def examples(index, count):
    """A stage's input and output. Without them it makes a trial pass, which breaks DDP."""
    given = torch.zeros(2, 6, requires_grad=True) if index else batch(0)[:2]
    return given, torch.zeros(2, 11 if index == count - 1 else 6, requires_grad=True)


class Pipeline:
    """With no schedule it is the whole model, in one process."""

    def __init__(self, schedule=None, seed=0, make=Tower, group=None, wrap=lambda one: one):
        self.schedule, self.stages = None, []
        if schedule:
            rank, ranks = dist.get_rank(group), dist.get_world_size(group)
            count = ranks * SCHEDULES[schedule]
            indices = [rank, count - 1 - rank] if "ZBV" in schedule else range(rank, count, ranks)
            self.parts = [wrap(cut(seeded(make, seed), index, count)) for index in indices]
            self.stages = [
                pipelining.PipelineStage(
                    part, index, count, "cpu", *examples(index, count), group=group
                )
                for part, index in zip(self.parts, indices, strict=True)
            ]
            given = self.stages if len(indices) > 1 else self.stages[0]
            kind = getattr(pipelining, schedule)
            self.schedule = kind(
                given, MICROBATCHES, averaged(nn.functional.cross_entropy, MICROBATCHES)
            )
        else:
            self.parts = [seeded(make, seed)]
        self.optimizers, self.schedulers = map(
            list, zip(*map(optimizer_for, self.parts), strict=True)
        )

    def keeper(self, model=None, config=None):
        objects = model or self.parts, self.optimizers, self.schedulers
        model, optimizer, scheduler = (one[0] if len(one) == 1 else one for one in objects)
        keeper = shardkeep.Keeper(config)
        keeper.track(model=model, optimizer=optimizer, scheduler=scheduler)
        return keeper

    def step(self, number, before_step=lambda: None):
        x = batch(number)
        if self.schedule:
            has_first, has_last = (
                any(getattr(s, one) for s in self.stages) for one in ("is_first", "is_last")
            )
            self.schedule.step(*[x] * has_first, target=x if has_last else None)
        else:
            nn.functional.cross_entropy(self.parts[0](x), x).backward()
        before_step()
        for optimizer, scheduler in zip(self.optimizers, self.schedulers, strict=True):
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

    def weights(self):
        return {k: t.clone() for part in self.parts for k, t in part.state_dict().items()}


def merged(dicts):
    return {key: value for one in dicts for key, value in one.items()}


def twin_after(steps, make=Tower):
    job = Pipeline(make=make)
    for step in range(steps):
        job.step(step)
    return job


def resume(schedule, checkpoint, last, **options):
    def script(rank):
        job = Pipeline(schedule, seed=1, **options)
        with job.keeper() as keeper:
            for step in range(keeper.load(checkpoint), last):
                job.step(step)
        return job.weights()

    return script


@pytest.mark.parametrize("schedule", marking(SCHEDULES, NEEDS_V, "ScheduleZBVZeroBubble"))
def test_each_stage_in_turn_saves_alone_and_any_of_those_resumes_exactly(schedule):
    ranks = 4 // SCHEDULES[schedule]

    def script(rank):
        job, seen = Pipeline(schedule), []
        with job.keeper(job.stages if rank % 2 else None) as keeper:
            for step in range(ranks + 2):
                job.step(step)
                seen.append(job.weights())
                if rank == step:
                    keeper.save()
        assert not logged
        return seen

    seen = [merged(one) for one in zip(*run(ranks, script), strict=True)]
    for step in range(1, ranks + 1):
        assert_same(
            under("model", shardkeep.read(f"checkpoints/checkpoint-{step}")), seen[step - 1]
        )
    assert_near(seen[-1], twin_after(ranks + 2).weights())
    assert_same(merged(run(ranks, resume(schedule, "checkpoints", ranks + 2))), seen[-1])
    assert_near(run(1, resume(None, "checkpoints", ranks + 2))[0], seen[-1])


def test_any_stage_gathers_the_whole_model_and_its_optimizer():
    def script(rank):
        job = Pipeline("ScheduleInterleaved1F1B")
        with job.keeper() as keeper:
            job.step(0)
            if rank == 1:
                copy, state = keeper.gather("model"), keeper.state_dict("optimizer")
                head = keeper.state_dict("model", keys="embed.*")
                keeper.export("model", "out")
            job.step(1)
        return (type(copy), copy(batch(0)).detach(), state, head) if rank == 1 else None

    kind, output, state, embedding = run(2, script)[1]
    twin = twin_after(1)
    model, expected = twin.parts[0], twin.optimizers[0]
    assert kind is Tower
    assert_near(output, model(batch(0)))
    assert_near(embedding, {"embed.weight": model.embed.weight})
    assert_near(state["state"], {k: expected.state[p] for k, p in model.named_parameters()})
    for group, own in zip(state["param_groups"], expected.param_groups, strict=True):
        assert (len(group["params"]), group["lr"]) == (len(own["params"]), own["lr"])
    assert_near(load_file("out/model.safetensors"), model.state_dict())


def test_one_process_resumes_as_a_pipeline_with_each_groups_options():
    def save(rank):
        job = Pipeline()
        with job.keeper() as keeper:
            job.step(0)
            keeper.save()

    run(1, save)
    resumed = merged(run(2, resume("ScheduleInterleaved1F1B", "checkpoints", 3)))
    assert_near(resumed, twin_after(3).weights())


@pytest.mark.parametrize("snapshot", ["copy", "lazy"])
def test_replicas_of_a_stage_under_ddp_get_their_own_buffers_back(snapshot):
    def make():
        return Tower(nn.BatchNorm1d)

    def script(first, last):
        def rank_main(rank):
            mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "pp"))
            options = {"process_group": mesh["dp"].get_group(), "broadcast_buffers": False}
            job = Pipeline(
                "ScheduleGPipe",
                first,
                make,
                mesh["pp"].get_group(),
                lambda part: DistributedDataParallel(part, **options),
            )
            with job.keeper(config={"checkpoint": {"snapshot": snapshot}}) as keeper:
                assert keeper.load() == first
                for step in range(first, last):
                    job.step(step + 100 * mesh["dp"].get_local_rank())
                    if (rank, keeper.step) == (1, 2):
                        keeper.save()
            return job.weights()

        return rank_main

    unbroken = run(4, script(0, 4))
    key = "module.layers.0.1.running_mean"
    assert not torch.equal(unbroken[0][key], unbroken[2][key])
    for resumed, expected in zip(run(4, script(2, 4)), unbroken, strict=True):
        assert_same(resumed, expected)


def by_hand(part, number):
    """A step of a schedule that a script has written with send() and recv()."""
    rank, last, x = dist.get_rank(), dist.get_world_size() - 1, batch(number)
    given = x if rank == 0 else torch.empty(len(x), 6)
    if rank > 0:
        dist.recv(given, rank - 1)
    output = part(given.requires_grad_(rank > 0))
    if rank == last:
        nn.functional.cross_entropy(output, x).backward()
    else:
        dist.send(output.detach(), rank + 1)
        dist.recv(gradient := torch.empty_like(output), rank + 1)
        output.backward(gradient)
    if rank > 0:
        dist.send(given.grad, rank - 1)


def test_a_lone_save_finds_the_others_in_sends_and_receives_of_the_scripts_own():
    def script(rank):
        part = cut(seeded(Tower), rank, 4)
        optimizer, scheduler = optimizer_for(part)
        with shardkeep.Keeper() as keeper:
            keeper.track(model=part, optimizer=optimizer)
            for step in range(5):
                if rank == step:
                    keeper.save().wait()
                by_hand(part, step)
                optimizer.step(), scheduler.step(), optimizer.zero_grad()

    run(4, script)
    for step in range(4):
        saved = under("model", shardkeep.read(f"checkpoints/checkpoint-{step}"))
        assert_near(saved, twin_after(step).weights())


def numbered_from_0(rank):
    part = cut(seeded(Tower), rank, 2)
    names = {str(own): f"{number}" for own, number in enumerate(part.layers)}
    part.layers = nn.ModuleDict(dict(zip(names, part.layers.values(), strict=True)))
    return part, {f"layers.{own}": f"layers.{number}" for own, number in names.items()}


def test_stages_that_number_their_layers_from_0_are_refused_by_a_step_and_by_a_save():
    def script(rank):
        part, _ = numbered_from_0(rank)
        optimizer, _ = optimizer_for(part)
        with shardkeep.Keeper() as keeper:
            keeper.track(model=part, optimizer=optimizer)
            of_save = error_of(keeper.save)
            by_hand(part, 0)
            dist.barrier()
            return of_save, error_of(optimizer.step)

    for error in (error for errors in run(2, script) for error in errors):
        assert "rank 0 and rank 1 both hold " in error
        assert "layers.0.0." in error
        assert "give their global names with stage()" in error
    with pytest.raises(shardkeep.NoCheckpointError):
        shardkeep.read("checkpoints")


def test_such_stages_are_saved_loaded_and_gathered_under_the_names_that_they_are_given():
    def script(rank):
        part, names = numbered_from_0(rank)
        optimizer, scheduler = optimizer_for(part)
        with shardkeep.Keeper() as keeper:
            keeper.track(
                model=shardkeep.stage(part, names), optimizer=optimizer, scheduler=scheduler
            )
            step = keeper.load()
            by_hand(part, step)
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
            keeper.save().wait()
            return keeper.gather("model")(batch(0)).detach()

    for steps in (1, 2):
        outputs, twin = run(2, script), twin_after(steps)
        assert_near(under("model", shardkeep.read("checkpoints")), twin.weights())
        assert_near(outputs, [twin.parts[0](batch(0))] * 2)


def tied_tower():
    model = Tower()
    model.head.weight = model.embed.weight
    return model


@pytest.mark.parametrize("syncs", [True, False])
def test_a_weight_that_is_tied_across_stages_is_stored_once_unless_it_has_come_apart(syncs):
    def script(rank):
        job = Pipeline("Schedule1F1B", make=tied_tower)
        tied = (job.parts[0].head or job.parts[0].embed).weight
        stage = shardkeep.stage(job.stages[0], tied={"head.weight": "embed.weight"})
        with job.keeper([stage]) as keeper:
            job.step(keeper.load(), lambda: syncs and dist.all_reduce(tied.grad))
            keeper.save().wait()

    if not syncs:
        errors = [outcome.error for outcome in launch(2, script)]
        assert all("both hold model/embed.weight, with different values" in one for one in errors)
        return
    run(2, script)
    run(2, script)
    manifest = manifest_of("checkpoints/checkpoint-2")
    assert manifest["aliases"] == [{"name": "model/head.weight", "target": "model/embed.weight"}]
    assert not [one for one in manifest["tensors"] if "head" in one["name"]]
    resumed = run(1, resume(None, "checkpoints", 3, make=tied_tower))[0]
    assert_near(resumed, twin_after(3, tied_tower).weights())


def test_a_load_that_leaves_a_stage_out_is_refused_on_all_ranks():
    def script(rank):
        with shardkeep.Keeper() as keeper:
            keeper.track(model=seeded(Tower))
            keeper.save().wait()
            keeper.track(model=cut(seeded(Tower), rank, 4))
            return error_of(keeper.load)

    assert all("Only in the checkpoint: head.weight, layers.4" in one for one in run(2, script))


def test_a_swap_on_the_saving_stage_alone_is_refused():
    def script(rank):
        job = Pipeline("ScheduleGPipe")
        with job.keeper() as keeper:
            job.step(0)
            if rank == 0:
                job.parts[0].embed.weight.detach().mul_(2)
                error = error_of(keeper.save)
            job.step(1)
        return error if rank == 0 else None

    assert "changed since the last step on rank 0 but not on rank 1" in run(2, script)[0]


def test_names_for_modules_that_the_stage_lacks_and_a_list_of_others_are_refused():
    with shardkeep.Keeper() as keeper:
        stage = shardkeep.stage(Tower(), {"layer.0": "layers.4"})
        assert "names for layer.0, which this stage" in error_of(keeper.track, model=stage)
        assert "is a list, which may have only" in error_of(keeper.track, model=[Tower(), 1])
    assert "takes a module or a PipelineStage" in error_of(shardkeep.stage, "layers")


def scheduled_by_layer(cuts, last, as_tensors=False):
    """Each of a rank's `cuts` has the layers of a stage. Each layer has a group of its own."""

    def script(rank):
        layers = seeded(lambda: {str(n): nn.Linear(2, 2) for n in range(5)})
        parts = [nn.ModuleDict({n: layers[n] for n in own}) for own in cuts[rank]]
        rate = torch.tensor if as_tensors else float
        optimizers = [
            torch.optim.SGD(
                [{"params": m.parameters(), "lr": rate(0.01 + int(n) / 64)} for n, m in p.items()]
            )
            for p in parts
        ]
        schedulers = [torch.optim.lr_scheduler.LambdaLR(o, lambda s: 0.9**s) for o in optimizers]
        objects = {"model": parts, "optimizer": optimizers, "scheduler": schedulers}
        with shardkeep.Keeper() as keeper:
            keeper.track(**{k: one if len(one) > 1 else one[0] for k, one in objects.items()})
            for _ in range(keeper.load(), last):
                for part, optimizer, scheduler in zip(*objects.values(), strict=True):
                    sum(one.square().sum() for one in part.parameters()).backward()
                    optimizer.step(), scheduler.step(), optimizer.zero_grad()
            keeper.save().wait()
        return {key: one for part in parts for key, one in part.state_dict().items()}

    return merged(run(len(cuts), script))


@pytest.mark.parametrize("as_tensors", [False, True])
def test_a_schedule_by_group_follows_its_weights_wherever_the_stages_are_cut(as_tensors):
    ring = [
        [["01"], ["234"]],
        [["012"], ["34"]],
        [["0", "34"], ["1", "2"]],
        [["01234"]],
        [["0", "4"], ["12", "3"]],
        [["01"], ["2"], ["34"]],
    ]
    for number, cuts in enumerate(ring, 1):
        weights = scheduled_by_layer(cuts, 2 * number, as_tensors)
    shutil.rmtree("checkpoints")
    assert_same(weights, scheduled_by_layer([["01234"]], 2 * len(ring), as_tensors))


@pytest.mark.parametrize("rate", [float, torch.tensor])
def test_stages_at_other_learning_rates_do_not_load_into_one_group(rate):
    def script(rank):
        part = cut(seeded(Tower), rank, 2)
        with shardkeep.Keeper() as keeper:
            keeper.track(model=part, optimizer=torch.optim.SGD(part.parameters(), rate(rank + 0.5)))
            keeper.save().wait()

    run(2, script)
    with shardkeep.Keeper() as keeper:
        keeper.track(model=(whole := Tower()), optimizer=torch.optim.SGD(whole.parameters()))
        assert "were saved with different options" in error_of(keeper.load)


@pytest.mark.parametrize("is_tracked_first", [False, True])
def test_stages_with_the_very_same_names_are_no_replicas(is_tracked_first):
    def script(rank):
        part = seeded(lambda: nn.Linear(2, 2), rank)
        stages = [] if is_tracked_first else [pipelining.PipelineStage(part, rank, 2, "cpu")]
        with shardkeep.Keeper() as keeper:
            keeper.track(model=part)
            stages = stages or [pipelining.PipelineStage(part, rank, 2, "cpu")]
            return error_of(keeper.save)

    assert all("give their global names with stage()" in one for one in run(2, script))


@pytest.mark.parametrize("stages", [1, 2])
def test_zero_redundancy_over_some_ranks_resumes_in_one_process(stages):
    def script(last):
        def rank_main(rank):
            model, kind, options = seeded(Tower), torch.optim.AdamW, {}
            if dist.get_world_size() > 1:
                group = dist.init_device_mesh("cpu", (2, 2)).get_group(1)
                model = cut(model, rank // 2, 2) if stages > 1 else model
                options = {"optimizer_class": kind, "process_group": group}
                kind = ZeroRedundancyOptimizer
            optimizer = kind(list(model.parameters()), lr=0.01, **options)
            resume_and_shrink(model, optimizer, last)

        return rank_main

    for last, ranks in enumerate([4, 4, 1, 4], 1):
        run(ranks, script(last))
    resumed = shardkeep.read("checkpoints")
    shutil.rmtree("checkpoints")
    run(1, script(4))
    assert_same(resumed, shardkeep.read("checkpoints"))
