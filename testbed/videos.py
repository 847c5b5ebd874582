"""Reading a whole video, as tests and benchmarks look at one."""

from typing import IO

from PIL import Image

from common.media.video import open_video, play


def read_frames(file: IO[bytes], fps: float | None) -> list[Image.Image]:
    """Returns a video's frames at their own size. With `fps`, frames are dropped or repeated to that rate."""
    with open_video(file) as video:
        return [image for frame, times in play(video, fps) for image in [video.show(frame)] * times]
