"""State that training creates, which a new job lacks until the load."""

import collections
import functools
import logging

import pytest
import torch
from torch import nn

from engines import Job, train_on_from
from ranks import error_of, run
from training import Box, Net


class Centred(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", None)

    def forward(self, x):
        self.mean = x.mean(0) if self.mean is None else self.mean
        return super().forward(x - self.mean)

    def _load_from_state_dict(self, state, prefix, *rest):
        if f"{prefix}mean" in state:
            self.mean = torch.empty_like(state[f"{prefix}mean"])
        super()._load_from_state_dict(state, prefix, *rest)


class Remembering(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("bank", torch.zeros(1, 5))

    def forward(self, x):
        self.bank = torch.cat([self.bank, x[:1]])
        return super().forward(x + self.bank.mean(0))


class WithAHook(Remembering):
    def __init__(self):
        super().__init__()
        self.register_load_state_dict_pre_hook(self.make_room)

    @staticmethod
    def make_room(module, state, prefix, *rest):
        module.bank = torch.empty_like(state[f"{prefix}bank"])


class WithALateKey(Net):
    centre = None

    def forward(self, x):
        self.centre = x.mean(0) if self.centre is None else self.centre
        return super().forward(x - self.centre)

    def state_dict(self, *args, **kwargs):
        late = {} if self.centre is None else {"centre": self.centre}
        return super().state_dict(*args, **kwargs) | late

    def load_state_dict(self, state, strict=True):
        self.centre = (state := dict(state)).pop("centre", None)
        return super().load_state_dict(state, strict)


@pytest.mark.parametrize(
    ("make", "engine"),
    [
        (Centred, "local"),
        (WithAHook, "local"),
        (WithALateKey, "local"),
        (WithAHook, "fsdp2 full_shard"),
    ],
)
def test_a_models_own_loading_code_makes_room(make, engine):
    script = functools.partial(train_on_from, engine=engine, make=make)
    ranks = 1 if engine == "local" else 2
    assert run(ranks, lambda _: script(0)) == run(ranks, lambda _: script(3))


def test_without_such_code_another_shape_is_a_mismatch_that_changes_nothing():
    def script(_):
        saved, fresh = Job("local", Remembering), Job("local", Remembering, seed=1)
        fresh.bare.register_load_state_dict_pre_hook(lambda *_: None)
        before = fresh.bare.first.weight.clone()
        with saved.keeper() as keeper:
            saved.train(2)
            keeper.save()
        with fresh.keeper() as keeper:
            assert "bank is F32 [3, 5] there" in error_of(keeper.load)
        assert torch.equal(fresh.bare.first.weight, before)

    run(1, script)


class Meter:
    def __init__(self, unit="s"):
        self.unit, self.total = unit, torch.zeros(())

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Node:
    def __init__(self, parent=None):
        self.parent = parent
        self.children = [] if parent else [Node(self) for _ in range(4)]


def test_objects_that_are_made_on_first_use_or_lead_back_to_each_other_come_back():
    def fresh():
        return Box(
            meters=collections.defaultdict(Meter),
            logger=logging.getLogger("train"),
            loss=nn.CrossEntropyLoss(torch.ones(3)),
        )

    def script(_):
        saved, loaded = fresh(), fresh()
        saved.state["meters"]["time"].total += 2
        saved.state["meters"]["size"] = Meter("B")
        saved.state["loss"].weight[0] = 5
        teacher = nn.BatchNorm1d(2).state_dict()
        saved.state |= {"tree": Node(), "mix": torch.distributions.Beta(2, 6), "teacher": teacher}
        with Job("local").keeper(box=saved) as keeper:
            keeper.save()
            keeper.track(box=loaded)
            keeper.load()
        state = loaded.state
        meters = [(one.unit, one.total.item()) for one in state["meters"].values()]
        assert meters == [("s", 2), ("B", 0)]
        assert state["meters"].default_factory is Meter
        assert state["logger"] is logging.getLogger("train")
        assert state["loss"].weight.tolist() == [5, 1, 1]
        assert [one.parent for one in state["tree"].children] == [state["tree"]] * 4
        assert state["mix"].mean == 0.25
        assert state["teacher"]._metadata == teacher._metadata

    run(1, script)
