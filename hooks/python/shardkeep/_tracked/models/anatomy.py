"""A model's parameters and buffers under their bare names."""

import functools
from collections.abc import Hashable, Iterator
from itertools import chain, repeat
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from shardkeep._engines import deepspeed, fsdp1, fsdp2, wrappers
from shardkeep._engines.dtensor import is_sharded
from shardkeep._engines.joined import Member
from shardkeep._engines.own import OwnWeight, own_weight, own_weights
from shardkeep._engines.weights import Getter, Holders, Weight
from shardkeep._error import Error
from shardkeep._tracked.changes.watch import Watch

_PLAIN_LOAD = nn.Module._load_from_state_dict
_CHILDREN, _PARAMETERS, _BUFFERS, _UNSAVED = map(
    attrgetter, ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
)


class Anatomy:
    """Found by walking the modules, since state_dict() may reshard or gather."""

    def __init__(self, name: str, root: nn.Module) -> None:
        self.ddp_wrappers: dict[str, DistributedDataParallel] = {}  # by prefix
        self.engines: list[nn.Module] = []  # DeepSpeed's
        self.by_prefix = dict(self._walk(root, ""))
        self.modules = list(self.by_prefix.values())  # the bare root first
        self._with_wrappers = list(root.modules())
        self._signature = _signature_of(self._with_wrappers)
        self.fsdp1 = fsdp1.Units(name, self._with_wrappers)
        self.fsdp2 = fsdp2.Units(self._with_wrappers)
        self.weights: dict[str, Weight] = {}
        self.own_weights: dict[nn.Module, dict[str, Weight]] = {}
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
        self.sharded = [weight for weight in self.weights.values() if weight.is_sharded()]
        self._getters = [weight.tensor for weight in self.weights.values()]
        self._identities = list(map(id, self.tensors()))
        self.holders = Holders(self.weights.values())
        self.sharded_holders = Holders(self.sharded)
        self.watch = Watch()  # of the sharded weights
        self.own = [one for one in self.weights.values() if isinstance(one, OwnWeight)]
        self.owners = list(dict.fromkeys(weight.owner for weight in self.own))
        self.zero3 = [one for one in self.sharded if isinstance(one, deepspeed.Zero3Weight)]

    def is_current(self) -> bool:
        """Whether a new one would be the same."""
        return (
            self.fsdp1.is_current()
            and _signature_of(self._with_wrappers) == self._signature
            and list(map(id, self.tensors())) == self._identities
        )

    def tensors(self) -> list[torch.Tensor]:
        return [get() for get in self._getters]

    def watched(self) -> list[torch.Tensor]:
        return [weight.watched() for weight in self.sharded]

    def unsaved_buffers(self) -> dict[str, torch.Tensor]:
        return {
            prefix + key: buffer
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
        return bool(self.fsdp1 or self.zero3 or self.own)

    def stored_keys(self, prefix: str = "") -> list[str]:
        """Of the weights under a module, in order and each once."""
        weights = (weight for key, weight in self.weights.items() if key.startswith(prefix))
        return list(dict.fromkeys(self.first_keys[weight.identity()] for weight in weights))

    @functools.cached_property
    def first_keys(self) -> dict[Hashable, str]:
        """By identity: the name that each weight is stored under."""
        return {weight.identity(): key for key, weight in reversed(self.weights.items())}

    def refuse_part_of_unit(self, name: str) -> None:
        for module in self.modules:
            managed = self.fsdp1.weights_of(module)
            for key, value in chain(vars(module).items(), module._parameters.items()):
                is_known = key in managed or id(value) in self.fsdp1.stepped
                if not is_known and fsdp1.is_flattened(value):
                    raise Error(
                        f"'{name}' is inside an FSDP1 unit, which holds its weights; track the "
                        "FullyShardedDataParallel wrapper itself"
                    )

    def _walk(self, module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        *around, bare = wrappers.layers(module)
        for wrapper in around:
            if isinstance(wrapper, DistributedDataParallel):
                self.ddp_wrappers[prefix] = wrapper
            elif wrappers.is_deepspeed_engine(wrapper):
                self.engines.append(wrapper)
            elif isinstance(wrapper, Member):
                self.engines.append(wrapper.engine)
        yield prefix, bare
        for key, child in list(bare._modules.items()):
            if child is not None:
                yield from self._walk(child, f"{prefix}{key}.")

    def _add(self, prefix: str, module: nn.Module) -> None:
        weights = dict(self.fsdp1.weights_of(module))
        for key, parameter in list(module._parameters.items()):
            if parameter is None or key in weights or self.fsdp1.is_flat_parameter(parameter):
                continue
            own = _getter(module._parameters, key)
            if ours := own_weight(parameter):
                weights[key] = ours
            elif hasattr(parameter, "ds_id"):
                weights[key] = deepspeed.Zero3Weight(parameter)
            else:
                weights[key] = (
                    self.fsdp1.weight_for(parameter)
                    or self.fsdp2.weight(module, key)
                    or Weight(own)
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
        # These two engines take over a parameter in place.
        own_weights(parameters),
        list(map(hasattr, parameters, repeat("ds_id"))),
    )
