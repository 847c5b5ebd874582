"""GELU, whose backward pass also sums the gradient of the bias before it. PyTorch's forward is one pass already."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .launch import launch, load, operator, tiles

SIZES = {"ROWS": 256, "AT_ONCE": 16, "BLOCK": 256}
# With tanh's approximation, gelu(x) = x * sigmoid(SLOPE * (x + CUBIC * x ** 3)).
SLOPE = tl.constexpr(2 * (2 / torch.pi) ** 0.5)
CUBIC = tl.constexpr(0.044715)


@triton.jit
def backward_kernel(
    d_out_at: tl.tensor, x_at: tl.tensor, d_x_at: tl.tensor, totals_at: tl.tensor, count: int,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, AT_ONCE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Computes the gradient of x, and its sums over tokens. Each program takes BLOCK columns of ROWS tokens."""
    tile = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([AT_ONCE, BLOCK], tl.float32)
    for first in range(tile * ROWS, tl.minimum(tile * ROWS + ROWS, count), AT_ONCE):
        rows = (first + tl.arange(0, AT_ONCE)).to(tl.int64)[:, None]
        inside = (rows < count) & (columns < WIDTH)[None, :]
        own = rows * WIDTH + columns[None, :]
        x = load(x_at + own, inside)
        opened = tl.sigmoid((x + x * x * x * CUBIC) * SLOPE)
        slope = opened + x * opened * (1 - opened) * SLOPE * (1 + 3 * x * x * CUBIC)
        d_x = load(d_out_at + own, inside) * slope
        tl.store(d_x_at + own, d_x, inside)
        total += d_x
    tl.store(totals_at + tile * WIDTH + columns, tl.sum(total, 0), columns < WIDTH)


@operator
def _gelu_backward(d_out: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    batch, tokens, width = x.shape
    grid = (tiles(batch * tokens, SIZES["ROWS"]), tiles(width, SIZES["BLOCK"]))
    results = x.new_empty(x.shape), x.new_empty(grid[0], width, dtype=torch.float32)
    launch(backward_kernel, grid, d_out.contiguous(), x.contiguous(), *results, batch * tokens, WIDTH=width, **SIZES)
    return results


class Gelu(torch.autograd.Function):
    """The function (x, bias) -> gelu(x). `x` includes `bias`, which is passed only to receive its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return F.gelu(x, approximate="tanh")

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor]:
        d_x, totals = _gelu_backward(d_out, *ctx.saved_tensors)
        return d_x, totals.sum(0).to(d_x.dtype)
