"""From source shards to batches of pixels."""

import math
import mmap
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from ..data.captions import Sample
from ..data.members import Skip
from ..data.sources import SourceShard
from ..errors import UserError
from ..runtime import ranks
from ..runtime.prefetch import prefetch
from ..runtime.workers import Workers
from .claims import scratch_folder
from .decoding import Decoder, Item, decode_all
from .flags import Flags
from .ledger import Report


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
