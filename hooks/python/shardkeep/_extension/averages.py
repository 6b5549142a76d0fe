"""Copies of a model's weights that are cut as the weights are, such as a moving average."""

import functools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.fsdp import FlatParameter

from shardkeep import _tree
from shardkeep._core.description import Description
from shardkeep._core.handle import Callers
from shardkeep._core.offer import Offer, Stored
from shardkeep._engines.pieces import Piece, Shard
from shardkeep._engines.weights import Weight
from shardkeep._ffi.abi import Flag, Kind, Part, Spread
from shardkeep._runtime.lifetime import open_keepers
from shardkeep._tracked.base import Loading, Restoration, SelfTracking, Tracked
from shardkeep._tracked.export.layout import Folder, Layout
from shardkeep._tracked.export.libraries import tied_keys
from shardkeep._tracked.trees import Reader, whole_tree
from shardkeep._tree import Context
from shardkeep._unwrap.model import WholeModel
from shardkeep.errors import MismatchError, RefusedError
from shardkeep.keeper import Keeper


@dataclass(frozen=True)
class Target:
    """A weight that is averaged."""

    whole: WholeModel
    key: str

    @property
    def weight(self) -> Weight:
        return self.whole.tracked.structure.weights[self.key]

    def piece(self) -> Piece:
        local, shard = self.weight.piece(self.key)
        return Piece(local.detach(), shard)


class ShardedWeights:
    """The tracked weights behind some of a script's parameters, in order. `find` makes it.

    Two are equal if they have the same weights.

    Example:
        weights = ShardedWeights.find(model.parameters())
        averages = [piece.clone() for piece in weights.pieces()]
    """

    def __init__(self, keeper: Keeper, targets: list[Target]) -> None:
        # The keeper may hold this, and is closed when the script no longer holds the keeper.
        self._keeper: Keeper = weakref.proxy(keeper)
        self._targets = targets
        self._shards = [target.piece().shard for target in targets]

    @classmethod
    def find(cls, parameters: Iterable[torch.Tensor]) -> "ShardedWeights | None":
        """None unless an engine shards or flattens some of them, in a model that is tracked.

        Args:
            parameters: Parameters as the script has them.

        Example:
            weights = ShardedWeights.find(model.parameters())
        """
        found = _locate(list(parameters))
        return found and cls(*found)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShardedWeights) and self._targets == other._targets

    def pieces(self) -> list[torch.Tensor]:
        """This rank's part of each, in the engine's memory.

        Example:
            for average, piece in zip(averages, weights.pieces()):
                average.lerp_(piece, 0.01)
        """
        return [target.piece().local for target in self._targets]

    def are_trainable(self) -> list[bool]:
        """Whether each requires gradients.

        Example:
            trained = itertools.compress(weights.pieces(), weights.are_trainable())
        """
        return [target.weight.tensor().requires_grad for target in self._targets]

    def cut(self, whole: list[torch.Tensor]) -> list[torch.Tensor]:
        """Copies of the same parts of tensors that have the weights' whole shapes.

        Args:
            whole: One tensor for each weight.

        Example:
            averages = weights.cut(state["shadow_params"])
        """
        self._check_shapes(whole)
        pairs = zip(whole, map(Target.piece, self._targets), strict=True)
        return [piece.cut(one.detach()).to(piece.local.device, copy=True) for one, piece in pairs]

    def callers(self, call: str) -> Callers:
        """As `Integration.callers`.

        Args:
            call: The name of the call, which tells it from others and appears in errors.

        Example:
            if weights.callers("swap()").are_all:
                weights.write(averages)
        """
        return self._targets[0].whole.find_callers(call)

    def write(self, pieces: list[torch.Tensor]) -> None:
        """Gives the shards, and the engine's own copies, new values. On all ranks.

        Args:
            pieces: One for each weight, cut as `pieces` gives them.

        Example:
            weights.write(averages)
        """
        for model, tensors in self._by_model(pieces).items():
            model.write(tensors)

    def show(self, whole: list[torch.Tensor] | None) -> None:
        """Has this rank's unwrapped model use these until the next step, or with None its own.

        Args:
            whole: One whole tensor for each weight, or None.

        Example:
            weights.show(gather()["shadow_params"])
            sample(integration.unwrap(model))
            weights.show(None)
        """
        if whole is None:
            for target in self._targets:
                target.whole.forget()
            return
        self._check_shapes(whole)
        for model, tensors in self._by_model(whole).items():
            model.show(tensors)

    def gatherer(self, averages: "Averages") -> Callable[[], dict[str, Any]]:
        """Lets any rank gather averages that all hold, and adds nothing to saves. On all ranks.

        Args:
            averages: Those of these weights.

        Returns:
            A function that gives their state with whole tensors.

        Example:
            gather = weights.gatherer(Averages(lambda: state, state.update, lambda: weights))
        """
        keeper = self._keeper
        name = f"@ema{sum(name.startswith('@ema') for name in keeper._registry.objects)}"
        keeper._tracking.track({name: averages})
        return functools.partial(_gather, keeper, name)

    def _check_shapes(self, whole: list[torch.Tensor]) -> None:
        if len(whole) != len(self._targets):
            raise RefusedError(
                f"the average has {len(whole)} weights, but is given {len(self._targets)}; pass "
                "the parameters that it was made with"
            )
        for one, target in zip(whole, self._targets, strict=True):
            if one.shape != target.piece().shape:
                raise RefusedError(
                    f"the average pairs weights by position, and has one of {list(one.shape)} in "
                    f"the place of {target.key}, which is {list(target.piece().shape)}; pass the "
                    "parameters that it was made with, in that order"
                )

    def _by_model(self, tensors: list[torch.Tensor]) -> dict[WholeModel, dict[str, torch.Tensor]]:
        by_model: dict[WholeModel, dict[str, torch.Tensor]] = {}
        for tensor, target in zip(tensors, self._targets, strict=True):
            by_model.setdefault(target.whole, {})[target.key] = tensor
        return by_model


@dataclass
class Averages(SelfTracking):
    """Declares one tensor for each of some weights, which loads on any layout and can be exported.

    Args:
        read: Gives a state whose "shadow_params" is the list of tensors, as in diffusers.
        write: Takes such a state.
        source: Gives the `ShardedWeights` that the tensors are cut as. While they are whole, it
            gives the `id` of each parameter, as the same list for as long as those stay.

    Example:
        keeper.track(ema=Averages(lambda: state, state.update, lambda: weights))
    """

    read: Callable[[], dict[str, Any]]
    write: Callable[[dict[str, Any]], None]
    source: Callable[[], ShardedWeights | list[int]]

    def _tracked_as(self, name: str) -> Tracked:
        return _TrackedAverages(name, self)


def _gather(keeper: Keeper, name: str) -> Any:
    return keeper.state_dict(name)


def _locate(parameters: list[torch.Tensor]) -> tuple[Keeper, list[Target]] | None:
    """The weights behind a script's parameters, in the bare order, if an engine hides any."""
    for keeper in open_keepers():
        faces: dict[int, list[Target]] = {}
        order: dict[Target, int] = {}
        for whole in keeper._wholes.values():
            for key in whole.tracked.structure.stored_keys():
                target = Target(whole, key)
                order[target] = len(order)
                for face in {id(face) for face in target.weight.faces()}:
                    known = faces.setdefault(face, [])
                    known += [target] if not known or known[0].whole is whole else []
        targets = [target for one in parameters for target in faces.get(id(one), ())]
        is_flat = any(isinstance(one, FlatParameter) for one in parameters)
        if not targets or not (is_flat or any(target.weight.is_sharded() for target in targets)):
            continue
        if any(id(one) not in faces for one in parameters):
            raise RefusedError(
                "an average of sharded weights cannot also have some of an untracked model; "
                "prepare or track that model too"
            )
        return keeper, sorted(targets, key=order.__getitem__) if is_flat else targets
    return None


def _identify(shapes: list[torch.Size], identities: list[int]) -> list[Target] | None:
    """The tracked weights that are averaged, by the parameters that the script gave.

    Before the first step those may be a copy's. Then it is the one model whose shapes fit.
    """
    fitting = []
    for whole in (whole for keeper in open_keepers() for whole in keeper._wholes.values()):
        targets = [Target(whole, key) for key in whole.tracked.structure.stored_keys()]
        faces = {id(face): target for target in targets for face in target.weight.faces()}
        given = [faces[one] for one in identities if one in faces]
        trainable = [target for target in targets if target.weight.tensor().requires_grad]
        for choice in (given, targets, trainable):
            if choice and [target.piece().shape for target in choice] == shapes:
                if choice is given:
                    return given
                fitting.append(choice)
                break
    return fitting[0] if len(fitting) == 1 else None


def _lay_out(name: str, targets: list[Target] | None) -> Layout:
    """As the model is, with the averages in place of its weights."""
    if not targets or len({target.whole for target in targets}) > 1:
        return Layout(name, refusal="it is not known to average the weights of one tracked model")
    model = targets[0].whole.tracked
    structure = model.structure
    layout = model.layouts.find(structure)
    if not (layout and (layout.folders or layout.refusal)):
        layout = Layout(model.name, [Folder(tied=tied_keys(structure))])
    averages = {t.weight.identity(): f"{name}/shadow_params/{i}" for i, t in enumerate(targets)}
    instead = {
        f"{model.name}/{key}": averages[weight.identity()]
        for key, weight in structure.weights.items()
        if weight.identity() in averages
    }
    return layout.with_tensors_of(name, structure.keys, instead)


class _TrackedAverages(Tracked):
    def __init__(self, name: str, averages: Averages) -> None:
        super().__init__(name)
        self._averages = averages
        self._identified: tuple[list[int], list[Target] | None] = [], None
        self._known: tuple[list[Target] | None, object, Layout] | None = None
        # The script saves it, in a hook or by registering it. This one is only for gathering.
        self.omission = Flag.LEFT_OUT if name.startswith("@") else Flag(0)

    def describe(self, parts: Part, kept: Any) -> Description:
        state, shards = self._read()
        pieces = {id(t): Piece(t, s) for t, s in zip(state["shadow_params"], shards, strict=True)}
        description = self._start(shards)
        if Part.STEADY in parts:
            node = _tree.encode(
                state, self.name, lambda name, t: description.add_piece(name, pieces[id(t)])
            )
            description.add_value(self.name, node)
        if Part.REPLICATED not in parts:
            description.keep_only((Spread.SHARDED,))
        elif not self.name.startswith("@"):
            self.export_layout().add_to(description)
        description.watch(piece.local for piece in pieces.values() if piece.shard)
        return description

    def prepare_load(self, offer: Offer, loading: Loading) -> Restoration:
        live, shards = self._read()
        destination = self._start(shards)
        by_tensor = dict(zip(map(id, live["shadow_params"]), shards, strict=True))

        def place(name: str, _: object, stored: Stored, shadow: Any) -> torch.Tensor:
            if shadow is None:
                raise MismatchError(
                    f"'{self.name}' averages fewer weights than it did in the checkpoint; give it "
                    "the same parameters as the job that saved it"
                )
            local = (
                shadow
                if shadow.dtype == stored.dtype
                else torch.empty_like(shadow, dtype=stored.dtype)
            )
            destination.add_piece(name, Piece(local, by_tensor[id(shadow)]))
            return local

        state = Reader(offer, destination).prepare(self.name, live, Context(), place)
        if len(destination.tensors) < len(shards):
            raise MismatchError(
                f"'{self.name}' averages more weights than it did in the checkpoint; give it the "
                "same parameters as the job that saved it"
            )
        return Restoration(destination, lambda _: self._averages.write(state()))

    def assemble(self, offer: Offer, tensors: dict[str, torch.Tensor]) -> Any:
        return whole_tree(offer.value(self.name), tensors, Context())

    def export_layout(self) -> Layout:
        targets = self._targets()
        model = targets[0].whole.tracked if targets else None
        basis = model and (model.structure.keys, model.layouts.find(model.structure))
        if self._known is None or self._known[0] is not targets or self._known[1] != basis:
            self._known = targets, basis, _lay_out(self.name, targets)
        return self._known[2]

    def _read(self) -> tuple[dict[str, Any], list[Shard | None]]:
        """With where each tensor lies."""
        state, source = self._averages.read(), self._averages.source()
        if isinstance(source, ShardedWeights):
            return state, source._shards
        return state, [None] * len(state["shadow_params"])

    def _targets(self) -> list[Target] | None:
        """The same list for as long as those stay."""
        source = self._averages.source()
        if isinstance(source, ShardedWeights):
            return source._targets
        if self._identified[0] is not source or self._identified[1] is None:
            shapes = [one.shape for one in self._averages.read()["shadow_params"]]
            self._identified = source, _identify(shapes, source)
        return self._identified[1]

    def _start(self, shards: list[Shard | None]) -> Description:
        return Description(self.name, Kind.OTHER, "dtensor" if any(shards) else "local")
