"""What PEFT's AdaLoRA learns as it trains, and keeps outside its state_dict()."""

from typing import Any

from torch import nn

NAME = "@adalora"
_SCORES = ("ipt", "exp_avg_ipt", "exp_avg_unc")


class RankAllocators:
    """Has the state_dict() protocol."""

    def __init__(self, models: dict[str, list[nn.Module]]) -> None:
        """Takes all modules of each model, by its name."""
        self._allocators: dict[str, Any] = {
            name: module.rankallocator
            for name, modules in models.items()
            for module in modules
            if "rankallocator" in vars(module)
        }

    def __bool__(self) -> bool:
        return bool(self._allocators)

    def state_dict(self) -> dict[str, Any]:
        return {
            name: {key: getattr(one, key) for key in _SCORES}
            | {"rank_pattern": one.peft_config.rank_pattern}
            for name, one in self._allocators.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in state.keys() & self._allocators.keys():
            allocator = self._allocators[name]
            allocator.peft_config.rank_pattern = state[name]["rank_pattern"]
            for key in _SCORES:
                setattr(allocator, key, state[name][key])
