"""The layers of SDXL's UNet, and its VAE's decoder, over diffusers' own modules and weights.

Written out here, they run on a band as on a whole picture, stay channels-last, take the text's keys and values
ready-made, and export with any height and width.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import linfusion
from .bands import Bands


def moments(x: Tensor, groups: int) -> Tensor:
    """Returns each group's mean and variance, (2, B, groups). They are in fp32, since 300 squared overflows fp16."""
    # The CPU's GroupNorm kernel finds both in one pass. CUDA's would copy x.
    if x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling():
        batch, channels, height, width = x.shape
        x = x.contiguous(memory_format=torch.channels_last)
        _, mean, inverse_deviation = torch.native_group_norm(x, None, None, batch, channels, height * width, groups, 0)
        return torch.stack([mean, inverse_deviation.pow_(-2)])
    means = x.mean((2, 3), keepdim=True, dtype=torch.float32)  # by channel first, which is fast channels-last
    centred = x - means
    within = centred.mul_(centred).mean((2, 3)).view(len(x), groups, -1).mean(2)
    between, mean = torch.var_mean(means.view(len(x), groups, -1), dim=2, correction=0)
    return torch.stack([mean, within + between])


def normalise(norm: nn.GroupNorm, x: Tensor, statistics: Tensor, silu: bool) -> Tensor:
    mean, variance = statistics[..., None]  # each (B, groups, 1)
    scale = norm.weight.view(norm.num_groups, -1) * (variance + norm.eps).rsqrt()
    shift = norm.bias.view(norm.num_groups, -1) - mean * scale
    x = torch.addcmul(shift.view(len(x), -1, 1, 1), x, scale.view(len(x), -1, 1, 1)).to(x.dtype)
    return F.silu(x, inplace=True) if silu else x


def attend(q: Tensor, kv: Tensor, heads: int) -> Tensor:
    """Attends from queries (B, N, C) to keys beside values (B, M, 2C), and returns (B, N, C)."""
    q, k, v = (t.unflatten(-1, (heads, -1)).transpose(1, 2) for t in (q, *kv.chunk(2, dim=-1)))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def project(attention: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns an attention layer's queries, and its keys beside its values."""
    if not hasattr(attention, "qkv"):
        return attention.to_q(x), torch.cat([attention.to_k(x), attention.to_v(x)], dim=-1)
    qkv = F.linear(x, attention.qkv)
    return qkv[..., : x.shape[-1]], qkv[..., x.shape[-1] :]


def before_exchange(block: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """Runs a transformer block up to its exchange. Returns queries, and keys and values or LinFusion's state."""
    return (linfusion.summarise if hasattr(block.attn1, "to_q_") else project)(block.attn1, block.norm1(x))


def after_exchange(block: Any, x: Tensor, q: Tensor, shared: Tensor, text_kv: Tensor) -> Tensor:
    """Runs the rest of a transformer block. `shared` is the whole picture's keys and values, or LinFusion's state."""
    own, cross = block.attn1, block.attn2
    x = x + own.to_out[0](linfusion.attend(q, shared) if hasattr(own, "to_q_") else attend(q, shared, own.heads))
    x = x + cross.to_out[0](attend(cross.to_q(block.norm2(x)), text_kv, cross.heads))
    value, gate = block.ff.net[0].proj(block.norm3(x)).chunk(2, dim=-1)
    return x + block.ff.net[2](value * F.gelu(gate))


class Layers:
    """The layers that look beyond one pixel, on this rank's band or, with no `bands`, on the whole picture."""

    def __init__(self, bands: Bands | None = None, compiled: bool = False) -> None:
        self.bands = bands

        def maybe(function: Callable[..., Any]) -> Callable[..., Any]:
            return torch.compile(function, fullgraph=True, dynamic=False) if compiled else function

        # Only the arithmetic between exchanges is compiled. Blocks of one shape share their kernels.
        self._moments, self._normalise = maybe(moments), maybe(normalise)
        self._before, self._after = maybe(before_exchange), maybe(after_exchange)
        self._own_norm = compiled  # compiled, our GroupNorm stays channels-last; PyTorch's CUDA kernel does not

    def norm(self, norm: nn.GroupNorm, x: Tensor, conv: Any = None) -> Tensor:
        """Applies GroupNorm and, if `conv` is given, SiLU and that convolution."""
        bands, silu = self.bands, conv is not None
        if not bands and not self._own_norm:
            return conv(F.silu(norm(x))) if silu else norm(x)
        statistics = self._moments(x, norm.num_groups)
        raw_halo = bands is not None and silu and not bands.stale
        if bands:
            statistics, x = bands.statistics(norm, statistics, x, halo=raw_halo)
        x = self._normalise(norm, x, statistics, silu)
        return self.conv(conv, x, has_halo=raw_halo) if silu else x

    def conv(self, conv: nn.Conv2d, x: Tensor, has_halo: bool = False) -> Tensor:
        if not (bands := self.bands):
            return conv(x)
        x = bands.clear_border(bands.keep_halo(conv, x) if has_halo else bands.halo(conv, x))
        return F.conv2d(x, conv.weight, conv.bias, conv.stride, (0, 1))

    def conv_in(self, conv: nn.Conv2d, whole: Tensor) -> Tensor:
        """Convolves this rank's band of the input. Every rank has the whole input, so this halo is never stale."""
        if bands := self.bands:
            whole = F.pad(whole, (0, 0, 1, 1)).narrow(2, bands.start, bands.heights[bands.index] + 2)
        whole = whole if torch.compiler.is_exporting() else whole.contiguous(memory_format=torch.channels_last)
        return F.conv2d(whole, conv.weight, conv.bias, padding=(0 if bands else 1, 1))

    def resnet(self, block: Any, x: Tensor, time: Tensor | None = None) -> Tensor:
        h = self.norm(block.norm1, x, block.conv1)
        h = h if time is None else h + block.time_emb_proj(time)[:, :, None, None]
        return self.norm(block.norm2, h, block.conv2) + (x if block.conv_shortcut is None else block.conv_shortcut(x))

    def transformer(self, module: Any, x: Tensor, text_kv: dict[nn.Module, Tensor]) -> Tensor:
        def pointwise(layer: nn.Linear | nn.Conv2d, tokens: Tensor) -> Tensor:  # a convolution is 1 x 1 here
            return F.linear(tokens, layer.weight.flatten(1), layer.bias)

        tokens = pointwise(module.proj_in, self.norm(module.norm, x).permute(0, 2, 3, 1).flatten(1, 2))
        for block in module.transformer_blocks:
            q, shared = self._before(block, tokens)
            if self.bands:
                shared = (self.bands.average if hasattr(block.attn1, "to_q_") else self.bands.gather)(block, shared)
            tokens = self._after(block, tokens, q, shared, text_kv[block])
        return x + pointwise(module.proj_out, tokens).unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)


def decode(vae: Any, latents: Tensor, layers: Layers) -> Tensor:
    """Decodes this rank's band of pixels from the whole latent, with an AutoencoderKL."""
    decoder = vae.decoder
    x = layers.conv_in(decoder.conv_in, latents if vae.post_quant_conv is None else vae.post_quant_conv(latents))
    for resnet, attention in itertools.zip_longest(decoder.mid_block.resnets, decoder.mid_block.attentions):
        x = layers.resnet(resnet, x)
        if attention is not None:
            q, kv = project(attention, layers.norm(attention.group_norm, x).permute(0, 2, 3, 1).flatten(1, 2))
            tokens = attend(q, layers.bands.gather(attention, kv) if layers.bands else kv, attention.heads)
            x = x + attention.to_out[0](tokens).unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)
    for block in decoder.up_blocks:  # every band doubles, so the bands' shares stay those of level 0
        for resnet in block.resnets:
            x = layers.resnet(resnet, x)
        for up in block.upsamplers or ():
            x = layers.conv(up.conv, F.interpolate(x, scale_factor=2.0))
    return layers.norm(decoder.conv_norm_out, x, decoder.conv_out)
