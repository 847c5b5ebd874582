"""sheet.png: a job's first pictures or clips, with their prompts."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from ..errors import require
from ..pixels import SHEET_MARK, contact_sheet, save_png

SHEET_PICTURES = 64
TILE = (256, 256)
STRIP_FRAMES = 4


def _strip(path: Path) -> Image.Image:
    """Frames from a clip's first to its last, side by side."""
    with require("av").open(str(path)) as clip:
        count = clip.streams.video[0].frames
        chosen = set(np.linspace(0, count - 1, STRIP_FRAMES).round().astype(int))
        frames = [frame.to_image() for i, frame in enumerate(clip.decode(video=0)) if i in chosen]
    for frame in frames:
        frame.thumbnail(TILE)
    return Image.fromarray(np.hstack(frames))


def _thumbnail(path: Path) -> Image.Image:
    with PngImagePlugin.PngImageFile(path) as image:  # Image.open refuses the largest that we draw
        image.thumbnail(TILE)
        return image.copy()


def is_own_sheet(path: Path, may_lack_mark: bool) -> bool:
    """Returns whether a job wrote this file. may_lack_mark: the job was of a release whose sheets had no chunks."""
    with contextlib.suppress(OSError, SyntaxError, ValueError), PngImagePlugin.PngImageFile(path) as image:
        is_bare = not image.info and image.mode == "RGB" and image.getpixel((0, 0)) == (255, 255, 255)
        return SHEET_MARK.items() <= image.info.items() or (may_lack_mark and is_bare)
    return False


def write_sheet(path: Path, files: Sequence[Path], labels: Sequence[str]) -> None:
    tiles = [_strip(file) if file.suffix == ".mp4" else _thumbnail(file) for file in files]
    strips = any(file.suffix == ".mp4" for file in files)
    save_png(path, contact_sheet(tiles, labels, columns=(len(tiles) + 15) // 16 if strips else 0), SHEET_MARK)
