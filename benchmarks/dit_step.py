"""A training step beside diffusers' class in a plain eager loop, on random 256 px latents.

    python -m benchmarks.dit_step [FLAGS OF train_dit.py]      # a GPU: XL, batch 256. A CPU: tiny, batch 8

Ours includes loading, the text encoder (flan-t5-base's shape), clipping and the EMA. The peer has none of them.
"""

import contextlib
import dataclasses
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import JoyImageEditTransformer3DModel

import train_dit
from benchmarks.timing import Turn, race, release, show
from common.models.dit import DiTConfig
from common.runtime import ranks
from common.training.reporting import speed
from common.training.run import Feed
from common.training.setup import set_up
from testbed import models
from testbed.fp8 import find_torchao

GPU = torch.cuda.is_available()
FLAGS = ["--model", "XL", "--batch", "256", "--micro-batch", "128"] if GPU else ["--model", "tiny", "--batch", "8"]
VARIANTS = {"muon": [], "adamw": ["--optimizer", "adamw"]}
if GPU:
    VARIANTS["--fused-kernels"] = ["--fused-kernels"]
    if find_torchao():
        VARIANTS["--fp8"] = ["--fp8"]


def write_data(folder: Path) -> list[str]:
    rng, count = np.random.default_rng(0), 4096
    mask = np.arange(32) < rng.integers(8, 33, (count, 1))
    latents = rng.standard_normal((count, 4, 32, 32)).astype(np.float16)
    np.savez(
        folder / "shard_0000.npz",
        latents=latents,
        t5_ids=rng.integers(3, 64, mask.shape, np.int32) * mask,
        t5_mask=mask.astype(np.int8),
    )
    t5 = models.save_t5(folder / "t5", *((768, 12) if GPU else (64, 1)))
    return ["--data", str(folder), "--t5", t5, "--val-samples", "0"]


def ours(flags: Sequence[str], world: ranks.World, steps: int) -> tuple[dict[str, float], Any]:
    run = set_up(train_dit.parse_flags(flags), world)
    feed, rows = Feed(run, range(1, steps + 1)), []
    for step in range(1, steps + 1):
        began = time.perf_counter()
        samples, batches = feed.take()
        waited = time.perf_counter() - began
        train_dit.train_step(run, step, batches, stop=False)
        seconds = time.perf_counter() - began
        rows.append(speed(run, batches, samples, seconds) | {"data_share": waited / seconds})
    return {key: statistics.median(row[key] for row in rows[steps // 3 :]) for key in rows[0]}, run.flow.config


def peer(config: DiTConfig, batch: int, micro: int, device: torch.device) -> float:
    fields = {k: v for k, v in dataclasses.asdict(config).items() if k not in ("pooled_dim", "prediction")}
    with device:
        model = JoyImageEditTransformer3DModel(**fields)
        x, text, t = (
            torch.randn(micro, 4, 1, 32, 32),
            torch.randn(micro, 32, config.text_dim),
            torch.rand(micro) * 1000,
        )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step() -> None:
        for _ in range(batch // micro):
            with torch.autocast(device.type, torch.bfloat16, enabled=GPU):
                loss = (model(x, t, text).sample.float() - x).square().mean()
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return race({"peer": step}, 5)["peer"]


def measure(turn: Turn = contextlib.nullcontext, extra: Sequence[str] = ()) -> dict[str, Any]:
    results: dict[str, Any] = {"flags": " ".join([*FLAGS, *extra])}
    with tempfile.TemporaryDirectory() as folder, ranks.launch() as world:
        flags = [*write_data(Path(folder)), *FLAGS, *extra]
        if GPU:  # a few layers compile the same blocks as all of them
            (Path(folder) / "few.json").write_text('{"hidden_size": 1152, "num_attention_heads": 9, "num_layers": 3}')
            for variant in VARIANTS.values():
                ours([*flags, *variant, "--model", f"{folder}/few.json"], world, 3)
            release()
        with turn():
            for name, variant in VARIANTS.items():
                results[name], config = ours([*flags, *variant], world, 12)
                release()
            batch = train_dit.make_parser().parse_args(flags).batch
            results["diffusers_seconds"] = peer(
                config, batch, min(batch, 64), world.device
            )  # 128 does not fit in 80 GB
            release()
    return results | {"speedup": {name: results["diffusers_seconds"] / results[name]["seconds"] for name in VARIANTS}}


if __name__ == "__main__":
    show(measure(extra=sys.argv[1:]))
