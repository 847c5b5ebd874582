"""The forward pass of SDXL's UNet, over diffusers' own modules and weights."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import UserError
from .layers import Layers

# This forward pass assumes these values in a UNet's config.
SUPPORTED = {
    "addition_embed_type": "text_time",
    "act_fn": "silu",
    "resnet_time_scale_shift": "default",
    "downsample_padding": 1,
    "conv_in_kernel": 3,
    "conv_out_kernel": 3,
    "mid_block_scale_factor": 1,
    **dict.fromkeys(("class_embed_type", "num_class_embeds", "encoder_hid_dim_type"), None),
    **dict.fromkeys(("center_input_sample", "only_cross_attention", "dual_cross_attention"), False),
}


def check_unet(unet: Any) -> None:
    inpainting = unet.config.in_channels == 2 * unet.config.out_channels + 1
    for key, value in (SUPPORTED | ({} if inpainting else {"in_channels": unet.config.out_channels})).items():
        if unet.config[key] != value:
            raise UserError(f"the UNet has {key}={unet.config[key]!r}, not {value!r}: use an SDXL model")


def transformer_blocks(unet: nn.Module) -> list[Any]:
    return [module for module in unet.modules() if hasattr(module, "attn2")]


def tune(unet: Any) -> None:
    """Makes the weights channels-last, and fuses q, k and v into one matrix, of which the three become views."""
    unet.to(memory_format=torch.channels_last)
    for block in transformer_blocks(unet):
        attention = block.attn1
        if not hasattr(attention, "to_q_") and not hasattr(attention, "qkv"):
            parts = (attention.to_q, attention.to_k, attention.to_v)
            attention.register_buffer("qkv", torch.cat([part.weight.data for part in parts]), persistent=False)
            for part, view in zip(parts, attention.qkv.chunk(3)):
                part.weight.data = view


def convert(unet: Any, dtype: torch.dtype) -> None:
    """Changes the precision of a model that may be tuned: converted one by one, views would become copies."""
    for block in transformer_blocks(unet):
        vars(block.attn1)["_buffers"].pop("qkv", None)
    nn.Module.to(unet, dtype)


def guidance_embedding(scale: float, width: int) -> Tensor:
    """Returns the (1, width) embedding of the scale, for a UNet distilled with guidance (LCM, arXiv 2310.04378)."""
    rates = torch.exp(torch.arange(width // 2) * (-math.log(10000) / (width // 2 - 1)))
    angles = 1000 * (scale - 1) * rates
    return F.pad(torch.cat([angles.sin(), angles.cos()]), (0, width % 2))[None]


def text_keys_and_values(unet: nn.Module, text: Tensor) -> Tensor:
    """Projects text (B, L, D) to all cross-attention layers' keys and values, side by side. They serve every step."""
    parts = [to(text) for block in transformer_blocks(unet) for to in (block.attn2.to_k, block.attn2.to_v)]
    return torch.cat(parts, -1) if parts else text[..., :0]  # a small ControlNet has no attention


class Context(NamedTuple):
    """What every stage of one step is given."""

    time: Tensor  # (B, D)
    text_kv: dict[nn.Module, Tensor]  # the text's keys and values for each transformer block


class _Stage(NamedTuple):
    resnet: Any
    transformer: Any  # None in a stage without attention


def _stages(block: Any) -> list[_Stage]:
    return [_Stage(*pair) for pair in itertools.zip_longest(block.resnets, getattr(block, "attentions", ()))]


class UNet:
    """A UNet2DConditionModel's noise prediction, for this rank's band: `embed`, `down`, `up` and `head`."""

    def __init__(self, unet: Any, layers: Layers, keep_deep: bool = False, controlnets: Sequence[Any] = ()) -> None:
        self.controlnets = controlnets
        self.unet = unet
        self.layers = layers
        self.keep_deep = keep_deep
        self._blocks = transformer_blocks(unet)
        self._deep: dict[torch.Size, Tensor] = {}

    def _run(self, stage: _Stage, x: Tensor, context: Context) -> Tensor:
        x = self.layers.resnet(stage.resnet, x, context.time)
        return x if stage.transformer is None else self.layers.transformer(stage.transformer, x, context.text_kv)

    def _descend(self, levels: int) -> None:
        if self.layers.bands:
            self.layers.bands.level += levels

    def embed(
        self, timestep: Tensor, text_kv: Tensor, pooled: Tensor, time_ids: Tensor, guidance: Tensor | None = None
    ) -> Context:
        unet = self.unet
        sizes = unet.add_time_proj(time_ids.flatten()).view(time_ids.shape[0], -1).to(pooled.dtype)
        time = unet.time_embedding(unet.time_proj(timestep).to(pooled.dtype), guidance)
        time = F.silu(time + unet.add_embedding(torch.cat([pooled, sizes], 1)))
        widths = [2 * block.attn2.to_k.out_features for block in self._blocks]
        return Context(time, dict(zip(self._blocks, text_kv.split(widths, dim=-1))))

    def down(self, x: Tensor, context: Context) -> tuple[Tensor, list[Tensor]]:
        """Runs from `conv_in`'s output through the middle block. Returns its output and the skips, outermost first.

        `x` itself is not among the skips.
        """
        skips = []
        for block in self.unet.down_blocks:
            for stage in _stages(block):
                x = self._run(stage, x, context)
                skips.append(x)
            for halve in block.downsamplers or ():
                x = self.layers.conv(halve.conv, x)
                skips.append(x)
                self._descend(1)
        for stage in _stages(self.unet.mid_block) if self.unet.mid_block else ():
            x = self._run(stage, x, context)
        return x, skips

    def up(self, x: Tensor, skips: list[Tensor], context: Context) -> Tensor:
        """Turns what `down` gives into the deep features for `head`. It empties `skips`, to free them as it goes."""
        for block in self.unet.up_blocks:
            for stage in _stages(block)[: len(skips)]:  # the very last stage is left to `head`
                x = self._run(stage, torch.cat([x, skips.pop()], dim=1), context)
            for double in block.upsamplers or ():
                # Doubling and cropping equals diffusers' resize to an odd size, with no branch on the size.
                height, width = skips[-1].shape[2:]
                x = F.interpolate(x, scale_factor=2.0).narrow(2, 0, height).narrow(3, 0, width)
                self._descend(-1)
                x = self.layers.conv(double.conv, x)
        return x

    def head(self, deep: Tensor, outer: Tensor, context: Context) -> Tensor:
        """Returns the prediction, from the deep features and the output of `conv_in`."""
        x = self._run(_stages(self.unet.up_blocks[-1])[-1], torch.cat([deep, outer], dim=1), context)
        return self.layers.norm(self.unet.conv_norm_out, x, self.unet.conv_out)

    def __call__(
        self, sample: Tensor, timestep: Tensor, text_kv: Tensor, pooled: Tensor, time_ids: Tensor,
        *, stale: bool = False, shallow: bool = False, controls: Sequence[Any] = (), guidance: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Predicts the noise in this rank's band.

        sample (B, 4 or 9, H, W) is the whole latent. timestep (B,) and time_ids (B, 6) are fp32.
        shallow: only the outermost layers run, on the deep features of the last full step (DeepCache).
        controls: what each ControlNet is given. guidance: a distilled UNet's `guidance_embedding`.
        """
        bands = self.layers.bands
        if bands:
            bands.stale = stale
        sample = sample.to(pooled.dtype)
        residuals: list[Tensor] = []  # for `outer`, each skip and the middle
        for net, control in zip(self.controlnets, controls, strict=True):
            own = net.residuals(sample, timestep, pooled, time_ids, control, shallow)
            residuals = list(map(torch.add, residuals, own)) or own
        context = self.embed(timestep, text_kv, pooled, time_ids, guidance)
        outer = self.layers.conv_in(self.unet.conv_in, sample)
        if shallow:
            deep = self._deep[sample.shape]
        else:
            middle, skips = self.down(outer, context)
            if residuals:
                middle = middle + residuals.pop()
                skips = [skip + residuals.pop(1) for skip in skips]
            deep = self.up(middle, skips, context)
            if self.keep_deep:  # in place, since graphs replay into fixed addresses
                self._deep.setdefault(sample.shape, deep).copy_(deep)
        prediction = self.head(deep, outer + residuals[0] if residuals else outer, context)
        if bands:
            bands.finish()
        return prediction
