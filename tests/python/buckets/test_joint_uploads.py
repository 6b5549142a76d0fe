"""A Trainer's weights in a bucket and in checkpoint.local_dir, which all ranks write once."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load

import shardkeep
from native import ROOT
from ranks import cli, error_of, logged, manifest_of, run
from sandbox import Hosts, sandboxed
from trainers import forbid_gathers, losses_of, make_trainer, weights_in
from training import assert_same, under

FILE = "model.safetensors"


def wide_gpt():
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=23, n_positions=8, n_embd=768, n_layer=1, n_head=2)
    )


def train(output_dir, resumed=None, **options):
    forbid_gathers()
    trainer = make_trainer("fsdp2", seed=bool(resumed), output_dir=output_dir, **options)
    trainer.train(resume_from_checkpoint=resumed)
    trainer.accelerator.free_memory()
    return losses_of(trainer)


@pytest.mark.parametrize("local_dir", ["", "local_dir = 'fast'"])
def test_a_bucket_has_them_once_and_a_resume_fetches_them_once(bucket, local_dir):
    Path("shardkeep.toml").write_text(f"[checkpoint]\ndir = '{bucket.run}'\n{local_dir}\n")
    losses = run(2, lambda _: train(bucket.run, model=wide_gpt, save_steps=3, max_steps=3))
    sizes = bucket.sizes("run/checkpoint-3/")
    size = sum(sizes.values())
    assert size < 3.05 * sizes[FILE]
    stored = under("model", shardkeep.read(f"{bucket.run}/checkpoint-3"))
    for key, weight in load(bucket.get(f"run/checkpoint-3/{FILE}")).items():
        assert torch.equal(stored[key], weight)
    assert cli("verify", f"{bucket.run}/checkpoint-3").returncode == 0

    Path("shardkeep.toml").unlink()
    bucket.proxy.heal()
    resumed = run(2, lambda _: train(bucket.run, True, model=wide_gpt, max_steps=3))
    assert resumed == losses
    assert 0.99 < bucket.proxy.fetched.value / size < 1.05


def test_damage_to_them_in_a_bucket_is_passed_over(bucket):
    losses = run(2, lambda _: train(bucket.run))
    bucket.damage("run/checkpoint-3/", "model.safetensors")
    assert f"{FILE} was altered" in error_of(shardkeep.read, f"{bucket.run}/checkpoint-3")
    assert f"{FILE} was altered" in cli("export", f"{bucket.run}/checkpoint-3", "out").stderr
    (again, warnings), _ = run(2, lambda _: (train(bucket.run, True), logged))
    assert again == losses[0]
    assert any("passing over it for checkpoint-2" in line for line in warnings)


def test_they_are_read_by_range_while_a_crash_has_left_them_pending(bucket):
    run(2, lambda _: train(bucket.run, max_steps=1))
    url, key = f"{bucket.run}/checkpoint-1", f"run/checkpoint-1/{FILE}"
    expected = shardkeep.read(url)
    manifest = json.loads(bucket.get("run/checkpoint-1/shardkeep.json"))
    pending = f"shardkeep-{manifest['id']}-attached"
    bucket.put(f"run/checkpoint-1/{pending}/{FILE}", bucket.get(key))
    bucket.put(key, b"of the checkpoint before")
    assert_same(under("model", shardkeep.read(url)), under("model", expected))


def test_ranks_on_other_hosts_write_to_the_local_copy_and_resume_from_it():
    def main():
        hosts = Hosts(2)
        losses = run(2, lambda _: train("run"), place=hosts.placing(0, 1))
        shutil.copytree("run/checkpoint-3", "first")
        # As if the job had died before its first drain.
        shutil.rmtree("run")
        next(Path("disk0/fast").glob("*/drained")).unlink()
        again = run(2, lambda _: train("run", True), place=hosts.placing(1, 0))
        return losses, again

    Path("shardkeep.toml").write_text('[checkpoint]\ndir = "run"\nlocal_dir = "disk/fast"\n')
    losses, again = sandboxed(main)
    assert again == losses
    assert [one["path"] for one in manifest_of("run/checkpoint-3")["joint"]] == [FILE]
    assert_same(under("model", shardkeep.read("run/checkpoint-3")), weights_in("first"))


def test_weights_that_rot_in_the_local_copy_are_not_drained(bucket):
    class Rotting(transformers.TrainerCallback):
        def on_train_end(self, *_, **__):
            (file,) = Path("fast").glob(f"*/*/checkpoint-2/{FILE}")
            with open(file, "r+b") as opened:
                opened.seek(-3, 2)
                opened.write(b"bad")
            bucket.proxy.holds_data.value = False

    def script(_):
        callbacks = [Rotting()] if dist.get_rank() == 0 else []
        return error_of(lambda: train(bucket.run, max_steps=2, callbacks=callbacks))

    Path("shardkeep.toml").write_text(f'[checkpoint]\ndir = "{bucket.run}"\nlocal_dir = "fast"\n')
    bucket.proxy.holds_data.value = True
    assert all(f"{FILE} has changed since it was written" in error for error in run(2, script))
    assert not bucket.sizes("run/checkpoint-2/shardkeep.json")


def test_the_fixture_of_a_joint_file_with_chunks_loads_by_ranges(bucket):
    """It is a Trainer's first checkpoint of two ranks, from a bucket."""
    fixture = ROOT / "tests/fixtures/format-2-joint-chunks"
    for file in fixture.iterdir():
        bucket.put(f"one/{file.name}", file.read_bytes())
    weights = load((fixture / FILE).read_bytes())
    for place in (fixture, f"{bucket.url}/one"):
        assert_same(under("model", shardkeep.read(place)), weights)
    bucket.damage("one/", "sums", 200)
    assert "was altered" in error_of(shardkeep.read, f"{bucket.url}/one")
