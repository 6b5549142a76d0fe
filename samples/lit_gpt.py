"""Trains the small GPT with Lightning. Started again, on any strategy, it goes on where it was.

python samples/lit_gpt.py --steps 40 --devices 2 --strategy ddp
python samples/lit_gpt.py --steps 80
"""

import argparse

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import gpt
from shardkeep.lightning import Trainer

BATCH = 24  # over all ranks


class LitGPT(lightning.LightningModule):
    def __init__(self, rate: float = 3e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.gpt = gpt.GPT()

    def training_step(self, windows: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = self.gpt(windows)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, windows: torch.Tensor) -> None:
        self.log("val_loss", self.gpt(windows), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        trained = [weight for weight in self.parameters() if weight.requires_grad]
        return torch.optim.AdamW(trained, self.hparams.rate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--strategy", default="auto", help="as Lightning names it")
    options = parser.parse_args()

    lightning.seed_everything(0)
    saver = ModelCheckpoint("checkpoints", monitor="val_loss", save_top_k=2, save_last=True)
    trainer = Trainer(
        devices=options.devices,
        strategy=options.strategy,
        max_steps=options.steps,
        val_check_interval=20,
        callbacks=[saver],
        logger=False,
    )
    size = BATCH // options.devices
    training = DataLoader(list(gpt.batch(0, 100 * BATCH)), size, shuffle=True)  # type: ignore[arg-type, var-annotated]
    validation = DataLoader(list(gpt.batch(1, BATCH)), size)  # type: ignore[arg-type, var-annotated]
    trainer.fit(LitGPT(), training, validation, ckpt_path="last")

    if trainer.is_global_zero:
        trainer.save_checkpoint("final.ckpt", weights_only=True)
        best = LitGPT.load_from_checkpoint(saver.best_model_path)
        loss = best.gpt(gpt.batch(1, BATCH))
        print(f"step {trainer.global_step}: the best has a loss of {loss:.3f}")


if __name__ == "__main__":
    main()
