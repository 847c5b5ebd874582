"""Picture files to upright 8-bit sRGB."""

import functools
import io
import warnings
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps
from torch import Tensor

from ..errors import UserError
from ..tensors import resize_and_crop

SUFFIXES = {"jpg", "jpeg", "jfif", "png", "webp", "avif", "bmp", "gif", "tif", "tiff"}
FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF"]
MAX_PIXELS = 150_000_000
WHITE = (255, 255, 255)

warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS is the limit here


class Unusable(ValueError):
    """A sample that can't be used. `reason` is the heading that it is counted under."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason, self.detail = reason, detail


def open_picture(file: Path | IO[bytes]) -> tuple[ImageFile.ImageFile, tuple[int, int]]:
    """Reads the header only. Returns the picture and its upright (height, width)."""
    if isinstance(file, Path) and file.suffix and file.is_fifo():  # the shell's <(...) has no suffix, and a writer
        raise Unusable("not a regular file")
    try:
        image = Image.open(file, formats=FORMATS)
    except Image.DecompressionBombError as error:
        raise Unusable("too many pixels", f"the limit is {MAX_PIXELS:,}") from error
    except Image.UnidentifiedImageError as error:
        raise Unusable("corrupt", f"not one of {', '.join(FORMATS)}") from error
    if image.width * image.height > MAX_PIXELS:
        raise Unusable("too many pixels", f"{image.width}x{image.height}; the limit is {MAX_PIXELS:,}")
    # Pillow already reports a TIFF's size upright.
    sideways = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return image, image.size if sideways else (image.height, image.width)


@functools.lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if mode == "RGB" and ImageCms.getProfileDescription(source).startswith("sRGB"):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None  # a broken or mismatched profile: show the pixels as they are, as viewers do


def _flatten(image: Image.Image, background: tuple[int, int, int]) -> Image.Image:
    """Any mode -> opaque sRGB."""
    profile, alpha = image.info.get("icc_profile"), None
    if image.mode.startswith("I") or image.mode == "F":  # convert() would clip these at 255
        values = np.asarray(image, dtype=np.float32)
        if "transparency" in image.info:
            alpha = Image.fromarray(values != image.info["transparency"])
        scale = 255 if image.mode == "F" else 1 / 257
        image = Image.fromarray((values * scale).round().clip(0, 255).astype(np.uint8))
    elif image.has_transparency_data:
        grey = image.mode in ("L", "LA")
        image = image.convert("RGBA")
        image, alpha = image.convert("L" if grey else "RGB"), image.getchannel("A")
    elif image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    if profile and (transform := _to_srgb(profile, image.mode)):
        image = transform.apply(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image if alpha is None else Image.composite(image, Image.new("RGB", image.size, background), alpha)


def decode_picture(
    image: Image.Image, target: tuple[int, int], exact: bool = True, background: tuple[int, int, int] = WHITE
) -> Tensor:
    """An opened picture -> uint8 (3, *target): upright, sRGB, centre-cropped.

    Unless `exact`, a JPEG is decoded at 1/2, 1/4 or 1/8 of its size where that still covers the target.
    """
    stored, factor = image.size, 1
    sideways = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    if not exact and (draft := image.draft(None, target if sideways else target[::-1])):
        factor = round(stored[0] / draft[1][2])
    ImageOps.exif_transpose(image, in_place=True)
    height, width = stored if sideways else stored[::-1]
    return resize_and_crop(
        _flatten(image, background), target, reduced_from=(height, width, factor) if factor > 1 else None
    )


def read_picture(source: Image.Image | str | Path) -> Image.Image:
    """A user's picture at its own size, as prep would see it: upright, opaque sRGB."""
    try:
        image = source if isinstance(source, Image.Image) else open_picture(Path(source))[0]
        upright = _flatten(ImageOps.exif_transpose(image), WHITE)
    except (Unusable, OSError, SyntaxError) as error:  # Pillow's PNG reader raises the last
        raise UserError(f"cannot use the picture {source} ({error})") from error
    upright.info = {}  # its profile has been applied
    return upright
