"""How one parameter's optimizer state is spread over the ranks."""

from collections import Counter
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from shardkeep import _tree
from shardkeep._core import subclasses
from shardkeep._core.description import Description, check_storable
from shardkeep._core.offer import Offer, Stored
from shardkeep._engines import declared, dtensor
from shardkeep._engines.pieces import Piece, Stepped
from shardkeep._ffi.abi import Flag, Spread
from shardkeep._tracked.optimizers import flat_state
from shardkeep._tree.leaves import name_in_torch
from shardkeep.errors import MismatchError, RefusedError


def can_be_cut(optimizer: torch.optim.Optimizer, stepped: list[Stepped], states: list[Any]) -> bool:
    """Whether the state can be loaded on another layout."""
    pairs = list(zip(stepped, states, strict=True))
    # bitsandbytes leaves small shards' state wide, so a rank cannot tell from its own.
    is_narrow = getattr(getattr(optimizer, "args", None), "optim_bits", None) == 8
    # Adafactor takes a flat tensor for a vector, and keeps other state than for its weights.
    if type(optimizer).__name__ == "Adafactor" and any(one.slots for one in stepped):
        return False
    if is_narrow and any(one.slots or dtensor.is_cut(one.tensor) for one in stepped):
        return False
    if any(_is_quantized_on_some_ranks(optimizer, one.tensor) for one in stepped):
        return False
    return all(
        flat_state.is_elementwise(one, state) if one.slots else _is_elementwise(one.tensor, state)
        for one, state in pairs
    )


def _is_quantized_on_some_ranks(optimizer: torch.optim.Optimizer, parameter: torch.Tensor) -> bool:
    """torchao quantizes a shard's state only if that has whole blocks, and enough of them."""
    if not (isinstance(parameter, DTensor) and type(optimizer).__module__.startswith("torchao.")):
        return False
    block = getattr(optimizer, "block_size", 0)
    sizes = set(filter(None, dtensor.sizes_of_shards(parameter))) if block else set()
    return len({size >= 4096 and size % block == 0 for size in sizes}) > 1


def adapt(
    optimizer: torch.optim.Optimizer, stepped: Stepped, state: dict[str, Any], saved_as: str | None
) -> bool:
    """Gives stored state the types that torch's and DeepSpeed's own optimizers need.

    `saved_as` is the dtype that the weight had. Returns whether precision was lost.
    """
    package, step = type(optimizer).__module__, state.get("step")
    # Accelerate swaps torch's Adam for DeepSpeed's, which counts steps in an int.
    if package.startswith("deepspeed.ops.") and isinstance(step, torch.Tensor):
        state["step"] = int(step)
    elif package.startswith("torch.optim.") and type(optimizer).__name__ != "SparseAdam":
        state.update({"step": torch.tensor(float(step))} if isinstance(step, int) else {})
    if stepped.tensor.is_cuda:
        _move_to_gpu(optimizer, stepped.tensor, state)
    dtype = stepped.dtype
    if name_in_torch(dtype) == saved_as or not package.startswith(
        ("torch.optim.", "deepspeed.ops.")
    ):
        return False
    others = {
        key: value
        for key, value in state.items()
        if isinstance(value, torch.Tensor) and value.dim() > 0 and value.is_floating_point()
        if not subclasses.is_subclass(dtensor.local_of(value))
        if value.dtype != dtype and dtype.is_floating_point
    }
    state.update({key: value.to(dtype) for key, value in others.items()})
    # Of the two 16-bit types, each rounds the other.
    size = dtype.itemsize
    return any(size <= 2 or value.element_size() > size for value in others.values())


def _move_to_gpu(
    optimizer: torch.optim.Optimizer, stepped: torch.Tensor, state: dict[str, Any]
) -> None:
    """As load_state_dict() does, which leaves a count of steps unless a kernel reads it."""
    groups = optimizer.param_groups  # which ZeRO stage 3 leaves empty between steps
    group = next((g for g in groups if any(p is stepped for p in g["params"])), groups[0])
    for key, value in state.items():
        if key != "step" or group.get("fused") or group.get("capturable"):
            state[key] = tree_map_only(torch.Tensor, lambda one: one.to(stepped.device), value)


def _is_elementwise(parameter: torch.Tensor, state: Any) -> bool:
    """Whether each plain tensor beside a sharded parameter has a number for each of its elements.

    Narrow ones are quantized, and mean nothing without scales that are by block or by shard.
    """
    if not dtensor.is_cut(parameter):
        return True
    tensors = list(_tree.tensors_in(state))
    for local in filter(subclasses.is_subclass, dtensor.locals_of(tensors)):
        if not subclasses.can_be_cut(Piece(local, dtensor.shard_of("", parameter))):
            return False
    return not any(map(dtensor.is_partial, tensors)) and all(
        tensor.shape == dtensor.local_of(parameter).shape
        and tensor.is_floating_point()
        and tensor.element_size() >= 2
        for tensor in tensors
        if tensor.dim() > 0 and not isinstance(tensor, DTensor)
    )


def add_dtensor(
    description: Description, name: str, tensor: DTensor, like: torch.Tensor | None
) -> dict[str, Any]:
    """Returns what its node should note."""
    if dtensor.is_partial(tensor):
        description.add_tensor(name, dtensor.local_of(tensor), Spread.PRIVATE)
        return dtensor.describe_partial(tensor)
    if description.flags & Flag.BOUND_TO_LAYOUT and like is not None and like.shape == tensor.shape:
        description.add_tensor(name, dtensor.local_of(tensor), Spread.PRIVATE)
        return {"own_shard": True} | _tree.form_of(tensor, like)
    if like is not None and declared.is_declared(like):
        if tensor.dim() > 0 and tensor.shape != like.shape:
            raise RefusedError(
                f"{name} has another shape than its weight, which is both declared and a DTensor, "
                "so its place in the whole is unknown. Use an elementwise optimizer"
            )
        declared.pass_on(declared.declaration_of(like), tensor)
    description.add_tensor(name, tensor, Spread.LOCAL)
    return {"sharded_dims": dtensor.sharded_dims(tensor)} | _tree.form_of(tensor, like)


def suffix_of(times: Counter[str], name: str) -> str:
    """Tells a rank's further parameters of one name from its first."""
    times[name] += 1
    return f"@{times[name]}" if times[name] > 1 else ""


def add_beside_shard(
    description: Description,
    name: str,
    parameter: torch.Tensor,
    state: Any,
    context: _tree.Context,
    suffix: str,
) -> None:
    """Scalars are local: most count steps, but one may be of this shard alone."""

    def sink(tensor_name: str, tensor: torch.Tensor) -> dict[str, Any] | None:
        if isinstance(tensor, DTensor):
            return add_dtensor(description, tensor_name, tensor, parameter)
        if tensor.dim() == 0:
            spread = Spread.PRIVATE if suffix else Spread.LOCAL
            description.add_tensor(tensor_name + suffix, tensor, spread)
            return None
        if description.flags & Flag.BOUND_TO_LAYOUT:
            description.add_tensor(tensor_name + suffix, tensor, Spread.PRIVATE)
            return _tree.form_of(tensor)
        description.add_piece(tensor_name, Piece(tensor, dtensor.shard_of(name, parameter)))
        return {"plain_shard": True}

    description.add_value(
        name, _tree.encode(state, name, sink, context, description.instances), Spread.LOCAL
    )


def place_plain(
    offer: Offer, destination: Description, parameter: torch.Tensor, node: Any, live: Any
) -> dict[str, torch.Tensor] | None:
    """The usual state, in a fraction of a Placer's time: plain tensors beside a plain weight.

    For any other it gives None, and has added nothing.
    """
    if not (
        type(node) is dict
        and type(parameter) is torch.nn.Parameter
        and parameter.is_contiguous()
        and not (offer.aliases or declared.is_declared(parameter))
    ):
        return None
    found = []
    for key, item in node.items():
        is_tensor = type(item) is dict and len(item) == 1 and key[:1] != "$"
        stored = offer.tensors.get(name := item.get("$tensor", "")) if is_tensor else None
        if stored is None or stored.outline:
            return None
        found.append((key, name, stored))
    state, own = {}, live if isinstance(live, dict) else {}
    for key, name, stored in found:
        tensor = own.get(key)
        if not (type(tensor) is torch.Tensor and stored.can_fill(tensor)):
            follows = stored.shape and stored.shape == parameter.shape
            tensor = (
                torch.empty_like(parameter, dtype=stored.dtype) if follows else stored.allocate()
            )
            check_storable(name, tensor)
        destination.add_plain(name, tensor)
        state[key] = tensor
    return state


class Placer:
    """Finds the memory for a parameter's stored state, reusing what the optimizer has."""

    def __init__(
        self, offer: Offer, destination: Description, parameter: torch.Tensor, suffix: str = ""
    ) -> None:
        self._offer = offer
        self._destination = destination
        self._suffix = suffix
        if torch.nn.parameter.is_lazy(parameter):
            parameter = torch.empty(())
        is_cut = dtensor.is_cut(parameter)
        self._shard = dtensor.shard_of("a parameter", parameter) if is_cut else None
        self._parameter = parameter if isinstance(parameter, DTensor) else parameter.detach()

    def __call__(self, name: str, node: dict[str, Any], stored: Stored, live: Any) -> torch.Tensor:
        parameter, is_bound = self._parameter, Flag.BOUND_TO_LAYOUT in self._offer.flags
        if self._suffix and (own := self._offer.find(name + self._suffix)):
            name, stored = name + self._suffix, own
        if node.keys() & {"placements", "own_shard"} and isinstance(parameter, DTensor):
            term = stored.allocate(parameter)
            self._destination.add_tensor(name, term)
            if "own_shard" in node:
                return self._like_parameter(term)
            return dtensor.as_partial(term, parameter.device_mesh, node)
        piece = Piece(dtensor.local_of(parameter), self._shard)
        follows_parameter = stored.shape == piece.shape and len(stored.shape) > 0
        is_own = "sharded_dims" not in node and (not stored.shape or is_bound)
        is_quantized = stored.outline or subclasses.is_subclass(piece.local)
        if follows_parameter and is_quantized and not (self._shard and is_own):
            return self._place_beside_subclass(name, stored, piece)
        shard = None
        if not (isinstance(parameter, DTensor) or self._shard):
            like = parameter if follows_parameter else None
        elif is_own:
            like = None
        elif not follows_parameter:
            like = self._other_dtensor(name, node, stored, parameter)
        elif node.get("plain_shard") or type(live) is torch.Tensor or piece.local is parameter:
            like, shard = piece
        else:
            like = parameter

        if type(live) is torch.Tensor and not _has_strides(live, node, like):
            live = None
        if like is None:
            tensor = live if stored.fits(live) and type(live) is torch.Tensor else stored.allocate()
        elif Stored(stored.dtype, tuple(like.shape)).fits(live) and type(live) is type(like):
            tensor = live
        else:
            may_be_padded = self._shard and self._shard.boxes
            tensor = (torch.zeros_like if may_be_padded else torch.empty_like)(
                like, dtype=stored.dtype
            )
        if like is parameter and isinstance(like, DTensor):
            declared.pass_on(declared.declaration_of(like), tensor)
            if self._shard and dtensor.are_cut_alike(tensor, like):
                self._destination.add_piece(name, Piece(dtensor.local_of(tensor), self._shard))
                return tensor
        self._destination.add_piece(
            name, Piece(tensor, shard) if shard else dtensor.piece_of(name, tensor)
        )
        return tensor

    def _place_beside_subclass(self, name: str, stored: Stored, piece: Piece) -> torch.Tensor:
        """Either the state or its weight is quantized."""
        local, shard = piece
        if not stored.outline:
            tensor = torch.zeros(local.shape, dtype=stored.dtype, device=local.device)
        elif shard and local.numel() == 0:
            return self._like_parameter(local.new_zeros(local.shape))
        elif shard:
            tensor = subclasses.make_part(name, stored.outline, stored.leaves, piece)
        else:
            tensor = stored.allocate(local)
        self._destination.add_piece(name, Piece(tensor, shard))
        return self._like_parameter(tensor)

    def _like_parameter(self, local: torch.Tensor) -> torch.Tensor:
        parameter = self._parameter
        if not isinstance(parameter, DTensor):
            return local
        return dtensor.around(local, parameter.device_mesh, parameter.placements, parameter)

    @staticmethod
    def _other_dtensor(
        name: str, node: dict[str, Any], stored: Stored, parameter: torch.Tensor
    ) -> torch.Tensor:
        dims = node.get("sharded_dims")
        if (
            dims is None
            or not isinstance(parameter, DTensor)
            or len(dims) != parameter.device_mesh.ndim
        ):
            raise MismatchError(
                f"{name} is {list(stored.shape)} and its parameter {list(parameter.shape)}: state "
                "that is not elementwise cannot be cut into this layout's shards. Resume on the "
                "layout that saved it, or leave the optimizer out with load(only=[...])"
            )
        return dtensor.empty_on_mesh_of(parameter, stored.shape, stored.dtype, dims)


def _has_strides(tensor: torch.Tensor, node: dict[str, Any], like: torch.Tensor | None) -> bool:
    if "strides" in node:
        return bool(list(tensor.stride()) == node["strides"])
    return _tree.has_usual_strides(tensor, like)
