"""The state of torchmetrics' objects, which a state dict lacks unless it is persistent."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from torchmetrics import Metric

from shardkeep._compat.internals import require

State = dict[str, dict[str, Any]]

_WRAPPERS = "module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"
_BESIDE_STATES = "_update_count", "_num_vals_seen", "min_val", "max_val"  # the last, of wrappers


class Metrics:
    """Those within some modules."""

    def __init__(self) -> None:
        require("Lightning's metrics")
        self.by_name: dict[str, Any] = {}
        self._copies: dict[str, tuple[list[Any], dict[str, Any]]] = {}  # with what each is of

    def find(self, roots: Mapping[Any, Any]) -> None:
        """Too slow for every step. It passes over any root that is no module."""
        self.by_name = {
            ".".join(part for part in name.split(".") if part not in _WRAPPERS): one
            for prefix, root in roots.items()
            if isinstance(root, nn.Module)
            for name, one in root.named_modules(prefix=str(prefix))
            if isinstance(one, Metric)
        }

    def read(self) -> State:
        """Shares nothing that changes later. One that has had no update is not copied again."""
        for name, metric in self.by_name.items():
            live = dict(_attributes_of(metric))
            earlier = self._copies.get(name, ([], {}))[0]
            if list(map(id, earlier)) != list(map(id, live.values())):
                copies = {key: _copy(one) for key, one in live.items()}
                self._copies[name] = [*live.values()], {"form": _form_of(metric), "state": copies}
        return {name: self._copies[name][1] for name in self.by_name}

    def restore(self, saved: State) -> None:
        """One that the script has since defined otherwise starts afresh."""
        for name, metric in self.by_name.items():
            if saved.get(name, {}).get("form") != _form_of(metric):
                continue
            for key, one in saved[name]["state"].items():
                device = "cpu" if metric.compute_on_cpu and type(one) is list else metric.device
                moved = functools.partial(torch.Tensor.to, device=device, copy=True)
                setattr(metric, key, tree_map_only(torch.Tensor, moved, one))
            metric._computed = None

    def reset(self, names: list[str]) -> None:
        for name in self.by_name.keys() & names:
            self.by_name[name].reset()


def _attributes_of(metric: Any) -> Iterator[tuple[str, Any]]:
    keys = (*metric._defaults, *_BESIDE_STATES)
    return ((key, getattr(metric, key)) for key in keys if hasattr(metric, key))


def _copy(value: Any) -> Any:
    """An update changes a tensor in place, and only appends to a list."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return list(value) if type(value) is list else value


def _form_of(metric: Any) -> str:
    shapes = {key: [*getattr(one, "shape", ())] for key, one in metric._defaults.items()}
    return f"{type(metric).__name__}{shapes}"
