"""What core offers of one object, in a load, a gather or a read."""

import json
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from shardkeep._core import subclasses
from shardkeep._core.description import Description
from shardkeep._engines.dtensor import local_of
from shardkeep._ffi import abi, dtypes
from shardkeep._ffi.abi import Flag, Kind, Repair, from_c
from shardkeep._ffi.calls import callback, interrupt_poll
from shardkeep._ffi.tables import read_numbers, read_texts
from shardkeep._tree.instances import is_imported
from shardkeep.errors import MismatchError


@dataclass(frozen=True, slots=True)
class Stored:
    dtype: torch.dtype
    shape: tuple[int, ...]
    # Of a tensor subclass, whose leaves are on the meta device.
    outline: subclasses.Outline | None = None
    leaves: dict[str, torch.Tensor] = field(default_factory=dict)

    def fits(self, tensor: object) -> bool:
        return (
            isinstance(tensor, torch.Tensor)
            and not (self.outline or subclasses.is_subclass(local_of(tensor)))
            and (tensor.dtype, tensor.shape) == (self.dtype, self.shape)
            and tensor.layout == torch.strided
            and not (tensor.is_conj() or tensor.is_neg())
        )

    def can_fill(self, plain: torch.Tensor) -> bool:
        """As `fits`, for a tensor of no subclass, and only if a read can go straight into it."""
        return (
            plain.dtype is self.dtype
            and plain.layout is torch.strided
            and not (plain.is_nested or plain.is_conj() or plain.is_neg())
            and plain.shape == self.shape
            and plain.is_contiguous()
            and (plain.is_cpu or plain.is_cuda)
        )

    def allocate(self, beside: object = None) -> torch.Tensor:
        """On the GPU of `beside`, if that is a tensor on one."""
        device = beside.device if isinstance(beside, torch.Tensor) and beside.is_cuda else "cpu"
        if self.outline:
            return subclasses.make(self.outline, self.leaves, device)
        return torch.empty(self.shape, dtype=self.dtype, device=device)


class Offer:
    def __init__(self, source: abi.Object, contents: abi.Contents) -> None:
        self.source = source  # valid until the destination is sent
        self.name = from_c(source.name)
        self.kind = Kind(source.kind)
        self.flags = Flag(source.flags)
        self.is_pretrained = source.distributed_type == b"pretrained"
        self.source_rank: int = contents.source_rank
        self.step: int = contents.step
        self.ranks: int = contents.ranks
        self.id = from_c(contents.id)
        self.tensors, self.aliases = _read_tensors(source)
        texts = read_texts(source.values, source.value_count, abi.Value.json)
        self.values: dict[str, Any] = dict(
            zip(
                _read_names(source.values, source.value_count, abi.Value.name),
                json.loads(b"[%b]" % b",".join(texts)),
                strict=True,
            )
        )
        self._join_subclasses()

    def _join_subclasses(self) -> None:
        """Those whose class is not imported stay in their leaves."""
        outlines = {
            name.removesuffix(subclasses.MARK): self.values.pop(name)
            for name in list(self.values)
            if name.endswith(subclasses.MARK)
        }
        known = {name: one for name, one in outlines.items() if is_imported(one["class"])}
        for inner in list(self.tensors) if known else ():
            name, _, path = inner.partition(subclasses.MARK)
            if outline := path and known.get(name):
                whole = Stored(subclasses.dtype_of(outline), subclasses.shape_of(outline), outline)
                leaf = self.tensors.pop(inner)
                meta = torch.empty(leaf.shape, dtype=leaf.dtype, device="meta")
                self.tensors.setdefault(name, whole).leaves[path] = meta
        for inner in list(self.aliases) if known else ():
            if (target := self.aliases[inner].partition(subclasses.MARK)[0]) in known:
                del self.aliases[inner]
                self.aliases[inner.partition(subclasses.MARK)[0]] = target

    def find(self, name: str) -> Stored | None:
        return self.tensors.get(self.aliases.get(name, name))

    def tensor(self, name: str) -> Stored:
        stored = self.find(name)
        if stored is None:
            raise MismatchError(
                f"the checkpoint has no tensor {name} for this rank; build that object as the "
                "saving job did"
            )
        return stored

    def value(self, name: str) -> Any:
        if name not in self.values:
            raise MismatchError(
                f"the checkpoint has no state {name} for this rank; build that object as the "
                "saving job did"
            )
        return self.values[name]

    def values_under(self, name: str) -> list[Any]:
        """That value, and those of its parts."""
        return [one for key, one in self.values.items() if f"{key}/".startswith(f"{name}/")]

    def allocate_whole(self) -> tuple[Description, dict[str, torch.Tensor]]:
        """New tensors for all that is on offer. Tied names get the same tensor."""
        destination = Description(self.name, self.kind)
        tensors = {name: stored.allocate() for name, stored in self.tensors.items()}
        for name, tensor in tensors.items():
            destination.add_tensor(name, tensor)
        return destination, tensors | {a: tensors[b] for a, b in self.aliases.items()}


def _read_names(first: Any, count: int, member: Any) -> list[str]:
    return from_c(b"\0".join(read_texts(first, count, member))).split("\0") if count else []


def _read_tensors(source: abi.Object) -> tuple[dict[str, Stored], dict[str, str]]:
    """And the aliases. Core gives tensors of equal dtypes and shapes the same pointers to those."""
    given, count = source.tensors, source.tensor_count
    names = _read_names(given, count, abi.Tensor.name)
    dtype_of, shape_of = (
        read_numbers(given, count, one) for one in (abi.Tensor.dtype, abi.Tensor.shape)
    )
    tensors: dict[str, Stored] = {}
    aliases: dict[str, str] = {}
    kinds: dict[tuple[int, int], Stored] = {}
    for place, kind in enumerate(zip(dtype_of, shape_of, strict=True)):
        if kind not in kinds:
            tensor = given[place]
            if tensor.alias_of is not None:
                aliases[names[place]] = from_c(tensor.alias_of)
                continue
            if tensor.dtype not in dtypes.DTYPES:
                raise MismatchError(
                    f"{names[place]} is stored as {from_c(tensor.dtype)}, a dtype that "
                    f"torch {torch.__version__} does not have. Load it with a newer torch"
                )
            kinds[kind] = Stored(dtypes.DTYPES[tensor.dtype], tuple(tensor.shape[: tensor.ndim]))
        tensors[names[place]] = kinds[kind]
    return tensors, aliases


def make_receiver(
    prepare: Callable[[Offer], Description | None],
    finish: Callable[[str, Repair], None] = lambda name, repairs: None,
    begin_again: Callable[[], None] = lambda: None,
) -> abi.Receiver:
    """The destinations that `prepare` returns live as long as the receiver.

    `begin_again` is called if core turns to a newer checkpoint, and the offers so far are void.
    """
    destinations: list[Description] = []

    def on_prepare(pointer: Any, state: int) -> None:
        contents = pointer.contents
        for source in contents.objects[: contents.object_count]:
            if destination := prepare(Offer(source, contents)):
                destinations.append(destination)
                destination.send(state)

    def on_finish(name: bytes, repairs: int) -> None:
        finish(from_c(name), Repair(repairs))

    def on_begin_again() -> None:
        destinations.clear()
        begin_again()

    receiver = abi.Receiver(
        prepare=abi.Prepare(callback(on_prepare)),
        finish=abi.Finish(callback(on_finish)),
        begin_again=abi.BeginAgain(callback(on_begin_again)),
        interrupted=abi.Interrupted(interrupt_poll()),
    )
    # A callback is a reference cycle, which would hold the tensors until the next collection.
    weakref.finalize(receiver, destinations.clear)
    return receiver
