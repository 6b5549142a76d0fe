"""An object's spans at each mark, without a walk while its tensors stay where they are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from shardkeep._core.spans import Spans, wrappers_among
from shardkeep._engines.dtensor import locals_of
from shardkeep._tracked.changes.imprint import Imprint


@dataclass(slots=True)
class _Known:
    imprint: Imprint
    columns: Any
    shard_writes: Callable[[], int]
    writes: Callable[[], int]
    hits: int = 0

    def spans(self, held: object) -> Spans:
        self.hits += 1
        writes = self.writes()
        return Spans(self.columns, self.shard_writes() + writes, writes, held)


class Watch:
    """Gives just what `Spans.of` would, and holds no tensor. For the trainer's own thread."""

    def __init__(self) -> None:
        self._known: _Known | None = None
        self._misses = 0  # in a row

    def again(self) -> Spans | None:
        """For a caller that knows the holders to be the very same as in its last call.

        The result does not hold them, so it serves only for a mark.
        """
        known = self._known
        return known.spans(None) if known and known.imprint.is_unmoved() else None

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
            return known.spans(holders)
        is_first_miss = known is not None and known.hits > 0
        self._known, self._misses = None, 1 if is_first_miss else self._misses + 1
        tensors = find()
        spans = Spans.of(tensors)
        # Some optimizers make new tensors at every step, and an imprint costs more than a walk.
        if self._misses > 2 and self._misses.bit_count() > 1:
            return spans
        imprint, shards = Imprint.of(holders, choose() if choose else None), locals_of(tensors)
        if imprint and imprint.covers(shards):
            shard_writes = imprint.sum_of_versions(shards)
            writes = imprint.sum_of_versions(wrappers_among(tensors))
            if (shard_writes() + writes(), writes()) == (spans.version, spans.writes):
                self._known = _Known(imprint, spans.columns, shard_writes, writes)
        return spans
