"""A model of which every number is its step, so that a mixture of two checkpoints shows."""

import safetensors.torch
import torch
from torch import nn

import shardkeep
from ranks import cli
from training import local, wrap


class Stamped:
    def __init__(self, strategy="local"):
        self.model = wrap(nn.Sequential(*(nn.Linear(128, 128) for _ in range(4))), strategy)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1)
        for parameter in self.model.parameters():
            local(parameter).data.zero_()

    def step(self):
        for parameter in self.model.parameters():
            parameter.grad = -torch.ones_like(parameter)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def stamp(self):
        return stamp_of(map(local, self.model.parameters()))


def stamp_of(tensors):
    numbers = torch.cat([tensor.detach().flatten() for tensor in tensors]).unique().tolist()
    assert len(numbers) == 1, f"a mixture of {numbers}"
    return int(numbers[0])


def by_load(keeper, reader, path):
    step = keeper.load(path)
    assert reader.stamp() == step
    return step


def by_read(path):
    return stamp_of(one for name, one in shardkeep.read(path).items() if name.startswith("model/"))


def by_verify(path, *options):
    result = cli("verify", path, *options)
    assert result.returncode == 0, result.stdout + result.stderr
    return int(result.stdout.split("is whole: step ")[1].split(",")[0])


def by_export(path, out):
    result = cli("export", path, out)
    assert result.returncode == 0, result.stdout + result.stderr
    return stamp_of(safetensors.torch.load_file(f"{out}/model.safetensors").values())
