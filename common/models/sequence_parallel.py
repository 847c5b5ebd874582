"""Sequence parallelism: each rank of a team takes a model's blocks over its share of the tokens. It is exact.

Only attention looks beyond a token. Shares are padded to one length, and attention leaves that padding out.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import UserError, one_line
from ..runtime.teams import Team
from .dit_block import QKV
from .tokens import spare_keys

Stream = tuple[Tensor, Tensor | None]  # all tokens (B, N, ...) of the picture or of the text, and their mask


def _shares(x: Tensor, count: int, fill: float = 0.0) -> Tensor:
    """Pads and splits (B, N, ...) into (B, count, ceil(N / count), ...)."""
    padding = (0, 0) * (x.ndim - 2) + (0, -x.shape[1] % count)
    return F.pad(x, padding, value=fill).unflatten(1, (count, -1))


def _real_keys(streams: Sequence[Stream], count: int) -> Tensor | None:
    """Tells the keys from the padding, in the order in which they arrive: by rank, and within a rank by stream.

    Returns a bias (B, 1, 1, keys) if a stream has a mask. Otherwise it returns their places, which spares attention a
    mask, or None if nothing is padded.
    """
    if all(mask is None for _, mask in streams):
        sizes = [tokens.shape[1] for tokens, _ in streams]
        if not any(size % count for size in sizes):
            return None
        places, start = [], 0
        for rank, size in ((rank, size) for rank in range(count) for size in sizes):
            each = math.ceil(size / count)
            own = min(max(size - rank * each, 0), each)
            places.append(torch.arange(start, start + own, device=streams[0][0].device))
            start += each
        return torch.cat(places)
    shares = []
    for tokens, mask in streams:
        bias = tokens.new_zeros(tokens.shape[:2])
        shares.append(_shares(bias if mask is None else bias.masked_fill(~mask.bool(), -math.inf), count, -math.inf))
    bias = torch.cat(shares, dim=2).flatten(1)
    return F.pad(bias, (0, spare_keys(bias.shape[1])), value=-math.inf)[:, None, None]


def _attention(q: Tensor, k: Tensor, v: Tensor, keys: Tensor | None, backend: str | None) -> Tensor:
    """Attends over (B, heads, tokens, d). A bias is left to PyTorch, since other backends refuse or misread one."""
    if keys is not None and keys.is_floating_point():
        if keys.shape[3] > k.shape[2]:
            k, v = (F.pad(x, (0, 0, 0, keys.shape[3] - x.shape[2])) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, keys)
    if keys is not None:
        k, v = k.index_select(2, keys), v.index_select(2, keys)
    if backend is None:
        return F.scaled_dot_product_attention(q, k, v)
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    return dispatch_attention_fn(*(x.transpose(1, 2) for x in (q, k, v)), backend=backend).transpose(1, 2)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim=1)


def _tokens_first(streams: Sequence[tuple[Tensor, ...]]) -> Tensor:
    """Stacks the streams as (n, B, parts, heads, d). With the tokens first, the ranks' shares join without a copy."""
    return torch.stack([_joined(parts).transpose(0, 1) for parts in zip(*streams)], dim=2)


def _gather_keys(team: Team, streams: Sequence[QKV], keys: Tensor | None, backend: str | None) -> Tensor:
    """Attends from this rank's queries to all ranks' keys and values, in one collective, for any number of heads."""
    q = _joined([stream.q for stream in streams]).transpose(1, 2)  # (B, heads, n, d)
    everyone = team.gather(_tokens_first([stream[1:] for stream in streams])).flatten(0, 1)
    k, v = everyone.permute(2, 1, 3, 0, 4)  # each (B, heads, ranks * n, d)
    return _attention(q, k, v, keys, backend).transpose(1, 2).flatten(2)


def _exchange_heads(team: Team, streams: Sequence[QKV], keys: Tensor | None, backend: str | None) -> Tensor:
    """Attends over all tokens of some heads on each rank, and hands the results back (Ulysses, arXiv 2309.14509)."""
    by_heads = _tokens_first(streams).unflatten(3, (team.size, -1)).movedim(3, 0)  # (ranks, n, B, 3, h, d)
    q, k, v = team.all_to_all(by_heads).flatten(0, 1).permute(2, 1, 3, 0, 4)  # each (B, h, ranks * n, d)
    attended = _attention(q, k, v, keys, backend)
    by_tokens = attended.permute(2, 0, 1, 3).unflatten(0, (team.size, -1))  # (ranks, n, B, h, d)
    return team.all_to_all(by_tokens).permute(2, 1, 0, 3, 4).flatten(2)


@dataclass(frozen=True)
class Share:
    """One rank's part of the tokens. Every rank of the team gives the model the same inputs."""

    team: Team = Team()  # noqa: RUF009 (it is frozen)
    backend: str | None = None  # one of diffusers' attention backends, in place of PyTorch's own choice

    @property
    def is_partial(self) -> bool:
        return self.team.size > 1

    def cut(self, x: Tensor) -> Tensor:
        """Returns this rank's tokens of `x`, padded with zeros to the length of the others'."""
        if not self.is_partial:
            return x
        spare = x.new_zeros(x.shape[0], -x.shape[1] % self.team.size, *x.shape[2:])
        return torch.cat([x, spare], dim=1).chunk(self.team.size, 1)[self.team.rank].contiguous()

    def join(self, x: Tensor, tokens: int) -> Tensor:
        """Undoes `cut`, along axis 1."""
        return self.team.gather(x).transpose(0, 1).flatten(1, 2)[:, :tokens] if self.is_partial else x

    def real_keys(self, *streams: Stream) -> Tensor | None:
        """Returns the `keys` for `attend`. The streams are in the order in which the model's attention joins them."""
        return _real_keys(streams, self.team.size)

    def attend(self, streams: Sequence[QKV], keys: Tensor | None = None) -> Tensor:
        """Returns this rank's (B, n, D). An all-to-all moves 2 / ranks of a gather's bytes, in two collectives.

        diffusers' own context parallelism needs token counts that divide, and four collectives a block.
        """
        if not self.is_partial:
            q, k, v = (_joined(parts).transpose(1, 2) for parts in zip(*streams))
            return _attention(q, k, v, keys, self.backend).transpose(1, 2).flatten(2)
        by_heads = self.team.size > 2 and streams[0].q.shape[2] % self.team.size == 0
        return (_exchange_heads if by_heads else _gather_keys)(self.team, streams, keys, self.backend)

    def alone(self) -> "Share":
        """Returns the share for an attention whose keys are all on this rank."""
        return Share(backend=self.backend)


WHOLE = Share()


def check_backend(name: str, device: torch.device, dtype: torch.dtype) -> None:
    """Refuses an attention backend that is unknown, is not installed, or gives a wrong result on this device."""
    from diffusers.models.attention_dispatch import AttentionBackendName, attention_backend

    if name not in (known := [each.value for each in AttentionBackendName]):
        raise UserError(f"--attention must be one of {', '.join(known)}, not {name!r}")
    q, k, v = torch.randn(3, 1, 2, 128, 128, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    try:
        with attention_backend(name):  # this checks the backend's package, and fetches a kernel from the hub
            found = _attention(q, k, v, None, name)
    except Exception as error:
        raise UserError(f"--attention {name} can't run here: {one_line(error)}") from error
    if not (found - _attention(q, k, v, None, None)).norm() < 0.2 * found.norm():
        raise UserError(f"--attention {name} gives wrong results on this device: leave it out")
