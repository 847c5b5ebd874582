"""Fetching and decoding source shards into batches of pixels."""

import math
import mmap
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from ..cli import Flags
from ..data.shards import report_path, shard_path
from ..errors import UserError
from ..runtime import ranks
from ..runtime.workers import Workers, prefetch
from ..sources.captions import CaptionRules
from ..sources.find import SourceShard
from ..sources.listing import Listing
from ..sources.members import Skip
from .claims import scratch_folder
from .decode import Facts, Item, SampleDecoder, decode_all
from .previous_shard import PreviousShard
from .report import Report, read_report


@dataclass
class PixelBatch:
    """Items of one shape from one source shard. Only fresh ones, which the previous shard lacks, have pixels."""

    index: int  # of the source shard
    report: Report
    room: Tensor  # the buffer for the pixels: uint8 (B, T, H, W, 3)
    keys: list[str] = field(default_factory=list)  # a batch with none closes its shard
    captions: list[str] = field(default_factory=list)
    facts: list[Facts] = field(default_factory=list)
    earlier: PreviousShard | None = None
    kept: int = 0  # how many of the items `earlier` has

    @property
    def fresh(self) -> list[int]:
        """Returns the positions of the items that are to be encoded."""
        kept = {place for place, facts in enumerate(self.facts) if facts.kept}
        return [place for place in range(len(self.keys)) if place not in kept]

    @property
    def pixels(self) -> Tensor:
        """Returns the pixels of the fresh items."""
        return self.room[: len(self.keys) - self.kept]

    def add(self, item: Item) -> bool:
        """Adds an item, and returns whether the batch is now full."""
        facts = item.facts
        if facts.kept:
            self.kept += 1
        else:
            self.room.numpy()[len(self.keys) - self.kept] = item.pixels
        self.keys.append(item.key)
        self.captions.append(item.caption)
        self.facts.append(facts)
        return len(self.keys) == len(self.room)


def allocate(shape: tuple[int, ...], device: torch.device) -> Tensor:
    if device.type == "cuda":
        return torch.empty(shape, dtype=torch.uint8, pin_memory=True)
    # A mapping goes back to the system when freed. From the heap, memory would creep up a batch at a time.
    return torch.frombuffer(mmap.mmap(-1, math.prod(shape)), dtype=torch.uint8).view(shape)


def count_workers(flags: Flags) -> int:
    """Returns --workers, or by default the rank's cores, up to 16."""
    return flags.workers or min(ranks.own_cores(), 16)


def start_workers(flags: Flags) -> Workers:
    """Starts the decoding processes, and one more to fetch sources."""
    return Workers(1 + count_workers(flags))


def _begin_report(source: SourceShard, listing: Listing, rules: CaptionRules) -> Report:
    samples, skips = listing
    report = Report(source.name, source.fingerprint, rows=[sample.row for sample in samples if sample.row])
    for skip in skips:
        report.add(skip)
    folders = dict.fromkeys(sample.folder for sample in samples)
    repeats = {folder: rules.read_folder(folder)[0] or 1 for folder in folders}
    report.repeats = {folder: count for folder, count in repeats.items() if count > 1}
    return report


def _open_previous(out: Path, index: int) -> PreviousShard:
    report = read_report(report_path(out, index))
    return PreviousShard(shard_path(out, index), report.skipped if report else [])


def _shape(item: Item, decoder: SampleDecoder) -> tuple[int, ...]:
    """Returns the item's (T, H, W, 3), also for a kept item, which has no pixels."""
    kept = item.facts.kept
    if not kept:
        return item.pixels.shape
    frames, height, width = map(int, kept.group.split("x")) if kept.group else (1, *decoder.shapes[0])
    return frames + (decoder.rules.pairs or decoder.rules.masks), height, width, 3


def read_batches(
    flags: Flags,
    sources: dict[int, SourceShard],
    decoder: SampleDecoder,
    device: torch.device,
    workers: Workers,
    claim: Callable[[int], bool] = lambda _: True,
) -> Iterator[PixelBatch]:
    """Fetches and decodes the sources that `claim` grants.

    A batch has one shape and one source, so its result never depends on other work.
    """
    if device.type == "cuda":
        torch.cuda.set_device(device)  # this runs in a thread of its own, which would pin memory through GPU 0

    def fetch(index: int) -> tuple[int, Path, Listing]:
        source = sources[index]
        scratch = scratch_folder(Path(flags.out), flags.tmp, index)
        if not source.slow_to_open:
            return index, scratch, source.open(scratch, decoder.rules)
        try:
            return index, scratch, workers.call(source.open, scratch, decoder.rules)
        except ChildProcessError as error:
            raise UserError(f"{error} while reading {source.name}: run the command again") from error

    for index, scratch, listing in prefetch(map(fetch, filter(claim, sources)), flags.prefetch):
        report = _begin_report(sources[index], listing, decoder.rules)
        previous = _open_previous(Path(flags.out), index)
        filling: dict[tuple[int, ...], PixelBatch] = {}
        for item in decode_all(decoder, listing[0], workers, count_workers(flags), previous):
            if isinstance(item, Skip):
                report.add(item)
                continue
            shape = _shape(item, decoder)
            if shape not in filling:
                buffer = allocate((max((flags.batch or 1) // shape[0], 1), *shape), device)
                filling[shape] = PixelBatch(index, report, buffer, earlier=previous)
            if filling[shape].add(item):
                yield filling.pop(shape)
        shutil.rmtree(scratch, ignore_errors=True)
        yield from filling.values()
        yield PixelBatch(index, report, torch.empty(0))
