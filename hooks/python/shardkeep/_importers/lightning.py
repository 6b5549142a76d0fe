"""What Lightning's Trainer saves under any strategy, and Fabric's sharded folders."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardkeep._core.description import Description
from shardkeep._core.names import numbered
from shardkeep._extension import document
from shardkeep._frameworks.lightning.contents import HYPERPARAMETERS, MODEL, NAME, OPTIMIZER
from shardkeep._importers import dcp, deepspeed, nesting
from shardkeep._importers.contents import Contents, Model, Optimizer, Other
from shardkeep._importers.reading import Reading
from shardkeep.extend import Document

_SIGN = "pytorch-lightning_version"


@dataclass
class _Entries(Other):
    def describe(self, name: str) -> Description:
        return document.describe(name, {"entries": self.state})


def is_trainers(tree: Any) -> bool:
    return isinstance(tree, Mapping) and _SIGN in tree


def read_file(tree: Mapping[str, Any], reading: Reading) -> Contents:
    entries = dict(tree)
    weights, optimizers = entries.pop("state_dict"), entries.get("optimizer_states")
    return replace(_of_trainer(entries, weights, optimizers, reading), is_one_file=True)


def read_sharded(folder: Path, reading: Reading) -> Contents:
    """Of FSDP and of the model-parallel strategy, which keep the rest beside DCP's files."""
    entries, tree = dict(reading.load(folder / "meta.pt")), dcp.read_tree(folder, reading)
    if not is_trainers(entries):
        contents = nesting.find_objects(tree, is_flattened=True)
        contents.objects |= {key: Other(one) for key, one in entries.items()}
        contents.step = nesting.find_objects(entries, is_flattened=False).step
        return contents
    weights = tree.pop("model" if "model" in tree else "state_dict")
    optimizers = [tree[f"optimizer_{index}"] for index in range(len(tree))]
    return _of_trainer(entries, weights, optimizers, reading)


def read_deepspeed(folder: Path, reading: Reading) -> Contents:
    """Any of DeepSpeed's folders. A Trainer keeps the rest there as the client's state."""
    contents = deepspeed.read(folder, reading)
    client = contents.objects.get("client_state")
    if isinstance(client, Other) and is_trainers(client.state):
        del contents.objects["client_state"]
        _add_entries(contents, client.state, reading)
    elif isinstance(client, Other) and not contents.step:  # Fabric's steps go past the engine
        contents.step = nesting.find_objects(client.state, is_flattened=False).step
    return contents


def _of_trainer(
    entries: dict[str, Any], weights: Any, optimizers: Any, reading: Reading
) -> Contents:
    contents = Contents({"model": Model.of(weights)})
    for index, state in enumerate(optimizers or ()):
        optimizer = nesting.read_optimizer(state, contents.models())
        contents.objects[numbered("optimizer", index)] = optimizer
    _add_entries(contents, entries, reading)
    return contents


def _add_entries(contents: Contents, entries: dict[str, Any], reading: Reading) -> None:
    def storable(given: dict[str, Any]) -> dict[str, Any]:
        kept = {key: one for key, one in given.items() if Document.can_hold(one)}
        if lost := sorted(map(str, given.keys() - kept.keys())):
            reading.warn(f"left out: {', '.join(lost)}")
        return kept

    settings = {k: storable(entries[k]) for k in HYPERPARAMETERS if type(entries.get(k)) is dict}
    entries = entries | settings | {"state_dict": {MODEL: "model"}}
    if names := [name for name, one in contents.objects.items() if isinstance(one, Optimizer)]:
        entries["optimizer_states"] = [{OPTIMIZER: name} for name in names]
    contents.objects[NAME] = _Entries(storable(entries))
    contents.step = entries.get("global_step")
