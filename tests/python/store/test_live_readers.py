"""Readers beside a job that saves and prunes."""

import os
import resource
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch.distributed as dist

import shardkeep
from counting import Counting
from frameworks import Script, load_under_saves
from ranks import IS_SOAK, Signal, error_of, logged, run
from stamped import Stamped, by_export, by_load, by_read, by_verify
from training import Box


def save_steps(count, path=None, until=None, started=None):
    job = Stamped()
    with shardkeep.Keeper({"checkpoint": {"dir": "run", "keep": 1}}) as keeper:
        keeper.track(model=job.model, optimizer=job.optimizer, box=Box())
        while keeper.step < count or (until and not until.is_set()):
            job.step()
            keeper._core.save_with(
                lambda folder, *_: Path(folder, "step").write_text(str(keeper.step)), path
            ).wait()
            if started:
                started.set()


def beside(train, read, started, enough):
    """Runs `read` on two ranks, and `train` as a job of its own."""

    def either(rank):
        dist.barrier()
        dist.destroy_process_group()
        if rank == 2:
            return train()
        dist.init_process_group(
            "gloo", f"file://{Path('store').resolve()}", rank=rank, world_size=2
        )
        started.wait()
        try:
            return read(rank)
        finally:
            enough.set()

    return run(3, either, deadline=800 if IS_SOAK else 120)[:2]


@pytest.mark.soak
@pytest.mark.races
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", [None, "run/last"])
def test_each_reader_gets_one_whole_checkpoint(name):
    started, enough, path = Signal(), Signal(), name or "run"

    def read(rank):
        reader, steps = Stamped("full_shard"), []
        with shardkeep.Keeper() as keeper:
            keeper.track(model=reader.model)
            for _ in range(60 if IS_SOAK else 3):
                steps += [by_load(keeper, reader, path) for _ in range(5)]
                if rank == 0:
                    steps += [by_read(path), by_verify(path), by_export(path, "out")]
                    by_verify(path, "--all")
                dist.barrier()
        assert steps == sorted(steps)
        assert steps[0] < steps[-1]
        assert [one for one in logged if "is loaded on 2" not in one] == []

    beside(lambda: save_steps(1, name, enough, started), read, started, enough)


class Meddler(Box):
    """A load asks for its state after the files are verified, and before any is read."""

    action = None

    def state_dict(self):
        action, self.action = self.action, None
        if action:
            action()
        return super().state_dict()


def load_with(action, path):
    reader, meddler = Stamped(), Meddler()
    with shardkeep.Keeper() as keeper:
        keeper.track(model=reader.model, box=meddler)
        meddler.action = action
        try:
            return by_load(keeper, reader, path)
        except shardkeep.Error as error:
            assert reader.stamp() == 0
            return str(error)


def test_a_checkpoint_that_is_removed_after_it_was_verified_is_still_loaded():
    save_steps(3)
    assert load_with(lambda: shutil.rmtree("run"), "run/checkpoint-3") == 3


def test_a_file_that_is_swapped_or_written_to_after_it_was_verified_is_not_loaded():
    save_steps(3)
    (file,) = Path("run").glob("*/*data0*")
    good = file.read_bytes()
    bad = good[:-4] + b"\1\2\3\4"
    Path("bad").write_bytes(bad)
    assert load_with(lambda: Path("bad").replace(file), "run") == 3
    file.write_bytes(good)
    os.utime(file, (0, 0))
    assert f"{file.name} was altered" in load_with(lambda: file.write_bytes(bad), "run")


def test_a_load_begins_again_if_its_checkpoint_is_copied_over():
    save_steps(2, "old")
    save_steps(5, "new")

    def copy_over():
        for file in Path("old").glob("*.safetensors"):
            file.write_bytes(b"")
        shutil.copytree("new", "old", dirs_exist_ok=True)

    assert load_with(copy_over, "old") == 5


def test_hooks_that_may_have_read_another_checkpoints_files_are_run_again():
    assert run(1, lambda rank: load_under_saves("."))[0] == (["1", "2"], 2)


@pytest.mark.parametrize("happens", ["pruned", "saved over"])
def test_a_live_job_cannot_take_its_files_from_under_a_load_hook(happens):
    has_saved, is_in_hook, has_saved_again, is_over = (Signal() for _ in range(4))

    name = "checkpoint-1" if happens == "pruned" else "last"
    Path("job.toml").write_text('[checkpoint]\ndir = "run"\nkeep = 1\n')

    def train():
        os.environ["SHARDKEEP_CONFIG"] = "job.toml"
        script = Script("local")
        ours = script.accelerator

        def write(models, weights, folder):
            Path(folder, "own").mkdir()
            Path(folder, "own/step").write_text(str(ours.keeper.step))
            Path(folder, "own/empty").mkdir()

        ours.register_save_state_pre_hook(write)
        script.train(1)
        ours.save_state(f"run/{name}")
        Path("run/arguments").touch()
        Path(f"run/{name}/notes").write_text("by hand")
        has_saved.set()
        is_in_hook.wait()
        script.train(1)
        ours.save_state("run/" + name.replace("1", "2"))
        has_saved_again.set()
        is_over.wait()

    def evaluate(rank):
        ours, seen = Script("ddp").accelerator, []

        def read(models, folder):
            seen.append((Path(folder).name, Path(folder, "notes").read_text()))
            assert Path(folder).with_name("arguments").exists()
            assert Path(folder, "own/empty").is_dir()
            dist.barrier()
            is_in_hook.set()
            has_saved_again.wait()
            seen.append(Path(folder, "own/step").read_text())

        ours.register_load_state_pre_hook(read)
        ours.load_state(f"run/{name}")
        return *seen, ours.keeper.step

    assert beside(train, evaluate, has_saved, is_over) == [((name, "by hand"), "1", 1)] * 2
    assert not Path("run/checkpoint-1/own").exists()
    assert not list(Path("run").glob("_shardkeep*"))


@pytest.mark.parametrize("may_be_raised", [True, False])
def test_a_checkpoint_with_more_files_than_the_limit_on_descriptors_is_loaded(may_be_raised):
    def write_many(folder, *_):
        for number in range(300):
            Path(folder, str(number)).touch()

    def script(rank):
        job = Stamped()
        with shardkeep.Keeper() as keeper:
            keeper.track(model=job.model, optimizer=job.optimizer)
            job.step()
            keeper._core.save_with(write_many, "many").wait()
            limit = len(os.listdir("/proc/self/fd")) + 20
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, 1000 if may_be_raised else limit))
            return by_load(keeper, job, "many"), resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 300

    assert run(1, script) == [(1, may_be_raised)]


def spare_no_descriptors():
    limit = len(os.listdir("/proc/self/fd")) + 20
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))


@pytest.mark.parametrize("pool_mib", [16, 512])
def test_files_that_cannot_be_held_are_read_before_the_model_is_touched(pool_mib):
    def save(rank):
        with Counting(256) as job:
            job.step()
            job.keeper.save("named").wait()

    def load(rank):
        def remove_at_the_first_change():
            while job.model.weight[0] == 0:
                continue
            shutil.rmtree("named")

        with Counting(256, pool_mib=pool_mib) as job:
            spare_no_descriptors()
            threading.Thread(target=remove_at_the_first_change, daemon=True).start()
            return job.load("named")

    run(2, save)
    assert run(1, load) == [1]


def test_with_no_room_for_that_a_load_is_refused_only_beside_a_job():
    started, enough = Signal(), Signal()

    def train():
        with Counting(32, dir="run") as job:
            job.step()
            job.keeper.save().wait()
            started.set()
            enough.wait()

    def load(rank):
        os.environ["TMPDIR"] = "/proc"
        with Counting(32, pool_mib=16) as job:
            spare_no_descriptors()
            return job.load("idle") if rank is None else error_of(job.load, "run")

    def either(rank):
        dist.destroy_process_group()
        if rank == 0:
            return train()
        started.wait()
        try:
            return load(rank)
        finally:
            enough.set()

    said = run(2, either)[1]
    assert said.startswith("nothing was loaded")
    assert "set TMPDIR to a larger disk" in said
    Path("run").rename("idle")
    assert run(1, lambda _: load(None)) == [1]


def test_with_no_room_a_job_that_saves_over_one_name_is_known_by_its_last_save():
    def save(rank):
        with Counting(32) as job:
            job.step()
            job.keeper.save("out/last").wait()

    def load(attempt):
        os.environ["TMPDIR"] = "/proc"
        with Counting(32, pool_mib=16) as job:
            spare_no_descriptors()
            return attempt(job)

    run(2, save)
    (said,) = run(1, lambda _: load(lambda job: error_of(job.load, "out/last")))
    assert said.startswith("nothing was loaded: a job may prune or save over")
    os.utime("out/last/shardkeep.json", (0, time.time() - 2 * 3600))
    assert run(1, lambda _: load(lambda job: job.load("out/last"))) == [1]


@pytest.mark.parametrize("insists", [True, False])
def test_a_job_that_starts_and_prunes_under_one_ranks_load_hook_has_all_load_anew(insists):
    def script(rank):
        script, read = Script("ddp"), []
        ours = script.accelerator
        ours.register_save_state_pre_hook(
            lambda *given: Path(given[2], "own").write_text(str(script.steps))
        )
        for folder in ("old/checkpoint-1", "new/checkpoint-2"):
            script.train(1)
            ours.save_state(folder)
        if rank == 0:
            shutil.copytree("old", "run", ignore=shutil.ignore_patterns("_shardkeep*"))
        dist.barrier()

        def hook(_, folder):
            if rank == 1 and not read:
                read.append(None)
                Path("new/checkpoint-2").rename("run/checkpoint-2")
                shutil.rmtree("run/checkpoint-1")
            if (insists and rank == 1) or Path(folder, "own").exists():
                read.append(Path(folder, "own").read_text())

        ours.register_load_state_pre_hook(hook)
        ours.load_state("run")
        return read[-1], ours.keeper.step

    assert run(2, script) == [("2", 2)] * 2
