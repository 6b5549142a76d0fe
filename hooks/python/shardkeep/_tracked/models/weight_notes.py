"""What a save knows of a model besides its values, to which a load compares the model."""

import base64
import logging
import math
from collections.abc import Iterable
from typing import Any

import torch

from shardkeep._compat import emptied
from shardkeep._core.description import Description
from shardkeep._core.names import list_some, shown
from shardkeep._core.offer import Offer
from shardkeep._engines.dtensor import local_of
from shardkeep._ffi.abi import Spread
from shardkeep._tracked.base import Loading
from shardkeep._tracked.changes.samples import sample_places
from shardkeep._tracked.export.adapters import configs_of
from shardkeep._tracked.export.configs import library_of
from shardkeep._tracked.models.structure import ModelStructure
from shardkeep._tracked.models.ties import Ties
from shardkeep._tree.leaves import name_in_torch
from shardkeep.errors import MismatchError

logger = logging.getLogger("shardkeep")

KEY = "@weights"
_SAMPLES = 16
_MOST_STORED_BYTES = 4096  # enough for rotary frequencies
_TOLERANCE = 0.01  # another device computes a table a little differently
_TOLERANCE_ACROSS_DTYPES = 1e-5  # beyond which one of the two was rounded to 16 bits


class WeightNotes:
    def __init__(self, name: str, structure: ModelStructure) -> None:
        self._name = name
        self.ties = Ties({})
        self._note_constants(structure)

    def _note_constants(self, structure: ModelStructure) -> None:
        """The non-persistent buffers as they are now. One that training changes is a cache."""
        self._constants = {
            key: (id(buffer), _version(buffer), _sample(buffer))
            for key, buffer in structure.unsaved_buffers().items()
            if _can_be_sampled(buffer)
        }

    def note_late_constants(self, structure: ModelStructure) -> None:
        """After the first step: those that the script filled only once it had found no checkpoint.

        They may also be caches, so they count only where they look uninitialised.
        """
        early = self._constants
        self._note_constants(structure)
        for key, (identity, version, sample) in self._constants.items():
            if key not in early or early[key][:2] != (identity, version) or "late" in early[key][2]:
                sample["late"] = True

    def add_to(
        self, description: Description, structure: ModelStructure, trained: list[bool]
    ) -> None:
        buffers = structure.unsaved_buffers() if self._constants else {}
        notes = {
            "ties": self.ties.of(self._name),
            "frozen": [
                structure.name_of(key)
                for key, is_trained in zip(structure.weights, trained, strict=True)
                if not is_trained
            ],
            "buffers": {
                key: sample
                for key, (identity, version, sample) in self._constants.items()
                if id(buffers.get(key)) == identity and _version(buffers[key]) == version
            },
        }
        if scratch := [
            key
            for key, (identity, version, _) in self._constants.items()
            if id(buffers.get(key)) == identity and _version(buffers[key]) != version
        ]:
            notes["scratch"] = scratch
        if scales := _scales_of(structure):
            notes["scales"] = scales
        part = f"/{structure.names_hash:x}" if structure.is_split else ""
        if part:
            del notes["ties"]
        # So the lowest caller's counts.
        description.add_value(f"{self._name}/{KEY}{part}", notes, Spread.SHARDED)

    def _stored(self, offer: Offer) -> dict[str, Any]:
        """Those of all parts of a split model together."""
        notes: dict[str, Any] = {}
        for part in offer.values_under(f"{self._name}/{KEY}"):
            for kind, own in part.items():
                old = notes.get(kind, type(own)())
                notes[kind] = old + own if isinstance(own, list) else old | own
        return notes

    def refuse_lost_buffers(
        self, offer: Offer, structure: ModelStructure, computed: Iterable[tuple[str, str]]
    ) -> None:
        """`computed` have their module's prefix and their key."""
        known = {structure.name_of(prefix + key) for prefix, key in computed}
        keys = [
            k for k, one in structure.unsaved_buffers().items() if one.is_meta and k not in known
        ]
        keys += [
            key
            for key, _, note in self._uninitialised(offer, structure)
            if not note.keys() & {"bytes", "late"}
        ]
        scratch = self._stored(offer).get("scratch", ())
        keys += sorted(self._emptied_with_no_note(offer, structure) - {*known, *scratch})
        if keys:
            raise MismatchError(
                f"'{shown(self._name)}' has non-persistent buffers that are uninitialised or on "
                "the meta device, and the checkpoint lacks their values; compute them before the "
                f"load: {list_some(keys)}"
            )

    def _emptied_with_no_note(self, offer: Offer, structure: ModelStructure) -> set[str]:
        """The saving job had another shape, or had replaced it, or wrote in it at every step."""
        notes = self._stored(offer).get("buffers", {})
        return {
            key
            for key, buffer in _emptied_buffers(structure).items()
            if not (note := notes.get(key))
            or not ("late" in note or note["shape"] == list(buffer.shape))
        }

    def _find_changed(self, offer: Offer, structure: ModelStructure) -> dict[str, dict[str, Any]]:
        """The notes of the non-persistent buffers that have other values than at the save."""
        notes = self._stored(offer).get("buffers", {})
        buffers = structure.unsaved_buffers() if notes else {}
        return {
            key: note
            for key, note in notes.items()
            if key in buffers and _can_be_sampled(buffers[key])
            if _differ(note, _sample(buffers[key]))
        }

    def restore_buffers(self, offer: Offer, structure: ModelStructure) -> None:
        """Those that to_empty() has left uninitialised."""
        lost = [one for one in self._uninitialised(offer, structure) if "bytes" in one[2]]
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
        changed = self._find_changed(offer, structure)
        buffers = structure.unsaved_buffers() if changed else {}
        untouched = _emptied_buffers(structure) if changed else {}
        has_settings = library_of(structure.modules[0]) is None
        found = ((key, buffers[key], note) for key, note in changed.items())
        return [
            one for one in found if one[0] in untouched or _is_new_memory(*one[1:], has_settings)
        ]

    def warn_of_differences(
        self, offer: Offer, structure: ModelStructure, loading: Loading
    ) -> None:
        notes = self._stored(offer)
        stored = offer.aliases | notes.get("ties", {})
        self.ties.warn_of_lost(self._name, stored)
        if "ties" in notes:
            self.ties.warn_of_new(self._name, stored, loading.includes)
        self._warn_of_other_buffers(offer, structure)
        self._warn_of_other_scales(notes.get("scales", {}), structure)
        if loading.group_pairs and "frozen" in notes:  # an optimizer is loaded too
            self._warn_of_other_frozen_weights(set(notes["frozen"]), structure)

    def _warn_of_other_buffers(self, offer: Offer, structure: ModelStructure) -> None:
        keys = {k for k, note in self._find_changed(offer, structure).items() if "late" not in note}
        keys.update(key for key, _, _ in self._uninitialised(offer, structure))
        keys |= self._emptied_with_no_note(offer, structure)
        if keys:
            logger.warning(
                "'%s' has non-persistent buffers with other values than when it was saved: %s. If "
                "that is not meant, as after to_empty(), compute them again",
                *(shown(self._name), list_some(keys)),
            )

    def _warn_of_other_scales(self, stored: dict[str, Any], structure: ModelStructure) -> None:
        here = _scales_of(structure) if stored else {}
        if adapters := [name for name in stored if here.get(name, stored[name]) != stored[name]]:
            logger.warning(
                "'%s' has adapters that are scaled otherwise than when it was saved: %s. If that "
                "is not meant, set lora_alpha, alpha_pattern and use_rslora as the saving job did",
                *(shown(self._name), list_some(adapters)),
            )

    def _warn_of_other_frozen_weights(self, there: set[str], structure: ModelStructure) -> None:
        weights = {structure.name_of(key): one for key, one in structure.weights.items()}
        here = {name for name, one in weights.items() if not one.tensor().requires_grad}
        there &= weights.keys()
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


def _emptied_buffers(structure: ModelStructure) -> dict[str, torch.Tensor]:
    return {
        structure.name_of(prefix + key): module.get_buffer(key)
        for prefix, module in structure.by_prefix.items()
        for key in module._non_persistent_buffers_set
        if emptied.is_emptied(module, key)
    }


def _scales_of(structure: ModelStructure) -> dict[str, list[Any]]:
    """By PEFT's adapter: the settings that weigh its output, and that no tensor has."""

    def patterns_of(config: Any) -> list[dict[str, float]]:
        pattern = getattr(config, "alpha_pattern", None)
        return [{key: float(alpha) for key, alpha in pattern.items()}] if pattern else []

    return {
        name: [float(config.lora_alpha), getattr(config, "use_rslora", False), *patterns_of(config)]
        for name, config in configs_of(structure.modules[0]).items()
        if getattr(config, "lora_alpha", None)
    }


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


def _is_new_memory(buffer: torch.Tensor, note: dict[str, Any], has_settings: bool) -> bool:
    """For memory that to_empty() was not seen to make, as that of torch.empty().

    It has zeros, or bits that are no sensible numbers. A single zero may be a setting.
    """
    now, saved = _sample(buffer)["values"], note["values"]

    def is_odd(number: float | None) -> bool:
        return number is None or not (number == 0 or 1e-25 < abs(number) < 1e12)

    if any(one and abs(one) <= 1e-25 for one in saved):
        return False  # it is scratch space, and was as empty then
    is_zero = (buffer.numel() > 1 or not has_settings) and set(now) == {0} and not buffer.any()
    # A single number has no neighbours to give it away.
    factor = 1e8 if buffer.numel() > 1 or has_settings else 1e3
    return is_zero or any(
        (is_odd(new) and not is_odd(old))
        or (new and old and not 1 / factor < abs(new / old) < factor)
        for new, old in zip(now, saved, strict=True)
    )


def _differ(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """One of another shape is of another configuration, such as a longer context."""
    if first["shape"] != second["shape"]:
        return False
    numbers = [one for one in first["values"] if one is not None]
    # Frequencies span many magnitudes. Of a wave, only the height is computed alike everywhere.
    is_of_one_sign = all(one > 0 for one in numbers) or all(one < 0 for one in numbers)
    height = 0 if is_of_one_sign else max(map(abs, numbers))
    is_rounded = first.get("dtype") != second.get("dtype", first.get("dtype")) and "dtype" in first
    tolerance = _TOLERANCE_ACROSS_DTYPES if is_rounded else _TOLERANCE
    return any(
        one != other
        and (None in (one, other) or abs(one - other) > tolerance * (height or abs(one)))
        for one, other in zip(first["values"], second["values"], strict=True)
    )
