"""The residual stream in one pass: a gated branch is added to it, and it is normalised and modulated for the next.

The backward pass takes the sums over tokens on its way, for the modulation and for the bias of the branch's last layer.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import launch, load, operator, tiles

ROWS = 64  # tokens whose sums one program keeps
EPS = tl.constexpr(1e-6)


@triton.jit
def _normalise(x: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the normalised row, and the inverse of its standard deviation."""
    centred = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    inverse = tl.rsqrt(tl.sum(centred * centred) / WIDTH + EPS)
    return centred * inverse, inverse


@triton.jit
def forward_kernel(
    x_at: tl.tensor, branch_at: tl.tensor, gate_at: tl.tensor, shift_at: tl.tensor, scale_at: tl.tensor,
    sum_at: tl.tensor, normed_at: tl.tensor, tokens: int,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, GATED: tl.constexpr, NORMED: tl.constexpr,
) -> None:  # fmt: skip
    """Adds the gated branch if GATED, then normalises and modulates if NORMED. Each program takes one token."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    own = row * WIDTH + columns
    of_sample = row // tokens * WIDTH + columns
    x = load(x_at + own, inside)
    if GATED:
        x += load(branch_at + own, inside) * load(gate_at + of_sample, inside)
        tl.store(sum_at + own, x, inside)
    if NORMED:
        normed, _ = _normalise(x, inside, WIDTH)
        scale = 1 + load(scale_at + of_sample, inside)
        tl.store(normed_at + own, normed * scale + load(shift_at + of_sample, inside), inside)


@triton.jit
def backward_kernel(
    d_sum_at: tl.tensor, d_normed_at: tl.tensor, sum_at: tl.tensor, branch_at: tl.tensor, gate_at: tl.tensor,
    scale_at: tl.tensor, d_x_at: tl.tensor, d_branch_at: tl.tensor, totals_at: tl.tensor, tokens: int,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, GATED: tl.constexpr, NORMED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Computes the gradients of x and of the branch, and the totals for gate, bias, shift and scale, in that order.

    Each program takes ROWS tokens of one sample.
    """
    sample = tl.program_id(0).to(tl.int64)
    tile = tl.program_id(1)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    if GATED:
        gate = load(gate_at + sample * WIDTH + columns, inside)
    if NORMED:
        scale = 1 + load(scale_at + sample * WIDTH + columns, inside)
    d_gate = tl.zeros([BLOCK], tl.float32)
    d_bias = tl.zeros([BLOCK], tl.float32)
    d_shift = tl.zeros([BLOCK], tl.float32)
    d_scale = tl.zeros([BLOCK], tl.float32)
    for token in range(tile * ROWS, tl.minimum(tile * ROWS + ROWS, tokens)):
        own = (sample * tokens + token) * WIDTH + columns
        d_x = load(d_sum_at + own, inside)
        if NORMED:
            normed, inverse = _normalise(load(sum_at + own, inside), inside, WIDTH)
            d_out = load(d_normed_at + own, inside)
            d_shift += d_out
            d_scale += d_out * normed
            d_normed = d_out * scale
            d_x += inverse * (d_normed - (tl.sum(d_normed) + normed * tl.sum(d_normed * normed)) / WIDTH)
            tl.store(d_x_at + own, d_x, inside)
        if GATED:
            d_gate += d_x * load(branch_at + own, inside)
            d_bias += d_x * gate
            tl.store(d_branch_at + own, d_x * gate, inside)
    totals = totals_at + (sample * tl.num_programs(1) + tile) * 2 * (GATED + NORMED) * WIDTH + columns
    if GATED:
        tl.store(totals, d_gate, inside)
        tl.store(totals + WIDTH, d_bias, inside)
        totals += 2 * WIDTH
    if NORMED:
        tl.store(totals, d_shift, inside)
        tl.store(totals + WIDTH, d_scale, inside)


def _constants(x: Tensor, gate: Tensor | None, scale: Tensor | None) -> dict[str, int]:
    width = int(x.shape[2])
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "GATED": int(gate is not None), "NORMED": int(scale is not None)}


def _contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _output_buffer(like: Tensor, needed: Tensor | None) -> Tensor:
    """Allocates an output shaped as `like`, or one with no elements if `needed` is None."""
    return like.new_empty(0 if needed is None else like.shape)


@operator
def _residual(
    x: Tensor, branch: Tensor | None, gate: Tensor | None, shift: Tensor | None, scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    batch, tokens, _ = x.shape
    results = _output_buffer(x, gate), _output_buffer(x, scale)
    inputs = _contiguous(x, branch, gate, shift, scale)
    launch(forward_kernel, (batch * tokens,), *inputs, *results, tokens, **_constants(x, gate, scale))
    return results


@operator
def _residual_backward(
    d_sum: Tensor,
    d_normed: Tensor | None,
    total: Tensor | None,
    branch: Tensor | None,
    gate: Tensor | None,
    scale: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    batch, tokens, width = d_sum.shape
    constants = _constants(d_sum, gate, scale)
    grid = (batch, tiles(tokens, ROWS))
    totals = d_sum.new_empty(*grid, 2 * (constants["GATED"] + constants["NORMED"]), width, dtype=torch.float32)
    results = _output_buffer(d_sum, scale), _output_buffer(d_sum, gate), totals
    inputs = _contiguous(d_sum, d_normed, total, branch, gate, scale)
    launch(backward_kernel, grid, *inputs, *results, tokens, **constants, ROWS=ROWS)
    return results


def _per_sample(totals: Tensor, like: Tensor) -> tuple[Tensor, ...]:
    """Sums (B, tiles, K, D) over the tiles, and returns K tensors of (B, 1, D)."""
    return totals.sum(1).to(like.dtype).split(1, dim=1)


class Modulate(torch.autograd.Function):
    """The function (x, shift, scale) -> (x, layer_norm(x) * (1 + scale) + shift).

    x passes through, so that the backward kernel can sum both of its gradients.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, shift: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, scale)
        return x.view_as(x), _residual(x, None, None, shift, scale)[1]

    @staticmethod
    def backward(ctx: Any, d_sum: Tensor, d_normed: Tensor) -> tuple[Tensor, ...]:
        x, scale = ctx.saved_tensors
        d_x, _, totals = _residual_backward(d_sum, d_normed, x, None, None, scale)
        return d_x, *_per_sample(totals, x)


class Add(torch.autograd.Function):
    """The function (x, branch, bias, gate) -> x + branch * gate.

    `branch` includes `bias`, which is passed only to receive its gradient.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, branch: Tensor, bias: Tensor, gate: Tensor) -> Tensor:
        ctx.save_for_backward(branch, gate)
        return _residual(x, branch, gate, None, None)[0]

    @staticmethod
    def backward(ctx: Any, d_sum: Tensor) -> tuple[Tensor, ...]:
        branch, gate = ctx.saved_tensors
        _, d_branch, totals = _residual_backward(d_sum, None, None, branch, gate, None)
        d_gate, d_bias = _per_sample(totals, branch)
        return d_sum, d_branch, d_bias.sum((0, 1)), d_gate


class AddAndModulate(torch.autograd.Function):
    """The function that fuses `Add` with `Modulate` of its result."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, branch: Tensor, bias: Tensor, gate: Tensor, shift: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        total, normed = _residual(x, branch, gate, shift, scale)
        ctx.save_for_backward(total, branch, gate, scale)
        return total, normed

    @staticmethod
    def backward(ctx: Any, d_sum: Tensor, d_normed: Tensor) -> tuple[Tensor, ...]:
        d_x, d_branch, totals = _residual_backward(d_sum, d_normed, *ctx.saved_tensors)
        d_gate, d_bias, d_shift, d_scale = _per_sample(totals, d_x)
        return d_x, d_branch, d_bias.sum((0, 1)), d_gate, d_shift, d_scale
