"""What runs in a loader's worker process: it reports its random streams after every fetch.

The reports lie in shared memory, so that the batches stay as the script made them.
"""

import functools
import logging
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, get_worker_info

from shardkeep._compat.patching import patch
from shardkeep._frameworks.data import generators, identity, loaders
from shardkeep.extend import RandomStates

logger = logging.getLogger("shardkeep")

State = dict[str, Any]
# For the pickle that goes from a worker to its own parent: for each generator, and for the rest.
_ROOM_FOR_ONE, _ROOM = 6 * 1024, 64 * 1024
_COUNTERS = "counters"


class Report(NamedTuple):
    worker: int
    streams: State
    digests: list[int]  # of the batch, if it is from a stream that has a state
    is_end: bool = False  # the worker's stream had no batch left


class Slots:
    """A ring for each worker, and two more slots for the last reports of two passes."""

    def __init__(
        self, workers: int, prefetched: int, draws: int, dataset: Any, collate: Any
    ) -> None:
        is_stream = isinstance(dataset, IterableDataset)
        self._room = _ROOM + _ROOM_FOR_ONE * len(generators.find_within(_parts(dataset, collate)))
        self._has_warned = False
        # Accelerate fetches one batch ahead of the script, and the workers some ahead of that.
        # A stream's last worker gets the tasks of those that have ended.
        self._depth = prefetched * (workers if is_stream else 1) + 2 * draws + 2
        shape = workers, self._depth + 2
        self._records = torch.zeros(*shape, self._room, dtype=torch.uint8).share_memory_()
        self._stamps = torch.full((*shape, 2), -1).share_memory_()

    def write(self, passes: int, turn: int, report: Report) -> None:
        record = pickle.dumps(report)
        if len(record) > self._room:
            record = pickle.dumps(report._replace(streams={}, digests=[]))
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "a dataloader's worker has made more random generators than a checkpoint has "
                    "room for, so a resume will not be exact. Make them with the dataset"
                )
        for one in (turn, None):
            room, stamp, wanted = self._slot(report.worker, passes, one)
            stamp[:] = -1
            room.data[: len(record)] = record
            stamp[:] = wanted

    def read(self, worker: int, passes: int, turn: int | None = None) -> Report | None:
        """With no `turn`, the latest of that pass. None if the worker has not made it."""
        room, stamp, wanted = self._slot(worker, passes, turn)
        before, record, after = stamp.tolist(), room.tobytes(), stamp.tolist()
        return pickle.loads(record) if before == after == wanted else None

    def _slot(self, worker: int, passes: int, turn: int | None) -> tuple[Any, Any, list[int]]:
        at = worker, self._depth + passes % 2 if turn is None else turn % self._depth
        return self._records.numpy()[at], self._stamps.numpy()[at], [passes, turn or 0]


@dataclass
class Reporter:
    """A worker_init_fn. The streams are by worker, and may be left out."""

    script_init: Callable[[int], None] | None
    slots: Slots
    at_start: list[State] = field(default_factory=list)
    after_first_fetch: list[State] = field(default_factory=list)
    passes: int = -1
    turn: int = 0
    first_numbers: State = field(default_factory=dict)  # of the dataset's attributes

    def __call__(self, worker: int) -> None:
        if self.script_init:
            self.script_init(worker)
        patch("torch.utils.data:_DatasetKind.create_fetcher", self._around_new_pass)

    def _around_new_pass(
        self, original: Any, kind: Any, dataset: Any, batches: bool, collate: Any, *rest: Any
    ) -> Any:
        info: Any = get_worker_info()
        if dataset is not info.dataset:  # of a loader within the dataset
            return original(kind, dataset, batches, collate, *rest)
        self.passes, self.turn = self.passes + 1, 0
        if not self.passes:
            self.first_numbers = _numbers_of(dataset)
        if self.at_start and not self.passes:
            _restore(dataset, collate, self.at_start[info.id])
        fetcher = original(kind, dataset, batches, collate, *rest)
        fetcher.fetch = functools.partial(self._fetch, fetcher.fetch, info, collate)
        return fetcher

    def _fetch(self, fetch: Callable[[Any], Any], info: Any, collate: Any, indices: Any) -> Any:
        batch, is_end = None, False
        try:
            batch = fetch(indices)
        except StopIteration:
            is_end = True
            raise
        finally:
            self._report(info, collate, batch, is_end)
        return batch

    def _report(self, info: Any, collate: Any, batch: Any, is_end: bool) -> None:
        dataset = info.dataset
        if self.after_first_fetch and not (self.passes or self.turn):
            _restore(dataset, collate, self.after_first_fetch[info.id])
        streams = _streams(dataset, collate).state_dict()
        # A tensor would be pickled with torch.save, which is slow.
        plain = {k: v.numpy() if isinstance(v, torch.Tensor) else v for k, v in streams.items()}
        numbers = _numbers_of(dataset).items()
        if counters := {k: one for k, one in numbers if self.first_numbers.get(k) != one}:
            plain[_COUNTERS] = counters
        has_state = isinstance(dataset, IterableDataset) and hasattr(dataset, "state_dict")
        digests = identity.digests_of(batch, identity.MOST_DIGESTED) if has_state else []
        self.slots.write(self.passes, self.turn, Report(info.id, plain, digests, is_end))
        self.turn += 1


def _parts(dataset: Any, collate: Any) -> dict[str, Any]:
    return {"dataset": dataset, "collator": collate}


def _streams(dataset: Any, collate: Any) -> RandomStates:
    return RandomStates(RandomStates.GLOBAL | generators.find_within(_parts(dataset, collate)))


def _numbers_of(dataset: Any) -> State:
    """Such as a stream's count of its passes. One with a state of its own has them there."""
    own = loaders.within_shard(dataset)
    is_counted = isinstance(own, IterableDataset) and not hasattr(own, "state_dict")
    return (
        {k: one for k, one in vars(own).items() if type(one) in (int, float)} if is_counted else {}
    )


def _restore(dataset: Any, collate: Any, plain: State) -> None:
    streams = {
        key: torch.from_numpy(one.copy()) if hasattr(one, "dtype") else one
        for key, one in plain.items()
    }
    if counters := streams.pop(_COUNTERS, None):
        vars(loaders.within_shard(dataset)).update(counters)
    generators.make_missing(_parts(dataset, collate), streams)
    _streams(dataset, collate).load_state_dict(streams)
