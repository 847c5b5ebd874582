"""Reading and writing video through PyAV."""

import json
from collections.abc import Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import IO, Any

import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from common.cli import require
from common.files import atomic
from common.pictures import MAX_PIXELS, Unusable, to_uint8

SUFFIXES = {"mp4", "m4v", "mov", "mkv", "webm", "avi"}


def read_frames(file: IO[bytes], fps: float | None) -> Iterator[Image.Image]:
    """Upright frames with square pixels, one at a time. With `fps`, frames are dropped or repeated to that rate."""
    av = require("av")
    # A playlist under a video's name would make FFmpeg open other files or addresses.
    with av.open(file, "r", options={"format_whitelist": "mov,matroska,avi"}) as container:
        if not container.streams.video:
            raise Unusable("corrupt", "no video stream")
        stream = container.streams.video[0]
        if stream.width * stream.height > MAX_PIXELS:
            raise Unusable("too many pixels", f"{stream.width}x{stream.height}")
        interval = 1 / float(stream.guessed_rate or 25)
        start, time, made = None, 0.0, 0
        for index, frame in enumerate(container.decode(stream)):
            time = index * interval if frame.time is None else frame.time
            start = time if start is None else start
            due = made + 1 if fps is None else (time - start + interval / 2) * fps  # ticks nearest to this frame
            if made >= due:
                continue
            image = frame.to_image(width=round(frame.width * (stream.sample_aspect_ratio or 1)), height=frame.height)
            image = image.rotate(frame.rotation, expand=True) if frame.rotation else image
            while made < due:
                made += 1
                yield image
        # A Matroska file that is cut off just ends. Its only length is the container's, sound included.
        length = float(stream.duration * stream.time_base) if stream.duration else (container.duration or 0) / 1e6
        if (seen := time - (start or 0) + interval) < 0.9 * length - 0.5:
            raise Unusable("cut-off video", f"frames end after {seen:.1f} of {length:.1f} s")


def save_mp4(path: Path, clip: Tensor, fps: float, notes: Mapping[str, Any] | None = None) -> None:
    """(1 or 3, T, H, W), uint8 or in [-1, 1] -> H.264. `notes` go into the comment tag as JSON."""
    av = require("av")
    clip = to_uint8(clip).expand(3, -1, -1, -1).cpu()
    clip = F.pad(clip, (0, clip.shape[3] % 2, 0, clip.shape[2] % 2), mode="replicate")  # 4:2:0 needs even sides
    with atomic(path) as draft, av.open(str(draft), "w", format="mp4") as container:
        container.metadata["comment"] = json.dumps(dict(notes or {}))
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), {"crf": "16"})
        stream.height, stream.width, stream.pix_fmt = clip.shape[2], clip.shape[3], "yuv420p"
        for pixels in clip.permute(1, 2, 3, 0).contiguous().numpy():
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
