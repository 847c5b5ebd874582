"""Img2img and inpainting: fitting a picture, a clip or a mask for both samplers, and the DiT's starting latents."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ..console import warn
from ..defaults import DEFAULT_FPS, MAX_SIDE
from ..errors import UserError
from ..media.images import decode_picture
from ..media.video import Clip
from ..models.family import Sized
from ..pixels import to_float

STRENGTH, MASKED_STRENGTH = 0.6, 1.0
MAX_OWN_PIXELS = 8192 * 8192  # of a picture whose size --init-image sets


class InitLatents(NamedTuple):
    latents: Tensor  # (1, C, T, h, w)
    strength: float  # the share of the schedule that is run
    redrawn: Tensor | None = None  # (1, 1, 1, h, w), true where the latents may change


def choose_strength(strength: float | None, masked: bool) -> float:
    if strength is None:
        return MASKED_STRENGTH if masked else STRENGTH
    if not 0 < strength <= 1:
        raise UserError(f"--strength must be above 0 and at most 1, not {strength}")
    return strength


def steps_run(steps: int, strength: float) -> int:
    """Returns how many steps a strength runs, rounded up as by diffusers' FLUX pipelines."""
    return steps - int(steps - steps * strength)


def check_mask(mask: Sized, picture: Sized | None) -> None:
    """Refuses a mask without a picture, or with another aspect ratio, since both are cropped to the target."""
    if picture is None:
        raise UserError("--mask needs --init-image, the picture that it marks a part of")
    if abs(mask.width * picture.height / (mask.height * picture.width) - 1) > 0.02:
        sizes = f"{mask.width}x{mask.height}, and --init-image {picture.width}x{picture.height}"
        raise UserError(f"--mask is {sizes}: give a mask of the picture's shape")


def check_own_size(height: int, width: int, flag: str = "--init-image") -> None:
    """Refuses a size that is too large, where it comes from a picture and the user did not ask for it."""
    if height * width > MAX_OWN_PIXELS or max(height, width) > MAX_SIDE:
        limit = f"{MAX_OWN_PIXELS / 1e6:.0f} megapixels or {MAX_SIDE:,} a side"
        raise UserError(f"{flag} makes a picture of {width}x{height}, over {limit}: give --height and --width")


def fit(start: Image.Image | Clip, shape: Sequence[int], fps: float = DEFAULT_FPS) -> Tensor:
    """Scales and centre-crops to (T, H, W). Returns (1, 3, T, H, W) in [-1, 1], with one frame for a picture."""
    if isinstance(start, Clip):
        return to_float(start.read(shape, fps))[None]
    return to_float(decode_picture(start.copy(), (shape[1], shape[2])))[None, :, None]


def fit_mask(mask: Image.Image, size: Sequence[int]) -> Tensor:
    """Returns the mask as (1, 1, 1, H, W), from 0 where the picture is kept to 1 where it is redrawn."""
    return (fit(mask.convert("L"), (1, *size))[:, :1] + 1) / 2


def warn_if_uniform(marked: Tensor) -> None:
    if not marked.any():
        warn("--mask has no white in the picture's frame, so nothing is redrawn")
    if marked.all():
        warn("--mask is all white or transparent, so nothing is kept: paint what is to stay black")


def latent_mask(mask: Image.Image, size: Sequence[int], spatial: int) -> Tensor:
    """Returns which latent cells are redrawn: those in which any pixel is."""
    marked = fit_mask(mask, size) > 0.5
    warn_if_uniform(marked)
    return F.max_pool2d(marked[0].float(), spatial, ceil_mode=True).bool()[None]


def paste(pixels: Tensor, start: Image.Image | Clip, mask: Image.Image, fps: float = DEFAULT_FPS) -> Tensor:
    """Restores the user's own pixels outside the mask, which the VAE would blur. Grey blends the two."""
    return torch.lerp(fit(start, pixels.shape[2:], fps).to(pixels), pixels, fit_mask(mask, pixels.shape[3:]).to(pixels))
