"""Lightning's checkpoint dict, as a document with a reference in each tracked object's place."""

import functools
import logging
import os
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardkeep.errors import MismatchError
from shardkeep.extend import Checkpoint, Document

logger = logging.getLogger("shardkeep")

NAME = "@lightning"
MODEL, OPTIMIZER = "@model", "@optimizer"  # the keys that make a dict a reference
HYPERPARAMETERS = "hyper_parameters", "datamodule_hyper_parameters"

_TRUSTING = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"


class Lazy(UserDict[Any, Any]):
    """A tracked object's state, which is fetched only if the script looks at it."""

    def __init__(self, reference: dict[str, Any], fetch: Callable[[], dict[Any, Any]]) -> None:
        self.reference = reference
        self._fetch = fetch
        self._fetched: dict[Any, Any] | None = None

    @functools.cached_property
    def data(self) -> dict[Any, Any]:  # type: ignore[override]
        state = self._fetch()
        self._fetched = dict(state)
        return state

    @property
    def is_fetched(self) -> bool:
        return self._fetched is not None

    def copy(self) -> Any:
        return self.data.copy()

    def __reduce__(self) -> Any:
        return dict, (self.data,)

    def edits_in(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """What a reference needs in order to stand for a state that the script has made of this."""
        if state is self and not self.is_fetched:
            return {}
        state, stored = dict(state), self._fetched or {}
        changed = {k: one for k, one in state.items() if k not in stored or stored[k] is not one}
        is_cut = not self.is_fetched or bool(stored.keys() - state)
        return {"keys": list(state), "changed": changed, "is_cut": is_cut}


def is_reference(value: Any) -> bool:
    return isinstance(value, dict) and (MODEL in value or OPTIMIZER in value)


def bare_key(key: str) -> str:
    return key.replace("_orig_mod.", "")


def with_storable_hyperparameters(entries: dict[Any, Any]) -> dict[Any, Any]:
    """Training does not need them again, so they are no reason for a save to fail."""
    kept = dict(entries)
    for section in HYPERPARAMETERS:
        if type(given := entries.get(section)) is dict:
            kept[section] = {key: one for key, one in given.items() if Document.can_hold(one)}
            for key in given.keys() - kept[section].keys():
                _warn_of_unstored(key)
    return kept


@functools.cache
def _warn_of_unstored(key: str) -> None:
    logger.warning(
        "the hyperparameter '%s' cannot be stored, so checkpoints lack it. Pass it to "
        "load_from_checkpoint, and name it in save_hyperparameters(ignore=...)",
        key,
    )


class Contents:
    """Of one checkpoint. `weights_only` is as for torch.load."""

    def __init__(self, path: str, checkpoint: Checkpoint, weights_only: bool | None) -> None:
        self.path = path
        self.checkpoint = checkpoint
        self.has_document = NAME in checkpoint.kinds
        is_forced = weights_only is None and os.getenv(_TRUSTING, "0").lower() in ("1", "y", "true")
        self._trusts_all = weights_only is False or is_forced

    def note(self, key: str) -> Any:
        """None if the checkpoint was imported."""
        is_there = self.has_document and key in (self.checkpoint.keys(NAME) or ())
        return self.checkpoint.read(NAME, key) if is_there else None

    def entries(self) -> dict[Any, Any]:
        """With a `Lazy` for each model and optimizer. With no document, the objects by name."""
        if self.has_document:
            keys = self.checkpoint.keys(NAME, "entries") or ()
            return {key: self._resolved(self._read(key)) for key in keys}
        read = self.checkpoint.read
        entries = {
            name: read(name) if kind == "other" else self._resolved({f"@{kind}": name})
            for name, kind in self.checkpoint.kinds.items()
            if not name.startswith("@")
        }
        client: dict[Any, Any] = entries.pop("client_state", {})  # an import from DeepSpeed has it
        return entries | client

    def hyperparameters(self) -> Any:
        """The module's, for which nothing else is read."""
        keys = self.checkpoint.keys(NAME, "entries") if self.has_document else None
        return self._read(HYPERPARAMETERS[0]) if HYPERPARAMETERS[0] in (keys or ()) else {}

    def whole(self, map_location: Any, entries: dict[Any, Any] | None = None) -> dict[Any, Any]:
        """What torch.load gives for a stock file, or for those of its entries."""

        def fetched(value: Any) -> Any:
            if type(value) is list:
                return list(map(fetched, value))
            if not isinstance(value, Lazy):
                return value
            restore = torch.serialization._get_restore_location(map_location)
            device = restore(torch.UntypedStorage(1), value.reference.get("device", "cpu")).device
            return {k: v.to(device) if torch.is_tensor(v) else v for k, v in value.items()}

        entries = self.entries() if entries is None else entries
        return {key: fetched(value) for key, value in entries.items()}

    def _read(self, key: Any) -> Any:
        read = functools.partial(self.checkpoint.read, NAME, "entries", key, trusts=self._trusts)
        names = self.checkpoint.keys(NAME, "entries", key) if key in HYPERPARAMETERS else None
        if names is None:
            return read()
        values = {}
        for name in names:
            try:
                values[name] = read(name)
            except MismatchError as error:
                logger.warning("the hyperparameter '%s' is not loaded: %s", name, error)
        return values

    def _trusts(self, name: str) -> bool:
        listed = torch.serialization.get_safe_globals()
        # Libraries list other things too, such as dtypes.
        given = (one[0] if isinstance(one, tuple) else one for one in listed)
        named = (one for one in given if hasattr(one, "__qualname__"))
        return self._trusts_all or name in (f"{c.__module__}:{c.__qualname__}" for c in named)

    def _resolved(self, value: Any) -> Any:
        if type(value) is list and any(map(is_reference, value)):
            return list(map(self._resolved, value))
        return Lazy(value, functools.partial(self._fetch, value)) if is_reference(value) else value

    def _fetch(self, reference: dict[str, Any]) -> dict[Any, Any]:
        if "state" in reference:  # as a hook has left an optimizer's
            return dict(reference["state"])
        name = reference.get(MODEL) or reference[OPTIMIZER]
        stored: dict[Any, Any] = self.checkpoint.read(name) if name in self.checkpoint.kinds else {}
        if "keys" not in reference:
            return stored
        changed = reference["changed"]
        return {k: changed[k] if k in changed else stored[bare_key(k)] for k in reference["keys"]}
