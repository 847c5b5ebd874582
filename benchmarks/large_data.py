"""What stays small at scale: listing a folder, starting on many shards, loading batches, and a rank's memory.

python -m benchmarks.large_data        # writes 3 GB of temporary files

The data's parts run at one and at ten times the size. Files are hard links, so their bytes come from the page cache.
"""

import contextlib
import os
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks.timing import show
from common.data.dataset import Dataset
from common.data.index import open_shards
from common.data.order import Order
from common.data.shard_writer import ShardWriter
from common.defaults import PRESETS
from common.models.dit import DiT, DiTConfig
from common.models.families.dit import DIT
from common.models.load import load_dit
from common.models.save import save_weights
from common.models.spec import ModelSpec
from common.prep.decode import make_buckets
from common.runtime import fsdp, ranks
from common.sdxl.pipeline import SDXLPipeline
from common.sources.captions import CaptionRules
from common.sources.find import find_sources
from testbed import models
from testbed.local_ranks import run_ranks

PICTURES = 100_000
SHARDS = 2176  # of CC12M
LATENCY = 0.002


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


@contextlib.contextmanager
def counted() -> Iterator[dict[str, float]]:
    counts: dict[str, float] = {}
    before, peak, cpu = psutil.Process().io_counters(), peak_mb(), time.process_time()
    yield counts
    after = psutil.Process().io_counters()
    counts["cpu_seconds"] = time.process_time() - cpu
    counts["added_mb"] = peak_mb() - peak
    counts["reads"] = after.read_count - before.read_count
    counts["read_mb"] = (after.read_chars - before.read_chars) / 1e6  # type: ignore[attr-defined]


def write_folder(folder: Path, pictures: int) -> None:
    """One flat folder, which is the hardest to list."""
    folder.mkdir()
    for i in range(pictures):
        if i % 10_000 == 0:  # a file takes only so many links
            original = folder.with_name(f"{folder.name}-{i}")
            original.write_bytes(b"a cat")
        for kind in ("jpg", "txt"):
            os.link(original, folder / f"{i:09d}.{kind}")
    os.utime(folder, (0, 0))


def open_one_part(folder: Path) -> dict[str, float]:
    """As an array job with one source shard does."""
    with counted() as counts:
        sources = find_sources([str(folder)], folder.with_suffix(".out"), 4096, CaptionRules(), slice(1, 2))
        sources[1].open(folder, CaptionRules())
    return counts


def write_shard(path: Path, captions: list[str], buckets: int = 13) -> None:
    writer = ShardWriter(path)
    for (height, width), texts in zip(make_buckets(256, 16), np.array_split(np.array(captions, object), buckets)):
        ids = np.ones((len(texts), 32), np.int32)
        latents = np.ones((len(texts), 4, height // 8, width // 8), np.float16)
        arrays: dict[str, Any] = {"latents": latents, "t5_ids": ids, "t5_mask": ids.astype(np.int8), "clip_ids": ids}
        writer.append(f"1x{height}x{width}", arrays | {"keys": ["key"] * len(texts), "captions": list(texts)})
    writer.close({"settings": {}})


def start_training(folder: Path) -> dict[str, float]:
    with ranks.launch("cpu"), counted() as counts:
        Dataset(folder, open_shards(folder, folder.with_suffix(".index")))
    return counts


def delayed(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        time.sleep(LATENCY)
        return function(*args)

    return call


def load_batches(folder: Path, slow: bool) -> dict[str, float]:
    """Latents and captions, checked, from the first batch on, when no shard is open yet."""
    dataset = Dataset(folder, open_shards(folder, folder.with_suffix(".index")))
    order = Order(dataset, 256, 0, 1024)
    if slow:
        os.open, os.pread = delayed(os.open), delayed(os.pread)
    seconds = []
    for ids in [order[step] for step in range(50)]:
        began = time.perf_counter()
        dataset.read_with_captions(ids, ["latents"])
        seconds.append(time.perf_counter() - began)
    return {
        "first_ms": 1000 * seconds[0],
        "median_ms": 1000 * float(np.median(seconds)),
        "most_ms": 1000 * max(seconds),
    }


def measure_data(root: Path) -> None:
    for pictures in (PICTURES, 10 * PICTURES):
        write_folder(folder := root / f"pictures{pictures}", pictures)
        first, later = (run_ranks(1, open_one_part, folder)[0] for _ in range(2))
        show({f"{pictures:,} pictures": {"the job that lists": first, "every other": later}})

    captions = [f"a photo of cat number {i}" for i in range(5000)]
    write_shard(root / "shard.npz", captions)
    for shards in (SHARDS // 10, SHARDS):
        (folder := root / f"shards{shards}").mkdir()
        for i in range(shards):
            os.link(root / "shard.npz", folder / f"shard_{i:04d}.npz")
        first, again = (run_ranks(4, start_training, folder) for _ in range(2))
        starts = {
            name: {key: sum(rank[key] for rank in found) for key in ("reads", "read_mb")}
            for name, found in (("first start", first), ("restart", again))
        }
        batches = {
            f"{'slow' if slow else 'fast'} files": run_ranks(1, load_batches, folder, slow)[0] for slow in (0, 1)
        }
        show(
            {f"{shards:,} shards": {"4 ranks together": starts, "a rank's restart": again[1], "batch of 256": batches}}
        )

    sizes = {}
    for name, last in (("short captions", "a cat"), ("one of 16,000 characters", "a cat, a" * 2000)):
        write_shard(root / "sized.npz", [*captions[:2000], last], buckets=1)
        sizes[name] = (root / "sized.npz").stat().st_size / 1e6
    show({"shard_mb": sizes})


def load_sharded(folder: Path) -> float:
    with ranks.launch("cpu") as world:
        mesh, before = fsdp.make_mesh(world), peak_mb()
        load_dit(folder, shard=lambda model: fsdp.shard(model, model.double_blocks, mesh, torch.float32))
        return peak_mb() - before


def decode_in_bands() -> float:
    """A 1024 px picture through a narrow VAE."""
    with ranks.launch("cpu") as world, SDXLPipeline(models.sdxl("small"), world) as pipe:
        before = peak_mb()
        pipe.decode(torch.zeros(1, 4, 128, 128))
        return peak_mb() - before


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        measure_data(folder)
        with torch.device("meta"):
            model = DiT(DiTConfig(**PRESETS["L"]))  # type: ignore[arg-type]
        ones = {name: torch.ones(tensor.shape) for name, tensor in model.state_dict().items()}
        save_weights(folder / "model", DIT.store_config(model.config), ones, ModelSpec())
        added = {f"{n} ranks": max(run_ranks(n, load_sharded, folder / "model")) for n in (1, 2, 4)}
        show({"model_mb": sum(p.nbytes for p in model.parameters()) / 2**20, "added_mb_while_loading": added})
    show({"added_mb_while_decoding": {f"{n} ranks": max(run_ranks(n, decode_in_bands)) for n in (1, 2, 4)}})
