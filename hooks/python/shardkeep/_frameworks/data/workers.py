"""The random streams of a loader's worker processes, which transforms and collators draw from.

Each worker reports them after every batch. So a resumed worker can go on from there, and need not
load the whole epoch again.
"""

import contextlib
import functools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardkeep._compat.patching import patch
from shardkeep._frameworks.data import loaders
from shardkeep._frameworks.data.reports import Report, Reporter, Slots, State
from shardkeep.extend import RandomStates

_EARLY, _FIRST_SAMPLER = "_shardkeep_early", "_shardkeep_first_sampler"
_RUNNING = "_shardkeep_running"


class Early(NamedTuple):
    slots: Slots
    # The streams from which its order and its workers' seeds were drawn.
    process: State
    generators: State
    order: State  # of the first sampler's generator, if it has one


def can_be_followed(loader: Any) -> bool:
    """Whether it has workers that give their batches in turns."""
    return bool(loader.num_workers and getattr(loader, "in_order", True))


def count_reloaded(loader: Any) -> int:
    """The batches that a resume loads again. Accelerate's own prefetch takes two.

    A stream may draw as it starts. So its workers get their streams after one batch each, and
    their next shows whether they go on as before.
    """
    is_in_turns = loaders.is_stream(loader) and can_be_followed(loader)
    return max(2, math.ceil(2 * loader.num_workers / loaders.draws_per_batch(loader)) * is_in_turns)


@functools.cache
def install_patches() -> None:
    patch("accelerate.data_loader:DataLoaderAdapter.__init__", _around_new_loader)


def _around_new_loader(
    original: Any, loader: Any, dataset: Any, *args: Any, **options: Any
) -> None:
    """A stateful one starts its first workers as it is made."""
    if not (options.get("use_stateful_dataloader") and options.get("num_workers")):
        return original(loader, dataset, *args, **options)  # type: ignore[no-any-return]
    draws = dist.get_world_size() if dist.is_initialized() else 1
    prefetched, script_init = options.get("prefetch_factor") or 2, options.get("worker_init_fn")
    slots = Slots(options["num_workers"], prefetched, draws, dataset, options.get("collate_fn"))
    sampler = options.get("batch_sampler") or options.get("sampler")
    while inner := getattr(sampler, "batch_sampler", None) or getattr(sampler, "sampler", None):
        sampler = inner
    process = RandomStates(RandomStates.GLOBAL).state_dict()
    own = _state_of("loader", options.get("generator"))
    early = Early(slots, process, own, _state_of("sampler", getattr(sampler, "generator", None)))
    original(loader, dataset, *args, **options | {"worker_init_fn": Reporter(script_init, slots)})
    loader.base_dataloader.worker_init_fn = script_init
    vars(loader.base_dataloader._iterator)[_EARLY] = early
    vars(loader)[_FIRST_SAMPLER] = sampler
    return None


def _state_of(key: str, generator: object) -> State:
    return {key: generator.get_state()} if isinstance(generator, torch.Generator) else {}


def first_sampler_of(loader: Any) -> Any:
    """Accelerate puts a seedable one in its place only after the first workers have started."""
    return vars(loader).get(_FIRST_SAMPLER)


def early_start_of(loader: Any) -> Early | None:
    """If the workers that it made at first are still to be used."""
    base = loader.base_dataloader
    is_unused = getattr(base, "_initial_iter_for_state_dict", False)
    return vars(base._iterator).get(_EARLY) if is_unused else None


def running_in(loader: Any) -> "WorkerStreams | None":
    """Of its persistent workers."""
    return getattr(loader.base_dataloader._iterator, _RUNNING, None)


class WorkerStreams:
    """Of workers that start after `skipped` draws of a pass.

    `earlier` has the streams that they start with: those after each of the draws just before, or
    for a stream those with which the pass began. That takes the rest from its `resumption`.
    """

    def __init__(self, loader: Any, earlier: list[State], skipped: int, resumption: State) -> None:
        count, self._draws = loader.num_workers, loaders.draws_per_batch(loader)
        self._kept = (count_reloaded(loader) + 1) * self._draws
        self._after_first_fetch = resumption.get("streams", [])
        self.recent = list(earlier)  # enough to load the last two batches again
        # The worker whose turn it is, and how far skipping has shifted the workers' numbers.
        first, self._shift = resumption.get("first", 0), 0
        if not loaders.is_stream(loader):
            # torchdata's keep their numbers if they are resumed from its own state.
            is_resumed = getattr(loader.base_dataloader, "next_iter_state", None) is not None
            first, self._shift = (skipped % count, 0) if is_resumed else (0, skipped % count)
            earlier = _rotated(earlier, first)
        self._carried = earlier or [{}] * count  # by worker, from before this pass
        early = early_start_of(loader)
        shape = count, loader.prefetch_factor, self._draws, loader.dataset, loader.collate_fn
        self._slots = early.slots if early else Slots(*shape)
        self._passes = 0
        self._begin_pass(skipped, first)

    @contextlib.contextmanager
    def starting(self, loader: Any) -> Iterator[None]:
        """For the time in which the loader starts its workers."""
        base = loader.base_dataloader
        reporter = Reporter(
            base.worker_init_fn, self._slots, self._carried, self._after_first_fetch
        )
        with loaders.swapped(base, worker_init_fn=reporter):
            yield
        if loader.persistent_workers and base._iterator is not None:
            setattr(base._iterator, _RUNNING, self)

    def note_next_pass(self) -> list[State]:
        """Once that has begun, since only then have they finished one that was cut short.

        Returns the streams with which it began.
        """
        self.recent = self.by_worker()
        self._passes += 1
        self._begin_pass(0, 0)
        return self.recent

    def note_batch(self) -> None:
        for _ in range(self._draws):
            if report := self._take_report():
                self._history.append((self._drawn, report))
                self.recent = [*self.recent, report.streams][-len(self._turns) - 2 * self._draws :]
            self._drawn += 1

    def by_worker(self) -> list[State]:
        """After a pass, in the order that they would have had with no draws skipped."""
        lasts = (self._slots.read(worker, self._passes) for worker in range(len(self._turns)))
        pairs = zip(lasts, self._carried, strict=True)
        self._carried = [last.streams if last else carried for last, carried in pairs]
        return _rotated(self._carried, self._shift)

    def resumption(self, batches: int) -> State:
        """For a stream whose own state is from after that many batches."""
        later = [report for draw, report in self._history if draw >= batches * self._draws]
        streams = self._ended | {report.worker: report.streams for report in reversed(later)}
        return {
            "first": later[0].worker if later else 0,
            "streams": [streams.get(worker, {}) for worker in range(len(self._turns))],
            "digests": [report.digests for report in later[-len(self._turns) :]],
        }

    def _begin_pass(self, skipped: int, first: int) -> None:
        count = len(self._carried)
        self._order = deque(_rotated(list(range(count)), -first))  # of those that have not ended
        self._turns = [0] * count
        self._drawn = skipped
        self._history: deque[tuple[int, Report]] = deque(maxlen=self._kept)
        self._ended: dict[int, State] = {}

    def _take_report(self) -> Report | None:
        while self._order:
            worker = self._order.popleft()
            report = self._slots.read(worker, self._passes, self._turns[worker])
            self._turns[worker] += 1
            if not (report and report.is_end):
                self._order.append(worker)
                # Of a dispatcher's workers, only rank 0's get on.
                return report or Report(worker, {}, [])
            self._ended[worker] = report.streams
        return None


@dataclass
class Persistent:
    """What a loader's persistent workers carry from one pass to the next."""

    streams: list[State] = field(default_factory=list)  # by worker; empty unless they are known


def _rotated(items: list[Any], places: int) -> list[Any]:
    return items[-places:] + items[:-places]
