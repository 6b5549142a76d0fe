"""Fine-tunes a Llama under pipeline, tensor and data parallelism, and resumes on any other layout.

torchrun --standalone --nproc-per-node 4 samples/parallel.py SmolLM2-135M --pp 2 --tp 2

No rank ever holds the whole model: it is built on the meta device, and each reads its own shards.
It needs transformers 4.56 or later.
"""

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gpt
import shardkeep
from train import choose_device

BATCH = 8  # over all ranks
MICROBATCHES = 2
SAVE_EVERY = 10


class Skipped(nn.Module):
    """In the place of another stage's module, so that those of this one keep their names."""

    def forward(self, x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return x


def cut_to_stage(model: Any, index: int, count: int) -> None:
    body = model.model
    for number in range(len(body.layers)):
        if number * count // len(body.layers) != index:
            body.layers[number] = Skipped()
    if index > 0:
        body.embed_tokens = Skipped()
    if index < count - 1:
        body.norm, model.lm_head = Skipped(), Skipped()
    given = "inputs_embeds" if index else "input_ids"
    model.forward = lambda x: model.lm_head(body(**{given: x}, use_cache=False).last_hidden_state)


def build(folder: str, mesh: DeviceMesh) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    # Or the first and last stages would have to add up the gradients of a tied embedding.
    model.get_input_embeddings().requires_grad_(False)
    cut_to_stage(model, mesh["pp"].get_local_rank(), mesh["pp"].size())
    for layer in model.model.layers:
        if not isinstance(layer, Skipped):
            plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel()}
            parallelize_module(layer.mlp, mesh["tp"], {**plan, "down_proj": RowwiseParallel()})
            fully_shard(layer, mesh=mesh["dp"])
    return fully_shard(model, mesh=mesh["dp"])


def loss_of(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def train(folder: str, mesh: DeviceMesh, steps: int, device: torch.device) -> None:
    model, pp, dp = build(folder, mesh), mesh["pp"], mesh["dp"]
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    # Its foreach form cannot take DTensors of several meshes.
    optimizer = torch.optim.AdamW(trained, lr=1e-4, foreach=False)
    is_tied = model.config.tie_word_embeddings
    ties = {"lm_head.weight": "model.embed_tokens.weight"} if is_tied else None

    with shardkeep.Keeper() as keeper:
        keeper.track(model=shardkeep.stage(model, tied=ties), optimizer=optimizer)
        if keeper.load() == 0:
            keeper.load(folder, only=["model"])
        index = pp.get_local_rank()
        stage = pipelining.PipelineStage(model, index, pp.size(), device, group=pp.get_group())
        schedule = pipelining.Schedule1F1B(stage, MICROBATCHES, loss_of)
        for step in range(keeper.step + 1, steps + 1):
            windows = gpt.batch(step, BATCH).chunk(dp.size())[dp.get_local_rank()].to(device)
            losses: list[torch.Tensor] = []
            inputs = [windows[:, :-1]] if stage.is_first else []
            schedule.step(*inputs, target=windows[:, 1:], losses=losses)
            optimizer.step()
            optimizer.zero_grad()
            if dist.get_rank() == dist.get_world_size() - 1 and step % SAVE_EVERY == 0:
                print(f"step {step}: loss {torch.stack(losses).mean():.3f}")
                keeper.save()


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes a Llama on a mesh, with checkpoints.")
    parser.add_argument("folder", help="of a pretrained model, with safetensors files")
    parser.add_argument("--pp", type=int, choices=[1, 2], default=1, help="stages")
    parser.add_argument("--tp", type=int, default=1, help="FSDP takes the ranks that are left")
    parser.add_argument("--steps", type=int, default=40)
    arguments = parser.parse_args()
    device, backend = choose_device(
        int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    )
    dist.init_process_group(backend)
    sizes = arguments.pp, dist.get_world_size() // arguments.pp // arguments.tp, arguments.tp
    mesh = init_device_mesh(device.type, sizes, mesh_dim_names=("pp", "dp", "tp"))
    train(arguments.folder, mesh, arguments.steps, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
