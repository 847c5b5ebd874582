"""Four bits a value, for the change of keys and values between two steps (after CompactFusion, arXiv 2507.17511)."""

import math

import torch
from torch import Tensor

GROUP = 64  # channels of one token that share a scale: a head's
LEVELS = 7  # on each side of zero


def quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    """(..., D) -> uint8 (..., groups, D / groups / 2), two codes in each, and scales (..., groups, 1) in x's dtype."""
    grouped = x.unflatten(-1, (-1, math.gcd(x.shape[-1], GROUP)))
    scales = grouped.abs().amax(-1, keepdim=True) / LEVELS
    steps = grouped.float() / scales.float().clamp(min=1e-20)
    low, high = (steps.round().clamp(-LEVELS, LEVELS) + LEVELS).to(torch.uint8).chunk(2, dim=-1)
    return (low + 16 * high).contiguous(), scales.contiguous()


def restore(codes: Tensor, scales: Tensor) -> Tensor:
    steps = torch.cat([codes % 16, codes // 16], dim=-1).to(scales.dtype) - LEVELS
    return (steps * scales).flatten(-2)
