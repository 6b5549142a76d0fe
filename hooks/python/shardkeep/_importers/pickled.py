"""A file of torch.save, or a Hugging Face folder from before safetensors."""

from collections.abc import Mapping
from pathlib import Path

from shardkeep._error import Error
from shardkeep._importers import nesting, weights
from shardkeep._importers.contents import Contents, Model
from shardkeep._importers.reading import Reading


def read(source: Path, reading: Reading) -> Contents:
    if found := weights.find(source, "pytorch_model.bin"):
        model = Model.of(weights.read(found, reading))
        model.read_configs(source)
        return Contents({"model": model})
    tree = reading.load(source)
    if not isinstance(tree, Mapping):
        raise Error(f"{source} holds a {type(tree).__name__}, and not a dict of state")
    return nesting.find_objects(tree, is_flattened=False)
