"""Models and optimizers with state_dict() code or hooks of their own."""

import pytest
import torch
from torch import nn

import shardkeep
from ranks import run
from training import (
    Job,
    Net,
    assert_same,
    local,
    stitch,
)


class Overriding(Net):
    calls = 0

    def state_dict(self, *args, **kwargs):
        return super().state_dict(*args, **kwargs) | {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state.pop("calls")
        return super().load_state_dict(state)


class Hooked(Net):
    """Also saves its head in a narrower type, which a checkpoint must not."""

    def __init__(self):
        super().__init__()
        self.calls = 0

        def on_save(module, state, prefix, _):
            state[prefix + "calls"] = torch.tensor(module.calls)

        def on_load(module, state, prefix, *_):
            module.calls = state.pop(prefix + "calls").item()

        def narrow(module, state, prefix, _):
            state[prefix + "weight"] = state[prefix + "weight"].half()

        self.register_state_dict_post_hook(on_save)
        self.register_load_state_dict_pre_hook(on_load)
        self.head.register_state_dict_post_hook(narrow)


class Converting(Net):
    """Saves a bias in a lossy form under another name, and leaves a weight out."""

    calls = 5

    def __init__(self):
        super().__init__()

        def on_save(module, state, prefix, _):
            del state["first.weight"]
            state["scale"] = local(state.pop("second.bias")).sum().half()

        def on_load(module, state, prefix, *_):
            state["second.bias"] = torch.full_like(module.second.bias, state.pop("scale").item())

        self.register_state_dict_post_hook(on_save)
        self.register_load_state_dict_pre_hook(on_load)


@pytest.mark.parametrize("make", [Overriding, Hooked, Converting])
@pytest.mark.parametrize("strategy", ["ddp", "shard_grad_op"])
def test_a_models_own_state_dict_code_is_honoured(strategy, make):
    def script(rank):
        job, fresh = Job(strategy, make), Job(strategy, make, seed=9)
        with job.keeper() as keeper:
            job.step()
            held, job.bare.calls = job.held(), 5
            with torch.no_grad():
                job.loss()
            if rank == 0:
                keeper.save()
            job.step()
        with fresh.keeper() as keeper:
            keeper.load()
        assert fresh.bare.calls == 5
        return held, fresh.held()

    saved, loaded = map(stitch, zip(*run(2, script), strict=True))
    assert_same(loaded, saved)


def test_a_buffer_that_its_module_sizes_on_loading():
    class Observer(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.ones(1))

        def _load_from_state_dict(self, state, prefix, *rest):
            self.scale.resize_(state[prefix + "scale"].shape)
            super()._load_from_state_dict(state, prefix, *rest)

    trained, fresh = Observer(), Observer()
    trained.scale = torch.arange(7.0)
    with shardkeep.Keeper() as keeper:
        keeper.track(model=trained)
        keeper.save()
        keeper.track(model=fresh)
        keeper.load()
    assert torch.equal(fresh.scale, trained.scale)


def test_an_optimizers_own_state_dict_hooks_are_honoured():
    job, budget = Job("local"), {"left": 3}
    job.optimizer.register_state_dict_post_hook(lambda _, state: state | {"budget": dict(budget)})
    job.optimizer.register_load_state_dict_pre_hook(lambda _, state: budget.update(state["budget"]))
    with job.keeper() as keeper:
        keeper.save()
        budget["left"] = 0
        with torch.inference_mode():
            keeper.load()
    assert budget == {"left": 3}
