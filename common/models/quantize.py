"""Frozen matrices in 8 bits with a scale for each row. Each is widened for its product, so activations stay exact."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

KINDS = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
LARGEST = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}


def quantize(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the rows in 8 bits, and their fp32 scales (rows, 1)."""
    rows = rows.float()
    scale = rows.abs().amax(1, keepdim=True).clamp(min=1e-30) / LARGEST[dtype]
    values = rows / scale
    return (values if dtype.is_floating_point else values.round_()).to(dtype), scale


def widen(weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Returns the matrix in `dtype`. The product with the scale is taken in fp32 and rounded once."""
    return weight if scale is None else weight.to(dtype).mul_(scale)


class _Product(torch.autograd.Function):
    """Widens the matrix again for the backward pass, where autograd would keep the wide copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight, scale)
        return F.linear(x, widen(weight, scale, x.dtype), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        weight, scale = ctx.saved_tensors
        # Transposing first keeps the compiler from taking this for the forward pass's copy, and keeping that.
        return F.linear(grad, widen(weight.T, scale.T, grad.dtype)), None, None, None


class QuantizedLinear(nn.Linear):
    """A frozen linear layer whose `weight` has 8 bits."""

    scale: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return _Product.apply(x, self.weight, self.scale, self.bias)
