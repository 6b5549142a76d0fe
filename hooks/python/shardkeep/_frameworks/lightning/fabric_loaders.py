"""The positions of a Fabric's dataloaders. The loop is the script's, and may skip by itself."""

import functools
import logging
import types
import weakref
from collections.abc import Callable, Iterator, Sized
from typing import Any

from shardkeep._compat.patching import patch
from shardkeep._frameworks.data.bookmark import Bookmark, State

logger = logging.getLogger("shardkeep")

_KEY = "_shardkeep"


class Followed:
    """One that setup_dataloaders gave."""

    def __init__(self, wrapper: Any, replicas: int, count_steps: Callable[[], int]) -> None:
        self.loader = wrapper._dataloader
        self._bookmark = Bookmark(self.loader)
        self._batch_size = self._bookmark.batch_size * replicas
        self._count_steps = count_steps
        self._length = len(self.loader) if isinstance(self.loader.dataset, Sized) else None
        self._is_resumed = False
        self._repeated = 0  # batches that the script is expected to pass over
        self._is_open = False  # the script has neither finished its last pass nor left it
        self._wrapper: Any = weakref.proxy(wrapper)
        vars(wrapper)[_KEY] = self

    def __reduce__(self) -> Any:
        return type(None), ()

    def state(self, as_at_step: bool) -> State:
        """When one rank saves, the others have not yet found that a pass is over."""
        place = self._bookmark.state()
        if place and as_at_step:
            place.pop("end", None)
        return {
            "passes": self._wrapper._num_iter_calls,
            "place": place,
            "batch_size": self._batch_size,
        }

    def note(self) -> State:
        """What the rank that saves knows for all."""
        place = self._bookmark.state() or {}
        is_over = "end" in place or place.get("batches", -1) == self._length
        return {"is_over": is_over, "is_open": self._is_open}

    def restore(self, state: State, note: State, set_epoch: Callable[[Any, int], None]) -> None:
        """All ranks."""
        bookmark, place, is_over = self._bookmark, state["place"], note["is_over"]
        if place is None or not bookmark.accepts(place):
            return
        self._wrapper._num_iter_calls, self._is_resumed, self._repeated = state["passes"], False, 0
        set_epoch(self.loader, state["passes"] - 1)
        sizes = state["batch_size"], self._batch_size
        is_alike = note["is_alike"] and sizes[0] == sizes[1]
        if is_over or not (note["is_named"] or note["is_open"]):
            bookmark.resume(place, None if is_alike else 0)
            bookmark.leave(exhaust=is_over)
            return
        if note["is_named"]:
            bookmark.resume(place, None if is_alike else place["batches"] * sizes[0] // sizes[1])
        else:
            bookmark.repeat(place)
            self._repeated = place["batches"]
        self._is_resumed = self._is_open = True

    def iterate(self, original: Callable[[Any], Iterator[Any]], wrapper: Any) -> Iterator[Any]:
        wrapper._num_iter_calls += not self._is_resumed
        self._is_resumed, self._is_open = False, True
        repeated, self._repeated, steps = self._repeated, 0, self._count_steps()
        stand_in = types.SimpleNamespace(
            _dataloader=self._bookmark,
            _device=wrapper._device,
            _num_iter_calls=wrapper._num_iter_calls - 1,
        )
        try:
            for count, batch in enumerate(original(stand_in)):
                if count <= repeated > 0 and self._count_steps() != steps:
                    repeated = 0
                    logger.warning(
                        "the script trains again on batches from before the checkpoint. For an "
                        "exact resume, put the dataloader in the state that you save and load"
                    )
                yield batch
        finally:
            self._is_open = False


@functools.cache
def install_patch(package: str) -> None:
    def iterate(original: Callable[[Any], Iterator[Any]], wrapper: Any) -> Iterator[Any]:
        followed: Followed | None = vars(wrapper).get(_KEY)
        return followed.iterate(original, wrapper) if followed else original(wrapper)

    patch(f"{package}.wrappers:_FabricDataLoader.__iter__", iterate)
