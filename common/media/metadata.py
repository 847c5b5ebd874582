"""A picture's metadata: the little that we need of it, and a file without the rest."""

import zlib
from collections.abc import Iterator

from PIL import ExifTags, Image

PNG = b"\x89PNG\r\n\x1a\n"
PNG_PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"acTL", b"fcTL", b"fdAT")
JPEG = b"\xff\xd8\xff"
JPEG_SCAN = 0xDA
JPEG_NOTES = {*range(0xE0, 0xF0), 0xFE} - {0xEE}  # the last says whether the channels are RGB, YCbCr or YCCK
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


def orientation(image: Image.Image) -> int:
    """The EXIF orientation that is still to be applied; 1 if it can't be read, as in a viewer."""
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
    """ImageOps.exif_transpose also writes the EXIF again, which fails on any tag of an unexpected type."""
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
    """For a PNG or JPEG that Pillow refuses: it reads all texts, profiles and thumbnails before any pixel."""
    if data.startswith(PNG):
        return PNG + b"".join(_png_chunks(data))
    if data.startswith(JPEG):
        return data[:2] + b"".join(_jpeg_segments(data))
    return data
