"""The names that a part of a model has in the whole."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from shardkeep.errors import RefusedError


@dataclass(frozen=True)
class Stage:
    _module: nn.Module
    _names: Mapping[str, str] = field(default_factory=dict)
    _tied: Mapping[str, str] = field(default_factory=dict)
    _index: int | None = None  # in its pipeline, if that is known

    def _name_of(self, key: str) -> str:
        """Of a tensor or a module. The longest of the given paths that it begins with counts."""
        parts = key.split(".") if key else []
        for length in range(len(parts), -1, -1) if self._names else ():
            if (name := self._names.get(".".join(parts[:length]))) is not None:
                return ".".join(filter(None, [name, *parts[length:]]))
        return key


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
    return isinstance(one, getattr(stages, "_PipelineStageBase", ()))
