"""Frozen matrices in 8 bits with a scale for each row. Unless --fp8 is given, each is widened for its product."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import UserError, require
from .family import ATTENTION_AND_MLP

FIRST_FP8_GPU = (8, 9)  # Ada
FP8_SIDES = 16  # a matrix's sides must be multiples of this for an 8-bit product
KINDS = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
LARGEST = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0, torch.float8_e5m2: 57344.0}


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


class FP8Linear(QuantizedLinear):
    """A layer for sampling that rounds each token to FP8 too, and multiplies in 8 bits."""

    def forward(self, x: Tensor) -> Tensor:
        from torchao.float8.inference import addmm_float8_unwrapped_inference as addmm

        tokens, scales = quantize(x.flatten(0, -2), self.weight.dtype)
        bias = None if self.bias is None else self.bias.bfloat16()  # a GPU's kernel with row scales gives only bf16
        output = addmm(tokens, scales, self.weight.T, self.scale.T, torch.bfloat16, bias=bias, use_fast_accum=True)
        return output.to(x.dtype).unflatten(0, x.shape[:-1])


def suits_fp8(layer: nn.Linear, name: str) -> bool:
    """Returns True for attention and MLP layers. Modulation has too few rows of input to gain."""
    aligned = layer.in_features % FP8_SIDES == 0 and layer.out_features % FP8_SIDES == 0
    return aligned and bool(re.search(ATTENTION_AND_MLP, name))


def check_fp8(device: torch.device, width: int) -> None:
    """Refuses --fp8 before a model of this width is loaded."""
    require("torchao")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < FIRST_FP8_GPU:
        name = torch.cuda.get_device_name(device)
        raise UserError(f"--fp8 needs an RTX 40, L40, H100 or later, and this is a {name}: leave it out")
    if width % FP8_SIDES:
        raise UserError(f"--fp8 needs a model whose width is a multiple of {FP8_SIDES}: leave it out")
