import contextlib
import functools
import gc
import logging
import weakref
from collections.abc import Callable, Iterator
from copy import copy as shallow_copy
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardkeep._core.handle import Callers, Core
from shardkeep._core.subclasses import is_subclass
from shardkeep._gate import groups
from shardkeep._tracked.changes.samples import samples_of, signature_of
from shardkeep._tracked.models import outlines, redirection, traced_stages
from shardkeep._tracked.models.model import TrackedModel
from shardkeep._tracked.models.skeleton import Skeleton, placeholder
from shardkeep._tracked.pretrained import loading as pretrained
from shardkeep._unwrap.deferred import Deferred
from shardkeep.errors import RefusedError

logger = logging.getLogger("shardkeep")

Tensors = dict[str, torch.Tensor]


class WholeModel:
    """Makes whole copies of a tracked model, or of a module in it.

    An edit that all ranks make goes to the shards. One that only some make would leave a mixture
    there, so it goes to their private weights, which copies have until the next step.
    """

    def __init__(self, tracked: TrackedModel, core: Core) -> None:
        self.tracked = tracked
        self._core = core
        self.takes_casts = False  # of the tracked module itself, and not only of its views
        self.private: Tensors = {}
        self._private_buffers: dict[tuple[nn.Module, str], torch.Tensor] = {}
        self._has_other_values = False  # and not only another dtype or device
        # For a sampling loop's many forwards: what the shards were like, and their whole weights.
        self._cache: tuple[object, Tensors] = None, {}
        self._has_copied = False  # since the last step, which is quicker to ask than the next
        self._copies_since_step: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def find_callers(self, what: str) -> Callers:
        return self._core.find_callers(f"{what} of '{self.tracked.name}'")

    @property
    def is_edited(self) -> bool:
        """On this rank alone."""
        return bool(self.private or self._private_buffers)

    def forget(self) -> None:
        self.private, self._private_buffers, self._has_other_values = {}, {}, False
        self._cache = None, {}

    @contextlib.contextmanager
    def as_trained(self) -> Iterator[None]:
        """Sets this rank's private edits aside."""
        edits = self.private, self._private_buffers, self._has_other_values
        self.forget()
        try:
            yield
        finally:
            self.private, self._private_buffers, self._has_other_values = edits

    def before_pass(self) -> None:
        """Frees the whole weights that copies ran on, since training now needs their memory."""
        if self._cache[1]:
            self._cache = None, {}
            self._collect_copies()

    def before_step(self) -> None:
        if not (self._has_copied or self._has_other_values or self.private):
            return
        self._has_copied = False
        if self._has_other_values:
            logger.warning(
                "'%s' was given other weights on only some ranks, so training goes on without "
                "them; to keep them, load or copy them on all ranks",
                self.tracked.name,
            )
        self.forget()
        self._collect_copies()

    def refuse_edits(self) -> None:
        if self._has_other_values:
            raise RefusedError(
                f"'{self.tracked.name}' was given other weights on only some ranks, and its shards "
                "do not have them. Make the change on all ranks, or undo it before this call"
            )

    def private_copy(self, module: nn.Module | None = None, *, to_run: bool = True) -> nn.Module:
        """Shares no tensor with anything. Unless it is to run, gathered ones stay on the CPU."""
        if self.tracked.look().is_split and module in (None, self.tracked.structure.modules[0]):
            return self._join_parts(to_run)
        whole = self._fetch(self._keys(module), fresh=True)
        copy = self._copy(module, self._as_parameters(self._placed(whole) if to_run else whole))
        if copy.may_reach_live_modules():
            # A call goes through this, and a pickle or a copy leaves it out.
            copy.root._compiled_call_impl = self.guarded(copy.root._call_impl)
        return copy.root

    def _join_parts(self, to_run: bool) -> nn.Module:
        name, structure = self.tracked.name, self.tracked.structure
        state = self.tracked.assemble(*self._core.gather(name, None))
        twin = pretrained.whole_twin(structure)
        if twin is not None and twin.state_dict().keys() == state.keys():
            pretrained.compute_constants(twin)
            model = outlines.fill(twin, state).train(structure.modules[0].training)
        elif joined := traced_stages.join(structure.modules[0], state):
            model = outlines.fill(joined, state)
        else:
            model = outlines.join(name, self._core.gather(name, [outlines.PATTERN])[1], state)
        devices = [one.compute_device() for one in structure.sharded[:1] if to_run]
        return model.to(devices[0]) if devices else model

    def guarded(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """A copy's, which then raises before it enters a live module."""
        return redirection.guarded(method, weakref.WeakSet(self.tracked.module.modules()))

    def for_saving(self, module: nn.Module | None = None, *, defer_all: bool = False) -> nn.Module:
        """Frozen weights are gathered when one is read: no step can change them meanwhile."""
        keys, weights = self._keys(module), self.tracked.structure.weights
        trainable = [key for key in keys if weights[key].tensor().requires_grad]
        frozen = [key for key in keys if not weights[key].tensor().requires_grad]
        now = self._defer(trainable) if defer_all else self._fetch(trainable)
        return self._copy(module, now | self._defer(frozen)).root

    def for_running(self, module: nn.Module, *, stands_in: bool = False) -> Skeleton:
        keys, structure = self._keys(module), self.tracked.structure
        shards = [weight.piece("").local for weight in structure.sharded]
        signature = list(map(signature_of, shards)), samples_of(shards)
        if self._cache[0] != signature:
            self._cache = signature, {}
        cached, at_hand = self._cache[1], self._at_hand(keys)
        missing = [key for key in keys if key not in at_hand and key not in cached]
        cached.update(self._placed(self._gather(missing)))
        groups.attend_next_pass()  # which calls `before_pass`
        return self._copy(module, cached | self._placed(at_hand), stands_in)

    def convert(
        self,
        module: nn.Module,
        convert: Callable[[torch.Tensor], torch.Tensor],
        on_shards: Callable[[], object],
    ) -> None:
        """What `to()` and its kind do. `on_shards` does it if all ranks are here."""
        keys, weights = self._keys(module), self.tracked.structure.weights
        tensors = [
            self.private[k] if k in self.private else weights[k].piece(k).local for k in keys
        ]
        tensors += [*self._private_buffers.values()] or module.buffers()
        kinds = {(t.dim(), t.dtype, t.device) for t in tensors}
        probes = [torch.empty((2,) * dims, dtype=d, device=at) for dims, d, at in kinds]
        if all(convert(probe) is probe for probe in probes):
            return
        if self.find_callers("the conversion").are_all:
            takes_casts, self.takes_casts = self.takes_casts, False
            try:
                on_shards()
            finally:
                self.takes_casts = takes_casts
            self.private = {key: convert(tensor) for key, tensor in self.private.items()}
            return
        whole = self._as_parameters(self._placed(self._fetch(keys, fresh=True)))
        copy = self._copy(module, whole)
        copy.root._apply(convert)
        self._keep_private(whole, copy)

    def load_state_dict(self, module: nn.Module, state: Any, strict: bool) -> Any:
        """The model's own code matches the keys and shapes, on a copy with no memory."""
        structure = self.tracked.look()
        copy = self._copy(module, {key: placeholder(structure, key) for key in self._keys(module)})
        state = shallow_copy(state)  # with its metadata
        for key in [key for key, value in state.items() if isinstance(value, Deferred)]:
            state[key] = state[key].clone()
        result = copy.root.load_state_dict(state, strict=strict, assign=True)
        loaded = {
            structure.first_keys[weight.identity()]: getattr(twin, name).detach()
            for live, twin in copy.copies.items()
            for name, weight in structure.own_weights[live].items()
            if not getattr(twin, name).is_meta
        }
        by_all = self.find_callers("load_state_dict()").are_all
        # PEFT cuts what it loads as the parameters are cut.
        for key in (key for key, tensor in loaded.items() if isinstance(tensor, DTensor)):
            if not by_all:
                raise RefusedError(
                    f"{key} is given as a DTensor, which takes all ranks to load; call "
                    "load_state_dict on all ranks, or pass whole tensors"
                )
            loaded[key] = loaded[key].full_tensor()
        if not by_all:
            self.show(loaded)
            self._keep_private({}, copy)
            return result
        self.write({key: structure.weights[key].piece(key).cut(t) for key, t in loaded.items()})
        for live, twin in copy.copies.items():
            for name, buffer in live._buffers.items():
                if buffer is not None and name not in structure.own_weights[live]:
                    buffer.data.copy_(twin._buffers[name])  # type: ignore[arg-type]
            if type(twin).get_extra_state is not nn.Module.get_extra_state:
                live.set_extra_state(twin.get_extra_state())
        return result

    def write(self, pieces: Tensors) -> None:
        """All ranks."""
        self.tracked.write(pieces)
        self.forget()

    def show(self, whole: Tensors) -> None:
        """Puts copies of these among the private weights."""
        weights = self.tracked.structure.weights
        copies = {}
        for key, tensor in whole.items():
            like = self.private.get(key, weights[key].piece(key).local)
            device = like.device if key in self.private else weights[key].compute_device()
            copies[key] = tensor.to(device, like.dtype, copy=True)
        self.private |= self._as_parameters(copies)
        self._has_other_values = True

    def _collect_copies(self) -> None:
        # A module with a wrapped forward refers to itself, and Python seldom looks for old cycles.
        if self._copies_since_step:
            self._copies_since_step.clear()
            gc.collect()

    def _keys(self, module: nn.Module | None) -> list[str]:
        structure = self.tracked.look()
        root = structure.modules[0] if module is None else module
        prefix = next(prefix for prefix, one in structure.by_prefix.items() if one is root)
        return structure.stored_keys(prefix)

    def _at_hand(self, keys: list[str]) -> Tensors:
        """Those that need no other rank. Their memory is not the caller's."""
        weights = self.tracked.structure.weights
        summoned = {key: weights[key].summoned() for key in keys if weights[key].is_sharded()}
        # DeepSpeed leaves some gathered at any time, and others may have changed on other ranks.
        usable = summoned if all(one is not None for one in summoned.values()) else {}
        tensors = {key: weights[key].piece(key).local for key in keys if key not in summoned}
        # A clone of a quantized one may be quantized anew, so core copies its leaves.
        tensors = {key: one for key, one in tensors.items() if not is_subclass(one)}
        tensors |= {key: whole for key, whole in usable.items() if whole is not None}
        tensors |= {key: self.private[key] for key in keys if key in self.private}
        return {key: tensor.detach() for key, tensor in tensors.items()}

    def _gather(self, keys: list[str]) -> Tensors:
        names = {key: self.tracked.structure.name_of(key) for key in keys}
        tensors = self._core.gather(self.tracked.name, [*names.values()])[1] if keys else {}
        return {key: tensors[f"{self.tracked.name}/{name}"] for key, name in names.items()}

    def _fetch(self, keys: list[str], *, fresh: bool = False) -> Tensors:
        # FSDP1's weights share a flat tensor, which it may free.
        fresh = fresh or self.tracked.structure.hides_weights
        at_hand = {k: t.clone() if fresh else t for k, t in self._at_hand(keys).items()}
        return at_hand | self._gather([key for key in keys if key not in at_hand])

    def _defer(self, keys: list[str]) -> Tensors:
        """They come together, since each gather is a round trip to all ranks."""
        weights = self.tracked.structure.weights
        here = [key for key in keys if key in self.private or not weights[key].is_sharded()]
        tensors = self._fetch(here)
        away = [key for key in keys if key not in tensors]

        def sample() -> object:
            return samples_of([weights[key].piece(key).local for key in away])

        @functools.cache
        def fetch() -> Tensors:
            if sample() != before:
                raise RefusedError(
                    f"weights of '{self.tracked.name}' have changed since this state dict was "
                    "made, and it had not gathered them yet; get_state_dict() gives one that lasts"
                )
            return self._fetch(away)

        before = sample()
        for key in away:
            piece = weights[key].piece(key)
            tensors[key] = Deferred(piece.shape, piece.local.dtype, lambda key=key: fetch()[key])
        return tensors

    def _placed(self, tensors: Tensors) -> Tensors:
        """On the devices where the engine would run them, which under offload have no shards."""
        weights = self.tracked.structure.weights
        return {
            key: whole if key in self.private else whole.to(weights[key].compute_device())
            for key, whole in tensors.items()
        }

    def _as_parameters(self, tensors: Tensors) -> Tensors:
        weights = self.tracked.structure.weights
        return {k: nn.Parameter(t, weights[k].tensor().requires_grad) for k, t in tensors.items()}

    def _copy(
        self, module: nn.Module | None, weights: Tensors, stands_in: bool = False
    ) -> Skeleton:
        structure = self.tracked.structure
        root = structure.modules[0] if module is None else module
        copy = Skeleton(structure, root, weights.__getitem__, stands_in=stands_in)
        self._has_copied = True
        self._copies_since_step.update(copy.copies.values())
        for (live, name), buffer in self._private_buffers.items():
            if live in copy.copies:
                copy.copies[live]._buffers[name] = buffer if stands_in else buffer.clone()
        return copy

    def _keep_private(self, weights: Tensors, copy: Skeleton) -> None:
        self.private |= weights
        for live, twin in copy.copies.items():
            for name, buffer in twin._buffers.items():
                if buffer is not None and name not in self.tracked.structure.own_weights[live]:
                    self._private_buffers[live, name] = buffer
