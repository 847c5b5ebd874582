"""One encode/decode pair for every supported VAE, with latents normalised as its own pipeline does it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import UserError
from ..runtime.devices import moved
from ..runtime.hashes import hash_tensors
from .vae_files import load_autoencoder, safe_dtype

TILE_SIDE = 512  # pixels, where memory is short. AutoencoderKL's own tiles are as large as a usual picture.
TILE_ABOVE = 2048 * 2048  # pixels of a frame that one device takes in one piece


def _digest(vae: "VAE") -> str:
    """Returns a hash of all that decides a VAE's latents, which is the same for a copy in bf16."""
    weights = [weight for name, weight in vae.model.named_parameters() if not name.startswith(("decoder", "post_"))]
    weights += [torch.tensor(values) for values in vae.normalisation()]
    hashes = sorted(hash_tensors({"": weight.bfloat16()}) for weight in weights)  # without names, which may change
    return hash_tensors({}, hashes)[:12]


class VAE:
    """Converts between fp32 pixels (B, 3, T, H, W) in [-1, 1] and fp32 latents (B, C, T', H / spatial, W / spatial).

    With no model the latents are the pixels. A picture VAE treats each frame alone; Wan's and Qwen-Image's turn
    4k + 1 frames into k + 1.
    """

    digest: str | None = None  # set by `load`; pixels have none

    def __init__(self, model: Any = None) -> None:
        self.model, self.kind = model, type(model).__name__
        self.channels, self.spatial, self.temporal = 3, 1, 1
        self.fold = 1  # the side of the latent cells that are stacked into channels
        if model is None:
            return
        model.eval().requires_grad_(False)
        config = model.config
        if "z_dim" in config:
            self.channels, self.temporal = config.z_dim, 4
            self.spatial = 2 ** (len(config.dim_mult) - 1) * (config.get("patch_size") or 1)
        else:
            levels = config.get("encoder_block_out_channels") or config.block_out_channels
            self.channels, self.spatial = config.latent_channels, 2 ** (len(levels) - 1)
        mean, std = config.get("latents_mean"), config.get("latents_std")
        if self.kind == "AutoencoderKLFlux2":  # it normalises each place of a 2 x 2 cell on its own
            self.fold = config.patch_size[0]
            self.channels *= self.fold**2
            self.spatial *= self.fold
            mean, std = model.bn.running_mean.float(), (model.bn.running_var.float() + config.batch_norm_eps).sqrt()
        elif mean is None or std is None:
            mean, std = config.get("shift_factor") or 0.0, 1.0
        scale = config.get("scaling_factor", 1.0)
        self._mean = torch.as_tensor(mean, device=model.device).view(1, -1, 1, 1, 1)
        self._scale = scale / torch.as_tensor(std, device=model.device).view(1, -1, 1, 1, 1)

    @classmethod
    def load(
        cls,
        name: str,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        config: str | None = None,
    ) -> "VAE":
        """Loads a VAE, or none for the name "pixels". `config` is as for `load_autoencoder`."""
        if name == "pixels":
            return cls()
        model = load_autoencoder(str(name), torch.float32, config)
        digest = _digest(cls(model))
        vae = cls(torch.nn.Module.to(model, device, safe_dtype(model.config, dtype)))
        vae.digest = digest
        return vae

    @classmethod
    def on_meta(cls, config: dict[str, Any], dtype: torch.dtype) -> "VAE":
        """Returns a VAE of this config without weights, for its sizes."""
        import diffusers

        with torch.device("meta"):
            model = getattr(diffusers, config["_class_name"]).from_config(config)
        return cls(torch.nn.Module.to(model, safe_dtype(config, dtype)))

    @property
    def tile_side(self) -> int:
        return getattr(self.model, "tile_sample_min_height", TILE_SIDE)

    @property
    def patch(self) -> int:
        """Returns the side of a DiT patch that suits these latents: 16 pixels a token, or 8 for raw pixels."""
        return 8 if self.model is None else 1 if self.spatial >= 16 else 2

    def normalisation(self) -> tuple[list[float], list[float]]:
        """Returns (mean, scale), per channel or for all: a latent is (the encoder's output - mean) * scale."""
        return self._mean.flatten().tolist(), self._scale.flatten().tolist()

    def latent_shape(self, frames: int, height: int, width: int) -> tuple[int, int, int, int]:
        """Returns the latents' (C, T, H, W). Refuses sizes of which the VAE would silently drop a part."""
        if (frames - 1) % self.temporal:
            below = frames - (frames - 1) % self.temporal
            raise UserError(f"this VAE takes 4k+1 frames, not {frames}: use --frames {below} or {below + 4}")
        if height % self.spatial or width % self.spatial:
            raise UserError(f"this VAE needs sides that are multiples of {self.spatial}, not {height}x{width}")
        return self.channels, 1 + (frames - 1) // self.temporal, height // self.spatial, width // self.spatial

    def _run(self, function: Callable[[Tensor], Tensor], x: Tensor, at_once: int | None = None) -> Tensor:
        x = x.to(self.model.device, self.model.dtype)
        if self.temporal > 1:
            return function(x).float()
        frames = x.transpose(1, 2).flatten(0, 1).contiguous()
        frames = torch.cat([function(part) for part in frames.split(at_once or len(frames))])
        return frames.unflatten(0, (len(x), -1)).transpose(1, 2).float()

    @torch.no_grad()
    def encode(self, pixels: Tensor, generator: torch.Generator | None = None, at_once: int | None = None) -> Tensor:
        """Returns normalised latents: the posterior's mean or, with a generator, a sample of it.

        at_once: the most frames that a picture VAE takes together, since one clip may have more than fit.
        """
        self.latent_shape(*pixels.shape[2:])
        if self.model is None:
            return pixels.float()

        def mean(x: Tensor) -> Tensor:
            out = self.model.encode(x)[0]
            if not isinstance(out, Tensor):
                out = out.mode() if generator is None else out.sample(generator)
            return F.pixel_unshuffle(out, self.fold) if self.fold > 1 else out

        return (self._run(mean, pixels, at_once) - self._mean) * self._scale

    def encode_first_frame(self, pixels: Tensor, frames: int) -> Tensor:
        """Encodes the first frame of `pixels`, followed by grey ones up to so many, as image-to-video models get it."""
        return self.encode(F.pad(pixels[:, :, :1], (0, 0, 0, 0, 0, frames - 1)))

    @torch.no_grad()
    def decode(self, latents: Tensor, decoder: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Returns pixels. `decoder` stands in for the model's own, and gets the latents with normalisation undone."""

        def own(z: Tensor) -> Tensor:
            return self.model.decode(F.pixel_shuffle(z, self.fold) if self.fold > 1 else z)[0]

        pixels = latents.float()
        if self.model is not None:
            raw = pixels.to(self._mean.device) / self._scale + self._mean
            pixels = self._run(decoder or own, raw, at_once=1)
        if not (pixels.is_meta or pixels.isfinite().all()):
            raise UserError("the picture holds NaN or infinity, most often from overflow: try --dtype bf16 or fp32")
        return pixels

    @contextlib.contextmanager
    def tiled(self, enabled: bool = True, small: bool = False) -> Iterator[None]:
        """Works in overlapping tiles, which bounds the memory and changes the result slightly.

        small: the tiles have `tile_side`, and are enabled in any case.
        """
        changes: dict[str, Any] = {"use_tiling": True} if self.model and (enabled or small) else {}
        if small and hasattr(self.model, "tile_latent_min_size"):
            changes |= {
                "tile_sample_min_size": TILE_SIDE,
                "tile_latent_min_size": TILE_SIDE * self.fold // self.spatial,
            }
        before = {name: getattr(self.model, name) for name in changes}
        try:
            for name, value in changes.items():
                setattr(self.model, name, value)
            yield
        finally:
            for name, value in before.items():
                setattr(self.model, name, value)

    def in_fp32(self) -> contextlib.AbstractContextManager[object]:
        """Works in fp32, as a second try for pictures that overflowed."""
        return moved(self.model, torch.float32) if self.model else contextlib.nullcontext()

    def agrees_with(self, other: "VAE") -> bool:
        """Returns whether a model trained on one's latents can take the other's. Names and weights may differ."""
        if (self.channels, self.spatial, self.temporal) != (other.channels, other.spatial, other.temporal):
            return False
        cells = torch.rand(2, 3, 1, 8, 8, generator=torch.Generator().manual_seed(0)) * 2 - 1
        pictures = F.interpolate(cells, (1, 16 * self.spatial, 16 * self.spatial), mode="trilinear")
        ours, theirs = self.encode(pictures).cpu(), other.encode(pictures).cpu()
        # The difference of two pictures is compared too, since a large mean that both share would hide all else.
        pairs = ((ours, theirs), (ours.diff(dim=0), theirs.diff(dim=0)))
        return all((a - b).norm() <= 0.25 * b.norm() for a, b in pairs)
