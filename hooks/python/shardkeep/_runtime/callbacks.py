"""The callbacks that a keeper's core calls, on any thread."""

import ctypes
import functools
import logging
import threading
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from shardkeep._compat import c10d
from shardkeep._compat.process_group import Members
from shardkeep._ffi import abi, devices
from shardkeep._ffi.abi import Flag, Part, from_c
from shardkeep._ffi.calls import callback, infallible, interrupt_poll
from shardkeep._ffi.crossings import MarkCallbacks
from shardkeep._runtime.place import place_of
from shardkeep._tracked.models.model import looking_once
from shardkeep._tracked.registry import Registry

logger = logging.getLogger("shardkeep")

_LEVELS = {1: logging.INFO, 2: logging.WARNING, 3: logging.ERROR}
_PARTS = list(map(Part, range(2 * max(Part))))  # since making one is slow
_FINGERPRINTS, _AT_MARK = int(Part.FINGERPRINTS), int(Part.WATCH)


class Callbacks:
    def __init__(
        self, registry: Registry, members: Members, save: Callable[[bool], None] | None = None
    ) -> None:
        self._registry = registry
        self.thread = threading.get_ident()
        self.uses_gpu = False
        self._held: dict[int, Any] = {}
        self.table = abi.Trainer(
            rank=members.rank,
            ranks=members.ranks,
            all_gather=abi.AllGather(callback(functools.partial(_all_gather, members))),
            interrupted=abi.Interrupted(interrupt_poll()),
            log=abi.Log(infallible(_log)),
            current_stream=abi.CurrentStream(callback(self._current_stream)),
            locate=abi.Locate(callback(self._locate)),
            confirm=abi.Confirm(callback(self._confirm)),
            collective_timeout=c10d.timeout_of(dist.group.WORLD),
            flags=abi.TRAINER_GATED | abi.TRAINER_STEPPED | abi.TRAINER_FINGERPRINTS,
        )
        self._of_marks = MarkCallbacks(self._keep, self._describe, self._held.__delitem__)
        self._of_marks.install(self.table)
        if save:
            self.table.save = abi.Save(callback(lambda is_trial: save(bool(is_trial))))

    def _confirm(self, token: int) -> None:
        for description in self._held[token]:
            for check in description.checks:
                check()

    def _current_stream(self, device: int, stream: Any) -> None:
        self.uses_gpu = True
        stream[0] = devices.current_stream(device)

    def _locate(self, place: int, room: int) -> None:
        text = place_of(self.thread).encode(errors="backslashreplace")[: room - 1]
        ctypes.memmove(place, text + b"\0", len(text) + 1)

    def _keep(self, token: int) -> bool:
        self.thread = threading.get_ident()
        # With the objects, in case the script replaces one while a save still reads this mark.
        objects = self._registry.objects
        self._held[token] = objects, {name: one.keep() for name, one in objects.items()}
        return True

    def _describe(self, token: int, asked: int, address: int, state: int) -> bool:
        if asked == _AT_MARK:
            return self._describe_mark(token, state)
        with looking_once():
            return self._answer(token, abi.Query.from_address(address), state)

    def _answer(self, token: int, query: abi.Query, state: int) -> bool:
        parts = _PARTS[query.parts & ~_FINGERPRINTS]
        objects, kept = self._held.get(query.kept, (self._registry.objects, {}))
        for name in query.sharded_objects[: query.sharded_object_count]:
            if from_c(name) in objects:
                objects[from_c(name)].note_sharded()
        descriptions = []
        for name in map(from_c, query.objects[: query.object_count]):
            descriptions.append(objects[name].describe(parts, kept.get(name)))
            descriptions[-1].flags |= objects[name].omission
            if self._registry.allows_gradients:
                descriptions[-1].flags &= ~Flag.ACCUMULATING.value
            if query.parts & _FINGERPRINTS:
                objects[name].add_fingerprints(descriptions[-1])
            if descriptions[-1].flags & Flag.SPLIT:
                descriptions[-1].drop_repeats()
            descriptions[-1].send(state)
        self._held[token] = descriptions
        return True

    def _describe_mark(self, token: int, state: int) -> bool:
        """Core asks for all objects, in the order in which they were tracked."""
        held = []
        for one in self._registry.objects.values():
            if description := one.send_mark(state):
                held.append(description)
        if held:
            self._held[token] = held
        return bool(held)


def _all_gather(members: Members, mine: int, size: int, everyone: int) -> None:
    gathered = b"".join(members.all_gather(ctypes.string_at(mine, size)))
    ctypes.memmove(everyone, gathered, len(gathered))


def _log(level: int, message: bytes) -> None:
    logger.log(_LEVELS[level], "%s", message.decode(errors="backslashreplace"))
