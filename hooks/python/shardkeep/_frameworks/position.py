"""Where a prepared data loader is in its shuffled epoch, and how it gets back there."""

import functools
import logging
import weakref
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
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


@dataclass
class _Pass:
    epoch: int
    batches: int  # that the script has had, or skipped
    start: State  # the random streams from which the order was drawn
    # Accelerate fetches one batch ahead, so the next one's random transforms were drawn from this.
    before_fetch: State | None = None
    is_last: bool = False


class Position:
    """`steps` counts optimizer steps, which tell a pass for training from a look at the data."""

    def __init__(self, loader: Any, steps: Callable[[], int]) -> None:
        _install_patches()
        self.loader = loader
        self._steps = steps
        self._pass: _Pass | None = None
        # A loaded state, and when it was loaded. It stands until training goes on.
        self._loaded: tuple[State, int] | None = None
        _positions.add(self)

    def state_dict(self) -> State:
        """Shares nothing that changes later."""
        if pending := self._pending():
            return pending
        loader, current = self.loader, self._pass
        state = {
            "length": len(loader.dataset) if _has_length(loader) else None,
            "batch_size": _total_batch_size(loader),
            "epoch": current.epoch + current.is_last if current else loader.iteration,
            "batches": 0,
            "seed": getattr(_sampler(loader), "initial_seed", None),
            "generators": self._generators().state_dict(),
        }
        if loader.use_stateful_dataloader:
            return state | {"stateful": loader.state_dict()}
        if current and not current.is_last:
            state |= {"batches": current.batches, "start": current.start}
            state["before_fetch"] = current.before_fetch
        return state

    def load_state_dict(self, state: State) -> None:
        loader, live = self.loader, self.state_dict()
        self._pass = self._loaded = None
        if state["length"] != live["length"]:
            logger.warning(
                "a data loader was saved with %s samples and has %s now, so it starts afresh",
                *(state["length"], live["length"]),
            )
            return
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
        self._loaded = state, self._steps()

    def iterate(self, iterate: Iterate, loader: Any, skipped: int) -> Iterator[Any]:
        """`loader` is this one, or one from skip_first_batches: then the script's count wins."""
        pending = self._pending() or {"batches": None}
        if loader is self.loader:
            skipped = pending["batches"] or 0
        elif pending["batches"] == 0 and _has_length(loader) and skipped >= len(self.loader):
            return  # the script skips an epoch whose end is restored already
        self.loader.set_epoch(loader.iteration)
        start = {"generators": self._generators().state_dict(), "process": _process.state_dict()}
        current = _Pass(loader.iteration, skipped, pending.get("start", start))
        if "start" in pending:
            loader, batches = self._replay(iterate, pending, skipped)
        else:
            batches = iterate(loader)
        yield from self._follow(current, loader, batches)

    def _follow(self, current: _Pass, loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
        earlier, steps, skipped = self._pass, self._steps(), current.batches
        try:
            while True:
                before_fetch = _process.state_dict()
                if (batch := next(batches, _END)) is _END:
                    break
                current.batches += 1
                current.before_fetch, current.is_last = before_fetch, loader.end_of_dataloader
                self._pass = current
                self._warn_if_skipped_twice(loader, current.batches - skipped, skipped)
                yield batch
            self.loader.iteration = current.epoch + 1
            self._pass = self._loaded = None
        finally:
            if self._pass is current and self._steps() == steps:
                self._pass = earlier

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

    def _warn_if_skipped_twice(self, loader: Any, taken: int, skipped: int) -> None:
        if taken == skipped + 1 > loader.gradient_state.num_steps + 1 and self._pending():
            logger.warning(
                "the data loader resumed after batch %d, and as many more were taken with no step. "
                "If the script passes over them itself, have it call skip_first_batches instead",
                skipped,
            )

    def _pending(self) -> State | None:
        return self._loaded[0] if self._loaded and self._loaded[1] == self._steps() else None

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
