import math

import pytest
import torch
from safetensors.torch import save_file

import shardkeep
from ranks import cli, report, run
from training import Box, Job


def save(path, **state):
    with shardkeep.Keeper() as keeper:
        keeper.track(box=Box(**state))
        keeper.save(path)


def differences(*arguments):
    return {one["name"]: one for one in report("diff", *arguments, status=1)["tensors"]}


def test_the_same_state_on_two_layouts_is_the_same_and_a_step_later_it_is_not():
    def script(rank):
        job = Job("full_shard")
        with job.keeper() as keeper:
            for _ in range(2):
                job.step()
                keeper.save()

    run(2, script)
    with Job("local").keeper() as keeper:
        keeper.load("checkpoints/checkpoint-1")
        keeper.save("whole")
    same = report("diff", "checkpoints/checkpoint-1", "whole")
    assert (same["same"], same["compared"]) == (True, 24)

    first, second = shardkeep.read("whole"), shardkeep.read("checkpoints")
    found = differences("whole", "checkpoints")
    assert found.keys() == first.keys()
    for name, one in found.items():
        change = second[name].double() - first[name].double()
        assert (one["differing"], one["numbers"]) == (change.count_nonzero(), change.numel())
        assert one["largest"] == change.abs().max()
        assert one["relative"] == pytest.approx((change.norm() / first[name].norm()).item())
    chosen = differences("whole", "checkpoints", "--object", "model", "--keys", "head.*")
    assert list(chosen) == ["model/head.bias", "model/head.weight"]


@pytest.mark.parametrize(
    "dtype",
    [
        *("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"),
        *("int64", "int32", "int16", "int8", "uint8"),
    ],
)
def test_every_dtype_is_measured_as_torch_reads_it(dtype):
    numbers = torch.randn(2, 3000, generator=torch.Generator().manual_seed(1)) * 20
    first, second = (numbers.abs() if dtype == "uint8" else numbers).to(getattr(torch, dtype))
    save_file({"x": first.clone()}, "first.safetensors")
    save_file({"x": second.clone()}, "second.safetensors")
    one = differences("first.safetensors", "second.safetensors")["x"]
    change = second.double() - first.double()
    assert one["largest"] == change.abs().max()
    assert one["relative"] == pytest.approx((change.norm() / first.double().norm()).item())


def test_shapes_dtypes_nans_missing_tensors_and_small_state_are_told_apart():
    ones, nan = torch.ones(2), torch.tensor([math.nan, 1])
    same = {"nan": nan, "big": torch.zeros(3_000_000)}
    save("a", **same, shape=ones, dtype=ones + 1, broken=ones + 0, old=ones + 2, rate=0.1)
    same["big"][-1] = 0.5
    changed = {"shape": torch.ones(3), "dtype": (ones + 1).half(), "broken": nan.clone()}
    save("b", **same, **changed, new=ones, rate=0.2)
    found = report("diff", "a", "b", status=1)
    tensors = {one["name"].removeprefix("box/"): one for one in found["tensors"]}
    assert sorted(tensors) == ["big", "broken", "dtype", "shape"]
    assert (tensors["big"]["differing"], tensors["big"]["largest"]) == (1, 0.5)
    assert tensors["broken"]["not_finite"] == 1
    assert (tensors["dtype"]["dtypes"], tensors["dtype"]["differing"]) == (["F32", "F16"], 0)
    assert tensors["shape"]["shapes"] == [[2], [3]]
    assert (found["only_in_first"], found["only_in_second"]) == (["box/old"], ["box/new"])
    assert {"name": "box/rate", "first": 0.1, "second": 0.2} in found["values"]
    assert "differ: 4 of 5 tensors; 2 in only one" in cli("diff", "a", "b").stdout


def test_damage_is_an_error_and_no_difference(tmp_path):
    save("a", x=torch.ones(9))
    save("b", x=torch.ones(9))
    (file,) = tmp_path.glob("b/*data0*")
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    assert "b is damaged" in report("diff", "a", "b", status=1)["error"]
