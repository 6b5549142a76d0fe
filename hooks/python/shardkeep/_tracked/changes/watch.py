"""An object's spans at each mark, without a walk while its tensors stay where they are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from shardkeep._compat import words
from shardkeep._core.spans import Spans, wrappers_among
from shardkeep._engines.dtensor import locals_of
from shardkeep._ffi import abi
from shardkeep._tracked.changes.imprint import Imprint


@dataclass(slots=True)
class _Known:
    imprint: Imprint
    columns: Any
    shards: words.Counters
    wrappers: words.Counters
    hits: int = 0

    def versions(self) -> tuple[int, int]:
        """As in Spans."""
        writes = self.wrappers.sum()
        return self.shards.sum() + writes, writes


class Watch:
    """Gives just what `Spans.of` would, and holds no tensor. For the trainer's own thread."""

    def __init__(self) -> None:
        self._known: _Known | None = None
        self._misses = 0  # in a row

    def recounter(self, root: words.Remembered, result: abi.Object) -> Callable[[], int]:
        """As `words.recounter`, if steady. While `root` is unchanged, so must the holders be."""
        known = self._known
        assert known
        return words.recounter([root, known.imprint.words], known.shards, known.wrappers, result)

    @property
    def is_steady(self) -> bool:
        """Whether the last call found the same holders as the one before."""
        return bool(self._known and self._known.hits)

    def spans(
        self,
        holders: tuple[Any, ...],
        find: Callable[[], list[Tensor]],
        choose: Callable[[], Sequence[int]] | None = None,
    ) -> Spans:
        """Of the tensors that `find` gives, which are among `holders` or are views of those.

        What it gives may depend only on the holders, at the places that `choose` gives.
        """
        known = self._known
        if known and known.imprint.fits(holders):
            known.hits += 1
            return Spans(known.columns, *known.versions(), holders)
        is_first_miss = known is not None and known.hits > 0
        self._known, self._misses = None, 1 if is_first_miss else self._misses + 1
        tensors = find()
        spans = Spans.of(tensors)
        # Some optimizers make new tensors at every step, and an imprint costs more than a walk.
        if self._misses > 2 and self._misses.bit_count() > 1:
            return spans
        imprint, shards = Imprint.of(holders, choose() if choose else None), locals_of(tensors)
        if imprint and imprint.covers(shards):
            counters = imprint.versions(shards), imprint.versions(wrappers_among(tensors))
            known = _Known(imprint, spans.columns, *counters)
            if known.versions() == (spans.version, spans.writes):
                self._known = known
        return spans
