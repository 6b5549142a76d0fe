"""What the adapter asks of a GPU. Call these through the module: tests put a stand-in here."""

import torch


def number_of(tensor: torch.Tensor) -> int:
    """As in sk_tensor.device: 0 for the host."""
    return tensor.get_device() + 1


def current_stream(number: int) -> int:
    """This thread's cudaStream_t on that device."""
    return int(torch.cuda.current_stream(number - 1).cuda_stream)


def is_capturing() -> bool:
    """Whether this thread's work goes into a CUDA graph, and does not run."""
    return bool(
        torch.cuda._initialized
        and torch.cuda.is_initialized()
        and torch.cuda.is_current_stream_capturing()
    )
