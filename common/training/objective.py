"""What training minimises: each sample's noise, timestep and caption dropout, and its loss."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models.family import Config
from ..models.packing import count_runs
from ..sampling.flow import Flow
from ..sparse import patch_grid
from .text_cache import SHUFFLES, Batch, TextCache

# The keys of the trained ModuleDict, and so the prefixes of a checkpoint's tensors.
DENOISER = "dit"
REPA_HEAD = "repa"
SHARED_PART = 0.8  # the share of the mean of a picture's teacher features that is taken away

# (the flow, the trained models, a batch on the device) -> {a metric's name: its loss for each sample}
Loss = Callable[[Flow, nn.ModuleDict, Batch], dict[str, Tensor]]


@dataclass(frozen=True)
class Recipe:
    """How a batch is drawn."""

    seed: int = 0
    timesteps: str = "logit-normal"
    caption_dropout: float = 0.0
    token_drop: float = 0.0
    shuffles: bool = False  # whether the captions' tags are shuffled
    repa: bool = False
    teacher_contrast: bool = False  # whether the teacher's features go through `with_contrast`
    packs: bool = False  # whether the model leaves out the captions' padding
    gives_first_frame: bool = False  # whether every other step gives the model its clips' first frames, in place

    def kept(self, tokens: int) -> int:
        """Returns how many of a picture's tokens go through the middle blocks."""
        return max(1, round(tokens * (1 - self.token_drop)))


def _sigmas(draws: Tensor, uniform: bool, low: float, high: float) -> Tensor:
    """Turns uniform or normal draws into unshifted sigmas, whose distribution is cut to an expert's range."""
    if (low, high) == (0, 1):
        return draws if uniform else draws.sigmoid()
    ends = torch.tensor([low, high], dtype=torch.float64)
    if uniform:
        return torch.lerp(ends[0], ends[1], draws.double()).float()
    first, last = torch.special.ndtr(ends.logit())
    return torch.special.ndtri(torch.lerp(first, last, torch.special.ndtr(draws.double()))).sigmoid().float()


def draw_batch(texts: TextCache, flow: Flow, ids: np.ndarray, step: int, recipe: Recipe, expert: int = 0) -> Batch:
    """Returns a micro-batch on the host. Each sample has its own generator, so no split over ranks changes it."""
    generators = [np.random.default_rng([recipe.seed, step, sample, 1]) for sample in ids.tolist()]
    uniform = recipe.timesteps == "uniform"
    dropped = np.array([rng.random() for rng in generators], np.float32) < recipe.caption_dropout
    draws = torch.tensor([rng.random() if uniform else rng.standard_normal() for rng in generators])
    names = [*texts.dataset.latent_names, *["dino"] * recipe.repa, *["masks"] * texts.dataset.masked]
    own = (np.random.default_rng([recipe.seed, step, sample, 3]) for sample in ids.tolist())
    orders = np.array([1 + rng.integers(SHUFFLES) for rng in own]) if recipe.shuffles else None
    batch = texts.read(ids, names, dropped, orders)

    shape = batch["latents"].shape
    noise = np.empty(shape, np.float32)
    for rng, row in zip(generators, noise):
        rng.standard_normal(dtype=np.float32, out=row)
    sigma = flow.shifted(_sigmas(draws, uniform, *flow.expert_range(expert, shape[2:])), shape[2:])
    batch |= {"noise": torch.from_numpy(noise), "sigma": sigma, "expert": expert, "ids": ids}
    batch["teacher_contrast"] = recipe.teacher_contrast
    if recipe.gives_first_frame and shape[2] > 1 and step % 2 == 0:  # the other steps keep its skill without one
        batch["reference_latents"] = batch["latents"][:, :, :1].contiguous()  # the VAE has encoded that frame alone
    tokens = flow.tokens(shape[2:])
    if recipe.token_drop:
        kept = [np.sort(rng.permutation(tokens)[: recipe.kept(tokens)]) for rng in generators]
        batch["keep"] = torch.from_numpy(np.stack(kept))
    if recipe.packs and (mask := texts.mask(batch)) is not None:
        batch["text_runs"] = count_runs(mask, tokens)
    return batch


def flow_loss(flow: Flow, models: nn.ModuleDict, batch: Batch) -> dict[str, Tensor]:
    """Returns the rectified flow's loss and, for a batch with a teacher's features, REPA's."""
    clean, noise, sigma = batch["latents"].float(), batch["noise"], batch["sigma"].view(-1, 1, 1, 1, 1)
    condition = replace(batch["condition"], modulation=batch.get("modulation"), expert=batch.get("expert", 0))
    inputs = (models[DENOISER], clean.lerp(noise, sigma), 1000 * batch["sigma"], condition)
    options, losses = {name: batch[name] for name in ("share", "keep", "text_runs") if name in batch}, {}
    if "dino" in batch:
        output, features = flow.family.predict(*inputs, **options, features=True)
        losses["repa_loss"] = _misalignment(models[REPA_HEAD](features), batch, flow.config)
    else:
        output = flow.family.predict(*inputs, **options)
    output, clean, noise = (each[:, :, flow.given_frames(condition) :] for each in (output, clean, noise))
    return {"loss": flow.loss(output, clean, noise, sigma, batch.get("masks")), **losses}


def repa_head(config: Config, teacher_dim: int) -> nn.Module:
    inner = 2 * config.hidden_size
    return nn.Sequential(nn.Linear(config.hidden_size, inner), nn.SiLU(), nn.Linear(inner, teacher_dim))


def with_contrast(teacher: Tensor) -> Tensor:
    """Takes from (B, N, D) most of what all tokens share, so that it teaches the layout (iREPA's spatial norm)."""
    deviation, mean = torch.std_mean(teacher, dim=1, correction=0, keepdim=True)
    return (teacher - SHARED_PART * mean) / (deviation + 1e-6)


def _misalignment(projected: Tensor, batch: Batch, config: Config) -> Tensor:
    """Returns (B,): one minus the mean cosine between the model's projected tokens (B, K, D) and the teacher's."""
    teacher = batch["dino"].float()  # (B, t, h, w, D)
    grid = patch_grid(batch["latents"].shape[2:], config.patch_size)
    if teacher.shape[1:4] != grid:  # the model has another patch size than prep assumed
        teacher = F.adaptive_avg_pool3d(teacher.movedim(-1, 1), grid).movedim(1, -1)  # type: ignore[arg-type]
    teacher = teacher.flatten(1, 3)
    if batch["teacher_contrast"]:
        teacher = with_contrast(teacher)
    if "keep" in batch:
        teacher = teacher.take_along_dim(batch["keep"][..., None], dim=1)
    return 1 - F.cosine_similarity(projected.float(), teacher, dim=-1).mean(1)
