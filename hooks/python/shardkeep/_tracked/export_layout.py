"""How an object's library lays it out in a folder. Saves store that, so exports need no torch."""

import functools
from dataclasses import dataclass, field, replace

from shardkeep._abi import Kind, Spread
from shardkeep._description import Description
from shardkeep._error import Error

# Also the pattern by which an export asks core to follow it.
KEY = "@export"


@dataclass(frozen=True)
class Folder:
    """docs/format.md describes the members."""

    weights: str = "model"
    configs: dict[str, str] = field(default_factory=dict)
    name: str = ""
    tensors: list[tuple[str, str]] = field(default_factory=list)
    count: int = 0
    tied: list[str] = field(default_factory=list)


@dataclass(eq=False)
class Layout:
    object: str
    folders: list[Folder] = field(default_factory=list)
    refusal: str = ""

    def add_to(self, description: Description) -> None:
        description.values += self._described.values

    def needed_keys(self) -> list[str]:
        """Of the tensors that an export must gather. Empty for all."""
        if self.refusal:
            raise Error(f"'{self.object}' cannot be exported: {self.refusal}. Choose keys instead")
        names = [name for folder in self.folders for _, name in folder.tensors]
        if others := [name for name in names if name.partition("/")[0] != self.object]:
            raise Error(
                f"an export of '{self.object}' also needs {others[0]}, of another object; save, "
                f"and then run `shardkeep export` with --object {self.object}"
            )
        return list(dict.fromkeys(name.partition("/")[2] for name in names))

    def with_tensors_of(self, owner: str, keys: list[str], instead: dict[str, str]) -> "Layout":
        """For an object that stands in for some of a model's tensors, whose keys are `keys`."""

        def moved(folder: Folder) -> Folder:
            own = folder.tensors or [(key, f"{self.object}/{key}") for key in keys]
            return replace(folder, tensors=[(k, instead.get(n, n)) for k, n in own], count=0)

        return Layout(owner, list(map(moved, self.folders)), self.refusal)

    @functools.cached_property
    def _described(self) -> Description:
        folders = [
            {key: value for key, value in vars(one).items() if value or key == "configs"}
            for one in self.folders
        ]
        value = {"refusal": self.refusal} if self.refusal else {"folders": folders}
        description = Description(self.object, Kind.OTHER)
        # So the lowest caller's counts, and ranks whose configs differ are not taken to disagree.
        description.add_value(f"{self.object}/{KEY}", value, Spread.SHARDED)
        return description
