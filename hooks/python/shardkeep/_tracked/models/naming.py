"""The names that a part of a model has in the whole."""

import itertools
import sys
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from shardkeep._engines import wrappers
from shardkeep._tracked.models import traced_stages
from shardkeep.errors import RefusedError

# Even if all ranks' have the same names, these are no replicas.
in_pipelines: weakref.WeakSet[nn.Module] = weakref.WeakSet()


@dataclass(frozen=True)
class Stage:
    _module: nn.Module
    _names: Mapping[str, str] = field(default_factory=dict)
    _tied: Mapping[str, str] = field(default_factory=dict)
    _index: int | None = None  # in its pipeline, if that is known

    def _name_of(self, key: str) -> str:
        """Of a tensor or a module."""
        key = traced_stages.untraced(key) if traced_stages.is_traced(self._module) else key
        name = renamed(key, self._names)
        return key if name is None else name

    def _moved(self, module: nn.Module, prefix: str) -> "Stage":
        """For a module that has a copy of this one under that prefix."""
        names, tied = (
            {(prefix + key).rstrip("."): (prefix + name).rstrip(".") for key, name in some.items()}
            for some in (self._names, self._tied)
        )
        return Stage(module, names, tied)


def renamed(key: str, paths: Mapping[str, str]) -> str | None:
    """The longest of the paths that it begins with counts."""
    parts = key.split(".") if key else []
    for length in range(len(parts), -1, -1) if paths else ():
        if (name := paths.get(".".join(parts[:length]))) is not None:
            return ".".join(filter(None, [name, *parts[length:]]))
    return None


def moved_modules(names: Mapping[str, str]) -> dict[str, str]:
    """The paths in which weights' keys and their names differ."""
    paths = {}
    for key, name in names.items():
        own, whole = key.split("."), name.split(".")
        same = len([*itertools.takewhile(bool, map(str.__eq__, own[::-1], whole[::-1]))])
        if 0 < same < len(own):
            paths[".".join(own[:-same])] = ".".join(whole[:-same])
    return paths


def stage(
    module: Any, names: Mapping[str, str] | None = None, *, tied: Mapping[str, str] | None = None
) -> Stage:
    """Declares this rank's stage of a pipeline, with the names that it has in the whole model.

    A stage whose modules have those names already can be tracked as it is.

    Args:
        module: The stage's module, or its `PipelineStage`.
        names: The global path of each of its modules that has another here.
        tied: For a weight that is tied to one of another stage, that one's key. Both are global.

    Returns:
        What to give `Keeper.track` in its place, alone or in a list.

    Raises:
        RefusedError: `module` is neither of those.

    Example:
        names = {f"layers.{i}": f"layers.{first + i}" for i in range(count)}
        keeper.track(model=shardkeep.stage(part, names, tied={"head.weight": "embed.weight"}))
    """
    index = None
    if is_pipeline_stage(module):
        module, index = module.submod, module.stage_index
    if not isinstance(module, nn.Module):
        raise RefusedError(
            f"stage() takes a module or a PipelineStage, and not a {type(module).__name__}"
        )
    return Stage(module, dict(names or {}), dict(tied or {}), index)


def is_pipeline_stage(one: object) -> bool:
    stages = sys.modules.get("torch.distributed.pipelining.stage")
    return issubclass(type(one), getattr(stages, "_PipelineStageBase", ()))


def note_pipeline_stage(one: Any) -> None:
    if getattr(one, "num_stages", 1) > 1:
        in_pipelines.update(wrappers.layers(one.submod))
        traced_stages.note(one)
