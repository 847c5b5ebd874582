"""Rectified flow: x = (1 - sigma) * picture + sigma * noise, its schedule and loss, and sampling with it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from ..models.settings import Settings
from ..runtime.teams import Team
from ..sparse import batch_tensor_to_sparse, patch_grid
from ..tensors import average_with_scatter_add
from .branches import divided
from .guidance import Branches, Model, guide
from .redraw import Start, steps_run
from .shortcuts import Shortcuts
from .solvers import euler, forecast_euler, multistep

CLEAN_SIGMA_FLOOR = 0.2
MULTISTEP_SHIFT = 4.0  # the multistep solver shifts by the geometric mean of this and the model's shift
CROWDED_STEPS = 8  # with fewer, none can be spared for the clean end, and its steps move towards Euler's
ALONE, NO_SHORTCUTS = Team(), Shortcuts()


def _shift(sigma: Tensor, by: float) -> Tensor:
    return by * sigma / (1 + (by - 1) * sigma)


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
        return _shift(sigma, self.shift_at(extent))

    def shift_at(self, extent: Sequence[int]) -> float:
        return self.shift or max(self.least_shift, self._shift_for(extent))

    def _shift_for(self, extent: Sequence[int]) -> float:
        return math.sqrt(math.prod(patch_grid(extent, self.patch_size)) / 256)

    def sigmas(self, steps: int, extent: Sequence[int]) -> Tensor:
        """(steps + 1,), from 1 to 0."""
        return self.shifted(torch.linspace(1, 0, steps + 1), extent)

    def schedule(self, steps: int, extent: Sequence[int], solver: str | None, strength: float = 1.0) -> list[float]:
        """The sigmas that a solver visits. A `strength` below 1 leaves out the first."""
        first = steps - steps_run(steps, strength)
        if solver != "multistep":
            return self.sigmas(steps, extent)[first:].tolist()
        # Paths bend most at their two ends, so the steps lie halfway between even ones and a cosine's.
        even = torch.linspace(1, 0, steps - first + 1, dtype=torch.float64)
        places = (even + torch.sin(even * math.pi / 2).square()) / 2
        # `least_shift` weights the training, and says nothing of where they bend.
        shift = math.sqrt(MULTISTEP_SHIFT * (self.shift or max(self._shift_for(extent), 1)))
        eulers = self.shifted(strength * even, extent)
        crowded = _shift(_shift(eulers[0], 1 / shift) * places, shift)  # from the noise that Euler would start from
        return torch.lerp(eulers, crowded, min((steps - first) / CROWDED_STEPS, 1)).tolist()

    def loss(self, output: Tensor, clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
        """Each sample's squared error in velocity, (B,). sigma is (B, 1, 1, 1, 1)."""
        if self.prediction == "clean":  # the floor keeps nearly clean samples from drowning the rest
            error = (output.float() - clean) / sigma.clamp(min=CLEAN_SIGMA_FLOOR)
        else:
            error = output.float() - (noise - clean)
        tokens = batch_tensor_to_sparse(error.square(), self.patch_size)
        return average_with_scatter_add(tokens.feats.mean(1), tokens.coords[:, 0], len(error))

    def _guide(self, branches: Branches, guidance: float) -> Model:
        return guide(branches, guidance, self.rescale_guidance)

    def _velocity(self, guided: Model, noise: Tensor, start: Start | None) -> Model:
        def velocity(x: Tensor, sigma: float, step: int) -> Tensor:
            output = guided(x, sigma, step)
            found = (x - output) / sigma if self.prediction == "clean" else output
            if start is None or start.redrawn is None:
                return found
            # What is kept moves on the straight line to its picture, which every solver follows exactly.
            return torch.where(start.redrawn, found, noise - start.latents)

        return velocity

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
        *,
        shortcuts: Shortcuts = NO_SHORTCUTS,
        start: Start | None = None,
        team: Team = ALONE,
        by_tokens: bool = True,
    ) -> Tensor:
        """Noise (B, C, T, H, W) -> latents. `apart`, `team` and `by_tokens` are as for `divided`."""
        sigmas = self.schedule(steps, noise.shape[2:], shortcuts.solver, start.strength if start else 1.0)
        x = torch.lerp(start.latents, noise, sigmas[0]) if start else noise
        for phase in shortcuts.phases(len(sigmas) - 1, guidance):
            branches = divided(model, [negative, text] if phase.guided else [text], apart, team, by_tokens)
            velocity = self._velocity(self._guide(branches, guidance), noise, start)
            part = sigmas[phase.steps.start : phase.steps.stop + 1]
            if shortcuts.forecast:
                x = forecast_euler(velocity, x, part, phase.evaluated, on_step)
            else:
                x = (multistep if shortcuts.solver == "multistep" else euler)(velocity, x, part, on_step)
        return x
