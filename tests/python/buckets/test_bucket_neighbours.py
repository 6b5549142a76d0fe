"""Readers, copies and other keys beside a job that saves in a bucket."""

import os

import pytest
import torch

import buckets
from counting import Counting, step_in
from ranks import Signal, run, wait_until

MIB = 48  # more than a reader with a small pool fetches ahead


@pytest.mark.parametrize("name", ["checkpoint-{}", "last"])
def test_a_reader_that_is_always_overtaken_gets_a_whole_checkpoint_and_no_mixture(bucket, name):
    saved, done, proxy = Signal(), Signal(), bucket.proxy

    def write():
        os.environ.update(buckets.environment(bucket.server.port))
        with Counting(MIB, dir=bucket.run, keep=1) as job:
            while not done.is_set():
                job.step()
                job.keeper.save(f"{bucket.run}/{name.format(job.keeper.step)}").wait()
                saved.set()
                # Once the reader is well into it, whichever attempt that is.
                proxy.heal()
                proxy.holds.value = b""
                wait_until(lambda: proxy.fetched.value > 8 << 20 or done.is_set())
                proxy.holds.value = b"GET.*data"
            proxy.holds.value = b""

    def read():
        saved.wait()
        with Counting(MIB, pool_mib=4) as reader:
            try:
                return reader.load(bucket.run if "{}" in name else f"{bucket.run}/{name}")
            finally:
                done.set()

    def either(rank):
        torch.distributed.destroy_process_group()
        return read() if rank else write()

    assert run(2, either)[1] > 1
    assert not [key for key in bucket.sizes() if key.endswith(".read")]


def test_a_copy_whose_manifest_comes_after_the_jobs_own_commit_is_whole(bucket):
    with Counting(dir=f"{bucket.url}/far") as job:
        for _ in range(5):
            job.step()
        job.keeper.save(f"{bucket.url}/far/checkpoint-1").wait()
    files = {
        name: bucket.get(f"far/checkpoint-1/{name}") for name in bucket.sizes("far/checkpoint-1/")
    }
    manifest = files.pop("shardkeep.json")
    with Counting(dir=bucket.run, keep=1) as job:
        job.step()
        for name, content in files.items():
            bucket.put(f"run/checkpoint-1/{name}", content)
        job.keeper.save().wait()
    bucket.put("run/checkpoint-1/shardkeep.json", manifest)
    assert step_in(bucket.run) == 5


def test_a_saves_requests_do_not_grow_with_the_checkpoints_or_keys_beside_it(bucket):
    def count_requests():
        bucket.proxy.heal()
        job.step()
        job.keeper.save().wait()
        return bucket.proxy.requests.value

    with Counting(dir=bucket.run) as job:
        few = [count_requests() for _ in range(3)][-1]
        for number in range(30):
            bucket.put(f"run/shard-{number}.tar", b"")
        many = [count_requests() for _ in range(20)][-1]
    assert many <= few + 2  # the claim may be renewed meanwhile
