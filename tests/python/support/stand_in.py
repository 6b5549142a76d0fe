"""Treats a rank's CPU tensors as those of a GPU, whose driver is the stand-in of tests/cuda.

    run(2, script, place=stand_in.gpus())
    torchrun --nproc-per-node 2 tests/python/support/stand_in.py [--hazard NAME] SCRIPT [ARGS...]

torch still computes at once, on the host. What a GPU would do later is declared beside that:

- `produce` queues a write on the thread's stream, as each optimizer step does by itself. A copy
  or a sample that does not wait for it gets poison.
- The trainer's thread has a stream of its own, and all others have the default one.
- Each collective queues one that blocks the stream until the streams of all members have come
  to theirs. The thread then runs on into a hazard, as it would on NCCL.
"""

import argparse
import contextlib
import ctypes
import functools
import mmap
import os
import runpy
import sys
import tempfile
import threading
import types
import uuid
import weakref
from ctypes import c_bool, c_double, c_uint64, c_void_p
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardkeep._compat import c10d
from shardkeep._compat.patching import wrap
from shardkeep._core import offer
from shardkeep._ffi import devices

LIBRARY = Path(__file__).parents[3] / "build/stand_in/libcuda.so.1"
TRAINERS_STREAM = 0x100

# Each is a call of the library, and whether it keeps the GIL. All but "full queue" keep the
# driver's lock, so "worst" holds up whatever any of the others does.
HAZARDS = {
    "pageable copy": ("wait_for_stream", False),
    "kernel load": ("wait_for_device", False),
    "free": ("wait_for_device", False),
    "full queue": ("fill_queue", True),
    "worst": ("wait_for_device", True),
}

_HOOK_ID = 1 << 20  # hooks fire in the order of their ids, and Shardkeep's gate has a negative one
_NO_COLLECTIVES = {"SEND", "RECV", "SPLIT", "NEW_WINDOW", "RECONFIGURE"}
_COUNTS = "round_trips queries kernels downloads uploads collectives pinned_bytes blocked_threads"

_thread = threading.local()
_hazard = None
_unfinished = []  # a GPU's allocator would not hand out their memory for other streams either
_unfinished_lock = threading.Lock()
_mappings = []


class _Settings(ctypes.Structure):
    _fields_ = (
        ("queue_length", c_uint64),
        ("pinnable_bytes", c_uint64),
        ("has_one_queue", c_uint64),
        ("patience_seconds", c_double),
    )


def gpus(**options):
    """For the `place` of `ranks.run`. The options are those of `switch_on`."""
    return lambda rank: switch_on(**options)


def switch_on(hazard="worst", one_queue=False, queue_length=1024, pinnable_mib=None, patience=50):
    """For good, on the trainer's thread, and before the first keeper.

    `hazard` is one of HAZARDS, or None. `one_queue` is CUDA_DEVICE_MAX_CONNECTIONS=1. A wait in
    the driver fails after `patience` seconds, as by NCCL's watchdog.
    """
    assert "/libcuda.so" not in Path("/proc/self/maps").read_text(), "a driver is loaded already"
    pinnable = 2**64 - 1 if pinnable_mib is None else pinnable_mib << 20
    settings = _Settings(queue_length, pinnable, one_queue, patience)
    library().stand_in_configure(ctypes.byref(settings))
    set_hazard(hazard)
    _thread.stream = TRAINERS_STREAM
    devices.number_of = _number_of
    devices.current_stream = lambda number: current_stream()
    devices.is_capturing = lambda: getattr(_thread, "is_capturing", False)
    wrap(offer.Stored, "allocate", _allocate)
    register_optimizer_step_pre_hook(torch.compiler.disable(_declare_steps_of))
    if not c10d.HAS_HOOKS:
        _simulate_behind_the_gates_kernels()
        return
    wrap(dist.distributed_c10d, "_register_process_group", _register_group)
    for group in dist.distributed_c10d._world.pg_names:
        _simulate_collectives_of(group)


@functools.cache
def library(keeps_gil=False):
    """Once it is loaded, it is the libcuda.so.1 that Shardkeep's module gets."""
    return (ctypes.PyDLL if keeps_gil else ctypes.CDLL)(str(LIBRARY))


def _call(name, *arguments, keeps_gil=False):
    function = getattr(library(keeps_gil), f"stand_in_{name}")
    function.restype = c_bool
    if not function(c_void_p(current_stream()), *arguments):
        raise RuntimeError(f"the stand-in GPU is stuck, and {name} has given up")


def current_stream():
    return getattr(_thread, "stream", 0)


def counts():
    """Of what this process has asked of its GPU so far."""
    function, names = library(keeps_gil=True).stand_in_counts, _COUNTS.split()
    function.restype = ctypes.POINTER(c_uint64)
    return types.SimpleNamespace(**dict(zip(names, function()[: len(names)], strict=True)))


def set_hazard(name):
    """What follows each collective from now on."""
    global _hazard
    assert name is None or name in HAZARDS
    _hazard = name


def run_into(hazard):
    name, keeps_gil = HAZARDS[hazard]
    _call(name, keeps_gil=keeps_gil)


def produce(tensors, sources=()):
    """Declares that this thread has just queued the work that computes them from `sources`."""
    tensors, is_done = _dense(tensors), c_bool(False)
    with _unfinished_lock:
        _unfinished[:] = [entry for entry in _unfinished if not entry[0].value]
        _unfinished.append((is_done, [tensor.untyped_storage() for tensor in tensors]))
    _call("launch", *_ranges(tensors), *_ranges(_dense(sources)), ctypes.byref(is_done))


def signal_when_blocked(signal):
    """Sets a `ranks.Signal` once a call waits for the GPU, which may then keep the GIL."""
    library().stand_in_flag_next_block(ctypes.byref(signal.flag))


def keep_on_host(tensor):
    tensor.untyped_storage().is_on_host = True
    return tensor


@contextlib.contextmanager
def stalled():
    """No stream moves meanwhile."""
    library().stand_in_stall(True)
    try:
        yield
    finally:
        library().stand_in_stall(False)


@contextlib.contextmanager
def capturing():
    """As torch.cuda.graph, which an unsafe call on any thread spoils."""
    capture = library().stand_in_capture
    capture.restype = c_bool
    capture(True)
    _thread.is_capturing = True
    try:
        yield
    finally:
        _thread.is_capturing = False
        is_spoiled = capture(False)
    assert not is_spoiled, "a call of the driver has spoiled the capture"


def _local(tensor):
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def _number_of(tensor):
    return int(tensor.is_cpu and not hasattr(_local(tensor).untyped_storage(), "is_on_host"))


def _allocate(original, stored, beside=None):
    tensor = original(stored, beside)
    is_on_gpu = isinstance(beside, torch.Tensor) and _number_of(beside)
    return tensor if is_on_gpu else keep_on_host(tensor)


def _dense(tensors):
    shards = (_local(tensor) for tensor in tensors if isinstance(tensor, torch.Tensor))
    return [shard for shard in shards if shard.layout == torch.strided and _number_of(shard)]


def _ranges(tensors):
    numbers = [number for tensor in tensors for number in (tensor.data_ptr(), tensor.nbytes)]
    return (c_uint64 * len(numbers))(*numbers), c_uint64(len(tensors))


def _declare_steps_of(optimizer, *_):
    """A global hook after the step would come too late: after the keeper's, which marks it."""
    hooks = optimizer._optimizer_step_post_hooks
    if _declare_step not in hooks.values():
        hooks.move_to_end(optimizer.register_step_post_hook(_declare_step).id, last=False)


@torch.compiler.disable
def _declare_step(optimizer, *_):
    written = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    states = (state for state in optimizer.state.values() if isinstance(state, dict))
    produce(written + [value for state in states for value in state.values()])


def _register_group(original, name, group):
    original(name, group)
    _simulate_collectives_of(group)


def _simulate_collectives_of(group):
    # The hook must not refer to its group, which would then never be destroyed.
    queue = _queuer_for(group, group.get_group_store())

    @torch.compiler.disable
    def hook(arguments):
        if arguments.name.name not in _NO_COLLECTIVES:
            queue()

    group.register_pre_hook(_HOOK_ID, hook)


def _simulate_behind_the_gates_kernels():
    """For a torch with no hooks on groups. Each of those kernels ends in a redispatch."""
    queuers = weakref.WeakKeyDictionary()

    def redispatch(original, keys, *args, **kwargs):
        if not keys.has(torch._C.DispatchKey.Meta):
            boxed = next(one for one in args if isinstance(one, torch.ScriptObject))
            if (group := dist.ProcessGroup.unbox(boxed)) not in queuers:
                store = dist.distributed_c10d._get_process_group_store(group)
                queuers[group] = _queuer_for(group, store)
            queuers[group]()
        return original(keys, *args, **kwargs)

    for qualified in torch._C._dispatch_get_all_op_names():
        if qualified.startswith("c10d::") and c10d._is_collective(name := qualified[6:]):
            wrap(getattr(torch.ops.c10d, name).default, "redispatch", redispatch)
    if not c10d._libraries:  # which a keeper from before the fork has installed
        c10d._install_kernels()
    c10d._install_kernels = lambda: None


def _queuer_for(group, store):
    members, member = c_uint64(group.size()), c_uint64(group.rank())
    counters = functools.cache(functools.partial(_share_counters, store, group.size()))

    def queue():
        _call("collective", counters(), members, member)
        if _hazard:
            run_into(_hazard)

    return queue


def _share_counters(store, members):
    proposal = Path(tempfile.gettempdir(), f"stand-in-{uuid.uuid4().hex}")
    path = store.compare_set("stand_in/path", "", str(proposal))
    size = members * ctypes.sizeof(c_uint64)
    with open(path, "a+b") as file:
        file.truncate(size)
        counters = (c_uint64 * members).from_buffer(mmap.mmap(file.fileno(), size))
    if store.add("stand_in/mapped", 1) % members == 0:
        os.unlink(path)
    _mappings.append(counters)  # queued collectives may outlive their group
    return counters


def _main():
    parser = argparse.ArgumentParser(description="Runs a script on the stand-in GPU.")
    parser.add_argument("--hazard", choices=[*HAZARDS, "none"], default="worst")
    parser.add_argument("--one-queue", action="store_true")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    sys.modules["stand_in"] = sys.modules[__name__]  # for a script that imports it
    switch_on(None if given.hazard == "none" else given.hazard, given.one_queue)
    sys.argv = [given.script, *given.arguments]
    sys.path.insert(0, str(Path(given.script).parent))
    runpy.run_path(given.script, run_name="__main__")


if __name__ == "__main__":
    _main()
