"""A trainer for torch.distributed.checkpoint, with only its import changed.

torchrun --standalone --nproc-per-node 2 samples/dcp_loop.py --steps 20
torchrun --standalone --nproc-per-node 3 samples/dcp_loop.py --steps 40
"""

import argparse
import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import gpt
import shardkeep.dcp as dcp  # in place of: import torch.distributed.checkpoint as dcp
from train import BATCH, build, choose_device

SAVE_EVERY = 10


@dataclass
class State:
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    step: int = 0

    def state_dict(self) -> dict[str, Any]:
        weights, moments = get_state_dict(self.model, self.optimizer)
        return {"model": weights, "optim": moments, "step": self.step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optim"],
        )
        self.step = state["step"]


def train(path: str, steps: int, device: torch.device) -> dict[int, float]:
    """Returns this rank's losses by step."""
    state, losses = State(*build("full_shard", device)), {}
    saving: Any = None
    if os.path.exists(path):
        dcp.load({"state": state}, checkpoint_id=path)
    while state.step < steps:
        state.step += 1
        batch = gpt.batch(state.step, BATCH).tensor_split(dist.get_world_size())[dist.get_rank()]
        loss = state.model(batch.to(device))
        loss.backward()
        state.optimizer.step()
        state.optimizer.zero_grad()
        losses[state.step] = loss.item()
        if state.step % SAVE_EVERY == 0:
            if saving:
                saving.result()  # raises if that save has failed
            # Over the last one, which stays whole until this one is.
            saving = dcp.async_save({"state": state}, checkpoint_id=path)
    if saving:
        saving.result()
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small GPT, and saves as with DCP.")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--checkpoint", default="checkpoints/last")
    arguments = parser.parse_args()
    device, backend = choose_device(
        int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    )
    dist.init_process_group(backend)
    losses = train(arguments.checkpoint, arguments.steps, device)
    if dist.get_rank() == 0:
        print(*(f"step {step}: loss {loss:.3f}" for step, loss in losses.items()), sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
