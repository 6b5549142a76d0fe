"""One pass over a loader: from its start, or from where a checkpoint has it."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

from accelerate import data_loader
from torch.utils import data

from shardkeep._frameworks.data import identity, loaders, workers
from shardkeep._tracked.random_streams import PROCESS_WIDE, Streams
from shardkeep._tree import generators

State = dict[str, Any]
Iterate = Callable[[Any], Generator[Any, None, None]]

_process = Streams(PROCESS_WIDE)
END = object()


def read_streams(loader: Any) -> State:
    return {
        "generators": loaders.generators_of(loader).state_dict(),
        "process": _process.state_dict(),
    }


def set_generators(loader: Any, states: State) -> None:
    loaders.make_collators_generators(loader.collate_fn, states)
    loaders.generators_of(loader).load_state_dict(states)


def _set_streams(loader: Any, streams: State) -> None:
    set_generators(loader, streams["generators"])
    _process.load_state_dict(streams["process"])


class Pass:
    """`start` has all that decides its order. It stays one object, which tells the pass."""

    def __init__(self, iterate: Iterate, loader: Any) -> None:
        self.loader = loader
        self.start = read_streams(loader)
        self._iterate = iterate
        self._batches: Generator[Any, None, None] | None = None
        self._workers: workers.WorkerStreams | None = None
        self._earlier: list[State] = []
        # torchdata makes its first iterator when Accelerate first asks for its state.
        if getattr(loader.base_dataloader, "_initial_iter_for_state_dict", False):
            self._note_early_iterator()

    @property
    def worker_streams(self) -> list[State]:
        return self._workers.recent if self._workers else []

    def fetch(self) -> Any:
        """END after the last batch."""
        loader = self.loader
        if self._batches is not None:
            batch = next(self._batches, END)
        else:
            self._batches = self._iterate(loader)
            if loader.num_workers and workers.can_be_followed(loader):
                self._workers = workers.WorkerStreams(loader, self._earlier)
            with self._workers.starting() if self._workers else contextlib.nullcontext():
                batch = next(self._batches, END)
            if loaders.is_stream(loader) and not loader.skip_batches:
                self.start.setdefault("first", identity.digests_of(batch))
        if self._workers and batch is not END:
            self._workers.note_batch()
        return batch

    def close(self) -> None:
        if self._batches is not None:
            self._batches.close()
            self.loader.end()

    def replay(self, state: State, batches: int) -> bool:
        """Draws the saved order, and goes on after that many batches.

        It loads the last two again, for what they fetch ahead. False for another stream.
        """
        loader, now = self.loader, read_streams(self.loader)
        stored = state["start"]
        is_exact = batches == state["batches"] and state["before_fetch"] is not None
        unloaded = self._choose_unloaded(state, batches, is_exact)
        if unloaded:
            draws = unloaded * loaders.draws_per_batch(loader)
            self.loader = data_loader.skip_first_batches(loader, draws)
        if loader.use_stateful_dataloader:
            loader.base_dataloader.load_state_dict({})  # drops an early iterator
        self.start = {key: one for key, one in stored.items() if key != "first"}
        _set_streams(loader, stored)
        with _in_saved_order(loader, stored):
            for done in range(unloaded + 1, batches + 1):
                if is_exact and done == batches > 1:
                    set_generators(loader, state.get("generators_before_fetch", {}))
                    _process.load_state_dict(state["before_fetch"])
                self.fetch()
                is_checked = done == 1 and "first" in stored
                if is_checked and not identity.begins_alike(stored["first"], self.start["first"]):
                    self.close()
                    _set_streams(loader, now)
                    return False
            if not batches:
                self._start_without_yielding()
        _process.load_state_dict(now["process"])
        if is_exact:
            set_generators(loader, state["generators"])
        return True

    def _start_without_yielding(self) -> None:
        first, rest = self.fetch(), self._batches

        def again() -> Generator[Any, None, None]:
            yield from () if first is END else [first]
            yield from rest or ()

        self._batches, self._workers = again(), None

    def _choose_unloaded(self, state: State, batches: int, is_exact: bool) -> int:
        """How many batches are passed over without loading them."""
        loader, unloaded = self.loader, max(batches - 2, 0)
        if loaders.is_stream(loader) or loaders.origin_of(loader)[0] is None:
            return 0
        recent = state.get("workers", [])
        if not (is_exact and recent and state["num_workers"] == loader.num_workers):
            return unloaded
        if unloaded * loaders.draws_per_batch(loader) < loader.num_workers:
            return 0
        self._earlier = recent[: loader.num_workers]
        return unloaded

    def _note_early_iterator(self) -> None:
        sampler = loaders.sampler_of(self.loader)
        generator = getattr(sampler, "generator", None)
        if not self.loader.num_workers:
            self.start["is_early"] = True
        elif generator is not None:
            # Its workers have their first indices already, from the generator as it was made.
            seeded = type(generator)().manual_seed(generator.initial_seed()).get_state()
            states = self.start["generators"]
            current = generator.get_state()
            states |= {key: seeded for key, one in states.items() if current.equal(one)}


@contextlib.contextmanager
def _in_saved_order(loader: Any, start: State) -> Iterator[None]:
    """For the time in which the order is drawn."""
    sampler, offset = loaders.sampler_of(loader), start.get("offset", 0)

    def undo_base_seed() -> None:
        """An iterator draws that as it is made, which an early one had done before the start."""
        _process.load_state_dict(start["process"])
        set_generators(loader, {k: v for k, v in start["generators"].items() if k == "loader"})

    with contextlib.ExitStack() as stack:
        # On several ranks Accelerate gives a sampler a generator, and in one process it has none.
        saved = start["generators"].get("sampler")
        if type(sampler) is data.RandomSampler and (saved is None) != (sampler.generator is None):
            own = None if saved is None else generators.make("torch", saved, "cpu")
            stack.enter_context(loaders.swapped(sampler, generator=own))
        if loaders.is_stream(loader) and offset:
            is_shard = loaders.dataset_of(loader) is not loader.dataset
            owner = loader.dataset if is_shard else loader.base_dataloader
            stack.enter_context(loaders.swapped(owner, dataset=_Rest(owner.dataset, offset)))
        elif not loaders.is_stream(loader) and can_start_within_a_batch(loader):
            rest = _Rest(sampler, offset, undo_base_seed if start.get("is_early") else bool)
            if offset or start.get("is_early"):
                stack.enter_context(loaders.swapped(loaders.batcher_of(loader), sampler=rest))
        yield


def can_start_within_a_batch(loader: Any) -> bool:
    if not loaders.is_stream(loader):
        return isinstance(loaders.batcher_of(loader), data.BatchSampler) and hasattr(
            loaders.batcher_of(loader), "sampler"
        )
    # Otherwise each worker, or each rank, has a stream of its own.
    is_shared = loaders.dispatches(loader) or loaders.dataset_of(loader) is not loader.dataset
    return is_shared and not loader.num_workers


class _Rest(data.IterableDataset[Any]):
    """A sampler or a stream, less its first samples."""

    def __init__(self, whole: Any, skipped: int, prepare: Callable[[], object] = bool) -> None:
        self._whole, self._skipped, self._prepare = whole, skipped, prepare

    def __iter__(self) -> Iterator[Any]:
        self._prepare()
        yield from itertools.islice(self._whole, self._skipped, None)

    def __len__(self) -> int:
        return len(self._whole) - self._skipped

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole, name)
