"""A decoded video frame as a player shows it: in sRGB, opaque, upright, and with square pixels."""

import math
from typing import Any

import numpy as np
from PIL import Image

from ..errors import require
from . import colour
from .metadata import SIDEWAYS, upright
from .pictures import Colour, Unusable

# The signs of a display matrix's first two rows and columns -> the EXIF orientation that does the same.
ORIENTATIONS = {
    (1, 0, 0, 1): 1,
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
UNCONVERTIBLE = {8: "YCgCo", 10: "BT.2020 constant luminance", 14: "ICtCp"}  # matrices that FFmpeg refuses
UNTAGGED = (2, 3)  # H.273's unspecified and reserved matrices


def _matrix(frame: Any) -> str | None:
    """None for the frame's own. Players take untagged HD for BT.709, and FFmpeg takes all for BT.601."""
    if frame.colorspace in UNCONVERTIBLE:
        raise Unusable("unsupported colours", UNCONVERTIBLE[frame.colorspace])
    if frame.colorspace not in UNTAGGED:
        return None
    if frame.color_primaries == colour.BT2020:
        return "BT2020"
    return "ITU709" if frame.width >= 1280 or frame.height > 576 else "ITU601"


def _has_alpha(frame: Any) -> bool:
    return frame.format.has_palette or any(component.is_alpha for component in frame.format.components)


class Screen:
    """Shows the frames of one video, of which `first` is the first."""

    def __init__(self, first: Any, pixel_aspect: float, background: Colour) -> None:
        self._pixel_aspect = pixel_aspect
        self._background = background
        self._scaler = require("av").video.reformatter.VideoReformatter()
        stored = first.side_data.get("DISPLAYMATRIX")
        matrix = np.frombuffer(bytes(stored), np.int32)[[0, 1, 3, 4]] if stored else np.array([1, 0, 0, 1])
        signs = tuple(np.sign(matrix).tolist())
        self._orientation = ORIENTATIONS.get(signs, 1)
        self._tilt = 0 if signs in ORIENTATIONS else first.rotation  # by an angle that is no right one

    def _stored_size(self, frame: Any) -> tuple[int, int]:
        return frame.height, max(round(frame.width * self._pixel_aspect), 1)

    def _turned(self, size: tuple[int, int]) -> tuple[int, int]:
        return size[::-1] if self._orientation in SIDEWAYS else size

    def size(self, frame: Any) -> tuple[int, int]:
        """(height, width), as shown."""
        return self._turned(self._stored_size(frame))

    def _reduced_size(self, frame: Any, cover: tuple[int, int] | None) -> tuple[int, int]:
        size = self._stored_size(frame)
        if not cover or self._tilt or _has_alpha(frame):  # scaling would mix in the colours under the alpha
            return size
        target = self._turned(cover)
        scale = max(wanted / side for wanted, side in zip(target, size))
        if scale >= 1:
            return size
        # An even margin, so that the crop takes whole pixels from the centre.
        height, width = (
            wanted + 2 * math.floor((side * scale - wanted) / 2 + 0.5) for wanted, side in zip(target, size)
        )
        return height, width

    def show(self, frame: Any, cover: tuple[int, int] | None = None) -> Image.Image:
        """cover: a (height, width) down to which the frame may be scaled before all else, which is far cheaper."""
        height, width = self._reduced_size(frame, cover)
        wide = colour.needs_conversion(frame.color_trc, frame.color_primaries)
        alpha = _has_alpha(frame)
        layout = ("rgba64le" if alpha else "rgb48le") if wide else ("rgba" if alpha else "rgb24")
        flags = require("av").video.reformatter.Interpolation
        method = flags.BICUBIC | flags.FULL_CHR_H_INT | flags.ACCURATE_RND
        scaled = self._scaler.reformat(frame, width, height, layout, _matrix(frame), interpolation=method, threads=1)
        pixels = scaled.to_ndarray()
        rgb = colour.to_srgb(pixels[..., :3], frame.color_trc, frame.color_primaries) if wide else pixels[..., :3]
        image = Image.fromarray(rgb)
        if alpha:
            opacity = Image.fromarray((pixels[..., 3] >> 8 * wide).astype(np.uint8))
            image = Image.composite(image, Image.new("RGB", image.size, self._background), opacity)
        return image.rotate(self._tilt, expand=True) if self._tilt else upright(image, self._orientation)
