"""What a moving average of a sharded model needs from its keeper."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.fsdp import FlatParameter

from shardkeep import _tree
from shardkeep._abi import Flag, Kind, Part, Spread
from shardkeep._description import Description
from shardkeep._engines.pieces import Piece, Shard
from shardkeep._engines.weights import Weight
from shardkeep._error import Error
from shardkeep._keeper import Keeper
from shardkeep._lifetime import open_keepers
from shardkeep._offer import Offer, Stored
from shardkeep._tracked.base import Loading, Restoration, Tracked
from shardkeep._tracked.export.layout import Folder, Layout
from shardkeep._tracked.export.libraries import tied_keys
from shardkeep._tracked.trees import Reader, whole_tree
from shardkeep._tree import Context
from shardkeep._whole.model import WholeModel


@dataclass(frozen=True)
class Target:
    """A weight that is averaged."""

    whole: WholeModel
    key: str

    @property
    def weight(self) -> Weight:
        return self.whole.tracked.anatomy.weights[self.key]

    def piece(self) -> Piece:
        local, shard = self.weight.piece(self.key)
        return Piece(local.detach(), shard)


def locate(parameters: list[torch.Tensor]) -> tuple[Keeper, list[Target]] | None:
    """The weights behind a script's parameters, in the bare order, if an engine hides any."""
    for keeper in open_keepers():
        faces: dict[int, list[Target]] = {}
        order: dict[Target, int] = {}
        for whole in keeper._wholes.values():
            for key in whole.tracked.anatomy.stored_keys():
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
            raise Error(
                "an EMAModel of sharded weights cannot also have some of an untracked model"
            )
        return keeper, sorted(targets, key=order.__getitem__) if is_flat else targets
    return None


def identify(shapes: list[torch.Size], identities: list[int]) -> list[Target] | None:
    """The tracked weights that are averaged, by the parameters that the script gave.

    Before the first step those may be a copy's. Then it is the one model whose shapes fit.
    """
    fitting = []
    for whole in (whole for keeper in open_keepers() for whole in keeper._wholes.values()):
        targets = [Target(whole, key) for key in whole.tracked.anatomy.stored_keys()]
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
    anatomy = model.anatomy
    layout = model.layouts.find(anatomy)
    if not (layout and (layout.folders or layout.refusal)):
        layout = Layout(model.name, [Folder(tied=tied_keys(anatomy))])
    averages = {t.weight.identity(): f"{name}/shadow_params/{i}" for i, t in enumerate(targets)}
    instead = {
        f"{model.name}/{key}": averages[weight.identity()]
        for key, weight in anatomy.weights.items()
        if weight.identity() in averages
    }
    return layout.with_tensors_of(name, anatomy.keys, instead)


class TrackedAverage(Tracked):
    """`read` gives diffusers' state with this rank's pieces in it, and where each of those lies.

    `targets` gives the weights that it averages, as the same list for as long as those stay.
    """

    def __init__(
        self,
        name: str,
        read: Callable[[], tuple[dict[str, Any], list[Shard | None]]],
        write: Callable[[dict[str, Any]], None],
        targets: Callable[[], list[Target] | None],
    ) -> None:
        super().__init__(name)
        self._read = read
        self._write = write
        self._targets = targets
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
                raise Error(f"'{self.name}' averages fewer weights than it did in the checkpoint")
            local = (
                shadow
                if shadow.dtype == stored.dtype
                else torch.empty_like(shadow, dtype=stored.dtype)
            )
            destination.add_piece(name, Piece(local, by_tensor[id(shadow)]))
            return local

        state = Reader(offer, destination).prepare(self.name, live, Context(), place)
        if len(destination.tensors) < len(shards):
            raise Error(f"'{self.name}' averages more weights than it did in the checkpoint")
        return Restoration(destination, lambda _: self._write(state()))

    def assemble(self, offer: Offer, tensors: dict[str, torch.Tensor]) -> Any:
        return whole_tree(offer.value(self.name), tensors, Context())

    def export_layout(self) -> Layout:
        targets = self._targets()
        model = targets[0].whole.tracked if targets else None
        basis = model and (model.anatomy.keys, model.layouts.find(model.anatomy))
        if self._known is None or self._known[0] is not targets or self._known[1] != basis:
            self._known = targets, basis, _lay_out(self.name, targets)
        return self._known[2]

    def _start(self, shards: list[Shard | None]) -> Description:
        return Description(self.name, Kind.OTHER, "dtensor" if any(shards) else "local")
