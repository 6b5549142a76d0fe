"""What shardkeep/lender.h computes for a strategy. Core has checked the arguments."""

import torch

_LARGEST_CODE = 127


def add(to: torch.Tensor, source: torch.Tensor, factor: float) -> None:
    # Between two narrow tensors, torch would round the factor too.
    to.add_(source.to(torch.promote_types(source.dtype, torch.float32)), alpha=factor)


def quantize(codes: torch.Tensor, scales: torch.Tensor, source: torch.Tensor) -> None:
    if len(scales):
        blocks = source.view(len(scales), -1).float()
        torch.amax(blocks.abs(), 1, out=scales).div_(_LARGEST_CODE)
        steps = (blocks / scales[:, None]).round_().nan_to_num_(0)
        codes.copy_(steps.clamp_(-_LARGEST_CODE, _LARGEST_CODE).view(-1))


def dequantize(to: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> None:
    if len(scales):
        # Every float holds the codes exactly, so this takes no second copy.
        to.copy_(codes).view(len(scales), -1).mul_(scales[:, None])
