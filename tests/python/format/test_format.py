"""Promise 5: the files are safetensors and JSON, and hold every dtype and kind of value."""

import collections
import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

import shardkeep
from ages import find
from ranks import README, manifest_of, run
from training import STRATEGIES, Box, Job, Net, assert_near, assert_same, stitch, twin, under


class Normed(Net):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(5)
        self.first.requires_grad_(False)
        self.register_buffer("empty", torch.zeros(0, 3))

    def forward(self, x):
        return super().forward(self.norm(x))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_safetensors_and_pytorchs_reader_open_the_files(strategy):
    def script(rank):
        job = Job(strategy, Normed)
        with job.keeper() as keeper:
            job.train(2)
            keeper.save("saved")
        return job.held(), dict(job.bare.named_buffers())

    results = run(3, script)
    truth = stitch([held for held, _ in results])
    truth |= {f"model/{name}": buffer for name, buffer in results[0][1].items()}

    manifest = manifest_of("saved")
    names = [file["name"] for file in manifest["files"]]
    assert sorted([*names, "shardkeep.json", README]) == sorted(
        p.name for p in Path("saved").iterdir()
    )
    elements = collections.Counter()
    for name in names:
        with safe_open(f"saved/{name}", "pt") as file:
            for key, info in json.loads(file.metadata()["DCP_SHARDING_INFO"]).items():
                piece = file.get_tensor(key)
                if not key.startswith("@"):
                    box = zip(info["saved_offsets"], piece.shape, strict=True)
                    assert torch.equal(piece, truth[key][tuple(slice(a, a + n) for a, n in box)])
                    elements[key] += piece.numel()
    assert dict(elements) == {name: tensor.numel() for name, tensor in truth.items()}

    if reader := find("torch.distributed.checkpoint:HuggingFaceStorageReader"):
        loaded = {name: torch.full_like(tensor, 7) for name, tensor in truth.items()}
        dcp.load(loaded, storage_reader=reader("saved"))
        assert_same(loaded, truth)


DTYPES = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64
complex64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
float4_e2m1fn_x2""".split()  # noqa: SIM905
DTYPES = [name for name in DTYPES if find(f"torch:{name}")]


def random_bits(dtype, seed):
    top = 2 if dtype == torch.bool else 256
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(top, (5, 3 * dtype.itemsize), generator=generator).byte().view(dtype)


def test_every_dtype():
    def model(seed):
        module = nn.Module()
        for name in DTYPES:
            weight = nn.Parameter(random_bits(getattr(torch, name), seed), requires_grad=False)
            module.register_parameter(f"of_{name}", weight)
        return module

    def script(rank):
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model(0))
            keeper.save("saved")
            keeper.export("model", "out")

    run(2, script)
    expected, fresh = model(0).state_dict(), model(1)
    with shardkeep.Keeper() as keeper:
        keeper.track(model=fresh)
        keeper.load("saved")
    assert_same(fresh.state_dict(), expected)
    assert_same(under("model", shardkeep.read("saved")), expected)
    assert_same(load_file("out/model.safetensors"), expected)
    pieces = [load_file(file) for file in Path("saved").glob("*frozen*")]
    assert {t.dtype for one in pieces for t in one.values()} == {t.dtype for t in expected.values()}


@pytest.mark.parametrize("strategy", ["ddp", "zero"])
def test_channels_last_and_other_strides(strategy):
    class Conv(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(5, 7, 3, padding=1).to(memory_format=torch.channels_last)
            self.turned = nn.Parameter(torch.randn(4, 7).T)
            self.register_buffer("sliced", torch.randn(6, 8)[1::2, ::3])

        def forward(self, x):
            return self.conv(x[:, :, None, None].expand(-1, -1, 2, 2)).mean((2, 3)) @ self.turned

    def script(rank):
        job, fresh = Job(strategy, Conv), Job(strategy, Conv, seed=9)
        with job.keeper() as keeper:
            job.step()
            keeper.save()
            keeper.export("model", "out")
        with fresh.keeper() as keeper:
            keeper.load()
        assert_same(fresh.bare.state_dict(), job.bare.state_dict())
        assert_same(load_file("out/model.safetensors"), job.bare.state_dict())
        for parameter, state in getattr(fresh.optimizer, "optim", fresh.optimizer).state.items():
            assert state["exp_avg"].stride() == parameter.stride()
        assert not fresh.bare.conv.weight.is_contiguous()
        return job.held(), fresh.held()

    saved, loaded = map(stitch, zip(*run(2, script), strict=True))
    assert_same(loaded, saved)
    stored = shardkeep.read("checkpoints")
    assert_same({name: stored[name] for name in saved}, saved)


def plain_values():
    return {
        "numbers": [0, -1, 2**63, -(2**200), 0.1, 1.0, -0.0, 1e-320, math.inf, 2 - 3j, True, None],
        "text": ["", 'd\xe9j\xe0 "vu"\n\0 \U0001f642', b"\0\xff"],
        "containers": [(1, (2,)), {3, "a"}, frozenset([4]), collections.deque([5], 9), []],
        "keys": {2: "a", "2": "b", (1, 2): "c", "$tensor": "d", None: "e"},
        "ordered": collections.OrderedDict(z=1, a=2),
        "counter": collections.Counter({30: 1}),
        "default": collections.defaultdict(list, a=[1]),
        "large": {str(number): number for number in range(100, 0, -1)},
        "torch": [torch.bfloat16, torch.Size([2, 3]), torch.device("cpu"), Path("a/b")],
        "numpy": [np.float32(0.1), np.int64(7), np.bool_(True), np.arange(6.0).reshape(2, 3).T],
        "tensors": {1: torch.ones(2), "1": torch.zeros(3), "conj": torch.tensor([1j]).conj()},
    }


def assert_plain_values(actual):
    expected = plain_values()
    assert actual["containers"] == expected["containers"]
    assert list(map(type, actual["containers"])) == list(map(type, expected["containers"]))
    assert actual["containers"][3].maxlen == 9
    del actual["containers"], expected["containers"]
    assert repr(actual) == repr(expected)


def test_values_come_back_with_their_types():
    box = Box(**plain_values())
    with shardkeep.Keeper() as keeper:
        keeper.track(box=box)
        assert_plain_values(keeper.state_dict("box"))
        keeper.save()
        box.state = {}
        keeper.load()
    assert_plain_values(box.state)


def test_generators_and_a_modules_extra_state():
    class Counting(nn.Linear):
        calls = 0

        def get_extra_state(self):
            return {"calls": self.calls, "history": torch.arange(self.calls)}

        def set_extra_state(self, state):
            self.calls = len(state["history"])

    model = nn.Sequential(Counting(1, 1))
    generators = {"a": random.Random(), "b": np.random.default_rng(), "c": np.random.RandomState()}
    with shardkeep.Keeper() as keeper:
        keeper.track(model=model, **generators)
        model[0].calls = 3
        assert keeper.state_dict("model").keys() == model.state_dict().keys()
        keeper.save()
        draws = [generator.random() for generator in generators.values()]
        model[0].calls = 0
        keeper.load()
    assert model[0].calls == 3
    assert [generator.random() for generator in generators.values()] == draws


def test_the_manifest_grows_with_tensors_plus_files():
    def script(rank):
        with Job("full_shard").keeper() as keeper:
            return manifest_of(keeper.save(f"on-{ranks}").wait())

    sizes = []
    for ranks in (1, 4):
        manifest = run(ranks, script)[0]
        assert len(manifest.pop("files")) == 2 * ranks
        sizes.append(len(json.dumps({key: manifest[key] for key in ("tensors", "values")})))
    assert sizes[0] == sizes[1]
    assert_near(shardkeep.read("on-4"), twin(0))
