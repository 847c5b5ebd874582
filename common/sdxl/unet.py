"""The forward pass of SDXL's UNet, over diffusers' own modules and weights."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import UserError
from .layers import Layers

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
