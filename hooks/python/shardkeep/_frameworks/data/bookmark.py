"""Where a loop is in a data loader that no framework has replaced, and the way back there."""

import contextlib
import copy
import itertools
import logging
from collections import deque
from collections.abc import Iterator, Sized
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import data

from shardkeep._frameworks.data import identity, loaders
from shardkeep._frameworks.data.reports import Reporter, Slots
from shardkeep._frameworks.data.samplers import SamplerState
from shardkeep._frameworks.data.streams import (
    keeping_those_of_the_process,
    read_generators,
    read_streams,
    set_generators,
    set_streams,
)

logger = logging.getLogger("shardkeep")

State = dict[str, Any]

_MOST_AHEAD = 2  # batches that a loop has fetched and not trained on


class Bookmark:
    """Stands in for a loader, or any iterable, wherever that is iterated.

    A pass is resumed by beginning it again from the same random states, and skipping to its last
    anchor, where each worker had loaded equally many batches. The few after that are loaded again.
    """

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.is_held = False  # it then gives nothing, since a position is yet to be restored
        self._is_torchs = isinstance(loader, data.DataLoader)
        self._torchs = loader if self._is_torchs else None
        self._is_stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        self._is_indexed = self._is_torchs and not loaders.is_stream(loader)
        self._is_persistent = self._is_torchs and loader.persistent_workers
        self._workers = loader.num_workers if self._is_torchs else 0
        self._identity = _identify(loader) if self._is_torchs else {}
        self._sampler = SamplerState(loader) if self._is_torchs else None
        self._slots: Slots | None = None
        self._passes = 0  # that the workers of those slots have finished
        self._places: deque[State] = deque()  # after the last batches of the latest pass
        self._rest: Iterator[Any] | None = None  # of a pass that was resumed

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if self.is_held:
            return iter(())
        rest, self._rest = self._rest, None
        return rest or self._begin()

    @property
    def batch_size(self) -> int:
        batcher = loaders.batcher_of(self.loader) if self._is_torchs else None
        return getattr(batcher, "batch_size", None) or 1

    def state(self, ahead: int = 0) -> State | None:
        """Shares nothing that changes later. `ahead` of the fetched batches are to come again."""
        if not self._places:
            return None
        at = max(len(self._places) - 1 - ahead, 0)
        later = itertools.islice(self._places, at + 1, None)
        return self._places[at] | {
            "identity": self._identity,
            "generators": read_generators(self._torchs),
            "again": [one["before"] for one in later],
        }

    def accepts(self, state: State) -> bool:
        """Whether it is the loader that was saved. All ranks."""
        saved, own = state["identity"], self._identity
        is_same = not own or identity.is_same(saved, own, saved.get("ranks", 0))
        if not is_same or saved.get("length") != own.get("length"):
            logger.warning(
                "a dataloader has other data than the one that was saved after batch %d, so that "
                "position is not used",
                state["batches"],
            )
            return False
        if state["start"]["workers"] != self._workers or not getattr(self.loader, "in_order", True):
            logger.warning(
                "what the dataloader's workers draw at random is not restored. For an exact "
                "resume, keep num_workers and in_order=True, and start no persistent workers "
                "before training"
            )
        return True

    def resume(self, state: State, batches: int | None = None) -> None:
        """The next iterator goes on from there, or after that many `batches` of the same pass."""
        start, (anchor, streams, own) = state["start"], state["anchor"]
        if batches is None or own is not None:
            batches = state["batches"]
        else:
            length = len(self.loader) if self._is_indexed else 0
            batches = (batches - 1) % length + 1 if batches > length > 0 else batches  # in a cycle
            anchor, streams = batches, []
        if "end" in state and not (self._is_persistent or self._is_stateful):
            self._set_sampler(state["end"])
            self._places, self._rest = deque([state]), iter(())
        else:
            with keeping_those_of_the_process():
                if own is not None:
                    self.loader.load_state_dict(copy.deepcopy(own))
                skipped = anchor if self._is_indexed or own is not None else 0
                again: deque[State] = deque()
                self._rest = self._begin(start, (skipped, streams if skipped else [], own), again)
                deque(itertools.islice(self._rest, batches - skipped + ("end" in state)), 0)
                again += state["again"]
        set_generators(self._torchs, state["generators"])

    def repeat(self, state: State) -> None:
        """The next iterator begins that pass again. What it had given draws no random numbers."""
        again = deque([{"process": None}] * state["batches"])
        with keeping_those_of_the_process():
            self._rest = self._begin(state["start"], again=again)

    def leave(self, *, exhaust: bool = False) -> None:
        """Ends a pass that was resumed, so that the next iterator begins a new one."""
        rest, self._rest = self._rest, None
        if exhaust and rest:
            with keeping_those_of_the_process():
                next(rest, None)

    def _begin(
        self,
        saved: State | None = None,
        anchor: tuple[int, list[State], Any] = (0, [], None),
        again: deque[State] | None = None,
    ) -> Iterator[Any]:
        skipped, streams, own = anchor
        if saved:
            set_streams(self._torchs, saved)
            self._set_sampler(saved["sampler"])
        start = (
            dict(saved) if saved else read_streams(self._torchs) | {"sampler": self._read_sampler()}
        )
        unread = _Skipping(skipped if own is None else 0)
        with unread.within(self.loader), self._starting_workers(start, streams, bool(saved)):
            source = iter(self.loader)
        # With no workers, the order is drawn only as the first batch is fetched.
        if saved and "first" in saved:
            set_streams(self._torchs, saved["first"])
            if skipped:
                unread.skip()
            elif again:
                again[0] = {"process": saved["first"]["process"]}
        first = {"start": start, "batches": skipped, "anchor": anchor}
        self._places = deque([first], _MOST_AHEAD + 1)
        return self._follow(source, self._places, deque() if again is None else again)

    def _follow(
        self, source: Iterator[Any], places: deque[State], again: deque[State]
    ) -> Iterator[Any]:
        start, skipped = places[0]["start"], places[0]["batches"]
        is_stream = self._is_torchs and not self._is_indexed
        length = len(self.loader) if is_stream and isinstance(self.loader.dataset, Sized) else None
        while True:
            with self._as_before(again.popleft()) if again else contextlib.nullcontext():
                before, last = read_streams(self._torchs), places[-1]
                if "first" not in start:
                    start = start | {"first": before}
                try:
                    batch = next(source)
                except StopIteration:
                    places[-1] = last | {"end": self._read_sampler()}
                    return
            count, anchor = last["batches"] + 1, last["anchor"]
            if count % max(self._workers, 1) == 0:
                own = copy.deepcopy(self.loader.state_dict()) if self._is_stateful else None
                anchor = count, self._worker_streams(count - skipped), own
            places[-1] = last | {"start": start}
            places.append({"start": start, "batches": count, "anchor": anchor, "before": before})
            if count == length:  # a loop may never ask for its end
                places[-1]["end"] = self._read_sampler()
            self._places = places
            yield batch

    @contextlib.contextmanager
    def _starting_workers(
        self, start: State, streams: list[State], is_resumed: bool
    ) -> Iterator[None]:
        """Notes in `start` what persistent ones carry into the pass."""
        loader, start["workers"] = self.loader, self._workers
        if not self._workers:
            yield
        elif self._is_persistent and loader._iterator is not None and not is_resumed:
            yield
            start["carried"] = self._read_slots(None)  # only now have they finished the last pass
            self._passes += 1
            if self._slots is None:  # the script has started them
                start["workers"] = None
        else:
            parts = loader.dataset, loader.collate_fn
            self._slots, self._passes = Slots(self._workers, loader.prefetch_factor, 1, *parts), 0
            streams = streams or start.get("carried", [])
            streams = streams if len(streams) == self._workers else []
            reporter = Reporter(loader.worker_init_fn, self._slots, streams)
            # Workers that were running drew no seed as the pass began.
            seeds = torch.Generator() if "carried" in start else loader.generator
            loader._iterator = None
            with loaders.swapped(loader, worker_init_fn=reporter, generator=seeds):
                yield

    def _worker_streams(self, loaded: int) -> list[State]:
        return self._read_slots(loaded // self._workers - 1) if self._workers else []

    def _read_slots(self, turn: int | None) -> list[State]:
        slots, workers = self._slots, range(self._workers)
        reports = [slots.read(one, self._passes, turn) for one in workers] if slots else []
        return [one.streams if one else {} for one in reports]

    @contextlib.contextmanager
    def _as_before(self, streams: State) -> Iterator[None]:
        """For a fetch that the saving job had made already."""
        now = {key: one for key, one in read_streams(self._torchs).items() if key in streams}
        set_streams(self._torchs, streams)
        try:
            yield
        finally:
            set_streams(self._torchs, now)

    def _read_sampler(self) -> State:
        own = self._sampler.state_dict() if self._sampler else {}
        # Lightning gives that sampler the global seed, which may be another at each start.
        return {"own": own, "seed": getattr(self._distributed_sampler(), "seed", None)}

    def _set_sampler(self, state: State) -> None:
        if self._sampler:
            self._sampler.load_state_dict(state["own"])
        if (sampler := self._distributed_sampler()) is not None and state["seed"] is not None:
            sampler.seed = state["seed"]

    def _distributed_sampler(self) -> Any:
        sampler = loaders.sampler_of(self.loader) if self._is_indexed else None
        return sampler if isinstance(sampler, data.DistributedSampler) else None


class _Skipping:
    """A loader's sampler of batches, less some of its first pass. Persistent workers keep it."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._sampler: Any = ()
        self._indices: Iterator[Any] = iter(())

    @contextlib.contextmanager
    def within(self, loader: Any) -> Iterator[None]:
        if not self._count:
            yield
            return
        key = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._sampler = getattr(loader, key)
        with loaders.swapped(loader, **{key: self}):
            yield

    def skip(self) -> None:
        count, self._count = self._count, 0
        deque(itertools.islice(self._indices, count), 0)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        self._indices = iter(self._sampler)
        return self._rest(self._indices)

    def _rest(self, indices: Iterator[Any]) -> Iterator[Any]:
        self.skip()
        yield from indices


def _identify(loader: Any) -> State:
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    # Several ranks have another sampler than one, so its class tells nothing.
    of_data = identity.identify(loader) | {"is_in_order": None, "indices": None}
    return of_data | {"length": loaders.length_of(loader), "ranks": ranks}
