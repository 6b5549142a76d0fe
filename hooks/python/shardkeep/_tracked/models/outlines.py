"""The modules of a split model, joined again on one rank.

Each rank sends its own, pickled and without weights. That happens only between the ranks of one
job, as with torch's gather_object(), and no file ever has them.
"""

import functools
import io
import pickle
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from shardkeep._compat import process_group
from shardkeep._core.description import Description
from shardkeep._tracked.models.skeleton import Skeleton, placeholder
from shardkeep._tracked.models.structure import ModelStructure
from shardkeep.errors import RefusedError

PATTERN = "@outline*"  # by which a gather asks for them

Tensors = dict[str, torch.Tensor]


def add_to(description: Description, structure: ModelStructure) -> None:
    copies = Skeleton(
        structure, structure.modules[0], functools.partial(placeholder, structure)
    ).copies
    twins = {prefix: copies[live] for prefix, live in structure.by_prefix.items()}
    modules = {structure.path_of(prefix[:-1]): twin for prefix, twin in twins.items()}
    file = io.BytesIO()
    try:
        _Pickler(file).dump((structure.stage._index, modules))
    except (AttributeError, TypeError, pickle.PicklingError) as error:
        raise _refusal(description.name, f"a stage's modules cannot be pickled ({error})") from None
    name = f"{description.name}/@outline/{process_group.rank_and_ranks()[0]}/{id(structure)}"
    description.add_tensor(name, torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8))


def join(name: str, outlines: Tensors, weights: Tensors) -> nn.Module:
    """`outlines` are in the order of the ranks, and of each one's stages."""
    places: dict[str, int] = {}
    stages = []
    for key, text in outlines.items():
        rank = key.split("/")[2]
        places[rank] = places.get(rank, -1) + 1
        index, modules = _Unpickler(io.BytesIO(text.numpy().tobytes())).load()
        stages.append((places[rank] if index is None else index, modules))
    candidates: dict[str, list[nn.Module]] = {}
    for _, modules in sorted(stages, key=lambda stage: stage[0]):
        for path, module in modules.items():
            candidates.setdefault(path, []).append(module)
    roots = candidates.get("", [])
    if len(set(map(type, roots))) != 1 or isinstance(roots[0], torch.fx.GraphModule):
        raise _refusal(name, "its stages are not parts of one class")
    root = _link(candidates)
    own = dict(root.named_parameters(remove_duplicate=False))
    if (
        not {key: one.shape for key, one in own.items()}.items()
        <= {key: one.shape for key, one in weights.items()}.items()
        or weights.keys() - root.state_dict().keys()
    ):
        raise _refusal(name, "its modules have other weights than the whole model")
    return fill(root, weights)


def fill(model: nn.Module, weights: Tensors) -> nn.Module:
    """Gives it these very tensors. Those that are one stay one parameter."""
    parameters: dict[int, nn.Parameter] = {}
    state = dict(weights)
    for key, old in model.named_parameters(remove_duplicate=False):
        new = nn.Parameter(weights[key], old.requires_grad and weights[key].is_floating_point())
        state[key] = parameters.setdefault(id(weights[key]), new)
    model.load_state_dict(state, strict=False, assign=True)
    return model


def _link(candidates: dict[str, list[nn.Module]]) -> nn.Module:
    """Other stages may have an identity where one has the module."""
    chosen = {
        path: max(some, key=lambda one: (bool(one.state_dict()), not isinstance(one, nn.Identity)))
        for path, some in candidates.items()
    }
    # A stage that has set the others' modules to None knows their order.
    slots = {path: list(one._modules) for path, one in chosen.items()}
    for path, module in chosen.items():
        vars(module)["_modules"] = dict.fromkeys(k for k in slots[path] if not k.isdigit())
    for path, module in chosen.items():
        parent, _, key = path.rpartition(".")
        if path and parent in chosen:
            chosen[parent]._modules[key] = module
    for module in chosen.values():
        if all(map(str.isdigit, module._modules)):
            vars(module)["_modules"] = dict(
                sorted(module._modules.items(), key=lambda x: int(x[0]))
            )
    return chosen[""]


def _refusal(name: str, why: str) -> RefusedError:
    return RefusedError(
        f"'{name}' cannot be made whole on one rank, since {why}. Build the whole model, and load "
        "into it what state_dict() gathers"
    )


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        """The ranks run one script, so each has even a class that a function has defined."""
        is_module = isinstance(value, type) and issubclass(value, nn.Module)
        return (
            (value.__module__, value.__qualname__)
            if is_module and "<" in value.__qualname__
            else None
        )

    def reducer_override(self, value: Any) -> Any:
        is_on_gpu = isinstance(value, torch.Tensor) and value.is_cuda
        return value.cpu().__reduce_ex__(pickle.DEFAULT_PROTOCOL) if is_on_gpu else NotImplemented


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: Any) -> type:
        found = [
            one for one in _classes_below(nn.Module) if (one.__module__, one.__qualname__) == name
        ]
        if not found:
            raise RefusedError(f"another stage has a {name[1]}; define that class on all ranks")
        return found[-1]


def _classes_below(kind: Any) -> Iterator[type]:
    for one in kind.__subclasses__():
        yield one
        yield from _classes_below(one)
