"""State that torch.save takes comes back as it was, with no pickle."""

import argparse
import array
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import io
import math
import os
import random
import re
import subprocess
import types
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.torch_version import TorchVersion

import shardkeep
from ranks import error_of, run
from shardkeep import _tree
from training import Box, Job

Point = collections.namedtuple("Point", ["x", "y"])


class Phase(enum.IntFlag):
    WARM = 1
    DECAY = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Best:
    loss: float
    at: Point


class History(list):
    name = ""


class Doubled:
    """Keeps something in its own form."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __getstate__(self):
        return {"twice": self.tensor * 2}

    def __setstate__(self, state):
        self.tensor = state["twice"] / 2


def round_trip(**state):
    fresh = Box()
    with shardkeep.Keeper() as keeper:
        keeper.track(thing=Box(**state))
        keeper.save()
        keeper.track(thing=fresh)
        keeper.load()
    return fresh.state


def comparable_values():
    return {
        "files": {
            "caf\udce9": ["caf\udce9.jpg"],
            "\udcff": Path("\udcff"),
            "é\udcfe": torch.ones(1),
        },
        "numbers": [decimal.Decimal("0.10"), fractions.Fraction(1, 3), range(2, 9, 3)],
        "labels": [uuid.UUID(int=7), TorchVersion("2.16.0+cu132")],
        "times": [datetime.date(2026, 1, 2), datetime.datetime(2026, 1, 2, 3, 4, 5, 6)],
        "others": [datetime.timedelta(-1, 2, 3), bytearray(b"\0\xff"), np.str_("é")],
        "records": [Point(1, (2,)), Phase.WARM | Phase.DECAY, Best(0.5, Point(3, 4))],
        "namespaces": [argparse.Namespace(lr=0.1), types.SimpleNamespace(inner=Point(0, 0))],
        "keys": {Point(1, 2): 3, Phase.WARM: 4},
    }


def test_values_come_back_equal_and_of_their_types():
    assert repr(round_trip(**comparable_values())) == repr(comparable_values())


@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_numpys_own_kinds_of_array_come_back():
    arrays = {
        "masked": np.ma.array([1.0, 9.0], mask=[False, True], fill_value=-1, hard_mask=True),
        "unmasked": np.ma.array([1, 2]),
        "matrix": np.matrix([[1, 2], [3, 4]]),
        "records": np.rec.array([(1, 0.5)], [("step", "i8"), ("loss", "f4")]),
    }
    state = round_trip(**arrays, mean_of_nothing=np.ma.masked)
    assert state.pop("mean_of_nothing").mask
    assert repr(state) == repr(arrays)
    assert state["masked"].hardmask


def test_a_scripts_own_classes_come_back():
    history = History([1, 2])
    history.name = "loss"
    state = round_trip(
        history=history,
        doubled=Doubled(torch.arange(3.0)),
        stream=io.BytesIO(b"abc"),
        labels=np.array([["a", "bc"]]),
    )
    assert (type(state["history"]), state["history"], state["history"].name) == (
        History,
        [1, 2],
        "loss",
    )
    assert state["doubled"].tensor.tolist() == [0, 1, 2]
    assert (state["stream"].read(), state["labels"].tolist()) == (b"abc", [["a", "bc"]])


def test_generators_within_state_go_on_with_the_same_draws():
    def draws(state):
        first = torch.rand(1, generator=state["torch"]).item()
        return [first, *(state[key].random() for key in ("python", "numpy", "legacy"))]

    state = {
        "torch": torch.Generator().manual_seed(1),
        "python": random.Random(2),
        "numpy": np.random.Generator(np.random.Philox(3)),
        "legacy": np.random.RandomState(4),
    }
    draws(state)
    assert draws(round_trip(**state)) == draws(state)


def tensors_in_every_form():
    square = torch.arange(12.0).view(3, 4)
    waves = torch.complex(square, -square)
    return {
        "column major": square.T,
        "a column": square[:, 1],
        "expanded": square[:1].expand(5, 4),
        "conjugate": waves.conj().T,
        "negated": waves.conj().imag,
        "trained": square.clone().requires_grad_(),
        "parameter": nn.Parameter(square.clone(), requires_grad=False),
    }


def assert_same_forms(state):
    def form(one):
        return type(one), one.stride(), one.is_conj(), one.is_neg(), one.requires_grad

    for name, expected in tensors_in_every_form().items():
        assert form(state[name]) == form(expected), name
        assert torch.equal(state[name], expected), name


def test_tensors_come_back_with_their_strides_and_flags():
    assert_same_forms(round_trip(**tensors_in_every_form()))
    assert np.isfortran(round_trip(array=np.ones((2, 3)).T)["array"])


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_sparse_tensors_come_back(layout):
    blocks = {"blocksize": (2, 2)} if layout.startswith("b") else {}
    sparse = torch.eye(4).roll(1, 0).to_sparse(layout=getattr(torch, f"sparse_{layout}"), **blocks)
    loaded = round_trip(sparse=sparse)["sparse"]
    assert loaded.layout == sparse.layout
    assert torch.equal(loaded.to_dense(), sparse.to_dense())


def test_a_tensor_in_two_places_is_one_again():
    shared = torch.ones(2, 3).T
    state = round_trip(first=shared, more=[shared, shared.clone()])
    assert state["first"] is state["more"][0]
    assert state["first"] is not state["more"][1]


def test_an_object_in_two_places_is_one_again():
    draws, history = random.Random(0), History()
    state = round_trip(first=[draws, history], second=[draws, history, History()])
    assert list(map(id, state["first"])) == list(map(id, state["second"][:2]))
    assert state["second"][2] is not state["second"][1]


def test_a_models_extra_state_may_share_a_tensor():
    class Scaled(nn.Module):
        def get_extra_state(self):
            return {"scale": self.scale}

        def set_extra_state(self, state):
            self.scale = state["scale"]

    saved, fresh = (nn.Sequential(Scaled(), Scaled()) for _ in range(2))
    saved[0].scale = saved[1].scale = torch.ones(1)
    fresh[0].scale = fresh[1].scale = torch.zeros(1)
    with shardkeep.Keeper() as keeper:
        keeper.track(model=saved)
        keeper.save()
        keeper.track(model=fresh)
        keeper.load()
    assert (fresh[0].scale, fresh[0].scale is fresh[1].scale) == (1, True)


def test_an_object_within_state_is_read_on_one_rank_without_a_collective():
    class Reader(Box):
        def state_dict(self):
            return self.state["read"]()

    def script(rank):
        job = Job("shard_grad_op")
        with job.keeper(outer=Box(inner=Reader(read=job.model.state_dict))) as keeper:
            job.step()
            with torch.no_grad():
                job.loss()
            if rank == 0:
                keeper.save().wait()
            job.train(2)
            gathers = Box(inner=Reader(read=job.bare.first.bias.full_tensor))
            assert "issues a collective" in error_of(keeper.track, thing=gathers)

    run(2, script)


class WarmUpThen(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.later = lr_scheduler.StepLR(optimizer, 2)
        super().__init__(optimizer)

    def get_lr(self):
        self.later.step()
        return self.later.get_last_lr()


@pytest.mark.filterwarnings("ignore:Detected call")
def test_an_object_with_a_state_dict_within_state_is_loaded_through_it():
    saved, fresh = (WarmUpThen(torch.optim.SGD([nn.Parameter(torch.ones(1))])) for _ in range(2))
    for _ in range(3):
        saved.step()
    later = fresh.later
    with shardkeep.Keeper() as keeper:
        keeper.track(scheduler=saved)
        keeper.save()
        assert keeper.state_dict("scheduler")["later"]["last_epoch"] == 4
        keeper.track(scheduler=fresh)
        keeper.load()
        assert (fresh.later, later.last_epoch) == (later, 4)
        fresh.later = None
        assert "make that object before the load" in error_of(keeper.load)


def test_a_class_that_a_load_would_not_make_is_refused_when_it_is_tracked():
    class Local:
        pass

    with shardkeep.Keeper() as keeper:
        for value in (
            Local(),
            subprocess.CompletedProcess([], 0),
            torch.distributions.ExpTransform(),
        ):
            assert "cannot be saved without pickle" in error_of(keeper.track, thing=Box(a=value))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("os:mkdir", "import that class"),
        ("this:Anything", "import that class"),
        ("io:FileIO", "only a pickle could make"),
        ("torch.nn:Linear", "only a pickle could make"),
        ("_pytest.monkeypatch:MonkeyPatch", "only a pickle could make"),
    ],
)
def test_a_checkpoint_cannot_name_code_of_its_choice(name, expected, capsys):
    node = {"$object": {"arguments": ["made", "w"], "state": None}, "class": name, "id": "a"}
    assert expected in error_of(_tree.decode, node, None, None, _tree.Context(Box()))
    assert not Path("made").exists()
    assert not capsys.readouterr().out


def test_a_checkpoint_cannot_have_a_load_call_what_it_stores():
    parts = {"state": {"append": {"$code": None}}, "items": [1]}
    node, calls = {"$object": parts, "class": "argparse:Namespace", "id": "a"}, []
    with pytest.raises(TypeError):
        _tree.decode(node, None, argparse.Namespace(append=calls.append))
    assert not calls


def test_views_of_one_tensor_are_so_again():
    flat = torch.arange(20.0)[4:]
    views = {
        "rows": flat.view(4, 4)[1:3],
        "column": flat.view(4, 4)[:, 2],
        "one": flat[9].expand(3),
    }
    apart = list(torch.arange(4.0).split(2))
    loaded = round_trip(**views, flat=flat, apart=apart)
    for state in (loaded, {"flat": flat}):
        state["flat"].mul_(-1)
    for key, view in views.items():
        assert torch.equal(loaded[key], view)
        assert loaded[key].stride() == view.stride()
    assert [one.untyped_storage().nbytes() for one in loaded["apart"]] == [8, 8]


class Packed(torch.optim.Optimizer):
    """It decays both of its averages through the tensor that they are views of."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if not (state := self.state[parameter]):
                state["both"] = parameter.new_zeros(2, *parameter.shape)
                state["mean"], state["square"] = state["both"]
            state["both"].mul_(0.5)
            state["mean"].add_(parameter.grad)
            state["square"].add_(parameter.grad.square())
            parameter.sub_(0.05 * state["mean"] / (1 + state["square"]))


@pytest.mark.parametrize("steps_before_the_load", [0, 1])
def test_an_optimizer_with_views_in_its_state_resumes_exactly(steps_before_the_load):
    job = Job("local", optimizer=Packed)
    with job.keeper() as keeper:
        job.train(2)
        keeper.save()
        expected = job.train(3)
    resumed = Job("local", seed=1, optimizer=Packed)
    with resumed.keeper() as keeper:
        resumed.train(steps_before_the_load)
        before = [state["both"] for state in resumed.optimizer.state.values()]
        resumed.steps = keeper.load()
        after = [state["both"] for state in resumed.optimizer.state.values()]
        assert all(old is new for old, new in zip(before, after, strict=False))
        assert resumed.train(3) == expected


def test_rarer_values_of_python_numpy_and_torch_come_back():
    ones = torch.ones(2, 3)
    values = {
        "python": [
            slice(1, None, 2),
            datetime.time(1, 2),
            re.compile("a+", re.I),
            array.array("h", [1]),
        ],
        "mappings": [collections.defaultdict(collections.deque, a=1), collections.UserDict(b=2)],
        "records": np.array([(1.5, True)], [("seen", "f4"), ("done", "?")]),
        "numpy": [np.array([[None], ["a"]]), np.array([b"ab"]), np.datetime64("2026-01-02")],
        "kinds": [np.dtype(">f4"), torch.per_tensor_affine, torch.channels_last, torch.strided],
        "result": ones.topk(1),
        "quantized": [
            torch.quantize_per_tensor(ones, 0.3, 1, torch.qint8),
            torch.quantize_per_channel(
                ones, torch.rand(3) + 0.1, torch.ones(3).long(), 1, torch.quint8
            ),
        ],
    }
    assert repr(round_trip(**values)) == repr(values)


class WithUnit(torch.Tensor):
    pass


def test_a_subclass_of_tensor_keeps_its_class_and_attributes():
    length = torch.arange(3.0).as_subclass(WithUnit)
    length.unit = "metre"
    loaded = round_trip(length=length)["length"]
    assert (type(loaded), vars(loaded), loaded.tolist()) == (WithUnit, {"unit": "metre"}, [0, 1, 2])


def test_a_function_that_training_has_changed_comes_back_unless_it_is_a_librarys(caplog):
    def state(loss, own, factor, other):
        return Box(
            loss=loss, own=own, weigh=functools.partial(torch.mul, other=factor), other=other
        )

    fresh = state(nn.functional.mse_loss, round_trip, 1.0, os.getcwd)
    with shardkeep.Keeper() as keeper:
        keeper.track(thing=state(nn.functional.l1_loss, comparable_values, 0.5, os.abort))
        keeper.save()
        keeper.track(thing=fresh)
        keeper.load()
    loss, own, weigh, other = fresh.state.values()
    assert (loss, own, other) == (nn.functional.l1_loss, comparable_values, os.getcwd)
    assert weigh(torch.tensor(4)) == 2
    (warning,) = caplog.messages
    assert "had the function posix:abort" in warning


def test_an_operator_that_training_has_chosen_comes_back():
    fresh = Box(squash=torch.sigmoid, shape=math.cos)
    with shardkeep.Keeper() as keeper:
        keeper.track(thing=Box(squash=torch.tanh, shape=math.sin))
        keeper.save()
        keeper.track(thing=fresh)
        keeper.load()
    assert fresh.state == {"squash": torch.tanh, "shape": math.sin}


def test_a_librarys_function_comes_back_if_the_script_allows_it():
    fresh = Box(average=np.mean, squash=np.tanh)
    with shardkeep.Keeper() as keeper, torch.serialization.safe_globals([np.median]):
        keeper.track(thing=Box(average=np.median, squash=np.tanh))
        keeper.save()
        keeper.track(thing=fresh)
        keeper.load()
    assert fresh.state == {"average": np.median, "squash": np.tanh}
