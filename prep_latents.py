"""Encodes captioned pictures or videos into latent shards for train_dit.py.

    python prep_latents.py --src photos/ --out latents
    python prep_latents.py --src photos/ --model jdopensource/JoyAI-Image-Edit-Diffusers --size 1024 --batch 4
    python prep_latents.py --src 'data/part-{000..099}.tar' --size 512 --buckets --out latents
    torchrun --nproc-per-node 8 prep_latents.py --out latents        # CC12M from the hub, on 8 GPUs
    python prep_latents.py --start 0 --end 50 --out latents          # one job of an array

Run the same command again to finish an interrupted job. docs/prep.md has the details.
"""

import contextlib
import math
import mmap
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ImageColor
from torch import Tensor

from common import cli
from common.compat.imports import keep_released_helpers
from common.console import is_main, log, progress, warn
from common.data.captions import CAPTION_FIELDS, Sample
from common.data.claims import Claims, scratch_folder
from common.data.decoding import Decoder, Item, decode_all, make_buckets
from common.data.ledger import Cache, Report
from common.data.members import Skip
from common.data.shard_writer import ShardWriter
from common.data.sources import DEFAULT_SOURCE, SourceShard, find_sources
from common.errors import UserError, require
from common.models import hub
from common.models.dit_files import read_settings
from common.models.encoders import DEFAULT_CLIP, DEFAULT_T5, Teacher, check_text_encoder
from common.models.settings import Settings
from common.models.tokens import Tokenizer
from common.models.vae import DEFAULT_VAE, VAE
from common.pixels import psnr, to_float
from common.runtime import ranks, slurm
from common.runtime.prefetch import prefetch
from common.runtime.workers import Workers
from common.sample_logger import SampleLogger
from common.sparse import patch_grid


def colour(text: str) -> list[int]:
    return list(ImageColor.getrgb(text)[:3])


@dataclass(frozen=True)
class Flags:
    out: str
    device: str
    dtype: str

    src: Sequence[str]
    start: int
    end: int | None
    shard_size: int
    caption_field: str | None
    tmp: Path | None
    verify: bool

    size: int
    buckets: bool
    min_size: int
    background: Sequence[int]
    exact_decode: bool
    frames: int
    fps: float | None
    pad_clips: bool

    model: str | None
    vae: str
    vae_config: str | None
    t5: str
    t5_len: int
    template: str | None
    clip: str
    clip_len: int
    dino: str | None

    batch: int
    prefetch: int
    workers: int | None


def make_parser() -> cli.Parser:
    parser = cli.Parser(__doc__, out="latents")
    add = parser.add_argument_group("sources").add_argument
    add("--src", nargs="+", default=[DEFAULT_SOURCE], metavar="PATH", help="folders, tars, patterns, hf://datasets/...")
    add("--start", type=cli.count, default=0, help="first source shard; it also numbers the output")
    add("--end", type=cli.count, help="stop before this source shard")
    add("--shard-size", type=cli.positive, default=4096, help="files of a folder that make one source shard")
    add("--caption-field", metavar="NAME", help=f"JSON field or CSV column, if none of {', '.join(CAPTION_FIELDS)}")
    add("--tmp", type=Path, metavar="DIR", help="for downloads and unpacked tars; inside --out by default")
    add("--verify", action="store_true", help="read the finished shards, and make damaged ones again")
    add = parser.add_argument_group("pictures and clips").add_argument
    add("--size", type=cli.number(int, 1, 8192), default=256, help="side of the square crop")
    add("--buckets", action="store_true", help="keep aspect ratios, in shapes of about size x size pixels")
    add("--min-size", type=cli.positive, help="skip pictures with a shorter side; a quarter of --size by default")
    add("--background", type=colour, default="white", help="what shows through transparency")
    add("--exact-decode", action="store_true", help="decode JPEGs at full size, at under half the speed")
    add("--frames", type=cli.number(int, 1, 1024), default=1, help="frames in a clip; above 1 takes videos too")
    add("--fps", type=cli.number(float, 0.01, 1000), help="resample videos to this rate")
    add("--pad-clips", action="store_true", help="keep a video's last, short clip, filled by reflection")
    add = parser.add_argument_group("models").add_argument
    add("--model", metavar="NAME|DIR", help="the model to fine-tune; its VAE and encoders become the defaults below")
    add("--vae", default=DEFAULT_VAE, metavar="NAME|DIR|FILE|pixels", help="pixels stores RGB")
    add("--vae-config", metavar="NAME|DIR", help="the model that --vae is for: it sets the latents' scale")
    add("--t5", default=DEFAULT_T5, metavar="NAME|DIR", help="a T5, or a decoder model such as Qwen")
    add("--clip", default=DEFAULT_CLIP, metavar="NAME|DIR|none", help="for pooled conditioning")
    add(
        "--dino",
        nargs="?",
        const="facebook/dinov2-small",
        metavar="NAME|DIR",
        help="store features that speed up training",
    )
    add("--t5-len", type=cli.number(int, 2, 8192), default=32, help="tokens kept of a caption")
    add("--clip-len", type=cli.number(int, 2, 77), default=40, help="CLIP tokens kept of a caption")
    add = parser.add_argument_group("speed").add_argument
    add("--batch", type=cli.positive, default=128, help="frames encoded together; lower it if memory runs out")
    add("--prefetch", type=cli.number(int, 0, 256), default=2, help="source shards fetched ahead")
    add("--workers", type=cli.number(int, 1, 512), help="decoding processes; by default a rank's cores, up to 16")
    parser.set_defaults(template=None)  # only --model sets it
    return parser


def parse_flags(argv: Sequence[str] | None) -> Flags:
    """With --model, the flags are read a second time, over that model's settings."""
    parser = make_parser()
    parsed = parser.parse_args(argv)
    settled: dict[str, Any] = {"min_size": parsed.min_size or max(parsed.size // 4, 1)}
    if parsed.model:
        model = read_settings(parsed.model)
        if not (model.vae and model.t5):
            raise UserError(f"'{parsed.model}' does not record its VAE and text encoder: give --vae and --t5 instead")
        parser.set_defaults(vae=model.vae, t5=model.t5, t5_len=model.t5_len, template=model.template)
        parser.set_defaults(clip=model.clip or "none", clip_len=model.clip_len or parsed.clip_len)
        parsed = parser.parse_args(argv)
        settled["vae_config"] = model.with_flags(vae=parsed.vae, vae_config=parsed.vae_config).vae_config
    return Flags(**vars(parsed) | settled)


def check_other_vae(flags: Flags, vae: VAE) -> None:
    """--vae beside --model. Training would find this out only after the whole pass."""
    model = read_settings(str(flags.model))
    if flags.vae == model.vae or hub.is_gone(str(model.vae)):
        return
    own = model.load_vae()
    if own.channels != vae.channels:
        raise UserError(f"--model takes {own.channels} latent channels and --vae gives {vae.channels}: leave out --vae")
    if not own.agrees_with(vae):
        warn(f"--vae gives other latents than '{model.vae}': a fine-tune has to learn them anew")


@dataclass
class Batch:
    index: int  # of the source shard
    report: Report
    room: Tensor  # uint8 (B, T, H, W, 3)
    keys: list[str] = field(default_factory=list)  # a batch with none closes its shard
    captions: list[str] = field(default_factory=list)

    @property
    def pixels(self) -> Tensor:
        return self.room[: len(self.keys)]

    def add(self, item: Item) -> bool:
        """Returns whether the batch is full."""
        self.room.numpy()[len(self.keys)] = item.pixels
        self.keys.append(item.key)
        self.captions.append(item.caption)
        return len(self.keys) == len(self.room)


def allocate(shape: tuple[int, ...], device: torch.device) -> Tensor:
    if device.type == "cuda":
        return torch.empty(shape, dtype=torch.uint8, pin_memory=True)
    # A mapping goes back to the system when freed. From the heap, memory would creep up a batch at a time.
    return torch.frombuffer(mmap.mmap(-1, math.prod(shape)), dtype=torch.uint8).view(shape)


def count_workers(flags: Flags) -> int:
    """--workers, or its default."""
    return flags.workers or min(ranks.own_cores(), 16)


def start_workers(flags: Flags) -> Workers:
    """One process to fetch, and those that decode pictures. Videos are decoded on threads."""
    return Workers(1 + (count_workers(flags) if flags.frames == 1 else 0))


def read_batches(
    flags: Flags,
    sources: dict[int, SourceShard],
    decoder: Decoder,
    device: torch.device,
    workers: Workers | None = None,
    claim: Callable[[int], bool] = lambda _: True,
) -> Iterator[Batch]:
    """Fetches and decodes the sources that `claim` grants.

    A batch has one shape and one source, so its result never depends on other work.
    """
    if device.type == "cuda":
        torch.cuda.set_device(device)  # this runs in a thread of its own, which would pin memory through GPU 0
    workers = workers or Workers(0)

    def fetch(index: int) -> tuple[int, Path, tuple[list[Sample], list[Skip]]]:
        source = sources[index]
        scratch = scratch_folder(Path(flags.out), flags.tmp, index)
        if not source.slow_to_open:
            return index, scratch, source.open(scratch, decoder.fields)
        try:
            return index, scratch, workers.call(source.open, scratch, decoder.fields)
        except ChildProcessError as error:
            raise UserError(f"{error} while reading {source.name}: run the command again") from error

    for index, scratch, (samples, skips) in prefetch(map(fetch, filter(claim, sources)), flags.prefetch):
        report = Report(sources[index].name, sources[index].fingerprint, skipped=list(skips))
        filling: dict[tuple[int, ...], Batch] = {}
        for item in decode_all(decoder, samples, workers, count_workers(flags)):
            if isinstance(item, Skip):
                report.skipped.append(item)
                continue
            if (shape := item.pixels.shape) not in filling:
                filling[shape] = Batch(index, report, allocate((max(flags.batch // shape[0], 1), *shape), device))
            if filling[shape].add(item):
                yield filling.pop(shape)
        shutil.rmtree(scratch, ignore_errors=True)
        yield from filling.values()
        yield Batch(index, report, torch.empty(0))


class Encoder:
    """The models, and a batch's way through them: `start` queues the GPU's work and `finish` collects it."""

    def __init__(self, flags: Flags, device: torch.device) -> None:
        dtype = cli.pick_dtype(flags.dtype, device, half=torch.float16)
        self.t5 = Settings(t5=flags.t5, t5_len=flags.t5_len, template=flags.template).load_tokenizer()
        check_text_encoder(flags.t5, flags.t5_len)
        self.device = device
        self.vae = VAE.load(flags.vae, device, dtype, flags.vae_config)
        self.vae.latent_shape(flags.frames, flags.size, flags.size)
        self.clip = None if flags.clip == "none" else Tokenizer(flags.clip, flags.clip_len)
        self.teacher = Teacher(flags.dino, device, dtype) if flags.dino else None
        self.grouped = flags.buckets or flags.frames > 1

    def upload(self, pixels: Tensor) -> Tensor:
        return to_float(pixels.to(self.device, non_blocking=True).permute(0, 4, 1, 2, 3))  # (B, 3, T, H, W)

    def start(self, pixels: Tensor) -> tuple[dict[str, Tensor], torch.cuda.Event | None]:
        """-> arrays on the host, and the event after which they are filled."""
        pixels = self.upload(pixels)
        arrays = {"latents": self.vae.encode(pixels)}
        if self.teacher:
            grid = patch_grid(arrays["latents"].shape[3:], self.vae.patch)[1:]
            arrays["dino"] = self.teacher(pixels[:, :, :: self.vae.temporal], grid)
        arrays = {name: array.half().contiguous().to("cpu", non_blocking=True) for name, array in arrays.items()}
        return arrays, torch.cuda.current_stream().record_event() if self.device.type == "cuda" else None

    def finish(
        self, batch: Batch, arrays: dict[str, Tensor], copied: torch.cuda.Event | None, writer: ShardWriter
    ) -> None:
        if copied:
            copied.synchronize()

        def finite() -> np.ndarray:
            return np.all([np.isfinite(a.numpy()).reshape(len(a), -1).all(1) for a in arrays.values()], axis=0)

        for i in np.flatnonzero(~finite()):
            arrays["latents"][i] = self.vae.encode_in_fp32(self.upload(batch.pixels[i, None]))[0]
        good = finite()
        batch.report.skipped += [Skip(batch.keys[i], "non-finite latents") for i in np.flatnonzero(~good)]
        if not good.any():
            return
        keys, captions = ([text for text, ok in zip(texts, good) if ok] for texts in (batch.keys, batch.captions))
        templated = self.t5.dropped > 0
        tokens = self.t5(captions, trim=templated)
        rows: dict[str, Any] = {name: array.numpy()[good] for name, array in arrays.items()}
        rows |= {"t5_ids": tokens.ids.astype(np.int32), "t5_mask": tokens.mask.astype(np.int8)}
        if templated:  # its limit is thousands of tokens, so these are padded only to the shard's longest
            rows |= {name: [row[mask] for row, mask in zip(rows[name], tokens.mask)] for name in ("t5_ids", "t5_mask")}
        rows |= {"clip_ids": self.clip(captions).ids} if self.clip else {}
        frames, height, width = batch.pixels.shape[1:4]
        if frames == 1:
            rows["latents"] = rows["latents"][:, :, 0]
        writer.append(f"{frames}x{height}x{width}" if self.grouped else "", rows | {"keys": keys, "captions": captions})
        batch.report.samples += len(keys)
        batch.report.truncated += tokens.truncated
        batch.report.unknown += tokens.unknown

    def preview(self, batch: Batch, out: Path) -> None:
        """Originals beside their reconstructions, so that a wrong VAE shows at once."""
        originals = self.upload(batch.pixels[: 8 if batch.pixels.shape[1] == 1 else 1])
        try:
            decoded = torch.cat([self.vae.decode(self.vae.encode(x[None]).half()) for x in originals]).clamp(-1, 1)
        except UserError as error:
            return warn(f"no preview: {error}")
        labels = [f"{psnr(a, b):.1f} dB: {caption}" for a, b, caption in zip(originals, decoded, batch.captions)]
        path = SampleLogger(out).log("preview", decoded, originals, batch.index, labels)
        log(f"reconstructions have {psnr(originals, decoded):.1f} dB PSNR: see {path}")


def encode_all(
    batches: Iterator[Batch],
    encoder: Encoder,
    cache: Cache,
    shards: int,
    written: Callable[[int], None] = lambda _: None,
) -> None:
    """Stays one batch behind the GPU, so that tokenising and writing happen while it works."""
    writer = None
    behind = None
    previewed = not is_main()
    samples = 0
    with progress(total=shards, unit="shard", miniters=0) as bar:
        for batch in batches:
            writer = writer or cache.begin(batch.index)
            if batch.keys and not previewed:
                encoder.preview(batch, cache.out)
                previewed = True
            started = (batch, *encoder.start(batch.pixels)) if batch.keys else None
            if behind:
                encoder.finish(*behind, writer)
            behind = started
            if not batch.keys:  # the end of a shard
                cache.finish(batch.index, writer, batch.report)
                written(batch.index)
                writer = None
            samples += len(batch.keys)
            bar.set_postfix(samples=samples, refresh=False)
            bar.update(0 if batch.keys else 1)


def make_decoder(flags: Flags, vae: VAE, fields: tuple[str, ...]) -> Decoder:
    align = vae.spatial * vae.patch
    if flags.buckets and flags.size % align:
        raise UserError(f"--buckets needs a --size that is a multiple of {align}, not {flags.size}")
    shapes = make_buckets(flags.size, align) if flags.buckets else [(flags.size, flags.size)]
    red, green, blue = flags.background
    return Decoder(
        shapes, flags.min_size, flags.exact_decode, (red, green, blue), flags.frames, flags.fps, flags.pad_clips, fields
    )


def describe(flags: Flags, vae: VAE) -> dict[str, Any]:
    """All that decides the arrays. Later stages read the models' names from here."""
    names = ("size", "buckets", "min_size", "background", "exact_decode", "frames", "fps", "pad_clips")
    settings = {name: getattr(flags, name) for name in (*names, "caption_field", "t5_len", "clip_len", "template")}
    settings |= {name: cli.model_name(getattr(flags, name)) for name in ("vae", "vae_config", "t5", "clip", "dino")}
    return settings | {"spatial": vae.spatial, "temporal": vae.temporal, "patch": vae.patch}


def choose_sources(flags: Flags, fields: tuple[str, ...]) -> tuple[list[SourceShard], range]:
    """All the source shards, and the numbers of this job's."""
    chosen = slice(flags.start, flags.end)
    is_part = flags.start > 0 or flags.end is not None
    sources = find_sources(flags.src, Path(flags.out), flags.shard_size, fields, chosen if is_part else None)
    wanted = range(len(sources))[chosen]
    if not wanted:
        raise UserError(f"--start and --end select none of the {len(sources)} source shards, which count from 0")
    gigabytes = sum(sources[i].size for i in wanted) / 1e9
    log(f"{len(wanted)} of {len(sources)} source shards, {gigabytes:,.2f} GB, from {' '.join(flags.src[:3])}")
    return sources, wanted


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    slurm.take_ranks()
    flags = parse_flags(argv)
    fields = (flags.caption_field,) if flags.caption_field else CAPTION_FIELDS
    if flags.frames > 1:
        require("av")
    with (
        contextlib.closing(Claims(Path(flags.out), flags.tmp)) as claims,
        contextlib.closing(start_workers(flags)) as workers,
        ranks.launch(flags.device, timeout=timedelta(days=7)) as world,  # ranks may finish hours apart
    ):
        sources, wanted = ranks.on_first(lambda: choose_sources(flags, fields))
        encoder = Encoder(flags, world.device)
        if flags.model:
            check_other_vae(flags, encoder.vae)
        decoder = make_decoder(flags, encoder.vae, fields)
        cache = Cache(Path(flags.out), describe(flags, encoder.vae), len(sources), flags.verify)
        pending = ranks.on_first(lambda: cache.pending(sources, wanted))
        if len(pending) < len(wanted):
            log(f"{len(wanted) - len(pending)} are done already")

        def claim(index: int) -> bool:
            return claims.take(index, lambda index: cache.is_needed(index, sources[index]))

        mine = pending[world.rank :: world.size]
        while mine:
            batches = read_batches(flags, {i: sources[i] for i in mine}, decoder, world.device, workers, claim)
            encode_all(prefetch(batches, 1), encoder, cache, len(mine), claims.release)
            mine = claims.wait_for_others()
        ranks.barrier()
        if world.rank == 0:
            cache.summarise(wanted, len(sources))


if __name__ == "__main__":
    main()
else:
    keep_released_helpers("prep_latents", globals())
