"""Models that from_pretrained(distributed_config=...) has sharded as it loaded them."""

import functools
import weakref
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardkeep._engines.engine import Engine
from shardkeep._engines.weights import Weight

# During a forward, a module may have the shards of these in their place.
_dtensors: weakref.WeakKeyDictionary[nn.Module, dict[str, DTensor]] = weakref.WeakKeyDictionary()


class Transformers(Engine):
    packages = ("transformers.distributed", "transformers.integrations.tensor_parallel")
    attributes = (
        "_device_mesh",
        "_fsdp_size",
        "_is_distributed_loading",
        "_mesh_manager",
        "_pp_forward_wrapped",
        "_pp_stage",
        "_tp_size",
    )
    distributed_type = "local"
    is_sharded = False
    hides_weights = False

    @classmethod
    def find(cls, name: str, modules: list[nn.Module]) -> "Transformers | None":
        forwards = (vars(one).get("forward") for one in modules)
        homes = (getattr(one, "__globals__", {}).get("__name__", "") for one in forwards)
        has_mesh = any(vars(one).get("_device_mesh") is not None for one in modules)
        is_sharded = has_mesh or any(home.startswith(cls.packages) for home in homes)
        return cls(name, modules) if is_sharded else None

    def weight(self, module: nn.Module, name: str, parameter: torch.Tensor | None) -> Weight | None:
        get = functools.partial(
            _at_rest, module._parameters, _dtensors.setdefault(module, {}), name
        )
        return Weight(get) if isinstance(get(), DTensor) else None

    def adapt_copy(self, module: Any) -> None:
        """An expert-parallel module counts only its rank's experts."""
        if vars(module).get("_is_expert_parallel"):
            module._is_expert_parallel = False
            module.num_experts = len(next(filter(torch.is_tensor, module._parameters.values())))


def _at_rest(parameters: dict[str, Any], known: dict[str, DTensor], name: str) -> torch.Tensor:
    now: torch.Tensor = parameters[name]
    if isinstance(now, DTensor):
        known[name] = now
    elif name in known and known[name]._local_tensor.data_ptr() == now.data_ptr():
        return known[name]
    return now
