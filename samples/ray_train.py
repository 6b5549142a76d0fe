"""Ray Train with FSDP2: rank 0 alone saves, in the background, straight into Ray's run directory.

python ray_train.py --workers 2 --steps 40
python ray_train.py --workers 3 --steps 60    # goes on from step 40
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray.train
import torch
import torch.distributed as dist
from ray.train.torch import TorchTrainer, get_device
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardkeep

BATCH, SAVE_EVERY = 48, 10


def build() -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
    fully_shard(model, mesh=dist.init_device_mesh(get_device().type, (dist.get_world_size(),)))
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def train_one_step(model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> float:
    """A step has the same batch at any world size. Returns its loss."""
    batch = torch.randn(BATCH, 8, generator=torch.Generator().manual_seed(step))
    inputs = batch[dist.get_rank() :: dist.get_world_size()].to(get_device())
    loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(total := loss.detach())
    return total.item() / dist.get_world_size()


def report(metrics: dict[str, float], saving: shardkeep.Saving | None) -> None:
    """On all ranks. Ray hears of the checkpoint once it is committed, and copies nothing."""
    if saving is None:
        ray.train.report(metrics)
        return
    ray.train.report(
        metrics,
        ray.train.Checkpoint(saving.path),
        checkpoint_upload_mode=ray.train.CheckpointUploadMode.ASYNC,
        checkpoint_upload_fn=lambda *_: ray.train.Checkpoint(saving.wait()),
        delete_local_checkpoint_after_upload=False,
    )


def train(config: dict[str, Any]) -> None:
    model, optimizer = build()
    with shardkeep.Keeper({"checkpoint": {"dir": config["directory"]}}) as keeper:
        keeper.track(model=model, optimizer=optimizer)
        if checkpoint := ray.train.get_checkpoint():
            keeper.load(checkpoint.path)
        for step in range(keeper.step, config["steps"]):
            loss = train_one_step(model, optimizer, step)
            if keeper.step % SAVE_EVERY == 0:
                keeper.mark()  # or rank 0 would wait for the others, who wait for it in report()
                saving = keeper.save() if dist.get_rank() == 0 else None
                report({"step": keeper.step, "loss": loss}, saving)


def fit(loop: Callable[[dict[str, Any]], None], directory: Path, workers: int, steps: int) -> Any:
    """All hosts must see the directory."""
    directory = directory.resolve()
    return TorchTrainer(
        loop,
        train_loop_config={"directory": directory, "steps": steps},
        scaling_config=ray.train.ScalingConfig(
            num_workers=workers, use_gpu=torch.cuda.is_available()
        ),
        run_config=ray.train.RunConfig(
            name=directory.name,
            storage_path=str(directory.parent),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=3),
            failure_config=ray.train.FailureConfig(max_failures=2),
        ),
    ).fit()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--dir", type=Path, default=Path("ray-run"))
    parser.add_argument("--address", default="local", help="of a cluster; by default it starts one")
    arguments = parser.parse_args()
    is_local = arguments.address == "local"
    ray.init(
        arguments.address, num_cpus=arguments.workers if is_local else None, include_dashboard=False
    )
    result = fit(train, arguments.dir, arguments.workers, arguments.steps)
    print(f"{Path(result.checkpoint.path).name} has the loss {result.metrics['loss']:.4f}")


if __name__ == "__main__":
    main()
