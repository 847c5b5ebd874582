"""Rectified flow: x = (1 - sigma) * picture + sigma * noise, its schedule and loss, and sampling with it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from ..models.settings import Settings
from ..sparse import batch_tensor_to_sparse, patch_grid
from ..tensors import average_with_scatter_add
from .guidance import Branches, guide
from .solvers import euler

CLEAN_SIGMA_FLOOR = 0.2


def prompted(model: Callable[..., Tensor], prompts: Sequence[Sequence[Tensor]], apart: bool = False) -> Branches:
    """`model` under each of `prompts`, which are what follows the timestep in a call.

    They share one call, unless `apart`; their lengths may then differ.
    """
    calls = prompts if apart else [[torch.cat(parts) for parts in zip(*prompts)]]

    def branches(x: Tensor, sigma: float, step: int) -> list[Tensor]:
        predictions: list[Tensor] = []
        for condition in calls:
            rows = len(condition[0])
            copies = torch.cat([x] * (rows // len(x)))
            timestep = x.new_full((rows,), 1000 * sigma)
            predictions += model(copies, timestep, *condition).float().split(len(x))
        return predictions

    return branches


@dataclass(frozen=True)
class FlowScheduler:
    prediction: str = "velocity"
    patch_size: tuple[int, ...] = (1, 2, 2)
    shift: float | None = None  # None: by resolution, from `least_shift` up
    least_shift: float = 1.0
    rescale_guidance: bool = False  # to the length, over the channels, of the prompt's own prediction

    @classmethod
    def for_model(cls, config: Any, settings: Settings) -> Self:
        """`config` has the model's `prediction` and `patch_size`."""
        schedule = (settings.shift, settings.least_shift, settings.rescale_guidance)
        return cls(config.prediction, config.patch_size, *schedule)

    def shifted(self, sigma: Tensor, extent: Sequence[int]) -> Tensor:
        """More tokens survive more noise, so above 256 of them sigma moves towards 1 (arXiv 2403.03206)."""
        s = self.shift or max(self.least_shift, math.sqrt(math.prod(patch_grid(extent, self.patch_size)) / 256))
        return s * sigma / (1 + (s - 1) * sigma)

    def sigmas(self, steps: int, extent: Sequence[int]) -> Tensor:
        """(steps + 1,), from 1 to 0."""
        return self.shifted(torch.linspace(1, 0, steps + 1), extent)

    def loss(self, output: Tensor, clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
        """Each sample's squared error in velocity, (B,). sigma is (B, 1, 1, 1, 1)."""
        if self.prediction == "clean":  # the floor keeps nearly clean samples from drowning the rest
            error = (output.float() - clean) / sigma.clamp(min=CLEAN_SIGMA_FLOOR)
        else:
            error = output.float() - (noise - clean)
        tokens = batch_tensor_to_sparse(error.square(), self.patch_size)
        return average_with_scatter_add(tokens.feats.mean(1), tokens.coords[:, 0], len(error))

    @torch.no_grad()
    def sample(
        self,
        model: Callable[..., Tensor],
        noise: Tensor,
        text: Sequence[Tensor],
        negative: Sequence[Tensor],
        steps: int,
        guidance: float,
        on_step: Callable[[], object] = lambda: None,
        apart: bool = False,
    ) -> Tensor:
        """Noise (B, C, T, H, W) -> latents. `text`, `negative` and `apart` are as for `prompted`."""
        branches = prompted(model, [negative, text] if guidance > 1 else [text], apart)
        guided = guide(branches, guidance, self.rescale_guidance)

        def velocity(x: Tensor, sigma: float, step: int) -> Tensor:
            output = guided(x, sigma, step)
            return (x - output) / sigma if self.prediction == "clean" else output

        return euler(velocity, noise, self.sigmas(steps, noise.shape[2:]).tolist(), on_step)
