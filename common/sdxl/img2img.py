"""Where denoising starts: from noise, from a picture, or from a picture and a mask."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ..errors import UserError
from ..media.images import decode_picture
from ..pixels import to_float
from ..sampling.img2img import fit_mask, warn_if_uniform
from .call import Call, Pictures, Size

LATENT_CHANNELS = 4
Encode = Callable[[Tensor], Tensor]  # pixels (N, 3, H, W) -> latents


class InitState(NamedTuple):
    """The latents that denoising starts from, and what inpainting needs at each step."""

    latents: Tensor
    beside: Tensor | None = None  # an inpainting UNet's other channels: the mask, and the latents of what is kept
    # Any other UNet inpaints with the picture's latents, their noise, and a mask (B, 1, h, w) that is 1 where redrawn.
    kept: tuple[Tensor, Tensor, Tensor] | None = None

    def restore(self, x: Tensor, scheduler: Any, following: Tensor) -> Tensor:
        """Puts what the mask keeps back into `x` after a step. `following` is the next timestep, or is empty."""
        if self.kept is None:
            return x
        clean, noise, mask = self.kept
        return torch.lerp(scheduler.add_noise(clean, noise, following) if len(following) else clean, x, mask)


def _pil_list(pictures: Pictures) -> list[Image.Image] | None:
    listed = list(pictures) if isinstance(pictures, list | tuple) else [pictures]
    return listed if all(isinstance(picture, Image.Image) for picture in listed) else None


def _processed(pictures: Pictures, size: Size | None, **how: bool) -> Tensor:
    """Preprocesses tensors and arrays by diffusers' conventions. Latents pass as they are."""
    from diffusers.image_processor import VaeImageProcessor

    if not isinstance(pictures[0] if isinstance(pictures, list) else pictures, Tensor | np.ndarray):
        raise UserError(f"a picture must be a PIL image, a tensor or an array, not a {type(pictures).__name__}")
    processor = VaeImageProcessor(vae_scale_factor=1, vae_latent_channels=LATENT_CHANNELS, **how)
    return processor.preprocess(pictures, *size or ()).float()


def own_size(pictures: Pictures, spatial: int) -> Size:
    """Returns the pictures' (height, width) in pixels, rounded down to what the VAE takes."""
    if listed := _pil_list(pictures):
        height, width = listed[0].height, listed[0].width
    else:
        _, channels, height, width = _processed(pictures, None).shape
        if channels == LATENT_CHANNELS:
            return height * spatial, width * spatial
    return max(height // spatial, 1) * spatial, max(width // spatial, 1) * spatial


def as_pixels(pictures: Pictures, size: Size) -> Tensor:
    """Returns pictures as (N, 3, H, W) in [-1, 1], and latents as they are. PIL ones are scaled and centre-cropped."""
    if listed := _pil_list(pictures):
        return torch.stack([to_float(decode_picture(picture.copy(), size)) for picture in listed])
    return _processed(pictures, size)


def as_mask(masks: Pictures, size: Size) -> Tensor:
    """Returns masks as (N, 1, H, W), with 1 where the picture is redrawn and 0 where it is kept."""
    if listed := _pil_list(masks):
        found = torch.cat([fit_mask(mask, size)[:, :, 0] for mask in listed])
    else:
        found = _processed(masks, size, do_normalize=False, do_convert_grayscale=True)
    warn_if_uniform(found >= 0.5)
    return (found >= 0.5).float()


def repeated(x: Tensor, batch: int, name: str) -> Tensor:
    if batch % len(x):
        raise UserError(f"{len(x)} of {name} can't serve {batch} pictures: give one, or one for each")
    return x.repeat(batch // len(x), 1, 1, 1)


def begin(
    call: Call, size: Size, scheduler: Any, first: Tensor, encode: Encode, draw: Callable[[], Tensor], inpainting: bool
) -> InitState:
    """Returns the state that denoising starts from. It draws its random numbers in diffusers' order.

    first: the first timestep, (1,).
    inpainting: whether the UNet has channels for the mask.
    """
    if inpainting and call.mask_image is None:
        raise UserError("this is an inpainting model: give it --init-image and --mask")
    if call.image is None:
        x = draw() if call.latents is None else call.latents
        return InitState(x if call.denoising_start else x * scheduler.init_noise_sigma)

    pixels = as_pixels(call.image, size)
    is_latent = pixels.shape[1] == LATENT_CHANNELS
    masked = call.mask_image is not None
    from_noise = masked and call.redrawn == 1 and not call.denoising_start
    if isinstance(call.generator, list) and not (masked or is_latent):  # each generator samples an encoding
        pixels = repeated(pixels, call.batch, "image")
    clean: Any = None
    if is_latent or not (inpainting and from_noise):
        clean = repeated(encode(pixels), call.batch, "image")

    noise: Any = None
    if call.latents is not None and masked and not call.denoising_start:
        noise = call.latents
        from_noise = True
    elif masked or not (call.denoising_start or call.latents is not None):
        noise = draw()
    if from_noise:
        x = noise * scheduler.init_noise_sigma
    elif call.latents is not None or call.denoising_start:
        x = clean if call.latents is None else call.latents
    else:
        x = scheduler.add_noise(clean, noise, first.repeat(call.batch))
    if not masked:
        return InitState(x)

    whole = as_mask(call.mask_image, size).to(pixels.device)
    mask = repeated(F.interpolate(whole, x.shape[2:]), call.batch, "mask_image").to(x.device)
    if is_latent and inpainting:
        raise UserError("an inpainting model needs the picture itself, not its latents")
    # diffusers encodes this for any UNet, which moves a generator on.
    rest = encode(pixels * (1 - whole)) if inpainting or (call.generator is not None and not is_latent) else None
    if inpainting and rest is not None:
        return InitState(x, beside=torch.cat([mask, repeated(rest, call.batch, "image")], dim=1))
    return InitState(x, kept=(clean, noise, mask))
