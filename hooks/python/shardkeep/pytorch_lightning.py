"""`shardkeep.lightning`, for scripts that import `pytorch_lightning` or `lightning_fabric`."""

import lightning_fabric
import pytorch_lightning

from shardkeep._frameworks.lightning import files, mixins

__all__ = ["Fabric", "Trainer"]

files.patch_reader("pytorch_lightning.core.saving")


class Trainer(mixins.TrainerMixin, pytorch_lightning.Trainer):
    """As `shardkeep.lightning.Trainer`.

    Example:
        Trainer(max_epochs=3).fit(model, loader)
    """

    _package = "pytorch_lightning"


class Fabric(mixins.FabricMixin, lightning_fabric.Fabric):
    """As `shardkeep.lightning.Fabric`.

    Example:
        model, optimizer = Fabric().setup(model, optimizer)
    """

    _package = "lightning_fabric"
