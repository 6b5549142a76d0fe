"""The random streams of a loader's worker processes, which transforms and collators draw from.

Each worker leaves its streams in shared memory after every batch. So a resumed worker can go on
from there, and need not load the whole epoch again.
"""

import contextlib
import functools
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from shardkeep._compat.patching import patch
from shardkeep._frameworks.data import loaders
from shardkeep.extend import RandomStates

State = dict[str, Any]
_EARLY, _FIRST_SAMPLER = "_shardkeep_early", "_shardkeep_first_sampler"
_ROOM = 64 * 1024  # for the pickle that goes from a worker to its own parent


class Early(NamedTuple):
    slots: Any
    # The streams from which its order and its workers' seeds were drawn.
    process: State
    generators: State
    order: State  # of the first sampler's generator, if it has one


def can_be_followed(loader: Any) -> bool:
    """Whether batch n of a pass comes from worker n modulo their number."""
    is_in_order = getattr(loader, "in_order", True) and not loaders.is_stream(loader)
    # A dispatcher's last batch may take any number of draws.
    is_counted = not (loader.persistent_workers and loaders.dispatches(loader))
    return bool(loader.num_workers and is_in_order and is_counted)


@functools.cache
def install_patches() -> None:
    patch("accelerate.data_loader:DataLoaderAdapter.__init__", _around_new_loader)


def _around_new_loader(original: Any, loader: Any, *args: Any, **options: Any) -> None:
    """A stateful one starts its first workers as it is made."""
    collate = options.get("collate_fn")
    if not (options.get("use_stateful_dataloader") and options.get("num_workers") and collate):
        return original(loader, *args, **options)  # type: ignore[no-any-return]
    draws = dist.get_world_size() if dist.is_initialized() else 1
    slots = _make_slots(options["num_workers"], options.get("prefetch_factor") or 2, draws)
    sampler = options.get("batch_sampler") or options.get("sampler")
    while inner := getattr(sampler, "batch_sampler", None) or getattr(sampler, "sampler", None):
        sampler = inner
    process = RandomStates(RandomStates.GLOBAL).state_dict()
    own = _state_of("loader", options.get("generator"))
    early = Early(slots, process, own, _state_of("sampler", getattr(sampler, "generator", None)))
    original(loader, *args, **options | {"collate_fn": _Collate(collate, slots)})
    loader.base_dataloader.collate_fn = collate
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


def _make_slots(workers: int, prefetched: int, draws: int) -> Any:
    """Accelerate fetches one batch ahead of the script, and the workers some ahead of that."""
    depth = prefetched + 2 * draws + 2
    return torch.zeros(workers, depth, _ROOM, dtype=torch.uint8).share_memory_()


class WorkerStreams:
    """Of workers that start after `skipped` draws of a pass.

    `earlier` has the streams that they start with: those after each of the draws just before.
    torchdata's go on with the worker whose turn it was if they are `resumed` from its own state.
    """

    def __init__(self, loader: Any, earlier: list[State], skipped: int, resumed: bool) -> None:
        self._loader = loader
        self._workers = loader.num_workers
        self._draws = loaders.draws_per_batch(loader)
        self._first = skipped % self._workers if resumed else 0
        self._earlier = earlier[-self._first :] + earlier[: -self._first] if resumed else earlier
        self._skipped = skipped
        self._taken = 0  # in this pass
        self._turns = [0] * self._workers  # in all
        self._slots = _make_slots(self._workers, loader.prefetch_factor, self._draws)
        self.recent = list(earlier)  # enough to load the last two batches again
        self.is_between_passes = False

    def starting(self) -> contextlib.AbstractContextManager[None]:
        """For the time in which the loader starts its workers."""
        base = self._loader.base_dataloader
        if early := early_start_of(self._loader):
            self._slots = early.slots
        return loaders.swapped(
            base,
            collate_fn=_Collate(base.collate_fn, self._slots),
            worker_init_fn=_Start(base.worker_init_fn, base.collate_fn, self._earlier),
        )

    def note_batch(self) -> None:
        if self.is_between_passes:
            self.recent, self._skipped, self._taken = self.by_worker(), 0, 0
            self._first = 0
        for draw in range(self._taken, self._taken + self._draws):
            worker = (self._first + draw) % self._workers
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
