"""diffusers' EMAModel, for sharded models too."""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from diffusers import training_utils
from torch import nn

from shardkeep._compat import versions
from shardkeep.extend import Averages, ShardedWeights

__all__ = ["EMAModel"]

Parameters = Iterable[torch.Tensor]
_Stock: Any = training_utils.EMAModel


class EMAModel(training_utils.EMAModel):
    """diffusers' EMAModel, with the same arguments, for sharded models too.

    From its first step on a sharded model, each rank averages only the pieces that it holds. All
    ranks call `step` and `load_state_dict`. Any rank may call the rest.

    Example:
        ema = EMAModel(unet.parameters())
        accelerator.register_for_checkpointing(ema)
        ema.step(unet.parameters())
    """

    shadow_params: list[torch.Tensor]
    optimization_step: int
    temp_stored_params: list[torch.Tensor] | None
    _weights: ShardedWeights | None = None  # once it is sharded
    _gather: Callable[[], dict[str, Any]]
    _stored_weights: ShardedWeights | None = None
    _written_by_all = False
    _is_unsharded = False  # known from its first step, so that later ones need not look
    _identities: list[int]  # of the parameters that it was given

    @functools.wraps(_Stock.__init__)  # type: ignore[misc]
    def __init__(self, parameters: Any, *args: Any, **kwargs: Any) -> None:
        versions.check("diffusers")
        if isinstance(parameters, nn.Module):
            self._identities = list(map(id, parameters.parameters()))
            super().__init__(parameters, *args, **kwargs)
            return
        parameters = list(parameters)
        self._identities = list(map(id, parameters))
        weights = ShardedWeights.find(parameters)
        super().__init__(weights.pieces() if weights else parameters, *args, **kwargs)
        if weights:
            self._adopt(weights)

    def step(self, parameters: Any) -> None:
        """Updates the average from the model's parameters. On all ranks, with no collective.

        Args:
            parameters: The model's parameters, in the order that the average was made with.

        Example:
            optimizer.step()
            ema.step(unet.parameters())
        """
        given = list(parameters.parameters() if isinstance(parameters, nn.Module) else parameters)
        if self._weights is None and not self._is_unsharded:
            found, self._identities = ShardedWeights.find(given), list(map(id, given))
            self._is_unsharded = found is None
            if found:
                self.shadow_params = found.cut(self.shadow_params)
                self._adopt(found)
        if (weights := self._weights) is None:
            super().step(given)
            return
        self.optimization_step += 1
        self.cur_decay_value = self.get_decay(self.optimization_step)
        triples = zip(self.shadow_params, weights.pieces(), weights.are_trainable(), strict=True)
        for shadow, piece, is_trainable in triples:
            if is_trainable:
                shadow.sub_((1 - self.cur_decay_value) * (shadow - piece))
            else:
                shadow.copy_(piece)

    def copy_to(self, parameters: Parameters) -> None:
        """Gives the model the averaged weights, from any rank or all.

        If only some ranks call it, it changes what their unwrapped model gives, and not the shards.

        Args:
            parameters: The model's parameters, in the order that the average was made with.

        Example:
            ema.copy_to(unet.parameters())
        """
        given = list(parameters)
        weights = ShardedWeights.find(given)
        if weights is None:
            _Stock.copy_to(self._whole(), given)
            return
        self._written_by_all = weights.callers("EMAModel.copy_to()").are_all
        if not self._written_by_all:
            weights.show(self._whole().shadow_params)
        elif weights == self._weights:
            weights.write(self.shadow_params)
        else:
            weights.write(weights.cut(self._whole().shadow_params))

    def store(self, parameters: Parameters) -> None:
        """Remembers the model's weights for `restore`, on any rank.

        Args:
            parameters: The model's parameters, in the order that the average was made with.

        Example:
            ema.store(unet.parameters())
            ema.copy_to(unet.parameters())
        """
        given = list(parameters)
        weights = self._stored_weights = ShardedWeights.find(given)
        self._written_by_all = False
        super().store(weights.pieces() if weights else given)

    def restore(self, parameters: Parameters) -> None:
        """Undoes `copy_to`. If all ranks called that, all must call this.

        Args:
            parameters: The model's parameters, in the order that the average was made with.

        Example:
            validate(accelerator.unwrap_model(unet))
            ema.restore(unet.parameters())
        """
        weights, stored = self._stored_weights, self.temp_stored_params
        if weights is None or stored is None:
            super().restore(parameters)
            return
        if self._written_by_all:
            # One rank may have yet to gather what all have copied.
            if dist.is_initialized():
                dist.barrier()
            weights.write(stored)
        weights.show(None)
        self._stored_weights = self.temp_stored_params = None

    def state_dict(self) -> dict[str, Any]:
        """Gives the average with whole tensors, from any rank or all.

        Example:
            averages = ema.state_dict()["shadow_params"]
        """
        state: dict[str, Any] = _Stock.state_dict(self._whole())
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes an average with whole tensors. On all ranks.

        Args:
            state_dict: What `state_dict` gave, on any layout.

        Example:
            ema.load_state_dict(EMAModel.from_pretrained("ema", UNet2DModel).state_dict())
        """
        if self._weights and state_dict.get("shadow_params") is not None:
            pieces = self._weights.cut(state_dict["shadow_params"])
            state_dict = state_dict | {"shadow_params": pieces}
        super().load_state_dict(state_dict)

    def save_pretrained(self, path: str) -> None:
        """Writes the whole average as a model's folder, from any rank.

        Args:
            path: The folder.

        Example:
            ema.save_pretrained("unet_ema")
        """
        _Stock.save_pretrained(self._whole(), path)

    def __shardkeep__(self) -> Averages:
        return Averages(
            functools.partial(_Stock.state_dict, self),
            self.__dict__.update,
            lambda: self._weights or self._identities,
        )

    def _whole(self) -> "EMAModel":
        if self._weights is None:
            return self
        whole = copy.copy(self)
        whole._weights, whole.shadow_params = None, self._gather()["shadow_params"]
        return whole

    def _adopt(self, weights: ShardedWeights) -> None:
        self._weights = weights
        self._gather = weights.gatherer(self.__shardkeep__())
