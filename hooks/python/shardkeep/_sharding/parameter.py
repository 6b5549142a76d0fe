import torch
import torch.distributed as dist
from torch import nn

from shardkeep._compat import heap
from shardkeep._engines.own import Owner, OwnWeight, own_weight
from shardkeep._engines.pieces import Piece, Shard, Slot
from shardkeep._ffi import sharding_abi
from shardkeep._sharding.lender import Lender
from shardkeep._sharding.outline import Entry
from shardkeep.errors import RefusedError

# glibc keeps the pages of freed tensors, and does not reuse them for the next aligned one.
_LARGE_BYTES = 1 << 18


class ShardedParameter:
    """The script's parameter becomes the master, so an optimizer that has it already keeps working.

    While its unit runs, another one with the whole weight takes its place in the modules.
    """

    def __init__(
        self,
        owner: Owner,
        index: int,
        entry: Entry,
        placement: sharding_abi.Placement,
        lender: Lender,
    ) -> None:
        self.name, self.master = entry.name, entry.parameter
        self._places = list(dict.fromkeys(entry.places))
        self._placement, self._lender = placement, lender
        self.unit: int = placement.unit
        self._shape = shape = entry.shape
        slot = Slot(id(self.master), shape, 0, placement.masters.count, _shard_of(placement, shape))
        self._own_shape = _own_shape(placement, shape)
        self._own = self._own_part(placement.masters)
        self.is_filled = not self.master.is_meta
        if self.is_filled:
            self._own.copy_(
                Piece(self._own, slot.shard).cut(_as_on_rank_0(self.master, lender.device))
            )
            self.master.data, self.master.grad = self._own, None
            if self._own.nbytes >= _LARGE_BYTES:
                heap.trim()
        else:
            torch.utils.swap_tensors(
                self.master, nn.Parameter(self._own, self.master.requires_grad)
            )

        self.is_trainable = self.master.requires_grad
        with lender.placing(placement.weights) as weights:
            # One for each place of a tied weight, or autograd holds two gradients and their sum.
            self.wholes = [
                nn.Parameter(lender.view(placement.weights).view(shape).data, self.is_trainable)
                for _ in self._places
            ]
            weights.guard([*self.wholes])
        self._is_master = (
            placement.is_whole and placement.weights.buffer == placement.masters.buffer
        )
        self._shown_version = 0
        self._awaited = len(self.wholes)
        self.weight = OwnWeight(owner, index, self.master, slot)
        for parameter in (self.master, *self.wholes):
            parameter._shardkeep_weight = self.weight  # type: ignore[attr-defined]

    def show_whole(self) -> None:
        for (module, key), whole in zip(self._places, self.wholes, strict=True):
            module._parameters[key] = whole
        self._shown_version = self._version()

    def has_changed_copy(self) -> bool:
        """Since the whole weight was shown."""
        return not self._is_master and self._version() != self._shown_version

    def show_master(self) -> None:
        for module, key in self._places:
            module._parameters[key] = self.master

    def follow_script(self) -> None:
        """Takes in what the script has done to its parameter since the last forward."""
        master = self.master
        # Copying new data in would destroy the old, which a script that swaps means to put back.
        if master.dtype != self._own.dtype or master.data_ptr() != self._own.data_ptr():
            raise RefusedError(
                f"{self.name} was cast or replaced after shard(); cast before that call, and give "
                "it new values with copy_()"
            )
        if len(master._post_accumulate_grad_hooks or ()) > self.is_trainable:
            raise RefusedError(
                f"{self.name} has a hook that follows accumulation, but its gradient is complete "
                "only after the backward; do that work there"
            )
        if master.requires_grad != self.wholes[0].requires_grad:
            if not self.is_trainable:
                raise RefusedError(
                    f"{self.name} was frozen at shard(); freeze it only after that call"
                )
            for whole in self.wholes:
                whole.requires_grad_(master.requires_grad)

    def begin_backward(self) -> None:
        self._awaited = len(self.wholes)
        # A gradient that the script has not cleared lies where this backward will write.
        grad, span = self.master.grad, self._placement.master_gradients
        if self.is_trainable and grad is not None and self._lender.has(span, grad):
            self.master.grad = grad.clone()

    def take_gradient(self, whole: torch.Tensor, adds: bool) -> bool:
        """Returns whether all places have had theirs."""
        grad, whole.grad = whole.grad, None
        assert grad is not None
        for hook in list((self.master._backward_hooks or {}).values()):
            grad = grad if (changed := hook(grad)) is None else changed
        target = self._lender.view(self._placement.gradients).view(self._shape)
        share = 1 / self._placement.averaged_ranks
        if adds:
            target.add_(grad, alpha=share)
        elif grad.dtype == target.dtype and not grad.is_sparse:
            torch.mul(grad.detach(), share, out=target)
        else:
            target.zero_().add_(grad, alpha=share)
        self._awaited -= 1
        return self._awaited <= 0

    def publish_gradient(self) -> None:
        mean = self._own_part(self._placement.master_gradients)
        if self.master.grad is None:
            self.master.grad = mean
        else:
            self.master.grad.add_(mean)

    def _own_part(self, span: sharding_abi.Span) -> torch.Tensor:
        return self._lender.view(span).view(self._own_shape).data

    def _version(self) -> int:
        return sum(whole._version for whole in self.wholes)


def _shard_of(placement: sharding_abi.Placement, shape: tuple[int, ...]) -> Shard | None:
    differ = bool(placement.flags & sharding_abi.PLACEMENT_REPLICAS_DIFFER)
    if placement.is_whole and not differ:
        return None
    return Shard(
        shape,
        (0,) * len(shape) if placement.flags & sharding_abi.PLACEMENT_KEEPS_SHAPE else None,
        placement.flat_begin,
        placement.replica,
        max(placement.replicas, 1),
        finds_replicas=placement.replicas > 1 and not differ,
        replicas_differ=differ,
    )


def _own_shape(placement: sharding_abi.Placement, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Another owner's weight keeps its number of dimensions, by which scripts choose groups."""
    if not placement.flags & sharding_abi.PLACEMENT_KEEPS_SHAPE:
        return (placement.masters.count,)
    return shape if placement.masters.count == placement.weights.count else (0, *shape[1:])


def _as_on_rank_0(parameter: torch.Tensor, device: torch.device) -> torch.Tensor:
    whole = parameter.detach().to(device).contiguous()
    weight = own_weight(parameter)
    if weight is None or weight.slot.shard is None:
        if dist.is_initialized():
            dist.broadcast(whole.view(-1).view(torch.uint8), 0)
        return whole
    # An earlier call has sharded it. Bytes add up exactly, where all but one are zero.
    whole = whole.new_zeros(weight.slot.shape)
    if weight.slot.shard.replica == 0:
        weight.piece("").cut(whole).copy_(parameter.detach())
    dist.all_reduce(whole.view(-1).view(torch.uint8))
    return whole
