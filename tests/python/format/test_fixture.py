"""Checkpoints of every format so far still open. A fixture is never written again.

Running this file writes one in the current format, to the directory that it is given.
"""

import random
import sys

import numpy as np
import pytest
import torch
from torch import nn

import shardkeep
from native import FORMATS, ROOT
from ranks import cli, manifest_of, run
from test_format import assert_plain_values, plain_values
from test_ordinary_state import assert_same_forms, comparable_values, tensors_in_every_form
from training import Box, Job, assert_same, local, stitch, under


def ramp(shape, start):
    return torch.arange(start, start + torch.Size(shape).numel()).reshape(shape) / 4


class Sample(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 3)
        self.frozen = nn.Linear(3, 1, bias=False).requires_grad_(False)
        self.head = nn.Linear(3, 5, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("seen", torch.zeros(2, dtype=torch.bfloat16))


EXPECTED = {
    "model/embedding.weight": ramp((5, 3), 0),
    "model/frozen.weight": ramp((1, 3), 100),
    "optimizer/embedding.weight/exp_avg": ramp((5, 3), 200),
    "optimizer/embedding.weight/exp_avg_sq": ramp((5, 3), 300),
    "optimizer/embedding.weight/step": torch.tensor(7.0),
}


@pytest.mark.parametrize("number", FORMATS)
def test_a_format_is_read_and_verified(number):
    assert manifest_of(FORMATS[number])["version"] == number
    tensors = shardkeep.read(FORMATS[number])
    extra = {"head.weight": ramp((5, 3), 0), "seen": torch.ones(2, dtype=torch.bfloat16)}
    assert_same(under("model", tensors), under("model", EXPECTED) | extra)
    assert_same(under("optimizer", tensors), under("optimizer", EXPECTED))
    assert cli("verify", FORMATS[number]).returncode == 0


@pytest.mark.parametrize(("ranks", "strategy"), [(2, "full_shard"), (3, "zero"), (1, "local")])
@pytest.mark.parametrize("number", FORMATS)
def test_a_format_resumes(number, ranks, strategy):
    def script(rank):
        job, values, position = Job(strategy, Sample), Box(), Box()
        with job.keeper(values=values, position=shardkeep.per_rank(position)) as keeper:
            assert keeper.load(FORMATS[number]) == 7
        assert_plain_values(values.state)
        assert position.state == {"batch": 10 + rank % 2}
        assert job.bare.seen.tolist() == [rank + 1 if ranks == 2 else 1] * 2
        assert job.optimizer.param_groups[0]["lr"] == 0.125
        if rank < 2:
            assert random.random() == random.Random(rank).random()
            assert np.random.rand() == np.random.RandomState(rank).rand()
            assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(rank))
        return job.held()

    assert_same(stitch(run(ranks, script)), EXPECTED)


def test_the_fixture_of_tilings_is_read_by_them():
    fixture = ROOT / "tests/fixtures/format-2-tilings"
    assert any(len(run) == 7 for row in manifest_of(fixture)["tilings"] for run in row["runs"])
    assert cli("verify", fixture).returncode == 0

    def script(rank):
        job = Job("full_shard", Sample)
        with job.keeper() as keeper:
            keeper.load(fixture)
        return job.held()

    assert_same(stitch(run(2, script)), EXPECTED)


def test_the_values_that_format_2_has_added_are_read():
    objects, forms = Box(), Box()
    with shardkeep.Keeper() as keeper:
        keeper.track(objects=objects, forms=forms)
        keeper.load(FORMATS[2])
    assert repr(objects.state) == repr(comparable_values())
    assert_same_forms(forms.state)


def write_fixture(rank, directory):
    job = Job("full_shard", Sample)
    weight = job.bare.embedding.weight
    position = shardkeep.per_rank(Box(batch=10 + rank))
    added = {"objects": Box(**comparable_values()), "forms": Box(**tensors_in_every_form())}
    with job.keeper(values=Box(**plain_values()), position=position, **added) as keeper:
        weight.grad = torch.zeros_like(weight)
        for _ in range(7):
            job.optimizer.step()
        state = job.optimizer.state[weight]
        tensors = (weight, job.bare.frozen.weight, state["exp_avg"], state["exp_avg_sq"])
        for tensor, whole in zip(tensors, EXPECTED.values(), strict=False):
            local(tensor).data.copy_(whole.tensor_split(2)[rank])
        job.bare.seen.fill_(rank + 1)
        job.optimizer.param_groups[0]["lr"] = 0.125
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(rank)
        keeper.mark()
        if rank == 0:
            keeper.save(directory)


if __name__ == "__main__":
    run(2, lambda rank: write_fixture(rank, sys.argv[1]))
