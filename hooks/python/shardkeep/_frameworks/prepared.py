"""Keeps one Accelerator's objects tracked, under names that every distributed type shares."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

import shardkeep
from shardkeep._frameworks.counters import Counters
from shardkeep._frameworks.data.positions import Positions
from shardkeep._frameworks.replaced import Replaced
from shardkeep.extend import Integration, Model, Moment, bare_module, copy_without_autocast

# What stands in an optimizer's place in a DeepSpeed engine that was given none.
_NO_OPTIMIZERS = ("DeepSpeedZeRoOffload", "DummyOptim")


class Prepared:
    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._integration: Integration | None = None
        self._tracked: dict[str, Any] = {}
        self._wrapped: dict[nn.Module, nn.Module] = {}  # Accelerate lists some models bare
        self._depth = 0
        self.counters = Counters(accelerator)
        self.positions = Positions(accelerator)
        self.replaced = Replaced()
        self.loaders: list[Any] | None = None  # whose positions are kept, if not all
        # A Trainer's way to make the saves that the configuration asks for.
        self.saver: weakref.WeakMethod[Callable[[bool], None]] | None = None

    @property
    def integration(self) -> Integration:
        """Making it takes all ranks, so that waits for a call that all make, such as prepare()."""
        if self._integration is None:
            self._integration = Integration(self._save_unasked)
            self.positions.progress = self._integration.progress
            data = shardkeep.per_rank(self.positions, copy=False)
            self._integration.track({"@accelerator": self.counters, "@data": data})
        return self._integration

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        """Objects are tracked when the outermost call is done with them."""
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
        if self._depth == 0:
            self.track()

    def note_wrapper(self, model: nn.Module) -> None:
        self._wrapped[bare_module(model)] = model

    def track(self) -> None:
        accelerator, models = self._accelerator, self.models()
        self.positions.follow(accelerator._dataloaders if self.loaders is None else self.loaders)
        prepared = [*models, *accelerator._optimizers, *accelerator._schedulers]
        known = {id(one) for one in (*prepared, *map(bare_module, models))}
        wanted = {
            **_numbered("model", models),
            **_numbered("optimizer", filter(_trains, accelerator._optimizers)),
            **_numbered("scheduler", accelerator._schedulers),
            **_numbered(
                "custom", [one for one in accelerator._custom_objects if id(one) not in known]
            ),
            **({"@scaler": accelerator.scaler} if accelerator.scaler is not None else {}),
        }
        changed = {name: one for name, one in wanted.items() if self._tracked.get(name) is not one}
        if changed:
            self.integration.track(changed)
            self._tracked |= changed

    def note_stock_load(self) -> None:
        if self._tracked:
            self.integration.note_load()

    def release(self) -> None:
        """Lets go of the objects, unless another rank may still ask for this one's shards."""
        self._wrapped, self.replaced = {}, Replaced()
        if self._tracked and self.integration.callers("free_memory()").are_all:
            self.integration.keeper.close()
            self._integration, self._tracked = None, {}
            self.positions.forget_load()

    def models(self) -> list[nn.Module]:
        """In the order of their names, and with their wrappers."""
        listed = {bare_module(model): model for model in self._accelerator._models}
        return [self._wrapped.get(bare, model) for bare, model in listed.items()]

    def named_models(self) -> dict[str, nn.Module]:
        return _numbered("model", self.models())

    def model(self, module: nn.Module) -> Model | None:
        return self._integration.model(module) if self._integration else None

    def unwrap(self, module: nn.Module, keep_autocast: bool = True) -> nn.Module:
        if self._integration:
            return self._integration.unwrap(module, keep_autocast=keep_autocast)
        bare = bare_module(module)
        return bare if keep_autocast else copy_without_autocast(bare)

    def save(self, *args: Any, **kwargs: Any) -> shardkeep.Saving:
        """As `Integration.save`."""
        self.track()
        return self.integration.save(*args, **kwargs)

    def end_step(self, moment: Moment) -> None:
        """Makes the save that the configuration asks for here, if any."""
        if self._tracked:
            self.integration.save_if_due(moment)

    def _save_unasked(self, is_trial: bool) -> None:
        saver = self.saver and self.saver()
        (saver or self._accelerator._save_unasked)(is_trial)


def _trains(optimizer: Any) -> bool:
    return type(getattr(optimizer, "optimizer", optimizer)).__name__ not in _NO_OPTIMIZERS


def _numbered(name: str, objects: Iterable[Any]) -> dict[str, Any]:
    return {f"{name}_{index}" if index else name: one for index, one in enumerate(objects)}
