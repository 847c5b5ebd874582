"""What stays small at scale: opening 600 shards of 3M samples, and a rank's memory while it loads and decodes.

python -m benchmarks.large_data        # writes 3 GB of temporary files
"""

import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.timing import show
from common.data.dataset import Dataset, Order
from common.models.dit import PRESETS, DiT, DiTConfig
from common.models.dit_files import load_dit, save_dit
from common.runtime import fsdp, ranks
from common.sdxl.pipeline import SDXLPipeline
from testbed import models
from testbed.local_ranks import run_ranks


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def read_shards(folder: Path) -> dict[str, float]:
    before, began = peak_mb(), time.perf_counter()
    dataset = Dataset(folder)
    order = Order(dataset, 256, 0, 1024)
    order[0]
    ready = time.perf_counter()
    for step in range(200):
        dataset.read(order[step], ["latents", "t5_ids", "t5_mask"])
    batch_ms = (time.perf_counter() - ready) / 200 * 1000
    return {
        "samples": len(dataset),
        "start_seconds": ready - began,
        "batch_ms": batch_ms,
        "added_mb": peak_mb() - before,
    }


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
        folder, ids = Path(name), np.ones((5000, 32), np.int32)
        np.savez(
            folder / "shard_0000.npz",
            latents=np.ones((5000, 4, 32, 32), np.float16),
            t5_ids=ids,
            t5_mask=ids.astype(np.int8),
        )
        for i in range(1, 600):  # links, so the rows come from the page cache
            os.link(folder / "shard_0000.npz", folder / f"shard_{i:04d}.npz")
        show({"600 shards": run_ranks(1, read_shards, folder)[0]})

        with torch.device("meta"):
            model = DiT(DiTConfig(**PRESETS["L"]))  # type: ignore[arg-type]
        save_dit(folder / "model", model.config, {k: torch.ones(v.shape) for k, v in model.state_dict().items()}, {})
        added = {f"{n} ranks": max(run_ranks(n, load_sharded, folder / "model")) for n in (1, 2, 4)}
        show({"model_mb": sum(p.nbytes for p in model.parameters()) / 2**20, "added_mb_while_loading": added})
    show({"added_mb_while_decoding": {f"{n} ranks": max(run_ranks(n, decode_in_bands)) for n in (1, 2, 4)}})
