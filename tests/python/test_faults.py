"""The faults that users report most, one test for each kind. Promise 2 is shown here too."""

import fcntl
import json
import os
import resource
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, load_model
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.utils.data import DataLoader, Sampler

import shardkeep
from ranks import Signal, cli, error_of, launch, logged, names_in, run, wait_until
from training import (
    STRATEGIES,
    Box,
    Job,
    Net,
    assert_near,
    assert_same,
    hold,
    local,
    seeded,
    stitch,
    twin,
    under,
    wrap,
)


class Lora(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(5, 400).requires_grad_(False)
        self.lora_a = nn.Linear(5, 3, bias=False)
        self.lora_b = nn.Linear(3, 400, bias=False)

    def forward(self, x):
        return self.base(x) + self.lora_b(self.lora_a(x))


def test_every_slice_of_an_adapter_comes_back_and_an_empty_filter_is_an_error():
    def script(rank):
        job = Job("full_shard", Lora)
        with job.keeper() as keeper:
            for parameter in job.model.parameters():
                local(parameter).data.fill_(rank)
            if rank == 0:
                keeper.export("model", "adapter", keys="lora_*")
                nothing = error_of(keeper.state_dict, "model", keys=["lora_*", "*.lora_A.*"])
                assert "the pattern '*.lora_A.*' matches no tensor" in nothing
                assert "matches no tensor" in error_of(keeper.export, "model", "none", keys=[])
                return keeper.state_dict("model", keys="lora_*")
        return None

    adapter = run(3, script)[0]
    assert adapter.keys() == {"lora_a.weight", "lora_b.weight"}
    assert adapter["lora_a.weight"].tolist() == [[0] * 5, [1] * 5, [2] * 5]
    assert adapter["lora_b.weight"].tolist() == [[0] * 3] * 134 + [[1] * 3] * 134 + [[2] * 3] * 132
    assert_same(load_file("adapter/model.safetensors"), adapter)
    assert names_in(".") == ["adapter"]


def test_frozen_files_are_linked_while_their_content_is_unchanged():
    def frozen_inodes(step):
        files = sorted(Path(f"checkpoints/checkpoint-{step}").glob("*frozen*"))
        return [file.stat().st_ino for file in files]

    def script(rank):
        job = Job("full_shard", Lora)
        with job.keeper() as keeper:
            for step in range(1, 6):
                dist.barrier()
                if step == 3 and rank == 1:
                    local(job.bare.base.weight).data[-1, -1] += 1
                if step == 4 and rank == 0:
                    with next(Path("checkpoints/checkpoint-3").glob("*00001-frozen*")).open(
                        "r+b"
                    ) as f:
                        f.seek(-1, os.SEEK_END)
                        f.write(b"!")
                job.step()
                if rank == 0:
                    keeper.save().wait()
        return job.held()

    held = stitch(run(2, script))
    inodes = {step: frozen_inodes(step) for step in range(1, 6)}
    assert inodes[1] == inodes[2]
    assert [a == b for a, b in zip(inodes[2], inodes[3], strict=True)] == [True, False]
    assert [a == b for a, b in zip(inodes[3], inodes[4], strict=True)] == [True, False]
    assert inodes[4] == inodes[5]
    for step in range(1, 5):
        shutil.rmtree(f"checkpoints/checkpoint-{step}")
    assert_same(shardkeep.read("checkpoints"), held)


def test_a_link_source_that_the_script_removed_is_written_again():
    job = Job("local", Lora)
    with job.keeper() as keeper:
        shutil.rmtree(keeper.save().wait())
        job.step()
        assert_same(shardkeep.read(keeper.save().wait()), stitch([job.held()]))


@pytest.mark.parametrize("others", ["train", "close", "wait"])
def test_a_load_on_only_some_ranks_names_them(others):
    failed = Signal()

    def script(rank):
        job = Job("ddp")
        with job.keeper({"control": {"timeout": 1 if others == "wait" else 60}}) as keeper:
            message = error_of(keeper.load) if rank < 2 else None
            if rank < 2:
                failed.set()
            if others == "wait":
                failed.wait()
            if others == "train":
                job.step()
        return message

    expected = "ranks 0, 1 called load, but rank 2 went on without it"
    for message in run(3, script)[:2]:
        assert "rank 2 (at step 0" in message if others == "wait" else expected in message


def test_ranks_that_load_different_paths_are_named():
    def script(rank):
        with Job("ddp").keeper() as keeper:
            keeper.save("here").wait()
            return error_of(keeper.load, "elsewhere" if rank else "here")

    for message in run(2, script):
        assert "rank 0 asks for" in message
        assert f"rank 1 for {Path('elsewhere').resolve()}" in message


@pytest.mark.skipif(os.geteuid() != 0, reason="chroot needs root")
@pytest.mark.parametrize("blind", [0, 1])
def test_a_rank_that_cannot_see_the_directory_is_named(blind):
    def script(rank):
        job = Job("full_shard")
        with job.keeper() as keeper:
            keeper.save().wait()
            job.step()
            root = os.open("/", os.O_RDONLY)
            if rank == blind:
                Path("empty").mkdir()
                os.chroot("empty")
            messages = error_of(keeper.load), error_of(keeper.save)
            os.chdir(root)
            os.chroot(".")
            return messages

    for load, save in run(2, script):
        assert ("rank 1 cannot see" if blind else "rank 0 sees no checkpoint") in load
        assert "on rank 1: cannot see" in save
    assert names_in() == ["checkpoint-0"]


class Shuffled(Sampler):
    """A resumable order for one rank."""

    def __init__(self, rank):
        self.rank, self.epoch, self.done = rank, 0, 0

    def __iter__(self):
        order = torch.randperm(10, generator=torch.Generator().manual_seed(self.epoch))
        for index in order[self.rank :: 2][self.done :].tolist():
            self.done += 1
            yield index
        self.epoch, self.done = self.epoch + 1, 0

    def state_dict(self):
        return {"epoch": self.epoch, "done": self.done}

    def load_state_dict(self, state):
        self.epoch, self.done = state["epoch"], state["done"]


def test_the_same_samples_and_draws_follow_three_batches_into_the_second_epoch():
    def script(rank, seed):
        torch.manual_seed(seed)
        job, sampler, seen = Job("full_shard"), Shuffled(rank), []
        extra = torch.Generator().manual_seed(seed + rank)
        with job.keeper(sampler=sampler, extra=extra) as keeper:
            keeper.load()
            while sampler.epoch < 3:
                for sample in DataLoader(range(10), sampler=sampler, generator=torch.Generator()):
                    draws = torch.rand(1 + 3 * rank), torch.rand(1, generator=extra)
                    seen.append((sample.item(), torch.cat(draws).tolist()))
                    job.step()
                    if keeper.step == 8 and rank == 0:
                        keeper.save()
        assert logged == []
        return seen

    unbroken = run(2, lambda rank: script(rank, 0))
    assert run(2, lambda rank: script(rank, 50)) == [seen[8:] for seen in unbroken]


@pytest.mark.parametrize("declared", [True, False])
def test_each_rank_gets_its_own_integer_back(declared):
    """Declared, one rank can save it. Undeclared, it takes all ranks to call."""

    def script(rank, value):
        job, box = Job("ddp"), Box(number=value, tensor=torch.full((rank + 1,), value))
        with job.keeper(box=shardkeep.per_rank(box) if declared else box) as keeper:
            if not keeper.load():
                job.step()
                if rank == 0 or not declared:
                    keeper.save()
        return box.state["number"], box.state["tensor"].tolist(), logged

    run(2, lambda rank: script(rank, 10 + rank))
    assert run(2, lambda rank: script(rank, 0)) == [(10, [10], []), (11, [11, 11], [])]
    on_three = run(3, lambda rank: script(rank, 0))
    assert [number for number, _, _ in on_three] == ([10, 11, 10] if declared else [10, 10, 10])
    assert "saved on 2 ranks and is loaded on 3" in on_three[0][2][0]


class WithMasters(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            master = self.state[weight].setdefault("master", weight.float())
            weight.copy_(master.sub_(weight.grad.float(), alpha=self.param_groups[0]["lr"]))


class Half(Net):
    def __init__(self):
        super().__init__()
        self.bfloat16()

    def forward(self, x):
        return super().forward(x.bfloat16())


@pytest.mark.parametrize("strategy", ["zero", "full_shard"])
def test_no_dtype_drifts_and_masters_follow_loaded_weights(strategy):
    def script(rank):
        job = Job(strategy, Half, optimizer=WithMasters)
        with job.keeper() as keeper:
            job.step()
            saved = job.held()
            keeper.save()
            job.train(2)
            assert keeper.load(only=["model"]) == 3
            job.optimizer.param_groups[0]["lr"] = 0
            job.step()
            after_still_step = job.held()
        fresh = Job(strategy, Half, seed=9, optimizer=WithMasters)
        with fresh.keeper() as keeper:
            keeper.load()
        return saved, after_still_step, fresh.held()

    saved, after_still_step, resumed = map(stitch, zip(*run(2, script), strict=True))
    assert saved["model/head.weight"].dtype == torch.bfloat16
    assert saved["optimizer/head.weight/master"].dtype == torch.float32
    assert_same(under("model", after_still_step), under("model", saved))
    assert_same(resumed, saved)


def test_masters_that_are_the_optimizers_own_parameters_follow_too():
    model = seeded(Half)
    masters = [weight.detach().float().requires_grad_() for weight in model.parameters()]
    with shardkeep.Keeper() as keeper:
        keeper.track(model=seeded(Half, 1))
        keeper.save("other").wait()
        keeper.track(model=model, optimizer=torch.optim.SGD(masters))
        keeper.load("other", only="model")
    for master, weight in zip(masters, seeded(Half, 1).parameters(), strict=True):
        assert torch.equal(master, weight.float())


def test_mixed_precision_saves_the_fp32_shards():
    def script(rank):
        job = Job("full_shard", mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        with job.keeper() as keeper:
            job.step()
            held = job.held()
            if rank == 0:
                keeper.save()
            job.step()
        return held

    held = stitch(run(2, script))
    assert {tensor.dtype for tensor in held.values()} == {torch.float32}
    assert_same(shardkeep.read("checkpoints"), held)


class WithSpare(Net):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(3, 3)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_absent_optimizer_state_stays_absent(strategy):
    options = {"find_unused_parameters": True} if strategy in ("ddp", "zero") else {}

    def script(rank):
        job, fresh = (Job(strategy, WithSpare, seed, **options) for seed in (0, 9))
        with job.keeper() as keeper:
            keeper.save("start")
            job.step()
            held = job.held()
            keeper.save()
            keeper.load("start")
            assert not under("optimizer", job.held())
        steps = []
        fresh.optimizer.register_step_pre_hook(lambda *_: steps.append(1))
        with fresh.keeper() as keeper:
            keeper.load()
        assert steps == []
        return held, fresh.held()

    saved, loaded = map(stitch, zip(*run(2, script), strict=True))
    assert "optimizer/head.bias/exp_avg" in saved
    assert not under("optimizer/spare.weight", shardkeep.read("checkpoints"))
    assert_same(loaded, saved)


@pytest.mark.parametrize("strategy", ["ddp", "full_shard"])
def test_names_are_free_of_wrappers(strategy):
    def script(rank):
        bare = seeded()
        bare.first = checkpoint_wrapper(bare.first)
        bare.second = torch.compile(bare.second, backend="eager")
        model = torch.compile(wrap(bare, strategy), backend="eager")
        optimizer = torch.optim.AdamW(model.parameters())
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model, optimizer=optimizer)
            model(torch.ones(2, 5)).sum().backward()
            optimizer.step()
            if rank == 0:
                keeper.save()

    run(2, script)
    job = Job("local", seed=9)
    with job.keeper() as keeper:
        assert keeper.load() == 1
    assert stitch([job.held()]).keys() == twin(1).keys()
    assert_same(stitch([job.held()]), shardkeep.read("checkpoints"))


@pytest.mark.parametrize("target", [None, "checkpoints/latest"])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_killed_after_its_first_file_costs_only_that_save(victim, target):
    def script(rank, die):
        job = Job("full_shard", Lora)
        with job.keeper() as keeper:
            job.steps = resumed = keeper.load()
            if not resumed:
                job.step()
                first = keeper.save(target).wait()
            held = job.held()
            job.step()
            if not die:
                keeper.save(target).wait()
                return resumed, held, job.held()
            if rank == victim:
                die_on_opening(next(first.glob(f"*-{rank:05}-frozen0.safetensors")))
            return error_of(lambda: keeper.save(target).wait())

    outcomes = launch(2, lambda rank: script(rank, die=True))
    assert outcomes[victim].exit_code == -signal.SIGKILL
    assert f"rank {victim} stopped answering" in outcomes[1 - victim].value
    survivor = shardkeep.read("checkpoints")
    if victim == 0:
        assert list(Path("checkpoints").rglob("_shardkeep*/*-00000-data0.safetensors"))

    resumed, loaded, saved = zip(*run(2, lambda rank: script(rank, die=False)), strict=True)
    assert resumed == (1, 1)
    assert_same(stitch(loaded), survivor)
    assert_same(shardkeep.read("checkpoints"), stitch(saved))
    assert names_in() == (["latest"] if target else ["checkpoint-1", "checkpoint-2"])
    assert not list(Path("checkpoints").rglob("_shardkeep*"))


def die_on_opening(path):
    """A save opens the last one's frozen file, to link it, once it has written its first file."""
    lease = os.open(path, os.O_RDONLY)
    fcntl.fcntl(lease, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lease, fcntl.F_SETLEASE, fcntl.F_WRLCK)


def test_a_new_directory_appears_only_when_whole():
    stop, seen = threading.Event(), {}

    def watch():
        while not stop.is_set():
            for path in Path("checkpoints").glob("checkpoint*"):
                seen.setdefault(path.name, sorted(os.listdir(path)))

    job = Job("local", lambda: nn.Linear(5, 100_000))
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        with job.keeper() as keeper:
            for _ in range(10):
                job.step()
                keeper.save()
        wait_until(lambda: len(seen) == 10)
    finally:
        stop.set()
        watcher.join()
    assert seen == {name: names_in(f"checkpoints/{name}") for name in names_in()}


def test_a_save_over_a_checkpoint_leaves_the_files_of_others_alone():
    Path("out/notes").mkdir(parents=True)
    foreign = ["model.safetensors", "notes/a.txt", "shardkeep-mine.safetensors"]
    for name in foreign:
        Path("out", name).write_text(name)
    job = Job("local")
    with job.keeper() as keeper:
        for _ in range(2):
            job.step()
            keeper.save("out")
    assert_same(shardkeep.read("out"), twin(2))
    assert all(Path("out", name).read_text() == name for name in foreign)
    listed = [file["name"] for file in json.loads(Path("out/shardkeep.json").read_text())["files"]]
    assert names_in("out") == sorted([*listed, *foreign[::2], "notes", "shardkeep.json"])


def test_retention_goes_by_commit_and_spares_other_names():
    Path("checkpoints/checkpoint-5").mkdir(parents=True)
    Path("checkpoints/checkpoint-5/pytorch_model.bin").touch()
    names = ["best", "checkpoint-2000", "checkpoint_800", "checkpoint-900", "checkpoint-1000"]
    for name in names:
        job = Job("local")
        with job.keeper({"checkpoint": {"keep": 2}}) as keeper:
            job.train(names.index(name))
            keeper.save(f"checkpoints/{name}")
        for path in Path("checkpoints").rglob("*"):
            os.utime(path, (1, 1))
    assert names_in() == ["best", "checkpoint-1000", "checkpoint-5", "checkpoint-900"]
    with Job("local").keeper() as keeper:
        assert keeper.load() == 4


def peak_growth(action):
    """How far the resident set rose above its size at the start, in MiB."""

    def kibibytes(field):
        lines = Path("/proc/self/status").read_text().splitlines()
        return int(next(line for line in lines if line.startswith(field)).split()[1])

    Path("/proc/self/clear_refs").write_text("5")
    before = kibibytes("VmRSS")
    action()
    return (kibibytes("VmHWM") - before) / 1024


def test_a_rank_needs_its_own_shard_and_a_bounded_buffer():
    """The state is 576 MiB, or 288 on each rank."""

    def script(rank):
        model = wrap(nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(3))), "full_shard")
        optimizer = torch.optim.AdamW(model.parameters())
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        with shardkeep.Keeper({"checkpoint": {"pool_mib": 8}}) as keeper:
            keeper.track(model=model, optimizer=optimizer)
            before = local(model[2].weight).sum()
            growth = [peak_growth(lambda: keeper.save().wait())]
            local(model[2].weight).data.zero_()
            growth.append(peak_growth(keeper.load))
            assert local(model[2].weight).sum() == before
        return growth

    for growth in run(2, script):
        assert max(growth) < 48


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.one_row = nn.Parameter(torch.randn(1, 5))
        self.empty = nn.Parameter(torch.randn(0, 5), requires_grad=False)
        self.register_buffer("scalar", torch.randn(()))

    def forward(self, x):
        return x @ self.one_row.T + self.scalar


@pytest.mark.parametrize("source", ["zero", "full_shard"])
def test_a_scalar_an_empty_tensor_and_one_row_on_other_rank_counts(source):
    def script(rank, strategy, seed):
        job = Job(strategy, Odd, seed)
        with job.keeper() as keeper:
            if not keeper.load():
                job.step()
                keeper.save()
        return job.held() | hold({"model/scalar": job.bare.scalar})

    saved = stitch(run(2, lambda rank: script(rank, source, 0)))
    assert_same(shardkeep.read("checkpoints"), saved)
    assert saved["model/empty"].shape == (0, 5)
    for ranks in (3, 1):
        assert_same(stitch(run(ranks, lambda rank: script(rank, "full_shard", 9))), saved)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 5)
        self.head = nn.Linear(5, 9, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, x):
        return self.head(x + self.embedding(torch.tensor(2)))


@pytest.mark.parametrize("strategy", ["ddp", "full_shard"])
def test_tied_weights_are_stored_once_and_stay_tied(strategy):
    def script(rank):
        job = Job(strategy, Tied)
        with job.keeper() as keeper:
            job.step()
            if rank == 0:
                keeper.save()
                keeper.export("model", "out")
                whole = keeper.state_dict("model")
                assert whole["head.weight"] is whole["embedding.weight"]
                head = keeper.state_dict("model", keys="head.*")
                assert_same(head, {"head.weight": whole["head.weight"]})
        return job.held()

    weight = stitch(run(2, script))["model/embedding.weight"]
    stored = [
        name for file in Path("checkpoints").rglob("*.safetensors") for name in load_file(file)
    ]
    assert "model/head.weight" not in stored
    assert torch.equal(shardkeep.read("checkpoints")["model/head.weight"], weight)
    assert list(load_file("out/model.safetensors")) == ["embedding.weight"]

    exported, resumed = Tied(), Job("local", Tied, seed=9)
    load_model(exported, "out/model.safetensors", strict=True)
    with resumed.keeper() as keeper:
        keeper.load()
    for model in (exported, resumed.bare):
        assert model.head.weight is model.embedding.weight
        assert torch.equal(model.head.weight, weight)


def test_the_next_rates_and_scale_match_after_a_stop_inside_warm_up():
    def script(rank):
        job = Job("zero")
        schedulers = torch.optim.lr_scheduler
        parts = [
            schedulers.LambdaLR(job.optimizer, lambda step: (step + 1) / 6),
            schedulers.MultiStepLR(job.optimizer, [1, 3]),
        ]
        scheduler = schedulers.SequentialLR(job.optimizer, parts, [6])
        scaler, seen = torch.amp.GradScaler("cpu", init_scale=64.0, growth_interval=3), []
        with job.keeper(scheduler=scheduler, scaler=scaler) as keeper:
            for job.steps in range(keeper.load(), 11):
                job.optimizer.zero_grad()
                scaler.scale(job.loss() * (float("inf") if job.steps == 1 else 1)).backward()
                scaler.step(job.optimizer)
                scaler.update()
                scheduler.step()
                seen.append((scheduler.get_last_lr(), scaler.get_scale(), job.loss().item()))
                if keeper.step == 3 and rank == 1:
                    keeper.save()
        return seen

    unbroken = run(2, script)
    assert unbroken[0][2][1] == 32.0
    assert run(2, script) == [seen[3:] for seen in unbroken]


def test_no_space_on_one_rank_reaches_all_callers_and_spares_older_checkpoints():
    def script(rank):
        job = Job("full_shard")
        with job.keeper({"checkpoint": {"keep": 1}}) as keeper:
            job.step()
            keeper.save().wait()
            job.step()
            limit = resource.getrlimit(resource.RLIMIT_FSIZE)
            if rank == 1:
                resource.setrlimit(resource.RLIMIT_FSIZE, (100, limit[1]))
            messages = [error_of(lambda: keeper.save(path).wait()) for path in paths]  # noqa: B023
            resource.setrlimit(resource.RLIMIT_FSIZE, limit)
        return messages

    paths = [None, "checkpoints/checkpoint-1"]
    for messages in run(3, script):
        assert all(
            "on rank 1: cannot write" in text and "File too large" in text for text in messages
        )
    assert names_in() == ["checkpoint-1"]
    assert len(names_in("checkpoints/checkpoint-1")) == 7
    assert_near(shardkeep.read("checkpoints"), twin(1))


@pytest.mark.parametrize("then", ["save", "close"])
def test_a_failure_that_nobody_waited_for_is_raised_later(then):
    def script(rank):
        job = Job("local")
        keeper = job.keeper()
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limit[1]))
        wait_until(keeper.save().done)
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
        job.step()
        message = error_of(getattr(keeper, then))
        keeper.close()
        return message, logged

    message, errors = run(1, script)[0]
    assert message == f"an earlier save failed: {errors[0]}"
    assert names_in() == (["checkpoint-1"] if then == "save" else [])


@pytest.mark.parametrize("synced", [True, False])
@pytest.mark.parametrize("strategy", ["ddp", "full_shard"])
def test_a_save_in_mid_accumulation_is_refused(strategy, synced):
    def script(rank):
        job = Job(strategy)
        with job.keeper() as keeper:
            job.step()
            job.optimizer.zero_grad(set_to_none=False)
            keeper.save("cleared")
            for micro_batch in range(4):
                sync = synced or micro_batch == 3
                if strategy == "ddp":
                    job.model.require_backward_grad_sync = sync
                else:
                    job.model.set_requires_gradient_sync(sync)
                (job.loss() / 4).backward()
                if micro_batch == 1:
                    assert "mid-accumulation" in error_of(keeper.save)
                    assert_near(keeper.state_dict("model"), under("model", twin(1)))
                keeper.mark()
            job.optimizer.step()
            if rank == 0:
                keeper.save()

    twin(1)
    run(2, script)
    assert names_in() == ["checkpoint-2"]
    assert_near(shardkeep.read("checkpoints"), twin(2))


@pytest.mark.parametrize("snapshot", ["copy", "lazy"])
def test_a_save_at_every_step_through_a_pool_smaller_than_the_state(snapshot):
    def script(rank):
        job = Job("full_shard", lambda: nn.Linear(5, 200_000))
        helds = []
        with job.keeper({"checkpoint": {"pool_mib": 4, "snapshot": snapshot}}) as keeper:
            for _ in range(8):
                job.step()
                helds.append(job.held())
                if rank == 0:
                    keeper.save()
        return helds

    for step, helds in enumerate(zip(*run(2, script), strict=True), start=1):
        assert_same(shardkeep.read(f"checkpoints/checkpoint-{step}"), stitch(helds))
    assert cli("verify", "--all").returncode == 0


@pytest.mark.parametrize("persistent", [False, True])
def test_data_loader_workers_that_fork_do_no_harm(persistent):
    class Data:
        def __init__(self, keeper):
            self.keeper = keeper

        def __len__(self):
            return 3

        def __getitem__(self, index):
            return error_of(self.keeper.save)

    def script(rank):
        job = Job("full_shard")
        with job.keeper() as keeper:
            loader = DataLoader(Data(keeper), num_workers=2, persistent_workers=persistent)
            for _ in range(2):
                for (message,) in loader:
                    assert "forked" in message
                    job.step()
                    # Still being written when the next epoch's workers fork.
                    saving = keeper.save() if rank == 0 else None
            if (child := os.fork()) == 0:
                del saving
                keeper.close()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
            job.step()
            keeper.save()
            dist.barrier()

    run(2, script)
    assert len(names_in()) == 7
    for step in range(1, 8):
        assert_near(shardkeep.read(f"checkpoints/checkpoint-{step}"), twin(step))
