"""What a training step computes: each sample's noise, timestep and dropout, and its loss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.dataset import Dataset
from common.dit import DiTConfig
from common.encoders import TextEncoder
from common.flow import FlowScheduler
from common.sparse import patch_grid

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Recipe:
    seed: int = 0
    timesteps: str = "logit-normal"
    caption_dropout: float = 0.0
    token_drop: float = 0.0
    repa: float = 0.0

    def kept(self, tokens: int) -> int:
        return max(1, round(tokens * (1 - self.token_drop)))


def repa_head(config: DiTConfig, teacher_dim: int) -> nn.Module:
    inner = 2 * config.hidden_size
    return nn.Sequential(nn.Linear(config.hidden_size, inner), nn.SiLU(), nn.Linear(inner, teacher_dim))


class Objective:
    def __init__(self, dataset: Dataset, encoder: TextEncoder, flow: FlowScheduler) -> None:
        self.dataset, self.encoder, self.flow = dataset, encoder, flow
        self.empty = encoder.tokenize([""])
        self._table: tuple[Tensor, ...] = ()
        if len(dataset) <= 100_000:
            self._encode_ahead()

    def _encode_ahead(self) -> None:
        """A small set of captions is encoded once, in a fixed order, and the text encoder leaves the loop."""
        tokens = self.dataset.read(np.arange(len(self.dataset)), list(self.empty))
        rows = torch.cat([torch.cat([tokens[name].long(), empty.long()]) for name, empty in self.empty.items()], dim=1)
        distinct, self._row_of = rows.unique(dim=0, return_inverse=True)  # the empty caption comes last
        if len(distinct) * self.encoder.tokenizer.length <= 32_768:
            widths = [empty.shape[1] for empty in self.empty.values()]
            parts = [self.encoder(dict(zip(self.empty, chunk.split(widths, dim=1)))) for chunk in distinct.split(64)]
            text, mask, *pooled = (torch.cat(part) for part in zip(*parts))
            used = int(mask.any(0).nonzero().max()) + 1
            used += -used % 8 * text.is_cuda  # attention kernels want aligned lengths
            self._table = (text[:, :used], mask[:, :used], *pooled)

    @property
    def text_length(self) -> int:
        return self._table[0].shape[1] if self._table else self.encoder.tokenizer.length

    def draw(self, ids: np.ndarray, weights: np.ndarray, step: int, recipe: Recipe) -> Batch:
        """A micro-batch on the host. Each sample has its own generator, so no split over ranks changes it."""
        names = ["latents", *(() if self._table else self.empty), *(["dino"] if recipe.repa else [])]
        batch = self.dataset.read(ids, names)
        shape = batch["latents"].shape
        tokens = math.prod(patch_grid(shape[2:], self.flow.patch_size))
        noise, chances, keep = np.empty(shape, np.float32), np.empty((len(ids), 2), np.float32), []
        for i, sample in enumerate(ids.tolist()):
            rng = np.random.default_rng([recipe.seed, step, sample, 1])
            chances[i] = rng.random(), rng.random() if recipe.timesteps == "uniform" else rng.standard_normal()
            rng.standard_normal(dtype=np.float32, out=noise[i])
            keep += [np.sort(rng.permutation(tokens)[: recipe.kept(tokens)])] if recipe.token_drop else []
        dropout, sigma = torch.from_numpy(chances).unbind(1)
        sigma = self.flow.shifted(sigma if recipe.timesteps == "uniform" else sigma.sigmoid(), shape[2:])
        batch |= {"noise": torch.from_numpy(noise), "sigma": sigma, "weights": torch.from_numpy(weights)}
        batch |= {"keep": torch.from_numpy(np.stack(keep))} if keep else {}
        dropped = dropout < recipe.caption_dropout
        if self._table:
            batch["rows"] = self._row_of[torch.from_numpy(ids).masked_fill(dropped, -1)]
        for name, empty in () if self._table else self.empty.items():
            batch[name] = torch.where(dropped[:, None], empty.long(), batch[name].long())
        return batch

    def text(self, batch: Batch) -> Sequence[Tensor]:
        return [part[batch["rows"]] for part in self._table] if self._table else self.encoder(batch)

    def losses(self, model: nn.ModuleDict, batch: Batch) -> Tensor:
        """This micro-batch's share of the step's (flow loss, alignment loss)."""
        batch = {name: tensor.to(self.encoder.device, non_blocking=True) for name, tensor in batch.items()}
        clean, noise, sigma = batch["latents"].float(), batch["noise"], batch["sigma"].view(-1, 1, 1, 1, 1)
        keep, aligned = batch.get("keep"), "dino" in batch
        output = model["dit"](
            clean.lerp(noise, sigma), 1000 * batch["sigma"], *self.text(batch), keep=keep, features=aligned
        )
        alignment = torch.zeros_like(batch["sigma"])
        if aligned:
            output, features = output
            teacher, grid = batch["dino"].float(), patch_grid(clean.shape[2:], self.flow.patch_size)
            if teacher.shape[1:4] != grid:  # the model has another patch size than prep assumed
                teacher = F.adaptive_avg_pool3d(teacher.movedim(-1, 1), grid).movedim(1, -1)  # type: ignore[arg-type]
            teacher = teacher.flatten(1, 3)  # (B, N, D)
            teacher = teacher if keep is None else teacher.take_along_dim(keep[..., None], dim=1)
            alignment = 1 - F.cosine_similarity(model["repa"](features).float(), teacher, dim=-1).mean(1)
        return (torch.stack([self.flow.loss(output, clean, noise, sigma), alignment]) * batch["weights"]).sum(1)
