"""What a save knows of a model besides its values, to which a load compares the model."""

import logging
import math
from collections.abc import Hashable
from typing import Any

import torch

from shardkeep._abi import Spread
from shardkeep._description import Description
from shardkeep._engines.dtensor import local_of
from shardkeep._error import Error, list_some
from shardkeep._offer import Offer
from shardkeep._tracked.anatomy import Anatomy

logger = logging.getLogger("shardkeep")

KEY = "@weights"
_SAMPLES = 8
_TOLERANCE = 0.01  # another device or dtype computes a table a little differently


class WeightNotes:
    def __init__(self, name: str, anatomy: Anatomy) -> None:
        self._name = name
        # As they are now, since one that training changes is a cache.
        self._constants = {
            key: (id(buffer), _version(buffer), _sample(buffer))
            for key, buffer in anatomy.unsaved_buffers().items()
            if _can_be_sampled(buffer)
        }

    def add_to(self, description: Description, anatomy: Anatomy, trained: list[bool]) -> None:
        buffers = anatomy.unsaved_buffers() if self._constants else {}
        notes = {
            "frozen": [
                key
                for key, is_trained in zip(anatomy.weights, trained, strict=True)
                if not is_trained
            ],
            "buffers": {
                key: sample
                for key, (identity, version, sample) in self._constants.items()
                if id(buffers.get(key)) == identity and _version(buffers[key]) == version
            },
        }
        # So the lowest caller's counts.
        description.add_value(f"{self._name}/{KEY}", notes, Spread.SHARDED)

    def refuse_buffers_without_memory(self, anatomy: Anatomy) -> None:
        if keys := [key for key, one in anatomy.unsaved_buffers().items() if one.is_meta]:
            raise Error(
                f"'{self._name}' has non-persistent buffers on the meta device, and no checkpoint "
                f"has their values; compute them before the load: {list_some(keys)}"
            )

    def warn_of_differences(self, offer: Offer, anatomy: Anatomy, resumes: bool) -> None:
        """`resumes` says that an optimizer is loaded too."""
        notes = offer.values.get(f"{self._name}/{KEY}", {})
        self._warn_of_lost_ties(offer, anatomy)
        self._warn_of_other_buffers(notes.get("buffers", {}), anatomy)
        if resumes and "frozen" in notes:
            self._warn_of_other_frozen_weights(set(notes["frozen"]), anatomy)

    def _warn_of_lost_ties(self, offer: Offer, anatomy: Anatomy) -> None:
        def identity(name: str) -> Hashable:
            weight = anatomy.weights.get(name.partition("/")[2])
            return weight and weight.identity()

        pairs = [
            " and ".join(name.partition("/")[2] for name in pair)
            for pair in offer.aliases.items()
            if all(map(identity, pair)) and identity(pair[0]) != identity(pair[1])
        ]
        if pairs:
            logger.warning(
                "'%s' was saved with tied weights that are separate here, so training will move "
                "them apart: %s. to_empty() unties weights; tie them again after it",
                *(self._name, list_some(pairs)),
            )

    def _warn_of_other_buffers(self, stored: dict[str, Any], anatomy: Anatomy) -> None:
        buffers = anatomy.unsaved_buffers() if stored else {}
        keys = [
            key
            for key, sample in stored.items()
            if key in buffers and _can_be_sampled(buffers[key])
            if _differ(sample, _sample(buffers[key]))
        ]
        if keys:
            logger.warning(
                "'%s' has non-persistent buffers with other values than when it was saved: %s. No "
                "checkpoint has them, so if to_empty() has left them uninitialised, compute them",
                *(self._name, list_some(keys)),
            )

    def _warn_of_other_frozen_weights(self, there: set[str], anatomy: Anatomy) -> None:
        here = {key for key, one in anatomy.weights.items() if not one.tensor().requires_grad}
        there &= anatomy.weights.keys()
        for keys, was, now in (
            (there - here, "frozen", "trainable"),
            (here - there, "trainable", "frozen"),
        ):
            if keys:
                logger.warning(
                    "'%s' has weights that were %s when it was saved and are %s here: %s",
                    *(self._name, was, now, list_some(keys)),
                )


def _version(buffer: torch.Tensor) -> int:
    return 0 if buffer.is_inference() else int(buffer._version)


def _can_be_sampled(buffer: torch.Tensor) -> bool:
    is_plain = type(buffer) is torch.Tensor and buffer.layout == torch.strided
    return is_plain and not (buffer.is_meta or buffer.is_quantized) and buffer.numel() > 0


def _sample(buffer: torch.Tensor) -> dict[str, Any]:
    places = torch.linspace(0, buffer.numel() - 1, _SAMPLES, dtype=torch.float64).long()
    chosen = local_of(buffer).detach()[torch.unravel_index(places, buffer.shape)].cpu().reshape(-1)
    numbers = (chosen.real if chosen.is_complex() else chosen).double().tolist()
    return {
        "shape": list(buffer.shape),
        "values": [n if math.isfinite(n) else None for n in numbers],
    }


def _differ(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """One of another shape is of another configuration, such as a longer context."""
    if first["shape"] != second["shape"]:
        return False
    pairs = list(zip(first["values"], second["values"], strict=True))
    scale = max(abs(one or 0) for one in first["values"])
    return any(
        one != other and (None in (one, other) or abs(one - other) > _TOLERANCE * scale)
        for one, other in pairs
    )
