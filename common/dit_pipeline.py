"""A DiT with its VAE, text encoder and scheduler: prompts in, pixels out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.cli import UserError
from common.dit import DiT
from common.dit_files import Weights, load_dit
from common.encoders import DEFAULT_CLIP, TextEncoder, text_width
from common.flow import FlowScheduler
from common.prompts import draw_noise, make_generators
from common.vae import TILE_ABOVE, VAE

# For a checkpoint that does not say how it was trained.
UNRECORDED = {
    "t5_len": 256,
    "clip": DEFAULT_CLIP,
    "clip_len": 77,
    "shape": [1, 1024, 1024],
    "fps": None,
    "shift": None,
    "least_shift": 1.0,
}


@dataclass
class DiTPipeline:
    vae: VAE
    text_encoder: TextEncoder
    scheduler: FlowScheduler
    dit: Callable[..., Tensor]  # the DiT, or a stand-in with its signature: a graph, an engine
    settings: dict[str, Any]  # `shape` is the (frames, height, width) that the model saw most

    def __call__(
        self,
        prompts: Sequence[str],
        seeds: Sequence[int],
        shape: Sequence[int] | None = None,
        steps: int = 30,
        guidance: float = 4.0,
        negative_prompt: str = "",
        on_step: Callable[[], object] = lambda: None,
    ) -> Tensor:
        """(B, 3, T, H, W) in [-1, 1], for shape = (T, H, W)."""
        if len(prompts) != len(seeds):
            raise ValueError(f"{len(prompts)} prompts need as many seeds, not {len(seeds)}")
        frames, height, width = shape or self.settings["shape"]
        encoder, unit = self.text_encoder, self.vae.spatial
        latent_shape = self.vae.latent_shape(frames, height + -height % unit, width + -width % unit)
        noise = draw_noise(latent_shape, make_generators(seeds)).to(encoder.device)
        both = encoder(encoder.tokenize([*prompts, negative_prompt]))
        text, negative = [t[:-1] for t in both], [t[-1:].expand_as(t[:-1]) for t in both]
        latents = self.scheduler.sample(self.dit, noise, text, negative, steps, guidance, on_step)
        with self.vae.tiled(height * width > TILE_ABOVE):
            pixels = torch.cat([self.vae.decode(latent[None]) for latent in latents])
        return pixels[..., :height, :width].clamp(-1, 1)


def load_pipeline(
    name: str | Path,
    config: str | None = None,
    *,
    device: torch.device | str = "cpu",
    dit_dtype: torch.dtype = torch.float32,
    vae_dtype: torch.dtype = torch.float32,
    text_dtype: torch.dtype = torch.float32,
    shard: Callable[[DiT], None] | None = None,
    dit: Callable[..., Tensor] | None = None,
    **overrides: Any,
) -> DiTPipeline:
    """Loads the DiT as `load_dit` does, with the VAE and text encoder that its config names.

    dit: runs in the DiT's place, whose weights then stay on the disk.
    overrides: `vae`, `t5`, `t5_len`, `clip`, `clip_len` and `shift` replace the recorded ones.
    """
    if unknown := set(overrides) - {"vae", "t5", *UNRECORDED}:
        raise TypeError(f"unknown arguments {sorted(unknown)}")
    weights, device = Weights(name), torch.device(device)
    settings = UNRECORDED | weights.record.get("pipeline", {}) | {k: v for k, v in overrides.items() if v is not None}
    if "vae" not in settings or "t5" not in settings:
        raise UserError(f"'{name}' does not record its VAE and text encoder: give --vae and --t5")
    shape = weights.config(config)
    vae = VAE.load(settings["vae"], device, vae_dtype)
    if vae.channels != shape.out_channels:
        raise UserError(f"the DiT makes {shape.out_channels} channels and --vae {settings['vae']} takes {vae.channels}")
    if (width := text_width(settings["t5"])) != shape.text_dim:
        raise UserError(f"the DiT takes text {shape.text_dim} wide and --t5 {settings['t5']} gives {width}")
    clip = settings["clip"] if shape.pooled_dim else None
    encoder = TextEncoder(settings["t5"], settings["t5_len"], clip, settings["clip_len"], device, text_dtype)
    dit = dit or load_dit(weights, shape, device=device, dtype=dit_dtype, shard=shard)
    flow = FlowScheduler(shape.prediction, shape.patch_size, settings["shift"], settings["least_shift"])
    return DiTPipeline(vae, encoder, flow, dit, settings)
