"""The trial by which keeper.shard finds out whether an optimizer works element by element."""

import threading

import pytorch_optimizer
import torch
import transformers
from torch import nn

import sharded
import shardkeep
from own_optimizers import Clipping, Delegating, sharing
from ranks import error_of, logged, run
from training import seeded

ELEMENTWISE = [
    *(torch.optim.Adagrad, torch.optim.RAdam, torch.optim.Rprop, torch.optim.SGD),
    *(pytorch_optimizer.Lion, pytorch_optimizer.AdaBelief, pytorch_optimizer.ScheduleFreeAdamW),
]


NOT_ELEMENTWISE = [
    *(torch.optim.Adafactor, torch.optim.LBFGS, transformers.Adafactor),
    *(pytorch_optimizer.Lamb, pytorch_optimizer.LARS, pytorch_optimizer.StableAdamW),
    *(pytorch_optimizer.Shampoo, pytorch_optimizer.SOAP, pytorch_optimizer.Prodigy),
    pytorch_optimizer.AdamP,
]


class FromAModel(torch.optim.Adafactor):
    def __init__(self, model):
        super().__init__(model.parameters())
        self.model, self.lock = model, threading.Lock()


class WithItsOwnList(torch.optim.SGD):
    def __init__(self, model):
        self.weights = list(model.parameters())
        super().__init__(self.weights)

    def step(self):
        for weight in (one for one in self.weights if one.grad is not None):
            weight.data -= weight.grad / weight.grad.norm()


class ThroughAModel(FromAModel):
    def step(self):
        self.model.zero_grad()


def test_an_optimizer_is_tried_before_it_steps_slices():
    def script(_):
        with shardkeep.Keeper() as keeper:
            model = keeper.shard(seeded(sharded.Net), [sharded.Block])
            streams = torch.get_rng_state()
            for kind in ELEMENTWISE:
                optimizer = kind(model.parameters())
                getattr(optimizer, "train", bool)()
                optimizer.step()
            for kind in NOT_ELEMENTWISE:
                message = error_of(kind(model.parameters()).step, torch.ones)
                assert f"{kind.__name__} does not work element by element" in message
            assert "element by element" in error_of(Clipping(model.parameters(), 0.5).step)
            assert torch.equal(torch.get_rng_state(), streams)
            Delegating(model.parameters(), 0.1).step()
            pytorch_optimizer.Lookahead(torch.optim.AdamW(model.parameters())).step()
            for optimizer in (
                pytorch_optimizer.Lookahead(pytorch_optimizer.Lamb(model.parameters())),
                FromAModel(model),
                WithItsOwnList(model),
            ):
                torch.optim.lr_scheduler.StepLR(optimizer, 1)
                assert "element by element" in error_of(optimizer.step)
            assert not logged
            ThroughAModel(model).step()
            assert "ThroughAModel could not be tried" in logged[0]
            wrapper = sharing(model.parameters(), 0.1)
            sharded.loss_of(model, 0).backward()
            wrapper.step()
            assert {state["step"].item() for state in wrapper.state.values()} == {1}

    run(2, script)


class ByOption(torch.optim.Optimizer):
    """It goes by the whole weight only in some groups, or from some size."""

    def __init__(self, groups, least=0):
        super().__init__(groups, {"lr": 0.1, "adapts": False, "least": least})

    def step(self):
        for group in self.param_groups:
            for weight in (one for one in group["params"] if one.grad is not None):
                is_large = weight.dim() == 2 and min(weight.shape) >= group["least"] > 0
                scale = weight.grad.norm() if group["adapts"] or is_large else 1
                weight.data -= group["lr"] * weight.grad / scale


def test_the_trial_has_each_kind_of_group_and_a_large_matrix():
    def script(_):
        with shardkeep.Keeper() as keeper:
            model = keeper.shard(nn.Sequential(*(nn.Linear(32, 32) for _ in range(12))))
            groups = [{"params": [one], "lr": 0.9**n} for n, one in enumerate(model.parameters())]
            ByOption([dict(one) for one in groups]).step()
            assert "element by element" in error_of(ByOption(model.parameters(), least=16).step)
            groups[-2]["adapts"] = True
            assert "element by element" in error_of(ByOption(groups).step)

    run(2, script)
