"""Where a prepared data loader is in its shuffled epoch, and how it gets back there."""

import functools
import logging
import weakref
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate import data_loader as loaders
from torch.utils import data

from shardkeep._patching import patch
from shardkeep._tracked.random_streams import PROCESS_WIDE, Streams

logger = logging.getLogger("shardkeep")

State = dict[str, Any]
Iterate = Callable[[Any], Iterator[Any]]

_process = Streams(PROCESS_WIDE)
_positions: weakref.WeakSet["Position"] = weakref.WeakSet()
_END = object()


@dataclass(frozen=True)
class _Place:
    """After some batch of a pass over the loader."""

    epoch: int
    batches: int  # that the script has had, or skipped
    generators: State
    start: State  # the random streams from which the order was drawn; one object for each pass
    # Accelerate fetches one batch ahead, so the next one's random transforms were drawn from this.
    before_fetch: State | None = None
    is_last: bool = False


class Position:
    """A batch counts once an optimizer step has followed it.

    So a look at the data moves nothing, and a rank that saves agrees with those that are read at
    their last step. `steps` counts those steps, and `end_step` is told when the script comes back
    from one for another batch.
    """

    def __init__(self, loader: Any, steps: Callable[[], int], end_step: Callable[[], None]) -> None:
        _install_patches()
        self.loader = loader
        self._steps = steps
        self._end_step = end_step
        self._owes_end = False
        self._trained: _Place | None = None  # None between passes
        self._latest: tuple[_Place, int] | None = None  # with the steps before it
        self._left: State | None = None  # the start of a pass that the script broke out of
        self._cap: int | None = None  # the batches after which it has gone on to a new pass
        self._unstepped: _Place | None = None  # all that a script which never steps has to go by
        self._loaded: State | None = None  # it stands until training goes on from there
        _positions.add(self)

    def state_dict(self) -> State:
        """Shares nothing that changes later."""
        self._settle()
        unstepped = self._unstepped if self._steps() == 0 else None
        if self._loaded and not unstepped:
            return self._loaded
        loader, place = self.loader, unstepped or self._trained
        state = {
            "length": len(loader.dataset) if _has_length(loader) else None,
            "batch_size": _total_batch_size(loader),
            "epoch": place.epoch + place.is_last if place else loader.iteration,
            "batches": 0,
            "cap": self._cap,
            "seed": getattr(_sampler(loader), "initial_seed", None),
            "generators": place.generators if place else self._generators().state_dict(),
        }
        if loader.use_stateful_dataloader:
            return state | {"stateful": loader.state_dict()}
        if place and not place.is_last and place.batches not in (0, self._cap):
            state |= {"batches": place.batches, "start": place.start}
            state |= {"before_fetch": place.before_fetch, "left": place.start is self._left}
        return state

    def load_state_dict(self, state: State) -> None:
        loader, live = self.loader, self.state_dict()
        self._trained = self._latest = self._unstepped = self._loaded = None
        if state["length"] != live["length"]:
            logger.warning(
                "a data loader was saved with %s samples and has %s now, so it starts afresh",
                *(state["length"], live["length"]),
            )
            return
        if state.get("left"):
            logger.warning(
                "the script had left a data loader after batch %d when it saved. The loader goes "
                "on from there; for a new epoch, pass it through skip_first_batches(loader, 0)",
                state["batches"],
            )
        self._cap = state["cap"]
        loader.set_epoch(state["epoch"])
        if state["seed"] is not None and live["seed"] is not None:
            _sampler(loader).initial_seed = state["seed"]
        self._set_generators(state["generators"])
        if "stateful" in state and loader.use_stateful_dataloader:
            loader.load_state_dict(state["stateful"])
            return
        if state["batch_size"] != live["batch_size"] and state["batch_size"] and live["batch_size"]:
            batches = state["batches"] * state["batch_size"] // live["batch_size"]
            state = state | {
                "batches": batches,
                "batch_size": live["batch_size"],
                "before_fetch": None,
            }
        elif state["batches"] and loader.num_workers:
            logger.warning(
                "the epoch goes on with the same samples, but what the data loader's worker "
                "processes draw at random is not restored, so the resume may not be exact"
            )
        self._loaded = state

    def iterate(self, iterate: Iterate, loader: Any, skipped: int) -> Iterator[Any]:
        """`loader` is this one, or one from skip_first_batches: then the script's count wins."""
        self._pay_end()
        self._settle()
        pending = self._loaded or {"batches": None}
        if loader is self.loader:
            skipped = pending["batches"] or 0
        elif pending["batches"] == 0 and _has_length(loader) and skipped >= len(self.loader):
            return  # the script skips an epoch whose end is restored already
        self.loader.set_epoch(loader.iteration)
        start = {"generators": self._generators().state_dict(), "process": _process.state_dict()}
        start = pending.get("start", start)
        place = _Place(loader.iteration, skipped, start["generators"], start)
        if "start" in pending:
            loader, batches = self._replay(iterate, pending, skipped)
        else:
            batches = iterate(loader)
        yield from self._follow(place, loader, batches)

    def _follow(self, first: _Place, loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
        self._settle()
        earlier, place, steps = self._trained, first, self._steps()
        before = self._trained = earlier or replace(first, batches=0)
        resumed = self._loaded is not None and first.batches > 0
        try:
            while True:
                before_fetch = _process.state_dict()
                if (batch := next(batches, _END)) is _END:
                    break
                self._settle()
                generators, is_last = self._generators().state_dict(), loader.end_of_dataloader
                place = _Place(
                    first.epoch, place.batches + 1, generators, first.start, before_fetch, is_last
                )
                self._latest = place, self._steps()
                if self._steps() == 0 and place.batches > first.batches + 1:
                    self._unstepped = place
                if resumed and self._steps() == steps:
                    _warn_if_skipped_twice(loader, place.batches - first.batches, first.batches)
                steps_before = self._steps()
                try:
                    yield batch
                finally:
                    self._owes_end = self._steps() != steps_before
                # After the last batch, the script has yet to end its epoch.
                if not is_last:
                    self._pay_end()
            self.loader.iteration = first.epoch + 1
            self._settle()
            self._unstepped = self._loaded = None
            # Unless this pass was a look at the data from within another.
            if self._trained is not earlier or not earlier or earlier.start is self._left:
                self._trained = None
        finally:
            self._settle()
            self._latest = None
            if self._trained is before:
                self._trained = earlier
            else:
                self._left = first.start

    def _pay_end(self) -> None:
        if self._owes_end:
            self._owes_end = False
            self._end_step()

    def _settle(self) -> None:
        if self._latest is None or self._latest[1] == self._steps():
            return
        old = self._trained
        if old and old.batches and not old.is_last and old.start is self._left:
            self._cap = old.batches
        self._trained, self._latest, self._loaded = self._latest[0], None, None

    def _replay(self, iterate: Iterate, state: State, batches: int) -> tuple[Any, Iterator[Any]]:
        """Draws the same order, and loads the last two batches again for what they fetch ahead."""
        now = _process.state_dict()
        self._set_generators(state["start"]["generators"])
        _process.load_state_dict(state["start"]["process"])
        loader, unloaded = self.loader, max(batches - 2, 0)
        if unloaded and _origin(loader)[0] is not None:
            loader = loaders.skip_first_batches(loader, unloaded * _draws_per_batch(loader))
        else:
            unloaded = 0
        iterator = iterate(loader)
        for done in range(unloaded + 1, batches + 1):
            if done == state["batches"] and done > 1 and state["before_fetch"]:
                _process.load_state_dict(state["before_fetch"])
            next(iterator, None)
        if batches:
            _process.load_state_dict(now)
        if batches == state["batches"] and state["before_fetch"]:
            self._set_generators(state["generators"])
        return loader, iterator

    def _generators(self) -> Streams:
        return Streams(self._find_generators())

    def _find_generators(self) -> dict[str, torch.Generator]:
        loader = self.loader
        holders = {"loader": loader, "sampler": _sampler(loader), "dataset": loader.dataset}
        found = {key: getattr(holder, "generator", None) for key, holder in holders.items()}
        found["shared"] = getattr(loader, "synchronized_generator", None)
        return {key: one for key, one in found.items() if isinstance(one, torch.Generator)}

    def _set_generators(self, states: State) -> None:
        live = self._find_generators()
        Streams({key: live[key] for key in states.keys() & live.keys()}).load_state_dict(states)


def _warn_if_skipped_twice(loader: Any, taken: int, skipped: int) -> None:
    if taken == skipped + 1 > loader.gradient_state.num_steps + 1:
        logger.warning(
            "the data loader resumed after batch %d, and as many more were taken with no step. "
            "If the script passes over them itself, have it call skip_first_batches instead",
            skipped,
        )


def _has_length(loader: Any) -> bool:
    return isinstance(loader.dataset, Sized) and not isinstance(
        loader.dataset, data.IterableDataset
    )


def _total_batch_size(loader: Any) -> int | None:
    """None if the batch sampler does not say."""
    return getattr(loader, "total_batch_size", None) if _origin(loader)[0] is not None else None


def _draws_per_batch(loader: Any) -> int:
    """A dispatcher makes each batch of one from its sampler for every rank."""
    joins = type(loader) is loaders.DataLoaderDispatcher and not loader.split_batches
    return loader.state.num_processes if joins and _has_length(loader) else 1


def _batch_sampler(loader: Any) -> Any:
    return loader.sampler if isinstance(loader.sampler, data.BatchSampler) else loader.batch_sampler


def _sampler(loader: Any) -> Any:
    batch_sampler = _batch_sampler(loader)
    while hasattr(batch_sampler, "batch_sampler"):
        batch_sampler = batch_sampler.batch_sampler
    return getattr(batch_sampler, "sampler", loader.sampler)


def _origin(loader: Any) -> tuple[object, int]:
    """What skip_first_batches hands on to the loader that it makes, and how many that skips."""
    origin, skipped = _batch_sampler(loader), loader.skip_batches
    while isinstance(origin, loaders.SkipBatchSampler):
        origin, skipped = origin.batch_sampler, skipped + origin.skip_batches
    return loader.dataset if isinstance(loader.dataset, data.IterableDataset) else origin, skipped


@functools.cache
def _install_patches() -> None:
    def iterate(original: Iterate, loader: Any) -> Iterator[Any]:
        origin, skipped = _origin(loader)
        known = [one for one in _positions if one.loader is loader] or [
            one for one in _positions if origin is not None and _origin(one.loader)[0] is origin
        ]
        return known[0].iterate(original, loader, skipped) if known else original(loader)

    patch(loaders.DataLoaderShard, "__iter__", iterate)
    patch(loaders.DataLoaderDispatcher, "__iter__", iterate)
