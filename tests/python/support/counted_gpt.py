"""Trains the samples' GPT under a strategy, and counts the bytes that cross its ranks' sockets."""

import contextlib
import os
import runpy
import socket
import struct

import torch
import torch.distributed as dist

import shardkeep
from native import ROOT
from ranks import run

_BYTES_RECEIVED = 128  # in Linux's tcp_info
_BATCH = 12


def received_bytes():
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            connection = socket.socket(fileno=descriptor)
            try:
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
            finally:
                connection.detach()
            total += struct.unpack_from("Q", info, _BYTES_RECEIVED)[0]
    return total


def train_gpt(config, steps, ranks=2):
    """All ranks' bytes for a step, and the loss of the trained weights on unseen text.

    With no configuration it is torch's DDP.
    """
    gpt = runpy.run_path(ROOT / "samples/gpt.py")

    def rank_main(rank):
        torch.manual_seed(0)
        model = gpt["GPT"]()
        with shardkeep.Keeper(config) as keeper:
            if config:
                keeper.shard(model, [gpt["Block"]])
            else:
                model = torch.nn.parallel.DistributedDataParallel(model)
            optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
            keeper.track(model=model, optimizer=optimizer)
            before = received_bytes()
            for step in range(steps):
                model(gpt["batch"](step, _BATCH).chunk(ranks)[rank]).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
                optimizer.zero_grad()
            dist.barrier()
            received = received_bytes() - before
            with torch.no_grad():
                return received, keeper.gather("model")(gpt["batch"](steps, 256)).item()

    received, losses = zip(*run(ranks, rank_main, deadline=180), strict=True)
    return sum(received) / steps, losses[0]
