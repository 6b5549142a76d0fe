"""Lightning's Trainer and Fabric, with checkpoints that any rank can save.

Once this is imported, `load_from_checkpoint` and `torch.load` also take those checkpoints. For the
packages `pytorch_lightning` and `lightning_fabric`, import `shardkeep.pytorch_lightning` instead.
"""

import lightning.fabric
import lightning.pytorch

from shardkeep._frameworks.lightning import files, mixins

__all__ = ["Fabric", "Trainer"]

files.patch_reader("lightning.pytorch.core.saving")


class Trainer(mixins.TrainerMixin, lightning.pytorch.Trainer):
    """Lightning's Trainer, with the same arguments. It resumes exactly, and on any strategy.

    It takes its configuration from $SHARDKEEP_CONFIG or ./shardkeep.toml, if there is one.

    Example:
        trainer = Trainer(strategy="fsdp", callbacks=[ModelCheckpoint("run", save_last=True)])
        trainer.fit(model, loader, ckpt_path="last")
    """

    _package = "lightning.pytorch"


class Fabric(mixins.FabricMixin, lightning.fabric.Fabric):
    """Lightning's Fabric, with the same arguments, on which any rank can save.

    It takes its configuration from $SHARDKEEP_CONFIG or ./shardkeep.toml, if there is one.

    Example:
        fabric = Fabric(strategy="fsdp")
        fabric.launch()
        model, optimizer = fabric.setup(model, optimizer)
    """

    _package = "lightning.fabric"
