"""Keeps one Accelerator's objects tracked, under names that every distributed type shares."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn
from torch._dynamo.eval_frame import OptimizedModule

from shardkeep._abi import Flag, Place
from shardkeep._core import Callers, StrPath
from shardkeep._engines import deepspeed, wrappers
from shardkeep._frameworks.casts import route_casts
from shardkeep._frameworks.counters import Counters
from shardkeep._frameworks.data.positions import Positions
from shardkeep._keeper import Keeper
from shardkeep._names import numbered
from shardkeep._saving import Saving
from shardkeep._whole.model import WholeModel
from shardkeep._whole.view import Views, live_module, without_autocast


class Prepared:
    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._keeper: Keeper | None = None
        self._tracked: dict[str, Any] = {}
        self._wrapped: dict[nn.Module, nn.Module] = {}  # Accelerate lists some models bare
        self._views: dict[tuple[WholeModel, bool], Views] = {}
        self._depth = 0
        self.counters = Counters(accelerator)
        self.positions = Positions(accelerator)
        self.loaders: list[Any] | None = None  # whose positions are kept, if not all
        # A Trainer's way to make the saves that the configuration asks for.
        self.saver: weakref.WeakMethod[Callable[[bool], None]] | None = None

    @property
    def keeper(self) -> Keeper:
        """Making it takes all ranks, so that waits for a call that all make, such as prepare()."""
        if self._keeper is None:
            self._keeper = Keeper()
            self.positions.tracking = tracking = self._keeper._tracking
            tracking.saver = weakref.WeakMethod(self._save_unasked)
            # A step that is due keeps this alive until it is saved.
            tracking.lifetime.serves_steps &= tracking.core.ranks > 1
            tracking.track({"@accelerator": self.counters, "@data": self.positions})
        return self._keeper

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
        self._wrapped[live_module(model)] = model

    def track(self) -> None:
        accelerator = self._accelerator
        self.positions.follow(accelerator._dataloaders if self.loaders is None else self.loaders)
        prepared = [*self._models(), *accelerator._optimizers, *accelerator._schedulers]
        known = {id(one) for one in prepared} | {id(live_module(one)) for one in self._models()}
        wanted = {
            **_numbered("model", self._models()),
            **_numbered("optimizer", filter(_trains, accelerator._optimizers)),
            **_numbered("scheduler", accelerator._schedulers),
            **_numbered(
                "custom", [one for one in accelerator._custom_objects if id(one) not in known]
            ),
            **({"@scaler": accelerator.scaler} if accelerator.scaler is not None else {}),
        }
        changed = {name: one for name, one in wanted.items() if self._tracked.get(name) is not one}
        if changed:
            self.keeper._tracking.track(changed)
            self._tracked |= changed
            for name in changed.keys() & self.keeper._wholes.keys():
                whole = self.keeper._wholes[name]
                whole.tracked.note_frozen_weights()
                if needs_view(whole):
                    route_casts(whole)
            self._views = {
                k: v for k, v in self._views.items() if k[0] in self.keeper._wholes.values()
            }

    def note_stock_load(self) -> None:
        """The last mark no longer describes the state."""
        if self._tracked:
            self.keeper._tracking.track({})
            for whole in self.keeper._wholes.values():
                whole.forget()

    def release(self) -> None:
        """Lets go of the objects, unless another rank may still ask for this one's shards."""
        self._wrapped = {}
        if self._tracked and self.keeper._core.call_roll("free_memory()").are_all:
            self.keeper.close()
            self._keeper, self._tracked, self._views = None, {}, {}
            self.positions.forget_load()

    def models(self) -> list[WholeModel]:
        return [self.keeper._wholes[name] for name in _numbered("model", self._models())]

    def whole_of(self, model: nn.Module) -> WholeModel | None:
        """Of the tracked model that it is, or else is a part of."""
        wholes = list(self._keeper._wholes.values()) if self._keeper else []
        bare = live_module(model)
        roots = (whole for whole in wholes if whole.tracked.anatomy.modules[0] is bare)
        holders = (whole for whole in wholes if bare in whole.tracked.anatomy.own_weights)
        return next(roots, None) or next(holders, None)

    def unwrap(self, model: nn.Module, keeps_autocast: bool = True) -> nn.Module:
        whole, bare = self.whole_of(model), live_module(model)
        if whole is not None and needs_view(whole):
            if (whole, keeps_autocast) not in self._views:
                views = self._views[whole, keeps_autocast] = Views(whole, keeps_autocast, self)
                views.of(whole.tracked.module)
            view: nn.Module = self._views[whole, keeps_autocast].of(bare)
            return view
        if keeps_autocast or "_original_forward" not in vars(bare):
            return bare
        return without_autocast(copy.copy(bare))

    def save(
        self,
        attach: Callable[[str, Callers], dict[str, Flag]],
        path: StrPath | None,
        **options: Any,
    ) -> Saving:
        """`attach` writes files of its own, and says what to leave out of which objects."""
        self.track()
        self.keeper._registry.warn_of_unseen_training()
        objects = self.keeper._registry.objects
        before = {name: one.omission for name, one in objects.items()}

        def attach_and_omit(directory: str, callers: Callers) -> None:
            for name, omission in attach(directory, callers).items():
                objects[name].omission |= omission
            self.keeper._refuse_private_edits()

        try:
            return self.keeper._core.save_with(attach_and_omit, path, **options)
        finally:
            for name, omission in before.items():
                objects[name].omission = omission

    def end_step(self, place: Place) -> None:
        """Makes the save that the configuration asks for here, if any."""
        if self._tracked:
            self.keeper._core.save_if_due(place)

    def _save_unasked(self, is_trial: bool) -> None:
        saver = self.saver and self.saver()
        with contextlib.ExitStack() as stack:
            for whole in self.keeper._wholes.values():
                stack.enter_context(whole.as_trained())
            (saver or self._accelerator._save_unasked)(is_trial)

    def _models(self) -> list[nn.Module]:
        listed = {live_module(model): model for model in self._accelerator._models}
        return [self._wrapped.get(bare, model) for bare, model in listed.items()]


def needs_view(whole: WholeModel) -> bool:
    """Otherwise the bare module has whole weights under the right names."""
    anatomy = whole.tracked.anatomy
    return bool(anatomy.sharded or anatomy.fsdp1 or anatomy.fsdp2 or anatomy.own) or any(
        isinstance(module, OptimizedModule) for module in anatomy.modules[0].modules()
    )


def _trains(optimizer: Any) -> bool:
    return not deepspeed.is_inference_only(wrappers.bare_optimizer(optimizer))


def _numbered(name: str, objects: Iterable[Any]) -> dict[str, Any]:
    return {numbered(name, index): one for index, one in enumerate(objects)}
