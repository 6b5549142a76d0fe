"""Each optimizer and scheduler of torch and pytorch_optimizer, against torch's own round trip."""

import contextlib
import inspect
import io
import random

import numpy as np
import pytest
import pytorch_optimizer as others
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler

import shardkeep
from ages import find
from ranks import run
from training import as_bytes, local, wrap
from variants import sampling

pytestmark = pytest.mark.filterwarnings("ignore")

SAVED_AT, STEPS = 4, 12


def classes_in(module, base):
    found = (one for one in vars(module).values() if isinstance(one, type) and one is not base)
    return {
        f"{one.__module__.partition('.')[0]}.{one.__name__}": one
        for one in found
        if issubclass(one, base) and not one.__name__.startswith("_")
    }


OPTIMIZERS = classes_in(torch.optim, torch.optim.Optimizer) | classes_in(
    others, torch.optim.Optimizer
)
SCHEDULERS = classes_in(lr_scheduler, lr_scheduler.LRScheduler) | classes_in(
    others, lr_scheduler.LRScheduler
)
# One for each kind of state that is not plain.
UNUSUAL = [f"pytorch_optimizer.{name}" for name in ("SOAP", "TRAC", "Lookahead", "SCION", "Conda")]
UNUSUAL_UNDER_FSDP2 = [f"pytorch_optimizer.{name}" for name in ("Conda", "SGDSaI", "Nero")]
ABORT_UNDER_FSDP2 = {"pytorch_optimizer.DistributedMuon"}  # without Shardkeep too
# It never calls Optimizer.__init__, so it has no hooks.
REFUSED = {"pytorch_optimizer.SafeFP16Optimizer": "track the one that it wraps"}


def make_optimizer(kind, model):
    parameters, names = list(model.parameters()), list(inspect.signature(kind).parameters)
    matrices = [one for one in parameters if one.dim() == 2]
    if kind.__name__ == "SpectralSphere" or kind is find("torch.optim:Muon"):
        parameters = matrices
    elif "muon" in kind.__module__:
        vectors = [one for one in parameters if one.dim() == 1]
        parameters = [
            {"params": matrices, "use_muon": True},
            {"params": vectors, "use_muon": False},
        ]
    known = {
        "base_optimizer": torch.optim.AdamW,
        "num_iterations": 20,
        "num_data": 10,
        "max_iter": 2,
    }
    known |= {"params": parameters, "model": model}
    if "optimizer" in names:
        known["optimizer"] = torch.optim.AdamW(parameters)
    optimizer = kind(**{name: known[name] for name in names if name in known})
    getattr(optimizer, "train", bool)()
    return optimizer


def make_scheduler(kind, optimizer):
    known = {
        **dict.fromkeys(("step_size", "T_0", "first_cycle_steps"), 3),
        **dict.fromkeys(("T_max", "total_steps"), 20),
        "lr_lambda": lambda step: 0.9**step,
        "milestones": [6],
        "gamma": 0.5,
        "base_lr": 0.001,
        "max_lr": 0.1,
        "patience": 1,
    }
    names = inspect.signature(kind).parameters
    if "schedulers" in names:
        known["schedulers"] = [lr_scheduler.LinearLR(optimizer), lr_scheduler.StepLR(optimizer, 2)]
    return kind(optimizer=optimizer, **{name: known[name] for name in names if name in known})


class Run:
    def __init__(self, seed, strategy, optimizer, scheduler=None):
        for one in (torch.manual_seed, random.seed, np.random.seed):
            one(seed)
        self.model = wrap(nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4)), strategy)
        self.objects = {"model": self.model, "optimizer": make_optimizer(optimizer, self.model)}
        if scheduler:
            self.objects["scheduler"] = make_scheduler(scheduler, self.objects["optimizer"])

    def train(self, first, last):
        optimizer, scheduler = self.objects["optimizer"], self.objects.get("scheduler")
        needs_graph = type(optimizer).__name__ in ("AdaHessian", "SophiaH")
        for step in range(first, last):
            x = torch.randn(5, 6, generator=torch.Generator().manual_seed(step))

            @torch.enable_grad()
            def closure(x=x):
                optimizer.zero_grad()
                loss = (self.model(x) - x[:, :4]).square().mean()
                loss.backward(create_graph=needs_graph)
                return loss

            closure()
            optimizer.step(closure)
            if scheduler:
                scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
        return [as_bytes(local(weight)) for weight in self.model.parameters()]


def by_torch(*recipe):
    """The weights at the end, or else why torch gives nothing to compare with."""
    try:
        unbroken, file = Run(0, *recipe), io.BytesIO()
        unbroken.train(0, SAVED_AT)
        states = {name: one.state_dict() for name, one in unbroken.objects.items()}
        torch.save((states, torch.get_rng_state(), random.getstate(), np.random.get_state()), file)
        expected = unbroken.train(SAVED_AT, STEPS)
        resumed = Run(1, *recipe)
        states, *streams = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        for name, one in resumed.objects.items():
            one.load_state_dict(states[name])
        setters = torch.set_rng_state, random.setstate, np.random.set_state
        for put, state in zip(setters, streams, strict=True):
            put(state)
        return expected if resumed.train(SAVED_AT, STEPS) == expected else "torch's is not exact"
    except Exception as error:
        return f"it does not run here: {error!r:.100}"


def by_shardkeep(*recipe):
    first = Run(0, *recipe)
    with shardkeep.Keeper() as keeper:
        keeper.track(**first.objects)
        first.train(0, SAVED_AT)
        if not dist.is_initialized() or dist.get_rank() == 0:
            keeper.save()
    resumed = Run(1, *recipe)
    with shardkeep.Keeper() as keeper:
        keeper.track(**resumed.objects)
        return resumed.train(keeper.load(), STEPS)


def expecting_refusal(name):
    is_refused = name in REFUSED
    return (
        pytest.raises(shardkeep.Error, match=REFUSED[name])
        if is_refused
        else contextlib.nullcontext()
    )


@pytest.mark.parametrize("name", sampling(OPTIMIZERS, 20, *UNUSUAL, *REFUSED))
def test_an_optimizer_in_one_process(name):
    expected = by_torch("local", OPTIMIZERS[name])
    if isinstance(expected, str):
        pytest.skip(expected)
    with expecting_refusal(name):
        assert by_shardkeep("local", OPTIMIZERS[name]) == expected


@pytest.mark.parametrize(
    "name", sampling(OPTIMIZERS.keys() - ABORT_UNDER_FSDP2, 2, *UNUSUAL_UNDER_FSDP2)
)
def test_an_optimizer_under_fsdp2(name):
    def script(_):
        expected, reasons = by_torch("full_shard", OPTIMIZERS[name]), [None, None]
        dist.all_gather_object(reasons, isinstance(expected, str) and expected)
        if any(reasons):
            return next(filter(None, reasons))
        with expecting_refusal(name):
            assert by_shardkeep("full_shard", OPTIMIZERS[name]) == expected

    if reason := run(2, script)[0]:
        pytest.skip(reason)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler(name):
    recipe = "local", torch.optim.AdamW, SCHEDULERS[name]
    expected = by_torch(*recipe)
    if isinstance(expected, str):
        pytest.skip(expected)
    assert by_shardkeep(*recipe) == expected
