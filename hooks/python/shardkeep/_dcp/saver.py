"""The keeper in core that serves the calls of one process group."""

import functools
import json
import os
import weakref
from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist

from shardkeep._compat import process_group
from shardkeep._compat.interrupts import keep_interrupts
from shardkeep._compat.process_group import Members
from shardkeep._core.description import Description
from shardkeep._core.handle import Core
from shardkeep._core.offer import Offer, make_receiver
from shardkeep._core.saving import Saving
from shardkeep._dcp import names
from shardkeep._dcp.entries import Entries, is_dense, no_entries
from shardkeep._dcp.stored import Destination, entries_of
from shardkeep._ffi.calls import summarize
from shardkeep._runtime.callbacks import Callbacks
from shardkeep._runtime.lifetime import Lifetime
from shardkeep._tracked.described import Described
from shardkeep._tracked.registry import Registry
from shardkeep.errors import MismatchError, RankError

Result = TypeVar("Result")

_MOST_KEYS_SHOWN = 8


class Saver:
    def __init__(self, members: Members) -> None:
        keep_interrupts()
        process_group.install_patches()
        self._members = members
        self._state = Described(no_entries())
        registry = Registry(members.rank)
        registry.objects = {names.OBJECT: self._state}
        self._core = Core(None, Callbacks(registry, members))
        self._lifetime = Lifetime(self, self._core, registry.clear, tracks=False)
        self._core.track([names.OBJECT])

    def ask_rank_0(self, question: Callable[[], bool]) -> bool:
        return bool(self._members.all_gather(self._members.rank == 0 and question())[0])

    def together(self, path: str, action: Callable[[], Result]) -> Result:
        """Returns once all ranks have run it. If it raises on one, all raise.

        Core then finds all of them in the same call, although they make no steps to go by.
        """
        try:
            result = action()
        except Exception as error:
            self._members.all_gather((path, summarize(error).decode()))
            raise
        everyone = self._members.all_gather((path, None))
        for rank, (other, failure) in enumerate(everyone):
            if failure:
                raise RankError(f"the state dict of rank {rank} cannot be taken: {failure}")
            if other != everyone[0][0]:
                raise RankError(
                    f"rank {rank} names {other}, but rank 0 {everyone[0][0]}. Give all ranks the "
                    "same checkpoint_id, or pass no_dist=True for a checkpoint of each rank's own"
                )
        return result

    def save(self, path: str, describe: Callable[[], Description]) -> Saving:
        """Returns once the state is copied."""

        def take() -> None:
            self._state.description = describe()
            self._core.track([names.OBJECT])

        with self._lifetime.lock:
            try:
                self.together(path, take)
                saving = self._core.save(path)
                if self._core.is_lazy:  # there is no step to wait at
                    self._core.fence(None)
            finally:
                self._state.description = no_entries()
        return saving

    def find(self, path: str) -> str | None:
        """The whole checkpoint there, or None if a Keeper has saved it."""
        with self._lifetime.lock:
            found = self._core.find(path, None)
        if found.is_file():  # which no call of ours writes
            return None
        manifest = json.loads((found / "shardkeep.json").read_bytes())
        is_ours = [one["name"] for one in manifest["objects"]] == [names.OBJECT]
        return os.fspath(found) if is_ours else None

    def load(self, found: str, entries: Entries, may_lack_keys: bool) -> None:
        destinations: list[Destination] = []

        def prepare(offer: Offer) -> Description:
            destinations[:] = [_match(offer, entries, may_lack_keys)]
            return destinations[0].description

        with self._lifetime.lock:
            self._core.load(found, [names.OBJECT], make_receiver(prepare))
        destinations.pop().finish()


def _match(offer: Offer, entries: Entries, may_lack_keys: bool) -> Destination:
    stored, destination = entries_of(offer), Destination(offer)
    entries.fold(stored)
    if (missing := [key for key in entries.live if key not in stored]) and not may_lack_keys:
        raise MismatchError(
            f"Missing key in checkpoint state_dict: {', '.join(missing[:_MOST_KEYS_SHOWN])}. To "
            "load the rest, pass planner=DefaultLoadPlanner(allow_partial_load=True)"
        )
    for key, live in entries.live.items():
        if key not in stored:
            continue
        if (name := stored[key].tensor) and is_dense(live):
            for piece in entries.pieces_of(key):
                destination.add_piece(name, piece)
        else:
            destination.add_value(stored[key], live, functools.partial(entries.replace, key))
    return destination


_savers: weakref.WeakKeyDictionary[object, Saver] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_savers.clear)


def saver_of(group: dist.ProcessGroup | None, is_alone: bool) -> Saver:
    """It lasts as long as the group, with its pool and its plans."""
    group = None if is_alone or not dist.is_initialized() else group or dist.group.WORLD
    if (group or Saver) not in _savers:
        _savers[group or Saver] = Saver(Members.of(group) if group else Members())
    return _savers[group or Saver]
