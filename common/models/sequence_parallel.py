"""Sequence parallelism: each rank of a team takes a model's blocks over its share of the tokens. It is exact.

Only attention looks beyond a token. Shares are padded to one length, and the padding is masked as the text's is.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..runtime.teams import Team
from .dit_block import QKV
from .tokens import spare_keys

Stream = tuple[Tensor, Tensor | None]  # all tokens (B, N, ...) of the picture or of the text, and their mask


def _shares(x: Tensor, count: int, fill: float = 0.0) -> Tensor:
    """Pads and splits (B, N, ...) into (B, count, ceil(N / count), ...)."""
    padding = (0, 0) * (x.ndim - 2) + (0, -x.shape[1] % count)
    return F.pad(x, padding, value=fill).unflatten(1, (count, -1))


def _key_bias(streams: Sequence[Stream], count: int) -> Tensor | None:
    """Returns a bias (B, 1, 1, keys), in the order in which the keys arrive: by rank, and within a rank by stream."""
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
    """Stacks the streams as (n, B, parts, heads, d). With the tokens first, the ranks' shares join without a copy."""
    return torch.stack([_joined(parts).transpose(0, 1) for parts in zip(*streams)], dim=2)


def _gather_keys(team: Team, streams: Sequence[QKV], bias: Tensor | None) -> Tensor:
    """Attends from this rank's queries to all ranks' keys and values, in one collective, for any number of heads."""
    q = _joined([stream.q for stream in streams]).transpose(1, 2)  # (B, heads, n, d)
    everyone = team.gather(_tokens_first([stream[1:] for stream in streams])).flatten(0, 1)
    k, v = everyone.permute(2, 1, 3, 0, 4)  # each (B, heads, ranks * n, d)
    return _attention(q, k, v, bias).transpose(1, 2).flatten(2)


def _exchange_heads(team: Team, streams: Sequence[QKV], bias: Tensor | None) -> Tensor:
    """Attends over all tokens of some heads on each rank, and hands the results back (Ulysses, arXiv 2309.14509)."""
    by_heads = _tokens_first(streams).unflatten(3, (team.size, -1)).movedim(3, 0)  # (ranks, n, B, 3, h, d)
    q, k, v = team.all_to_all(by_heads).flatten(0, 1).permute(2, 1, 3, 0, 4)  # each (B, h, ranks * n, d)
    attended = _attention(q, k, v, bias)
    by_tokens = attended.permute(2, 0, 1, 3).unflatten(0, (team.size, -1))  # (ranks, n, B, h, d)
    return team.all_to_all(by_tokens).permute(2, 1, 0, 3, 4).flatten(2)


@dataclass(frozen=True)
class Share:
    """One rank's part of the tokens. Every rank of the team gives the model the same inputs."""

    team: Team = Team()  # noqa: RUF009 (it is frozen)

    @property
    def is_partial(self) -> bool:
        return self.team.size > 1

    def cut(self, x: Tensor, axis: int = 1) -> Tensor:
        """Returns this rank's tokens of `x`, padded with zeros to the length of the others'."""
        if not self.is_partial:
            return x
        spare = list(x.shape)
        spare[axis] = -x.shape[axis] % self.team.size
        padded = torch.cat([x, x.new_zeros(spare)], dim=axis)
        return padded.chunk(self.team.size, axis)[self.team.rank].contiguous()

    def join(self, x: Tensor, tokens: int) -> Tensor:
        """Undoes `cut`, along axis 1."""
        return self.team.gather(x).transpose(0, 1).flatten(1, 2)[:, :tokens] if self.is_partial else x

    def key_bias(self, *streams: Stream) -> Tensor | None:
        """Returns the bias for `attend`. The streams are in the order in which the model's attention joins them."""
        return _key_bias(streams, self.team.size)

    def attend(self, streams: Sequence[QKV], bias: Tensor | None) -> Tensor:
        """Returns this rank's (B, n, D). An all-to-all moves 2 / ranks of a gather's bytes, in two collectives."""
        by_heads = self.team.size > 2 and streams[0].q.shape[2] % self.team.size == 0
        return (_exchange_heads if by_heads else _gather_keys)(self.team, streams, bias)

    @contextlib.contextmanager
    def attending(self, layers: nn.Module, *streams: Stream) -> Iterator[None]:
        """Makes the self-attention in diffusers' `layers` span the team.

        diffusers' own context parallelism needs token counts that divide, and four collectives a block.
        """
        modules = layers.modules() if self.is_partial else ()
        processors: list[Any] = [module.processor for module in modules if hasattr(module, "processor")]
        spanning = _Spanning(self, self.key_bias(*streams)) if processors else None
        for processor in processors:
            _let_attention_span(type(processor).__module__)
            processor._parallel_config = spanning
        try:
            yield
        finally:
            for processor in processors:
                processor._parallel_config = None


WHOLE = Share()


class _Spanning(NamedTuple):
    share: Share
    bias: Tensor | None


@functools.cache
def _let_attention_span(module_name: str) -> None:
    """Patches a module of diffusers, once, to take the `_parallel_config` that `Share.attending` gives processors.

    Any other call goes to diffusers' attention as before. Its list of backends is closed, so there is no other way in.
    """
    module: Any = sys.modules[module_name]
    dispatch = module.dispatch_attention_fn

    def dispatch_or_span(query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Tensor:
        spanning = options.get("parallel_config")
        if not isinstance(spanning, _Spanning):
            return dispatch(query, key, value, *args, **options)
        return spanning.share.attend([QKV(query, key, value)], spanning.bias).view(query.shape)

    module.dispatch_attention_fn = dispatch_or_span
