"""A load from a bucket fetches what a rank needs, and verifies that."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file

import shardkeep
from counting import Counting
from native import ROOT, attempt, output_of
from ranks import BUILD, error_of, logged, peak_growth, run
from training import save_in_one_file, seeded


def save_steps(bucket, ranks, mib, steps):
    def script(rank):
        with Counting(mib, dir=bucket.run) as job:
            for _ in range(steps):
                job.step()
                job.keeper.save().wait()

    run(ranks, script)


@pytest.mark.parametrize("pool_mib", [4, 512])
def test_another_layout_fetches_each_byte_once(bucket, pool_mib):
    def script(rank):
        with Counting(120, dir=bucket.run, pool_mib=pool_mib) as job:
            return peak_growth(job.keeper.load), job.model.weight.equal(job.start + 1)

    save_steps(bucket, 3, 120, 1)
    bucket.proxy.heal()
    for growth, is_right in run(2, script):
        assert is_right
        assert growth < min(max(pool_mib, 32), 60) + 16
    assert 1 <= bucket.proxy.fetched.value / (120 << 20) < 1.01


def test_a_checkpoint_in_one_file_is_fetched_once_and_verified(bucket):
    def script(rank):
        save_in_one_file(url, seeded(make, 0))
        with shardkeep.Keeper() as keeper:
            keeper.track(model=(model := seeded(make, 1)))
            keeper.load(url)
        return model.weight.equal(seeded(make, 0).weight)

    url, make = f"{bucket.url}/one.ckpt", lambda: torch.nn.Linear(2048, 2048)
    assert run(2, script) == [True] * 2
    content = bytearray(bucket.get("one.ckpt"))
    bucket.proxy.heal()
    assert shardkeep.read(url)["model/weight"].equal(seeded(make, 0).weight)
    assert 0.99 < bucket.proxy.fetched.value / len(content) < 1.05
    assert output_of(BUILD / "bin/shardkeep", "verify", url)
    assert load(bytes(content))
    content[len(content) // 3] ^= 1
    bucket.put("one.ckpt", bytes(content))
    assert "was altered" in error_of(shardkeep.read, url)


@pytest.mark.parametrize(
    ("part", "at"), [("00001-data0", -1), ("00000-data0", 20), ("chunks0", 200), ("own0", 20)]
)
def test_damage_is_found_before_anything_changes_and_passed_over(bucket, part, at):
    def script(rank):
        with Counting(dir=bucket.run) as job:
            error = error_of(job.keeper.load, f"{bucket.run}/checkpoint-2")
            assert torch.equal(job.model.weight, job.start)
        with Counting(dir=bucket.run) as job:
            return error, job.load(), logged

    save_steps(bucket, 2, 0.25, 2)
    bucket.damage("run/checkpoint-2/", part, at)
    for error, step, warnings in run(2, script):
        assert "nothing was loaded" in error
        assert f"{part}.safetensors was altered" in error
        assert step == 1
        assert any("passing over it for checkpoint-1" in line for line in warnings)
    if part != "own0":
        with pytest.raises(shardkeep.DamagedError):
            shardkeep.read(bucket.run)


def test_damage_midway_through_more_than_the_pool_falls_back_or_says_so(bucket):
    save_steps(bucket, 1, 80, 2)
    bucket.damage("run/checkpoint-2/", "data0")
    with Counting(80, dir=bucket.run, pool_mib=4) as job:
        assert "partly overwritten" in error_of(job.keeper.load, f"{bucket.run}/checkpoint-2")
    with Counting(80, dir=bucket.run, pool_mib=4) as job:
        assert job.load() == 1


def test_columns_that_interleave_are_read_from_more_than_the_pool(bucket):
    whole = torch.nn.Linear(4096, 4096, bias=False)
    part = torch.nn.Linear(4096, 4096, bias=False)
    halves = (shardkeep.Box((0, 2048 * i), (4096, 2048), (0, 2048 * (1 - i))) for i in range(2))
    shardkeep.declare_shard(part.weight, (4096, 4096), *halves)
    with shardkeep.Keeper({"checkpoint": {"dir": bucket.run, "pool_mib": 4}}) as keeper:
        keeper.track(model=whole)
        keeper.save().wait()
        keeper.track(model=part)
        keeper.load()
    assert torch.equal(part.weight, whole.weight.roll(2048, 1))


def test_the_fixture_of_chunks_loads_by_ranges(bucket):
    files = list((ROOT / "tests/fixtures/format-2-chunks").iterdir())
    for file in files:
        bucket.put(f"one/{file.name}", file.read_bytes())
    with Counting(0.15) as job:
        assert job.load(f"{bucket.url}/one") == 1
    # Without its chunks' checksums, each file would be fetched twice.
    assert bucket.proxy.fetched.value < 1.5 * sum(file.stat().st_size for file in files)


def test_an_export_fetches_each_byte_once_and_verifies_it(bucket):
    save_steps(bucket, 3, 48, 1)
    bucket.proxy.heal()
    output_of(BUILD / "bin/shardkeep", "export", bucket.run, "sound")
    assert 1 <= bucket.proxy.fetched.value / (48 << 20) < 1.05
    weight = load_file("sound/model.safetensors")["weight"]
    assert torch.equal(weight, torch.arange(len(weight)).double() + 1)
    bucket.damage("run/checkpoint-1/", "00002-data0")
    failed = attempt(BUILD / "bin/shardkeep", "export", bucket.run, "damaged")
    assert "checkpoint-1 is damaged" in failed.stderr
    assert not Path("damaged/model.safetensors").exists()


def test_a_load_borrows_the_memory_of_the_saves_and_gives_it_back(bucket):
    def script(rank):
        with Counting(120, dir=bucket.run) as job:
            job.keeper.save().wait()
            return peak_growth(job.keeper.load), peak_growth(lambda: job.keeper.save("here").wait())

    assert max(run(1, script)[0]) < 16
