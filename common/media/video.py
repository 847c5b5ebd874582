"""Decoding videos, through PyAV, and animated images into frames as a player shows them, at any rate."""

import collections
import contextlib
import hashlib
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

import numpy as np
import torch
from PIL import Image, ImageSequence

from ..errors import UserError, one_line, require
from ..tensors import resize_and_crop
from . import colour, images
from .images import MAX_PIXELS, SIDEWAYS, WHITE, Colour, Unusable, flatten, orientation, upright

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

SUFFIXES = {"mp4", "m4v", "mov", "mkv", "webm", "avi", "3gp", "flv", "wmv", "ogv"}
SUFFIXES |= {"ts", "mts", "m2ts", "mpg", "mpeg", "vob"}
CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg"  # a playlist would make FFmpeg open other files or addresses
SIGNATURE = re.compile(rb"....(ftyp|moov|mdat|wide)|\x1aE\xdf\xa3|RIFF....AVI ", re.DOTALL)
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own decoders leave the alpha out
ANIMATED = ("GIF", "WEBP", "PNG", "AVIF")  # not a TIFF's pages, or a JPEG's second view
MAX_PAUSE_SECONDS = 3600  # in all, over the frames that stand for more than a second
STREAMS = ("mpegts", "mpeg")  # they store no length, and may be several recordings end to end
JOIN_SECONDS = 10  # in those, a longer jump is a join
MEASURED_SECONDS = 300  # of a clip that a sampler starts from. No model draws so long a one.
ROUNDING_SECONDS = 0.002  # of timestamps, which containers store in as little as 1/600 s


def _colour_matrix(frame: Any) -> str | None:
    """Returns the YUV matrix for an untagged frame, else None. Players assume BT.709 for HD, FFmpeg always BT.601."""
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
    """A converter from one video's PyAV frames to images as a player shows them. `first` is its first frame."""

    def __init__(self, first: Any, pixel_aspect: float, background: Colour) -> None:
        self._pixel_aspect = pixel_aspect
        self._background = background
        self._scaler = require("av").video.reformatter.VideoReformatter()
        stored = first.side_data.get("DISPLAYMATRIX")
        matrix = np.frombuffer(bytes(stored), np.int32)[[0, 1, 3, 4]] if stored else np.array([1, 0, 0, 1])
        signs = tuple(np.sign(matrix).tolist())
        self._orientation = ORIENTATIONS.get(signs, 1)
        self._tilt = 0 if signs in ORIENTATIONS else first.rotation  # a rotation that is no multiple of 90 degrees

    def _stored_size(self, frame: Any) -> tuple[int, int]:
        return frame.height, max(round(frame.width * self._pixel_aspect), 1)

    def _turned(self, size: tuple[int, int]) -> tuple[int, int]:
        return size[::-1] if self._orientation in SIDEWAYS else size

    def size(self, frame: Any) -> tuple[int, int]:
        """Returns the frame's (height, width) as shown."""
        return self._turned(self._stored_size(frame))

    def _reduced_size(self, frame: Any, cover: tuple[int, int] | None) -> tuple[int, int]:
        size = self._stored_size(frame)
        if not cover or self._tilt or _has_alpha(frame):  # scaling would mix in the colours under the alpha
            return size
        target = self._turned(cover)
        scale = max(wanted / side for wanted, side in zip(target, size))
        if scale >= 1:
            return size
        # The margin is kept even, so that the crop takes whole pixels from the centre.
        height, width = (
            wanted + 2 * math.floor((side * scale - wanted) / 2 + 0.5) for wanted, side in zip(target, size)
        )
        return height, width

    def show(self, frame: Any, cover: tuple[int, int] | None = None) -> Image.Image:
        """Returns the frame as upright, opaque sRGB.

        cover: a (height, width) down to which the frame may be scaled before all else, which is far cheaper.
        """
        height, width = self._reduced_size(frame, cover)
        wide = colour.needs_conversion(frame.color_trc, frame.color_primaries)
        alpha = _has_alpha(frame)
        layout = ("rgba64le" if alpha else "rgb48le") if wide else ("rgba" if alpha else "rgb24")
        flags = require("av").video.reformatter.Interpolation
        method = flags.BICUBIC | flags.FULL_CHR_H_INT | flags.ACCURATE_RND
        scaled = self._scaler.reformat(
            frame, width, height, layout, _colour_matrix(frame), interpolation=method, threads=1
        )
        pixels = scaled.to_ndarray()
        rgb = colour.to_srgb(pixels[..., :3], frame.color_trc, frame.color_primaries) if wide else pixels[..., :3]
        image = Image.fromarray(rgb)
        if alpha:
            opacity = Image.fromarray((pixels[..., 3] >> 8 * wide).astype(np.uint8))
            image = Image.composite(image, Image.new("RGB", image.size, self._background), opacity)
        return image.rotate(self._tilt, expand=True) if self._tilt else upright(image, self._orientation)


class Timed(NamedTuple):
    frame: Any
    start: float  # seconds
    duration: float


class Movie(Protocol):
    """What `Video` and `Animation` have in common."""

    size: tuple[int, int]  # (height, width), as shown
    rate: float  # frames a second, so far

    def frames(self) -> Iterator[Timed]: ...

    def show(self, frame: Any, cover: tuple[int, int] | None = None) -> Image.Image:
        """Returns the frame as upright, opaque sRGB, perhaps scaled down until it just covers (height, width)."""


class Video:
    def __init__(self, container: Any, background: Colour) -> None:
        self._container = container
        self._stream = stream = container.streams.best("video")  # the first may be cover art
        if stream is None or stream.disposition & stream.disposition.attached_pic:
            raise Unusable("corrupt", "no video stream")
        if stream.width * stream.height > MAX_PIXELS:
            raise Unusable("too many pixels", f"{stream.width}x{stream.height}")
        self.rate = self._nominal_rate = float(stream.guessed_rate or 25)
        self._reached = 0.0  # the time up to which there are packets, of sound too
        self._decoded = self._decode()
        self._first: Any = next(self._decoded, None)
        if self._first is None:
            raise Unusable("corrupt", "no frames")
        if stream.codec_context.codec_tag in ("dvh1", "dvhe") and self._first.colorspace in UNTAGGED:
            raise Unusable("unsupported colours", "Dolby Vision without an HLG or PQ base layer (profile 5)")
        screen = Screen(self._first, float(stream.sample_aspect_ratio or 1), background)
        self.size = screen.size(self._first)
        self.show = screen.show

    def _decode(self) -> Iterator[Any]:
        decoder = self._stream.codec_context
        tags = {name.lower(): value for name, value in self._stream.metadata.items()}
        if tags.get("alpha_mode") == "1" and decoder.name in ALPHA_DECODERS:
            decoder = require("av").CodecContext.create(ALPHA_DECODERS[decoder.name], "r")
        decoder.thread_count = 1  # videos are decoded side by side
        for packet in self._container.demux():
            if packet.pts is not None:
                self._reached = max(self._reached, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream is self._stream:
                yield from decoder.decode(packet)

    def _check_length(self, seen: float) -> None:
        """Refuses a video whose frames end well before its stated length, since a truncated file raises no error."""
        if self._container.format.name in STREAMS:
            return
        if self._stream.duration and self._container.format.name != "asf":
            length = float(self._stream.duration * self._stream.time_base)
        else:  # Matroska and ASF have only the length of the whole, whose sound may go on after the last frame
            length = (self._container.duration or 0) / 1e6
            seen = max(seen, self._reached)
        if seen < 0.9 * length - 0.5:
            raise Unusable("cut-off video", f"frames end after {seen:.1f} of {length:.1f} s")

    def _timed(self) -> Iterator[Timed]:
        unit = float(self._stream.time_base)
        container_format = self._container.format.name
        longest = JOIN_SECONDS if container_format in STREAMS else math.inf
        start = duration = 0.0
        previous = None
        for frame in itertools.chain([self._first], self._decoded):
            # AVI stores no pts, and FFmpeg's guess is out of order.
            stamp = frame.dts if container_format == "avi" else frame.pts
            step = 0 if stamp is None or previous is None else (stamp - previous) * unit
            start += step if 0 < step <= longest else duration
            previous = stamp
            duration = (frame.duration or 0) * unit
            duration = max(duration if duration <= longest else 0, 1 / self._nominal_rate)
            yield Timed(frame, start, duration)

    def frames(self) -> Iterator[Timed]:
        end = 0.0
        try:
            for count, timed in enumerate(self._timed(), start=1):
                end = timed.start + timed.duration
                is_steady = math.isclose(count / end, self._nominal_rate, rel_tol=0.1)
                self.rate = self._nominal_rate if is_steady else count / end
                yield timed
        except require("av").FFmpegError as error:
            raise Unusable("corrupt", f"after {end:.1f} s, up to which its clips are kept: {error.strerror}") from error
        self._check_length(end)


class Animation:
    def __init__(self, image: Image.Image, background: Colour) -> None:
        self._image = image
        self._background = background
        self._orientation = orientation(image)
        self.size = image.size if self._orientation in SIDEWAYS else (image.height, image.width)
        self.rate = 1 / self._duration()

    def _duration(self) -> float:
        self._image.load()  # a WebP frame's duration is known only once it is loaded
        milliseconds = self._image.info.get("duration", 0)
        return milliseconds / 1000 if milliseconds > 10 else 0.1  # as browsers play it

    def frames(self) -> Iterator[Timed]:
        start = 0.0
        poster = int(self._image.info.get("default_image", False))  # an APNG's still for viewers that can't play it
        for count, image in enumerate(itertools.islice(ImageSequence.Iterator(self._image), poster, None), start=1):
            duration = self._duration()
            yield Timed(image.copy(), start, duration)
            start += duration
            self.rate = count / start

    def show(self, frame: Image.Image, cover: tuple[int, int] | None = None) -> Image.Image:
        return upright(flatten(frame, self._background), self._orientation)


def is_video(name: str, head: bytes) -> bool:
    """Returns whether a file is a video. Its first bytes come first, since files often have the wrong suffix."""
    return not images.is_picture(head) and (name.rpartition(".")[2].lower() in SUFFIXES or bool(SIGNATURE.match(head)))


def is_animation(image: Image.Image) -> bool:
    return image.format in ANIMATED and getattr(image, "is_animated", False)


@contextlib.contextmanager
def open_video(file: IO[bytes], background: Colour = WHITE) -> Iterator[Video]:
    options = {"format_whitelist": CONTAINERS}
    with require("av").open(file, "r", options=options, metadata_errors="replace") as container:
        yield Video(container, background)


def _with_ends(frames: Iterator[Timed]) -> Iterator[tuple[Any, float]]:
    """Yields each frame with the time at which the next takes its place."""
    held = None
    try:
        for following in frames:
            if held:
                yield held.frame, following.start
            held = following
    except Exception:  # the frames before the damage are good
        if held:
            yield held.frame, held.start + held.duration
        raise
    if held:
        yield held.frame, held.start + held.duration


def play(movie: Movie, fps: float | None) -> Iterator[tuple[Any, int]]:
    """Resamples to `fps`: yields each frame that is on screen at a multiple of 1 / `fps`, and at how many of them.

    Without `fps` it yields each frame once.
    """
    if fps is None:
        yield from ((timed.frame, 1) for timed in movie.frames())
        return
    tolerance = min(ROUNDING_SECONDS, 0.25 / movie.rate)
    ticks_so_far = 0
    paused = 0.0
    for frame, end in _with_ends(movie.frames()):
        ticks = math.ceil((end - tolerance) * fps) - ticks_so_far
        if ticks > max(fps, 2):
            paused += ticks / fps
            if paused > MAX_PAUSE_SECONDS:
                raise Unusable("gaps in video", f"its frames stand still for over {MAX_PAUSE_SECONDS} s")
        if ticks > 0:
            ticks_so_far += ticks
            yield frame, ticks


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Movie]:
    try:
        with open(path, "rb") as file:
            head = file.read(images.SIGNATURE_BYTES)
            file.seek(0)
            if not is_video(path.name, head):
                yield Animation(images.open_picture(file)[0], WHITE)
                return
            with open_video(file) as movie:
                yield movie
    except (UserError, MemoryError):
        raise
    except Exception as error:  # decoders raise all kinds of things
        raise UserError(f"cannot use the clip {path} ({one_line(error)})") from error


@dataclass(frozen=True)
class Clip:
    """A user's video or animation. Its frames are decoded once their size is known, so they never fill the memory."""

    path: Path
    height: int
    width: int
    seconds: float
    digest: str  # of the file

    @classmethod
    def measure(cls, path: Path) -> "Clip":
        with _opened(path) as movie, open(path, "rb") as file:
            (last,) = collections.deque(itertools.takewhile(lambda x: x.start < MEASURED_SECONDS, movie.frames()), 1)
            return cls(
                path, *movie.size, last.start + last.duration, hashlib.file_digest(file, "sha256").hexdigest()[:16]
            )

    def count(self, fps: float) -> int:
        """Returns how many frames it has at this rate."""
        return max(math.ceil((self.seconds - ROUNDING_SECONDS) * fps), 1)

    def read(self, shape: Sequence[int], fps: float) -> torch.Tensor:
        """Returns the first frames at this rate, scaled and centre-cropped, as uint8 (3, *shape)."""
        count, size = shape[0], (shape[1], shape[2])
        with _opened(self.path) as movie:
            shown = (([resize_and_crop(movie.show(frame), size)], times) for frame, times in play(movie, fps))
            frames = list(itertools.islice((each for frame, times in shown for each in frame * times), count))
        return torch.stack(frames + frames[-1:] * (count - len(frames)), dim=1)  # `count` may round up


def read_input(source: Image.Image | Clip | str | Path, takes_clip: bool = False) -> Any:
    """Returns a picture as `read_picture` does or, with `takes_clip`, a `Clip` of a video or an animation."""
    if isinstance(source, Clip) and takes_clip:
        return source
    if not isinstance(source, Image.Image | str | Path):
        raise UserError(f"a picture must be a PIL image or a file's name, not {source!r:.40}")
    if isinstance(source, Image.Image) or not Path(source).is_file():  # a pipe can be read only once
        return images.read_picture(source)
    moves = False
    with contextlib.suppress(Exception), open(source, "rb") as file:  # `read_picture` reports what is wrong
        moves = is_video(str(source), file.read(images.SIGNATURE_BYTES))
        moves = moves or (takes_clip and is_animation(images.open_picture(Path(source))[0]))
    if moves and not takes_clip:
        raise UserError(f"{source} is a video: give one frame of it. Only a video model's --init-image may be a clip.")
    return Clip.measure(Path(source)) if moves else images.read_picture(source)
