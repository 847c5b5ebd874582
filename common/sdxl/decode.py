"""Decoding SDXL's latents, a picture at a time: by an engine, in bands over a team, whole, or if large in tiles."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from ..models.vae import VAE
from ..runtime.teams import Team
from .bands import Bands, gather_bands, split_rows
from .layers import Layers, decode


@dataclass
class Decoder:
    vae: VAE
    team: Team
    engine: Callable[[Tensor], Tensor] | None
    compiled: bool
    tile_above: int  # in pixels of a picture

    def _bands_fit(self, latent: Tensor) -> bool:
        """Returns whether every GPU has room to decode its band, since a rank can't recover alone from running out."""
        model, pixels = self.vae.model, latent[0, 0].numel() * self.vae.spatial**2 / self.team.size
        if pixels <= self.tile_above or not latent.is_cuda:
            return True
        torch.cuda.empty_cache()
        needed = 5 * pixels * max(model.config.block_out_channels[:2]) * latent.itemsize  # five full-size activations
        spare = latent.new_tensor(torch.cuda.mem_get_info()[0] - needed, dtype=torch.float32)
        dist.all_reduce(spare, dist.ReduceOp.MIN, self.team.group)
        return bool(spare > 0)

    def _decode_raw(self, latent: Tensor) -> Tensor:
        model, rows = self.vae.model, latent.shape[2]
        if self.engine:
            return self.engine(latent)
        if self.vae.kind == "AutoencoderKL" and 1 < self.team.size <= rows and self._bands_fit(latent):
            heights = split_rows(rows, self.team.size)
            band = decode(model, latent, Layers(Bands(heights, self.team.group), self.compiled))
            return torch.cat(gather_bands(band, [h * self.vae.spatial for h in heights], 2, self.team.group), 2)
        if latent[0, 0].numel() * self.vae.spatial**2 <= self.tile_above:
            with contextlib.suppress(torch.OutOfMemoryError):
                if self.compiled and self.vae.kind == "AutoencoderKL":
                    return decode(model, latent, Layers(compiled=True))
                return model.decode(latent)[0]
        with self.vae.tiled():
            return model.decode(latent)[0]

    @torch.no_grad()
    def __call__(self, latents: Tensor) -> Tensor:
        """Decodes latents (B, 4, h, w) to pixels (B, 3, H, W) in [-1, 1]."""
        return torch.cat([self.vae.decode(z[None, :, None], self._decode_raw)[:, :, 0] for z in latents]).clamp(-1, 1)
