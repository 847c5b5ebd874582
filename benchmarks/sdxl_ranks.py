"""Denoising on 2 CPU ranks of one thread each, beside one rank and beside distrifuser. It needs an idle machine.

python -m benchmarks.sdxl_ranks        # a small random-weight UNet, 512 px, 20 steps, 5 of them synchronous
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.timing import race, show
from common.runtime import ranks
from common.sdxl.denoiser import Options
from common.sdxl.pipeline import SDXLPipeline
from common.trt.engine import relative_error
from testbed import models
from testbed.local_ranks import run_ranks
from testbed.peer import distrifuser

SIZE, STEPS = 512, 20
# Ours, and the peer's name for the same mode.
MODES = {
    "split guidance": (Options(), "corrected_async_gn"),
    "stale": (Options(split_batch=False), "corrected_async_gn"),
    "exact": (Options(split_batch=False, sync="exact"), "full_sync"),
}


def measure() -> dict[str, Any]:
    job = {"num_inference_steps": STEPS, "output_type": "latent"}

    def theirs(pipe: Any, **size: int) -> torch.Tensor:
        latents = pipe("a cat", generator=torch.Generator().manual_seed(0), **job, **size).images
        if manager := getattr(getattr(pipe, "pipeline", pipe).unet, "comm_manager", None):
            manager.clear()
        return latents

    def ours(world: ranks.World, options: Options) -> Callable[[], torch.Tensor]:
        pipe = SDXLPipeline(models.sdxl("small"), world, options)
        pipe.set_progress_bar_config(disable=True)
        return lambda: pipe("a cat", height=SIZE, width=SIZE, **job).latents  # type: ignore[arg-type]

    with ranks.launch("cpu") as world:
        alone = {"diffusers, one rank": functools.partial(theirs, models.sdxl("small"), height=SIZE, width=SIZE)}
        alone["ours, one rank"] = ours(ranks.World(0, 1, world.device), Options())  # type: ignore[assignment]
        rivals: dict[str, Callable[[], Any]] = dict(alone)
        for name, (options, mode) in MODES.items():
            rivals[f"ours, {name}"] = ours(world, options)
            peer = distrifuser(models.sdxl("small"), SIZE, SIZE, mode, options.split_batch)
            rivals[f"distrifuser, {name}"] = functools.partial(theirs, peer)
        latents = {}

        def run(name: str) -> None:
            if world.rank == 0 or name not in alone:  # the other core rests while one rank works
                latents[name] = rivals[name]()
            ranks.barrier()

        seconds = race({name: functools.partial(run, name) for name in rivals}, 3)
    return {
        name: {
            "seconds": value,
            "over ours on one rank": seconds["ours, one rank"] / value,
            "over diffusers": seconds["diffusers, one rank"] / value,
            "error": relative_error(latents[name], latents["diffusers, one rank"]),
        }
        for name, value in seconds.items()
        if world.rank == 0
    }


if __name__ == "__main__":
    show(run_ranks(2, measure, timeout=3600)[0])
