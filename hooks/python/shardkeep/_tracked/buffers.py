"""Copies of a model's buffers for its marks, since a peer's next forward moves them."""

import ctypes

import torch

from shardkeep import _devices
from shardkeep._engines.dtensor import local_of
from shardkeep._engines.weights import Getter

# Below this, a copy costs less than finding out whether one is needed.
_ALWAYS_COPIED_BYTES = 64 * 1024
_SAMPLE_BYTES = 32


class BufferCopies:
    """Large buffers, such as attention masks, are copied again only when they have changed."""

    def __init__(self) -> None:
        self._large: dict[str, tuple[object, torch.Tensor]] = {}

    def take(
        self, buffers: dict[str, Getter], dtypes: dict[str, torch.dtype]
    ) -> dict[str, torch.Tensor]:
        """A buffer under two keys gives one copy."""
        by_identity: dict[int, torch.Tensor] = {}
        copies = {}
        for key, get in buffers.items():
            buffer = get()
            if buffer is not None:
                if id(buffer) not in by_identity:
                    # Cast here, since an agent can queue nothing on the trainer's GPU.
                    copy = self._copy(key, local_of(buffer))
                    by_identity[id(buffer)] = copy.to(dtypes[key]) if key in dtypes else copy
                copies[key] = by_identity[id(buffer)]
        return copies

    def forget(self) -> None:
        self._large.clear()

    def _copy(self, key: str, buffer: torch.Tensor) -> torch.Tensor:
        if buffer.is_meta or buffer.layout != torch.strided:
            return buffer  # refused when it is described
        # Looking at a sample would wait for a GPU.
        is_on_gpu = _devices.number_of(buffer)
        if buffer.nbytes <= _ALWAYS_COPIED_BYTES or buffer.is_inference() or is_on_gpu:
            return buffer.detach().clone()
        signature = signature_of(buffer)
        if key not in self._large or self._large[key][0] != signature:
            self._large[key] = signature, buffer.detach().clone()
        return self._large[key][1]


def signature_of(tensor: torch.Tensor) -> object:
    """Differs after a rewrite. One through .data moves no version, so a few bytes are in it too."""
    version = None if tensor.is_inference() else tensor._version
    return tensor.data_ptr(), version, tensor.shape, tensor.dtype, samples_of(tensor)


def samples_of(tensor: torch.Tensor) -> list[bytes]:
    if _devices.number_of(tensor):
        flat = tensor.detach().reshape(-1).view(torch.uint8)
        runs = (flat[at:][:_SAMPLE_BYTES] for at in (0, len(flat) // 2, -_SAMPLE_BYTES))
        return [torch.cat([*runs]).cpu().numpy().tobytes()]
    storage = tensor.untyped_storage()
    packed = tensor.is_contiguous()
    start, span = (
        (tensor.data_ptr(), tensor.nbytes) if packed else (storage.data_ptr(), storage.nbytes())
    )
    size = min(_SAMPLE_BYTES, span)
    return [ctypes.string_at(start + at, size) for at in (0, (span - size) // 2, span - size)]
