"""One encode/decode pair for every supported VAE, with latents normalised as its own pipeline does it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.cli import UserError, loading

DEFAULT_VAE = "madebyollin/sdxl-vae-fp16-fix"
TILE_ABOVE = 2048 * 2048  # pixels of a frame that one device takes in one piece
CLASSES = ("AutoencoderKL", "AutoencoderTiny", "AutoencoderDC", "AutoencoderKLWan")


def load_autoencoder(name: str, dtype: torch.dtype) -> Any:
    """The diffusers model in `name` or its `vae` folder; in fp32 if it would overflow in fp16."""
    import diffusers

    with loading("VAE", name):
        if Path(name).suffix == ".safetensors":
            model = diffusers.AutoencoderKL.from_single_file(name)
            return model.to(safe_dtype(model.config, dtype))
        folder = None
        try:
            config = diffusers.AutoencoderKL.load_config(name)
        except OSError:
            folder = "vae"
            config = diffusers.AutoencoderKL.load_config(name, subfolder=folder)
        # The config decides: a Tiny checkpoint loads into AutoencoderKL without an error, and without weights.
        if (kind := config.get("_class_name")) not in CLASSES:
            raise UserError(f"the VAE '{name}' is a {kind}: use one of {', '.join(CLASSES)}")
        config.setdefault("force_upcast", kind == "AutoencoderKL")
        model, report = getattr(diffusers, kind).from_pretrained(
            name, subfolder=folder, dtype=safe_dtype(config, dtype), output_loading_info=True
        )
    if report["missing_keys"]:
        raise UserError(f"the VAE '{name}' lacks weights such as {sorted(report['missing_keys'])[0]}: fetch it again")
    return model


def safe_dtype(config: Any, dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.float16 and config.get("force_upcast") else dtype


class VAE:
    """Pixels (B, 3, T, H, W) in [-1, 1] <-> latents (B, C, T', H / spatial, W / spatial), both fp32.

    With no model the latents are the pixels. A picture VAE treats each frame alone; Wan's turns 4k + 1 frames
    into k + 1.
    """

    def __init__(self, model: Any = None) -> None:
        self.model, self.kind = model, type(model).__name__
        self.channels, self.spatial, self.temporal = 3, 1, 1
        if model is None:
            return
        model.eval().requires_grad_(False)
        config = model.config
        scale = config.get("scaling_factor", 1.0)
        if self.kind == "AutoencoderKLWan":
            self.channels, self.temporal = config.z_dim, 4
            self.spatial = 2 ** (len(config.dim_mult) - 1) * (config.get("patch_size") or 1)
        else:
            levels = config.get("encoder_block_out_channels") or config.block_out_channels
            self.channels, self.spatial = config.latent_channels, 2 ** (len(levels) - 1)
        mean, std = config.get("latents_mean"), config.get("latents_std")
        if mean is None or std is None:
            mean, std = config.get("shift_factor") or 0.0, 1.0
        self._mean = torch.tensor(mean, device=model.device).view(1, -1, 1, 1, 1)
        self._scale = scale / torch.tensor(std, device=model.device).view(1, -1, 1, 1, 1)

    @classmethod
    def load(cls, name: str, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> "VAE":
        return cls(None if name == "pixels" else load_autoencoder(name, dtype).to(device))

    @property
    def patch(self) -> int:
        """The side of a DiT patch that suits these latents: 16 pixels a token, or 8 for raw pixels."""
        return 8 if self.model is None else 1 if self.spatial >= 16 else 2

    def latent_shape(self, frames: int, height: int, width: int) -> tuple[int, int, int, int]:
        """(C, T, H, W). Refuses sizes of which the VAE would silently drop a part."""
        if (frames - 1) % self.temporal:
            below = frames - (frames - 1) % self.temporal
            raise UserError(f"this VAE takes 4k+1 frames, not {frames}: use --frames {below} or {below + 4}")
        if height % self.spatial or width % self.spatial:
            raise UserError(f"this VAE needs sides that are multiples of {self.spatial}, not {height}x{width}")
        return self.channels, 1 + (frames - 1) // self.temporal, height // self.spatial, width // self.spatial

    def _run(self, function: Any, x: Tensor, at_once: int | None = None) -> Tensor:
        x = x.to(self.model.device, self.model.dtype)
        if self.temporal > 1:
            return function(x).float()
        frames = x.transpose(1, 2).flatten(0, 1).contiguous()
        frames = torch.cat([function(part) for part in frames.split(at_once or len(frames))])
        return frames.unflatten(0, (len(x), -1)).transpose(1, 2).float()

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> Tensor:
        """The posterior mean, normalised."""
        self.latent_shape(*pixels.shape[2:])
        if self.model is None:
            return pixels.float()

        def mean(x: Tensor) -> Tensor:
            out = self.model.encode(x)[0]
            return out if isinstance(out, Tensor) else out.mode()

        return (self._run(mean, pixels) - self._mean) * self._scale

    @torch.no_grad()
    def decode(self, latents: Tensor, decoder: Any = None) -> Tensor:
        """`decoder` stands in for the model's own: it gets the latents with the normalisation undone."""
        pixels = latents.float()
        if self.model is not None:
            raw = pixels.to(self._mean.device) / self._scale + self._mean
            pixels = self._run(decoder or (lambda z: self.model.decode(z)[0]), raw, at_once=1)
        if not pixels.isfinite().all():
            raise UserError("the picture holds NaN or infinity, most often from overflow: try --dtype bf16 or fp32")
        return pixels

    @contextlib.contextmanager
    def tiled(self, enabled: bool = True) -> Iterator[None]:
        """Works in overlapping tiles, which bounds the memory and changes the result slightly."""
        if not enabled or self.model is None:
            yield
            return
        self.model.enable_tiling()
        try:
            yield
        finally:
            self.model.disable_tiling()

    def encode_in_fp32(self, pixels: Tensor) -> Tensor:
        """A second try for pictures that overflowed."""
        if self.model is None:
            return self.encode(pixels)
        tensors = [*self.model.parameters(), *self.model.buffers()]
        kept = [tensor.data for tensor in tensors]
        try:
            self.model.float()
            return self.encode(pixels)
        finally:
            for tensor, data in zip([*self.model.parameters(), *self.model.buffers()], kept):
                tensor.data = data
