"""Where one prepared data loader is in its shuffled epoch."""

import functools
import logging
import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch.distributed as dist

from shardkeep._compat.patching import patch
from shardkeep._frameworks.data import (
    identity,
    loaders,
    older_accelerate,
    padding,
    replay,
    ulysses,
    workers,
)
from shardkeep._frameworks.data.feedback import Feedback
from shardkeep._frameworks.data.replay import END, Iterate, Pass, State
from shardkeep._frameworks.data.samplers import SamplerState
from shardkeep._frameworks.data.streams import read_streams, set_generators

logger = logging.getLogger("shardkeep")

_MOST_AHEAD = 4

_positions: weakref.WeakSet["Position"] = weakref.WeakSet()


class Loop(Protocol):
    """The training loop that takes the batches."""

    def count_steps(self) -> int:
        """Of all optimizers, in this process."""

    def end_step(self) -> None:
        """The script has come back from a step for another batch."""

    def accumulation(self) -> int:
        """The batches for each step."""

    def rereads_streams(self) -> bool:
        """Whether a resume reads a stream again if its own state lacks something."""

    def steps_left_in_epoch(self, batches: int) -> int | None:
        """By the script's own reckoning, for an epoch of that many. None if it goes by ours."""


@dataclass(frozen=True)
class _Place:
    """After some batch of a pass over the loader."""

    epoch: int
    batches: int  # that the script has had, or skipped
    generators: State
    start: State  # of its Pass
    # Accelerate fetches one batch ahead, so the next one's random transforms were drawn from this.
    before_fetch: State | None = None
    workers: list[State] = field(default_factory=list)
    own_place: tuple[int, State] | None = None
    resumption: State = field(default_factory=dict)
    is_last: bool = False


class Position:
    """A batch counts once an optimizer step has followed it.

    So a look at the data moves nothing, and a rank that saves agrees with those that are read at
    their last step.
    """

    def __init__(self, loader: Any, loop: Loop) -> None:
        _install_patches()
        self.loader = loader
        self.adapter: Any = None  # of sequence parallelism, through which the loop takes it
        self._loop = loop
        self._ranks = dist.get_world_size() if dist.is_initialized() else 1
        self._identity = identity.identify(loader)
        self._persistent = workers.Persistent()
        self._sampler = SamplerState(loader)
        self._sampler_at_end: State = {}  # of the last pass; it is too slow to read at each step
        self._feedback = Feedback(self._sampler)
        self.epoch_length: int | None = None  # in batches, if the loop takes no more than that
        self.learns_cap = True  # whether a pass that is left early is taken to end at its last step
        self._owes_end = self._has_warned = False
        self._trained: _Place | None = None  # None between passes
        self._ended: _Place | None = None  # the last of the pass before
        self._latest: tuple[_Place, int] | None = None  # with the steps before it
        self._left: State | None = None  # the start of a pass that the script broke out of
        self._cap: int | None = None  # the batches after which it has gone on to a new pass
        self._unstepped: _Place | None = None  # all that a script which never steps has to go by
        self._loaded: State | None = None  # it stands until training goes on from there
        _positions.add(self)

    def state_dict(self) -> State:
        """Shares nothing that changes later. docs/reference/format.md has the members."""
        self._settle()
        unstepped = self._unstepped if self._loop.count_steps() == 0 else None
        unused = ulysses.unused_of(self.adapter) if self.adapter is not None else {}
        if self._loaded and not unstepped:
            return self._loaded | unused
        loader, place = self.loader, unstepped or self._trained
        state = {
            "length": loaders.length_of(loader),
            "identity": self._identity,
            "ranks": self._ranks,
            "is_trained_on": not unstepped and self._loop.count_steps() > 0,
            "batch_size": loaders.total_batch_size(loader, self._ranks),
            "epoch": place.epoch + place.is_last if place else loader.iteration,
            "batches": 0,
            "cap": self._cap,
            "seed": getattr(loaders.sampler_of(loader), "initial_seed", None),
            "generators": place.generators if place else loaders.generators_of(loader).state_dict(),
        }
        state["sampler"] = self._sampler_at_end
        if feedback := self._feedback.read(self._loop.count_steps()):
            state["feedback"] = feedback
        if self._persistent.streams:
            state["persistent_workers"] = self._persistent.streams
        # A rank that saves after its loop must agree with those that are read at its last step.
        end = place or self._ended
        if end and end.is_last and end.epoch + 1 == state["epoch"]:
            state["ended_after"] = end.batches
        if loaders.keeps_own_place(loader) and loader.state_dict().get("_iterator_finished"):
            state["stateful"] = loader.state_dict()
        if place and not place.is_last and place.batches not in (0, self._cap):
            before = place.before_fetch or {}
            state |= {
                "batches": place.batches,
                "start": place.start,
                "before_fetch": before.get("process"),
                "generators_before_fetch": before.get("generators", {}),
                "feedback_before_fetch": before.get("feedback"),
                "num_workers": loader.num_workers,
                "workers": place.workers,
                "own_place": place.own_place,
                "resumption": place.resumption,
                "left": place.start is self._left,
            }
        return state | unused

    def matches(self, state: State) -> bool:
        is_same = identity.is_same(state.get("identity", {}), self._identity, state.get("ranks", 0))
        return is_same and state["length"] == loaders.length_of(self.loader)

    def forget(self) -> None:
        self._trained = self._ended = self._latest = self._unstepped = self._loaded = None

    def load_state_dict(self, state: State) -> None:
        """For one that it `matches`."""
        loader, sampler = self.loader, loaders.sampler_of(self.loader)
        self.forget()
        if state.get("left"):
            logger.warning(
                "the script had left a dataloader after batch %d when it saved. The dataloader "
                "goes on from there; for a new epoch, pass it through skip_first_batches(loader, "
                "0)",
                state["batches"],
            )
        self._cap = state["cap"]
        if self.adapter is not None:
            ulysses.restore(self.adapter, state, state.get("ranks") == self._ranks)
        if loader.persistent_workers and workers.can_be_followed(loader):
            replay.drop_iterator(loader)  # so that new ones start, with those streams
            self._persistent = workers.Persistent(state.get("persistent_workers", []))
        self._sampler.load_state_dict(state.get("sampler"))
        self._feedback.restore(state.get("feedback"))
        self._sampler_at_end = state.get("sampler", {})
        loader.set_epoch(state["epoch"])
        if state["seed"] is not None and hasattr(sampler, "initial_seed"):
            sampler.initial_seed = state["seed"]
        set_generators(loader, state["generators"])
        if loader.use_stateful_dataloader and "stateful" in state and "identity" not in state:
            loader.load_state_dict(state["stateful"])  # format 1 has no more than this
            return
        if loader.use_stateful_dataloader and state["epoch"] and not state["batches"]:
            replay.finish_own_pass(
                loader, None if self._is_resized(state) else state.get("stateful")
            )
        if self._is_resized(state):
            state = self._resized(state)
        elif loader.num_workers and not _restores_workers(loader, state):
            logger.warning(
                "the dataloader goes on with the same samples, but what its workers draw at random "
                "is not restored, so the resume may not be exact. For an exact one, keep "
                "num_workers and in_order=True, and use no persistent_workers in a loop that "
                "leaves its epochs early"
            )
        self._loaded = state

    def resume_point(self) -> tuple[int, int] | None:
        """The epoch and the batches in it, if a load has set them and training has not gone on."""
        if self._loaded and self.adapter is not None:
            return ulysses.in_parts(self.adapter, self._loaded["epoch"], self._loaded["batches"])
        if self._loaded and self._loaded["batches"] % self._loop.accumulation():
            self._loaded = self._resized(self._loaded)
        return (self._loaded["epoch"], self._loaded["batches"]) if self._loaded else None

    def iterate(self, iterate: Iterate, loader: Any, skipped: int) -> Iterator[Any]:
        """`loader` is this one, or one from skip_first_batches.

        Then the script's count wins, unless it was made at another batch size.
        """
        self._pay_end()
        self._settle()
        pending = self._loaded or {"batches": None}
        expected = None  # batches, by a script that takes its place in the epoch from the step
        if pending.get("is_resized") and not loaders.is_stream(loader):
            steps = self._loop.steps_left_in_epoch(len(self.loader))
            expected = steps and steps * self._loop.accumulation()
        if (
            pending["batches"] == 0
            and "start" not in pending
            and self._is_over(pending, loader, skipped)
        ):
            self.loader.iteration = pending["epoch"]
            return
        is_overruled = pending.get("is_resized") and (skipped or not pending.get("left"))
        if loader is self.loader or is_overruled:
            loader, skipped = self.loader, pending["batches"] or 0
        self.loader.set_epoch(loader.iteration)
        epoch, current = loader.iteration, Pass(iterate, self.loader, self._persistent)
        self._sampler.load_state_dict(pending.get("start", {}).get("sampler"))
        current.start["sampler"] = self._sampler.state_dict()
        if "start" not in pending:
            current.loader = loader
        elif not current.replay(
            pending, skipped, self._feedback.restore, self._loop.rereads_streams()
        ):
            logger.warning(
                "an iterable dataset begins with other samples than the one that was saved after "
                "batch %d, so that position is not used. If it is the same data, give it the "
                "same seed",
                pending["batches"],
            )
            self._loaded, skipped = None, 0 if loader is self.loader else skipped
            current = Pass(iterate, loader, self._persistent)
        self._plan_extra(current, skipped, expected)
        yield from self._follow(current, epoch, skipped)
        if extra := current.start.get("extra"):
            current = Pass(iterate, self.loader, self._persistent)
            current.start["end"] = extra
            yield from self._follow(current, epoch + 1, 0)

    def _is_over(self, state: State, loader: Any, skipped: int) -> bool:
        """Whether the script asks for the rest of an epoch whose end is restored already."""
        length = state.get("ended_after") or (0 if loaders.is_stream(loader) else len(self.loader))
        is_named = "ended_after" in state and loader.iteration == state["epoch"] - 1
        return is_named or (loader is not self.loader and 0 < length <= skipped)

    def _is_resized(self, state: State) -> bool:
        sizes = state["batch_size"], loaders.total_batch_size(self.loader, self._ranks)
        return all(sizes) and sizes[0] != sizes[1]

    def _resized(self, state: State) -> State:
        """At the same sample. What is left over from whole steps is skipped before the first."""
        size = loaders.total_batch_size(self.loader, self._ranks)
        if "start" not in state or not (size and state["batch_size"]):
            return state | {"batch_size": size, "is_resized": True}
        samples = state["start"].get("offset", 0) + state["batches"] * state["batch_size"]
        unit = self._loop.accumulation()
        steps, offset = divmod(samples, size * unit)
        of_old_size = "first", "extra", "end", padding.KEY
        start = {k: v for k, v in state["start"].items() if k not in of_old_size}
        start["offset"] = offset if replay.can_start_within_a_batch(self.loader) else 0
        changes = {
            "batches": steps * unit,
            "batch_size": size,
            "before_fetch": None,
            "own_place": None,
        }
        return state | changes | {"start": start, "is_resized": True}

    def _plan_extra(self, current: Pass, skipped: int, expected: int | None) -> None:
        """With fewer batches than the script counts on, its epochs would end before its steps."""
        size = loaders.total_batch_size(self.loader, self._ranks)
        if not expected or not size or "offset" not in current.start:
            return
        unit = self._loop.accumulation()
        rest = len(self.loader) - skipped - math.ceil(current.start["offset"] / size)
        current.start["extra"] = max(expected - math.ceil(rest / unit) * unit, 0)

    def _follow(self, current: Pass, epoch: int, skipped: int) -> Iterator[Any]:
        self._settle()
        earlier, steps, start = self._trained, self._loop.count_steps(), current.start
        before = self._trained = earlier or _Place(epoch, 0, start["generators"], start)
        resumed, batches = self._loaded is not None and skipped > 0, skipped
        firsts: list[int] = []  # the batches before each of the first two steps
        seen = steps
        try:
            while batches != start.get("end"):
                before_fetch = read_streams(self.loader)
                before_fetch["feedback"] = self._feedback.read(self._loop.count_steps())
                if (batch := current.fetch()) is END:
                    break
                self._settle()
                batches += 1
                is_last = current.loader.end_of_dataloader or batches in (
                    start.get("end"),
                    self.epoch_length,
                )
                if is_last:
                    self._sampler_at_end = self._sampler.state_dict()
                generators = loaders.generators_of(self.loader).state_dict()
                place = _Place(
                    epoch,
                    batches,
                    generators,
                    start,
                    before_fetch,
                    current.worker_streams,
                    current.own_place,
                    current.resumption,
                    is_last,
                )
                steps_before = self._loop.count_steps()
                self._latest = place, steps_before
                if steps_before == 0 and batches > skipped + 1:
                    self._unstepped = place
                if steps_before != seen and len(firsts) < 2 and self.adapter is None:
                    seen = steps_before
                    firsts.append(batches - 1 - skipped - sum(firsts))
                    self._warn_if_fetched_ahead(firsts)
                if resumed and steps_before == steps:
                    _warn_if_skipped_twice(batches - skipped, skipped, self._loop.accumulation())
                self._feedback.note_batch(steps_before, is_last)
                try:
                    yield batch
                finally:
                    self._owes_end = self._loop.count_steps() != steps_before
                # After the last batch, the script has yet to end its epoch.
                if not is_last:
                    self._pay_end()
            else:
                current.close()
            self.loader.iteration = epoch + 1
            self._settle()
            self._unstepped = self._loaded = None
            # Unless this pass was a look at the data from within another.
            if self._trained is not earlier or not earlier or earlier.start is self._left:
                self._trained, self._ended = None, self._trained
        finally:
            self._settle()
            # Python may collect a pass only during a later one, whose place must stay.
            newest = self._latest[0] if self._latest else self._trained
            if newest is None or newest is before or newest.start is start:
                self._latest = None
                self._sampler_at_end = self._sampler.state_dict()
            if self._trained is before:
                self._trained = earlier
            elif self._trained is None or self._trained.start is start:
                self._left = start

    def _warn_if_fetched_ahead(self, firsts: list[int]) -> None:
        """Which batch a step has used cannot be seen. More are a script's own skipping."""
        if len(firsts) == 2 and 0 < firsts[0] - firsts[1] <= _MOST_AHEAD and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "the script seems to fetch %d batch(es) ahead of its steps, which a resume would "
                "pass over. After load_state, use skip_first_batches with the number that it has "
                "trained on",
                firsts[0] - firsts[1],
            )

    def _pay_end(self) -> None:
        if self._owes_end:
            self._owes_end = False
            self._loop.end_step()

    def _settle(self) -> None:
        if self._latest is None or self._latest[1] == self._loop.count_steps():
            return
        old = self._trained
        if self.learns_cap and old and old.batches and not old.is_last and old.start is self._left:
            self._cap = old.batches
        self._trained, self._latest, self._loaded = self._latest[0], None, None


def _restores_workers(loader: Any, state: State) -> bool:
    # How far they fetch beyond such an epoch is known only once the next has begun.
    if loader.persistent_workers and state["cap"]:
        return False
    if not state["batches"]:
        carried = len(state.get("persistent_workers", ()))
        return not (loader.persistent_workers and carried not in (0, loader.num_workers))
    is_known = loaders.is_stream(loader) or bool(state.get("workers"))
    is_alike = state.get("num_workers") == loader.num_workers
    return is_known and is_alike and workers.can_be_followed(loader)


def _warn_if_skipped_twice(taken: int, skipped: int, accumulation: int) -> None:
    if taken == skipped + 1 > accumulation + 1:
        logger.warning(
            "the dataloader resumed after batch %d, and as many more were taken with no step. If "
            "the script passes over them itself, have it call skip_first_batches instead",
            skipped,
        )


def _find_position(loader: Any) -> Position | None:
    """Its own, or that of the loader from which skip_first_batches has made it."""
    origin = loaders.origin_of(loader)[0]
    known = [one for one in _positions if one.loader is loader] or [
        one
        for one in _positions
        if origin is not None and loaders.origin_of(one.loader)[0] is origin
    ]
    return known[0] if known else None


@functools.cache
def _install_patches() -> None:
    def iterate(original: Iterate, loader: Any) -> Iterator[Any]:
        position, skipped = _find_position(loader), loaders.origin_of(loader)[1]
        return position.iterate(original, loader, skipped) if position else original(loader)

    older_accelerate.hand_on_epochs(_find_position)
    for kind in loaders.PREPARED:
        patch(f"accelerate.data_loader:{kind}.__iter__", iterate)
