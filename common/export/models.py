"""What is exported of the DiT, SDXL's UNet and its VAE: the function, its inputs and their dynamic axes."""

import math
from typing import Any

from torch import Tensor

from ..errors import UserError
from ..models.dit import DiT
from ..sdxl.layers import Layers, decode
from ..sdxl.unet import UNet, text_keys_and_values, transformer_blocks
from ..sparse import patch_grid
from ..trt.ranges import Span
from .onnx import Axis, Export


def _axis(name: str, sizes: Span, per_unit: int, multiple: int = 1) -> Axis:
    if wrong := [size for size in sizes if size % per_unit]:
        raise UserError(f"--{name} must be in multiples of {per_unit} for this model, not {wrong[0]}")
    return Axis(name, Span(*(size // per_unit for size in sizes)), multiple)


def _rows(batch: Span) -> Axis:
    """With guidance the model sees each picture twice."""
    return Axis("batch", Span(batch.min, 2 * batch.opt, 2 * batch.max))


def dit_export(model: DiT, ranges: dict[str, Span], spatial: int, temporal: int) -> Export:
    config, rows, text = model.config, _rows(ranges["batch"]), Axis("text_len", ranges["text_len"])
    pt, ph, pw = config.patch_size
    latent_frames = Span(*(1 + (n - 1) // temporal for n in ranges["frames"]))
    if any((n - 1) % temporal for n in ranges["frames"]):
        raise UserError(f"this model's VAE takes {temporal}k+1 frames, not --frames {ranges['frames']}")
    frames = latent_frames.min if latent_frames.min == latent_frames.max else _axis("frames", latent_frames, pt, pt)
    height, width = (
        _axis("height", ranges["height"], spatial * ph, ph),
        _axis("width", ranges["width"], spatial * pw, pw),
    )
    inputs: dict[str, list[int | Axis]] = {
        "latents": [rows, config.out_channels, frames, height, width],
        "timestep": [rows],
        "text": [rows, text, config.text_dim],
        "mask": [rows, text],
    }
    inputs |= {"pooled": [rows, config.pooled_dim]} if config.pooled_dim else {}

    def attention(units: dict[str, int]) -> int:
        tokens = math.prod(patch_grid(export.shape("latents", units)[2:], config.patch_size)) + units["text_len"]
        return units["batch"] * config.num_attention_heads * tokens**2

    export = Export(model, model, inputs, attention)
    return export


def unet_export(unet: Any, ranges: dict[str, Span], spatial: int) -> Export:
    rows, config = _rows(ranges["batch"]), unet.config
    if config.time_cond_proj_dim:
        raise UserError("a UNet that is told its guidance, as LCM's is, can't be exported: run it without an engine")
    inputs: dict[str, list[int | Axis]] = {
        "sample": [rows, config.in_channels, *(_axis(name, ranges[name], spatial) for name in ("height", "width"))],
        "timestep": [rows],
        "text": [rows, Axis("text_len", ranges["text_len"]), config.cross_attention_dim],
        "pooled": [rows, config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim],
        "time_ids": [rows, 6],
    }

    def run(sample: Tensor, timestep: Tensor, text: Tensor, pooled: Tensor, time_ids: Tensor) -> Tensor:
        dtype = unet.conv_in.weight.dtype
        text_kv = text_keys_and_values(unet, text.to(dtype))
        return UNet(unet, Layers())(sample, timestep, text_kv, pooled.to(dtype), time_ids)

    heads = transformer_blocks(unet)[0].attn1.heads
    return Export(unet, run, inputs, lambda u: u["batch"] * heads * (u["height"] * u["width"] // 4) ** 2)


def vae_export(vae: Any, ranges: dict[str, Span], spatial: int) -> Export:
    sides = [_axis(name, ranges[name], spatial) for name in ("height", "width")]

    def run(latent: Tensor) -> Tensor:
        latent = latent.to(next(vae.parameters()).dtype)
        return decode(vae, latent, Layers()) if hasattr(vae, "post_quant_conv") else vae.decode(latent)[0]

    return Export(
        vae, run, {"latent": [1, vae.config.latent_channels, *sides]}, lambda u: (u["height"] * u["width"]) ** 2
    )
