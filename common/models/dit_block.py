"""One double-stream block of the DiT, with the parameter names of JoyAI-Image."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .packing import Packing

EPS = 1e-6


class QKV(NamedTuple):
    """Queries, keys and values, each (B, tokens, heads, d). q and k are normalised, and rotated to their positions."""

    q: Tensor
    k: Tensor
    v: Tensor


# (picture, text, bias (B, 1, 1, N + L) or None) -> what the picture's tokens get (B, N, D), and the text's (B, L, D)
Attention = Callable[[QKV, QKV, Tensor | None], tuple[Tensor, Tensor]]


class OwnAttention(Protocol):
    """What a block may be given in place of a bias, to do its attention."""

    def attend(self, img: QKV, txt: QKV) -> tuple[Tensor, Tensor]: ...


Bias = Tensor | OwnAttention | None


def joint_attention(img: QKV, txt: QKV, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Lets every token attend to both streams."""
    q, k, v = (torch.cat(pair, dim=1).transpose(1, 2) for pair in zip(img, txt))  # (B, heads, N + L, d)
    attended = F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2)
    on_img, on_txt = attended.split([img.q.shape[1], txt.q.shape[1]], dim=1)
    return on_img, on_txt


def named(**parts: nn.Module | nn.Parameter) -> Any:
    """Returns a module that only gives its parts the names that the published checkpoints use."""
    module = nn.Module()
    for name, part in parts.items():
        setattr(module, name, part)
    return module


class Stream(NamedTuple):
    """The layers of the picture's tokens, or of the text's. A block holds them as img_NAME and txt_NAME."""

    mod: Any
    attn_qkv: Any
    attn_q_norm: Any
    attn_k_norm: Any
    attn_proj: Any
    mlp: Any


def _new_stream(width: int, heads: int, inner: int) -> Stream:
    net = nn.Sequential(named(proj=nn.Linear(width, inner)), nn.GELU("tanh"), nn.Linear(inner, width))
    return Stream(
        mod=named(modulate_table=nn.Parameter(torch.zeros(1, 6, width))),
        attn_qkv=nn.Linear(width, 3 * width),
        attn_q_norm=nn.RMSNorm(width // heads),
        attn_k_norm=nn.RMSNorm(width // heads),
        attn_proj=nn.Linear(width, width),
        mlp=named(net=net),
    )


class Modulation(NamedTuple):
    """How the timestep steers one branch of a stream. Each is (B, 1, D)."""

    shift: Tensor
    scale: Tensor
    gate: Tensor


def modulations(stream: Stream, vec: Tensor) -> tuple[Modulation, Modulation]:
    """Returns a stream's modulation for the attention, and for the MLP."""
    rows = (stream.mod.modulate_table + vec).chunk(6, dim=1)
    return Modulation(*rows[:3]), Modulation(*rows[3:])


def _modulate(x: Tensor, mod: Modulation) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=EPS) * (1 + mod.scale) + mod.shift


def _rotate(x: Tensor, rope: Tensor) -> Tensor:
    """Applies RoPE to fp32 x (B, N, heads, d). rope (1 or B, N, 2, d) has cos and signed sin of interleaved pairs."""
    swapped = x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
    return x * rope[:, :, :1] + swapped * rope[:, :, 1:]


def _project(stream: Stream, x: Tensor, heads: int, rope: Tensor | None) -> QKV:
    q, k, v = stream.attn_qkv(x).unflatten(-1, (3, heads, -1)).unbind(2)

    def normalise(x: Tensor, norm: nn.RMSNorm) -> Tensor:
        x = F.rms_norm(x.float(), x.shape[-1:], norm.weight.float(), EPS)
        return (x if rope is None else _rotate(x, rope)).to(v.dtype)

    return QKV(normalise(q, stream.attn_q_norm), normalise(k, stream.attn_k_norm), v)


def _update(stream: Stream, x: Tensor, attended: Tensor, attn_mod: Modulation, mlp_mod: Modulation) -> Tensor:
    x = x + stream.attn_proj(attended) * attn_mod.gate
    up, gelu, down = stream.mlp.net
    return x + down(gelu(up.proj(_modulate(x, mlp_mod)))) * mlp_mod.gate


class Block(nn.Module):
    """A block in which picture and text tokens have their own weights and meet in one attention."""

    attention: Attention = staticmethod(joint_attention)
    fused: Callable[..., tuple[Tensor, Tensor]] | None = None  # `fused_block.run`, in place of `forward`

    def __init__(self, width: int, heads: int, mlp_ratio: float, last: bool) -> None:
        super().__init__()
        self.heads = heads
        self.last = last
        inner = int(width * mlp_ratio)
        for prefix in ("img", "txt"):
            for name, layer in _new_stream(width, self.heads, inner)._asdict().items():
                self.add_module(f"{prefix}_{name}", layer)
        if last:  # nothing reads its text output; those weights stay for the checkpoints' sake
            unused = self.stream("txt")
            unused.attn_proj.requires_grad_(False)
            unused.mlp.requires_grad_(False)

    def stream(self, prefix: str) -> Stream:
        return Stream(*(getattr(self, f"{prefix}_{name}") for name in Stream._fields))

    def forward(
        self, img: Tensor, txt: Tensor, vec: Tensor, rope: Tensor, bias: Bias, packing: Packing | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the updated img (B, N, D) and txt (B, L, D), given vec (B, 6, D) and bias (B, 1, 1, N + L).

        With a `Packing`, txt is packed.
        """
        if self.fused is not None:
            return self.fused(self, img, txt, vec, rope, bias, packing)
        img_layers = self.stream("img")
        txt_layers = self.stream("txt")
        img_attn_mod, img_mlp_mod = modulations(img_layers, vec)
        txt_attn_mod, txt_mlp_mod = modulations(txt_layers, vec if packing is None else packing.vec)

        img_qkv = _project(img_layers, _modulate(img, img_attn_mod), self.heads, rope)
        txt_qkv = _project(txt_layers, _modulate(txt, txt_attn_mod), self.heads, None)
        if packing is not None:
            txt_qkv = QKV(*map(packing.spread, txt_qkv))
        if bias is None or isinstance(bias, Tensor):
            on_img, on_txt = self.attention(img_qkv, txt_qkv, bias)
        else:
            on_img, on_txt = bias.attend(img_qkv, txt_qkv)
        del img_qkv, txt_qkv  # before the MLP, where the memory peaks

        img = _update(img_layers, img, on_img, img_attn_mod, img_mlp_mod)
        if not self.last:
            on_txt = on_txt if packing is None else packing.pack(on_txt)
            txt = _update(txt_layers, txt, on_txt, txt_attn_mod, txt_mlp_mod)
        return img, txt
