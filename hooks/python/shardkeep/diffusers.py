"""diffusers' EMAModel, for sharded models too. See docs/accelerate.md."""

import copy
import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from diffusers import training_utils
from torch import nn

from shardkeep._engines.pieces import Shard
from shardkeep._error import Error
from shardkeep._frameworks.average import Target, TrackedAverage, identify, locate
from shardkeep._keeper import Keeper
from shardkeep._tracked.base import SelfTracking, Tracked
from shardkeep._whole.model import WholeModel

__all__ = ["EMAModel"]

Parameters = Iterable[torch.Tensor]
_Stock: Any = training_utils.EMAModel


class EMAModel(training_utils.EMAModel, SelfTracking):
    """From its first step on a sharded model, each rank averages only the pieces that it holds.

    All ranks call `step` and `load_state_dict`. Any rank may call the rest.
    """

    shadow_params: list[torch.Tensor]
    optimization_step: int
    temp_stored_params: list[torch.Tensor] | None
    _targets: list[Target] | None = None  # once it is sharded
    _keeper: Keeper
    _name: str
    _stored_targets: list[Target] | None = None
    _written_by_all = False
    _is_unsharded = False  # known from its first step, so that later ones need not look
    _identities: list[int]  # of the parameters that it was given

    @functools.wraps(_Stock.__init__)  # type: ignore[misc]
    def __init__(self, parameters: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(parameters, nn.Module):
            self._identities = list(map(id, parameters.parameters()))
            super().__init__(parameters, *args, **kwargs)
            return
        parameters = list(parameters)
        self._identities = list(map(id, parameters))
        found = locate(parameters)
        pieces = [target.piece().local for target in found[1]] if found else parameters
        super().__init__(pieces, *args, **kwargs)
        if found:
            self._adopt(*found)

    def step(self, parameters: Any) -> None:
        given = list(parameters.parameters() if isinstance(parameters, nn.Module) else parameters)
        if self._targets is None and not self._is_unsharded:
            found, self._identities = locate(given), list(map(id, given))
            self._is_unsharded = found is None
            if found:
                self.shadow_params = _cut(self.shadow_params, found[1])
                self._adopt(*found)
        if self._targets is None:
            super().step(given)
            return
        self.optimization_step += 1
        self.cur_decay_value = self.get_decay(self.optimization_step)
        for shadow, target in zip(self.shadow_params, self._targets, strict=True):
            if target.weight.tensor().requires_grad:
                shadow.sub_((1 - self.cur_decay_value) * (shadow - target.piece().local))
            else:
                shadow.copy_(target.piece().local)

    def copy_to(self, parameters: Parameters) -> None:
        """On only some ranks, it changes what their unwrapped model gives, and not the shards."""
        given = list(parameters)
        found = locate(given)
        if found is None:
            _Stock.copy_to(self._whole(), given)
            return
        targets = found[1]
        self._written_by_all = targets[0].whole.call_roll("EMAModel.copy_to()").are_all
        if not self._written_by_all:
            shadows = self._whole().shadow_params
            _check_shapes(shadows, targets)
            for whole, tensors in _by_model(shadows, targets).items():
                whole.show(tensors)
        elif targets == self._targets:
            _write(self.shadow_params, targets)
        else:
            _write(_cut(self._whole().shadow_params, targets), targets)

    def store(self, parameters: Parameters) -> None:
        given = list(parameters)
        found = locate(given)
        self._stored_targets, self._written_by_all = found and found[1], False
        super().store([target.piece().local for target in found[1]] if found else given)

    def restore(self, parameters: Parameters) -> None:
        targets, stored = self._stored_targets, self.temp_stored_params
        if targets is None or stored is None:
            super().restore(parameters)
            return
        if self._written_by_all:
            # One rank may have yet to gather what all have copied.
            if dist.is_initialized():
                dist.barrier()
            _write(stored, targets)
        for target in targets:
            target.whole.forget()
        self._stored_targets = self.temp_stored_params = None

    def state_dict(self) -> dict[str, Any]:
        """With whole tensors."""
        state: dict[str, Any] = _Stock.state_dict(self._whole())
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes whole tensors."""
        if self._targets is not None and state_dict.get("shadow_params") is not None:
            state_dict = state_dict | {
                "shadow_params": _cut(state_dict["shadow_params"], self._targets)
            }
        super().load_state_dict(state_dict)

    def save_pretrained(self, path: str) -> None:
        _Stock.save_pretrained(self._whole(), path)

    def _whole(self) -> "EMAModel":
        if self._targets is None:
            return self
        whole = copy.copy(self)
        whole._targets = None
        whole.shadow_params = self._keeper.state_dict(self._name)["shadow_params"]
        return whole

    def _adopt(self, keeper: Keeper, targets: list[Target]) -> None:
        count = sum(name.startswith("@ema") for name in keeper._registry.objects)
        # The keeper holds this, and is closed when the script no longer holds the keeper.
        self._keeper, self._name, self._targets = weakref.proxy(keeper), f"@ema{count}", targets
        self._shards = [target.piece().shard for target in targets]
        keeper._tracking.track({self._name: self})

    def _tracked_as(self, name: str) -> Tracked:
        def read() -> tuple[dict[str, Any], list[Shard | None]]:
            whole: list[Shard | None] = [None] * len(self.shadow_params)
            return _Stock.state_dict(self), whole if self._targets is None else self._shards

        def write(state: dict[str, Any]) -> None:
            self.shadow_params = state.pop("shadow_params")
            self.__dict__.update(state)

        known: tuple[list[int], list[Target] | None] = [], None

        def targets() -> list[Target] | None:
            nonlocal known
            if self._targets is None and (known[0] is not self._identities or known[1] is None):
                shapes = [shadow.shape for shadow in self.shadow_params]
                known = self._identities, identify(shapes, self._identities)
            return self._targets or known[1]

        return TrackedAverage(name, read, write, targets)


def _check_shapes(shadows: list[torch.Tensor], targets: list[Target]) -> None:
    if len(shadows) != len(targets):
        raise Error(f"the EMAModel has {len(shadows)} weights, but is given {len(targets)}")
    for shadow, target in zip(shadows, targets, strict=True):
        if shadow.shape != target.piece().shape:
            raise Error(
                f"the EMAModel pairs weights by position, and has one of {list(shadow.shape)} in "
                f"the place of {target.key}, which is {list(target.piece().shape)}"
            )


def _cut(shadows: list[torch.Tensor], targets: list[Target]) -> list[torch.Tensor]:
    _check_shapes(shadows, targets)
    pairs = zip(shadows, map(Target.piece, targets), strict=True)
    return [piece.cut(whole.detach()).to(piece.local.device, copy=True) for whole, piece in pairs]


def _by_model(
    tensors: list[torch.Tensor], targets: list[Target]
) -> dict[WholeModel, dict[str, torch.Tensor]]:
    by_model: dict[WholeModel, dict[str, torch.Tensor]] = {}
    for tensor, target in zip(tensors, targets, strict=True):
        by_model.setdefault(target.whole, {})[target.key] = tensor
    return by_model


def _write(pieces: list[torch.Tensor], targets: list[Target]) -> None:
    for whole, tensors in _by_model(pieces, targets).items():
        whole.write(tensors)
