"""`torchtitan.train` on the CPU, over Gloo. On GPUs, run that module itself.

torchrun --standalone --nproc-per-node 2 on_cpu.py --module debug_model --config debug_model
"""

import os
import runpy
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils


class Cpu:
    """`torch.cpu`, with the calls about memory that torchtitan makes of an accelerator."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cpu, name)

    def current_device(self) -> int:
        return 0

    def get_device_name(self, device: torch.device) -> str:
        return "CPU"

    def get_device_properties(self, device: torch.device) -> SimpleNamespace:
        return SimpleNamespace(total_memory=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE"))

    def memory_stats(self, device: torch.device) -> dict[str, int]:
        return {}

    def reset_peak_memory_stats(self) -> None:
        pass

    def empty_cache(self) -> None:
        pass


def divide_after_summing(module: FSDPModule, factor: float) -> None:
    """FSDP would have the reduction itself divide, which Gloo cannot."""
    set_divide_factor(module, factor)
    module.set_force_sum_reduction_for_comms(True)


set_divide_factor = FSDPModule.set_gradient_divide_factor
FSDPModule.set_gradient_divide_factor = divide_after_summing  # type: ignore[assignment]
# Without an accelerator it assumes CUDA. Its other modules copy these two as they are imported.
utils.device_type, utils.device_module = "cpu", Cpu()

if __name__ == "__main__":
    runpy.run_module("torchtitan.train", run_name="__main__")
