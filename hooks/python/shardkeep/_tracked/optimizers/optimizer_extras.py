"""What an optimizer has besides its groups and each parameter's state.

That is what `state` has under other keys, and whatever its own state_dict() gives on top.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardkeep import _tree
from shardkeep._core.description import Description
from shardkeep._core.offer import Offer, Stored
from shardkeep._engines import dtensor
from shardkeep._engines.wrappers import optimizers_within
from shardkeep._ffi.abi import Flag, Spread
from shardkeep._tracked.models.extras import read_state_dict
from shardkeep._tracked.optimizers.optimizer_layout import Layout
from shardkeep._tracked.optimizers.optimizer_state import Placer, add_dtensor
from shardkeep._tracked.optimizers.split_groups import name_of_part
from shardkeep._tracked.trees import Reader, add_tree
from shardkeep.errors import MismatchError

KEY = "@extra"
_WHOLE = "@whole"  # stands for a state_dict() that is no dict
_USUAL = ("state", "param_groups")

Extras = dict[str, Any]  # "state" and "extra", unless they are empty


def read(optimizer: Optimizer) -> Extras:
    state = list(optimizer.state.items())
    other = {key: one for key, one in state if not isinstance(key, torch.Tensor)}
    own = read_state_dict("", optimizer) if _saves_by_itself(optimizer) else {}
    own = own if isinstance(own, dict) else {_WHOLE: own}
    if own and _repeats_state(optimizer, own):
        own = {key: own[key] for key in own if key not in _USUAL}
    return {key: part for key, part in (("state", other), ("extra", own)) if part}


def has_hidden_state(extras: Extras) -> bool:
    """Whether it may keep state for its parameters where their names do not tell which."""
    own = extras.get("extra", {})
    nested = (key in (*_USUAL, _WHOLE) or _is_state_dict(one) for key, one in own.items())
    return any(nested) or any(map(_may_follow_a_weight, _tree.tensors_in(extras)))


def describe(description: Description, extras: Extras, layout: Layout, is_sharded: bool) -> None:
    """If it is sharded then on every rank, and a rank gets back what it has unlike the others."""
    name = f"{description.name}/{KEY}{_place_of(description.flags & Flag.BOUND_TO_LAYOUT, layout)}"
    if not is_sharded:
        return add_tree(description, name, extras, Spread.REPLICATED, layout.context)
    spread = Spread.PRIVATE if description.flags & Flag.BOUND_TO_LAYOUT else Spread.LOCAL

    def sink(tensor_name: str, tensor: torch.Tensor) -> dict[str, Any]:
        if isinstance(tensor, DTensor):
            return add_dtensor(description, tensor_name, tensor, None)
        description.add_tensor(tensor_name, tensor, spread)
        return _tree.form_of(tensor) | {"plain": True}

    return description.add_value(
        name, _tree.encode(extras, name, sink, layout.context, description.instances), spread
    )


def depends_on_shards(extras: Extras, layout: Layout) -> bool:
    """Whether a rank has tensors that mean something only with its shards of the weights."""
    sharded = (one.tensor for one in layout.stepped if dtensor.is_sharded(one.tensor))
    shapes = {dtensor.local_of(one).shape for one in sharded}
    return any(
        dtensor.is_partial(one) or (type(one) is not DTensor and one.shape in shapes)
        for one in _tree.tensors_in(extras)
    )


def prepare_load(
    offer: Offer,
    reader: Reader,
    destination: Description,
    optimizer: Optimizer,
    layout: Layout,
    is_cut: bool,
) -> Callable[[], Extras]:
    """`is_cut` says that the optimizer steps only some of the weights, or flat parts of them."""
    name = f"{offer.name}/{KEY}{_place_of(offer.flags & Flag.BOUND_TO_LAYOUT, layout)}"
    if name not in offer.values:
        return dict
    weights = layout.whole_tensors()
    cut = {slot.shape for one in layout.stepped for slot in one.slots}
    cut = cut | {tuple(one.shape) for one in weights} if is_cut else set()

    def place(name: str, node: dict[str, Any], stored: Stored, _: object) -> torch.Tensor:
        is_whole = stored.shape in cut and Flag.BOUND_TO_LAYOUT not in offer.flags
        if is_whole and _may_follow_a_weight(stored):
            raise MismatchError(
                f"{name} is state that the optimizer keeps in a way of its own, so it cannot be "
                "cut into this layout's shards. Resume on the layout that saved it, or leave the "
                "optimizer out with load(only=[...])"
            )
        like = _find_like(weights, node, stored)
        if like is None or node.get("plain") or not isinstance(like, DTensor):
            tensor = stored.allocate(like)
            destination.add_tensor(name, tensor)
            return tensor
        return Placer(offer, destination, like)(name, node, stored, None)

    return reader.prepare(name, read(optimizer), layout.context, place)


def _place_of(is_bound: int, layout: Layout) -> str:
    """A rank may have several optimizers under one name."""
    return name_of_part("", layout) if is_bound and layout.is_split else ""


def _find_like(
    weights: list[torch.Tensor], node: dict[str, Any], stored: Stored
) -> torch.Tensor | None:
    """The weight that a tensor is cut like, as far as its shape and its own cut tell."""
    alike = [one for one in weights if one.shape == stored.shape]
    if not node.keys() & {"sharded_dims", "placements"}:
        return next(iter(alike), None)
    cut = [one for one in alike if isinstance(one, DTensor)]
    cut = [one for one in cut if dtensor.sharded_dims(one) == node.get("sharded_dims")]
    return next(iter(cut + alike + [one for one in weights if isinstance(one, DTensor)]), None)


def load(optimizer: Optimizer, extras: Extras, is_flat: bool) -> bool:
    """Runs its own loading code on the state that is in place. False if there is none to run."""
    own = extras.get("extra", {})
    if not own and (is_flat or not _loads_by_itself(optimizer)):
        return False
    with contextlib.ExitStack() as stack:
        for one in (optimizer, *optimizers_within(optimizer)):
            stack.enter_context(_keeping_containers(vars(one)))
        whole = own[_WHOLE] if _WHOLE in own else read_state_dict("", optimizer) | own
        optimizer.load_state_dict(whole)
    return True


@contextlib.contextmanager
def _keeping_containers(attributes: dict[str, Any]) -> Iterator[None]:
    """torch's load makes new ones, which a wrapper that shared the old ones would not see."""
    state, groups = attributes.get("state"), attributes.get("param_groups")
    members = list(groups or ())
    yield
    if isinstance(state, dict):
        attributes["state"] = _refill(state, attributes["state"])
    if isinstance(groups, list) and len(members) == len(attributes["param_groups"]):
        groups[:] = list(map(_refill, members, attributes["param_groups"]))
        attributes["param_groups"] = groups


def _refill(old: dict[Any, Any], new: dict[Any, Any]) -> dict[Any, Any]:
    if old is not new:
        old.clear()
        old.update(new)
    return old


def _saves_by_itself(optimizer: Optimizer) -> bool:
    overrides = getattr(optimizer.state_dict, "__func__", None) is not Optimizer.state_dict
    has_hooks = bool(getattr(optimizer, "_optimizer_state_dict_post_hooks", None))
    # ZeRO stage 3 empties the groups between steps, and state_dict() then fails.
    return (overrides or has_hooks) and any(group["params"] for group in optimizer.param_groups)


def _loads_by_itself(optimizer: Optimizer) -> bool:
    overrides = (
        getattr(optimizer.load_state_dict, "__func__", None) is not Optimizer.load_state_dict
    )
    hooks = (f"_optimizer_load_state_dict_{when}_hooks" for when in ("pre", "post"))
    return overrides or any(getattr(optimizer, name, None) for name in hooks)


def _may_follow_a_weight(tensor: torch.Tensor | Stored) -> bool:
    """As counts and the states of generators do not."""
    return tensor.dtype.is_floating_point and math.prod(tensor.shape) > 1


def _is_state_dict(value: object) -> bool:
    return isinstance(value, dict) and all(key in value for key in _USUAL)


def _repeats_state(optimizer: Optimizer, own: dict[str, Any]) -> bool:
    """Whether the usual two members have just what the optimizer's attributes have."""
    if not _is_state_dict(own) or not isinstance(own["state"], dict):
        return False
    given, kept = (
        Counter(map(id, _tree.leaves_in(one))) for one in (own["state"], optimizer.state)
    )
    return given == kept
