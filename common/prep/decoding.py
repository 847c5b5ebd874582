"""From a sample's bytes to pixels of a bucket's shape: prep's work on the host."""

import io
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ..data.captions import CAPTION_FIELDS, Sample
from ..data.members import MemberFile, Skip, suffix
from ..errors import UserError, one_line
from ..media import video
from ..media.pictures import WHITE, Unusable, decode_picture, open_picture
from ..runtime.prefetch import interleave
from ..runtime.workers import Workers
from ..temporal import split_temporal_dimension
from ..tensors import resize_and_crop

MAX_PICTURE_BYTES = 256 << 20
PIXELS_PER_CALL = 1 << 19  # that a worker returns at once


class Item(NamedTuple):
    key: str
    caption: str
    pixels: np.ndarray  # uint8 (T, H, W, 3), the layout that decoders give


def make_buckets(size: int, align: int, max_aspect: float = 3.0) -> list[tuple[int, int]]:
    """(height, width) of about size * size pixels, in multiples of `align`, from square to `max_aspect`."""
    shapes = {(size, size)}
    for short in range(size - align, 0, -align):
        long = round(size * size / short / align) * align
        if long / short > max_aspect:
            break
        shapes |= {(short, long), (long, short)}
    return sorted(shapes)


@dataclass(frozen=True)
class Decoder:
    shapes: Sequence[tuple[int, int]]
    min_size: int = 1
    exact: bool = False
    background: tuple[int, int, int] = WHITE
    frames: int = 1
    fps: float | None = None
    pad_clips: bool = False
    fields: tuple[str, ...] = CAPTION_FIELDS

    def __call__(self, sample: Sample) -> Iterator[Item | Skip]:
        """A picture, or each clip of a video, or why not."""
        name = sample.media.name
        try:
            caption = sample.caption(self.fields)
            if suffix(name) in video.SUFFIXES:
                yield from self._clips(sample, caption)
                return
            if sample.media.size > MAX_PICTURE_BYTES:
                raise Unusable("too many bytes", f"over {MAX_PICTURE_BYTES:,}")
            image, size = open_picture(io.BytesIO(sample.media.read()))
            image.decodermaxblock = sample.media.size  # in one piece: it is in memory already
            pixels = decode_picture(image, self.bucket(*size), self.exact, self.background).numpy()
            del image  # the generator outlives the work, and would keep the full-size picture
            yield Item(sample.key, caption, pixels.transpose(1, 2, 0)[None])
        except Unusable as error:
            yield Skip(name, error.reason, error.detail)
        except PermissionError as error:
            yield Skip(name, "unreadable", one_line(error))
        except (UserError, MemoryError):
            raise
        except Exception as error:  # decoders raise all kinds of things on damaged files
            if type(error).__module__ == "builtins" and isinstance(error, OSError) and error.errno:
                raise  # the disk's fault, not the file's: don't record the sample as lost
            yield Skip(name, "corrupt", one_line(error))

    def bucket(self, height: int, width: int) -> tuple[int, int]:
        if min(height, width) < self.min_size:
            raise Unusable("too small", f"{width}x{height}; see --min-size")
        return min(self.shapes, key=lambda shape: abs(math.log(shape[0] * width / (shape[1] * height))))

    def _clips(self, sample: Sample, caption: str) -> Iterator[Item | Skip]:
        if self.frames == 1:
            raise Unusable("video without --frames")
        frames = video.read_frames(io.BufferedReader(MemberFile(sample.media)), self.fps)
        if (first := next(frames, None)) is None:
            raise Unusable("corrupt", "no frames")
        shape = self.bucket(first.height, first.width)
        small = (resize_and_crop(frame, shape) for frame in itertools.chain([first], frames))
        for index in itertools.count():
            if not (run := list(itertools.islice(small, self.frames))):
                return
            key = f"{sample.key}#{index}"
            if len(run) < self.frames and not self.pad_clips:
                yield Skip(key, "short clip", f"the last {len(run)} frames; see --pad-clips")
                return
            windows, _ = split_temporal_dimension(torch.stack(run, dim=1)[None], self.frames)
            yield Item(key, caption, windows[0].permute(1, 2, 3, 0).numpy())


def _decode_part(decoder: Decoder, samples: Sequence[Sample]) -> list[Item | Skip]:
    return [item for sample in samples for item in decoder(sample)]


def decode_all(decoder: Decoder, samples: Sequence[Sample], workers: Workers, at_once: int) -> Iterator[Item | Skip]:
    """What `decoder` makes of every sample, in an order that does not depend on `at_once`."""
    if decoder.frames > 1:  # a video is read a clip at a time, and an open one can't leave its process
        yield from interleave(decoder, samples, at_once, window=16)
        return

    # A generator, so that the wait falls on one of interleave's threads.
    def in_a_worker(part: Sequence[Sample]) -> Iterator[list[Item | Skip]]:
        try:
            yield workers.call(_decode_part, decoder, part)
        except ChildProcessError as error:
            names = ", ".join(sample.media.name for sample in part)
            raise UserError(f"{error}: lower --workers if memory ran out, or else check {names}") from error

    size = min(max(PIXELS_PER_CALL // math.prod(decoder.shapes[0]), 1), 16)
    parts = (samples[start : start + size] for start in range(0, len(samples), size))
    for items in interleave(in_a_worker, parts, at_once, window=2 * at_once):
        yield from items
