"""Pictures from the EMA while a run goes on. Every rank runs the sharded model, as often as the others."""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.order import Order
from ..models.vae import VAE
from ..runtime.ranks import together
from ..sample_logger import SampleLogger
from ..sampling.prompts import draw_noise, make_generators
from .objective import DENOISER, Batch, Recipe, on_device

if TYPE_CHECKING:
    from .run import Run

PREVIEW_PICTURES = 4
PREVIEW_STEPS = 20
LEAST_SIDE = 256  # to which small pictures are enlarged


def _sample(run: "Run", noise: Tensor, text: Sequence[Tensor], negative: Sequence[Tensor], **options: object) -> Tensor:
    """With the model's own guidance, or a mild one if it has learned to do without a caption."""
    settings = run.settings
    guidance = settings.guidance if settings.scheduler else 2 if run.flags.caption_dropout or run.flags.init else 1
    model = functools.partial(run.family.predict, run.model[DENOISER], **options)
    steps = min(PREVIEW_STEPS, settings.usual_steps)
    return run.objective.flow.sample(
        model, noise.to(run.world.device), text, negative, steps, guidance or 0, apart=True
    )


def draw_like(run: "Run", ids: np.ndarray, seeds: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Latents for the captions of the samples `ids`, and the samples' own."""

    def read(caption_dropout: float) -> Batch:
        batch = run.objective.draw(ids, np.ones(len(ids)), 0, Recipe(caption_dropout=caption_dropout))
        return on_device(batch, run.world.device)

    batch, uncaptioned = together(lambda: (read(0), read(1)))
    noise = draw_noise(batch["noise"].shape[1:], make_generators(seeds))
    text, negative = run.objective.text(batch), run.objective.text(uncaptioned)
    return _sample(run, noise, text, negative, **run.objective.references(batch)), batch["latents"]


def previewed(order: Order) -> np.ndarray:
    """A few samples of the largest bucket."""
    bucket = max(order.buckets, key=len)
    return bucket[:: math.ceil(len(bucket) / PREVIEW_PICTURES)]


def _draw_prompt(run: "Run", number: int, first: Batch) -> Tensor:
    """As sample_dit.py does for its picture of that number. It has the size of `first`, and edits its reference."""
    noise = draw_noise(first["latents"].shape[1:], make_generators([number]))
    negative, *prompts = run.objective.prompts
    return _sample(run, noise, prompts[number], negative, **run.objective.references(first))


def _shown(vae: VAE, latents: Sequence[Tensor]) -> Tensor:
    pixels = torch.cat([vae.decode(latent[None]).cpu() for part in latents for latent in part])
    zoom = math.ceil(LEAST_SIDE / max(pixels.shape[3:]))
    return F.interpolate(pixels, scale_factor=(1, zoom, zoom))


def preview(run: "Run", step: int, vae: VAE | None, logger: SampleLogger) -> None:
    """Training pictures beside the samples for their captions, and a sheet for --preview-prompt."""
    dataset = run.objective.dataset
    ids = previewed(run.order)
    names = ["latents", "reference_latents"] if dataset.edits else ["latents"]
    stored = together(lambda: on_device(dataset.read(ids, names), run.world.device))
    prompts = run.flags.preview_prompt
    with run.optimizer.averaged():
        places = np.array_split(np.arange(len(ids)), math.ceil(len(ids) / run.plan.micro_batch))
        drawn = [draw_like(run, ids[part], part.tolist())[0] for part in places]
        first = {name: rows[:1] for name, rows in stored.items()}
        prompted = [_draw_prompt(run, number, first) for number in range(len(prompts))]
    if not vae:
        return
    captions = dataset.captions(ids) if dataset.captioned else [f"sample {i}" for i in ids]
    columns = [*(_shown(vae, [stored[name]]) for name in reversed(names)), _shown(vae, drawn)]
    logger.log("preview", torch.cat(columns, dim=-1), None, step, [f"step {step}: {c}" for c in captions])
    if prompted:
        logger.log("prompts", _shown(vae, prompted), None, step, [f"step {step}: {prompt}" for prompt in prompts])
