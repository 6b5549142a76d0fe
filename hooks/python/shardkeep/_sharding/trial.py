"""Tries on small weights whether an optimizer can step one rank's share of them."""

import contextlib
import copy
import functools
import inspect
import logging
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from itertools import chain, islice, repeat, starmap
from typing import Any

import torch
from torch.optim import Optimizer

from shardkeep._engines.own import own_weight
from shardkeep._engines.wrappers import optimizers_within
from shardkeep._tracked.random_streams import ProcessStreams
from shardkeep._tree import leaves_in
from shardkeep.errors import RefusedError

logger = logging.getLogger("shardkeep")

_STEPS = 12  # RAdam and its kin begin as plain SGD
_MOST_GROUPS = 16
_SHAPES = {0: (), 1: (24,), 2: (12, 16), 3: (4, 6, 8), 4: (4, 4, 3, 3)}
# Some treat only large matrices as such. Its halves are whole blocks for those that quantize.
_LARGE_SHAPE = 128, 128
# Of the largest update, by whether weights have owners. Those do just what one process does.
_TOLERANCES = {False: 1e-3, True: 1e-5}
_SHARES = {
    False: ("a flat slice of each weight", "element by element"),
    True: ("only some of the weights", "weight by weight"),
}

Groups = list[dict[str, Any]]
Weights = list[list[torch.Tensor]]  # by group


def refuse_unless_it_can_step(optimizer: Optimizer, *, by_owners: bool) -> None:
    """A share is a flat slice of each weight, or `by_owners` some of the weights."""
    name = type(optimizer).__name__
    by_kind = {_kind_of(one): one for one in reversed(optimizer.param_groups) if one["params"]}
    groups = [*reversed(by_kind.values())][:_MOST_GROUPS]
    with _leaving_no_trace(groups[0]["params"][0].device):
        try:
            trial, whole, again = _try_whole(optimizer, groups, by_owners)
        except Exception as error:
            # Version 0.1 took these, and those that work element by element must go on working.
            return logger.warning(
                "%s could not be tried on small weights (%r). It gets %s, so its results are "
                "wrong unless it works %s. If it does not, use the strategy ddp",
                *(name, error, *_SHARES[by_owners]),
            )
        # An optimizer that draws random numbers differs even from itself.
        limit = _TOLERANCES[by_owners] * whole.abs().max() + 3 * (whole - again).abs().max()
        with contextlib.suppress(Exception):
            if not ((trial.updates(2) - whole).abs() > limit).any():
                return None
    if by_owners:
        raise RefusedError(
            f"{name} steps each weight by what it finds in others, such as a norm over all, but "
            "this rank has only some; use the ddp strategy, or turn that off"
        )
    raise RefusedError(
        f"{name} does not work element by element, so it cannot step this rank's slices; use the "
        "zero strategy with split = 'parameters', or ddp"
    )


def _kind_of(group: dict[str, Any]) -> object:
    """Groups that differ only in rates, as with a decay by layer, are stepped alike."""
    options = [
        (key, bool(one) if isinstance(one, float) else one)
        for key, one in group.items()
        if isinstance(one, int | float | str | None) and "name" not in key
    ]
    return *options, *_small_shapes(group)


def _try_whole(
    optimizer: Optimizer, groups: Groups, by_owners: bool
) -> tuple["_Trial", torch.Tensor, torch.Tensor]:
    try:
        trial = _Trial(optimizer, groups, _construct, by_owners)
        return trial, trial.updates(1), trial.updates(1)
    except Exception:
        trial = _Trial(optimizer, groups, _clone, by_owners)
        return trial, trial.updates(1), trial.updates(1)


class _Trial:
    def __init__(
        self,
        optimizer: Optimizer,
        groups: Groups,
        make: Callable[[Optimizer, Groups, Weights], Any],
        by_owners: bool,
    ) -> None:
        self._by_owners = by_owners
        self._make = functools.partial(make, optimizer, groups)
        draws = torch.Generator().manual_seed(0)
        device = groups[0]["params"][0].device

        def draw(shape: tuple[int, ...]) -> torch.Tensor:
            """Its halves are of unlike sizes, as parts of a real weight are, and so are two."""
            values = torch.randn(shape, generator=draws, dtype=torch.float32, device="cpu")
            ramp = torch.linspace(0.2, 3, values.numel(), device="cpu").view(shape)
            size = 0.2 + torch.rand((), generator=draws, device="cpu") if by_owners else 1
            return (values * ramp * size).to(device, torch.float32)

        shapes = list(map(_small_shapes, groups))
        # Each owner needs a weight. Those of one shape may be stepped in a batch, and round apart.
        for some in shapes if by_owners else ():
            some += [(2 * shape[0], *shape[1:]) if shape else shape for shape in some]
        self._start, *self._gradients = (
            [list(map(draw, some)) for some in shapes] for _ in range(_STEPS + 1)
        )
        # Those that estimate their rate from all weights, as Prodigy does, need a steady slope.
        for gradients in self._gradients if by_owners else ():
            for weight, gradient in zip(chain(*self._start), chain(*gradients), strict=True):
                gradient += 2 * weight
        # As before a norm, where optimizers such as AdamP do otherwise.
        for weight, gradient in zip(chain(*self._start), chain(*self._gradients[0]), strict=True):
            if weight.dim() > 1:
                rows, own = weight.flatten(1), gradient.flatten(1)
                own -= rows * ((rows * own).sum(1) / rows.square().sum(1))[:, None]

    def updates(self, ranks: int) -> torch.Tensor:
        """Of all elements, in the same order for any number of ranks."""
        by_rank = [self._train(rank, ranks) for rank in range(ranks)]
        all_parts = [part.flatten() for parts in zip(*by_rank, strict=True) for part in parts]
        if not (updates := torch.cat(all_parts)).any():
            raise ValueError("it has moved none of them")
        return updates

    def _train(self, rank: int, ranks: int) -> list[torch.Tensor]:
        def part_of(index: int, whole: torch.Tensor) -> torch.Tensor:
            if not self._by_owners:
                return whole.flatten().tensor_split(ranks)[rank] if ranks > 1 else whole
            return whole if index % ranks == rank else whole.new_empty(0, *whole.shape[1:])

        def share(groups: Weights) -> list[torch.Tensor]:
            return [part.clone() for part in starmap(part_of, enumerate(chain(*groups)))]

        weights = list(map(torch.nn.Parameter, share(self._start)))
        left = iter(weights)
        optimizer = self._make([list(islice(left, len(some))) for some in self._start])
        getattr(optimizer, "train", bool)()  # as schedule-free ones need
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        needs_closure = closure is not None and closure.default is closure.empty
        for gradients in self._gradients:
            for weight, gradient in zip(weights, share(gradients), strict=True):
                weight.grad = None if self._by_owners and not weight.numel() else gradient
            optimizer.step(*[lambda: torch.ones(())] * needs_closure)
        return [now.detach() - then for now, then in zip(weights, share(self._start), strict=True)]


def _construct(original: Optimizer, groups: Groups, weights: Weights) -> Any:
    """A new one of the same class and options, so with any state that its constructor makes."""
    attributes = vars(original)
    known = {k.lstrip("_"): one for k, one in attributes.items()} | attributes | original.defaults
    first, *names = inspect.signature(type(original)).parameters
    arguments = {name: known[name] for name in names if name in known and name != "defaults"}
    if any(isinstance(one, Optimizer | torch.nn.Module) for one in leaves_in(arguments)):
        raise TypeError("it is made from a model or another optimizer")
    if isinstance(known.get(first), Optimizer):
        stepped = _construct(known[first], groups, weights)
    else:
        stepped = list(map(_small_group, groups, weights))
    made = type(original)(stepped, **copy.deepcopy(arguments))
    # It may keep an argument under any name.
    vars(made).update({k: one for k, one in attributes.items() if type(one) in (float, str)})
    return made


def _clone(original: Optimizer, groups: Groups, weights: Weights) -> Any:
    """A copy of it and of those within it, with no state, and no way to the real weights."""
    family = [original]
    for one in family:
        family += (inner for inner in optimizers_within(one) if inner not in family)
    small = {
        id(g["params"]): _small_group(g, some) for g, some in zip(groups, weights, strict=True)
    }
    memo: dict[int, Any] = {}
    for one in family:
        memo |= {id(one): object.__new__(type(one)), id(one.state): defaultdict(dict)}
        for group in one.param_groups:
            memo[id(group)] = small.get(id(group["params"])) or _small_group(group, [])
            memo[id(group["params"])] = memo[id(group)]["params"]
            stand_ins = chain(memo[id(group)]["params"], starmap(torch.nn.Parameter, repeat(())))
            memo |= dict(zip(map(id, group["params"]), stand_ins, strict=False))
    for one in family:
        # A scheduler puts a step() there that leads back to the original.
        own = {k: v for k, v in vars(one).items() if not callable(getattr(type(one), k, None))}
        own |= {key: OrderedDict() for key in own if key.endswith("_hooks")}
        memo |= {id(v): None for v in leaves_in(own) if isinstance(v, torch.nn.Module)}
        for key, value in own.items():
            with contextlib.suppress(TypeError):  # a lock or a file is shared
                own[key] = copy.deepcopy(value, memo)
        vars(memo[id(one)]).update(own)
    return memo[id(original)]


def _small_group(group: dict[str, Any], weights: list[torch.Tensor]) -> dict[str, Any]:
    options = copy.deepcopy({k: v for k, v in group.items() if k not in ("params", "param_names")})
    # A warm-up may begin at 0, and too small an update would be lost in rounding.
    rate = {"lr": max(float(group["lr"]), 0.01)} if group.get("lr") is not None else {}
    return options | rate | {"params": weights}


def _small_shapes(group: dict[str, Any]) -> list[tuple[int, ...]]:
    weights = ((own_weight(one), one) for one in group["params"])
    shapes = [weight.slot.shape if weight else one.shape for weight, one in weights]
    small = {_SHAPES[min(len(shape), max(_SHAPES))] for shape in shapes}
    has_large = any(len(shape) == 2 and min(shape) > min(_SHAPES[2]) for shape in shapes)
    return sorted(small) + [_LARGE_SHAPE] * has_large


@contextlib.contextmanager
def _leaving_no_trace(device: torch.device) -> Iterator[None]:
    streams = ProcessStreams(device if device.type == "cuda" else None)
    before = streams.state_dict()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        streams.load_state_dict(before)
