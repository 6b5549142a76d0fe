"""Saves and loads of GPT-2 124M in MinIO on loopback, beside DCP's. See docs/performance.md."""

import argparse
import contextlib
import http.client
import os
import sys
import tempfile
import time
import urllib.parse
import warnings
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
sys.path.append(str(Path(__file__).parents[1] / "python/support"))

import numpy
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from contenders import Dcp, Shardkeep, finished
from saves import DEADLINE, spread, table
from torch.distributed.checkpoint import fsspec_filesystem as over_fsspec
from workload import Setting, Workload

import buckets
from ranks import peak_growth, run

PART_BYTES, THREADS = 8 << 20, 10


class Raw:
    """One object for each rank, in parts over open connections, with URLs that are signed ahead."""

    def __init__(self, workload, port):
        self._s3 = buckets.Server(port).client(signature_version="s3v4")
        self._port = port
        self._bytes = memoryview(numpy.ones(sum(one.nbytes for one in workload.twin()), "u1"))
        self._starts = range(0, len(self._bytes), PART_BYTES)

    def _place(self, url):
        bucket, _, key = url.removeprefix("s3://").partition("/")
        return {"Bucket": bucket, "Key": f"{key}/{dist.get_rank()}"}

    def _in_parallel(self, action):
        def work(starts):
            connection = http.client.HTTPConnection("127.0.0.1", self._port)
            return [(at, action(connection, at)) for at in starts]

        with ThreadPoolExecutor(THREADS) as pool:
            shares = pool.map(work, (self._starts[i::THREADS] for i in range(THREADS)))
            return [result for _, result in sorted(one for share in shares for one in share)]

    def _path(self, method, place):
        parts = urllib.parse.urlsplit(self._s3.generate_presigned_url(method, place))
        return f"{parts.path}?{parts.query}"

    def save(self, url):
        place = self._place(url)
        place["UploadId"] = self._s3.create_multipart_upload(**place)["UploadId"]

        def put(connection, at):
            number = {"PartNumber": at // PART_BYTES + 1}
            body = self._bytes[at : at + PART_BYTES]
            connection.request("PUT", self._path("upload_part", place | number), body)
            (answer := connection.getresponse()).read()
            return number | {"ETag": answer.headers["ETag"]}

        self._s3.complete_multipart_upload(
            **place, MultipartUpload={"Parts": self._in_parallel(put)}
        )
        return finished()

    def load(self, url):
        path = self._path("get_object", self._place(url))

        def get(connection, at):
            into = self._bytes[at : at + PART_BYTES]
            connection.request("GET", path, headers={"Range": f"bytes={at}-{at + len(into) - 1}"})
            assert connection.getresponse().readinto(into) == len(into)

        self._in_parallel(get)

    @contextlib.contextmanager
    def in_new_memory(self):
        """The old stays, as the old keeper's pool does. Pages that were just freed come cheaper."""
        old, self._bytes = self._bytes, memoryview(numpy.empty(len(self._bytes), "u1"))
        yield
        self._bytes = old


class DcpInBucket(Dcp):
    def __init__(self, workload, writer, reader):
        super().__init__(workload)
        self._writer, self._reader = writer, reader

    def _storage_writer(self, path):
        return self._writer(path)

    def load(self, path):
        dcp.load(self._state(), storage_reader=self._reader(path), process_group=self._group)


def contenders_for(workload, port):
    from s3torchconnector import S3ClientConfig
    from s3torchconnector.dcp import S3StorageReader, S3StorageWriter

    options = {"s3client_config": S3ClientConfig(force_path_style=True)}
    return {
        "raw": Raw(workload, port),
        "Shardkeep": Shardkeep(workload),
        "DCP over fsspec": DcpInBucket(
            workload,
            lambda url: over_fsspec.FsspecWriter(url, sync_files=False),
            over_fsspec.FsspecReader,
        ),
        "DCP over s3torchconnector": DcpInBucket(
            workload,
            lambda url: S3StorageWriter("us-east-1", url, **options),
            lambda url: S3StorageReader("us-east-1", url, **options),
        ),
    }


def in_bucket(setting, bucket, port, rounds):
    os.environ.update(buckets.environment(port))
    workload, figures = Workload(setting), defaultdict(list)
    contenders = contenders_for(workload, port)
    ours, url = contenders["Shardkeep"], f"{bucket.run}/last"
    size = sum(one.nbytes for one in workload.twin())
    figures["beyond the state, MiB"] = [peak_growth(lambda: ours.save(url).result()) - size / 2**20]
    for number in range(rounds + 1):
        for who, contender in contenders.items():
            if dist.get_rank() == 0:
                bucket.empty()
                os.sync()
            workload.advance()
            memcpy = workload.remember()
            began = workload.start()
            saving = contender.save(url)
            call = workload.most(time.perf_counter() - began)
            saving.result()
            commit = workload.most(time.perf_counter() - began)
            if who != "raw":
                workload.forget()
            bucket.proxy.heal()
            load = workload.time(partial(contender.load, url))
            workload.check()
            fetched = bucket.proxy.fetched.value / size / dist.get_world_size()
            found = {
                "memcpy": memcpy,
                "call": call,
                "commit": commit,
                "load": load,
                "bytes": fetched,
            }
            if who == "raw":
                with contender.in_new_memory():
                    found["restart"] = workload.time(partial(contender.load, url))
            elif who == "Shardkeep":
                workload.forget()
                with (new := Shardkeep(workload)).keeper:
                    found["restart"] = workload.time(partial(new.load, url))
                workload.check()
            for measure, figure in found.items() if number else ():
                figures[measure, who].append(figure)
    return dict(figures)


def through_tier(setting, bucket, port, rounds):
    os.environ.update(buckets.environment(port))
    workload, figures = Workload(setting), defaultdict(list)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        keeper = Shardkeep(workload, dir=bucket.run, local_dir=folder, keep=1).keeper
        for number in range(rounds + 2):
            workload.advance()
            memcpy = workload.remember()
            began = workload.start()
            (saving := keeper.save()).wait(local=True)
            commit = workload.most(time.perf_counter() - began)
            saving.wait()
            if number > 1:
                figures["memcpy"].append(memcpy)
                figures["commit"].append(commit)
        keeper.close()
    return dict(figures)


def show(title, figures):
    def cells(measure, who):
        ratio = median(figures[measure, who]) / median(figures[measure, "raw"])
        return spread(figures[measure, who]), f"{ratio:.2f}"

    names = [key[1] for key in figures if key[0] == "commit"]
    rows = [[who, *cells("commit", who), *cells("load", who)] for who in names]
    table([title, "call to commit, ms", "to raw", "load, ms", "to raw"], rows)
    call, memcpy, fetched = (figures[one, "Shardkeep"] for one in ("call", "memcpy", "bytes"))
    print(f"Blocked for {spread(call)} ms, beside a memcpy of {spread(memcpy)} ms.")
    restart, ratio = cells("restart", "Shardkeep")
    print(f"A new keeper loads in {restart} ms, {ratio} times a raw download into new memory.")
    print(f"Memory beyond the state: {figures['beyond the state, MiB'][0]:.0f} MiB.")
    if any(fetched):
        print(f"A load fetches {median(fetched):.4f} times the state.")
    print(flush=True)


def main():
    parts = ["direct", "delayed", "tier"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=5, help="that are timed")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    with (
        tempfile.TemporaryDirectory(dir=".") as folder,
        buckets.serving(Path(folder).absolute() / "s3") as server,
        buckets.Proxy(server.port) as proxy,
    ):
        bucket, proxy.delay.value = buckets.Bucket(server, proxy), 0.03

        def measure(job, port):
            return run(2, lambda _: job(Setting(), bucket, port, arguments.rounds), DEADLINE)[0]

        if "direct" in arguments.only:
            show("on loopback", measure(in_bucket, server.port))
        if "delayed" in arguments.only:
            show("with 30 ms more", measure(in_bucket, proxy.port))
        if "tier" in arguments.only:
            memcpy, commit = measure(through_tier, proxy.port).values()
            ratio = median(commit) / median(memcpy)
            print(f"Local commit: {spread(commit)} ms; memcpy: {spread(memcpy)}; {ratio:.2f}.")


if __name__ == "__main__":
    main()
