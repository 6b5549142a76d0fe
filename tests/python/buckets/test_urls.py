"""A URL wherever a path may stand."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load

import shardkeep
from counting import Counting, step_in
from frameworks import make_accelerator
from layouts import llama
from ranks import CLAIM, Signal, cli, error_of, logged, report, run
from trainers import losses_of, make_trainer
from training import Job, assert_near, assert_same, seeded, twin, under


def test_one_rank_saves_and_prunes_and_any_layout_resumes(bucket):
    def script(strategy, last):
        def rank_main(rank):
            job = Job(strategy)
            with job.keeper({"checkpoint": {"dir": bucket.run, "keep": 2}}) as keeper:
                job.steps = keeper.load()
                while job.steps < last:
                    job.step()
                    if rank == dist.get_world_size() - 1:
                        assert str(keeper.save().wait()) == f"{bucket.run}/checkpoint-{job.steps}"
            assert not [line for line in logged if "keep the world size" not in line]

        return rank_main

    for ranks, strategy, last in [(2, "full_shard", 2), (3, "zero", 4), (1, "local", 5)]:
        run(ranks, script(strategy, last))
    assert_near(shardkeep.read(bucket.run), twin(5))
    assert bucket.names() == ["checkpoint-4", "checkpoint-5"]
    assert not list(Path().iterdir())


def test_a_checkpoint_may_be_copied_either_way_by_any_tool(bucket):
    with Counting() as job:
        job.step()
        job.keeper.save(f"{bucket.url}/saved").wait()
        bucket.download("saved/", "down")
        assert cli("verify", "down").returncode == 0
        job.step()
        for file in job.keeper.save("up").wait().iterdir():
            bucket.put(f"up/{file.name}", file.read_bytes())
        assert [job.load("down"), job.load(f"{bucket.url}/up")] == [1, 2]


def test_keys_stay_text_and_a_listing_has_many_pages(bucket):
    key = "a b/lr=1e-3+warm up/été & <co> 50%25?#"
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: bucket.put(f"{key}/a{n}.log", b""), range(1050)))
    with Counting(frozen_mib=1, dir=f"{bucket.url}/{key}/", keep=1) as job:
        for _ in range(2):
            job.step()
            job.keeper.save().wait()
        assert job.load() == 2
    assert [name for name in bucket.names(f"{key}/") if name[0] != "a"] == ["checkpoint-2"]
    assert len(bucket.names(f"{key}/")) == 1051


def test_frozen_weights_are_uploaded_once_unless_they_or_their_copy_change(bucket):
    def uploaded_mib(job):
        job.step()
        bucket.proxy.heal()
        job.keeper.save().wait()
        assert torch.equal(shardkeep.read(bucket.run)["model/base"], job.model.base)
        return bucket.proxy.uploaded.value // 2**20

    with Counting(frozen_mib=20, dir=bucket.run, keep=1) as job:
        assert [uploaded_mib(job), uploaded_mib(job)] == [20, 0]
    with Counting(frozen_mib=20, dir=bucket.run, keep=1) as job:
        job.load()
        assert uploaded_mib(job) == 0
        job.model.base[-1] = 0
        assert [uploaded_mib(job), uploaded_mib(job)] == [20, 0]
        bucket.damage("run/", "frozen")
        assert uploaded_mib(job) == 20


def test_every_command_takes_a_url(bucket):
    model = seeded(llama)
    with shardkeep.Keeper({"checkpoint": {"dir": bucket.run}}) as keeper:
        keeper.track(model=model, optimizer=torch.optim.SGD(model.parameters()))
        saved = keeper.save().wait()
        assert report("status", bucket.run)["process"] == os.getpid()
    assert [one["path"] for one in report("ls", bucket.run)["checkpoints"]] == [str(saved)]
    assert report("inspect", saved)["step"] == 0
    report("export", bucket.run, f"{bucket.url}/out", "--max-file-size", "20KB")
    report("import", f"{bucket.url}/out", f"{bucket.url}/again")
    torch.save(model.state_dict(), "weights.pt")
    assert (
        report("import", "weights.pt", f"{bucket.url}/pickled")["path"] == f"{bucket.url}/pickled"
    )
    for name in ("out", "again", "pickled"):
        report("verify", f"{bucket.url}/{name}")
        assert cli("diff", saved, f"{bucket.url}/{name}").returncode in (0, 1)
    for name in ("again", "pickled"):
        assert_same(under("model", shardkeep.read(f"{bucket.url}/{name}")), model.state_dict())
    assert cli("diff", f"{bucket.url}/again", f"{bucket.url}/out").returncode == 0
    assert cli("import", "weights.pt", f"{bucket.url}/again").returncode == 2
    assert bucket.names("") == ["again", "out", "pickled", "run"]
    bucket.damage("run/", "data0")
    assert "was altered" in json.dumps(report("verify", bucket.run, status=1))


def test_a_sharded_model_is_exported_over_an_earlier_one_and_loaded_from_there(bucket):
    def script(rank):
        for seed in (1, 2):
            model = torch.distributed.fsdp.fully_shard(seeded(llama, seed))
            with shardkeep.Keeper() as keeper:
                keeper.track(model=model)
                if rank == 1:
                    assert str(keeper.export("model", bucket.run)) == bucket.run
        with shardkeep.Keeper() as keeper:
            keeper.track(model=(fresh := llama()))
            keeper.load(bucket.run, only=["model"])
        return fresh.state_dict()

    bucket.put("run/model.safetensors.index.json", b"{}")
    expected = seeded(llama, 2).state_dict()
    assert_same(run(2, script)[0], expected)
    bucket.download("run/", "down")
    assert_same(transformers.AutoModelForCausalLM.from_pretrained("down").state_dict(), expected)
    assert not Path("down/model.safetensors.index.json").exists()


def test_accelerates_hooks_get_local_folders(bucket):
    def script(rank):
        accelerator, read = make_accelerator("fsdp2"), []
        model = seeded()
        accelerator.prepare(model, torch.optim.SGD(model.parameters()))

        def write(_, __, folder):
            Path(folder, "notes").mkdir()
            Path(folder, "notes", name).write_text(name)

        accelerator.register_save_state_pre_hook(write)
        accelerator.register_load_state_pre_hook(
            lambda _, folder: read.extend(one.read_text() for one in Path(folder).glob("notes/*"))
        )
        for name in ("first", "second"):  # noqa: B007
            if rank == 1:
                accelerator.save_state(f"{bucket.url}/state")
            accelerator.wait_for_everyone()
        accelerator.load_state(f"{bucket.url}/state")
        return read

    assert run(2, script) == [["second"]] * 2
    assert [key for key in bucket.sizes() if "notes" in key] == ["state/notes/second"]


def test_trainer_resumes_from_its_output_dir_past_a_damaged_checkpoint(bucket):
    def script(resumes):
        def rank_main(rank):
            options = {"output_dir": bucket.run, "max_steps": 4, "save_total_limit": 2}
            trainer = make_trainer("ddp", seed=resumes, **options)
            trainer.train(resume_from_checkpoint=bool(resumes) or None)
            trainer.save_model()
            return losses_of(trainer), trainer.model.state_dict(), logged

        return rank_main

    losses, weights, _ = run(2, script(0))[0]
    assert [name for name in bucket.names() if "point" in name] == ["checkpoint-3", "checkpoint-4"]
    bucket.damage("run/checkpoint-4/", "data0")
    again, _, warnings = run(2, script(1))[0]
    assert again == losses
    assert any("checkpoint-4 is damaged" in line for line in warnings)
    for folder in ("run", "run/checkpoint-4"):
        assert_same(load(bucket.get(f"{folder}/model.safetensors")), weights)


def test_a_second_job_is_refused_while_the_first_lives(bucket):
    started, over = Signal(), Signal()

    def first(_):
        with Counting(dir=bucket.run) as job:
            job.step()
            job.keeper.save().wait()
            started.set()
            over.wait()

    def second(_):
        started.wait()
        with Counting(dir=bucket.run) as job:
            error = error_of(job.keeper.save(f"{bucket.run}/checkpoint-9").wait)
        over.set()
        return error

    def either(rank):
        dist.destroy_process_group()
        return (first, second)[rank](rank)

    assert "another live job (process" in run(2, either)[1]
    assert bucket.names() == ["checkpoint-1"]
    assert CLAIM not in bucket.names()


def test_a_loaders_forked_workers_disturb_no_save_and_can_read_too(bucket):
    class Steps(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, _):
            return step_in(f"{bucket.run}/checkpoint-1")

    def script(_):
        with Counting(20, dir=bucket.run) as job:
            job.step()
            job.keeper.save().wait()
            job.step()
            saving = job.keeper.save()
            steps = [int(one) for one in torch.utils.data.DataLoader(Steps(), num_workers=2)]
            return steps, step_in(saving.wait())

    assert run(1, script) == [([1] * 4, 2)]


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("s3://", "names no bucket"),
        ("s3://key:hunter2@bucket/run", "takes only a bucket's name"),
        ("s3://bucket/a/../b", "has a '..'"),
    ],
)
def test_a_malformed_url_is_refused_without_its_secret(url, words):
    error = error_of(shardkeep.Keeper, {"checkpoint": {"dir": url}})
    assert words in error
    assert "hunter2" not in error


def test_a_trainer_that_resumes_keeps_its_best_checkpoint_as_in_a_folder(bucket):
    options = {"save_total_limit": 1, "eval_strategy": "steps", "eval_steps": 1}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "loss"}

    def train(out, steps):
        def rank_main(rank):
            trainer = make_trainer(
                "local", output_dir=out, max_steps=steps, greater_is_better=True, **options
            )
            trainer.train(resume_from_checkpoint=steps > 3 or None)
            return Path(trainer.state.best_model_checkpoint).name, trainer.evaluate()["eval_loss"]

        return run(1, rank_main)[0]

    in_folder, in_bucket = ([train(out, 3), train(out, 5)] for out in ("run", bucket.run))
    assert in_folder[1][0] < "checkpoint-4"
    assert in_bucket == in_folder
    left = [name for name in bucket.names() if name.startswith("checkpoint")]
    assert left == [one.name for one in Path("run").glob("checkpoint*")] == [in_folder[1][0]]
