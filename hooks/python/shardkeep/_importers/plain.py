"""A file of torch.save, or a Hugging Face folder that the native program cannot import."""

from collections.abc import Mapping
from pathlib import Path

from shardkeep._importers import converted, lightning, nesting, weights
from shardkeep._importers.contents import Contents, Model
from shardkeep._importers.reading import Reading
from shardkeep.errors import Error


def read(source: Path, reading: Reading) -> Contents:
    if found := weights.find(source, "model.safetensors", "pytorch_model.bin"):
        model = Model.of(converted.as_live(source, weights.read(found, reading), reading))
        model.read_configs(source)
        taken = {found.name, *weights.files_of(found), *model.configs}
        rest = sorted({path.name for path in source.glob("[!.]*")} - taken)
        if rest:
            reading.warn(f"left out: {', '.join(rest)}")
        return Contents({"model": model})
    tree = reading.load(source)
    if not isinstance(tree, Mapping):
        raise Error(f"{source} holds a {type(tree).__name__}, and not a dict of state")
    if lightning.is_trainers(tree):
        return lightning.read_file(tree, reading)
    return nesting.find_objects(tree, is_flattened=False)
