"""Joins the flat partitions that ZeRO's ranks save into each weight's own state."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shardkeep._importers import progress
from shardkeep._importers.contents import Optimizer, as_kept, bare_keys
from shardkeep._importers.reading import Reading
from shardkeep.errors import Error

_FILE = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"


@dataclass(frozen=True)
class _Place:
    """Of one weight. Stage 3 gives each rank an equal run of it, at the same offset."""

    key: str
    shape: tuple[int, ...]
    flat: int  # which of the optimizer's flat tensors
    offset: int  # in each rank's partition at stage 3, and otherwise in all of them end to end


class Partitions:
    def __init__(
        self, tag: Path, engine: dict[str, Any], is_stage3: bool, reading: Reading
    ) -> None:
        self._tag, self._is_stage3, self._reading = tag, is_stage3, reading
        self._shapes = engine["param_shapes"]
        ranks = _load_ranks(tag, reading)
        self.outer = ranks[0]
        masters = "fp32_flat_groups" if is_stage3 else "single_partition_of_fp32_groups"
        self._masters = [rank[masters] for rank in ranks]
        self._inner = list(map(_inner_state, ranks))
        self._numbers = [n for group in self._inner[0]["param_groups"] for n in group["params"]]
        if not len(self._numbers) == len(self._shapes) == len(self._masters[0]):
            raise Error(
                f"the optimizer's and the model's files in {tag} are of different saves; copy the "
                "folder again, from one save"
            )

    def join(self, weights: dict[str, Any]) -> Optimizer:
        """At stage 3, also puts the trained weights into `weights`."""
        places = list(self._places())
        names = dict(zip(weights, bare_keys(weights), strict=True))
        keys = {
            number: [names[key] for key in shapes]
            for number, shapes in zip(self._numbers, self._shapes, strict=True)
        }
        groups = [
            group | {"params": [key for number in group["params"] for key in keys[number]]}
            for group in self._inner[0]["param_groups"]
        ]
        optimizer = Optimizer(groups, {})
        if uncut := self._find_uncut():
            self._reading.warn(
                f"the optimizer's moments are left out and start afresh, since its '{uncut}' is "
                "not elementwise and so cannot be joined"
            )

        def join_weight(place: _Place) -> None:
            name, dtype = names[place.key], weights[place.key].dtype
            optimizer.states[name] = {} if uncut else self._join_state(place)
            masters = [rank[place.flat] for rank in self._masters]
            if masters[0].dtype != dtype:
                optimizer.masters[name] = self._join(place, masters, masters[0].dtype)
            if self._is_stage3:
                weights[place.key] = self._join(place, masters, dtype)

        progress.each(f"reading {self._tag.name}", places, join_weight)
        return optimizer

    def _places(self) -> Iterator[_Place]:
        paddings = self.outer.get("param_alignment_paddings")
        ranks = len(self._masters)
        for flat, shapes in enumerate(self._shapes):
            offset = 0
            for index, (key, shape) in enumerate(shapes.items()):
                yield _Place(key, tuple(shape), flat, offset)
                offset += _run(shape, ranks) if self._is_stage3 else math.prod(shape)
                offset += paddings[flat][index] if paddings else 0

    def _join_state(self, place: _Place) -> dict[str, Any]:
        states = [
            as_kept(inner["state"].get(self._numbers[place.flat], {})) for inner in self._inner
        ]
        joined = {}
        for key, first in states[0].items():
            values = [state.get(key) for state in states]
            if isinstance(first, torch.Tensor) and first.dim() > 0:
                joined[key] = self._join(place, values, first.dtype)
            elif all(value == first for value in values):
                joined[key] = first
            else:
                raise Error(
                    f"the ranks in {self._tag} have different values of '{key}': their files are "
                    "of different saves; copy the folder again, from one save, or this "
                    "optimizer's state is of no use on another layout"
                )
        return joined

    def _find_uncut(self) -> str | None:
        """A key of the state that means nothing on another layout, such as 8-bit Adam's."""
        for flat, number in enumerate(self._numbers):
            for key, value in as_kept(self._inner[0]["state"].get(number, {})).items():
                if isinstance(value, torch.Tensor) and value.dim() > 0:
                    is_wide = value.is_floating_point() and value.element_size() >= 2
                    if not is_wide or value.dim() > 1 or len(value) < len(self._masters[0][flat]):
                        return str(key)
        return None

    def _join(self, place: _Place, partitions: list[Any], dtype: torch.dtype) -> torch.Tensor:
        if self._is_stage3:
            end = place.offset + _run(place.shape, len(partitions))
            runs = [one[place.offset : end] for one in partitions]
        else:
            starts = itertools.accumulate(map(len, partitions), initial=0)
            runs = [
                one[max(place.offset - start, 0) :]
                for one, start in zip(partitions, starts, strict=False)
            ]
        return _concatenate(place.key, runs, self._reading.allocate(place.shape, dtype))


def join_frozen(
    key: str, shape: Sequence[int], ranks: list[dict[str, torch.Tensor]], reading: Reading
) -> torch.Tensor:
    runs = [fragments[key].reshape(-1) for fragments in ranks]
    return _concatenate(key, runs, reading.allocate(shape, runs[0].dtype))


def _run(shape: Sequence[int], ranks: int) -> int:
    return -(-math.prod(shape) // ranks)


def _concatenate(key: str, runs: list[torch.Tensor], whole: torch.Tensor) -> torch.Tensor:
    """Fills `whole` from the start of the runs."""
    rest = whole.view(-1)
    for run in runs:
        count = min(len(run), len(rest))
        rest[:count].copy_(run[:count].detach())
        rest = rest[count:]
    if len(rest) > 0:
        raise Error(f"DeepSpeed's partitions lack {len(rest)} of {whole.numel()} elements of {key}")
    return whole


def _load_ranks(tag: Path, reading: Reading) -> list[dict[str, Any]]:
    prefix = "bf16_" if any(tag.glob(f"bf16_{_FILE.format('*')}")) else ""

    def load(rank: int) -> dict[str, Any]:
        state: dict[str, Any] = reading.load(tag / (prefix + _FILE.format(rank)))
        return dict(state["optimizer_state_dict"])

    ranks = [load(0)]
    counts = ranks[0]["partition_count"]
    distinct = set(counts) if isinstance(counts, list) else {counts}
    if len(distinct) > 1 or "ds_zero_partition_groups" in ranks[0]:
        raise Error(f"{tag} shards some weights over only some ranks, which is not supported")
    ranks += map(load, range(1, distinct.pop()))
    if any(rank["partition_count"] != counts for rank in ranks):
        raise Error(
            f"the files in {tag} were saved by different numbers of ranks; remove those that are "
            "left from an earlier save"
        )
    return ranks


def _inner_state(outer: dict[str, Any]) -> dict[str, Any]:
    inner: Any = outer.get("base_optimizer_state", outer.get("optimizer_state_dict"))
    if isinstance(inner, dict):
        return inner
    # elastic_checkpoint keeps each group's state, and not its settings.
    groups = [{"params": [number]} for number in range(len(inner))]
    return {"state": dict(enumerate(inner)), "param_groups": groups}
