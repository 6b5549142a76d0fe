"""A model's parameters and buffers under their bare names."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardkeep._engines import fsdp2, wrappers
from shardkeep._engines.dtensor import is_sharded
from shardkeep._engines.fsdp2 import Getter

_PLAIN_LOAD = nn.Module._load_from_state_dict


class Anatomy:
    """Found by walking the modules, since state_dict() may reshard or gather.

    Each tensor is behind a function, as scripts and engines put new ones in old places.
    """

    def __init__(self, name: str, root: nn.Module) -> None:
        self.ddp_wrappers: dict[str, DistributedDataParallel] = {}  # by prefix
        modules = list(self._walk(root, ""))
        self.modules = [module for _, module in modules]  # the bare root first
        self.units = fsdp2.Units(list(root.modules()))
        self.weights: dict[str, Getter] = {}
        self.buffers: dict[str, Getter] = {}
        self.keys: list[str] = []  # of both, in the order of a state_dict
        # Buffers that their module sizes when it loads, as quantization's observers do.
        self.placeholders: set[str] = set()
        for prefix, module in modules:
            self._add(name, prefix, module)
        self.sharded = [get for get in self.weights.values() if is_sharded(get())]

    def _walk(self, module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        *around, bare = wrappers.layers(module)
        for wrapper in around:
            if isinstance(wrapper, DistributedDataParallel):
                self.ddp_wrappers[prefix] = wrapper
        yield prefix, bare
        for key, child in list(bare._modules.items()):
            if child is not None:
                yield from self._walk(child, f"{prefix}{key}.")

    def _add(self, name: str, prefix: str, module: nn.Module) -> None:
        weights = {key: p for key, p in list(module._parameters.items()) if p is not None}
        wrappers.refuse_unsupported(name, module, list(weights.values()))
        for key in weights:
            own: Any = functools.partial(module._parameters.get, key)
            self.weights[prefix + key] = self.units.getter(module, key) or own
            self.keys.append(prefix + key)
        for key, buffer in list(module._buffers.items()):
            if buffer is not None and key not in module._non_persistent_buffers_set:
                own = functools.partial(module._buffers.get, key)
                (self.weights if is_sharded(buffer) else self.buffers)[prefix + key] = own
                self.keys.append(prefix + key)
                loads_itself = type(module)._load_from_state_dict is not _PLAIN_LOAD
                if loads_itself and not torch.nn.parameter.is_lazy(buffer) and buffer.numel() <= 1:
                    self.placeholders.add(prefix + key)
