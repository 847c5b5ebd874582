"""The attention layers of diffusers' transformers, with their weights and with forward passes of ours.

These rotate in one pass, take q, k and v from one product where `fusing` has joined them, and span a team of ranks.
A block hands its `Layout` to them unread, in the place of diffusers' RoPE table.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .dit_block import QKV
from .sequence_parallel import WHOLE, Share

# A joined layer -> the layers of an attention that it stands for.
JOINED = {"to_qkv": ("to_q", "to_k", "to_v"), "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj")}


def rope_of(cosines: Tensor, sines: Tensor) -> Tensor:
    """Returns a table (1 or B, N, 1, d) of alternating cosines and sines, from those of each pair: ([B,] N, d / 2)."""
    table = torch.stack([cosines, sines], dim=-1).flatten(-2).float()
    return table.reshape(-1, table.shape[-2], 1, table.shape[-1])


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """Applies RoPE to the neighbouring pairs of x (B, N, heads, d), in fp32."""
    pairs, turns = x.float().unflatten(-1, (-1, 2)), rope.unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():  # Inductor fuses no complex numbers
        (a, b), (cos, sin) = pairs.unbind(-1), turns.unbind(-1)
        return torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1).flatten(-2).to(x.dtype)
    return torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(turns)).flatten(-2).to(x.dtype)


class Layout(NamedTuple):
    """Where a block's tokens are: their positions, their ranks, and which of them are padding."""

    rope: Tensor  # for this rank's tokens
    share: Share = WHOLE
    keys: Tensor | None = None  # from `Share.real_keys`

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Returns (B, N, D), given normalised q and k, and v, each (B, N, heads, d)."""
        return self.share.attend([QKV(rotate(q, self.rope), rotate(k, self.rope), v)], self.keys)


def joint_layout(
    share: Share, ropes: Sequence[Tensor], text: Tensor, picture: Tensor, mask: Tensor | None = None
) -> Layout:
    """Returns the layout of this rank's share of the text and then the picture, given their tokens and tables."""
    rope = torch.cat([share.cut(table) for table in ropes], dim=1)
    return Layout(rope, share, share.real_keys((text, mask), (picture, None)))


def rms_norm(norm: Any, x: Tensor) -> Tensor:
    return x if norm is None else F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)  # diffusers' own takes six passes


def project(attention: nn.Module, x: Tensor, joined: str = "to_qkv") -> tuple[Tensor, ...]:
    """Returns q, k and v, each (B, N, D)."""
    if hasattr(attention, joined):
        return getattr(attention, joined)(x).chunk(3, dim=-1)
    return tuple(getattr(attention, name)(x) for name in JOINED[joined])


def in_heads(qkv: tuple[Tensor, ...], heads: int, q_norm: Any, k_norm: Any) -> QKV:
    q, k, v = (each.unflatten(-1, (heads, -1)) for each in qkv)
    return QKV(rms_norm(q_norm, q), rms_norm(k_norm, k), v)


class JointAttention(nn.Module):
    """Attention over one stream of tokens, or over the text's and the picture's, which have their own weights."""

    is_fusable = True

    def forward(
        self: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        image_rotary_emb: Layout | None = None,
        freqs_cis: Layout | None = None,
        **_: object,
    ) -> Any:
        layout: Any = freqs_cis if image_rotary_emb is None else image_rotary_emb  # the former is Z-Image's name
        picture = in_heads(project(self, hidden_states), self.heads, self.norm_q, self.norm_k)
        if encoder_hidden_states is None:
            attended = layout.attend(*picture)
            return attended if getattr(self, "to_out", None) is None else self.to_out[0](attended)
        text = project(self, encoder_hidden_states, "to_added_qkv")
        text = in_heads(text, self.heads, self.norm_added_q, self.norm_added_k)
        joint = [torch.cat(pair, dim=1) for pair in zip(text, picture)]
        del text, picture
        on_text, on_picture = layout.attend(*joint).tensor_split([encoder_hidden_states.shape[1]], dim=1)
        return self.to_out[0](on_picture), self.to_add_out(on_text)
