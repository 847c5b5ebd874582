"""What is exported of the DiT, SDXL's UNet and its VAE: the function, its inputs and their dynamic axes."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError
from ..models.dit import DiT, Embedded, key_bias
from ..sdxl.layers import Layers, decode
from ..sdxl.unet import UNet, text_keys_and_values, transformer_blocks
from ..sparse import patch_grid
from ..trt.ranges import Span
from .onnx import Axis, Export


def _axis(name: str, sizes: Span, per_unit: int, multiple: int = 1) -> Axis:
    if wrong := [size for size in sizes if size % per_unit]:
        raise UserError(f"--{name} must be in multiples of {per_unit} for this model, not {wrong[0]}")
    return Axis(name, Span(*(size // per_unit for size in sizes)), multiple)


def _batch_axis(batch: Span) -> Axis:
    """Returns the batch axis, with opt and max doubled, since with guidance the model sees each picture twice."""
    return Axis("batch", Span(batch.min, 2 * batch.opt, 2 * batch.max))


def _run_editing(model: DiT, *inputs: Tensor) -> Tensor:
    """Runs the DiT for an edit. inputs: the DiT's own, and then what `EditingEngine` makes of the references."""
    *own, patches, rope, present = inputs

    def blocks(dit: DiT, embedded: Embedded, *_: None) -> tuple[Tensor, None]:
        target, txt, vec, target_rope, mask = embedded[:5]
        assert mask is not None
        rows = target.shape[0]
        img = torch.cat([target, dit.tokens(patches).expand(rows, -1, -1)], dim=1)
        table = torch.cat([target_rope, rope], dim=1)
        bias = key_bias(torch.cat([present.expand(rows, -1), mask], dim=1), target)
        for block in dit.double_blocks:
            img, txt = block(img, txt, vec, table, bias)
        return img[:, : target.shape[1]], None

    return model(*own, blocks=blocks)


def _reference_inputs(model: DiT, ranges: dict[str, Span], spatial: int, pixels: int) -> dict[str, list[int | Axis]]:
    """Returns the references' inputs. Each reference has the result's size, or at most so many `pixels`."""
    config, count = model.config, ranges["references"]
    per_token = spatial**2 * math.prod(config.patch_size[1:])
    usual = ranges["height"].opt * ranges["width"].opt // per_token
    most = max(ranges["height"].max * ranges["width"].max, pixels) // per_token
    tokens = Axis("reference_tokens", Span(1, count.opt * usual, count.max * most))
    return {
        "reference_patches": [1, tokens, config.out_channels * math.prod(config.patch_size)],
        "reference_rope": [1, tokens, 2, config.hidden_size // config.num_attention_heads],
        "reference_mask": [1, tokens],
    }


def dit_export(model: DiT, ranges: dict[str, Span], spatial: int, temporal: int, reference_pixels: int = 0) -> Export:
    config, rows, text = model.config, _batch_axis(ranges["batch"]), Axis("text_len", ranges["text_len"])
    pt, ph, pw = config.patch_size
    latent_frames = Span(*(1 + (n - 1) // temporal for n in ranges["frames"]))
    if any((n - 1) % temporal for n in ranges["frames"]):
        raise UserError(f"this model's VAE takes {temporal}k+1 frames, not --frames {ranges['frames']}")
    frames = latent_frames.min if latent_frames.min == latent_frames.max else _axis("frames", latent_frames, pt, pt)
    height = _axis("height", ranges["height"], spatial * ph, ph)
    width = _axis("width", ranges["width"], spatial * pw, pw)
    inputs: dict[str, list[int | Axis]] = {
        "latents": [rows, config.out_channels, frames, height, width],
        "timestep": [rows],
        "text": [rows, text, config.text_dim],
        "mask": [rows, text],
    }
    inputs |= {"pooled": [rows, config.pooled_dim]} if config.pooled_dim else {}
    edits = "references" in ranges
    inputs |= _reference_inputs(model, ranges, spatial, reference_pixels) if edits else {}

    def attention(units: dict[str, int]) -> int:
        tokens = math.prod(patch_grid(export.shape("latents", units)[2:], config.patch_size)) + units["text_len"]
        tokens += units.get("reference_tokens", 0)
        return units["batch"] * config.num_attention_heads * tokens**2

    export = Export(model, functools.partial(_run_editing, model) if edits else model, inputs, attention)
    return export


def unet_export(unet: Any, ranges: dict[str, Span], spatial: int) -> Export:
    rows, config = _batch_axis(ranges["batch"]), unet.config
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

    inputs: dict[str, list[int | Axis]] = {"latent": [1, vae.config.latent_channels, *sides]}
    return Export(vae, run, inputs, lambda units: (units["height"] * units["width"]) ** 2)
