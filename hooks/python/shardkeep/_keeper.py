import functools
import json
import multiprocessing.util
import os
import sys
import weakref
from collections.abc import Iterable, Mapping
from ctypes import c_int64, c_void_p
from pathlib import Path
from types import TracebackType
from typing import Any

import torch

from shardkeep import _abi, _process_group
from shardkeep._abi import lib, names_to_c, to_c
from shardkeep._calls import check, summarize
from shardkeep._description import Description
from shardkeep._error import Error
from shardkeep._offer import Offer, make_receiver
from shardkeep._saving import Saving
from shardkeep._steps import StepWatcher
from shardkeep._tracked.base import Restoration
from shardkeep._tracked.registry import Registry
from shardkeep._trainer import Trainer

StrPath = str | os.PathLike[str]


class Keeper:
    """One rank's handle on Shardkeep. Make it on all ranks, after the process group.

    `config` is a TOML file or a dict of the same shape. Without one it is $SHARDKEEP_CONFIG, else
    ./shardkeep.toml, else the defaults.
    """

    def __init__(self, config: StrPath | Mapping[str, Any] | None = None) -> None:
        _process_group.install_patches()
        self._registry = Registry()
        self._trainer = Trainer(self._registry)
        self._watchers: dict[str, StepWatcher] = {}
        self._handle = c_void_p()
        check(lib.sk_keeper_create(_config_to_c(config), self._trainer.table, self._handle))
        weakref.finalize(self, lib.sk_keeper_destroy, self._handle).atexit = False
        _process_group.on_destroy.append(self._begin_close)
        # Unlike atexit, this also runs in a rank that multiprocessing forked, and not in the
        # rank's own children. It keeps an open keeper alive, to serve the other ranks.
        self._at_exit = multiprocessing.util.Finalize(
            None, self._close_at_exit, (_uncaught_exception(),), exitpriority=100
        )

    def __enter__(self) -> "Keeper":
        return self

    def __exit__(
        self, kind: type | None, exception: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._close(exception)

    def track(self, /, **objects: Any) -> None:
        """Adds models, optimizers and anything with state_dict() to what is saved and loaded.

        A name that is tracked already now stands for the new object.
        """
        with self._registry.adding(objects) as added:
            check(lib.sk_keeper_track(self._handle, names_to_c(added), len(added)))
        for name, optimizer in self._registry.optimizers().items():
            if name in objects:
                if name in self._watchers:
                    self._watchers[name].detach()
                fence = functools.partial(self._fence, to_c(name))
                end_step = functools.partial(self._end_step, to_c(name))
                self._watchers[name] = StepWatcher(optimizer, fence, end_step)

    @property
    def step(self) -> int:
        """The steps that the first optimizer has attempted, those before a load included."""
        step = c_int64()
        check(lib.sk_keeper_step(self._handle, step))
        return step.value

    def mark(self) -> None:
        """Says, on all ranks, that the loop body is over and this rank's state is in place.

        Optional. Call it if per-rank state or random streams move on after the optimizer's step.
        """
        if not self._registry.is_accumulating():
            check(lib.sk_keeper_mark(self._handle))

    def save(self, path: StrPath | None = None) -> Saving:
        """Starts a checkpoint, from any rank or all. The writing goes on in the background."""
        handle = c_void_p()
        check(lib.sk_keeper_save(self._handle, None if path is None else to_c(path), handle))
        return Saving(handle)

    def load(self, path: StrPath | None = None, *, only: Iterable[str] | None = None) -> int:
        """Restores the tracked objects, on all ranks, and returns the step.

        Without a path it takes the newest whole checkpoint, or nothing if there is none at all.
        `only` names the objects to restore.
        """
        chosen = None if only is None else _as_list(only)
        restorations: dict[str, Restoration] = {}

        def prepare(offer: Offer) -> Description:
            restorations[offer.name] = self._registry.prepare_load(offer, chosen)
            return restorations[offer.name].destination

        receiver = make_receiver(prepare, lambda name, repairs: restorations[name].finish(repairs))
        names = None if chosen is None else names_to_c(chosen)
        source = None if path is None else to_c(path)
        try:
            # Tensors that are made in inference mode could not be trained on.
            with torch.inference_mode(False):
                check(lib.sk_keeper_load(self._handle, source, names, len(names or ()), receiver))
        finally:
            restorations.clear()
        self._registry.buckets.restore()
        return self.step

    def state_dict(self, name: str, *, keys: Iterable[str] | None = None) -> Any:
        """One object's state with whole CPU tensors, from any rank or all.

        `keys` are shell patterns such as "*lora*". With them, only the tensors that match are
        gathered, and the result is a flat dict.
        """
        received: list[tuple[Offer, dict[str, torch.Tensor]]] = []

        def prepare(offer: Offer) -> Description:
            destination, tensors = offer.allocate_whole()
            received.append((offer, tensors))
            return destination

        check(lib.sk_keeper_gather(self._handle, _select(name, keys), make_receiver(prepare)))
        offer, tensors = received.pop()
        if keys is not None:
            return {key.partition("/")[2]: tensor for key, tensor in tensors.items()}
        return self._registry.objects[name].assemble(offer, tensors)

    def export(self, name: str, directory: StrPath, *, keys: Iterable[str] | None = None) -> Path:
        """Writes one model in Hugging Face's safetensors layout, from any rank or all.

        Returns the directory once the files are on disk. `keys` are as in `state_dict`.
        """
        tracked = self._registry.objects.get(name)
        config = tracked.config_json() if tracked and keys is None else None
        config_json = None if config is None else config.encode()
        check(lib.sk_keeper_export(self._handle, _select(name, keys), to_c(directory), config_json))
        return Path(directory).resolve()

    def close(self) -> None:
        """Finishes pending saves, and serves the other ranks until they close too."""
        self._close(None)

    def _fence(self, optimizer: bytes, begins_step: bool) -> None:
        check(lib.sk_keeper_fence(self._handle, optimizer if begins_step else None))

    def _end_step(self, optimizer: bytes) -> None:
        self._registry.after_step()
        check(lib.sk_keeper_end_step(self._handle, optimizer))

    def _begin_close(self) -> None:
        check(lib.sk_keeper_begin_close(self._handle))

    def _close_at_exit(self, earlier: BaseException | None) -> None:
        uncaught = _uncaught_exception()
        self._close(sys.exc_info()[1] or (None if uncaught is earlier else uncaught))

    def _close(self, exception: BaseException | None) -> None:
        if isinstance(exception, SystemExit) and not exception.code:
            exception = None
        self._at_exit.cancel()
        if self._begin_close in _process_group.on_destroy:
            _process_group.on_destroy.remove(self._begin_close)
        while self._watchers:
            self._watchers.popitem()[1].detach()
        try:
            check(lib.sk_keeper_close(self._handle, exception and summarize(exception)))
        finally:
            self._registry.clear()


def _uncaught_exception() -> BaseException | None:
    # At a prompt, the last exception is not the reason why the process ends.
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def _as_list(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _select(name: str, keys: Iterable[str] | None) -> _abi.Selection:
    patterns = [] if keys is None else _as_list(keys)
    if keys is not None and not patterns:
        raise Error(f"keys is empty, so it matches no tensor of '{name}'")
    return _abi.Selection(
        object=to_c(name), patterns=names_to_c(patterns), pattern_count=len(patterns)
    )


def _config_to_c(config: StrPath | Mapping[str, Any] | None) -> _abi.Config:
    if config is None:
        return _abi.Config()
    if not isinstance(config, Mapping):
        return _abi.Config(path=to_c(config))
    return _abi.Config(json=json.dumps(config, default=_plain_setting).encode())


def _plain_setting(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise Error(f"the configuration has {value!r}, which is of no type that TOML has")
