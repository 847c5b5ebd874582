"""Sequence parallelism: each rank of a team takes the DiT's blocks over its share of the tokens. It is exact.

Only attention looks beyond a token. Shares are padded to one length, and the padding is masked as the text's is.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..models.dit import DiT, Embedded
from ..models.dit_block import QKV, joint_attention
from ..runtime.teams import Team


def _shares(x: Tensor, count: int, fill: float = 0.0) -> Tensor:
    """(B, N, ...) -> (B, count, ceil(N / count), ...)."""
    padding = (0, 0) * (x.ndim - 2) + (0, -x.shape[1] % count)
    return F.pad(x, padding, value=fill).unflatten(1, (count, -1))


def _key_bias(whole: Embedded, count: int) -> Tensor | None:
    """(B, 1, 1, keys), in the order in which the keys arrive: each rank's picture tokens, and then its text's."""
    if whole.mask is None and whole.img.shape[1] % count == whole.txt.shape[1] % count == 0:
        return None
    on_img = whole.img.new_zeros(whole.img.shape[:2])
    on_txt = whole.img.new_zeros(whole.txt.shape[:2])
    if whole.mask is not None:
        on_txt = on_txt.masked_fill(~whole.mask.bool(), -math.inf)
    bias = torch.cat([_shares(part, count, -math.inf) for part in (on_img, on_txt)], dim=2)
    return bias.flatten(1)[:, None, None]


def _tokens_first(img: tuple[Tensor, ...], txt: tuple[Tensor, ...]) -> Tensor:
    """(n, B, parts, heads, d). With the tokens first, the ranks' shares join without a copy."""
    return torch.stack([torch.cat(pair, dim=1).transpose(0, 1) for pair in zip(img, txt)], dim=2)


def _gather_keys(team: Team, img: QKV, txt: QKV, bias: Tensor | None) -> Tensor:
    """This rank's queries meet everyone's keys and values: one collective, for any number of heads."""
    q = torch.cat([img.q, txt.q], dim=1).transpose(1, 2)  # (B, heads, n, d)
    everyone = team.gather(_tokens_first(img[1:], txt[1:])).flatten(0, 1)
    k, v = everyone.permute(2, 1, 3, 0, 4)  # each (B, heads, ranks * n, d)
    return F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2)


def _trade_heads(team: Team, img: QKV, txt: QKV, bias: Tensor | None) -> Tensor:
    """A rank takes all tokens of some heads, and hands the results back (Ulysses, arXiv 2309.14509)."""
    by_heads = _tokens_first(img, txt).unflatten(3, (team.size, -1)).movedim(3, 0)  # (ranks, n, B, 3, h, d)
    q, k, v = team.trade(by_heads).flatten(0, 1).permute(2, 1, 3, 0, 4)  # each (B, h, ranks * n, d)
    attended = F.scaled_dot_product_attention(q, k, v, bias)
    by_tokens = attended.permute(2, 0, 1, 3).unflatten(0, (team.size, -1))  # (ranks, n, B, h, d)
    return team.trade(by_tokens).permute(2, 1, 0, 3, 4).flatten(2)


@dataclass(frozen=True)
class SharedBlocks:
    """The `blocks` argument of a DiT's forward pass. Every rank of the team gives the same inputs."""

    team: Team

    def attend(self, img: QKV, txt: QKV, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        # Trading moves 2 / ranks of the bytes that gathering does, in two collectives, if the heads divide evenly.
        trade = self.team.size > 2 and img.q.shape[2] % self.team.size == 0
        attended = (_trade_heads if trade else _gather_keys)(self.team, img, txt, bias)  # (B, n, D)
        on_img, on_txt = attended.split([img.q.shape[1], txt.q.shape[1]], dim=1)
        return on_img, on_txt

    def __call__(self, dit: DiT, whole: Embedded) -> Tensor:
        """The picture's tokens after the last block, (B, N, D), alike on all ranks."""
        team = self.team
        shares = (_shares(x, team.size)[:, team.rank] for x in (whole.img, whole.txt, whole.rope))
        # Copies have the strides of a block's output, so the first block needs no compiling of its own.
        img, txt, rope = (share.clone(memory_format=torch.contiguous_format) for share in shares)
        bias = _key_bias(whole, team.size)
        dit.set_attention(self.attend)
        try:
            for block in dit.double_blocks:
                img, txt = block(img, txt, whole.vec, rope, bias)
        finally:
            dit.set_attention(joint_attention)
        return team.gather(img).transpose(0, 1).flatten(1, 2)[:, : whole.img.shape[1]]
