"""A dict whose keys are modules. The hash of some, such as torchmetrics', changes in training."""

from collections.abc import Iterator, MutableMapping
from typing import TypeVar

from torch import nn

Value = TypeVar("Value")


class ByModule(MutableMapping[nn.Module, Value]):
    def __init__(self) -> None:
        self._pairs: dict[int, tuple[nn.Module, Value]] = {}

    def __getitem__(self, module: nn.Module) -> Value:
        return self._pairs[id(module)][1]

    def __setitem__(self, module: nn.Module, value: Value) -> None:
        self._pairs[id(module)] = module, value

    def __delitem__(self, module: nn.Module) -> None:
        del self._pairs[id(module)]

    def __iter__(self) -> Iterator[nn.Module]:
        return (module for module, _ in self._pairs.values())

    def __len__(self) -> int:
        return len(self._pairs)
