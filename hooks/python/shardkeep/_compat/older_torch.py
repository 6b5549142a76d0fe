"""What a newer torch does by itself."""

import functools
import weakref
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh, _mesh_resources

from shardkeep._compat import older_names
from shardkeep._compat.internals import require

_roots: weakref.WeakKeyDictionary[DeviceMesh, DeviceMesh] = weakref.WeakKeyDictionary()
_resharding: weakref.WeakSet[Any] = weakref.WeakSet()


def with_compiler_off(function: Any) -> Any:
    """As torch.compiler.disable, whose frame the gate would take for a collective's caller."""
    frames: Any = torch._C._dynamo.eval_frame

    def call(*args: Any, **kwargs: Any) -> Any:
        compiler = frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            frames.set_eval_frame(compiler)

    frames.skip_code(call.__code__)
    return functools.wraps(function)(call)


def root_of(mesh: DeviceMesh) -> DeviceMesh:
    """An older torch knows that only on the thread that made the mesh, which also tracks it."""
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    if (root := _mesh_resources.get_root_mesh(mesh)) is not mesh:
        _roots[mesh] = root
    return _roots.get(mesh, mesh)


def set_version_counters(tensors: list[torch.Tensor], versions: list[int]) -> None:
    set_counters: Any = torch._C._autograd._unsafe_set_version_counter
    if older_names.has("several version counters"):
        set_counters(tuple(tensors), tuple(versions))
        return
    for tensor, version in zip(tensors, versions, strict=True):
        set_counters(tensor, version)


def was_told_to_reshard(state: Any, group: Any) -> bool:
    """Of an FSDP2 unit. The outermost stops at its first forward, and an older torch forgets."""
    if older_names.has("FSDP2's outermost unit"):
        require("FSDP2's outermost unit")
        return bool(state._auto_reshard_after_forward or group.post_forward_mesh_info is not None)
    if group.post_forward_mesh_info is not None:
        _resharding.add(group)
    return group in _resharding


def would_pad_again(managed: Any) -> bool:
    """Whether FSDP2's reset of that parameter would only move its shard, which is padded already.

    That happens at the first forward, and to a save from another rank it would look like a change.
    """
    if older_names.has("FSDP2's lasting padding"):
        return False
    info, padded = managed._module_info, managed._sharded_param_data
    if getattr(info.module, info.param_name) is not managed.sharded_param:
        return False
    local = managed.sharded_param._local_tensor
    if not type(local) is type(padded) is torch.Tensor or local.dtype != padded.dtype:
        return False
    return bool(local.untyped_storage().data_ptr() == padded.untyped_storage().data_ptr() != 0)
