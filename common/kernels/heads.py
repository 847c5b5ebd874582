"""The kernels that normalise, rotate and join both streams' projections into one attention's q, k and v."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import launch, load, operator, tiles

ROWS = 32  # tokens of one head that a program takes
EPS = tl.constexpr(1e-6)


@triton.jit
def _swap_pairs(x: tl.tensor) -> tl.tensor:
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return tl.reshape(tl.join(odd, even), x.shape)


@triton.jit
def _tile(count: int, tokens: int, HEAD: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr) -> tuple[Any, ...]:
    """Returns this program's samples and tokens (ROWS, 1), its columns (1, BLOCK), and a mask of those that exist."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    return rows // tokens, rows % tokens, columns, (rows < count) & (columns < HEAD)


@triton.jit
def forward_kernel(
    x_at: tl.tensor, weight_at: tl.tensor, rope_at: tl.tensor, out_at: tl.tensor,
    count: int, tokens: int, rope_stride: tl.int64, out_stride: tl.int64,
    WIDTH: tl.constexpr, HEAD: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
    NORMED: tl.constexpr, ROTATED: tl.constexpr,
) -> None:  # fmt: skip
    """Normalises and rotates one stream's q, k or v, as NORMED and ROTATED ask, and writes it to the joint tensor.

    x is a third of the columns of (B, tokens, 3 * WIDTH). The two strides are a sample's, which can pass 2**31.
    """
    sample, token, columns, inside = _tile(count, tokens, HEAD, BLOCK, ROWS)
    of_head = tl.program_id(1) * HEAD + columns
    x = load(x_at + (sample * tokens + token) * 3 * WIDTH + of_head, inside)
    if NORMED:
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD + EPS) * load(weight_at + columns, columns < HEAD)
    if ROTATED:
        cosines_at = rope_at + sample * rope_stride + token * 2 * HEAD + columns
        x = x * load(cosines_at, inside) + _swap_pairs(x) * load(cosines_at + HEAD, inside)
    tl.store(out_at + sample * out_stride + token * WIDTH + of_head, x, inside)


@triton.jit
def backward_kernel(
    d_out_at: tl.tensor, x_at: tl.tensor, weight_at: tl.tensor, rope_at: tl.tensor, d_x_at: tl.tensor,
    d_bias_at: tl.tensor, d_weight_at: tl.tensor,
    count: int, tokens: int,
    rope_stride: tl.int64, sample_stride: tl.int64, token_stride: tl.int64, head_stride: tl.int64,
    WIDTH: tl.constexpr, HEAD: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
    NORMED: tl.constexpr, ROTATED: tl.constexpr,
) -> None:  # fmt: skip
    """Computes the gradient of one stream's q, k or v, and sums over tokens for the bias and the norm's weight.

    d_out has the strides that attention's kernel chose. Each program writes its own row of sums.
    """
    sample, token, columns, inside = _tile(count, tokens, HEAD, BLOCK, ROWS)
    head = tl.program_id(1).to(tl.int64)
    own = (sample * tokens + token) * 3 * WIDTH + head * HEAD + columns
    sums = tl.program_id(0) * WIDTH + head * HEAD + columns
    d_x = load(d_out_at + sample * sample_stride + token * token_stride + head * head_stride + columns, inside)
    if ROTATED:
        cosines_at = rope_at + sample * rope_stride + token * 2 * HEAD + columns
        d_x = d_x * load(cosines_at, inside) + _swap_pairs(d_x * load(cosines_at + HEAD, inside))
    if NORMED:
        x = load(x_at + own, inside)
        inverse = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD + EPS)
        normed = x * inverse
        tl.store(d_weight_at + sums, tl.sum(d_x * normed, 0, keep_dims=True), columns < HEAD)
        d_normed = d_x * load(weight_at + columns, columns < HEAD)
        d_x = inverse * (d_normed - normed * tl.sum(d_normed * normed, 1, keep_dims=True) / HEAD)
    tl.store(d_x_at + own, d_x, inside)
    tl.store(d_bias_at + sums, tl.sum(d_x, 0, keep_dims=True), columns < HEAD)


class _Part(NamedTuple):
    """One stream's q, k or v, which takes one kernel launch."""

    number: int  # 0 for q, 1 for k and 2 for v
    x: Tensor  # (B, tokens, width)
    weight: Tensor | None
    rope: Tensor | None
    grid: tuple[int, int]
    sizes: tuple[int, int, int]  # count, tokens, rope_stride
    constants: dict[str, int]


def _parts(qkv: Tensor, norms: Tensor, rope: Tensor | None) -> Iterator[_Part]:
    batch, tokens, _ = qkv.shape
    head = int(norms.shape[1])
    rope = None if rope is None else rope.contiguous()
    sizes = (batch * tokens, tokens, 0 if rope is None or rope.shape[0] == 1 else rope.stride(0))
    for number, x in enumerate(qkv.contiguous().chunk(3, dim=2)):
        is_value = number == 2
        constants = {"WIDTH": x.shape[2], "HEAD": head, "BLOCK": triton.next_power_of_2(head), "ROWS": ROWS}
        constants |= {"NORMED": not is_value, "ROTATED": not is_value and rope is not None}
        grid = (tiles(batch * tokens, ROWS), x.shape[2] // head)
        weight, table = (None, None) if is_value else (norms[number], rope)
        yield _Part(number, x, weight, table, grid, sizes, constants)


@operator
def _join(img: Tensor, txt: Tensor, img_norms: Tensor, txt_norms: Tensor, rope: Tensor) -> list[Tensor]:
    batch, tokens, columns = img.shape
    head = img_norms.shape[1]
    joint = [img.new_empty(batch, tokens + txt.shape[1], columns // (3 * head), head) for _ in "qkv"]
    for first, stream in ((0, (img, img_norms, rope)), (tokens, (txt, txt_norms, None))):
        for part in _parts(*stream):
            out = joint[part.number][:, first : first + part.x.shape[1]]
            inputs = (part.x, part.weight, part.rope)
            launch(forward_kernel, part.grid, *inputs, out, *part.sizes, out.stride(0), **part.constants)
    return joint


def _stream_backward(d_outs: list[Tensor], qkv: Tensor, norms: Tensor, rope: Tensor | None) -> list[Tensor]:
    """Returns the gradient of qkv, and sums (5, tiles, width): three for the bias, and two for the norms' weights."""
    batch, tokens, columns = qkv.shape
    d_qkv = qkv.new_empty(qkv.shape)
    sums = qkv.new_empty(5, tiles(batch * tokens, ROWS), columns // 3, dtype=torch.float32)
    for part, d_out, d_x in zip(_parts(qkv, norms, rope), d_outs, d_qkv.chunk(3, dim=2)):
        d_out = d_out if d_out.stride(3) == 1 else d_out.contiguous()
        inputs = (d_out, None if part.weight is None else part.x, part.weight, part.rope)
        results = (d_x, sums[part.number], None if part.weight is None else sums[3 + part.number])
        launch(backward_kernel, part.grid, *inputs, *results, *part.sizes, *d_out.stride()[:3], **part.constants)
    return [d_qkv, sums]


@operator
def _join_backward(
    d_joint: list[Tensor], img: Tensor, txt: Tensor, img_norms: Tensor, txt_norms: Tensor, rope: Tensor
) -> list[Tensor]:
    tokens = img.shape[1]
    of_img = _stream_backward([d_out[:, :tokens] for d_out in d_joint], img, img_norms, rope)
    return of_img + _stream_backward([d_out[:, tokens:] for d_out in d_joint], txt, txt_norms, None)


def _bias_and_norms(sums: Tensor, norms: Tensor) -> tuple[Tensor, Tensor]:
    totals = sums.sum(1)  # (5, width)
    return totals[:3].flatten().to(norms.dtype), totals[3:].view(2, -1, norms.shape[1]).sum(1).to(norms.dtype)


class Join(torch.autograd.Function):
    """The function from both streams' projections to q, k and v, each (B, N + L, heads, d).

    Each stream gives its projection (B, tokens, 3 * D), the bias that this includes, and the weights of q's and k's
    norms (2, d). rope (1 or B, N, 2, d) rotates the picture's q and k.
    """

    @staticmethod
    def forward(
        ctx: Any, img: Tensor, img_bias: Tensor, img_norms: Tensor, txt: Tensor, txt_bias: Tensor, txt_norms: Tensor,
        rope: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        ctx.save_for_backward(img, txt, img_norms, txt_norms, rope)
        return tuple(_join(img, txt, img_norms, txt_norms, rope))

    @staticmethod
    def backward(ctx: Any, d_q: Tensor, d_k: Tensor, d_v: Tensor) -> tuple[Tensor | None, ...]:
        img, txt, img_norms, txt_norms, rope = ctx.saved_tensors
        d_img, img_sums, d_txt, txt_sums = _join_backward([d_q, d_k, d_v], img, txt, img_norms, txt_norms, rope)
        return d_img, *_bias_and_norms(img_sums, img_norms), d_txt, *_bias_and_norms(txt_sums, txt_norms), None
