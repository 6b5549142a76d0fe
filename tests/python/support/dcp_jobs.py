"""A script for DCP, as its recipe has it."""

import torch
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)

from engines import Job


class App:
    def __init__(self, engine, seed=0):
        self.job = Job(engine, seed=seed)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.job.optimizer, 2, 0.5)

    def train(self, steps):
        losses = []
        for _ in range(steps):
            losses.append(self.job.step())
            self.scheduler.step()
        return losses

    def state_dict(self):
        model, optimizer = get_state_dict(self.job.model, self.job.optimizer)
        scheduler = self.scheduler.state_dict()
        return {"model": model, "optim": optimizer, "lr": scheduler, "steps": self.job.steps}

    def load_state_dict(self, state):
        job = self.job
        set_state_dict(
            job.model,
            job.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optim"],
        )
        self.scheduler.load_state_dict(state["lr"])
        job.steps = state["steps"]

    def whole(self):
        """Its tensors, on every rank."""
        options = StateDictOptions(full_state_dict=True)
        model, optimizer = get_state_dict(self.job.model, self.job.optimizer, options=options)
        moments = optimizer["state"].items()
        tensors = model | {f"{name}/{key}": one[key] for name, one in moments for key in one}
        return {name: tensor.clone() for name, tensor in tensors.items()}
