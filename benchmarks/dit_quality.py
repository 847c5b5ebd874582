"""What fewer evaluations cost, on trained models, beside simply fewer steps and beside cache-dit. One thread.

    python -m benchmarks.dit_quality [latent] [pixel] [shapes] [cifar]

The constants were chosen on "pixel", on other shapes, and on another training of "latent". Decibels are the mean of
each picture's PSNR, and in brackets the PSNR of all together, which a few pictures that change their
subject decide.
"""

import functools
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from torch import Tensor

from benchmarks import trained
from benchmarks.fashion import SAMPLES, make_judge
from benchmarks.timing import race
from common.models.text import Condition
from common.pixels import contact_sheet, psnr, save_png, to_pil
from common.sampling import DiTPipeline, load_pipeline
from common.sampling.flow import Prompts
from common.sampling.shortcuts import Shortcuts
from common.sampling.solvers import draw_noise, make_generators
from testbed.flows import as_denoiser, dit_flow
from testbed.peer import as_diffusers, cache_dit_dbcache

PICTURES = 100
WAYS: dict[str, dict[str, Any]] = {
    "Euler, 30 steps": {"steps": 30},
    "Euler, 10 steps": {"steps": 10},
    "Euler, 8 steps": {"steps": 8},
    "--fast": {"steps": 10, "solver": "multistep"},
    "--solver multistep --steps 15": {"steps": 15, "solver": "multistep"},
    "--forecast 0.67": {"steps": 30, "forecast": 0.67},
    "--forecast 0.5": {"steps": 30, "forecast": 0.5},
}
INTERVALS = {
    "--fast --guidance-interval 0:0.6": WAYS["--fast"] | {"guidance_interval": "0:0.6"},
    "--fast --guidance-interval 0.2:0.8": WAYS["--fast"] | {"guidance_interval": "0.2:0.8"},
}
FEW_STEPS = (4, 5, 6, 8, 10, 15)
THRESHOLDS = (0.08, 0.16, 0.32)  # the first is cache-dit's default


def decibels(found: Tensor, wanted: Tensor) -> str:
    return f"{statistics.mean(map(psnr, found, wanted)):.1f} ({psnr(found, wanted):.1f})"


def denoise(pipeline: DiTPipeline, count: int, **options: Any) -> Tensor:
    batches = [range(i, i + PICTURES) for i in range(0, count, PICTURES)]
    return torch.cat([pipeline.denoise([trained.PROMPTS[i % 10] for i in b], b, **options) for b in batches])


def decode(pipeline: DiTPipeline, latents: Tensor) -> Tensor:
    return torch.cat([pipeline.vae.decode(part) for part in latents.split(PICTURES)])[:, :, 0].clamp(-1, 1)


def peer(pipeline: DiTPipeline, threshold: float, count: Callable[..., None]) -> Callable[[], Tensor]:
    """30 Euler steps of diffusers' class under DBCache and TaylorSeer, a call for each branch as in its pipeline."""
    model = as_diffusers(pipeline.dit)
    model.double_blocks[-1].register_forward_pre_hook(count)
    cache_dit_dbcache(model, threshold, steps=30)
    text = pipeline.text_encoder.encode([trained.PROMPTS[i % 10] for i in range(PICTURES)])
    negative = Condition(pipeline.text_encoder.encode([""] * PICTURES).text[:, :1])  # that class takes no mask
    noise = draw_noise(pipeline.vae.latent_shape(*pipeline.settings.shape), make_generators(range(PICTURES)))
    denoiser = as_denoiser(lambda *inputs: model(*inputs)[0])
    return functools.partial(pipeline.scheduler.sample, denoiser, noise, Prompts(text, negative, 4.0), 30)


def errors_and_times(kind: str, pipeline: DiTPipeline) -> None:
    """Guidance 4. An evaluation is one picture and branch through all the blocks."""
    rows: list[int] = []

    def count(_: Any, inputs: Any) -> None:
        rows.append(len(inputs[0]))

    converged = decode(pipeline, denoise(pipeline, PICTURES, steps=200, solver="multistep"))
    rivals: dict[str, Any] = {name: functools.partial(denoise, pipeline, PICTURES, **way) for name, way in WAYS.items()}
    rivals |= {f"cache-dit, threshold {threshold}": peer(pipeline, threshold, count) for threshold in THRESHOLDS}
    pictures, evaluations = {}, {}
    with pipeline.dit.double_blocks[-1].register_forward_pre_hook(count):  # type: ignore[attr-defined]
        for name, rival in rivals.items():
            rows.clear()
            pictures[name] = decode(pipeline, rival())
            evaluations[name] = sum(rows) // PICTURES
    seconds = race(rivals, 3)
    finer = decode(pipeline, denoise(pipeline, PICTURES, steps=400, solver="multistep"))
    print(f"the converged solution is {decibels(finer, converged)} dB from one of twice as many steps")
    print(f"| {kind} | Evaluations | Seconds | dB from converged | dB from the default |")
    for name, found in pictures.items():
        scores = " | ".join(decibels(found, wanted) for wanted in (converged, pictures["Euler, 30 steps"]))
        print(f"| {name} | {evaluations[name]} | {seconds[name]:.2f} | {scores} |", flush=True)
    shown = {"converged": converged} | {name: pictures[name] for name in list(WAYS)[:2] + ["--fast", "--forecast 0.67"]}
    tiles = [to_pil(tile) for found in shown.values() for tile in found[:10]]
    labels = [name for name in shown for _ in range(10)]
    save_png(Path(f"out/bench/dit-quality-{kind}.png"), contact_sheet(tiles, labels, 10))


def few_steps(kind: str, pipeline: DiTPipeline, prompts: Sequence[str]) -> None:
    """Prints the mean decibels from converged of both solvers at equal cost, and draws what --fast does."""

    def draw(steps: int, solver: str) -> Tensor:
        texts = [prompts[i % len(prompts)] for i in range(PICTURES)]
        return decode(pipeline, pipeline.denoise(texts, range(PICTURES), steps=steps, solver=solver))

    converged = draw(200, "multistep")
    print(f"| {kind} | {' | '.join(map(str, FEW_STEPS))} |")
    for solver in ("euler", "multistep"):
        scores = [statistics.mean(map(psnr, draw(steps, solver), converged)) for steps in FEW_STEPS]
        print(f"| {solver} | {' | '.join(f'{score:.1f}' for score in scores)} |", flush=True)
    save_png(
        Path(f"out/bench/dit-fast-{kind}.png"), contact_sheet([*map(to_pil, draw(10, "multistep"))], (), len(prompts))
    )


def judged(kind: str, pipeline: DiTPipeline) -> None:
    """An interval changes the solution, so only a judge can score it."""
    judge, wanted = make_judge(pipeline.vae), torch.arange(SAMPLES) % 10
    print(f"| {kind} | Fréchet distance, unguided | At guidance 4 | Accuracy at guidance 4 |")

    def score(way: dict[str, Any], guidance: float) -> dict[str, float]:
        return judge(decode(pipeline, denoise(pipeline, SAMPLES, guidance=guidance, **way)), wanted)

    for name in ("Euler, 30 steps", "Euler, 10 steps", "Euler, 8 steps", "--fast", "--forecast 0.67", *INTERVALS):
        unguided = f"{score(WAYS[name], 1)['frechet']:.1f}" if name in WAYS else ""
        guided = score((WAYS | INTERVALS)[name], 4)
        print(f"| {name} | {unguided} | {guided['frechet']:.1f} | {guided['accuracy']:.0%} |", flush=True)


def on_cifar(count: int = 16) -> None:
    """A published model that we did not train: DDPM (Ho et al., 2020), as a flow. It takes no prompt."""
    name = "google/ddpm-cifar10-32"
    unet = diffusers.UNet2DModel.from_pretrained(name).to(memory_format=torch.channels_last)
    signal = diffusers.DDPMScheduler.from_pretrained(name).alphas_cumprod.double().numpy()
    sigmas = 1 / (1 + np.sqrt(signal / (1 - signal)))  # the flow's sigma at each of its timesteps

    def velocity(x: Tensor, timestep: Tensor, _: Tensor) -> Tensor:
        sigma = min(float(timestep[0]) / 1000, sigmas[-1])
        own = torch.tensor([np.interp(sigma, sigmas, np.arange(len(sigmas)))])
        noise = unet(x[:, :, 0] / np.hypot(sigma, 1 - sigma), own).sample[:, :, None]
        return (noise - x) / (1 - sigma)

    def draw(steps: int, **shortcuts: Any) -> Tensor:
        noise = draw_noise((3, 1, 32, 32), make_generators(range(count)))
        job = (as_denoiser(velocity), noise, Prompts(Condition(noise), Condition(noise), 1.0), steps)
        return dit_flow().sample(*job, shortcuts=Shortcuts(**shortcuts)).clamp(-1, 1)

    converged, default = draw(100, solver="multistep"), draw(30)
    print("| cifar | dB from converged | dB from the default |")
    for way in ("Euler, 30 steps", "Euler, 10 steps", "--fast", "--forecast 0.67"):
        found = default if way == "Euler, 30 steps" else draw(**WAYS[way])
        print(f"| {way} | {decibels(found, converged)} | {decibels(found, default)} |", flush=True)


def main(kinds: list[str]) -> None:
    torch.set_num_threads(1)
    for kind in kinds or ["latent", "pixel", "shapes", "cifar"]:
        if kind == "cifar":
            on_cifar()
        elif kind == "shapes":
            few_steps(kind, load_pipeline(trained.shapes()), trained.SHAPES)
        else:
            pipeline = load_pipeline(trained.dit(kind))
            errors_and_times(kind, pipeline)
            few_steps(kind, pipeline, trained.PROMPTS)
            judged(kind, pipeline)


if __name__ == "__main__":
    main(sys.argv[1:])
