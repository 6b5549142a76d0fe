"""Infers an optimizer's fences and marks."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch

from shardkeep._compat.compiling import never_compiled
from shardkeep._compat.patching import patch
from shardkeep._engines.deepspeed import Stepper
from shardkeep._engines.wrappers import bare_optimizer, optimizers_within
from shardkeep._ffi import devices

_watchers: weakref.WeakSet["StepWatcher"] = weakref.WeakSet()


class StepWatcher:
    """Calls `fence(True)` before each attempted step, and `end_step()` after it."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        fence: Callable[[bool], None],
        end_step: Callable[[], None],
        is_lazy: bool = False,
    ) -> None:
        _install_patches()
        self.optimizer = optimizer
        self._fence = fence
        self._end_step = end_step
        self._owes_fence = False
        self._steps_seen = 0
        self._is_in_unknown_graph = False
        self._hooks = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
        ]
        self._is_in_step = False
        # A schedule-free optimizer moves the weights in these two.
        modes = ("train", "eval") if is_lazy else ()
        self._phases = [one for one in modes if callable(getattr(type(optimizer), one, None))]
        if inner := _find_inner(optimizer):
            self._watch_inner(inner)
        for name in self._phases:
            setattr(optimizer, name, functools.partial(self._run_phase, getattr(optimizer, name)))
        _watchers.add(self)

    def detach(self) -> None:
        _watchers.discard(self)
        for hook in self._hooks:
            hook.remove()
        for name in self._phases:
            vars(self.optimizer).pop(name, None)

    def attempt(self, step: Callable[[], Any]) -> Any:
        """Runs a step that may be skipped, in which case no hook fires."""
        seen = self._steps_seen
        result = step()
        if self._steps_seen == seen:
            self._fence(True)
            self._end_step()
        return result

    def replay(self, graph: Callable[[], Any]) -> Any:
        """Runs a CUDA graph that has the step in it."""
        self._fence(True)
        result = graph()
        self._end_step()
        return result

    def before_unknown_graph(self) -> None:
        """One that was captured before the keeper was made. It is taken to begin the step, if that
        can be captured and has never run outside a graph."""
        if not self._steps_seen and any(g.get("capturable") for g in self.optimizer.param_groups):
            self._fence(True)
            self._is_in_unknown_graph = True

    def end_unknown_graph(self) -> None:
        if self._is_in_unknown_graph:
            self._is_in_unknown_graph = False
            self._end_step()

    def _watch_inner(self, inner: torch.optim.Optimizer) -> None:
        """A script may drive the outer one by other methods, such as SAM's first_step()."""

        def before(*arguments: Any) -> Any:
            return None if self._is_in_step else self._before_step(*arguments)

        def after(*arguments: Any) -> None:
            return None if self._is_in_step else self._after_step(*arguments)

        self._hooks.append(inner.register_step_pre_hook(never_compiled(before)))
        self._hooks.append(inner.register_step_post_hook(never_compiled(after)))
        methods = inspect.getmembers(type(self.optimizer), inspect.isfunction)
        self._phases += [name for name, _ in methods if name.endswith("_step") and name[0] != "_"]

    def _run_phase(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (self._is_in_step or devices.is_capturing()):
            self._fence(False)  # it may move weights that a lazy save is copying
        return method(*args, **kwargs)

    @never_compiled
    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        self._is_in_step = optimizer is self.optimizer
        if devices.is_capturing():
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        self._owes_fence = callable(closure)
        self._fence(not self._owes_fence)
        if not self._owes_fence:
            return None

        # Until its closure has run, a peer waits for the caller's gradients with nothing changed.
        def fenced_closure() -> Any:
            loss = closure()
            self._pay_fence()
            return loss

        if len(args) > 1:
            return (args[0], fenced_closure, *args[2:]), kwargs
        return args, {**kwargs, "closure": fenced_closure}

    @never_compiled
    def _after_step(self, *_: Any) -> None:
        self._steps_seen += 1
        self._is_in_step = False
        if not devices.is_capturing():
            self._is_in_unknown_graph = False
            self._pay_fence()
            self._end_step()

    def _pay_fence(self) -> None:
        if self._owes_fence:
            self._owes_fence = False
            self._fence(True)


class EngineStepWatcher:
    """The same for DeepSpeed, whose engine makes the step."""

    def __init__(
        self, engine: Stepper, fence: Callable[[bool], None], end_step: Callable[[], None]
    ) -> None:
        self._engine = engine
        self._fence = fence
        self._end_step = end_step
        engine.around_step.append(self._around_step)

    def detach(self) -> None:
        self._engine.around_step.remove(self._around_step)

    def end_unknown_graph(self) -> None:
        """No graph can have the engine's step, which waits for the GPU."""

    def _around_step(self, step: Callable[[], Any]) -> Any:
        self._fence(True)
        result = step()
        self._end_step()
        return result


def _find_inner(outer: torch.optim.Optimizer) -> torch.optim.Optimizer | None:
    """The one optimizer within it that steps the same parameters."""

    def parameters(one: torch.optim.Optimizer) -> set[int]:
        return {id(parameter) for group in one.param_groups for parameter in group["params"]}

    hooked = (one for one in optimizers_within(outer) if hasattr(one, "_optimizer_step_pre_hooks"))
    inner = [one for one in hooked if parameters(one) == parameters(outer)]
    return inner[0] if len(inner) == 1 else None


def as_step_of(optimizer: torch.optim.Optimizer, graph: Callable[[], Any]) -> Callable[[], Any]:
    for watcher in list(_watchers):
        if watcher.optimizer is optimizer:
            graph = functools.partial(watcher.replay, graph)
    return graph


def before_unknown_graph() -> None:
    for watcher in list(_watchers):
        watcher.before_unknown_graph()


def _around_scaler_step(original: Any, scaler: Any, optimizer: Any, *args: Any, **kw: Any) -> Any:
    step = functools.partial(original, scaler, optimizer, *args, **kw)
    for watcher in list(_watchers):
        if watcher.optimizer is bare_optimizer(optimizer):
            step = functools.partial(watcher.attempt, step)
    return step()


@functools.cache
def _install_patches() -> None:
    patch("torch.amp:GradScaler.step", _around_scaler_step)
