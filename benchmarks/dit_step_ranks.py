"""A training step on 2 CPU ranks of one thread each, beside one rank, and beside DDP on diffusers' class.

    python -m benchmarks.dit_step_ranks        # it needs an idle machine

All take the same batch of 256 px latents, with AdamW. Ours also loads it, clips and keeps an EMA. It
replicates so small a model, and "sharded" is ours with --hsdp-shard-dim.
"""

import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from diffusers import JoyImageEditTransformer3DModel
from torch.nn.parallel import DistributedDataParallel

import train_dit
from benchmarks.dit_step import write_data
from benchmarks.timing import on_one_and_two, race, show
from common.models.dit import DiTConfig
from common.runtime import ranks
from common.training.run import Feed
from common.training.setup import set_up

SHAPE = '{"hidden_size": 384, "num_attention_heads": 6, "num_layers": 4}'
BATCH, MICRO_BATCH, ROUNDS = 32, 8, 9
Step = Callable[[], object]


def ours(flags: list[str], world: ranks.World) -> tuple[Step, Any]:
    run = set_up(train_dit.parse_flags(flags), world)
    feed = Feed(run, range(1, ROUNDS + 2))
    return lambda: train_dit.train_step(run, 1, feed.take()[1], stop=False), run.flow.config


def ddp(config: DiTConfig) -> Step:
    fields = {k: v for k, v in dataclasses.asdict(config).items() if k not in ("pooled_dim", "prediction")}
    stock = JoyImageEditTransformer3DModel(**fields)
    last = stock.double_blocks[-1]
    for unused in (last.txt_mlp, last.attn.txt_attn_proj):  # or DDP would have to search for them in every step
        unused.requires_grad_(False)
    model = DistributedDataParallel(stock, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    x = torch.randn(MICRO_BATCH, 4, 1, 32, 32)
    inputs = (x, torch.rand(MICRO_BATCH) * 1000, torch.randn(MICRO_BATCH, 32, config.text_dim))

    def backward() -> None:
        (model(*inputs).sample - x).square().mean().backward()

    def step() -> None:
        with model.no_sync():
            for _ in range(BATCH // MICRO_BATCH // dist.get_world_size() - 1):
                backward()
        backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def whole_batches(flags: list[str], world: ranks.World) -> dict[str, Step]:
    step, config = ours(flags, world)
    sharded = {"sharded": ours([*flags, "--hsdp-shard-dim", str(world.size)], world)[0]} if world.size > 1 else {}
    return {"ours": step, "DDP": ddp(config), **sharded}


def measure(folder: Path) -> dict[str, Any]:
    (folder / "shape.json").write_text(SHAPE)
    flags = [*write_data(folder), "--model", str(folder / "shape.json"), "--optimizer", "adamw", "--device", "cpu"]
    flags += ["--batch", str(BATCH), "--micro-batch", str(MICRO_BATCH)]
    with on_one_and_two(whole_batches, flags) as rivals:
        race(rivals, 1)
        seconds = race(rivals, ROUNDS)
    speedups = {name: seconds[f"{name} on 1"] / seconds[f"{name} on 2"] for name in ("ours", "DDP")}
    return {"seconds": seconds, "2 ranks over 1": speedups, "over DDP": seconds["DDP on 2"] / seconds["ours on 2"]}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        show(measure(Path(temporary)))
