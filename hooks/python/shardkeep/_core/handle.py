"""One keeper in core, with Python's types."""

import json
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from ctypes import addressof, c_char_p, c_int64, c_uint32, c_void_p, create_string_buffer
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from shardkeep._core.description import Description
from shardkeep._core.offer import Offer, make_receiver
from shardkeep._core.saving import Saving
from shardkeep._ffi import abi
from shardkeep._ffi.abi import array_of, lib, names_to_c, path_to_c, to_c
from shardkeep._ffi.calls import callback, check, summarize
from shardkeep._ffi.crossings import direct
from shardkeep._ffi.urls import to_path
from shardkeep.errors import ConfigError, Error, RefusedError

StrPath = str | os.PathLike[str]

_fence = direct(lib.sk_keeper_fence, keeps_lock=False)
_end_step = direct(lib.sk_keeper_end_step, keeps_lock=False)


@dataclass(frozen=True)
class Callers:
    """The ranks that make one call, as one of them sees it.

    Args:
        are_all: Whether every rank makes it.
        is_lowest: Whether this is the lowest that does.

    Example:
        if integration.callers("log()").is_lowest:
            print(loss)
    """

    are_all: bool
    is_lowest: bool


class Trainer(Protocol):
    """The callbacks that core calls."""

    table: abi.Trainer
    thread: int  # that trains
    uses_gpu: bool


class Core:
    def __init__(self, config: StrPath | Mapping[str, Any] | None, trainer: Trainer) -> None:
        self._trainer = trainer
        self.rank: int = trainer.table.rank
        self.ranks: int = trainer.table.ranks
        self._handle = c_void_p()
        # First, or a Ctrl-C could leave threads that call what has been freed.
        destroy = weakref.finalize(self, lib.sk_keeper_destroy, self._handle)
        destroy.atexit = False
        settings = abi.Settings()
        try:
            check(lib.sk_keeper_create(_config_to_c(config), trainer.table, self._handle))
            lib.sk_keeper_settings(self._handle, settings)
        except BaseException:
            destroy()
            raise
        self._address, self._names = self._handle.value, _NameAddresses()
        self.saves_unasked = bool(settings.flags & abi.SETTING_SAVES_UNASKED)
        self.is_lazy = bool(settings.flags & abi.SETTING_LAZY)
        self.wants_joint_files = bool(settings.flags & abi.SETTING_JOINT_FILES)
        self.rereads_streams = bool(settings.flags & abi.SETTING_REREAD_STREAMS)
        self.pool_bytes: int | None = settings.pool_bytes or None

    def names_a_strategy(self) -> bool:
        return lib.sk_keeper_strategy(self._handle) is not None

    def shard(self, model: abi.Sized, lender: abi.Sized) -> c_void_p:
        sharding = c_void_p()
        check(lib.sk_keeper_shard(self._handle, model, lender, sharding))
        return sharding

    def track(self, names: list[str]) -> None:
        check(lib.sk_keeper_track(self._handle, names_to_c(names), len(names)))

    def is_split(self, model: str) -> bool:
        return bool(lib.sk_keeper_is_split(self._handle, to_c(model)))

    def fence(self, optimizer: str | None) -> None:
        check(_fence(self._address, self._names[optimizer]))

    def end_step(self, optimizer: str) -> None:
        check(_end_step(self._address, self._names[optimizer]))

    def mark(self) -> None:
        check(lib.sk_keeper_mark(self._handle))

    def is_due(self) -> bool:
        return bool(lib.sk_keeper_is_due(self._handle))

    def save_if_due(self, moment: abi.Moment = abi.Moment.BETWEEN_STEPS) -> None:
        check(lib.sk_keeper_save_if_due(self._handle, moment))

    def is_on_trainers_thread(self) -> bool:
        return self._trainer.thread == threading.get_ident()

    def signals(self) -> int:
        return int(lib.sk_keeper_signals(self._handle))

    def claim(self, directory: StrPath | None) -> None:
        check(lib.sk_keeper_claim(self._handle, _optional_path(directory)))

    def remove(self, checkpoint: StrPath) -> None:
        check(lib.sk_keeper_remove(self._handle, path_to_c(checkpoint)))

    def takes_one_file(self, path: StrPath) -> bool:
        answer = c_uint32()
        check(lib.sk_keeper_takes_one_file(self._handle, path_to_c(path), answer))
        return bool(answer)

    def set_metric(self, name: str, value: float) -> None:
        check(lib.sk_keeper_set_metric(self._handle, to_c(name), value))

    def uses_gpu(self) -> bool:
        return self._trainer.uses_gpu

    def gate(self, group: str, members: list[int]) -> c_void_p:
        gate, ranks = c_void_p(), array_of(c_uint32, members)
        check(lib.sk_keeper_gate(self._handle, to_c(group), ranks, len(members), gate))
        return gate

    def note_transfer(self, sender: int, receiver: int, is_background: bool) -> None:
        check(lib.sk_keeper_note_transfer(self._handle, sender, receiver, is_background))

    def step(self) -> int:
        step = c_int64()
        check(lib.sk_keeper_step(self._handle, step))
        return step.value

    def set_steps(self, optimizer: str, steps: int) -> None:
        check(lib.sk_keeper_set_steps(self._handle, to_c(optimizer), steps))

    def save(self, path: StrPath | None) -> Saving:
        handle = c_void_p()
        check(lib.sk_keeper_save(self._handle, _optional_path(path), handle))
        return Saving(handle)

    def save_with(
        self,
        attach: Callable[[str, Callers, bool], None],
        path: StrPath | None,
        *,
        least_number: int | None = None,
        keep: int | None = None,
        spared: StrPath | None = None,
        one_file: bool = False,
    ) -> Saving:
        """As sk_keeper_save_with, awaited. What `attach` raises is raised here as it is.

        Its last argument tells whether it may leave orders.
        """
        raised: list[Exception] = []

        def on_attach(directory: bytes, callers: Any) -> None:
            try:
                may_order = bool(callers.contents.flags & abi.CALLERS_MAY_ORDER)
                attach(os.fsdecode(directory), self._callers(callers.contents), may_order)
            except Exception as exception:
                raised.append(exception)
                raise

        options = abi.SaveOptions(
            flags=abi.SAVE_AWAITED
            | (0 if least_number is None else abi.SAVE_NUMBERED)
            | (abi.SAVE_ONE_FILE if one_file else 0),
            path=_optional_path(path),
            least_number=least_number or 0,
            keep=max(keep or 0, 0),
            spared=_optional_path(spared),
            attach=abi.Attach(callback(on_attach)),
        )
        handle = c_void_p()
        try:
            check(lib.sk_keeper_save_with(self._handle, options, handle))
        except Error as error:
            # Unless the hook only tripped over a save that had failed elsewhere.
            if raised and summarize(raised[0]).decode() in str(error):
                raise raised[0] from raised[0].__cause__
            raise
        return Saving(handle)

    def find_callers(self, topic: str) -> Callers:
        callers = abi.Callers()
        check(lib.sk_keeper_call_roll(self._handle, to_c(topic), callers))
        return self._callers(callers)

    def gather(self, name: str, keys: list[str] | None) -> tuple[Offer, dict[str, torch.Tensor]]:
        received: list[tuple[Offer, dict[str, torch.Tensor]]] = []

        def prepare(offer: Offer) -> Description:
            with torch.inference_mode(False):
                destination, tensors = offer.allocate_whole()
            received.append((offer, tensors))
            return destination

        check(lib.sk_keeper_gather(self._handle, _select(name, keys), make_receiver(prepare)))
        return received.pop()

    def export(
        self, name: str, keys: list[str] | None, directory: StrPath, max_file_bytes: int = 0
    ) -> None:
        selection = _select(name, keys)
        selection.max_file_bytes = max_file_bytes
        check(lib.sk_keeper_export(self._handle, selection, path_to_c(directory), None))

    def find(self, path: StrPath | None, needed: str | None) -> Path:
        found = c_char_p()
        check(lib.sk_keeper_find(self._handle, _optional_path(path), _optional(needed), found))
        return to_path(os.fsdecode(found.value or b""))

    def load(self, path: StrPath | None, only: list[str] | None, receiver: abi.Receiver) -> None:
        names = None if only is None else names_to_c(only)
        # Tensors that are made in inference mode could not be trained on.
        with torch.inference_mode(False):
            check(
                lib.sk_keeper_load(
                    self._handle, _optional_path(path), names, len(only or ()), receiver
                )
            )

    def wait_until_unneeded(self) -> None:
        check(lib.sk_keeper_wait_until_unneeded(self._handle))

    def begin_close(self) -> None:
        check(lib.sk_keeper_begin_close(self._handle))

    def close(self, failure: BaseException | None) -> None:
        check(lib.sk_keeper_close(self._handle, failure and summarize(failure)))

    def _callers(self, callers: abi.Callers) -> Callers:
        return Callers(callers.count == self.ranks, callers.lowest == self.rank)


def _optional_path(path: StrPath | None) -> bytes | None:
    return None if path is None else path_to_c(path)


def _optional(text: str | None) -> bytes | None:
    return None if text is None else to_c(text)


class _NameAddresses(dict[str | None, int]):
    def __init__(self) -> None:
        super().__init__({None: 0})
        self._texts: list[Any] = []

    def __missing__(self, name: str) -> int:
        self._texts.append(create_string_buffer(to_c(name)))
        return self.setdefault(name, addressof(self._texts[-1]))


def _select(name: str, keys: list[str] | None) -> abi.Selection:
    if keys == []:
        raise RefusedError(f"keys is empty, so it matches no tensor of '{name}'; pass None for all")
    return abi.Selection(
        object=to_c(name), patterns=names_to_c(keys or []), pattern_count=len(keys or [])
    )


def _config_to_c(config: StrPath | Mapping[str, Any] | None) -> abi.Config:
    if config is None:
        return abi.Config()
    if not isinstance(config, Mapping):
        return abi.Config(path=path_to_c(config))
    text = json.dumps(config, default=_plain_setting, ensure_ascii=False)
    try:
        return abi.Config(json=text.encode())
    except UnicodeEncodeError:
        raise ConfigError(
            f"the configuration has a name that is not UTF-8, in {text!a}. Rename the folder, or "
            "pass its path to save() and load()"
        ) from None


def _plain_setting(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise ConfigError(
        f"the configuration has {value!r}, but its values must be strings, numbers, booleans, "
        "paths, lists or dicts"
    )
