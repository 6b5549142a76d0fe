"""How an object's library lays it out in a folder. Saves store that, so exports need no torch."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from shardkeep._core.description import Description
from shardkeep._ffi.abi import Kind, Spread
from shardkeep._tracked.export.tracing import Source, keeps_order, names_in, renamed
from shardkeep.errors import RefusedError

# Also the pattern by which an export asks core to follow it.
KEY = "@export"

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Folder:
    """docs/reference/format.md describes the members."""

    weights: str = "model"
    configs: dict[str, str] = field(default_factory=dict)
    name: str = ""
    tensors: Sequence[tuple[str, Source]] = field(default_factory=list)
    count: int = 0
    tied: list[str] = field(default_factory=list)
    prefix: str = ""
    metadata: dict[str, str] = field(default_factory=dict)


@dataclass(eq=False)
class Layout:
    """With neither folders nor a refusal, the object is exported as it is stored."""

    object: str
    folders: list[Folder] = field(default_factory=list)
    refusal: str = ""
    needs_whole_weights: bool = False  # is why it is refused, or has a caveat
    caveat: str = ""  # for an export from a checkpoint
    adapted: dict[str, Any] = field(default_factory=dict)  # what --merge-adapter needs
    submodules: dict[str, "Layout"] = field(default_factory=dict)
    # These give the tensors that are stored only for an export.
    computations: list[Callable[[], Tensors]] = field(default_factory=list)

    def add_to(self, description: Description) -> None:
        description.values += self._described.values
        for compute in self.computations:
            for name, tensor in compute().items():
                description.add_tensor(name, tensor)

    def of_submodule(self, path: str) -> "Layout":
        own = self.submodules.get(path) or Layout(self.object, [Folder(prefix=f"{path}.")])
        return replace(own, computations=self.computations)

    @functools.cached_property
    def is_written_from_pieces(self) -> bool:
        """Whether it is one model or adapter, each of whose tensors is one run of a stored one."""
        return (
            not (self.refusal or self.caveat or self.computations)
            and len(self.folders) == 1
            and all(keeps_order(source) for _, source in self.folders[0].tensors)
        )

    def needed_keys(self) -> list[str]:
        """Patterns for the tensors that an export must gather. Empty for all."""
        if self.refusal:
            raise RefusedError(
                f"'{self.object}' cannot be exported: {self.refusal}. Choose keys instead"
            )
        sources = (source for folder in self.folders for _, source in folder.tensors)
        names = [name for source in sources for name in names_in(source)]
        if others := [name for name in names if name.partition("/")[0] != self.object]:
            raise RefusedError(
                f"an export of '{self.object}' also needs {others[0]}, of another object; save, "
                f"and then run `shardkeep export` with --object {self.object}"
            )
        prefixes = [f"{folder.prefix}*" for folder in self.folders if folder.prefix]
        return list(dict.fromkeys(name.partition("/")[2] for name in names)) + prefixes

    def with_tensors_of(self, owner: str, keys: list[str], instead: dict[str, str]) -> "Layout":
        """For an object that stands in for some of a model's tensors, whose keys are `keys`."""
        if self.computations:
            return Layout(owner, refusal="its model's saving code computes some of the values")

        def moved(folder: Folder) -> Folder:
            own = folder.tensors or [(key, f"{self.object}/{key}") for key in keys]
            return replace(folder, tensors=[(k, renamed(s, instead)) for k, s in own], count=0)

        return Layout(owner, list(map(moved, self.folders)), self.refusal, caveat=self.caveat)

    def _encode(self) -> dict[str, Any]:
        members = {
            "refusal": self.refusal,
            "caveat": self.caveat,
            "folders": [
                {key: value for key, value in vars(one).items() if value or key == "configs"}
                for one in ([] if self.refusal else self.folders)
            ],
            "adapted": self.adapted,
            "submodules": {path: one._encode() for path, one in self.submodules.items()},
        }
        return {key: value for key, value in members.items() if value}

    @functools.cached_property
    def _described(self) -> Description:
        description = Description(self.object, Kind.OTHER)
        # So the lowest caller's counts, and ranks whose configs differ are not taken to disagree.
        description.add_value(f"{self.object}/{KEY}", self._encode(), Spread.SHARDED)
        return description
