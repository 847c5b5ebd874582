"""JoyAI-Image beside diffusers' JoyImageEditPipeline, from the prompt to the picture, on the same random weights.

python -m benchmarks.joyai_one_device        # a GPU: full size, 1024 px, bf16. A CPU: a tiny model, 512 px, fp32
"""

import contextlib
import functools
import tempfile
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from benchmarks.timing import Turn, race, show
from common.runtime.devices import pick_device
from common.runtime.graphs import Graphed, default_capture
from common.sampling.solvers import draw_noise, make_generators
from common.training.reporting import peak_memory_gib
from common.trt.engine import relative_error
from testbed import joyai_models

GPU = torch.cuda.is_available()
PROMPT, SIDE, STEPS = "a photo of a red cat and a blue dog", 1024 if GPU else 512, 4 if GPU else 12


def measure(turn: Turn = contextlib.nullcontext) -> dict[str, Any]:
    device, shape = pick_device(), (1, SIDE, SIDE)
    results: dict[str, Any] = {"side": SIDE, "steps": STEPS}
    with turn(), tempfile.TemporaryDirectory() as folder:  # the weights alone need most of the GPU
        stock = joyai_models.in_bf16("full", device) if GPU else joyai_models.joyai("tiny")
        ours = joyai_models.share_weights(stock, Path(folder))
        ours.denoiser = Graphed(ours.predict, default_capture(device))
        noise = draw_noise(ours.vae.latent_shape(*shape), make_generators([0]))
        photo = Image.effect_mandelbrot((SIDE, SIDE), (-2, -1.5, 1, 1.5), 50).convert("RGB")
        for job, pictures in {"draw": [], "edit": [photo]}.items():
            upstream = functools.partial(joyai_models.run_upstream, stock, PROMPT, noise, STEPS, pictures)
            error = relative_error(ours.denoise([PROMPT], [0], shape, STEPS, images=pictures), upstream())
            rivals = {
                "diffusers": functools.partial(upstream, output_type="pt"),
                "ours": functools.partial(ours, [PROMPT], [0], shape, STEPS, images=pictures),
            }
            seconds = race(rivals, 3)
            speedup = seconds["diffusers"] / seconds["ours"]
            results[job] = {"seconds": seconds, "speedup": speedup, "latent_error": error}
    return results | {"peak_gib_of_both": peak_memory_gib(device)}


if __name__ == "__main__":
    if not GPU:
        torch.set_num_threads(1)
    show(measure())
