"""Hooks for an optimizer whose class has left out Optimizer.__init__, as one that joins two may."""

import functools
import types
from collections import defaultdict
from typing import Any

import torch
from torch.optim import Optimizer


def ensure(optimizer: Any) -> bool:
    """False for one that has none, and is too unlike torch's to be given them."""
    if hasattr(optimizer, "_optimizer_step_pre_hooks"):
        return True
    if not (isinstance(optimizer, Optimizer) and hasattr(optimizer, "param_groups")):
        return False
    for name, value in vars(Optimizer([torch.empty(0)], {})).items():
        if not hasattr(optimizer, name) and isinstance(value, dict):
            setattr(optimizer, name, defaultdict(dict) if name == "state" else type(value)())
    # On the instance, where a scheduler may have put a step() that goes past the class's.
    step = optimizer.step
    hooked = Optimizer.profile_hook_step(lambda _, *args, **kwargs: step(*args, **kwargs))
    functools.update_wrapper(hooked, getattr(step, "__func__", step))
    vars(optimizer)["step"] = types.MethodType(hooked, optimizer)
    return True
