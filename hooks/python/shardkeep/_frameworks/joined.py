"""Several models in one DeepSpeed engine, which takes only one."""

import contextlib
from collections.abc import Iterable
from typing import Any

from torch import nn

from shardkeep.extend import register_wrapper


class Joined(nn.Module):
    """What the engine gets. Its forward runs one of the models."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        super().__init__()
        self.models = nn.ModuleList(models)

    @property
    def config(self) -> Any:
        """From which Accelerate fills in the "auto" sizes of buckets."""
        configs = (getattr(model, "config", None) for model in self.models)
        return next((one for one in configs if hasattr(one, "hidden_size")), None)

    def forward(self, index: int, /, *args: Any, **kwargs: Any) -> Any:
        return self.models[index](*args, **kwargs)


class Member(nn.Module):
    """Stands for the engine where the script expects one around this model alone."""

    module: nn.Module
    engine: Any

    def __init__(self, engine: Any, index: int) -> None:
        super().__init__()
        self.module = engine.module.models[index]
        self._index = index
        vars(self)["engine"] = engine  # and not as a child

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.engine(self._index, *args, **kwargs)

    def no_sync(self) -> Any:
        """accumulate() enters that of each model, but the engine's only once."""
        return (
            contextlib.nullcontext() if self.engine.inside_no_sync_ctxt else self.engine.no_sync()
        )

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            module = super().__getattr__("module")
            return getattr(module if hasattr(module, name) else self.engine, name)


register_wrapper(Member, "module")
