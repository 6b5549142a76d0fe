"""Samples and checksums of tensors, which tell of a difference that no version shows."""

import ctypes
import functools
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from shardkeep._core.subclasses import leaves_of
from shardkeep._ffi import devices

_RUN_BYTES = 32
SAMPLE_BYTES = 3 * _RUN_BYTES  # of a tensor that has as many
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_ROW = 4093  # a prime, so that a weight's own rows and columns lie across these
_MOST_WIDENED = 1 << 17  # elements at a time, which then stay in the cache
_MIXER = 0x2545F4914F6CDD1D


def bits_of(tensor: Tensor) -> Tensor:
    """Its elements in row-major order, as integers."""
    flat = tensor.detach().as_subclass(Tensor).resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.view(_INTEGERS.get(flat.itemsize, torch.int64)) if len(flat) else flat.int()


def checksum_of(bits: Tensor) -> Tensor:
    """Of every element and its place. It stays on their device, and takes no wait."""
    whole = len(bits) // _ROW * _ROW
    grid = bits[:whole].view(-1, _ROW)
    # A sum in their own width wraps around, and so needs no wider copy.
    lines = [grid.sum(along, dtype=bits.dtype) for along in (0, 1)] if whole else []
    sums = torch.cat([*lines, bits[whole:]]).long()
    factors = torch.arange(1, len(sums) + 1, device=bits.device) * _MIXER
    return (sums * ((factors ^ factors >> 29) * _MIXER | 1)).sum()


def weighted_sum(bits: Tensor, begin: int, strides: tuple[int, ...] = (1,)) -> int:
    """Of each element times _MIXER to the power of its index in a whole tensor, modulo 2**64.

    So those of a tensor's boxes add up to its own. `begin` and `strides` place the box in it.
    """
    if bits.numel() > _MOST_WIDENED:
        dim = next(dim for dim, size in enumerate(bits.shape) if size > 1)
        size = max(_MOST_WIDENED * bits.shape[dim] // bits.numel(), 1)
        runs = enumerate(bits.split(size, dim))
        return sum(weighted_sum(run, begin + i * size * strides[dim], strides) for i, run in runs)
    sums = bits.long()
    for stride in reversed(strides if bits.numel() else ()):
        sums = (sums * _powers(stride, sums.shape[-1], bits.device)).sum(-1)
    return int(sums.sum()) * pow(_MIXER, begin, 2**64)


@functools.lru_cache(maxsize=16)
def _powers(stride: int, count: int, device: torch.device) -> Tensor:
    """Of _MIXER, for every `stride`th index."""
    factors = np.full(count, pow(_MIXER, stride, 2**64), np.uint64)
    factors[0] = 1
    return torch.from_numpy(factors.cumprod().view(np.int64)).to(device)


def signature_of(tensor: Tensor) -> object:
    """What the host knows without reading it."""
    tensor = next(iter(leaves_of(tensor).values()))
    version = None if tensor.is_inference() else tensor._version
    return tensor.data_ptr(), version, tensor.shape, tensor.dtype, tensor.device


def sample_places(elements: int, count: int) -> list[int]:
    """Spread over a tensor, but not along one column or the diagonal."""
    return [(i * elements // count + 37 * i * i) % elements for i in range(count) if elements]


def samples_of(tensors: list[Tensor]) -> list[bytes]:
    """Waits once for each GPU."""
    samples = []
    by_device = defaultdict(list)
    for tensor in (leaf for one in tensors for leaf in leaves_of(one).values()):
        if devices.number_of(tensor):
            by_device[tensor.device].append(tensor)
        else:
            samples.append(_sample_on_host(tensor))
    return samples + [to_bytes(queue_samples(some)) for some in by_device.values()]


def queue_samples(tensors: list[Tensor]) -> Tensor:
    """End to end on their device, in one operation and without a wait."""
    runs = []
    for tensor in tensors:
        flat = tensor.detach().reshape(-1).view(torch.uint8)
        runs += [flat[at:][:_RUN_BYTES] for at in (0, len(flat) // 2, -_RUN_BYTES)]
    return torch.cat(runs)


def to_bytes(samples: Tensor) -> bytes:
    return samples.cpu().numpy().tobytes()


def _sample_on_host(tensor: Tensor) -> bytes:
    if tensor.is_contiguous():
        start, span = tensor.data_ptr(), tensor.nbytes
    else:
        start, span = tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
    size = min(_RUN_BYTES, span)
    places = 0, (span - size) // 2, span - size
    return b"".join([ctypes.string_at(start + at, size) for at in places])
