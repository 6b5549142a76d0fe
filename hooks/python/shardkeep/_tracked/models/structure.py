"""A model's parameters and buffers under their bare names."""

import functools
import hashlib
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain, repeat
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from shardkeep._engines import declared, wrappers
from shardkeep._engines.dtensor import is_sharded
from shardkeep._engines.pieces import Stepped
from shardkeep._engines.registry import ENGINES, find_engines
from shardkeep._engines.weights import Getter, Holders, Weight
from shardkeep._tracked.changes.watch import Watch
from shardkeep._tracked.models import naming, traced_stages
from shardkeep._tracked.models.by_module import ByModule
from shardkeep._tracked.models.naming import Stage
from shardkeep._tracked.pretrained import older_transformers

_PLAIN_LOAD = nn.Module._load_from_state_dict
_CHILDREN, _PARAMETERS, _BUFFERS, _UNSAVED = map(
    attrgetter, ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
)


class ModelStructure:
    """Found by walking the modules, since state_dict() may reshard or gather.

    `around` has the wrappers that the script has left off `root`. A model is split if other ranks
    have other parts of it, as when it is a `stage`. Keys are the module's own, and names are those
    in the whole model.
    """

    def __init__(
        self,
        name: str,
        root: nn.Module,
        around: Sequence[nn.Module] = (),
        stage: Stage | None = None,
    ) -> None:
        self.ddp_wrappers: dict[str, DistributedDataParallel] = {}  # by prefix
        self.by_prefix = dict(self._walk(root, ""))
        self.modules = list(self.by_prefix.values())  # the bare root first
        self._with_wrappers = list(root.modules())
        self._signature = _signature_of(self._with_wrappers)
        self.engines = find_engines(name, [*around, *self._with_wrappers])
        self.weights: dict[str, Weight] = {}
        self.own_weights: ByModule[dict[str, Weight]] = ByModule()
        self.buffers: dict[str, Getter] = {}
        # No file holds these as they are, so they are stored as extra state is.
        self.sparse_buffers: dict[str, tuple[nn.Module, str]] = {}
        self.keys: list[str] = []  # of both, in the order of a state_dict
        self._loaded_by_module: set[str] = set()  # of buffers
        for prefix, module in self.by_prefix.items():
            self._add(prefix, module)
        self._with_unsaved_buffers = {
            key: one for key, one in self.by_prefix.items() if _UNSAVED(one)
        }
        tensors = {key: weight.tensor() for key, weight in self.weights.items()}
        self.is_split = bool(stage) or any(map(declared.is_declared, tensors.values()))
        self.is_traced = self.is_split and traced_stages.is_traced(self.modules[0])
        self.declarations = {
            k: d for k, one in tensors.items() if (d := declared.declaration_of(one))
        }
        self.stage = stage or Stage(root)
        self.declared_names = {k: n for k, one in tensors.items() if (n := declared.name_of(one))}
        self._moved_modules = naming.moved_modules(self.declared_names)
        self._moved_whole = naming.moved_modules(
            {k: name for k, name in self.declared_names.items() if declared.is_whole(tensors[k])}
        )
        by_library = getattr(self.modules[0], "all_tied_weights_keys", None) if stage else None
        if stage and older_transformers.made(self.modules[0]):
            by_library = older_transformers.tied_embeddings(self.modules[0])
        self._tied: dict[str, str] = {**(by_library or {}), **self.stage._tied}
        # Those that no calling rank can stand in for.
        self.sharded = [one for one in self.weights.values() if self.is_split or one.is_sharded()]
        self._getters = [weight.tensor for weight in self.weights.values()]
        self._identities = list(map(id, self.tensors()))
        self.holders = Holders(self.weights.values())
        self.sharded_holders = Holders(self.sharded)
        self.watch = Watch()  # of the sharded weights

    def is_current(self) -> bool:
        """Whether a new one would be the same."""
        return (
            all(engine.is_current() for engine in self.engines)
            and _signature_of(self._with_wrappers) == self._signature
            and list(map(id, self.tensors())) == self._identities
        )

    def declare_again(self) -> None:
        """Those that the script has put in the place of declared ones, as with `x = x + 1`."""
        for key, declaration in self.declarations.items():
            declared.pass_on(declaration, self.weights[key].tensor())

    def find_copy_in(self, other: "ModelStructure") -> str | None:
        """The prefix of a module there that is built as this model is, as a deep copy would be."""
        kind = wrappers.bare_class(self.modules[0])
        shapes = self._shapes_under("")
        found = (key for key, one in other.by_prefix.items() if wrappers.bare_class(one) is kind)
        return next((key for key in found if other._shapes_under(key) == shapes), None)

    def declare_in(self, other: "ModelStructure", prefix: str) -> None:
        for key, declaration in self.declarations.items():
            shape, attributes = declaration
            name = attributes["global_name"]
            moved = shape, attributes | {"global_name": name and prefix + name}
            declared.pass_on(moved, other._getter_of(prefix + key)())

    def _getter_of(self, key: str) -> Getter:
        return self.weights[key].tensor if key in self.weights else self.buffers[key]

    def _shapes_under(self, prefix: str) -> dict[str, torch.Size | None]:
        tensors = {key: self._getter_of(key)() for key in self.keys if key.startswith(prefix)}
        return {k.removeprefix(prefix): None if is_lazy(t) else t.shape for k, t in tensors.items()}

    def name_of(self, key: str) -> str:
        """A whole weight that is declared under another name takes its module's others along."""
        name = self.declared_names.get(key) or naming.renamed(key, self._moved_whole)
        return name or self.stage._name_of(key)

    def path_of(self, module_path: str) -> str:
        return naming.renamed(module_path, self._moved_modules) or self.stage._name_of(module_path)

    def stored_name(self, key: str) -> str:
        """Of a weight, which is another's if they are tied."""
        name = self.name_of(self.first_keys[self.weights[key].identity()])
        return self._tied.get(name, name)

    @functools.cached_property
    def names_hash(self) -> int:
        text = "\n".join(sorted(map(self.name_of, self.weights))).encode(errors="backslashreplace")
        return int.from_bytes(hashlib.sha256(text).digest()[:7], "little") + 1

    def tensors(self) -> list[torch.Tensor]:
        return [get() for get in self._getters]

    def watched(self) -> list[torch.Tensor]:
        return [weight.watched() for weight in self.sharded]

    def stepped(self) -> list[Stepped]:
        """What an optimizer may be given that is not simply a weight."""
        flat = (one for engine in self.engines for one in engine.flat_tensors())
        return [*flat, *filter(None, (weight.stepped() for weight in self.weights.values()))]

    def unsaved_buffers(self) -> dict[str, torch.Tensor]:
        """By name."""
        return {
            self.name_of(prefix + key): buffer
            for prefix, module in self._with_unsaved_buffers.items()
            for key in sorted(module._non_persistent_buffers_set)
            if (buffer := _getter(module._buffers, key)()) is not None
        }

    def is_placeholder(self, key: str) -> bool:
        """Whether it is a buffer that its module sizes when it loads, as an observer does."""
        return key in self._loaded_by_module and self.buffers[key]().numel() <= 1

    @property
    def hides_weights(self) -> bool:
        """Whether the modules' own parameters are placeholders, or not there at all."""
        return any(engine.hides_weights for engine in self.engines)

    def buffer_dtypes(self) -> dict[str, torch.dtype]:
        return next(filter(None, (engine.buffer_dtypes() for engine in self.engines)), {})

    @functools.cached_property
    def replaced_by_adapters(self) -> set[Hashable]:
        """PEFT keeps the module that it trains a copy of, which in a new head is random."""
        return {one.identity() for key, one in self.weights.items() if ".original_module." in key}

    def stored_keys(self, prefix: str = "") -> list[str]:
        """Of the weights under a module, in order and each once."""
        weights = (weight for key, weight in self.weights.items() if key.startswith(prefix))
        return list(dict.fromkeys(self.first_keys[weight.identity()] for weight in weights))

    @functools.cached_property
    def first_keys(self) -> dict[Hashable, str]:
        """By identity: the name that each weight is stored under."""
        return {weight.identity(): key for key, weight in reversed(self.weights.items())}

    def _walk(self, module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        *around, bare = wrappers.layers(module)
        for wrapper in around:
            if isinstance(wrapper, DistributedDataParallel):
                self.ddp_wrappers[prefix] = wrapper
        yield prefix, bare
        for key, child in list(bare._modules.items()):
            if child is not None:
                yield from self._walk(child, f"{prefix}{key}.")

    def _add(self, prefix: str, module: nn.Module) -> None:
        parameters = dict(module._parameters.items())
        names = [key for key, parameter in parameters.items() if parameter is not None]
        for engine in self.engines:
            names = engine.weight_names(module, names)
        weights = {}
        for key in names:
            held = (engine.weight(module, key, parameters.get(key)) for engine in self.engines)
            weights[key] = next(filter(None, held), None) or Weight(
                _getter(module._parameters, key)
            )
        self.keys += [prefix + key for key in weights]
        for key, buffer in list(module._buffers.items()):
            if buffer is not None and key not in module._non_persistent_buffers_set:
                own = _getter(module._buffers, key)
                if not is_lazy(buffer) and buffer.layout != torch.strided:
                    self.sparse_buffers[prefix + key] = module, key
                    continue
                if is_sharded(buffer):
                    weights[key] = Weight(own)
                else:
                    self.buffers[prefix + key] = own
                    if type(module)._load_from_state_dict is not _PLAIN_LOAD:
                        self._loaded_by_module.add(prefix + key)
                self.keys.append(prefix + key)
        self.own_weights[module] = weights
        self.weights.update({prefix + key: weight for key, weight in weights.items()})


def _getter(holder: Any, key: str) -> Getter:
    # TorchScript's modules have lesser holders than dicts, and lose no key.
    read: Any = holder.get if isinstance(holder, dict) else holder.__getitem__
    return functools.partial(read, key)


def _signature_of(modules: list[nn.Module]) -> object:
    # No loop over a module's dict is in Python, where a forward could change it midway.
    def entries(holder: Any) -> tuple[object, list[Any]]:
        dicts = list(map(holder, modules))
        if not all(issubclass(kind, dict) for kind in set(map(type, dicts))):
            dicts = [one if isinstance(one, dict) else dict(one.items()) for one in dicts]
        sizes, dicts = list(map(len, dicts)), list(filter(None, dicts))
        names = sizes, list(chain.from_iterable(dicts))
        return names, list(chain.from_iterable(map(dict.values, dicts)))

    child_names, children = entries(_CHILDREN)
    parameter_names, parameters = entries(_PARAMETERS)
    buffer_names, buffers = entries(_BUFFERS)
    return (
        (child_names, parameter_names, buffer_names),
        list(map(id, chain(children, parameters))),
        list(map(type, chain(modules, parameters, buffers))),
        list(chain.from_iterable(filter(None, map(_UNSAVED, modules)))),
        # Some engines take over a parameter in place.
        [
            list(map(id, map(getattr, parameters, repeat(mark), repeat(None))))
            for mark in (declared.MARK, *(kind.mark for kind in ENGINES if kind.mark))
        ],
    )
