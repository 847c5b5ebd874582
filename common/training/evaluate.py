"""Judging the EMA while a run goes on: a validation loss, a quality score, and previews.

All ranks make every call, since each runs the sharded model as often as the others.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..console import is_main, log, warn, warn_from_any_rank
from ..data.order import Order, split_batch
from ..errors import explain, one_line
from ..models.dino import Teacher
from ..models.load import vae_dtype
from ..models.spec import ModelSpec
from ..models.text import Condition
from ..models.vae import VAE
from ..runtime import ranks
from ..runtime.devices import pick_dtype
from ..sample_logger import SampleLogger
from ..sampling.flow import Prompts
from ..sampling.solvers import draw_noise, make_generators
from .objective import DENOISER, Recipe
from .run import Run
from .text_cache import Batch, on_device

T = TypeVar("T")

PREVIEW_PICTURES = 4
PREVIEW_STEPS = 20
LEAST_SIDE = 256  # small pictures are enlarged to this side


def validation_loss(run: Run) -> float:
    """Returns the loss on the held-out samples, with the same noise every time and for every recipe."""
    total = torch.zeros(1, device=run.world.device)
    recipe = Recipe(timesteps="uniform", gives_first_frame=run.recipe.gives_first_frame)
    with run.optimizer.averaged():
        for ids in run.order.validation:
            for batch in ranks.all_or_raise(functools.partial(run.load, ids, 0, recipe)):
                total += run.losses(batch)["loss"] * len(ids)
    dist.all_reduce(total)
    return total.item() / sum(map(len, run.order.validation))


def kernel_distance(x: Tensor, y: Tensor) -> float:
    """Returns the KID (arXiv 1801.01401) between (N, D) and (N, D), whose rows of one number share a caption.

    Unlike the Fréchet distance it has no bias, so a few hundred samples do: it is 0 on average for equal
    distributions, and may be below. Pairs with one caption are left out, as a row's pair with itself is.
    """

    def mean_kernel(a: Tensor, b: Tensor) -> Tensor:
        values = (a.double() @ b.double().T / a.shape[1] + 1) ** 3
        return (values.sum() - values.trace()) / (len(a) * (len(a) - 1))

    return float(mean_kernel(x, x) + mean_kernel(y, y) - 2 * mean_kernel(x, y))


def previewed(order: Order, spec: ModelSpec) -> np.ndarray:
    """Returns a few samples of the largest bucket, which is one of clips if the model is to draw those."""
    clips = [ids for ids, extent in zip(order.buckets, order.extents) if len(ids) and extent[0] > 1 < spec.shape[0]]
    bucket = max(clips or order.buckets, key=len)
    return bucket[:: math.ceil(len(bucket) / PREVIEW_PICTURES)]


def _sample(run: Run, like: Tensor, seeds: Sequence[int], positive: Condition, negative: Condition) -> Tensor:
    """Draws latents with the model's own guidance, or a mild one if it has learned to do without a caption."""
    spec = run.flow.spec
    guidance = spec.guidance if spec.scheduler else 2 if run.flags.caption_dropout or run.flags.init else 1
    denoiser = functools.partial(run.flow.family.predict, run.model[DENOISER])
    noise = draw_noise(like.shape[1:], make_generators(seeds)).to(run.world.device)
    prompts = Prompts(positive, negative, guidance or 0)
    return run.flow.sample(
        denoiser, noise, prompts, min(PREVIEW_STEPS, spec.usual_steps), team=run.team, ahead=run.ahead
    )


def draw_like(run: Run, ids: np.ndarray, seeds: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Returns latents that are drawn for the captions of the samples `ids`, and the samples' own."""
    names = run.texts.dataset.latent_names
    read = ranks.all_or_raise(lambda: [run.texts.read(ids, names, np.full(len(ids), drop)) for drop in (False, True)])
    batch, uncaptioned = map(run.texts.complete, read)
    return _sample(run, batch["latents"], seeds, batch["condition"], uncaptioned["condition"]), batch["latents"]


def quality(run: Run, teacher: Teacher, vae: VAE) -> float:
    """Returns the KID between samples and held-out pictures. Both go through the VAE, so its blur has no part."""

    def features(latents: Tensor) -> Tensor:
        return torch.cat([teacher.summarise(vae.decode(latent[None]).clamp(-1, 1)) for latent in latents]).cpu()

    pairs: dict[int, tuple[Tensor, Tensor]] = {}
    with run.optimizer.averaged():
        for batch in run.order.validation:
            for ids, weights in split_batch(batch, *run.team.place(), run.memory.batch, pad=False):
                drawn, real = map(features, draw_like(run, ids, ids.tolist()))
                pairs |= {int(i): (a, b) for i, a, b, weight in zip(ids, drawn, real, weights) if weight}
    everyone = sorted(item for part in ranks.gather(pairs)[:: run.team.size] for item in part.items())
    drawn, real = (torch.stack(side) for side in zip(*(pair for _, pair in everyone)))
    return kernel_distance(drawn, real)


def decode_enlarged(vae: VAE, latents: Sequence[Tensor]) -> Tensor:
    pixels = torch.cat([vae.decode(latent[None]).cpu() for part in latents for latent in part])
    zoom = math.ceil(LEAST_SIDE / max(pixels.shape[3:]))
    return F.interpolate(pixels, scale_factor=(1, zoom, zoom))


def preview(run: Run, step: int, vae: VAE | None, logger: SampleLogger) -> None:
    """Logs training pictures beside the samples for their captions, and a sheet for --preview-prompt.

    A prompt is drawn as sample_dit.py draws its picture of that number, with the first picture's size and reference.
    """
    dataset, ids, prompts = run.texts.dataset, previewed(run.order, run.flow.spec), run.flags.preview_prompt
    names = dataset.latent_names
    stored = ranks.all_or_raise(lambda: on_device(dataset.read(ids, names), run.world.device))
    references = [stored[name][:1].float() for name in names[1:]]
    texts = [dataclasses.replace(text, references=references) for text in run.previews]
    with run.optimizer.averaged():
        places = np.array_split(np.arange(len(ids)), math.ceil(len(ids) / run.memory.batch))
        drawn = [draw_like(run, ids[part], part.tolist())[0] for part in places]
        prompted = [_sample(run, stored["latents"], [seed], text, texts[0]) for seed, text in enumerate(texts[1:])]
    if not vae:
        return
    captions = dataset.captions(ids) if dataset.captioned else [f"sample {i}" for i in ids]
    columns = [*(decode_enlarged(vae, [stored[name]]) for name in reversed(names)), decode_enlarged(vae, drawn)]
    logger.log("preview", torch.cat(columns, dim=-1), None, step, [f"step {step}: {c}" for c in captions])
    if prompted:
        logger.log(
            "prompts", decode_enlarged(vae, prompted), None, step, [f"step {step}: {prompt}" for prompt in prompts]
        )


class Evaluator:
    """Holds the models that judging needs. None of its failures ends the run."""

    def __init__(self, run: Run) -> None:
        flags, spec, device = run.flags, run.flow.spec, run.world.device
        self._run = run
        self._teacher = Teacher(flags.quality, device, pick_dtype(flags.dtype, device)) if flags.quality else None
        self._vae = None
        try:
            if flags.quality or (flags.preview_every and is_main()):
                self._vae = spec.load_vae(device, vae_dtype(spec, flags.dtype, pick_dtype("auto", device)))
        except Exception as error:
            if flags.quality:
                raise
            warn(f"training without previews: {explain(error) or one_line(error)}")

    def _attempt(self, what: str, work: Callable[[], T], batches: list[Batch]) -> T | None:
        def work_or_warn() -> T:
            try:
                return work()
            except Exception as error:  # the other ranks may be inside a collective, and never hear of it
                warn_from_any_rank(f"no {what}: {explain(error) or one_line(error)}")
                raise

        with contextlib.suppress(Exception), (self._vae or VAE()).tiled(False, self._run.memory.tiles):
            return ranks.all_or_raise(work_or_warn)
        self._run.is_sound(batches)  # a whole forward pass frees the gathered weights that a broken one has left
        return None

    def validate(self, step: int, batches: list[Batch]) -> dict[str, float]:
        """Returns the scores on the held-out samples. `batches` are any that the model can run."""
        found = {"val_loss": self._attempt("validation", lambda: validation_loss(self._run), batches)}
        if self._teacher and self._vae:
            judge = functools.partial(quality, self._run, self._teacher, self._vae)
            found["val_kid"] = self._attempt("quality", judge, batches)
        scores = {name: value for name, value in found.items() if value is not None}
        if scores:
            log(f"step {step}: " + ", ".join(f"{name} {value:.4f}" for name, value in scores.items()))
        return scores

    def preview(self, step: int, batches: list[Batch], logger: SampleLogger) -> None:
        self._attempt("preview", lambda: preview(self._run, step, self._vae if is_main() else None, logger), batches)
