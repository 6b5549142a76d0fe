"""Optimizers that hold others, as scripts write them."""

import torch
from torch import nn


class Delegating(torch.optim.Optimizer):
    """Its own `state` stays empty."""

    def __init__(self, parameters, lr):
        first, *rest = parameters
        self.parts = torch.optim.RMSprop([first], lr), torch.optim.AdamW(rest, lr)
        super().__init__([part.param_groups[0] for part in self.parts], {})

    def step(self):
        for part in self.parts:
            part.step()

    def state_dict(self):
        packed = [part.state_dict() for part in self.parts]
        return {key: [one[key] for one in packed] for key in packed[0]}

    def load_state_dict(self, state):
        for index, part in enumerate(self.parts):
            part.load_state_dict({key: state[key][index] for key in state})


class Clipping(torch.optim.SGD):
    def __init__(self, parameters, limit=1e9):
        super().__init__(parameters)
        self.most = limit

    def step(self):
        for group in self.param_groups:
            nn.utils.clip_grad_norm_(group["params"], self.most)
        super().step()


class Sharing(torch.optim.Optimizer):
    def __init__(self, parameters, inner):
        super().__init__(parameters, {})
        self.inner, self.state, self.param_groups = inner, inner.state, inner.param_groups

    def step(self):
        self.inner.step()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


def sharing(parameters, lr):
    parameters = list(parameters)
    return Sharing(parameters, torch.optim.AdamW(parameters, lr))
