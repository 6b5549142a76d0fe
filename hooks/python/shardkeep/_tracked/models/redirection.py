"""Turns what points at a live module to that module's copy, and guards against the rest."""

import contextlib
import copy
import functools
import operator
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from shardkeep._engines import wrappers
from shardkeep._tracked.models.by_module import ByModule
from shardkeep.errors import RefusedError

_MOST_ITEMS = 16  # a longer container in a closure is data


class Redirection:
    """Libraries wrap a forward in something that holds the old one, bound to its module."""

    def __init__(self, copies: ByModule[nn.Module], containers: dict[int, Any]) -> None:
        self._copies = copies
        self._containers = containers  # the copies of the modules' own, by the originals' ids
        self._known: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> Any:
        """The very same value, if it leads to no live module."""
        if isinstance(value, nn.Module):
            return self._copies.get(wrappers.layers(value)[-1], value)
        if not callable(value) or isinstance(value, type):
            return value
        if id(value) not in self._known:
            self._known[id(value)] = value, value  # for one that holds itself
            self._known[id(value)] = value, self._of_callable(value)
        return self._known[id(value)][1]

    def _of_callable(self, value: Any) -> Any:
        if isinstance(value, types.MethodType):
            parts = value.__func__, value.__self__
            new = self(value.__func__), self._of_holder(value.__self__)
            return types.MethodType(*new) if _differ(new, parts) else value
        if isinstance(value, types.FunctionType):
            return self._of_function(value)
        if isinstance(value, weakref.ref):
            target = self.of_item(value())
            return value if target is value() else type(value)(target)
        if type(value) is functools.partial:
            held = value.func, value.args, value.keywords, vars(value)
            function, args, keywords, attributes = moved = tuple(map(self.of_item, held))
            if not _differ(moved, held):
                return value
            twin = functools.partial(function, *args, **keywords)
            vars(twin).update(attributes)
            return twin
        return self._of_holder(value, is_known=True)

    def _of_function(self, function: Any) -> Any:
        cells = tuple(map(self._of_cell, function.__closure__ or ()))
        held = function.__defaults__, function.__kwdefaults__
        defaults = tuple(map(self.of_item, held))
        if not _differ((*cells, *defaults), (*(function.__closure__ or ()), *held)):
            return function
        twin = types.FunctionType(function.__code__, function.__globals__, None, defaults[0], cells)
        self._known[id(function)] = function, twin
        functools.update_wrapper(twin, function)
        twin.__kwdefaults__ = defaults[1]
        del twin.__wrapped__  # type: ignore[attr-defined]
        vars(twin).update({key: self(one) for key, one in vars(function).items()})
        return twin

    def _of_cell(self, cell: types.CellType) -> types.CellType:
        if cell == types.CellType():  # is empty
            return cell
        new = self.of_item(cell.cell_contents)
        return cell if new is cell.cell_contents else types.CellType(new)

    def of_item(self, value: Any, depth: int = 3) -> Any:
        """As a call, but it also looks into containers."""
        if id(value) in self._containers:
            return self._containers[id(value)]
        if type(value) not in (tuple, list, dict) or not depth:
            return self(value)
        old = value.values() if isinstance(value, dict) else value
        if len(old) > _MOST_ITEMS and (
            old is not value or not isinstance(next(iter(old)), nn.Module)
        ):
            return value
        new = [self.of_item(one, depth - 1) for one in old]
        if not _differ(new, old):
            return value
        return dict(zip(value, new, strict=True)) if isinstance(value, dict) else type(value)(new)

    def _of_holder(self, holder: Any, *, is_known: bool = False) -> Any:
        """A small object around a forward. A larger one, such as a trainer, is shared."""
        if callable(holder) and not is_known:
            return self(holder)
        attributes = getattr(holder, "__dict__", None)
        moved = self.of_item(attributes)
        if moved is attributes:
            return holder
        try:
            twin = object.__new__(type(holder))
        except TypeError:  # it is written in C
            twin = copy.copy(holder)
        if twin is not holder:
            vars(twin).update(moved)
        return twin


def _differ(new: Any, old: Any) -> bool:
    return any(map(operator.is_not, new, old))


def guarded(function: Callable[..., Any], live: Collection[nn.Module]) -> Callable[..., Any]:
    """A copy's method that raises before it enters one of the live modules."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with _refusing(live):
            return function(*args, **kwargs)

    return run


@contextlib.contextmanager
def _refusing(live: Collection[nn.Module]) -> Iterator[None]:
    thread = threading.get_ident()

    # Global hooks run before a module's own, and so before an engine begins to gather.
    def refuse(module: nn.Module, _: object) -> None:
        if module in live and threading.get_ident() == thread:
            raise RefusedError(
                f"a private copy of the model was about to run the live {type(module).__name__}, "
                "whose weights are sharded. A replaced forward or a hook reaches it, as through a "
                "global variable; have that code use the module that it is given"
            )

    with register_module_forward_pre_hook(refuse):
        yield
