"""What a save knows of a model besides its values, to which a load compares the model."""

import base64
import logging
import math
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from shardkeep._core.description import Description
from shardkeep._core.names import list_some, shown
from shardkeep._core.offer import Offer
from shardkeep._engines.dtensor import local_of
from shardkeep._ffi.abi import Spread
from shardkeep._tracked.changes.samples import sample_places
from shardkeep._tracked.models.structure import ModelStructure
from shardkeep._tree.leaves import name_in_torch
from shardkeep.errors import MismatchError

logger = logging.getLogger("shardkeep")

KEY = "@weights"
_SAMPLES = 16
_MOST_STORED_BYTES = 4096  # enough for rotary frequencies
_TOLERANCE = 0.01  # another device or dtype computes a table a little differently


class WeightNotes:
    def __init__(self, name: str, structure: ModelStructure) -> None:
        self._name = name
        self._note_constants(structure)

    def _note_constants(self, structure: ModelStructure) -> None:
        """The non-persistent buffers as they are now. One that training changes is a cache."""
        self._constants = {
            key: (id(buffer), _version(buffer), _sample(buffer))
            for key, buffer in structure.unsaved_buffers().items()
            if _can_be_sampled(buffer)
        }

    def add_to(
        self, description: Description, structure: ModelStructure, trained: list[bool]
    ) -> None:
        buffers = structure.unsaved_buffers() if self._constants else {}
        notes: dict[str, Any] = {
            "frozen": [
                key
                for key, is_trained in zip(structure.weights, trained, strict=True)
                if not is_trained
            ],
            "buffers": {
                key: sample
                for key, (identity, version, sample) in self._constants.items()
                if id(buffers.get(key)) == identity and _version(buffers[key]) == version
            },
        }
        notes["sharing"] = _sharing_memory(structure)
        # So the lowest caller's counts.
        description.add_value(f"{self._name}/{KEY}", notes, Spread.SHARDED)

    def refuse_lost_buffers(self, offer: Offer, structure: ModelStructure) -> None:
        keys = [key for key, one in structure.unsaved_buffers().items() if one.is_meta]
        keys += [
            key for key, _, note in self._uninitialised(offer, structure) if "bytes" not in note
        ]
        if keys:
            raise MismatchError(
                f"'{shown(self._name)}' has non-persistent buffers that are uninitialised or on "
                "the meta device, and the checkpoint lacks their values; compute them before the "
                f"load: {list_some(keys)}"
            )

    def restore_buffers(self, offer: Offer, structure: ModelStructure) -> None:
        """Those that to_empty() has left uninitialised."""
        lost = self._uninitialised(offer, structure)
        for _, buffer, note in lost:
            content = bytearray(base64.b64decode(note["bytes"]))
            stored = torch.frombuffer(content, dtype=getattr(torch, note["dtype"]))
            buffer.detach().copy_(stored.view(buffer.shape))
        if lost:
            logger.warning(
                "'%s' had non-persistent buffers that looked uninitialised, as after to_empty(), "
                "so they now have the saving job's values: %s. To end this warning, compute them "
                "before the load",
                *(shown(self._name), list_some(key for key, _, _ in lost)),
            )
        self._note_constants(structure)

    def _uninitialised(
        self, offer: Offer, structure: ModelStructure
    ) -> list[tuple[str, torch.Tensor, dict[str, Any]]]:
        notes = offer.values.get(f"{self._name}/{KEY}", {}).get("buffers", {})
        buffers = structure.unsaved_buffers() if notes else {}
        return [
            (key, buffers[key], note)
            for key, note in notes.items()
            if key in buffers and _can_be_sampled(buffers[key])
            if _differ(note, now := _sample(buffers[key]))
            if _is_new_memory(buffers[key], now["values"], note["values"])
        ]

    def warn_of_differences(self, offer: Offer, structure: ModelStructure, resumes: bool) -> None:
        """`resumes` says that an optimizer is loaded too."""
        notes = offer.values.get(f"{self._name}/{KEY}", {})
        self._warn_of_other_ties(offer, notes.get("sharing"), structure)
        self._warn_of_other_buffers(notes.get("buffers", {}), structure)
        if resumes and "frozen" in notes:
            self._warn_of_other_frozen_weights(set(notes["frozen"]), structure)

    def _warn_of_other_ties(
        self, offer: Offer, sharing: dict[str, str] | None, structure: ModelStructure
    ) -> None:
        """`sharing` is None if the checkpoint does not tell."""
        aliases = {a.partition("/")[2]: b.partition("/")[2] for a, b in offer.aliases.items()}
        there = _ties_among(aliases | (sharing or {}), structure)
        firsts = structure.first_keys
        named = {key: firsts[one.identity()] for key, one in structure.weights.items()}
        shared = _sharing_memory(structure)
        here = _ties_among(named | shared, structure)
        if lost := [f"{a} and {b}" for a, b in there.items() if here.get(a, a) != here.get(b, b)]:
            logger.warning(
                "'%s' was saved with tied weights that are separate here, so training will move "
                "them apart: %s. to_empty() unties weights; tie them again after it",
                *(shown(self._name), list_some(lost)),
            )
        new = [f"{a} and {b}" for a, b in shared.items() if there.get(a, a) != there.get(b, b)]
        if new and sharing is not None:
            logger.warning(
                "'%s' has weights that share their memory here and were saved apart, so one "
                "overwrites the other: %s. Give each its own, as the saving job did",
                *(shown(self._name), list_some(new)),
            )

    def _warn_of_other_buffers(self, stored: dict[str, Any], structure: ModelStructure) -> None:
        buffers = structure.unsaved_buffers() if stored else {}
        keys = [
            key
            for key, sample in stored.items()
            if key in buffers and _can_be_sampled(buffers[key])
            if _differ(sample, _sample(buffers[key]))
        ]
        if keys:
            logger.warning(
                "'%s' has non-persistent buffers with other values than when it was saved: %s. If "
                "that is not meant, as after to_empty(), compute them again",
                *(shown(self._name), list_some(keys)),
            )

    def _warn_of_other_frozen_weights(self, there: set[str], structure: ModelStructure) -> None:
        here = {key for key, one in structure.weights.items() if not one.tensor().requires_grad}
        there &= structure.weights.keys()
        for keys, was, now in (
            (there - here, "frozen", "trainable"),
            (here - there, "trainable", "frozen"),
        ):
            if keys:
                logger.warning(
                    "'%s' has weights that were %s when it was saved and are %s here: %s. If "
                    "that is not meant, set requires_grad as the saving job did",
                    *(shown(self._name), was, now, list_some(keys)),
                )


def _sharing_memory(structure: ModelStructure) -> dict[str, str]:
    """Parameters that are tied through .data or a view, each with the first that begins there."""
    if len(structure.sharded) == len(structure.weights):
        return {}
    firsts: dict[object, str] = {}
    sharing = {}
    for key in structure.first_keys.values():
        weight = structure.weights[key]
        if weight.is_sharded() or is_lazy(weight.tensor()):
            continue
        local = weight.piece(key).local
        if (
            local.numel()
            and (first := firsts.setdefault((local.device, local.data_ptr()), key)) != key
        ):
            sharing[key] = first
    return sharing


def _ties_among(links: dict[str, str], structure: ModelStructure) -> dict[str, str]:
    """Follows a weight's other name on to the weight whose memory that shares."""
    ties = {key: links.get(other, other) for key, other in links.items()}
    return {a: b for a, b in ties.items() if a in structure.weights and b in structure.weights}


def _version(buffer: torch.Tensor) -> int:
    return 0 if buffer.is_inference() else int(buffer._version)


def _can_be_sampled(buffer: torch.Tensor) -> bool:
    is_plain = type(buffer) is torch.Tensor and buffer.layout == torch.strided
    return is_plain and not (buffer.is_meta or buffer.is_quantized) and buffer.numel() > 0


def _sample(buffer: torch.Tensor) -> dict[str, Any]:
    places = torch.tensor(sample_places(buffer.numel(), _SAMPLES))
    chosen = local_of(buffer).detach()[torch.unravel_index(places, buffer.shape)].cpu().reshape(-1)
    numbers = (chosen.real if chosen.is_complex() else chosen).double().tolist()
    note: dict[str, Any] = {
        "shape": list(buffer.shape),
        "values": [n if math.isfinite(n) else None for n in numbers],
    }
    if buffer.nbytes <= _MOST_STORED_BYTES:
        content = buffer.detach().resolve_conj().cpu().reshape(-1)
        content = content.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        note["dtype"] = name_in_torch(buffer.dtype)
        note["bytes"] = base64.b64encode(content.numpy().tobytes()).decode()
    return note


def _is_new_memory(buffer: torch.Tensor, now: list[Any], saved: list[Any]) -> bool:
    """That has zeros, or bits that are no sensible numbers. A single zero is a setting."""

    def is_odd(number: float | None) -> bool:
        return number is None or not (number == 0 or 1e-25 < abs(number) < 1e12)

    if any(one and abs(one) <= 1e-25 for one in saved):
        return False  # it is scratch space, and was as empty then
    is_zero = buffer.numel() > 1 and set(now) == {0} and not buffer.any()
    return is_zero or any(
        is_odd(new) and not is_odd(old) for new, old in zip(now, saved, strict=True)
    )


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
