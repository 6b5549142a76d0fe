"""Makes as many saves as its argument says, and prints what each rank uses more of afterwards.

test_resources.py starts it, since glibc takes its settings only when a program starts.
"""

import ctypes
import gc
import json
import mmap
import os
import re
import sys
from pathlib import Path

import torch.distributed as dist
from torch import nn

from ranks import DEADLINE, run, thread_names, wait_until
from training import Job, wrap

SAVES = int(sys.argv[1])


class Heap(ctypes.Structure):
    """glibc's mallinfo2."""

    _fields_ = [(name, ctypes.c_size_t) for name in "abcd"] + [
        (name, ctypes.c_size_t) for name in ("mapped", "f", "g", "used", "i", "j")
    ]


mallinfo2 = ctypes.CDLL(None).mallinfo2
mallinfo2.restype = Heap


def count(directory):
    return len(os.listdir(f"/proc/self/{directory}"))


def is_at_rest():
    """A thread that has ended keeps its stack, and 44 kB of the heap, until it is joined."""
    if {"shardkeep-serve", "shardkeep-write", "shardkeep-files"} & thread_names():
        return False
    closed = re.findall(r"(\w+)-(\w+) ---p 0+ 00:00 0 *\n", Path("/proc/self/maps").read_text())
    stack_guards = sum(int(end, 16) - int(start, 16) == mmap.PAGESIZE for start, end in closed)
    return stack_guards == count("task") - 1


def in_use():
    wait_until(is_at_rest)
    # The cache of attribute lookups keeps some hundred strings alive, by chance.
    sys._clear_type_cache()
    gc.collect()
    heap = mallinfo2()
    return count("fd"), count("task"), heap.used + heap.mapped, sys.getallocatedblocks()


def script(rank):
    job, readings = Job("local"), []
    sharded = wrap(nn.Linear(3, 3), "full_shard")
    with job.keeper({"checkpoint": {"keep": 2}}, sharded=sharded) as keeper:
        # Each of ZeroMQ's queues takes a spare block of 16 kB after its first 256 frames.
        for saves in (100, SAVES):
            for index in range(saves):
                job.step()
                keeper.mark()
                if index % 3 != rank:
                    keeper.save("checkpoints/latest" if index % 5 == 0 else None).wait()
                dist.barrier()
            readings.append(in_use())
            dist.barrier()
    return [after - before for before, after in zip(*readings, strict=True)]


print(json.dumps(run(2, script, deadline=DEADLINE + SAVES / 4)))
