"""What fewer evaluations cost SDXL, on a trained model that chose no constant: alone, and in 2 stale bands.

python -m benchmarks.sdxl_shortcuts        # 50 pictures at guidance 3; it needs an idle machine
"""

import functools
from typing import Any

import torch

from benchmarks import trained
from benchmarks.dit_quality import decibels
from benchmarks.fashion import CLASSES
from benchmarks.timing import race
from common.runtime import ranks
from common.sdxl.denoiser import Options
from common.sdxl.load import load_sdxl
from common.sdxl.pipeline import SDXLPipeline
from common.sdxl.schedules import MULTISTEP, choose_scheduler
from testbed.local_ranks import run_ranks

DEFAULT = "Euler, 30 steps"
WAYS: dict[str, dict[str, Any]] = {
    DEFAULT: {},
    "Euler, 12 steps": {"steps": 12},
    "--cache-interval 3": {"cache_interval": 3},
    "--forecast 0.6": {"forecast": 0.6},
    "--forecast 0.67": {"forecast": 0.67},
    "--fast": {"steps": 10, "multistep": True},
}


def denoiser(
    world: ranks.World, steps: int = 30, cache_interval: int = 1, multistep: bool = False, forecast: float = 0.0
) -> Any:
    stock = load_sdxl(str(trained.sdxl()))
    if multistep:
        stock.scheduler = choose_scheduler(stock.scheduler, MULTISTEP, karras=False)
    pipe = SDXLPipeline(stock, world, Options(split_batch=False, cache_interval=cache_interval))
    pipe.set_progress_bar_config(disable=True)
    job: dict[str, Any] = {"num_inference_steps": steps, "guidance_scale": 3.0, "forecast": forecast}
    return functools.partial(pipe, CLASSES * 5, output_type="latent", **job)


def measure() -> dict[str, Any]:
    with ranks.launch("cpu") as world:
        rivals = {name: denoiser(world, **way) for name, way in WAYS.items()}
        decode = rivals[DEFAULT].func.decode
        pictures = {name: decode(rival().latents) for name, rival in rivals.items()}
        if world.size == 1:
            pictures["converged"] = decode(denoiser(world, 120, multistep=True)().latents)
        return {"pictures": pictures, "seconds": race(rivals, 3)}


def main() -> None:
    trained.sdxl()
    alone, banded = (run_ranks(count, measure, timeout=3600)[0] for count in (1, 2))
    default, converged = (torch.from_numpy(alone["pictures"][name]) for name in (DEFAULT, "converged"))
    print("| | Seconds | dB from the default | dB from converged | The same three in stale bands | | |")
    for name in WAYS:
        cells = []
        for run in (alone, banded):
            found = torch.from_numpy(run["pictures"][name])
            cells += [f"{run['seconds'][name]:.1f}", decibels(found, default), decibels(found, converged)]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
