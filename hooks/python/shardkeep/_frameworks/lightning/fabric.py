"""A Fabric's saves and loads."""

import functools
import gc
import importlib
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from shardkeep import Keeper
from shardkeep._compat.internals import require
from shardkeep._frameworks.lightning import fabric_loaders, gradients
from shardkeep._frameworks.lightning.contents import MODEL, OPTIMIZER, Contents, Lazy
from shardkeep._frameworks.lightning.fabric_loaders import Followed
from shardkeep._frameworks.lightning.metrics import Metrics
from shardkeep._frameworks.lightning.session import (
    OWN,
    Session,
    count_replicas,
    is_as_stored,
    numbered_names,
)

State = dict[Any, Any]
Filters = Mapping[str, Callable[[str, Any], bool]]

_LOADER = "@dataloader"  # in a loader's place in the state, the key of its number


class Checkpoints:
    """Of one Fabric. As a tracked object it has what each rank needs for itself."""

    def __init__(self, fabric: Any, package: str) -> None:
        require(package)
        fabric_loaders.install_patch(package)
        self._fabric = fabric
        self._wrappers = importlib.import_module(f"{package}.wrappers")
        self._session = Session(self, self._save_unasked, package)
        # Weakly, since a sweep sets up one model after another.
        self._set_up: list[weakref.ref[Any]] = []
        self._loaders: weakref.WeakValueDictionary[int, Followed] = weakref.WeakValueDictionary()
        self._loader_count = 0
        self._positions: dict[int, State] = {}  # that were loaded, and have no loader yet
        self._notes: dict[int, State] = {}  # likewise
        self._gradients: gradients.State = []  # of the save or the load under way
        self._metrics = Metrics()
        self._loaded_metrics: State = {}
        self._last_state: State | None = None  # that was saved or loaded, for automatic saves

    def __reduce__(self) -> Any:
        """A process that is spawned makes its own."""
        return type(None), ()

    @property
    def keeper(self) -> Keeper:
        return self._session.integration.keeper

    def state_dict(self) -> State:
        positions = {
            number: one.state(self._session.is_alone) for number, one in self._loaders.items()
        }
        return {
            "positions": positions,
            "gradients": self._gradients,
            "metrics": self._metrics.read(),
            "rank": self._fabric.global_rank,
        }

    def load_state_dict(self, state: State) -> None:
        self._positions, self._gradients = state["positions"], state["gradients"]
        # A new rank has counted nothing.
        self._loaded_metrics = state["metrics"] if state["rank"] == self._fabric.global_rank else {}

    def track(self, result: Any) -> None:
        """What a setup has given. All ranks."""
        given = result if isinstance(result, tuple) else (result,)
        if self._set_up:
            gc.collect()  # so that all ranks have dropped the same ones
        self._set_up += map(weakref.ref, filter(self._wrappers.is_wrapped, given))
        self._set_up = [one for one in self._set_up if one() is not None]
        live = self._wrappers._unwrap_objects([one() for one in self._set_up])
        models = [one for one in live if isinstance(one, nn.Module)]
        optimizers = [one for one in live if not isinstance(one, nn.Module)]
        self._session.track(
            numbered_names("model", models) | numbered_names("optimizer", optimizers)
        )
        self._find_metrics()
        if hasattr(strategy := self._fabric.strategy, "zero_stage_3"):
            strategy.optimizer_step = self._step_deepspeed

    def follow(self, result: Any) -> None:
        """What setup_dataloaders has given."""
        for wrapper in result if isinstance(result, list) else [result]:
            followed = Followed(wrapper, count_replicas(self._fabric.strategy), self._count_steps)
            self._loaders[self._loader_count] = followed
            self._loader_count += 1
        self._restore_positions()

    def save(self, path: str | None, state: State, filters: Filters) -> None:
        session, self._last_state = self._session, state
        self._find_metrics()

        def make() -> tuple[State, Any]:
            bare = self._wrappers._unwrap_objects(state)
            named = {self._number_of(one) for one in bare.values()}
            trains = any(self._is_optimizer(one) for one in bare.values())
            entries = {key: self._entry(one, filters.get(key), trains) for key, one in bare.items()}
            has_gradients = trains and session.integration.progress.is_accumulating
            self._gradients = gradients.read(session.objects.values()) if has_gradients else []
            loaders = {
                number: one.note() | {"is_named": number in named}
                for number, one in self._loaders.items()
            }
            return entries, {
                "loaders": loaders,
                "has_gradients": has_gradients,
                "precision": self._fabric.strategy.precision.state_dict(),  # its loss scale
                "ranks": self._fabric.world_size,
            }

        try:
            session.save(path, self._fabric.strategy, make)
        finally:
            self._gradients = []

    def open(self, path: Any, weights_only: bool | None) -> Contents | None:
        return self._session.open(path, self._fabric.strategy, weights_only)

    def note_stock_load(self) -> None:
        if self._session.objects:
            self._session.integration.note_load()

    def load(self, source: Contents, state: State | None, strict: bool) -> State:
        """All ranks. Returns the entries that `state` has no key for."""
        entries, self._last_state = source.entries(), state or self._last_state
        bare = self._wrappers._unwrap_objects(state or {})
        if not source.has_document:
            _rename_imported(entries, bare)
        if strict and (missing := [key for key in bare if key not in entries]):
            raise KeyError(
                f"{source.path} has no entry for {missing}; load with strict=False to leave those "
                "as they are"
            )
        pairs = {key: (one, entries.pop(key)) for key, one in bare.items() if key in entries}
        self._take_saved_names(list(pairs.values()))
        modules, names = [], []
        for key, (live, saved) in pairs.items():
            if isinstance(live, nn.Module):
                modules.append((live, saved))
            elif self._is_optimizer(live) and is_as_stored(saved):
                names.append(saved.reference[OPTIMIZER])
            elif isinstance(saved, dict) and _LOADER in saved:
                self._load_loader(live, saved)
            elif hasattr(live, "load_state_dict"):
                if not source.has_document and key in source.checkpoint.kinds:
                    saved = source.checkpoint.read(key, like=live.state_dict())
                live.load_state_dict(_fetched(saved))
            else:
                state[key] = _fetched(saved)  # type: ignore[index]
        # A job that resumes no optimizer is a new one, or only evaluates.
        note = source.note("resume") if names else None
        self._session.load(
            source, names + [OWN, "@random", "@buckets"] * bool(note), modules, strict
        )
        if note:
            self._resume(note)
        self._fabric.barrier()
        return source.whole("cpu", entries)

    def load_raw(self, source: Contents, given: Any, strict: bool) -> None:
        state, live = source.whole("cpu"), self._wrappers._unwrap_objects(given)
        if isinstance(live, nn.Module):
            self._session.load(source, [], [(live, state)], strict)
        else:
            live.load_state_dict(state)

    def _resume(self, note: State) -> None:
        saved, self._gradients = self._gradients, []
        is_alike = note["ranks"] == self._fabric.world_size
        self._find_metrics()
        self._metrics.restore(self._loaded_metrics)
        self._loaded_metrics = {}
        if note["precision"]:
            self._fabric.strategy.precision.load_state_dict(note["precision"])
        tracked = self._session.objects.values()
        if note["has_gradients"] and not gradients.restore(tracked, saved if is_alike else []):
            gradients.warn_of_loss()
        self._notes = {k: one | {"is_alike": is_alike} for k, one in note["loaders"].items()}
        self._restore_positions()

    def _find_metrics(self) -> None:
        """In the models, and beside them in the state."""
        session, state = self._session, self._wrappers._unwrap_objects(dict(self._last_state or {}))
        beside = {f"@{key}": one for key, one in state.items() if not session.name_of(one)}
        self._metrics.find(session.objects | beside)

    def _restore_positions(self) -> None:
        """A script may set its loaders up after the load."""
        for number in sorted(self._notes.keys() & self._positions.keys() & set(self._loaders)):
            saved = self._positions.pop(number), self._notes.pop(number)
            self._loaders[number].restore(*saved, self._wrappers._set_sampler_epoch)

    def _load_loader(self, live: Any, saved: State) -> None:
        """Its position comes with the optimizer. Without one, a stateful one gets rank 0's."""
        if "state" in saved and hasattr(live, "load_state_dict"):
            live.load_state_dict(saved["state"])

    def _entry(self, live: Any, keep: Callable[[str, Any], bool] | None, trains: bool) -> Any:
        session = self._session
        if (number := self._number_of(live)) is not None:
            own = {"state": live.state_dict()} if hasattr(live, "state_dict") else {}
            return {_LOADER: number} | own
        lazy = session.lazy_state(name) if (name := session.name_of(live)) else None
        state: Any = lazy
        if isinstance(live, nn.Module) and lazy is None:
            state = session.integration.unwrap(live).state_dict()
        elif lazy is None:
            state = live.state_dict() if hasattr(live, "load_state_dict") else live
        if keep and isinstance(state, Mapping):
            state = {key: one for key, one in state.items() if keep(key, one)}
        if lazy is not None and MODEL in lazy.reference:
            return session.refer_to(lazy, state, trains)
        return state

    def _take_saved_names(self, pairs: list[tuple[Any, Any]]) -> None:
        """This job may have set its objects up in another order, or only some of them."""
        session = self._session
        moves = {
            name: saved.reference.get(MODEL) or saved.reference[OPTIMIZER]
            for live, saved in pairs
            if isinstance(saved, Lazy) and (name := session.name_of(live))
        }
        if any(old != new for old, new in moves.items()):
            objects = {
                moves.get(name) or (name if name not in moves.values() else f"{name}_"): one
                for name, one in session.objects.items()
            }
            session.close()
            session.track(objects)

    def _step_deepspeed(self, optimizer: Any, **options: Any) -> Any:
        """Fabric steps the optimizer itself, and not the engine."""
        strategy = self._fabric.strategy
        step = functools.partial(type(strategy).optimizer_step, strategy, optimizer, **options)
        return self._session.integration.make_step(optimizer, step)

    def _count_steps(self) -> int:
        return self._session.integration.progress.steps_seen if self._session.objects else 0

    def _is_optimizer(self, live: Any) -> bool:
        return any(live is one for one in self._session.optimizers())

    def _number_of(self, live: Any) -> int | None:
        return next((at for at, one in self._loaders.items() if one.loader is live), None)

    def _save_unasked(self) -> None:
        self.save(None, self._last_state or dict(self._session.objects), {})


def _fetched(saved: Any) -> Any:
    return saved.data if isinstance(saved, Lazy) else saved


def _rename_imported(entries: State, state: State) -> None:
    """An import gives the only model, optimizer or scheduler that name, whatever its key was."""
    kinds: dict[str, Callable[[Any], bool]] = {
        "model": lambda one: isinstance(one, nn.Module),
        "optimizer": lambda one: hasattr(one, "param_groups"),
        "scheduler": lambda one: hasattr(one, "last_epoch"),
    }
    for name, is_one in kinds.items():
        keys = [key for key, one in state.items() if is_one(one) and key not in entries]
        if len(keys) == 1 and name in entries and name not in state:
            entries[keys[0]] = entries.pop(name)
