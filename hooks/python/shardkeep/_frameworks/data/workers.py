"""The random streams of a loader's worker processes, which transforms and collators draw from.

Each worker leaves its streams in shared memory after every batch. So a resumed worker can go on
from there, and need not load the whole epoch again.
"""

import contextlib
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import get_worker_info

from shardkeep._frameworks.data import loaders
from shardkeep.extend import RandomStates

State = dict[str, Any]
_ROOM = 64 * 1024  # for the pickle that goes from a worker to its own parent


def can_be_followed(loader: Any) -> bool:
    """Whether batch n of a pass comes from worker n modulo their number."""
    is_in_order = getattr(loader, "in_order", True) and not loaders.is_stream(loader)
    # A dispatcher's last batch may take any number of draws.
    is_counted = not (loader.persistent_workers and loaders.dispatches(loader))
    return bool(
        loader.num_workers and is_in_order and is_counted and not loader.use_stateful_dataloader
    )


class WorkerStreams:
    """Of workers that start after `skipped` draws of a pass.

    `earlier` has the streams that they start with: those after each of the draws just before.
    """

    def __init__(self, loader: Any, earlier: list[State], skipped: int) -> None:
        self._loader = loader
        self._workers = loader.num_workers
        self._draws = loaders.draws_per_batch(loader)
        self._earlier = earlier
        self._skipped = skipped
        self._taken = 0  # in this pass
        self._turns = [0] * self._workers  # in all
        # Accelerate fetches one batch ahead of the script, and the workers some ahead of that.
        depth = loader.prefetch_factor + 2 * self._draws + 2
        self._slots = torch.zeros(self._workers, depth, _ROOM, dtype=torch.uint8).share_memory_()
        self.recent = list(earlier)  # enough to load the last two batches again
        self.is_between_passes = False

    def starting(self) -> contextlib.AbstractContextManager[None]:
        """For the time in which the loader starts its workers."""
        base = self._loader.base_dataloader
        return loaders.swapped(
            base,
            collate_fn=_Collate(base.collate_fn, self._slots),
            worker_init_fn=_Start(base.worker_init_fn, base.collate_fn, self._earlier),
        )

    def note_batch(self) -> None:
        if self.is_between_passes:
            self.recent, self._skipped, self._taken = self.by_worker(), 0, 0
        for draw in range(self._taken, self._taken + self._draws):
            worker = draw % self._workers
            slot = self._slots[worker, self._turns[worker] % self._slots.shape[1]].numpy()
            self._turns[worker] += 1
            state = pickle.loads(slot) if slot[0] else {}
            self.recent = [*self.recent, state][-self._workers - 2 * self._draws :]
        self._taken += self._draws
        self.is_between_passes = self._loader.end_of_dataloader

    def by_worker(self) -> list[State]:
        """The latest of each, in the order that they would have had with no draws skipped."""
        end = self._skipped + self._taken
        latest = dict(
            zip(range(end - 1, end - 1 - self._workers, -1), self.recent[::-1], strict=False)
        )
        in_place = {draw % self._workers: state for draw, state in latest.items()}
        return [in_place.get(worker, {}) for worker in range(self._workers)]


@dataclass
class Persistent:
    """What a loader's persistent workers carry from one pass to the next."""

    streams: list[State] = field(default_factory=list)  # by worker; empty unless they are known
    running: WorkerStreams | None = None


def _streams(collate: Any) -> RandomStates:
    holders = {"dataset": get_worker_info().dataset, "collator": collate}  # type: ignore[union-attr]
    return RandomStates(RandomStates.GLOBAL | loaders.generators_within(holders))


@dataclass
class _Collate:
    collate: Callable[[Any], Any]
    slots: torch.Tensor
    turn: int = 0

    def __call__(self, samples: Any) -> Any:
        batch = self.collate(samples)
        state = _streams(self.collate).state_dict()
        # A tensor would be pickled with torch.save, which is slow.
        plain = {k: v.numpy() if isinstance(v, torch.Tensor) else v for k, v in state.items()}
        record = pickle.dumps(plain)
        slot = self.slots[get_worker_info().id, self.turn % self.slots.shape[1]].numpy()  # type: ignore[union-attr]
        if len(record) <= _ROOM:
            slot.data[: len(record)] = record
        self.turn += 1
        return batch


@dataclass
class _Start:
    start: Callable[[int], None] | None
    collate: Callable[[Any], Any]
    earlier: list[State]

    def __call__(self, worker: int) -> None:
        if self.start:
            self.start(worker)
        if self.earlier:
            state = {
                key: torch.from_numpy(one.copy()) if hasattr(one, "dtype") else one
                for key, one in self.earlier[worker].items()
            }
            loaders.make_collators_generators(self.collate, state)
            _streams(self.collate).load_state_dict(state)
