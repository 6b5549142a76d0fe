"""What a forward on the unwrapped model leaves behind, which runs on a copy."""

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import update_bn

from frameworks import make_accelerator
from ranks import run
from training import seeded


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.register_buffer("cache", torch.zeros(3, 4), persistent=False)
        self.register_buffer("calls", torch.zeros(()))
        self.history = []

    def forward(self, x, place=0):
        self.cache[place] = self.norm(self.linear(x)).amax(0)
        self.calls = self.calls + 1
        self.last = self.cache.sum().item()
        self.history.append(place)
        self.layers = [self.linear]
        return self.cache.sum()


def use(model):
    batches = torch.arange(36.0).view(3, 3, 4).cos()
    with torch.no_grad():
        outputs = [model(x, place).item() for place, x in enumerate(batches)]
    update_bn(batches, model)
    return [
        *outputs,
        model.last,
        model.calls.item(),
        *model.history,
        *model.norm.running_mean.tolist(),
    ]


@pytest.mark.parametrize(
    ("kind", "callers"), [("fsdp2", (0, 1)), ("fsdp2", (0,)), ("deepspeed 3", (0,))]
)
def test_buffers_and_attributes_are_as_in_one_process(kind, callers):
    def script(rank):
        accelerator, model = make_accelerator(kind), seeded(Decoder)
        prepared, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        results = use(accelerator.unwrap_model(prepared)) if rank in callers else None
        assert not hasattr(model, "layers"), "the live model has a module of the copy"
        accelerator.wait_for_everyone()
        return results

    (expected,) = run(1, lambda _: use(seeded(Decoder)))
    assert run(2, script)[0] == pytest.approx(expected)
