"""Rectified flow: x = (1 - sigma) * picture + sigma * noise, its loss, and Euler sampling."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..sparse import batch_tensor_to_sparse, patch_grid
from ..tensors import average_with_scatter_add

CLEAN_SIGMA_FLOOR = 0.2


@dataclass(frozen=True)
class FlowScheduler:
    prediction: str = "velocity"
    patch_size: tuple[int, ...] = (1, 2, 2)
    shift: float | None = None  # None: by resolution, from `least_shift` up
    least_shift: float = 1.0
    rescale_guidance: bool = False  # to the length, over the channels, of the prompt's own prediction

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
        """Noise (B, C, T, H, W) -> latents. `text` and `negative` are what follows the timestep in a model call.

        The two branches of guidance share a call, unless `apart`; their lengths may then differ.
        """
        if guidance <= 1:
            calls = [text]
        elif apart:
            calls = [negative, text]
        else:
            calls = [[torch.cat(pair) for pair in zip(negative, text)]]

        def predict(x: Tensor, sigma: float, condition: Sequence[Tensor]) -> Tensor:
            rows = len(condition[0])
            return model(torch.cat([x] * (rows // len(x))), x.new_full((rows,), 1000 * sigma), *condition).float()

        x = noise
        for sigma, following in itertools.pairwise(self.sigmas(steps, noise.shape[2:]).tolist()):
            branches = [branch for call in calls for branch in predict(x, sigma, call).split(len(x))]
            output = self._guide(branches[0], branches[1], guidance) if guidance > 1 else branches[0]
            velocity = (x - output) / sigma if self.prediction == "clean" else output
            x = x + (following - sigma) * velocity
            on_step()
        return x

    def _guide(self, without: Tensor, with_text: Tensor, guidance: float) -> Tensor:
        guided = without.lerp(with_text, guidance)
        if not self.rescale_guidance:
            return guided
        return guided * (with_text.norm(dim=1, keepdim=True) / guided.norm(dim=1, keepdim=True).clamp(min=1e-6))
