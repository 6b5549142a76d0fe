import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn

from shardkeep._compat import heap
from shardkeep._core.handle import Core
from shardkeep._engines.own import own_weight
from shardkeep._engines.pieces import Shard
from shardkeep._ffi import sharding_abi
from shardkeep._ffi.abi import array_of, lib, to_c
from shardkeep._ffi.calls import check
from shardkeep._sharding import optimizers
from shardkeep._sharding.groups import Groups
from shardkeep._sharding.lender import Lender
from shardkeep._sharding.nested import map_tensors, needing_gradients, tensors_in, with_own_views
from shardkeep._sharding.outline import Outline
from shardkeep._sharding.parameter import ShardedParameter
from shardkeep.errors import MismatchError, RefusedError

# For a smaller model, taking memory from the system again would show in the time of a step.
_TRIMMED_BYTES = 256 << 20


class ShardedModel:
    """Tells core what autograd does with a model. The model's hooks keep it alive."""

    def __init__(
        self,
        core: Core,
        groups: Groups,
        root: nn.Module,
        is_chosen: Callable[[nn.Module], bool],
        unit_size: int,
        dtype: torch.dtype | None,
    ) -> None:
        outline = Outline(root)
        earlier: set[Any] = {w.owner for e in outline.entries if (w := own_weight(e.parameter))}
        given = {entry.parameter for entry in outline.entries}
        if any(one.master not in given for model in earlier for one in model._parameters):
            raise RefusedError(
                "this model has some of the weights of another that is sharded already; shard one "
                "module that holds them both, or the shared part on its own and not those around it"
            )
        units = {module for one in earlier for module in one.units}
        self._lender = Lender(groups, _choose_device(root))
        _place_buffers(root, self._lender.device)
        model = outline.to_c(lambda one: one in units or is_chosen(one), unit_size, dtype)
        self._handle = core.shard(model, self._lender.table)
        self._destroy = weakref.finalize(self, lib.sk_sharding_destroy, self._handle)
        self._destroy.atexit = False
        self.distributed_type: str = lib.sk_sharding_type(self._handle).decode()
        for one in earlier:
            one.detach()
        self._root = root
        self.has_state = bool(lib.sk_sharding_has_state(self._handle))
        count = len(outline.entries)
        placements = [lib.sk_sharding_placement(self._handle, i)[0] for i in range(count)]
        self._lender.hand_over_gradients(placements)
        self._parameters = [
            ShardedParameter(self, i, entry, placements[i], self._lender)
            for i, entry in enumerate(outline.entries)
        ]
        self.is_whole = all(one.is_whole for one in placements)
        self.replicas_differ = any(one.weight.replicas_differ for one in self._parameters)
        self._by_unit: dict[int, list[ShardedParameter]] = {0: []}
        for one in self._parameters:
            self._by_unit.setdefault(0 if self.is_whole else one.unit, []).append(one)
        self.units = [outline.modules[one.unit] for one in self._parameters]
        self._is_filled = all(one.is_filled for one in self._parameters) and all(
            one._is_filled for one in earlier
        )
        narrow = {one.wholes[0].dtype for one in self._parameters} & {torch.float16, torch.bfloat16}
        self.compute_dtype = narrow.pop() if narrow else None
        is_large = sum(one.wholes[0].nbytes for one in self._parameters) >= _TRIMMED_BYTES
        self._trims = is_large and self._lender.frees_weights and self._lender.device.type == "cpu"
        self._synchronizes = True
        self._hooks = self._attach(outline.modules)
        self._share_buffers(persistent_only=False)
        optimizers.models.add(self)
        optimizers.install_patches()

    def __reduce__(self) -> NoReturn:
        raise RefusedError("a sharded model cannot be copied or pickled; use keeper.gather()")

    def is_accumulating(self) -> bool:
        return bool(lib.sk_sharding_is_accumulating(self._handle))

    def gradient_slices(self) -> dict[int, Shard]:
        """By their identities, the gradients of which other ranks have other parts."""
        parameters = () if self.is_whole else self._parameters
        slices = ((one.master.grad, one.weight.slot.shard) for one in parameters)
        return {id(grad): shard for grad, shard in slices if shard and grad is not None}

    def wholes_of(self, indices: list[int]) -> list[nn.Parameter]:
        return [whole for index in indices for whole in self._parameters[index].wholes]

    def discard_gradients(self, indices: list[int]) -> None:
        for index in indices:
            check(lib.sk_sharding_discard_gradient(self._handle, index))

    def expect_steps(self, indices: list[int]) -> None:
        given = array_of(ctypes.c_uint64, indices)
        check(lib.sk_sharding_expect_steps(self._handle, given, len(indices)))

    def begin_step(self) -> None:
        check(lib.sk_sharding_begin_step(self._handle))

    def finish_step(self, indices: list[int]) -> None:
        self._is_filled = True
        given = array_of(ctypes.c_uint64, indices)
        check(lib.sk_sharding_finish_step(self._handle, given, len(indices)))

    def describe_state(self, name: str, parts: int, state: int) -> None:
        check(lib.sk_sharding_describe_state(self._handle, to_c(name), parts, state))

    def prepare_state(self, offered: Any, destinations: int) -> None:
        check(lib.sk_sharding_prepare_state(self._handle, offered, destinations))

    def restore_state(self) -> None:
        if self.has_state:
            check(lib.sk_sharding_restore_state(self._handle))

    def note_new_masters(self) -> None:
        self._is_filled = True
        check(lib.sk_sharding_end_step(self._handle))

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """A backward in here adds to this rank's gradients, and sends none."""
        before, self._synchronizes = self._synchronizes, False
        try:
            yield
        finally:
            self._synchronizes = before

    def detach(self) -> None:
        """For a model that becomes part of a larger one."""
        for hook in self._hooks:
            hook.remove()
        del self._root.no_sync
        self.has_state = False
        optimizers.models.discard(self)
        self._destroy()
        self._lender.let_go()
        self._parameters.clear()
        self._by_unit.clear()

    def _activity(self, unit: int) -> sharding_abi.Activity:
        now = sharding_abi.Activity()
        check(lib.sk_sharding_activity(self._handle, unit, now))
        return now

    def _attach(self, modules: list[nn.Module]) -> list[Any]:
        def eager(method: Any, *bound: Any) -> Any:
            return functools.partial(torch.compiler.disable(method), *bound)

        self._root.no_sync = self.no_sync  # type: ignore[assignment]
        hooks = []
        for unit in self._by_unit:
            before, after = eager(self._before_forward, unit), eager(self._after_forward, unit)
            hooks.append(
                modules[unit].register_forward_pre_hook(before, prepend=True, with_kwargs=True)
            )
            hooks.append(modules[unit].register_forward_hook(after, always_call=True))
        for index, one in enumerate(self._parameters):
            if one.is_trainable:
                take = eager(_call_if_alive, weakref.WeakMethod(self._on_gradient), index)
                hooks += [whole.register_post_accumulate_grad_hook(take) for whole in one.wholes]
                refuse = eager(_refuse_use_outside, one.name)
                hooks.append(one.master.register_post_accumulate_grad_hook(refuse))
        if not self.is_whole:
            holders = (module for module in modules if module._parameters)
            hooks += [module.register_state_dict_pre_hook(_refuse_state_dict) for module in holders]
        return hooks

    def _before_forward(self, unit: int, _module: nn.Module, args: Any, kwargs: Any) -> Any:
        if torch._C._current_graph_task_id() == -1 and self._activity(unit).in_backward:
            self._end_backward(None)  # the last one raised
        now = self._activity(unit)
        inputs: Any = args, kwargs
        if not (now.forwards or now.in_backward):
            inputs = self._begin_pass(inputs)
        records = torch.is_grad_enabled()
        watched: list[Any] = []
        if records and not self.is_whole:
            *inputs, watched = with_own_views(inputs[0], inputs[1], self._lender.device)
        flags = (
            sharding_abi.FORWARD_RECORDS * records
            | sharding_abi.FORWARD_INPUT_GRADIENTS * bool(watched)
        )
        check(lib.sk_sharding_begin_forward(self._handle, unit, flags))
        self._show_whole(unit)
        # Autograd runs the newest node first, so any of these runs after all of the unit's own.
        done = functools.partial(self._after_backward, unit, {now.backwards})
        for view in watched:
            view.grad_fn.register_prehook(done)
        return tuple(inputs)

    def _begin_pass(self, inputs: Any) -> Any:
        if not self._is_filled:
            raise RefusedError(
                "the model was made on the meta device and has no weights yet; load some"
            )
        for one in self._parameters:
            one.follow_script()
        trains_together = self._root.training and not self.replicas_differ
        if torch.is_grad_enabled() and trains_together and not self.is_accumulating():
            self._share_buffers(persistent_only=True)
        if self.compute_dtype is None:
            return inputs
        return map_tensors(
            lambda t: t.to(self.compute_dtype) if t.is_floating_point() else t, inputs
        )

    def _after_forward(self, unit: int, _module: nn.Module, _args: Any, output: Any) -> Any:
        now = self._activity(unit)
        if not now.of_unit:
            return output  # torch calls this also if either hook has raised
        memory = {one.wholes[0].untyped_storage().data_ptr() for one in self._by_unit[unit]}

        def is_weight(tensor: torch.Tensor) -> bool:
            return not tensor.is_sparse and tensor.untyped_storage().data_ptr() in memory

        # Such as a slice of position embeddings, whose memory is about to be freed.
        if any(map(is_weight, tensors_in(output))):
            output = map_tensors(lambda t: t.clone() if is_weight(t) else t, output)
        changed = [one.name for one in self._by_unit[unit] if one.has_changed_copy()]
        if now.of_unit == 1 and not now.in_backward:
            for one in self._by_unit[unit]:
                one.show_master()
        check(lib.sk_sharding_end_forward(self._handle, unit))
        # The peak is near. Gathered weights are mapped apart, so they fill no holes in the heap.
        if self._trims and unit == 0 and not now.in_backward and torch.is_grad_enabled():
            heap.trim()
        if changed and output is not None:
            raise RefusedError(
                f"the forward has changed {changed[0]} in place, as Embedding's max_norm does, but "
                "it has only a copy; change the parameter between steps instead"
            )
        begin = functools.partial(self._before_backward, unit, now.backwards)
        for tensor in needing_gradients(output):
            # A view that is changed in place gets a new node, which leads to that of its base.
            for node in {tensor.grad_fn, getattr(tensor._base, "grad_fn", None)} - {None}:
                node.register_prehook(begin)  # type: ignore[union-attr]
        return output

    def _before_backward(self, unit: int, made_after: int, _gradients: Any) -> None:
        if torch.is_grad_enabled() and self._lender.frees_weights:
            raise RefusedError(
                "a backward with create_graph=True needs weights that stay; use ddp, or zero with "
                "stage 1 or 2"
            )
        now = self._activity(unit)
        if not now.in_backward:
            if self._synchronizes:
                self._lender.connect()
            torch.autograd.Variable._execution_engine.queue_callback(self._finish_backward)
            for one in self._parameters:
                one.begin_backward()
        flags = (
            sharding_abi.BACKWARD_IN_REVERSE
            | sharding_abi.BACKWARD_SYNCHRONIZES * self._synchronizes
        )
        flags |= sharding_abi.BACKWARD_OF_OLD_FORWARD * (made_after != now.backwards)
        check(lib.sk_sharding_begin_backward(self._handle, unit, flags))
        self._show_whole(unit)  # for activation checkpointing within it

    def _on_gradient(self, index: int, whole: torch.Tensor) -> None:
        if whole.grad is not None:
            adds = ctypes.c_uint32()
            check(lib.sk_sharding_begin_gradient(self._handle, index, adds))
            if self._parameters[index].take_gradient(whole, bool(adds.value)):
                check(lib.sk_sharding_end_gradient(self._handle, index))

    def _after_backward(self, unit: int, due_in: set[int], _gradients: Any) -> None:
        if self._activity(unit).backwards in due_in:
            due_in.clear()
            check(lib.sk_sharding_end_backward(self._handle, unit))

    def _finish_backward(self) -> None:
        used = (ctypes.c_uint8 * len(self._parameters))()
        self._end_backward(used)
        for one, is_used in zip(self._parameters, used, strict=True):
            if is_used:
                one.publish_gradient()

    def _end_backward(self, used: Any) -> None:
        for one in self._parameters:
            one.show_master()
            for whole in one.wholes:
                whole.grad = None
        # Only now, so that after a Ctrl-C above the next forward does it all again.
        check(lib.sk_sharding_finish_backward(self._handle, used))

    def _show_whole(self, unit: int) -> None:
        for one in self._by_unit[unit]:
            one.show_whole()

    def _share_buffers(self, persistent_only: bool) -> None:
        """As DDP does. The others are caches and masks, which every rank makes alike."""
        buffers = {
            id(buffer): buffer.data
            for module in self._root.modules()
            for key, buffer in module._buffers.items()
            if buffer is not None
            if not (persistent_only and key in module._non_persistent_buffers_set)
        }
        if buffers and self._lender.ranks > 1:
            world: Any = dist.group.WORLD
            dist._broadcast_coalesced(world, list(buffers.values()), 1 << 25, 0)


def _choose_device(root: nn.Module) -> torch.device:
    """That of the weights, unless NCCL is all that there is to carry them."""
    gpus = {parameter.device for parameter in root.parameters() if parameter.is_cuda}
    if len(gpus) > 1:
        raise RefusedError(
            "the model is on several GPUs, but a rank shards it on one; move it to this rank's GPU"
        )
    if not gpus and dist.is_initialized() and dist.get_backend() == "nccl":
        return torch.device("cuda", torch.cuda.current_device())
    return gpus.pop() if gpus else torch.device("cpu")


def _place_buffers(root: nn.Module, device: torch.device) -> None:
    """Those on the meta device get memory, for a checkpoint to fill."""
    for prefix, module in root.named_modules():
        for key, buffer in module._buffers.items():
            if buffer is None:
                continue
            if not buffer.is_meta:
                buffer.data = buffer.to(device)
            elif key in module._non_persistent_buffers_set:
                name = f"{prefix}.{key}".lstrip(".")
                raise MismatchError(
                    f"{name} is on the meta device and in no checkpoint; give it its values"
                )
            else:
                module._buffers[key] = torch.zeros_like(buffer, device=device)


def _call_if_alive(method: Any, *args: Any) -> None:
    """The collector cannot see a cycle through a hook that follows accumulation."""
    if alive := method():
        alive(*args)


def _refuse_use_outside(name: str, master: torch.Tensor) -> None:
    master.grad = None
    raise RefusedError(
        f"{name} is used outside its unit's forward, where its gradient would not be averaged; "
        "call the model itself, and choose a module around that use as the unit"
    )


def _refuse_state_dict(*_: Any) -> None:
    raise RefusedError(
        "state_dict() of a sharded model would give this rank's slices; use keeper.state_dict(), "
        "keeper.gather() or unwrap_model()"
    )
