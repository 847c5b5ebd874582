"""The forward passes of SDXL's UNet and VAE decoder, over diffusers' own modules and weights.

Written out here, they run on a band as on a whole picture, stay channels-last, take the text's keys and values
ready-made, and export with any height and width.
"""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import linfusion
from common.bands import Bands
from common.cli import UserError

# What this forward pass assumes of a UNet's config.
SUPPORTED = {
    "addition_embed_type": "text_time",
    "act_fn": "silu",
    "resnet_time_scale_shift": "default",
    "downsample_padding": 1,
    "conv_in_kernel": 3,
    "conv_out_kernel": 3,
    "mid_block_scale_factor": 1,
    **dict.fromkeys(("time_cond_proj_dim", "class_embed_type", "num_class_embeds", "encoder_hid_dim_type"), None),
    **dict.fromkeys(("center_input_sample", "only_cross_attention", "dual_cross_attention"), False),
}


def check_unet(unet: Any) -> None:
    for key, value in (SUPPORTED | {"in_channels": unet.config.out_channels}).items():
        if unet.config[key] != value:
            raise UserError(f"the UNet has {key}={unet.config[key]!r}, not {value!r}: use a text-to-image SDXL model")


def transformer_blocks(unet: nn.Module) -> list[Any]:
    return [module for module in unet.modules() if hasattr(module, "attn2")]


def tune(unet: Any) -> None:
    """Channels-last weights, and one matrix for q, k and v. The three become views of it, so nothing is held twice."""
    unet.to(memory_format=torch.channels_last)
    for block in transformer_blocks(unet):
        attention = block.attn1
        if not hasattr(attention, "to_q_") and not hasattr(attention, "qkv"):
            parts = (attention.to_q, attention.to_k, attention.to_v)
            attention.register_buffer("qkv", torch.cat([part.weight.data for part in parts]), persistent=False)
            for part, view in zip(parts, attention.qkv.chunk(3)):
                part.weight.data = view


def moments(x: Tensor, groups: int) -> Tensor:
    """(2, B, groups): mean and variance, in fp32 since the square of 300 overflows fp16."""
    means = x.mean((2, 3), keepdim=True, dtype=torch.float32)  # by channel first, which is fast channels-last
    centred = x - means
    within = centred.mul_(centred).mean((2, 3)).view(len(x), groups, -1).mean(2)
    between, mean = torch.var_mean(means.view(len(x), groups, -1), dim=2, correction=0)
    return torch.stack([mean, within + between])


def normalise(norm: Any, x: Tensor, statistics: Tensor, silu: bool) -> Tensor:
    mean, variance = statistics[..., None]  # each (B, groups, 1)
    scale = norm.weight.view(norm.num_groups, -1) * (variance + norm.eps).rsqrt()
    shift = norm.bias.view(norm.num_groups, -1) - mean * scale
    x = torch.addcmul(shift.view(len(x), -1, 1, 1), x, scale.view(len(x), -1, 1, 1)).to(x.dtype)
    return F.silu(x, inplace=True) if silu else x


def attend(q: Tensor, kv: Tensor, heads: int) -> Tensor:
    """(B, N, C) and keys beside values, (B, M, 2C) -> (B, N, C)."""
    q, k, v = (t.unflatten(-1, (heads, -1)).transpose(1, 2) for t in (q, *kv.chunk(2, dim=-1)))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def project(attention: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    if not hasattr(attention, "qkv"):
        return attention.to_q(x), torch.cat([attention.to_k(x), attention.to_v(x)], dim=-1)
    qkv = F.linear(x, attention.qkv)
    return qkv[..., : x.shape[-1]], qkv[..., x.shape[-1] :]


def before_exchange(block: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """A transformer block up to what other bands need: -> queries, and keys and values or LinFusion's state."""
    return (linfusion.summarise if hasattr(block.attn1, "to_q_") else project)(block.attn1, block.norm1(x))


def after_exchange(block: Any, x: Tensor, q: Tensor, shared: Tensor, text_kv: Tensor) -> Tensor:
    own, cross = block.attn1, block.attn2
    x = x + own.to_out[0](linfusion.attend(q, shared) if hasattr(own, "to_q_") else attend(q, shared, own.heads))
    x = x + cross.to_out[0](attend(cross.to_q(block.norm2(x)), text_kv, cross.heads))
    value, gate = block.ff.net[0].proj(block.norm3(x)).chunk(2, dim=-1)
    return x + block.ff.net[2](value * F.gelu(gate))


class Layers:
    """The layers that look beyond one pixel, on this rank's band or, with no `bands`, on the whole picture."""

    def __init__(self, bands: Bands | None = None, compiled: bool = False) -> None:
        self.bands = bands

        def maybe(function: Any) -> Any:
            return torch.compile(function, fullgraph=True, dynamic=False) if compiled else function

        # Only the arithmetic between exchanges is compiled. Blocks of one shape share their kernels.
        self._moments, self._normalise = maybe(moments), maybe(normalise)
        self._before, self._after = maybe(before_exchange), maybe(after_exchange)
        self._own_norm = compiled  # compiled, our GroupNorm stays channels-last; PyTorch's CUDA kernel does not

    def norm(self, norm: Any, x: Tensor, conv: Any = None) -> Tensor:
        """GroupNorm and, given a convolution, SiLU and that."""
        bands, silu = self.bands, conv is not None
        if not bands and not self._own_norm:
            return conv(F.silu(norm(x))) if silu else norm(x)
        statistics = self._moments(x, norm.num_groups)
        raw_halo = bands is not None and silu and not bands.remember
        if bands:
            statistics, x = bands.statistics(norm, statistics, x, halo=raw_halo)
        x = self._normalise(norm, x, statistics, silu)
        return self.conv(conv, x, has_halo=raw_halo) if silu else x

    def conv(self, conv: Any, x: Tensor, has_halo: bool = False) -> Tensor:
        if not (bands := self.bands):
            return conv(x)
        x = bands.clear_border(x if has_halo else bands.halo(conv, x))
        return F.conv2d(x, conv.weight, conv.bias, conv.stride, (0, 1))

    def conv_in(self, conv: Any, whole: Tensor) -> Tensor:
        """Every rank has the whole input, so this halo is free and never stale."""
        if bands := self.bands:
            whole = F.pad(whole, (0, 0, 1, 1)).narrow(2, bands.start, bands.heights[bands.index] + 2)
        whole = whole if torch.compiler.is_exporting() else whole.contiguous(memory_format=torch.channels_last)
        return F.conv2d(whole, conv.weight, conv.bias, padding=(0 if bands else 1, 1))

    def resnet(self, block: Any, x: Tensor, time: Tensor | None = None) -> Tensor:
        h = self.norm(block.norm1, x, block.conv1)
        h = h if time is None else h + block.time_emb_proj(time)[:, :, None, None]
        return self.norm(block.norm2, h, block.conv2) + (x if block.conv_shortcut is None else block.conv_shortcut(x))

    def transformer(self, module: Any, x: Tensor, text_kv: dict[Any, Tensor]) -> Tensor:
        def pointwise(layer: Any, tokens: Tensor) -> Tensor:  # a Linear or a 1x1 convolution
            return F.linear(tokens, layer.weight.flatten(1), layer.bias)

        tokens = pointwise(module.proj_in, self.norm(module.norm, x).permute(0, 2, 3, 1).flatten(1, 2))
        for block in module.transformer_blocks:
            q, shared = self._before(block, tokens)
            if self.bands:
                shared = (self.bands.average if hasattr(block.attn1, "to_q_") else self.bands.gather)(block, shared)
            tokens = self._after(block, tokens, q, shared, text_kv[block])
        return x + pointwise(module.proj_out, tokens).unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)


def text_keys_and_values(unet: nn.Module, text: Tensor) -> Tensor:
    """(B, L, D) -> those of all cross-attention layers, side by side. They are the same at every step."""
    return torch.cat(
        [to(text) for block in transformer_blocks(unet) for to in (block.attn2.to_k, block.attn2.to_v)], -1
    )


class UNet:
    """A UNet2DConditionModel's noise prediction, for this rank's band."""

    def __init__(self, unet: Any, layers: Layers, keep_deep: bool = False) -> None:
        self.unet, self.layers, self.keep_deep = unet, layers, keep_deep
        self._blocks = transformer_blocks(unet)
        self._deep: dict[torch.Size, Tensor] = {}

    def __call__(
        self, sample: Tensor, timestep: Tensor, text_kv: Tensor, pooled: Tensor, time_ids: Tensor,
        *, stale: bool = False, shallow: bool = False,
    ) -> Tensor:  # fmt: skip
        """sample (B, 4, H, W) is the whole latent; timestep (B,) and time_ids (B, 6) are fp32.

        shallow: only the outermost layers run, on the deep features of the last full step (DeepCache).
        """
        unet, layers, bands, dtype = self.unet, self.layers, self.layers.bands, pooled.dtype
        keys = dict(zip(self._blocks, text_kv.split([2 * b.attn2.to_k.out_features for b in self._blocks], dim=-1)))
        sizes = unet.add_time_proj(time_ids.flatten()).view(time_ids.shape[0], -1).to(dtype)
        time = unet.time_embedding(unet.time_proj(timestep).to(dtype))
        time = F.silu(time + unet.add_embedding(torch.cat([pooled, sizes], 1)))
        if bands:
            bands.stale = stale

        def stages(block: Any) -> list[tuple[Any, Any]]:
            return list(itertools.zip_longest(block.resnets, getattr(block, "attentions", ())))

        def run(stage: tuple[Any, Any], x: Tensor) -> Tensor:
            x = layers.resnet(stage[0], x, time)
            return x if stage[1] is None else layers.transformer(stage[1], x, keys)

        def move(levels: int) -> None:
            if bands:
                bands.level += levels

        skips = [layers.conv_in(unet.conv_in, sample.to(dtype))]
        outer = stages(unet.up_blocks[-1])[-1]
        if shallow:
            x = self._deep[sample.shape]
        else:
            for block in unet.down_blocks:
                for stage in stages(block):
                    skips.append(run(stage, skips[-1]))
                for down in block.downsamplers or ():
                    skips.append(layers.conv(down.conv, skips[-1]))
                    move(1)
            x = skips[-1]
            for stage in stages(unet.mid_block) if unet.mid_block else ():
                x = run(stage, x)
            for block in unet.up_blocks:
                for stage in stages(block):
                    x = x if stage == outer else run(stage, torch.cat([x, skips.pop()], dim=1))
                for up in block.upsamplers or ():
                    # Doubling and cropping equals diffusers' resize to an odd size, with no branch on the size.
                    height, width = skips[-1].shape[2:]
                    x = F.interpolate(x, scale_factor=2.0).narrow(2, 0, height).narrow(3, 0, width)
                    move(-1)
                    x = layers.conv(up.conv, x)
            if self.keep_deep:  # in place, since graphs replay into fixed addresses
                self._deep.setdefault(sample.shape, x).copy_(x)
        x = layers.norm(unet.conv_norm_out, run(outer, torch.cat([x, skips.pop()], dim=1)), unet.conv_out)
        if bands:
            bands.finish()
        return x


def decode(vae: Any, latents: Tensor, layers: Layers) -> Tensor:
    """An AutoencoderKL's pixels for this rank's band, from the whole latent."""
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
