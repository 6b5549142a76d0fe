"""One pass over a loader: from its start, or from where a checkpoint has it."""

import contextlib
import copy
import itertools
import logging
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from accelerate import data_loader
from torch.utils import data

from shardkeep._frameworks.data import identity, loaders, padding, workers
from shardkeep._frameworks.data.streams import process, read_streams, set_generators, set_streams

logger = logging.getLogger("shardkeep")

State = dict[str, Any]
FeedBack = Callable[[State | None], None]
Iterate = Callable[[Any], Generator[Any, None, None]]

END = object()
_QUIETLY_REREAD_BATCHES = 10_000


def drop_iterator(loader: Any) -> None:
    if loader.use_stateful_dataloader:
        loader.base_dataloader.load_state_dict({})
    loader.base_dataloader._iterator = None


class Pass:
    """`start` has all that decides its order. It stays one object, which tells the pass."""

    def __init__(self, iterate: Iterate, loader: Any, persistent: workers.Persistent) -> None:
        self.loader = loader
        self._persistent = persistent
        self.start = read_streams(loader)
        self._iterate = iterate
        self._batches: Generator[Any, None, None] | None = None
        self._workers: workers.WorkerStreams | None = None
        self._earlier: list[State] = []
        self._resumption: State = {}
        self._held: list[Any] = []  # a batch that was fetched only to draw the order
        self._fetched = 0  # or passed over
        self._reloaded = workers.count_reloaded(loader)
        self._is_replay = False
        self._last_digests: list[int] | None = None  # of what a stream with no workers gave last
        self._keeps_own_place = loaders.keeps_own_place(loader)
        # torchdata's latest states, each with the batches that the loader had read by then.
        self._own_places: list[tuple[int, State]] = []
        # torchdata makes its first iterator when Accelerate first asks for its state.
        if getattr(loader.base_dataloader, "_initial_iter_for_state_dict", False):
            self._note_early_iterator()
        elif loader.persistent_workers and workers.can_be_followed(loader):
            self._note_persistent_workers()

    @property
    def worker_streams(self) -> list[State]:
        return self._workers.recent if self._workers and not loaders.is_stream(self.loader) else []

    @property
    def own_place(self) -> tuple[int, State] | None:
        """From which the last batches can be loaded again."""
        latest = max(self._fetched - self._reloaded, 0)
        return next((one for one in reversed(self._own_places) if one[0] <= latest), None)

    @property
    def resumption(self) -> State:
        """What a stream needs beside `own_place`, and what shows that it has gone on as before."""
        own = self.own_place
        if not (own and own[0] and loaders.is_stream(self.loader)):
            return {}
        return (
            self._workers.resumption(own[0]) if self._workers else {"digests": self._last_digests}
        )

    def fetch(self) -> Any:
        """END after the last batch."""
        loader = self.loader
        if self._held:
            return self._held.pop()
        if self._batches is not None:
            self._note_own_place(self._fetched + 1)
            batch = next(self._batches, END)
            if self._fetched == 1 and "first" in self.start:
                # What every batch has, such as position ids, tells nothing.
                usual = identity.digests_of(batch)
                self.start["first"] = [one for one in self.start["first"] if one not in usual]
        else:
            self._batches = self._iterate(loader)
            with self._starting(), padding.from_first_batch(loader, self.start, self._is_replay):
                batch = next(self._batches, END)
            if self._keeps_own_place and loaders.is_stream(loader) and not loader.num_workers:
                self._watch_reads()
            if loaders.is_stream(loader) and not (loader.skip_batches or self._fetched):
                self.start.setdefault("first", identity.digests_of(batch))
        self._fetched += 1
        if self._workers and batch is not END:
            self._workers.note_batch()
            if loader.persistent_workers and loader.end_of_dataloader:
                self._persistent.streams = self._workers.by_worker()
        return batch

    def close(self) -> None:
        if self._batches is not None:
            self._batches.close()
            self.loader.end()

    def replay(self, state: State, batches: int, feed_back: FeedBack, rereads: bool) -> bool:
        """Draws the saved order, and goes on after that many batches.

        It loads the last few again, for what they fetch ahead. False for another stream.
        If it `rereads`, a stream whose own state lacks something is read from its start.
        """
        own, dataset = self._choose_own_place(state, batches), self.loader.dataset
        if own and loaders.has_shuffle_buffer(self.loader):
            if rereads:
                _announce_reread(batches)
            else:
                _warn_of_lost_buffer(batches)
            return self._replay_from(None if rereads else own, state, batches, feed_back)
        is_checked = own and own[0] and state.get("resumption") and _is_exact(state, batches)
        if not is_checked:
            return self._replay_from(own, state, batches, feed_back)
        # A state may lack what the stream has drawn at random, which reading it again draws too.
        fresh = copy.deepcopy(dataset.state_dict())
        if not self._replay_from(own, state, batches, feed_back):
            return False
        if self._goes_on_as_in(state["resumption"]):
            return True
        if rereads:
            _announce_reread(batches)
        for place in (None, own) if rereads else ():
            self.close()
            self._batches = self._workers = None
            dataset.load_state_dict(copy.deepcopy(fresh))
            is_alike = self._replay_from(place, state, batches, feed_back)
            if is_alike and self._goes_on_as_in(state["resumption"]):
                return True
        logger.warning(
            "an iterable dataset goes on from its own state after batch %d, but with other "
            "batches than it gave before. Its state lacks something, such as samples that it "
            "chose at random; put that in its state_dict()",
            batches,
        )
        return True

    def _replay_from(
        self, own: tuple[int, State] | None, state: State, batches: int, feed_back: FeedBack
    ) -> bool:
        loader, now = self.loader, read_streams(self.loader)
        stored, self._is_replay = state["start"], True
        is_exact = _is_exact(state, batches)
        self._earlier = stored.get("workers", [])
        unloaded = self._choose_unloaded(state, batches, is_exact)
        # The workers' streams are known only from two batches back.
        if own and state.get("workers") and is_exact and own[0] != unloaded:
            own = None
        unloaded = own[0] if own else unloaded
        self._resumption = state.get("resumption", {}) if own else {}
        if loader.use_stateful_dataloader:
            # Either drops an early iterator.
            loader.base_dataloader.load_state_dict(copy.deepcopy(own[1]) if own else {})
        elif loader.persistent_workers:
            loader.base_dataloader._iterator = None  # as after a look at the data
        self._fetched, self._own_places = unloaded, [own] if own else []
        self.start = {key: one for key, one in stored.items() if key != "first" or unloaded}
        set_streams(loader, stored)
        with _in_saved_order(loader, stored):
            if unloaded and not own:
                draws = unloaded * loaders.draws_per_batch(loader)
                self.loader = data_loader.skip_first_batches(loader, draws)
            for done in range(unloaded + 1, batches + 1):
                if is_exact and done == batches > 1:
                    set_generators(loader, state.get("generators_before_fetch", {}))
                    process.load_state_dict(state["before_fetch"])
                    feed_back(state.get("feedback_before_fetch"))
                self.fetch()
                is_checked = done == 1 and "first" in stored
                if is_checked and not identity.begins_alike(stored["first"], self.start["first"]):
                    self.close()
                    set_streams(loader, now)
                    return False
            if not batches:
                self._held = [self.fetch()]
        process.load_state_dict(now["process"])
        feed_back(state.get("feedback"))
        if is_exact:
            set_generators(loader, state["generators"])
        return True

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        loader, base, running = self.loader, self.loader.base_dataloader, None
        with contextlib.ExitStack() as stack:
            if self.start.get("is_early"):
                # That one had drawn its base seed before the start, so a new one draws elsewhere.
                stack.enter_context(loaders.swapped(base, generator=torch.Generator()))
            if "first_order" in self.start and self._is_replay and "rng_types" in vars(loader):
                # Each rank had drawn its order before Accelerate gave it rank 0's generator.
                stack.enter_context(loaders.swapped(loader, rng_types=None))
            is_unstarted = getattr(base, "_initial_iter_for_state_dict", False)
            if loader.persistent_workers and base._iterator is not None and not is_unstarted:
                self._workers = running = workers.running_in(loader)
            elif workers.can_be_followed(loader):
                skipped = self._fetched * loaders.draws_per_batch(loader)
                earlier = self._earlier if len(self._earlier) == loader.num_workers else []
                self._workers = workers.WorkerStreams(loader, earlier, skipped, self._resumption)
                stack.enter_context(self._workers.starting(loader))
            yield
        if running:
            self.start["workers"] = running.note_next_pass()

    def _note_persistent_workers(self) -> None:
        if self._persistent.streams or self.loader.base_dataloader._iterator is not None:
            self._earlier = self._persistent.streams
            self.start |= {"is_early": True, "workers": self._earlier}

    def _goes_on_as_in(self, saved: State) -> bool:
        """All ranks."""
        is_idle = loaders.dispatches(self.loader) and self.loader.state.process_index > 0
        return identity.holds_on_all_ranks(
            is_idle or self.resumption.get("digests") == saved["digests"]
        )

    def _watch_reads(self) -> None:
        """Accelerate holds the batch that was read last, which is the next to be trained on."""
        fetcher = self.loader.base_dataloader._iterator._dataset_fetcher
        collate, own = fetcher.collate_fn, weakref.proxy(self)

        def watched(samples: Any) -> Any:
            batch = collate(samples)
            own._last_digests = identity.digests_of(batch, identity.MOST_DIGESTED)
            return batch

        fetcher.collate_fn = watched

    def _note_own_place(self, batches: int) -> None:
        if self._keeps_own_place and self.loader.use_stateful_dataloader:
            state = copy.deepcopy(self.loader.base_dataloader.state_dict())
            self._own_places = [*self._own_places[-self._reloaded :], (batches, state)]

    def _choose_own_place(self, state: State, batches: int) -> tuple[int, State] | None:
        own: tuple[int, State] | None = state.get("own_place")
        is_usable = self._keeps_own_place and state.get("num_workers") == self.loader.num_workers
        return own if own and is_usable and own[0] <= max(batches - self._reloaded, 0) else None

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
        self._note_own_place(0)
        early = workers.early_start_of(self.loader)
        if early is None:
            self.start["is_early"] = True
            return
        # Its workers have their seeds and their first indices already.
        self.start |= {"process": early.process, "first_order": early.order}
        self.start["generators"] |= early.generators


def _announce_reread(batches: int) -> None:
    if batches > _QUIETLY_REREAD_BATCHES:
        logger.warning(
            "an iterable dataset is read again up to batch %d, since its state lacks something, "
            "such as a shuffle buffer. To go on at once, though not exactly, set "
            "checkpoint.reread_streams = false",
            batches,
        )


def _warn_of_lost_buffer(batches: int) -> None:
    logger.warning(
        "an iterable dataset goes on after batch %d without the samples that were in its shuffle "
        "buffer. For an exact resume, leave out checkpoint.reread_streams",
        batches,
    )


def _is_exact(state: State, batches: int) -> bool:
    return bool(batches == state["batches"] and state["before_fetch"] is not None)


@contextlib.contextmanager
def _in_saved_order(loader: Any, start: State) -> Iterator[None]:
    """For the time in which the order is drawn."""
    sampler, offset = loaders.sampler_of(loader), start.get("offset", 0)
    with contextlib.ExitStack() as stack:
        # On several ranks Accelerate gives a sampler a generator, and in one process it has none.
        saved = start["generators"].get("sampler")
        if "first_order" in start and (first := workers.first_sampler_of(loader)) is not None:
            if first is not sampler:
                stack.enter_context(loaders.swapped(loaders.batcher_of(loader), sampler=first))
            sampler, saved = first, start["first_order"].get("sampler")
            if saved is not None and getattr(sampler, "generator", None) is not None:
                sampler.generator.set_state(saved)
        if type(sampler) is data.RandomSampler and (saved is None) != (sampler.generator is None):
            own = None if saved is None else torch.Generator().set_state(saved)
            stack.enter_context(loaders.swapped(sampler, generator=own))
        if loaders.is_stream(loader) and offset:
            is_shard = loaders.dataset_of(loader) is not loader.dataset
            owner = loader.dataset if is_shard else loader.base_dataloader
            stack.enter_context(loaders.swapped(owner, dataset=_Rest(owner.dataset, offset)))
        elif offset:
            stack.enter_context(
                loaders.swapped(loaders.batcher_of(loader), sampler=_Rest(sampler, offset))
            )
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

    def __init__(self, whole: Any, skipped: int) -> None:
        self._whole, self._skipped = whole, skipped

    def __iter__(self) -> Iterator[Any]:
        yield from itertools.islice(self._whole, self._skipped, None)

    def __len__(self) -> int:
        return len(self._whole) - self._skipped

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole, name)


def finish_own_pass(loader: Any, state: State | None) -> None:
    """Has a stateful loader, whose epoch ended with `state`, begin its next with a new iterator."""
    base, streams = loader.base_dataloader, read_streams(loader)
    if state:
        base.load_state_dict(copy.deepcopy(state))
        base.state_dict()  # which hands that on to the dataset
    base.load_state_dict({})
    set_streams(loader, streams)
