"""Tells a source's format, from the names of its files where it can, so without torch."""

import os
from pathlib import Path

from shardkeep._ffi.one_file import is_one_file

# The first that matches counts: the frameworks' folders hold those of the engines.
_SIGNS = {
    None: ("shardkeep.json",),
    "trainer": ("trainer_state.json", "optimizer.pt", "scheduler.pt", "rng_state*.pth"),
    "accelerate": (
        "random_states_*.pkl",
        "custom_checkpoint_*.pkl",
        "optimizer*.bin",
        "optimizer_[0-9]*",
        "scheduler*.bin",
        "pytorch_model_fsdp*",
    ),
    "lightning": ("meta.pt",),
    "deepspeed": ("*_model_states.pt", "*_optim_states.pt", "latest"),
    "dcp": (".metadata", "*.distcp"),
}
_PICKLED_WEIGHTS = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")


def detect(source: Path) -> str | None:
    """None if it is for the native program alone to import or to refuse."""
    if os.path.isfile(source):
        return "torch" if source.suffix in _PICKLE_SUFFIXES and not is_one_file(source) else None
    for name, patterns in _SIGNS.items():
        if _has_any(source, patterns):
            return name
    if _has_any(source, _PICKLED_WEIGHTS) and not _has_any(source, ("*.safetensors",)):
        return "torch"
    has_config = _has_any(source, ("config.json",))
    return "safetensors" if has_config and _has_any(source, ("model.safetensors*",)) else None


def _has_any(folder: Path, patterns: tuple[str, ...]) -> bool:
    # A run's `latest` may also be a link to its newest checkpoint.
    return os.path.isdir(folder) and any(
        path.name != "latest" or path.is_file() for one in patterns for path in folder.glob(one)
    )
