"""Sequence parallelism: each rank of a team takes the DiT's blocks over its share of the tokens. It is exact.

Only attention looks beyond a token. Shares are padded to one length, and the padding is masked as the text's is.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..models.dit import DiT, Embedded
from ..models.dit_block import QKV, joint_attention
from ..models.published import Share, replacing
from ..models.tokens import spare_keys
from ..runtime.teams import Team


def _shares(x: Tensor, count: int, fill: float = 0.0) -> Tensor:
    """(B, N, ...) -> (B, count, ceil(N / count), ...)."""
    padding = (0, 0) * (x.ndim - 2) + (0, -x.shape[1] % count)
    return F.pad(x, padding, value=fill).unflatten(1, (count, -1))


def _key_bias(streams: Sequence[tuple[Tensor, Tensor | None]], count: int) -> Tensor | None:
    """(B, 1, 1, keys), in the order in which the keys arrive: each rank's share of each (tokens, mask) in turn."""
    if all(mask is None and tokens.shape[1] % count == 0 for tokens, mask in streams):
        return None
    shares = []
    for tokens, mask in streams:
        bias = tokens.new_zeros(tokens.shape[:2])
        shares.append(_shares(bias if mask is None else bias.masked_fill(~mask.bool(), -math.inf), count, -math.inf))
    bias = torch.cat(shares, dim=2).flatten(1)
    return F.pad(bias, (0, spare_keys(bias.shape[1])), value=-math.inf)[:, None, None]


def _attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    """Attends over (B, heads, tokens, d), with as many spare keys as `_key_bias` has added."""
    if bias is not None and bias.shape[3] > k.shape[2]:
        k, v = (F.pad(x, (0, 0, 0, bias.shape[3] - x.shape[2])) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, bias)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim=1)


def _tokens_first(streams: Sequence[tuple[Tensor, ...]]) -> Tensor:
    """(n, B, parts, heads, d). With the tokens first, the ranks' shares join without a copy."""
    return torch.stack([_joined(parts).transpose(0, 1) for parts in zip(*streams)], dim=2)


def _gather_keys(team: Team, streams: Sequence[QKV], bias: Tensor | None) -> Tensor:
    """This rank's queries meet everyone's keys and values: one collective, for any number of heads."""
    q = _joined([stream.q for stream in streams]).transpose(1, 2)  # (B, heads, n, d)
    everyone = team.gather(_tokens_first([stream[1:] for stream in streams])).flatten(0, 1)
    k, v = everyone.permute(2, 1, 3, 0, 4)  # each (B, heads, ranks * n, d)
    return _attention(q, k, v, bias).transpose(1, 2).flatten(2)


def _trade_heads(team: Team, streams: Sequence[QKV], bias: Tensor | None) -> Tensor:
    """A rank takes all tokens of some heads, and hands the results back (Ulysses, arXiv 2309.14509)."""
    by_heads = _tokens_first(streams).unflatten(3, (team.size, -1)).movedim(3, 0)  # (ranks, n, B, 3, h, d)
    q, k, v = team.trade(by_heads).flatten(0, 1).permute(2, 1, 3, 0, 4)  # each (B, h, ranks * n, d)
    attended = _attention(q, k, v, bias)
    by_tokens = attended.permute(2, 0, 1, 3).unflatten(0, (team.size, -1))  # (ranks, n, B, h, d)
    return team.trade(by_tokens).permute(2, 1, 0, 3, 4).flatten(2)


def _attend(team: Team, streams: Sequence[QKV], bias: Tensor | None) -> Tensor:
    """(B, n, D). Trading moves 2 / ranks of the bytes that gathering does, in two collectives."""
    trade = team.size > 2 and streams[0].q.shape[2] % team.size == 0
    return (_trade_heads if trade else _gather_keys)(team, streams, bias)


class _Spanning(NamedTuple):
    team: Team
    bias: Tensor | None


def _dispatch(query: Tensor, key: Tensor, value: Tensor, *, parallel_config: Any = None, **options: Any) -> Tensor:
    """Stands in for diffusers' attention, to which a processor hands its `_parallel_config` if the keys are tokens."""
    if parallel_config is None:
        q, k, v = (x.transpose(1, 2) for x in (query, key, value))
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2)
    return _attend(parallel_config.team, [QKV(query, key, value)], parallel_config.bias).view(query.shape)


@dataclass(frozen=True)
class SharedBlocks(Share):
    """The `blocks` argument of a DiT's forward pass, or of a family's. Every rank of the team gives the same inputs."""

    team: Team

    def cut(self, x: Tensor, axis: int = 1) -> Tensor:
        spare = list(x.shape)
        spare[axis] = -x.shape[axis] % self.team.size
        padded = torch.cat([x, x.new_zeros(spare)], dim=axis)
        return padded.chunk(self.team.size, axis)[self.team.rank].contiguous()

    def join(self, x: Tensor, tokens: int) -> Tensor:
        return self.team.gather(x).transpose(0, 1).flatten(1, 2)[:, :tokens]

    @contextlib.contextmanager
    def attending(self, model: Any, mask: Tensor | None, *streams: Tensor) -> Iterator[None]:
        """diffusers' own context parallelism needs token counts that divide, and four collectives a block."""
        masks = [mask, *[None] * (len(streams) - 1)]
        spanning = _Spanning(self.team, _key_bias(list(zip(streams, masks)), self.team.size))
        processors = model.attn_processors.values()
        for processor in processors:
            processor._parallel_config = spanning
        try:
            with replacing(next(iter(processors)), "dispatch_attention_fn", _dispatch):
                yield
        finally:
            for processor in processors:
                processor._parallel_config = None

    def attend(self, img: QKV, txt: QKV, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        attended = _attend(self.team, [img, txt], bias)
        on_img, on_txt = attended.split([img.q.shape[1], txt.q.shape[1]], dim=1)
        return on_img, on_txt

    def __call__(self, dit: DiT, whole: Embedded) -> Tensor:
        """The picture's tokens after the last block, (B, N, D), alike on all ranks."""
        team = self.team
        shares = (_shares(x, team.size)[:, team.rank] for x in (whole.img, whole.txt, whole.rope))
        # Copies have the strides of a block's output, so the first block needs no compiling of its own.
        img, txt, rope = (share.clone(memory_format=torch.contiguous_format) for share in shares)
        bias = _key_bias([(whole.img, None), (whole.txt, whole.mask)], team.size)
        dit.set_attention(self.attend)
        try:
            for block in dit.double_blocks:
                img, txt = block(img, txt, whole.vec, rope, bias)
        finally:
            dit.set_attention(joint_attention)
        return self.join(img, whole.img.shape[1])
