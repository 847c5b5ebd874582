"""Decoding image files to upright 8-bit sRGB, whatever their metadata holds."""

import functools
import importlib
import io
import re
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile
from torch import Tensor

from ..errors import UserError, one_line
from ..tensors import resize_and_crop
from . import colour

PNG = b"\x89PNG\r\n\x1a\n"
PNG_PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"acTL", b"fcTL", b"fdAT")
JPEG = b"\xff\xd8\xff"
JPEG_SCAN = 0xDA
# The markers of metadata segments. 0xEE is left out, since it says whether the channels are RGB, YCbCr or YCCK.
JPEG_NOTES = {*range(0xE0, 0xF0), 0xFE} - {0xEE}
TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = (5, 6, 7, 8)

Colour = tuple[int, int, int]

SUFFIXES = {"jpg", "jpeg", "jfif", "jpe", "png", "apng", "webp", "avif", "bmp", "gif", "tif", "tiff"}
SUFFIXES |= {"heic", "heif", "hif", "jxl", "ppm", "pgm", "pbm"}
FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM"]
SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|....ftyp.{0,40}avi[fs]|BM|GIF8|P[1-6]\s|II[*+]|MM\0[*+]", re.DOTALL
)
HEIF = re.compile(rb"....ftyp(he[iv][cxms]|mif1|msf1)", re.DOTALL)
JXL = re.compile(rb"\xff\x0a|\0\0\0\x0cJXL ")
SIGNATURE_BYTES = 64
PLUG_INS = {"pillow_heif": "pillow-heif", "pillow_jxl": "pillow-jxl-plugin"}  # module -> package
MAX_PIXELS = 150_000_000
MAX_BYTES = 1 << 30
WHITE = (255, 255, 255)


def orientation(image: Image.Image) -> int:
    """Returns the EXIF orientation that is still to be applied, or 1 if it can't be read, as a viewer does."""
    if image.format == "TIFF" or (image.format == "JXL" and not getattr(image, "jpeg", False)):
        return 1  # their decoders apply it
    if image.format == "PNG":
        image.load()  # its EXIF may follow the pixels, whose errors must not be passed over below
    try:
        found = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # Pillow's EXIF reader raises all kinds of things
        return 1
    return found if found in TURNS else 1


def upright(image: Image.Image, orientation: int) -> Image.Image:
    """Applies an EXIF orientation. ImageOps.exif_transpose also rewrites the EXIF, which fails on a mistyped tag."""
    return image.transpose(TURNS[orientation]) if orientation in TURNS else image


def _png_chunks(data: bytes) -> Iterator[bytes]:
    start = len(PNG)
    while start < len(data):
        end = start + 12 + int.from_bytes(data[start : start + 4])
        chunk = data[start:end]  # length, kind, content, CRC
        kind = chunk[4:8]
        if kind in PNG_PIXELS or (kind == b"eXIf" and zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])):
            yield chunk
        start = end


def _jpeg_segments(data: bytes) -> Iterator[bytes]:
    start = 2
    while data[start : start + 1] == b"\xff" and start + 4 < len(data) and data[start + 1] != JPEG_SCAN:
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        if data[start + 1] not in JPEG_NOTES or data.startswith(b"Exif", start + 4):
            yield data[start:end]
        start = end
    yield data[start:]


def without_metadata(data: bytes) -> bytes:
    """Strips the metadata of a PNG or JPEG that Pillow refuses, since it parses all of that before any pixel."""
    if data.startswith(PNG):
        return PNG + b"".join(_png_chunks(data))
    if data.startswith(JPEG):
        return data[:2] + b"".join(_jpeg_segments(data))
    return data


warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS is the limit here
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg)ImagePlugin")  # about odd metadata


class Unusable(ValueError):
    """A sample that can't be used. `reason` is the heading that it is counted under."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason, self.detail = reason, detail


def is_picture(head: bytes) -> bool:
    """Returns whether a file's first SIGNATURE_BYTES are those of a picture format."""
    return any(signature.match(head) for signature in (SIGNATURE, HEIF, JXL))


def _formats(head: bytes) -> list[str]:
    """Returns the formats that Pillow may try, and loads the plug-in that the file needs."""
    if SIGNATURE.match(head) or not is_picture(head):
        return FORMATS
    module = "pillow_heif" if HEIF.match(head) else "pillow_jxl"
    try:
        plug_in = importlib.import_module(module)
    except ImportError as error:
        raise Unusable(f"needs {PLUG_INS[module]}", f"pip install {PLUG_INS[module]}") from error
    if module == "pillow_jxl":
        return ["JXL"]
    plug_in.register_heif_opener()
    return ["HEIF"]


def _video_colours(image: Image.Image, file: IO[bytes]) -> tuple[int, int] | None:
    """Returns the (transfer, primaries) that an AVIF or HEIF may have in place of a profile, unless they are sRGB's."""
    if image.format == "HEIF":
        tags = image.info.get("nclx_profile") or {}
        found = tags.get("transfer_characteristics", 0), tags.get("color_primaries", 0)
    else:  # Pillow does not expose an AVIF's colour tags
        file.seek(0)
        box = re.search(rb"colrnclx\0(.)\0(.)", file.read(1 << 12), re.DOTALL)
        found = (ord(box[2]), ord(box[1])) if box else (0, 0)
    return found if colour.needs_conversion(*found) else None


def _open(file: IO[bytes], formats: list[str]) -> tuple[ImageFile.ImageFile, tuple[int, int]]:
    try:
        image = Image.open(file, formats=formats)
    except Image.DecompressionBombError as error:
        raise Unusable("too many pixels", f"the limit is {MAX_PIXELS:,}") from error
    if image.width * image.height > MAX_PIXELS:
        raise Unusable("too many pixels", f"{image.width}x{image.height}; the limit is {MAX_PIXELS:,}")
    if image.format in ("AVIF", "HEIF"):
        image.info["video_colours"] = _video_colours(image, file)
    sideways = orientation(image) in SIDEWAYS
    if any(isinstance(image.info.get(key), str) for key in ("icc_profile", "transparency")):
        raise ValueError("a PNG's text has taken the place of the value that Pillow keeps under its name")
    return image, image.size if sideways else (image.height, image.width)


def open_picture(file: Path | IO[bytes]) -> tuple[ImageFile.ImageFile, tuple[int, int]]:
    """Opens a picture, decoding as little as it can. Returns it and its upright (height, width)."""
    if isinstance(file, Path):
        if file.suffix and file.is_fifo():  # a pipe may block, but the shell's <(...), with no suffix, has a writer
            raise Unusable("not a regular file")
        with open(file, "rb") as opened:
            file = io.BytesIO(opened.read(MAX_BYTES + 1))
        if file.getbuffer().nbytes > MAX_BYTES:
            raise Unusable("too many bytes", f"over {MAX_BYTES:,}")
    file.seek(0)
    formats = _formats(file.read(SIGNATURE_BYTES))
    try:
        return _open(file, formats)
    except (Unusable, MemoryError):
        raise
    except Exception:  # Pillow's readers raise all kinds of things
        file.seek(0)
    try:
        return _open(io.BytesIO(without_metadata(file.read())), formats)
    except Image.UnidentifiedImageError as error:
        raise Unusable("corrupt", f"not one of {', '.join(FORMATS)}, HEIC, JPEG XL") from error


@functools.lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if mode == "RGB" and ImageCms.getProfileDescription(source).startswith("sRGB"):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None  # a broken or mismatched profile: show the pixels as they are, as viewers do


def flatten(image: Image.Image, background: Colour) -> Image.Image:
    """Converts an image of any mode to opaque sRGB."""
    profile, alpha = image.info.get("icc_profile"), None
    video_colours = image.info.get("video_colours")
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
    if isinstance(video_colours, tuple) and not profile:
        image = Image.fromarray(colour.to_srgb(np.asarray(image) * np.uint16(257), *video_colours))
    return image if alpha is None else Image.composite(image, Image.new("RGB", image.size, background), alpha)


def decode_picture(
    image: Image.Image, target: tuple[int, int], exact: bool = True, background: Colour = WHITE
) -> Tensor:
    """Decodes an opened picture to uint8 (3, *target): upright, sRGB, centre-cropped.

    Unless `exact`, a JPEG is decoded at 1/2, 1/4 or 1/8 of its size where that still covers the target.
    """
    stored_size, factor = image.size, 1
    turn = orientation(image)
    sideways = turn in SIDEWAYS
    if not exact and image.format in ("JPEG", "MPO"):  # a HEIC's draft would be its thumbnail
        draft = image.draft(None, target if sideways else target[::-1])
        factor = round(stored_size[0] / draft[1][2]) if draft else 1
    image.load()
    height, width = stored_size if sideways else stored_size[::-1]
    shown = flatten(upright(image, turn), background)
    return resize_and_crop(shown, target, reduced_from=(height, width, factor) if factor > 1 else None)


def read_picture(source: Image.Image | str | Path) -> Image.Image:
    """Returns a user's picture at its own size, as prep would see it: upright, opaque sRGB."""
    try:
        image = source if isinstance(source, Image.Image) else open_picture(Path(source))[0]
        turn = orientation(image)
        shown = flatten(upright(image.copy(), turn), WHITE)
    except MemoryError:
        raise
    except Exception as error:
        raise UserError(f"cannot use the picture {source} ({one_line(error)})") from error
    shown.info = {}  # its profile has been applied
    return shown
