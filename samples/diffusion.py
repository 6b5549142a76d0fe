"""Trains a small diffusion model to draw discs, with an EMA, save hooks, and sampling on rank 0.

    accelerate launch --num_processes 2 --use_fsdp samples/diffusion.py --epochs 10

It is laid out like diffusers' training examples. Only the two imports below are Shardkeep's.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import ProjectConfiguration, set_seed
from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel
from diffusers.utils import make_image_grid
from torch.utils.data import DataLoader

from shardkeep.accelerate import Accelerator
from shardkeep.diffusers import EMAModel

SIZE = 16


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", help="a UNet2DModel's folder to fine-tune; default: a new one")
    parser.add_argument("--out", type=Path, default=Path("discs"))
    parser.add_argument("--epochs", type=int, default=10, help="in all, over every launch")
    parser.add_argument("--images", type=int, default=512, help="in an epoch")
    return parser.parse_args()


def draw_discs(count: int) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    centres = (0.25 + 0.5 * torch.rand(2, count, 1, 1, 1, generator=generator)) * SIZE
    colours = torch.rand(count, 3, 1, 1, generator=generator)
    steps = torch.arange(SIZE)
    inside = torch.hypot(steps[:, None] - centres[0], steps - centres[1]) < SIZE / 4
    return list(torch.where(inside, colours, -1.0))


def new_unet() -> Any:
    return UNet2DModel(
        sample_size=SIZE,
        block_out_channels=(16, 32),
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        layers_per_block=1,
        norm_num_groups=8,
    )


def register_hooks(accelerator: Accelerator, ema: EMAModel) -> None:
    def save(models: list[Any], weights: list[Any], folder: str) -> None:
        if accelerator.is_main_process:
            ema.save_pretrained(f"{folder}/unet_ema")
            models[0].save_pretrained(f"{folder}/unet")

    def load(models: list[Any], folder: str) -> None:
        ema.load_state_dict(
            EMAModel.from_pretrained(f"{folder}/unet_ema", UNet2DModel).state_dict()
        )

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)


def main() -> None:
    options = parse_arguments()
    project = ProjectConfiguration(options.out, automatic_checkpoint_naming=True, total_limit=2)
    accelerator = Accelerator(project_config=project)
    set_seed(0)
    unet = UNet2DModel.from_pretrained(options.model) if options.model else new_unet()
    ema = EMAModel(unet.parameters(), decay=0.99, model_cls=UNet2DModel, model_config=unet.config)
    register_hooks(accelerator, ema)
    set_seed(1, device_specific=True)
    noising = DDIMScheduler()
    images: Any = draw_discs(options.images)
    optimizer = torch.optim.AdamW(unet.parameters(), lr=2e-3)
    loader = DataLoader(images, batch_size=8, shuffle=True)
    unet, optimizer, loader = accelerator.prepare(unet, optimizer, loader)
    ema.to(accelerator.device)
    try:
        accelerator.load_state()
    except FileNotFoundError:
        accelerator.print("Starting afresh")

    for epoch in range(accelerator.save_iteration, options.epochs):
        for clean in loader:
            noise = torch.randn_like(clean)
            times = torch.randint(noising.config.num_train_timesteps, (len(clean),))
            times = times.to(clean.device)
            loss = (
                (unet(noising.add_noise(clean, noise, times), times).sample - noise).square().mean()
            )
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            ema.step(unet.parameters())

        if accelerator.is_main_process:
            accelerator.save_state()
            ema.store(unet.parameters())
            ema.copy_to(unet.parameters())
            pipeline = DDIMPipeline(accelerator.unwrap_model(unet), noising)
            pipeline.set_progress_bar_config(disable=True)
            drawn = pipeline(8, torch.Generator().manual_seed(0), num_inference_steps=10).images
            make_image_grid(drawn, rows=1, cols=8).save(options.out / f"epoch-{epoch}.png")
            pipeline.save_pretrained(options.out / "pipeline")
            ema.restore(unet.parameters())
            print(f"epoch {epoch}: loss {loss.item():.3f}", flush=True)
    accelerator.end_training()


if __name__ == "__main__":
    main()
