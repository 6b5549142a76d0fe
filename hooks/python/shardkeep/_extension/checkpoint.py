"""A stored checkpoint, read object by object and with no keeper."""

import os
from collections.abc import Callable
from typing import Any

import torch

from shardkeep import _tree
from shardkeep._core.description import Description
from shardkeep._core.handle import StrPath
from shardkeep._core.offer import Offer
from shardkeep._core.read import read_part
from shardkeep._ffi.abi import Kind
from shardkeep._tracked.import_notes import Notes, unflatten
from shardkeep._tracked.optimizers import optimizer_extras, split_groups
from shardkeep._tracked.trees import whole_tree
from shardkeep.errors import StorageError

Tensors = dict[str, torch.Tensor]


class Checkpoint:
    """Reads whole objects on the CPU, in the forms that torch's own `load_state_dict` takes.

    Any rank may make one. It verifies the files that it reads.

    Args:
        path: A checkpoint, or a run's directory for its newest.

    Raises:
        NoCheckpointError: There is none.

    Example:
        model.load_state_dict(Checkpoint("run/last").read("model"))
    """

    def __init__(self, path: StrPath) -> None:
        self._path = path
        self._offers: dict[str, Offer] = {}
        self._tensors: dict[str, Tensors] = {}  # of the objects that are read in parts
        read_part(path, None, lambda one: self._offers.update({one.name: one}), self._offers.clear)

    @property
    def kinds(self) -> dict[str, str]:
        """By each object's name: "model", "optimizer" or "other"."""
        return {name: offer.kind.name.lower() for name, offer in self._offers.items()}

    @property
    def has_masters(self) -> bool:
        """Whether an optimizer has fp32 master weights, which only `Keeper.load` restores."""
        names = (name for offer in self._offers.values() for name in offer.tensors)
        return any(name.endswith("/@master") for name in names)

    def keys(self, name: str, *within: Any) -> list[Any] | None:
        """Those of a dict in the state of an object that is neither a model nor an optimizer.

        Args:
            name: The object's.
            *within: The keys that lead to the dict.

        Returns:
            None if that is no dict.

        Example:
            sections = checkpoint.keys("@notes")
        """
        pairs = _tree.pairs_in(self._node(name, within))
        return None if pairs is None else [key for key, _ in pairs]

    def read(
        self, name: str, *within: Any, trusts: Callable[[str], bool] | None = None, like: Any = None
    ) -> Any:
        """An object's state. An optimizer's has numbers for its parameters.

        Args:
            name: The object's.
            *within: The keys that lead to the part that is wanted, as for `keys`.
            trusts: Says of a library's class or function in a `Document`, given as
                `module:name`, whether it may be imported and used. By default none may.
            like: The live state, which gives back what an import from DCP has lost.

        Raises:
            MismatchError: It names something that is not trusted.
            DamagedError: Its files are not whole.

        Example:
            epoch = checkpoint.read("@notes", "epoch")
        """
        offer = self._offers[name]
        if offer.kind == Kind.MODEL:
            return _model_state(offer, self._read_tensors(name))
        if offer.kind == Kind.OPTIMIZER:
            return _optimizer_state(offer, self._read_tensors(name))
        if name not in self._tensors:
            self._tensors[name] = self._read_tensors(name)
        context = _tree.Context(trusts=trusts or (lambda _: False))
        state = whole_tree(self._node(name, within), self._tensors[name], context)
        return unflatten(state, like) if Notes.of(offer).flattened else state

    def _node(self, name: str, within: tuple[Any, ...]) -> Any:
        node = self._offers[name].value(name)
        for key in within:
            node = dict(_tree.pairs_in(node) or ())[key]
        return node

    def _read_tensors(self, name: str) -> Tensors:
        tensors: Tensors = {}

        def prepare(offer: Offer) -> Description | None:
            if offer.id != self._offers[name].id:
                raise StorageError(
                    f"{os.fspath(self._path)} was replaced while it was being read; load it again"
                )
            if offer.name != name:
                return None
            with torch.inference_mode(False):
                destination, whole = offer.allocate_whole()
            tensors.update(whole)
            return destination

        if self._offers[name].tensors:
            read_part(self._path, None, prepare)
        return tensors


def _model_state(offer: Offer, tensors: Tensors) -> dict[str, Any]:
    values = {name: node for name, node in offer.values.items() if "/@" not in name}
    in_values = tuple(f"{name}/" for name in values)
    state = {k: t for k, t in tensors.items() if not ("/@" in k or k.startswith(in_values))}
    state |= {name: whole_tree(node, tensors, _tree.Context()) for name, node in values.items()}
    return {name.partition("/")[2]: one for name, one in state.items()}


def _optimizer_state(offer: Offer, tensors: Tensors) -> dict[str, Any]:
    def whole(node: Any) -> Any:
        return whole_tree(node, tensors, _tree.Context())

    name = offer.name
    is_split = name not in offer.values
    groups = whole(split_groups.joined(offer) if is_split else offer.value(name)["param_groups"])
    numbers = {key: at for at, key in enumerate(key for one in groups for key in one["params"])}
    states = {at: whole(offer.values.get(f"{name}/{key}", {})) for key, at in numbers.items()}
    extras = whole(offer.values.get(f"{name}/{optimizer_extras.KEY}", {}))
    return {
        "state": {at: state for at, state in states.items() if state} | extras.get("state", {}),
        "param_groups": [one | {"params": [numbers[k] for k in one["params"]]} for one in groups],
        **extras.get("extra", {}),
    }
