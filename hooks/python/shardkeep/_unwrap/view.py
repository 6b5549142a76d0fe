"""What `unwrap_model` gives for a sharded model.

A view shares its attributes with the live module, since scripts switch adapters, modes and hooks
through it and expect training to follow. Its parameters are the engine's too. Only what needs whole
weights runs on a copy.
"""

import functools
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import nn

from shardkeep._engines import fsdp1, wrappers
from shardkeep._tracked.models.by_module import ByModule
from shardkeep._tracked.models.write_back import writing_back
from shardkeep._unwrap.model import WholeModel
from shardkeep._unwrap.orders import try_to_order


class Views:
    """One model's views, one for each module."""

    def __init__(self, whole: WholeModel, keeps_autocast: bool, owner: object) -> None:
        self._owner = owner  # whose keeper stays open for as long as it lives
        self.whole = whole
        self.keeps_autocast = keeps_autocast
        self._views: ByModule[Any] = ByModule()

    def of(self, module: nn.Module) -> Any:
        bare = wrappers.layers(module)[-1]
        if bare not in self._views:
            view: Any = object.__new__(_view_class(wrappers.bare_class(bare)))
            object.__setattr__(view, "__dict__", vars(bare))
            object.__setattr__(view, "_viewed", (self, module, bare))
            self._views[bare] = view
        return self._views[bare]


def bare_module(module: nn.Module) -> nn.Module:
    """Returns the live module within any wrappers, or behind what `Integration.unwrap` gave.

    Args:
        module: Any module.

    Example:
        assert bare_module(DistributedDataParallel(model)) is model
    """
    return wrappers.layers(_unviewed(wrappers.layers(module)[-1]))[-1]


def _unviewed(value: Any) -> Any:
    """A view's module as its parent has it, or a method of that."""
    if isinstance(value, types.MethodType) and _View in type(value.__self__).__mro__:
        bare = value.__self__._viewed[2]  # type: ignore[attr-defined]
        route = getattr(value.__func__, "routes", None)
        return getattr(bare, route) if route else types.MethodType(value.__func__, bare)
    return value._viewed[1] if _View in type(value).__mro__ else value


class _View:
    """Goes before the bare class. Its properties hide the live module's own attributes."""

    __slots__ = ()
    _viewed: tuple[Views, nn.Module, nn.Module]  # with the module as its parent has it, and bare

    @property
    def _modules(self) -> MutableMapping[str, Any]:
        views, _, bare = self._viewed
        return _Children(views, bare)

    @property
    def _parameters(self) -> Mapping[str, Any]:
        views, _, bare = self._viewed
        private, structure = views.whole.private, views.whole.tracked.structure
        if not private or bare not in structure.own_weights:
            return bare._parameters
        keys = {
            n: structure.first_keys[w.identity()] for n, w in structure.own_weights[bare].items()
        }
        is_private = all(key in private for key in keys.values() or structure.first_keys.values())
        return (
            {name: private[key] for name, key in keys.items()} if is_private else bare._parameters
        )

    def __getattr__(self, name: str) -> Any:
        views, _, bare = self._viewed
        if name in bare._modules:
            return self._modules[name]
        if views.whole.private and name in self._parameters:
            return self._parameters[name]
        try:
            return super().__getattr__(name)  # type: ignore[misc]
        except AttributeError:
            return getattr(bare, name)  # such as FSDP2's own methods

    def __setattr__(self, name: str, value: Any) -> None:
        # What is read from a view and put back, as PEFT does with layers, must not stay a view.
        setattr(self._viewed[2], name, _unviewed(value))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _runner(self, "__call__")(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        views, _, bare = self._viewed
        return views.whole.for_saving(bare).state_dict(*args, **kwargs)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        views, _, bare = self._viewed
        return views.whole.load_state_dict(bare, state_dict, strict)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        views, _, bare = self._viewed
        views.whole.convert(bare, fn, functools.partial(type(bare)._apply, bare, fn))
        return self

    def __deepcopy__(self, memo: object) -> nn.Module:
        return _private_copy(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _private_copy(self).__reduce_ex__(protocol)


def _runner(view: _View, method: str) -> Any:
    """Gradients reach the shards only through the live module, which all ranks must then enter."""
    views, outer, bare = view._viewed
    if torch.is_grad_enabled() and views.whole.find_callers("the forward").are_all:
        if bare is not views.whole.tracked.structure.modules[0]:
            return getattr(outer, method)
        return getattr(next(filter(fsdp1.is_idle, wrappers.layers(outer)), bare), method)
    return _on_a_copy(view, method)


def _on_a_copy(view: _View, method: str) -> Any:
    """A forward may leave something for the script or for the next one, as a cache does."""
    views, _, bare = view._viewed
    stands_in = method != "generate"
    copy = views.whole.for_running(bare, stands_in=stands_in)
    run = _method_of(views, copy.root, method)
    return writing_back(copy)(run) if stands_in and not views.whole.is_edited else run


def _method_of(views: Views, copy: nn.Module, method: str) -> Any:
    structure = views.whole.tracked.structure
    if not views.keeps_autocast:
        return views.whole.guarded(getattr(without_autocast(copy), method))
    # The engine would cast the weights and the inputs.
    dtype = next(filter(None, (engine.compute_dtype() for engine in structure.engines)), None)
    run = views.whole.guarded(getattr(copy, method))
    if dtype not in (torch.float16, torch.bfloat16):
        return run
    device = "cuda" if any(weight.is_cuda for weight in copy.parameters()) else "cpu"
    return torch.autocast(device, dtype)(run)


def _private_copy(view: _View) -> nn.Module:
    views, _, bare = view._viewed
    copy = views.whole.private_copy(bare)
    return copy if views.keeps_autocast else without_autocast(copy)


def without_autocast(module: nn.Module) -> nn.Module:
    """Takes Accelerate's mixed-precision wrapper off a copy's forward."""
    state = vars(module)
    if original := state.pop("_original_forward", None):
        function = getattr(original, "__func__", None)
        state["forward"] = types.MethodType(function, module) if function else original
        if function is type(module).forward:
            del state["forward"]
    return module


def _forward(view: _View, *args: Any, **kwargs: Any) -> Any:
    return _runner(view, "forward")(*args, **kwargs)


def _generate(view: _View, *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("synced_gpus", None)
    return _on_a_copy(view, "generate")(*args, **kwargs)


def _save_pretrained(view: _View, *args: Any, **kwargs: Any) -> Any:
    views, _, bare = view._viewed
    if try_to_order(bare, args, kwargs):
        return None
    # It may be given the weights, and then reads none.
    return views.whole.for_saving(bare, defer_all=True).save_pretrained(*args, **kwargs)  # type: ignore[operator]


def _merge_and_unload(view: _View, *args: Any, **kwargs: Any) -> Any:
    return _private_copy(view).merge_and_unload(*args, **kwargs)  # type: ignore[operator]


_ON_A_COPY: dict[str, Callable[..., Any]] = {
    "forward": _forward,
    "generate": _generate,
    "save_pretrained": _save_pretrained,
    "merge_and_unload": _merge_and_unload,
}


def _routed(name: str, original: Any) -> property:
    """Callers read these methods' signatures, to learn what a model takes."""
    route = functools.wraps(original)(lambda *args, **kwargs: _ON_A_COPY[name](*args, **kwargs))
    route.routes = name  # type: ignore[attr-defined]
    return property(lambda view: types.MethodType(route, view))


@functools.cache
def _view_class(kind: Any) -> type:
    """Passes for the bare class, in what scripts ask of `type(unwrap_model(model))` too."""

    class Meta(type(kind)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, kind)

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return kind(*args, **kwargs)

        def __getattribute__(cls, name: str) -> Any:
            return getattr(kind, name) if name in _ON_A_COPY else super().__getattribute__(name)

    members = {
        name: _routed(name, getattr(kind, name)) for name in _ON_A_COPY if hasattr(kind, name)
    }
    return Meta(
        kind.__name__,
        (_View, kind),
        {
            "__slots__": ("_viewed",),
            "__class__": property(lambda _: kind),
            "__module__": kind.__module__,
            "__qualname__": kind.__qualname__,
            "__doc__": kind.__doc__,
            **members,
        },
    )


class _Children(MutableMapping[str, Any]):
    def __init__(self, views: Views, parent: nn.Module) -> None:
        self._views = views
        self._live = parent._modules

    def __getitem__(self, name: str) -> Any:
        child = self._live[name]
        return None if child is None else self._views.of(child)

    def __setitem__(self, name: str, child: Any) -> None:
        self._live[name] = _unviewed(child)

    def __delitem__(self, name: str) -> None:
        del self._live[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._live)

    def __len__(self) -> int:
        return len(self._live)
