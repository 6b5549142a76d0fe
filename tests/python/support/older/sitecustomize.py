"""Lets older FSDP2, pipelines and DeepSpeed run on the CPU, where they go wrong by themselves.

It has this name so that the scripts which the tests start get it too, through PYTHONPATH.
"""

import sys
import types

from shardkeep._compat.imports import when_imported
from shardkeep._compat.patching import wrap


def _run_fsdp2(collectives):
    torch = collectives.torch
    if torch.__version__ < "2.9":
        collectives.dist = _Averaging(torch.distributed)
    if torch.__version__ < "2.8":  # whose HSDP insists on an event
        torch.cpu.Stream.record_event = lambda _: torch.cpu.Event()
    if torch.__version__ >= "2.7":
        return
    torch.cpu.Stream.wait_event = lambda *_: None

    # The GPU's kernel does not count as a change of the weights, which autograd would refuse.
    def copy_out(original, *args, out, **kwargs):
        original(*args, out=[one.data for one in out], **kwargs)

    # At the end of a backward it would have CUDA wait for that.
    def gather(original, *args, **kwargs):
        return original(*args, **kwargs)._replace(all_gather_event=None)

    wrap(collectives, "foreach_all_gather", gather)
    wrap(torch, "split_with_sizes_copy", copy_out)


class _Averaging:
    """Asked for an average, Gloo's reduce-scatter gives the sum, and its all-reduce fails.

    Only FSDP2 gets this for torch.distributed, whose own functions the compiler must recognize.
    """

    def __init__(self, dist):
        self._dist = dist
        wrap(self, "reduce_scatter_tensor", self._reduce)
        wrap(self, "all_reduce", self._reduce)

    def __getattr__(self, name):
        return getattr(self._dist, name)

    def _reduce(self, original, *args, **kwargs):
        if kwargs.get("op") != self.ReduceOp.AVG:
            return original(*args, **kwargs)
        original(*args, **kwargs | {"op": self.ReduceOp.SUM})
        (args[0] if args else kwargs["output"]).div_(self.get_world_size(kwargs.get("group")))
        return None


def _wait_for_all_transfers(schedules):
    """It waits only for the last of a batch, which on NCCL is the only one."""

    def transfer(operations, desc=None):
        works = operations and schedules.dist.batch_isend_irecv(operations)
        return works and types.SimpleNamespace(wait=lambda: [one.wait() for one in works])

    if not hasattr(schedules, "_wait_batch_p2p"):
        schedules._batch_p2p = transfer


def _wait_for_all_gathers(partitioning):
    """It waits only for the last of its persistent weights, and Gloo keeps no order."""

    def gather(original, *args, **kwargs):
        work = original(*args, **kwargs)
        if work and sys._getframe(2).f_code.co_name == "_allgather_params_coalesced":
            work.wait()
        return work

    wrap(partitioning.dist, "all_gather_into_tensor", gather)


when_imported("torch.distributed.pipelining.schedules", _wait_for_all_transfers)
when_imported("torch.distributed.fsdp._fully_shard._fsdp_collectives", _run_fsdp2)
when_imported("deepspeed.runtime.zero.partition_parameters", _wait_for_all_gathers)
