"""Samplers as scripts write them, with state of their own and no state_dict()."""

import collections
import itertools
import random
import types
from pathlib import Path

import numpy as np
import torch
from torch.utils import data

from loops import SAMPLES


class Counting(data.Sampler):
    """Its order follows from the passes before, by a count and by a list that it keeps."""

    def __init__(self):
        self.passes, self.order = 0, list(range(SAMPLES))

    def __len__(self):
        return SAMPLES

    def __iter__(self):
        self.passes += 1
        random.Random(self.passes).shuffle(self.order)
        return iter(self.order)


class ByName(data.Sampler):
    """Its state is text, objects, a queue, and a sampler within it that has generators."""

    def __init__(self):
        self.files = [Path(str(index)) for index in range(SAMPLES)]
        self.phase, self.recent = "first", collections.deque(maxlen=2)
        self.inner = {"only": Drawing()}

    def __len__(self):
        return SAMPLES

    def __iter__(self):
        self.phase += "+"
        self.recent.append((self.phase, frozenset(itertools.islice(self.inner["only"], 1))))
        random.Random(str(self.recent)).shuffle(self.files)
        return (int(file.name) for file in self.files)


class Drawing:
    def __init__(self):
        self.generators = [np.random.default_rng(1), random.Random(2), torch.Generator()]

    def __iter__(self):
        first, second, third = self.generators
        yield first.random() + second.random() + torch.rand((), generator=third).item()


class Rebuilt(data.Sampler):
    """It has a helper, a parameter and a table, and makes an inner sampler and a generator late."""

    def __init__(self):
        self.helper, self.rng = types.SimpleNamespace(passes=0), None
        self.shift = torch.nn.Parameter(torch.zeros((), dtype=torch.int64), requires_grad=False)
        self.table = np.array([(i, b"x") for i in range(SAMPLES)], [("index", int), ("tag", "S1")])
        self.inner = data.SequentialSampler(range(SAMPLES))

    def __len__(self):
        return SAMPLES

    def __iter__(self):
        self.helper.passes += 1
        self.shift += self.helper.passes
        self.rng = np.random.default_rng(int(self.shift))
        self.rng.shuffle(self.table)
        self.inner = data.SequentialSampler(range(SAMPLES))
        return (int(self.table["index"][place]) for place in self.inner)


class Pool:
    def __init__(self, indices):
        self.indices, self.taken = list(indices), 0

    def take(self):
        self.taken += 1
        return self.indices[self.taken % len(self.indices)]


class Balanced(data.Sampler):
    """It draws from helpers in a list, whose order changes too."""

    def __init__(self):
        self.pools = [Pool(range(7)), Pool(range(7, SAMPLES))]

    def __len__(self):
        return SAMPLES

    def __iter__(self):
        self.pools.reverse()
        return (self.pools[place % 2].take() for place in range(SAMPLES))
