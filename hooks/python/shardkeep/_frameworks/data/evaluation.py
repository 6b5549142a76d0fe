"""A Trainer's loaders for evaluation, whose persistent workers draw their seed only once."""

import weakref
from typing import Any

import torch


class StartedLoaders:
    """Those that the saving job had started draw nothing from the resumed job's RNG."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = weakref.proxy(trainer)
        self._pending: set[str] = set()

    def state_dict(self) -> dict[str, Any]:
        return {"keys": sorted(self._pending | self._loaders().keys())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pending = set(state["keys"])

    def note_new(self) -> None:
        """Before one is iterated."""
        for key in self._pending & self._loaders().keys():
            self._pending.remove(key)
            loader = getattr(self._loaders()[key], "base_dataloader", None)
            if loader is not None and loader.generator is None:
                loader.generator = torch.Generator()

    def _loaders(self) -> dict[str, Any]:
        return getattr(self._trainer, "_eval_dataloaders", {})
