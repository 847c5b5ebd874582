"""Conversions of pixel tensors: to and from uint8, and to PNG files, MP4 files and contact sheets."""

import functools
import json
import math
import re
import shutil
import subprocess
import textwrap
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin
from torch import Tensor

from .errors import require
from .files import atomic

__all__ = ["contact_sheet", "psnr", "save_mp4", "save_png", "to_float", "to_pil", "to_uint8"]

SHEET_MARK = {"Software": "diffusion-stages, contact sheet"}  # this PNG text chunk marks a sheet as ours
LABEL_LETTERS = 200  # at most, on two lines
SHEET_NAMES = re.compile(r"(sheet|report|losses)\.png|(preview|prompts|crops)_\d{7}\.(png|mp4)")
BT709 = 1  # the code of this colour space in ITU-T H.273


def to_float(pixels: Tensor) -> Tensor:
    """Converts uint8 pixels to fp32 in [-1, 1]."""
    return pixels.float() / 127.5 - 1


def to_uint8(pixels: Tensor) -> Tensor:
    """Converts pixels in [-1, 1] to uint8. Returns uint8 pixels unchanged."""
    if pixels.dtype == torch.uint8:
        return pixels
    return ((pixels.detach().float() + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)


def to_pil(pixels: Tensor) -> Image.Image:
    """Converts (1 or 3, H, W), uint8 or in [-1, 1], to an RGB picture."""
    return Image.fromarray(to_uint8(pixels).expand(3, -1, -1).permute(1, 2, 0).contiguous().cpu().numpy())


def psnr(a: Tensor, b: Tensor) -> float:
    """Returns the PSNR in dB between pictures in [-1, 1], which is 100 for equal ones."""
    return 10 * math.log10(4 / max(float((a.float() - b.float()).square().mean()), 4e-10))


def is_marked_sheet(path: Path) -> bool:
    with open(path, "rb") as file:
        return SHEET_MARK["Software"].encode() in file.read(256)


def save_png(path: Path, image: Image.Image, notes: Mapping[str, object] | None = None) -> None:
    """Writes a PNG with the metadata `notes` as text chunks: strings as they are, and other values as JSON."""
    info = PngImagePlugin.PngInfo()
    for key, value in (notes or {}).items():
        text = value if isinstance(value, str) else json.dumps(value)
        info.add_text(key, text.encode(errors="backslashreplace").decode())  # a path may hold bytes that are not UTF-8
    with atomic(path) as draft:
        image.save(draft, "PNG", pnginfo=info, compress_level=1)  # higher levels take seconds at 4K


@functools.lru_cache(256)
def _font_for(letters: frozenset[str]) -> Any:
    """Returns Pillow's own font for ASCII, and for other `letters` the installed one that fontconfig finds best."""
    if not (letters and shutil.which("fc-match")):
        return ImageFont.load_default(11)
    wanted = f"sans:scalable=true:color=false:charset=20-7e {' '.join(f'{ord(letter):x}' for letter in letters)}"
    found = subprocess.run(["fc-match", "-f", "%{file}", wanted], capture_output=True, text=True).stdout
    return ImageFont.truetype(found, 11) if found else ImageFont.load_default(11)


def contact_sheet(images: Sequence[Image.Image], labels: Sequence[str] = (), columns: int = 0) -> Image.Image:
    """Returns a grid with a label under each picture. Small pictures are enlarged, unsmoothed, to fit their label."""
    columns = columns or math.ceil(math.sqrt(len(images)))
    width, height = max(i.width for i in images), max(i.height for i in images)
    zoom = math.ceil(96 / width) if labels else 1
    cell_w, cell_h = width * zoom + 4, height * zoom + (32 if labels else 4)
    sheet = Image.new("RGB", (columns * cell_w, math.ceil(len(images) / columns) * cell_h), "white")
    draw = ImageDraw.Draw(sheet)
    for i, image in enumerate(images):
        x, y = i % columns * cell_w + 2, i // columns * cell_h + 2
        sheet.paste(image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST), (x, y))
        if labels:
            font = _font_for(frozenset(letter for letter in labels[i][:LABEL_LETTERS] if not letter.isascii()))
            letter = 6 if labels[i].isascii() else max(font.getlength(labels[i][:40]) / len(labels[i][:40]), 6)
            lines = textwrap.wrap(labels[i], int(cell_w // letter), max_lines=2, placeholder="...")
            draw.text((x + width * zoom / 2, y + height * zoom + 1), "\n".join(lines), "black", font, "ma", 1, "center")
    return sheet


def save_mp4(path: Path, clip: Tensor, fps: float, notes: Mapping[str, object] | None = None) -> None:
    """Writes (1 or 3, T, H, W), uint8 or in [-1, 1], as H.264. The metadata `notes` is JSON in the comment tag."""
    av = require("av")
    clip = to_uint8(clip).expand(3, -1, -1, -1).cpu()
    clip = F.pad(clip, (0, clip.shape[3] % 2, 0, clip.shape[2] % 2), mode="replicate")  # 4:2:0 needs even sides
    with atomic(path) as draft, av.open(str(draft), "w", format="mp4") as container:
        container.metadata["comment"] = json.dumps(dict(notes or {}))
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), {"crf": "16"})
        stream.height, stream.width, stream.pix_fmt = clip.shape[2], clip.shape[3], "yuv420p"
        # Untagged, the colours would be whatever a player guesses from the size.
        codec = stream.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = BT709
        codec.color_range = av.video.reformatter.ColorRange.MPEG
        for pixels in clip.permute(1, 2, 3, 0).contiguous().numpy():
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            container.mux(stream.encode(frame.reformat(format="yuv420p", dst_colorspace="ITU709")))
        container.mux(stream.encode())
