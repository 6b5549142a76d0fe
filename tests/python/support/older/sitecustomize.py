"""Lets FSDP2 and pipelines of an older torch run on the CPU, which they cannot by themselves.

It has this name so that the scripts which the tests start get it too, through PYTHONPATH.
"""

import types

from shardkeep._compat.imports import when_imported
from shardkeep._compat.patching import wrap


def _run_fsdp2(collectives):
    torch = collectives.torch
    if hasattr(torch.cpu.Stream, "record_event"):
        return
    torch.cpu.Stream.record_event = lambda _: torch.cpu.Event()
    torch.cpu.Stream.wait_event = lambda *_: None

    # With these it sums and then divides. Gloo cannot average.
    def divisors(scattering, replicating, *_):
        return 1, scattering.size() * (replicating.size() if replicating else 1)

    # The GPU's kernel does not count as a change of the weights, which autograd would refuse.
    def copy_out(original, *args, out, **kwargs):
        original(*args, out=[one.data for one in out], **kwargs)

    # At the end of a backward it would have CUDA wait for that.
    def gather(original, *args, **kwargs):
        return original(*args, **kwargs)._replace(all_gather_event=None)

    wrap(collectives, "foreach_all_gather", gather)
    collectives._get_gradient_divide_factors = divisors
    wrap(torch, "split_with_sizes_copy", copy_out)


def _wait_for_all_transfers(schedules):
    """It waits only for the last of a batch, which on NCCL is the only one."""

    def transfer(operations, desc=None):
        works = operations and schedules.dist.batch_isend_irecv(operations)
        return works and types.SimpleNamespace(wait=lambda: [one.wait() for one in works])

    if not hasattr(schedules, "_wait_batch_p2p"):
        schedules._batch_p2p = transfer


when_imported("torch.distributed.pipelining.schedules", _wait_for_all_transfers)
when_imported("torch.distributed.fsdp._fully_shard._fsdp_collectives", _run_fsdp2)
