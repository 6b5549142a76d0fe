"""Stages that `torch.distributed.pipelining.pipeline` has traced.

Tracing makes a persistent buffer of every constant, and numbers a module that is called twice.
"""

import re
import weakref
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import fx, nn

from shardkeep._compat.internals import known_internals
from shardkeep._core.names import list_some
from shardkeep.errors import RefusedError

NOTE = "@traced"
_LATER_CALL = re.compile(r"@\d+(?=\.|$)")

# For a stage's module, the pipeline that it is of. Each rank has traced all of it.
_pipelines: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


def note(stage: Any) -> None:
    if is_traced(stage.submod) and hasattr(stage, "pipe_info"):
        with known_internals("pipelines"):
            _pipelines[stage.submod] = weakref.ref(stage.pipe_info.graph.owning_module)


def is_traced(module: nn.Module) -> bool:
    return isinstance(module, fx.GraphModule)


def untraced(key: str) -> str:
    return _LATER_CALL.sub("", key)


def constants_of(modules: Mapping[str, nn.Module]) -> list[str]:
    """The keys that only a trace of these modules has."""
    return [
        prefix + key
        for prefix, module in modules.items()
        for key, value in (*vars(module).items(), *module._buffers.items())
        if torch.is_tensor(value)
        and (key not in module._buffers or key in module._non_persistent_buffers_set)
    ]


def is_literal(name: str) -> bool:
    """Whether tracing has made it of a `torch.tensor(...)` in a forward."""
    return bool(re.search(r"[./]lifted_tensor_\d+$", name))


def refuse_unused_weights(name: str, part: Any) -> None:
    """A weight that is tied to one of a later stage leaves such a copy, which is never trained."""
    graphs = ((one, one.graph) for one in part.modules() if hasattr(one, "graph"))
    used = {
        id(attrgetter(node.target)(one))
        for one, graph in graphs
        for node in graph.find_nodes(op="get_attr")
    }
    if unused := [key for key, one in part.named_parameters() if id(one) not in used]:
        raise RefusedError(
            f"tracing has left {list_some(unused)} in a stage of '{name}' that does not use it, as "
            "it does with tied weights. Delete it there before you make the optimizer, and name "
            "the tie with stage(..., tied=...)"
        )


def join(part: nn.Module, state: Mapping[str, torch.Tensor]) -> nn.Module | None:
    """The whole pipeline, with no values yet. None if no stage was built of that part."""
    pipeline = _pipelines[part]() if part in _pipelines else None
    return None if pipeline is None else _Joined(pipeline, state)


class _Joined(nn.Module):
    """Has the whole model's keys, and runs the stages' graphs in turn."""

    def __init__(self, pipeline: Any, state: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._graphs: dict[str, Any] = {
            path: getattr(one, "graph", None) for path, one in pipeline.named_modules()
        }
        trained = pipeline.named_parameters(remove_duplicate=False)
        parameters = {_key_of(path): one for path, one in trained}
        for key, tensor in state.items():
            *path, last = key.split(".")
            owner: Any = self
            for name in path:
                owner = owner._modules.setdefault(name, nn.Module())
            empty = torch.empty_like(tensor, device="meta")
            if key in parameters:
                owner.register_parameter(last, nn.Parameter(empty, parameters[key].requires_grad))
            else:
                owner.register_buffer(last, empty)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = [node.target for node in self._graphs[""].find_nodes(op="placeholder")]
        result = _Run(self, "").run(*args, *(kwargs[name] for name in inputs[len(args) :]))
        return result[0] if len(result) == 1 else result


class _Run(fx.Interpreter):
    def __init__(self, joined: _Joined, path: str) -> None:
        super().__init__(joined, graph=joined._graphs[path])
        self._joined, self._prefix = joined, path and path + "."

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        return _Run(self._joined, self._prefix + target).run(*args)

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        path = self._prefix + target
        if path in self._joined._graphs:  # a block under no_grad() or autocast()
            return _Run(self._joined, path).run
        return self.fetch_attr(_key_of(path))


def _key_of(path: str) -> str:
    """Without its stage."""
    return untraced(path.partition(".")[2])
