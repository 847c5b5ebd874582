"""Decoding a sample's bytes into pixels of a bucket's shape, which is prep's work on the CPU."""

import contextlib
import io
import itertools
import math
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from ..errors import UserError, one_line
from ..media import images, video
from ..media.images import WHITE, Colour, Unusable, decode_picture, open_picture
from ..pixels import SHEET_MARK, SHEET_NAMES
from ..runtime.workers import Workers, interleave
from ..sources.captions import MASK_ENDINGS, CaptionRules, Sample
from ..sources.members import CONTACT_SHEET, NO_MASK, OTHER_ASPECT, REFERENCE, Member, Skip
from ..temporal import split_temporal_dimension
from ..tensors import resize_and_crop
from .previous_shard import EncodedFile, Place, PreviousShard, digest_of

BUCKET_ASPECT = 3.0  # the greatest ratio of two sides
MAX_PICTURE_BYTES = 256 << 20
PIXELS_PER_CALL = 1 << 19  # how many pixels a worker returns at once
OPEN_VIDEOS = 16
SAME_ASPECT = 0.05
BLACK = (0, 0, 0)


@dataclass(frozen=True)
class Facts:
    """What a shard and its report record of an item."""

    digest: str = ""  # of the file's bytes, followed by that of its reference's
    repeats: int = 1
    rate: float | None = None  # of a clip
    notes: list[Skip] = field(default_factory=list)
    kept: Place | None = None  # where the previous shard has it; it then has no pixels


class Item(NamedTuple):
    """A decoded picture, editing pair or clip, which becomes one row of a shard."""

    key: str
    caption: str
    pixels: np.ndarray  # uint8 (T, H, W, 3), the layout that decoders give; a reference or a mask is a second frame
    facts: Facts


def _kept_items(sample: Sample, caption: str, facts: Facts, earlier: EncodedFile) -> Iterator[Item | Skip]:
    """Yields the items and skips that the previous shard has of an unchanged file, under the sample's present key."""
    facts = replace(facts, digest=earlier.digest, rate=earlier.rate)
    for ending, place in earlier.rows:
        yield Item(sample.key + ending, caption, np.empty(0), replace(facts, kept=place))
        facts = replace(facts, notes=[])
    for skip in earlier.skips:
        yield skip._replace(name=sample.key + skip.name if skip.name else sample.media.name)


def _open(media: Member) -> tuple[Image.Image, tuple[int, int], str]:
    """Opens a picture without decoding it. Returns it, its (height, width), and its file's digest."""
    if media.size > MAX_PICTURE_BYTES:
        raise Unusable("too many bytes", f"over {MAX_PICTURE_BYTES:,}")
    data = media.read()
    image, size = open_picture(io.BytesIO(data))
    image.decodermaxblock = len(data)  # decode it in one piece, since it is in memory already
    return image, size, digest_of(data)


def _is_contact_sheet(sample: Sample) -> bool:
    """Returns whether this is a sampler's sheet or a preview, unless the user has given it a caption."""
    name = posixpath.basename(sample.media.name)
    if sample.sidecars or sample.listed_caption or not SHEET_NAMES.fullmatch(name):
        return False
    if name != "sheet.png":
        return True
    is_marked = SHEET_MARK["Software"].encode() in sample.media.head(256)
    return is_marked or Path(sample.media.path).with_name("index.jsonl").exists()  # older sheets have only this sign


def _is_mask(media: Member) -> bool:
    """Returns whether a file has the name of a picture beside it, with a mask's ending. gas_mask.png has not."""
    path = Path(media.path)
    owners = (path.stem[: -len(ending)] for ending in MASK_ENDINGS if path.stem.lower().endswith(ending))
    names = (f"{owner}.{case(kind)}" for owner in owners for kind in images.SUFFIXES for case in (str.lower, str.upper))
    return any(path.with_name(name).exists() for name in names)


def _as_unusable(error: Exception) -> Unusable:
    """Converts any of the many errors that decoders raise, and raises again those that are not the file's fault."""
    if isinstance(error, Unusable):
        return error
    if isinstance(error, PermissionError):
        return Unusable("unreadable", one_line(error))
    is_disk_error = type(error).__module__ == "builtins" and isinstance(error, OSError) and error.errno
    if is_disk_error or isinstance(error, UserError | MemoryError):
        raise error
    return Unusable("corrupt", one_line(error))


@contextlib.contextmanager
def _blame_reference(reference: Member, what: str) -> Iterator[None]:
    """Reports an error within it as that of the reference or the mask."""
    try:
        yield
    except Exception as error:
        unusable = _as_unusable(error)
        raise Unusable(f"unusable {what}", f"{reference.name}: {unusable.reason}, {unusable.detail}") from error


def _centred(pixels: torch.Tensor, shape: tuple[int, int], colour: Colour) -> np.ndarray:
    """Returns (3, h, w) as (H, W, 3), in the middle of `shape`."""
    inner = pixels.numpy().transpose(1, 2, 0)
    if inner.shape[:2] == shape:
        return inner
    whole, (top, left) = np.full((*shape, 3), colour, np.uint8), np.subtract(shape, inner.shape[:2]) // 2
    whole[top : top + inner.shape[0], left : left + inner.shape[1]] = inner
    return whole


def make_buckets(size: int, align: int) -> list[tuple[int, int]]:
    """Returns shapes (height, width) of about size * size pixels, in multiples of `align`, up to BUCKET_ASPECT."""
    shapes = {(size, size)}
    for short in range(size - align, 0, -align):
        long = round(size * size / short / align) * align
        if long / short > BUCKET_ASPECT:
            break
        shapes |= {(short, long), (long, short)}
    return sorted(shapes)


@dataclass(frozen=True)
class SampleDecoder:
    shapes: Sequence[tuple[int, int]]
    min_size: int = 1
    exact: bool = False
    background: Colour = WHITE
    frames: int = 1
    fps: float | None = None
    pad_clips: bool = False
    rules: CaptionRules = field(default_factory=CaptionRules)
    smaller: Sequence[Sequence[tuple[int, int]]] = ()  # the shapes of each further size
    mirror: bool = False
    pad: bool = False
    takes_stills: bool = True

    def __call__(self, sample: Sample, earlier: EncodedFile | None = None) -> Iterator[Item | Skip]:
        """Yields the sample's picture, or each clip of its video, and a Skip for whatever can't be used."""
        name = sample.media.name
        try:
            rules = self.rules
            if _is_contact_sheet(sample):
                raise Unusable(CONTACT_SHEET, "one of these scripts made it")
            if rules.masks and _is_mask(sample.media):
                raise Unusable("mask")
            if sample.is_reference and not sample.reference:
                yield Skip(name, REFERENCE)
                return
            caption, notes = sample.read_caption(rules)
            facts = Facts(repeats=rules.read_folder(sample.folder)[0] or 1, notes=notes)
            if rules.pairs and not sample.reference:
                where = f"of its name in {rules.references}" if rules.references else "where its row says"
                raise Unusable("no reference", f"there is no picture {where}, or there are two")
            if earlier:
                yield from _kept_items(sample, caption, facts, earlier)
            elif video.is_video(name, sample.media.head(images.SIGNATURE_BYTES)):
                yield from self._video(sample, caption, facts)
            else:
                yield from self._picture(sample, caption, facts)
        except Exception as error:
            unusable = _as_unusable(error)
            yield Skip(name, unusable.reason, unusable.detail)

    def bucket(self, height: int, width: int, shapes: Sequence[tuple[int, int]] = ()) -> tuple[int, int]:
        """Returns the shape with the nearest aspect ratio, and refuses a picture under `min_size`."""
        if min(height, width) < self.min_size:
            raise Unusable("too small", f"{width}x{height}; see --min-size")
        return min(shapes or self.shapes, key=lambda shape: abs(math.log(shape[0] * width / (shape[1] * height))))

    def _picture(self, sample: Sample, caption: str, facts: Facts) -> Iterator[Item | Skip]:
        image, size, digest = _open(sample.media)
        if self.frames > 1 and video.is_animation(image):
            movie = video.Animation(image, self.background)
            yield from self._clips(movie, sample.key, caption, replace(facts, digest=digest))
            return
        if not self.takes_stills:
            raise Unusable("still", "a model that is given its first frame learns nothing from one frame")
        facts, sizes = replace(facts, digest=digest), []
        for number, shapes in enumerate((self.shapes, *self.smaller)):
            shape = self.bucket(*size, shapes)
            image = _open(sample.media)[0] if number else image  # a JPEG is decoded for one size
            frames = [self._pixels(image, size, shape, self.background)]
            if sample.reference or self.rules.masks:
                second, found = self._second_frame(sample, size, shape, facts)
                frames, facts = [*frames, second], facts if number else replace(found, digest=digest + found.digest)
            sizes.append(np.stack(frames))
        del image  # the generator outlives the work, and would keep the full-size picture
        copies = (each for pixels in sizes for each in [pixels, pixels[:, :, ::-1]][: 1 + self.mirror])
        for number, pixels in enumerate(copies):
            yield Item(f"{sample.key}#@{number}" if number else sample.key, caption, pixels, facts)
            facts = replace(facts, notes=[])

    def _second_frame(
        self, sample: Sample, size: tuple[int, int], shape: tuple[int, int], facts: Facts
    ) -> tuple[np.ndarray, Facts]:
        """Returns the pixels of the sample's reference or mask, and `facts` with that file's digest and notes."""
        name, is_mask = sample.media.name, self.rules.masks
        if not sample.reference:
            whole = _centred(torch.full((3, *self._inner(size, shape)), 255, dtype=torch.uint8), shape, BLACK)
            return whole, replace(facts, digest="", notes=[*facts.notes, Skip(name, NO_MASK)])
        with _blame_reference(sample.reference, "mask" if is_mask else "reference"):
            image, own, digest = _open(sample.reference)
            is_alike = math.isclose(own[0] / own[1], size[0] / size[1], rel_tol=SAME_ASPECT)
            if is_mask and not is_alike:
                raise Unusable("another aspect", f"{own[1]}x{own[0]}, and its picture is {size[1]}x{size[0]}")
            if not is_mask:
                self.bucket(*own)  # called only to refuse a small reference
            pixels = self._pixels(image, size if is_mask else own, shape, BLACK if is_mask else self.background)
            if is_mask and not pixels.any():
                raise Unusable("all black", "white is what is learnt, and transparency counts as black")
        return pixels, replace(facts, digest=digest, notes=[*facts.notes, *[Skip(name, OTHER_ASPECT)] * (not is_alike)])

    def _inner(self, size: Sequence[int], shape: tuple[int, int]) -> tuple[int, int]:
        """Returns the part of `shape` that a picture of this size fills."""
        zoom = min(shape[0] / size[0], shape[1] / size[1])
        return (max(round(size[0] * zoom), 1), max(round(size[1] * zoom), 1)) if self.pad else shape

    def _pixels(self, image: Image.Image, size: tuple[int, int], shape: tuple[int, int], colour: Colour) -> np.ndarray:
        return _centred(decode_picture(image, self._inner(size, shape), self.exact, colour), shape, colour)

    def _video(self, sample: Sample, caption: str, facts: Facts) -> Iterator[Item | Skip]:
        if self.frames == 1:
            raise Unusable("video without --frames")
        with sample.media.open() as file:
            facts = replace(facts, digest=digest_of(file))
            file.seek(0)
            with video.open_video(file, self.background) as movie:
                yield from self._clips(movie, sample.key, caption, facts)

    def _frames(self, movie: video.Movie) -> Iterator[np.ndarray]:
        shape = self.bucket(*movie.size)
        inner = self._inner(movie.size, shape)
        for frame, times in video.play(movie, self.fps):
            image = movie.show(frame, None if self.exact else inner)
            yield from itertools.repeat(_centred(resize_and_crop(image, inner), shape, self.background), times)

    def _clips(self, movie: video.Movie, name: str, caption: str, facts: Facts) -> Iterator[Item | Skip]:
        frames = self._frames(movie)
        for index in itertools.count():
            run = list(itertools.islice(frames, self.frames))
            if not run:
                return
            key = f"{name}#{index}"
            if len(run) < self.frames and not self.pad_clips:
                yield Skip(key, "short clip", f"the last {len(run)} frames; see --pad-clips")
                return
            order, _ = split_temporal_dimension(torch.arange(len(run)).view(1, 1, -1, 1, 1), self.frames)
            pixels = np.stack([run[place] for place in order.flatten().tolist()])
            yield Item(key, caption, pixels, replace(facts, rate=self.fps or movie.rate))
            facts = replace(facts, notes=[])


def _decode_part(decoder: SampleDecoder, jobs: Sequence[tuple[Sample, EncodedFile | None]]) -> list[Item | Skip]:
    return [item for job in jobs for item in decoder(*job)]


@contextlib.contextmanager
def _report_worker_death(samples: Sequence[Sample], cure: str) -> Iterator[None]:
    """Reports a worker process's death with the names of the samples that it was decoding."""
    try:
        yield
    except ChildProcessError as error:
        names = ", ".join(sample.media.name for sample in samples)
        raise UserError(f"{error}: {cure} if memory ran out, or else check {names}") from error


def decode_all(
    decoder: SampleDecoder,
    samples: Sequence[Sample],
    workers: Workers,
    at_once: int,
    earlier: PreviousShard | None = None,
) -> Iterator[Item | Skip]:
    """Yields what `decoder` makes of every sample, in an order that does not depend on `at_once`."""

    def job(sample: Sample) -> tuple[Sample, EncodedFile | None]:
        return sample, earlier.find(sample) if earlier else None

    # Both are generators, so that the wait falls on one of interleave's threads.
    def clip_by_clip(sample: Sample) -> Iterator[Item | Skip]:
        with _report_worker_death(
            [sample], f"ask for more, or open fewer videos with a --shard-size under {OPEN_VIDEOS},"
        ):
            yield from workers.iterate(decoder, *job(sample))

    def several_pictures(part: Sequence[Sample]) -> Iterator[list[Item | Skip]]:
        with _report_worker_death(part, "lower --workers"):
            yield workers.call(_decode_part, decoder, list(map(job, part)))

    if decoder.frames > 1:  # a thread for each video, since each waits for a process of its own
        yield from interleave(clip_by_clip, samples, OPEN_VIDEOS, window=OPEN_VIDEOS)
        return
    size = min(max(PIXELS_PER_CALL // math.prod(decoder.shapes[0]), 1), 16)
    parts = (samples[start : start + size] for start in range(0, len(samples), size))
    for items in interleave(several_pictures, parts, at_once, window=2 * at_once):
        yield from items
