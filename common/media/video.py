"""Reading video through PyAV."""

from collections.abc import Iterator
from typing import IO

from PIL import Image

from ..errors import require
from .pictures import MAX_PIXELS, Unusable

SUFFIXES = {"mp4", "m4v", "mov", "mkv", "webm", "avi"}
MAX_PAUSE_SECONDS = 3600  # in all, over the frames that stand for more than a second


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
        paused = 0.0
        for index, frame in enumerate(container.decode(stream)):
            time = index * interval if frame.time is None else frame.time
            start = time if start is None else start
            due = made + 1 if fps is None else (time - start + interval / 2) * fps  # ticks nearest to this frame
            if made >= due:
                continue
            if fps and due - made > max(fps, 2):
                paused += (due - made) / fps
                if paused > MAX_PAUSE_SECONDS:
                    raise Unusable("gaps in video", f"its frames stand still for over {MAX_PAUSE_SECONDS} s")
            image = frame.to_image(width=round(frame.width * (stream.sample_aspect_ratio or 1)), height=frame.height)
            image = image.rotate(frame.rotation, expand=True) if frame.rotation else image
            while made < due:
                made += 1
                yield image
        # A Matroska file that is cut off just ends. Its only length is the container's, sound included.
        length = float(stream.duration * stream.time_base) if stream.duration else (container.duration or 0) / 1e6
        if (seen := time - (start or 0) + interval) < 0.9 * length - 0.5:
            raise Unusable("cut-off video", f"frames end after {seen:.1f} of {length:.1f} s")
