"""A Trainer's position in its training data, as a whole."""

import sys
from typing import Any

from shardkeep._frameworks.data.bookmark import Bookmark
from shardkeep._frameworks.lightning.session import count_replicas

State = dict[str, Any]


class TrainData:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._bookmarks: list[Bookmark] = []
        self._accepted: list[bool] = []  # for each: whether it is the one that was saved

    @property
    def batch_size(self) -> int:
        """Of all ranks together."""
        own = max((one.batch_size for one in self._bookmarks), default=1)
        return own * count_replicas(self._trainer.strategy)

    @property
    def has_own_place(self) -> bool:
        """Whether a loader goes by its own state, and by no count of batches."""
        return any(hasattr(one.loader, "load_state_dict") for one in self._bookmarks)

    def follow(self, combined: Any, is_held: bool) -> list[Bookmark]:
        """What stands in for the loaders that are trained on."""
        known = {id(one.loader): one for one in self._bookmarks}
        loaders = combined.flattened
        self._bookmarks = [known[id(one)] if id(one) in known else Bookmark(one) for one in loaders]
        for bookmark in self._bookmarks:
            bookmark.is_held = is_held
        return self._bookmarks

    def read(self) -> State:
        """Before the batches that are fetched ahead."""
        fit = self._trainer.fit_loop
        ahead = len(getattr(fit._data_fetcher, "batches", ()))
        iterator = getattr(fit._combined_loader, "_iterator", None)
        return {
            "epoch": fit.epoch_progress.current.started - 1,
            "places": [one.state(ahead) for one in self._bookmarks],
            "ended": list(getattr(iterator, "_consumed", ())),
        }

    def accept(self, saved: State) -> bool:
        """Before any `go_to`: whether all are the loaders that were saved. All ranks."""
        places = saved["places"] + [None] * len(self._bookmarks)
        self._accepted = [
            bool(place) and bookmark.accepts(place)
            for bookmark, place in zip(self._bookmarks, places, strict=False)
        ]
        return all(self._accepted)

    def go_to(self, saved: State, batches: int | None, *, ends_epoch: bool = False) -> None:
        """To that very place, or to after that many `batches` of its epoch."""
        fit = self._trainer.fit_loop
        for index, bookmark in enumerate(self._bookmarks):
            bookmark.is_held = False
            sys.modules[type(fit).__module__]._set_sampler_epoch(bookmark.loader, saved["epoch"])
            if self._accepted[index]:
                bookmark.resume(saved["places"][index], batches)
            if ends_epoch:
                bookmark.leave()
        if not ends_epoch:
            iter(fit._data_fetcher)
            cycle = fit._combined_loader._iterator
            if len(saved["ended"]) == len(getattr(cycle, "_consumed", ())) > 0:
                cycle._consumed = list(map(max, cycle._consumed, saved["ended"]))
