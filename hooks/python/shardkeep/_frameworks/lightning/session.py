"""What a Trainer and a Fabric share: their keeper, and a checkpoint dict's way in and out of it."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

import shardkeep
from shardkeep._frameworks.lightning import contents, files, older_lightning
from shardkeep._frameworks.lightning.contents import MODEL, OPTIMIZER, Contents, Lazy
from shardkeep.errors import MismatchError
from shardkeep.extend import Callers, Document, Integration, Omit, bare_module

OWN = "@lightning_rank"  # what each rank has for itself


class Session:
    """`own` has that state. `save_unasked` makes the saves that the configuration asks for."""

    def __init__(self, own: Any, save_unasked: Callable[[], object], package: str) -> None:
        self._own = own
        self._package = package
        self._save_unasked = save_unasked
        self._integration: Integration | None = None
        self._document = Document(contents.NAME)
        self.objects: dict[str, Any] = {}
        self.is_alone = False  # not all ranks make the save under way

    @property
    def integration(self) -> Integration:
        """Making it takes all ranks."""
        if self._integration is None:
            self._integration = Integration(lambda is_trial: self._save_unasked())
            own = shardkeep.per_rank(self._own, copy=False)
            self._integration.track({contents.NAME: self._document, OWN: own})
        return self._integration

    def track(self, objects: dict[str, Any]) -> None:
        """These and no others. All ranks, unless they are tracked already."""
        changed = {name: one for name, one in objects.items() if self.objects.get(name) is not one}
        if self.objects.keys() - objects.keys():
            self.close()
            changed = objects
        if changed:
            self.integration.track(changed)
            self.objects = objects

    def close(self) -> None:
        """All ranks."""
        integration, self._integration, self.objects = self._integration, None, {}
        if integration:
            integration.keeper.close()

    def name_of(self, given: Any) -> str | None:
        def bare(one: Any) -> Any:
            return bare_module(one) if isinstance(one, nn.Module) else one

        return next((name for name, one in self.objects.items() if bare(one) is bare(given)), None)

    def optimizers(self) -> list[Any]:
        return [one for one in self.objects.values() if not isinstance(one, nn.Module)]

    def lazy_state(self, name: str) -> Lazy:
        """For hooks and filters, on any rank."""
        given = self.objects[name]
        if isinstance(given, nn.Module):
            return Lazy({MODEL: name}, lambda: self.integration.unwrap(given).state_dict())
        return Lazy({OPTIMIZER: name}, lambda: _numbered(self.integration.keeper.state_dict(name)))

    def refer_to(self, lazy: Lazy, state: Any, trains: bool) -> dict[str, Any]:
        """`state` is what hooks or a filter have made of it. `trains` if an optimizer is saved."""
        weight = next(self.objects[lazy.reference[MODEL]].parameters(), None)
        device = "cpu" if weight is None else str(weight.device)
        reference = lazy.reference | lazy.edits_in(state) | {"device": device}
        if reference.get("is_cut") and not trains:  # so that only this part is stored
            reference["changed"] = dict(state)
        return reference

    def save(
        self,
        path: str | None,
        strategy: Any,
        make: Callable[[], tuple[dict[Any, Any], Any]],
        left_out: Sequence[str] = (),
    ) -> None:
        """From any rank or all. `make` gives the checkpoint dict, and a note for the resume."""
        integration, target = self.integration, path
        one_file = path is not None and files.saves_one_file(strategy)
        if path is not None:
            callers = integration.callers("the save")
            self.is_alone = not callers.are_all
            if one_file and not integration.takes_one_file(path):
                one_file = False
                files.make_way_for_folder(path, removes=callers.is_lowest)
            target = files.beside(path) if files.is_in_the_way(path, one_file) else path
            if callers.are_all:  # a name may have a metric in it that differs between ranks
                path, target = strategy.broadcast((path, target))

        def hook(_: str, callers: Callers) -> dict[str, Omit]:
            made, note = make()
            entries = {key: _stored_form(one) for key, one in made.items()}
            if callers.is_lowest:
                kept = contents.with_storable_hyperparameters(entries)
                self._document.set({"entries": kept, "resume": note})
            without_frozen = getattr(strategy, "exclude_frozen_parameters", False)
            return self._omissions(entries, without_frozen) | dict.fromkeys(
                left_out, Omit.EVERYTHING
            )

        try:
            saving = integration.save(hook, target, allow_gradients=True, one_file=one_file)
            if path is not None:  # Lightning goes on to link it, upload it or remove the last one
                saving.wait()
                files.forget_listings(path)
        finally:
            self.is_alone = False
            self._document.clear()
        if path is not None and target != path:
            if callers.is_lowest:
                files.replace(path)
            if callers.are_all:
                strategy.barrier()

    def open(self, path: Any, strategy: Any, weights_only: bool | None) -> Contents | None:
        """All ranks. None for what stock code is to load."""
        first = strategy.broadcast(path)  # whose name the save took
        path = path if os.path.exists(path) else first
        if files.is_run(path):
            path = self.integration.find(files.text_of(path))
        source = files.open_ours(path, older_lightning.with_default(weights_only, self._package))
        if source is None:
            files.warn_if_out_of_reach(path)
        return source

    def load(
        self,
        source: Contents,
        names: Sequence[str],
        modules: Sequence[tuple[nn.Module, Any]] = (),
        strict: bool = True,
    ) -> None:
        """All ranks. Loads those tracked objects, and gives each of the modules its state."""
        shared = source.checkpoint.kinds.keys() & self.integration.names
        names = [name for name in names if name in shared or not name.startswith("@")]
        in_place = {
            name: module
            for module, state in modules
            if is_as_stored(state)
            and (name := self.name_of(module))
            and name == state.reference.get(MODEL)
        }
        # First, or these weights would replace an optimizer's masters.
        for module, state in modules:
            if module not in in_place.values():
                whole = self.integration.unwrap(module)
                whole.load_state_dict(with_keys_of(whole, state), strict=strict)
        try:
            if in_place or names:
                self.integration.keeper.load(source.path, only=[*in_place, *names])
        except MismatchError:
            if strict or not in_place:
                raise
            rest = [(one, dict(state)) for one, state in modules if one in in_place.values()]
            self.load(source, names, rest, strict)

    def _omissions(self, entries: dict[Any, Any], without_frozen: bool) -> dict[str, Omit]:
        listed = (v for one in entries.values() for v in (one if type(one) is list else [one]))
        references = {
            one.get(MODEL) or one[OPTIMIZER]: one for one in filter(contents.is_reference, listed)
        }
        omissions = dict.fromkeys(self.objects.keys() - references.keys(), Omit.EVERYTHING)
        for name, reference in references.items():
            if "keys" in reference:
                kept = set(map(contents.bare_key, reference["keys"] - reference["changed"].keys()))
                weights = self.integration.unwrap(self.objects[name]).named_parameters(
                    remove_duplicate=False
                )
                frozen = {contents.bare_key(key) for key, one in weights if not one.requires_grad}
                if not kept:
                    omissions[name] = Omit.EVERYTHING
                elif frozen and not frozen & kept:
                    omissions[name] = Omit.FROZEN_WEIGHTS
            elif MODEL in reference and without_frozen:
                omissions[name] = Omit.FROZEN_WEIGHTS
        return omissions


def numbered_names(name: str, objects: list[Any]) -> dict[str, Any]:
    return {f"{name}_{index}" if index else name: one for index, one in enumerate(objects)}


def count_replicas(strategy: Any) -> int:
    """How many ranks have batches of their own, which those of tensor parallelism do not."""
    sampler = getattr(strategy, "distributed_sampler_kwargs", None) or {}
    return int(sampler.get("num_replicas", 1))


def is_as_stored(state: Any) -> bool:
    """Whether the keeper can load it in the tracked object, which takes no whole copy."""
    if not isinstance(state, Lazy) or any(map(state.reference.get, ("state", "changed", "is_cut"))):
        return False
    return not (OPTIMIZER in state.reference and state.is_fetched)


def with_keys_of(module: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's keys do not say which modules were compiled."""
    named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers())
    live = {contents.bare_key(key): key for key, _ in named}
    return {live.get(contents.bare_key(key), key): one for key, one in state.items()}


def _stored_form(value: Any) -> Any:
    if type(value) is list and any(isinstance(one, Lazy) for one in value):
        return list(map(_stored_form, value))
    if not isinstance(value, Lazy):
        return value
    if MODEL in value.reference:  # a hook has put the weights under a second key
        return dict(value)
    return value.reference | ({"state": dict(value)} if value.is_fetched else {})


def _numbered(state: dict[str, Any]) -> dict[str, Any]:
    groups = state["param_groups"]
    numbers = {key: at for at, key in enumerate(key for one in groups for key in one["params"])}
    return {
        "state": {numbers[key]: one for key, one in state["state"].items()},
        "param_groups": [one | {"params": [numbers[k] for k in one["params"]]} for one in groups],
    }
