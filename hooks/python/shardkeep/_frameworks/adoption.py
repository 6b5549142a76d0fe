"""Puts our classes into the method resolution order of the stock ones, and of their subclasses."""

import functools
import importlib
from types import ModuleType
from typing import Any

from shardkeep._compat import patching
from shardkeep._compat.imports import when_imported

# By the module that defines it: the stock class, and the module of ours with that name.
_STOCK = {
    "accelerate.accelerator": ("Accelerator", "shardkeep.accelerate"),
    "transformers.trainer": ("Trainer", "shardkeep.transformers"),
    "diffusers.training_utils": ("EMAModel", "shardkeep.diffusers"),
    "lightning.pytorch.trainer.trainer": ("Trainer", "shardkeep.lightning"),
    "lightning.fabric.fabric": ("Fabric", "shardkeep.lightning"),
    "pytorch_lightning.trainer.trainer": ("Trainer", "shardkeep.pytorch_lightning"),
    "lightning_fabric.fabric": ("Fabric", "shardkeep.pytorch_lightning"),
}
# A script may call load_from_checkpoint, and make no Trainer.
_LIGHTNING_READERS = "lightning.pytorch.core.saving", "pytorch_lightning.core.saving"


def patch() -> None:
    """Gives every new Accelerator, Trainer, Fabric and EMAModel Shardkeep's behaviour.

    That includes subclasses, and classes that were imported already. It imports nothing itself.

    Example:
        shardkeep.patch()
        trainer = trl.SFTTrainer(model, train_dataset=data)
    """
    for name in _STOCK:
        when_imported(name, _patch_module)
    for name in _LIGHTNING_READERS:
        when_imported(name, _patch_reader)


def patch_started_ranks() -> None:
    """Lightning starts further ranks by the script's name, which would leave shardkeep.run out."""

    def through_run(original: Any, *args: Any) -> Any:
        result = original(*args)
        command = result[0] if isinstance(result, tuple) else result
        command[1:1] = "-m", "shardkeep.run"
        return result

    def patch_launcher(module: ModuleType) -> None:
        for name in ("_basic_subprocess_cmd", "_hydra_subprocess_cmd"):
            patching.patch(f"{module.__name__}:{name}", through_run)

    for package in ("lightning.fabric", "lightning_fabric"):
        when_imported(f"{package}.strategies.launchers.subprocess_script", patch_launcher)


@functools.cache
def adopted(kind: Any, ours: Any) -> Any:
    """`kind` with `ours` just before the stock class, so that its own overrides come first."""
    if issubclass(kind, ours):
        return kind
    if issubclass(ours, kind):
        return ours

    # No name leads to this class, so a pickle holds the one that the script knows.
    def reduce(self: Any, protocol: Any) -> Any:
        return _revive, (kind, ours), *object.__reduce_ex__(self, protocol)[2:]

    members = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(kind.__name__, (kind, ours), members | {"__reduce_ex__": reduce})


def _revive(kind: type, ours: type) -> object:
    return object.__new__(adopted(kind, ours))


def _patch_reader(module: ModuleType) -> None:
    files = importlib.import_module("shardkeep._frameworks.lightning.files")
    files.patch_reader(module.__name__)


def _patch_module(module: ModuleType) -> None:
    name, home = _STOCK[module.__name__]
    stock = getattr(module, name)

    def new(kind: type, *args: Any, **kwargs: Any) -> Any:
        return _revive(kind, getattr(importlib.import_module(home), name))

    stock.__new__ = staticmethod(functools.wraps(stock.__init__)(new))
