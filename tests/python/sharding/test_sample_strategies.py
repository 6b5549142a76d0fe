"""The strategies in samples/, as they are built against an installed tree."""

import functools
import shutil
import sys
from pathlib import Path

import pytest
import torch

import shardkeep
from counted_gpt import train_gpt
from native import ROOT, assert_passes_all, check_plugin, output_of
from ranks import BUILD, error_of, manifest_of, run, strategies_in
from sandbox import Hosts, sandboxed
from sharded import SAMPLES, Block, Net, make_optimizer, own_config, sample_config, train
from training import assert_same, seeded


def test_diloco_sends_at_most_a_fortieth_of_ddps_bytes():
    of_ddp, _ = train_gpt(None, 3)
    of_diloco, loss = train_gpt(sample_config("diloco", local_steps=50), 50)
    assert of_ddp / 60 < of_diloco <= of_ddp / 40
    assert loss < 3.5  # from 5


def test_int8_sends_at_most_half_of_full_shards_bytes_for_a_loss_within_one_percent():
    exact_bytes, exact_loss = train_gpt(sample_config("full_shard"), 200)
    sent, loss = train_gpt(sample_config("int8_shard"), 200)
    assert exact_bytes / 4 < sent <= exact_bytes / 2
    assert loss == pytest.approx(exact_loss, rel=0.01)
    assert loss != exact_loss < 2.8


def test_beside_bf16_compute_it_does_so_if_it_keeps_its_codes():
    def bytes_of(config):
        config["strategy"]["compute"] = "bf16"
        return train_gpt(config, 3)[0]

    sent = bytes_of(sample_config("int8_shard", keep_codes=True))
    assert sent <= bytes_of(sample_config("full_shard")) / 2


@pytest.mark.parametrize("keep_codes", [False, True])
def test_int8_resumes_exactly_and_does_not_depend_on_the_ranks(keep_codes):
    def leg(last, saves, rank):
        config = sample_config("int8_shard", block=16, keep_codes=keep_codes)
        with shardkeep.Keeper(config) as keeper:
            model = keeper.shard(seeded(Net), [Block])
            keeper.track(model=model, optimizer=(optimizer := make_optimizer(model)))
            first = keeper.load()
            output = model(torch.ones(5)).item()
            train(model, optimizer, range(first, 3))
            if saves and rank == 1:
                keeper.save()
            train(model, optimizer, range(3, last), micro_batches=2)
            return output, keeper.state_dict("model")

    _, unbroken = run(3, functools.partial(leg, 6, True))[0]
    output, resumed = run(3, functools.partial(leg, 6, False))[0]
    assert_same(resumed, unbroken)
    assert run(2, functools.partial(leg, 3, False))[0][0] == output


@pytest.mark.parametrize("name", ["diloco", "int8_shard"])
def test_a_sample_is_short_and_trains_from_cpp_and_python_when_toml_names_it(name):
    assert len((ROOT / f"samples/{name}/{name}.cpp").read_text().splitlines()) < 200
    Path("plugins").mkdir()
    shutil.copy(SAMPLES / f"{name}.so", "plugins")
    Path("shardkeep.toml").write_text(f'[strategy]\nname = "{name}"\nplugin_dirs = ["plugins"]\n')
    torchrun = Path(sys.executable).with_name("torchrun"), "--standalone", "--nproc-per-node=2"
    output_of(*torchrun, "--no-python", BUILD / "installed/train_gpt", __file__, "2")
    assert strategies_in("checkpoints/checkpoint-2")["model"] == name

    def in_python(rank):
        sys.path.insert(0, str(ROOT / "samples"))
        import gpt

        with shardkeep.Keeper() as keeper:
            model = keeper.shard(gpt.GPT(), [gpt.Block])
            keeper.track(
                model=model, optimizer=(optimizer := torch.optim.AdamW(model.parameters()))
            )
            assert keeper.load() == 2
            model(gpt.batch(rank, 2)).backward()
            optimizer.step()
            if rank == 1:
                keeper.save()

    run(2, in_python)
    values = {
        one["name"]: one["value"] for one in manifest_of("checkpoints/checkpoint-3")["values"]
    }
    assert values.get("@strategy:model") == ({"steps": 3} if name == "diloco" else None)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("diloco", {}),
        ("diloco", {"group_size": 2}),
        ("int8_shard", {"block": 4, "keep_codes": True}),
    ],
    ids=str,
)
def test_a_sample_passes_the_checks(name, options):
    assert_passes_all(SAMPLES / f"{name}.so", "--ranks", "2,3,4" if options else "1,3", **options)


def test_int8_is_held_to_a_tolerance_that_it_comes_near():
    passed = assert_passes_all(SAMPLES / "int8_shard.so")
    assert passed["tolerance"].startswith("its errors reach 0.0039 in weights and 0.002")
    assert check_plugin(SAMPLES / "diloco.so", "--only", "tolerance")["passed"]["tolerance"] == (
        "it declares none, and is exact"
    )


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("diloco", {"outer_momentum": 1.5}, "'outer_momentum' must be a number from 0 to 1"),
        ("diloco", {"outer_lr": "fast"}, "'outer_lr' must be a number from 0 to 10"),
        ("int8_shard", {"keep_codes": 1}, "'keep_codes' must be true or false"),
    ],
)
def test_a_wrong_option_is_named(name, options, message):
    assert message in error_of(shardkeep.Keeper, sample_config(name, **options))


def test_a_strategy_sees_the_parameters_and_the_hosts():
    def rank_main(rank):
        with shardkeep.Keeper(own_config("lossy_owners", fault="reports")) as keeper:
            model = torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.Linear(20, 30))
            model.gain = torch.nn.Parameter(torch.ones(()))
            return error_of(keeper.shard, model, [model[1]])

    reports = sandboxed(lambda: run(3, rank_main, place=Hosts(2).placing(1, 0, 1)))
    assert set(reports) == {
        "strategy 'lossy_owners': hosts 0 1 0; gain()@0 0.weight(3,5,)@1 0.bias(3,)@16; "
        "1.weight(30,20,)@0 1.bias(30,)@600"
    }
