"""Each fragment in the pages on parallelism makes a checkpoint of the whole model."""

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardkeep
from layouts import llama
from manual import PAGES, blocks_of
from ranks import run
from training import assert_same, seeded, under

FRAGMENTS = [
    code
    for page in PAGES
    for language, file, code in blocks_of(page)
    if "parallelism" in page and language == "python" and not file
]


def linear():
    return nn.Linear(2, 2, bias=False)


def numbered_from_zero(rank):
    model = nn.Module()
    model.layers = nn.ModuleList([linear()])
    model.add_module("head" if rank else "embed", seeded(linear))
    return {"model": model, "first_layer": rank, "optimizer": torch.optim.SGD(model.parameters())}


def interleaved(rank):
    layers = nn.Sequential(*(linear() for _ in range(4)))
    stages = [layers[i : i + 1] for i in range(4)]
    optimizers = [torch.optim.SGD(one.parameters()) for one in stages]
    return {"rank": rank, "stages": stages, "optimizers": optimizers}


def saved_by(mark, names_of, then=""):
    (code,) = [one for one in FRAGMENTS if mark in one]

    def rank_main(rank):
        with shardkeep.Keeper() as keeper:
            exec(code + then, globals() | names_of(rank) | {"keeper": keeper})
            if rank == 1:
                keeper.save().wait()
            dist.barrier()

    run(2, rank_main)
    return under("model", shardkeep.read("checkpoints"))


CASES = [
    ("first_layer", numbered_from_zero, ["embed", "head", "layers.0", "layers.1"]),
    ("stages[", interleaved, ["0", "1", "2", "3"]),
]


@pytest.mark.parametrize(("mark", "names_of", "layers"), CASES)
def test_stages(mark, names_of, layers):
    assert sorted(saved_by(mark, names_of)) == [f"{layer}.weight" for layer in layers]


def test_sharding_by_hand():
    def names_of(rank):
        return {"tp_size": 2, "tp_rank": rank}

    saved = saved_by("declare_shard", names_of, then="keeper.track(model=layer)")
    assert saved["weight"].shape == (4096, 1024)


def test_pretrained_weights():
    model = seeded(llama)
    model.save_pretrained("SmolLM2-135M")
    names = {"config": model.config, "transformers": transformers, "fully_shard": fully_shard}
    assert_same(saved_by("from_config", lambda _: names), model.state_dict())


def test_each_fragment_is_run():
    assert len(FRAGMENTS) == len(CASES) + 2
