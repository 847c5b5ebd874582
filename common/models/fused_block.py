"""The DiT's block for training, with Triton kernels between its matrix products. `dit_block` says what it computes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.gelu import Gelu
from ..kernels.heads import Join
from ..kernels.residual import Add, AddAndModulate, Modulate
from .dit_block import QKV, Bias, Block, Modulation, Stream, modulations
from .packing import Packing


def _linear(layer: nn.Linear, x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the layer's output, and its bias for the next kernel, which sums that gradient without an extra pass."""
    if type(layer) is not nn.Linear:  # the layer has a LoRA, or is in FP8
        return layer(x), layer.bias.detach()
    return F.linear(x, layer.weight, layer.bias.detach()), layer.bias


def _project(stream: Stream, x: Tensor, mod: Modulation) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Returns x, and this stream's arguments for `Join`."""
    x, normed = Modulate.apply(x, mod.shift, mod.scale)
    norms = torch.stack([stream.attn_q_norm.weight, stream.attn_k_norm.weight])
    return x, (*_linear(stream.attn_qkv, normed), norms)


def _update(stream: Stream, x: Tensor, attended: Tensor, attn_mod: Modulation, mlp_mod: Modulation) -> Tensor:
    up, _, down = stream.mlp.net
    branch = _linear(stream.attn_proj, attended.contiguous())
    x, normed = AddAndModulate.apply(x, *branch, attn_mod.gate, mlp_mod.shift, mlp_mod.scale)
    hidden = Gelu.apply(*_linear(up.proj, normed))
    return Add.apply(x, *_linear(down, hidden), mlp_mod.gate)


def run(
    block: Block, img: Tensor, txt: Tensor, vec: Tensor, rope: Tensor, bias: Bias, packing: Packing | None
) -> tuple[Tensor, Tensor]:
    img_layers = block.stream("img")
    txt_layers = block.stream("txt")
    img_attn_mod, img_mlp_mod = modulations(img_layers, vec)
    txt_attn_mod, txt_mlp_mod = modulations(txt_layers, vec if packing is None else packing.vec)

    img, of_img = _project(img_layers, img, img_attn_mod)
    txt, of_txt = _project(txt_layers, txt, txt_attn_mod)
    if packing is not None:
        of_txt = (packing.spread(of_txt[0]), *of_txt[1:])
    qkv, lengths = Join.apply(*of_img, *of_txt, rope), [img.shape[1], of_txt[0].shape[1]]  # (B, N + L, heads, d)
    if bias is None or isinstance(bias, Tensor):
        q, k, v = (x.transpose(1, 2) for x in qkv)
        on_img, on_txt = F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2).split(lengths, dim=1)
    else:
        on_img, on_txt = bias.attend(*(QKV(*parts) for parts in zip(*(x.split(lengths, dim=1) for x in qkv))))

    img = _update(img_layers, img, on_img, img_attn_mod, img_mlp_mod)
    if not block.last:
        on_txt = on_txt if packing is None else packing.pack(on_txt)
        txt = _update(txt_layers, txt, on_txt, txt_attn_mod, txt_mlp_mod)
    return img, txt
